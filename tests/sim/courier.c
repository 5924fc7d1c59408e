#include "tests/sim/courier.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/gather.h"

#define BLOCK_BYTES 25

struct sim_courier {
    const sim_script *script;
    uint32_t generation;
    pskv_client *client;
    pskv_bytes *entries;
    pskv_checkpoint_op checkpoint_op; /* that is on its way, or is next */
    pskv_call *call;
};

static void fill(uint8_t *bytes, uint32_t rank, uint32_t generation, size_t offset, size_t size)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] =
            (uint8_t)pskv_mix((generation * SIM_WORKERS + rank) * SIM_OWN_BYTES + offset + i);
}

static bool is_right(const uint8_t *bytes, uint32_t rank, uint32_t generation, size_t offset,
                     size_t size)
{
    uint8_t right[SIM_OWN_BYTES];
    fill(right, rank, generation, offset, size);
    return memcmp(bytes, right, size) == 0;
}

void sim_own_lend(sim_own *own, pskv_call *call, pskv_collective kind, uint32_t rank,
                  uint32_t generation)
{
    *own = (sim_own){.spans = {{own->bytes, 40}, {NULL, 40}, {own->bytes + 40, SIM_OWN_BYTES}}};
    if (kind == PSKV_SAVE)
        fill(own->bytes, rank, generation, 0, SIM_OWN_BYTES);
    pskv_call_lend_spans(call, own->spans, PSKV_COUNT(own->spans), NULL);
}

bool sim_own_is_filled(const sim_own *own, uint32_t rank, uint32_t generation)
{
    return is_right(own->bytes, rank, generation, 0, SIM_OWN_BYTES);
}

sim_courier *sim_courier_new(const sim_script *script, uint32_t generation, pskv_client *client,
                             pskv_collective kind, pskv_buffer *gathered)
{
    size_t count;
    sim_courier *courier = pskv_memory_new(1, sizeof *courier);
    *courier = (sim_courier){script, generation, client, pskv_gather_unpack(gathered, &count),
                             .checkpoint_op = {kind == PSKV_SAVE ? PSKV_OP_FETCH : PSKV_OP_DELIVER,
                                               .size = BLOCK_BYTES}};
    pskv_buffer_unref(gathered);
    return courier;
}

void sim_courier_free(sim_courier *courier)
{
    if (!courier)
        return;
    if (courier->call)
        pskv_client_release(courier->client, courier->call);
    free(courier->entries);
    free(courier);
}

static void start(sim_courier *courier)
{
    const pskv_checkpoint_op *checkpoint_op = &courier->checkpoint_op;
    pskv_slice block = {0};
    if (checkpoint_op->verb == PSKV_OP_DELIVER) {
        block = pskv_slice_of(pskv_buffer_small(BLOCK_BYTES));
        fill(block.owner->data, checkpoint_op->rank, courier->generation, checkpoint_op->offset,
             BLOCK_BYTES);
    }
    uint32_t partition =
        (uint32_t)(checkpoint_op->offset / BLOCK_BYTES % courier->script->num_partitions);
    courier->call = pskv_client_checkpoint_op(courier->client, partition, *checkpoint_op, block);
    pskv_slice_drop(&block);
}

static void take_answer(sim_courier *courier)
{
    pskv_checkpoint_op *checkpoint_op = &courier->checkpoint_op;
    pskv_error error;
    pskv_slice block;
    pskv_status status = pskv_call_outcome(courier->call, &error);
    pskv_call_checkpoint_result(courier->call, &block);
    bool died = status == PSKV_ERR_NO_KEY && checkpoint_op->rank == courier->script->mortal;
    if (status != PSKV_OK && !died)
        sim_fail(courier->script->seed, "an errand to a worker failed: %s", error.message);
    if (!died && checkpoint_op->verb == PSKV_OP_FETCH &&
        (block.size != BLOCK_BYTES ||
         !is_right(block.data, checkpoint_op->rank, courier->generation, checkpoint_op->offset,
                   BLOCK_BYTES)))
        sim_fail(courier->script->seed, "wrong result: a save fetched other tensors of worker %u",
                 checkpoint_op->rank);
    pskv_slice_drop(&block);
    checkpoint_op->offset = died ? 0 : (checkpoint_op->offset + BLOCK_BYTES) % SIM_OWN_BYTES;
    checkpoint_op->rank += checkpoint_op->offset == 0;
}

bool sim_courier_run(sim_courier *courier)
{
    while (courier->checkpoint_op.rank < courier->script->num_workers) {
        if (!courier->entries[courier->checkpoint_op.rank].data) {
            courier->checkpoint_op.rank++;
            continue;
        }
        if (!courier->call)
            start(courier);
        if (!pskv_call_is_over(courier->call))
            return false;
        if (sim_has_failed(courier->client))
            return true;
        take_answer(courier);
        pskv_client_release(courier->client, courier->call);
        courier->call = NULL;
    }
    return true;
}
