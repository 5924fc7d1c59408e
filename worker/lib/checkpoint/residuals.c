/* Saving and restoring the workers' residuals of compressed keys, a few blocks at a time. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/checkpoint/coordinator.h"

#define BLOCK_ELEMENTS (PSKV_GATHER_PART_BYTES / sizeof(float))

/* The blocks that one turn has in flight. */
typedef struct flight {
    pskv_residual_block blocks[PSKV_OPEN_RESIDUAL_BLOCKS];
    pskv_call *calls[PSKV_OPEN_RESIDUAL_BLOCKS];
    size_t count;
} flight;

static flight plan_flight(uint32_t rank, uint64_t first, uint64_t end)
{
    flight f = {0};
    for (; first < end && f.count < PSKV_OPEN_RESIDUAL_BLOCKS; first += BLOCK_ELEMENTS)
        f.blocks[f.count++] =
            (pskv_residual_block){rank, first, PSKV_MIN(BLOCK_ELEMENTS, end - first)};
    return f;
}

static pskv_call *start(pskv_store *store, const pskv_key_spec *spec, pskv_residual_block block,
                        pskv_slice to_add)
{
    pskv_store_enter(store, NULL);
    pskv_call *call = pskv_client_residual(store->client, spec, block, to_add);
    pskv_store_leave(store, PSKV_OK, NULL);
    return call;
}

static pskv_status write_block(pskv_file *file, pskv_slice bytes, size_t size, pskv_error *error)
{
    if (bytes.size == size)
        return pskv_file_write(file, bytes.data, size, error);
    void *zeroes = pskv_memory_new(size, 1);
    pskv_status status = pskv_file_write(file, zeroes, size, error);
    free(zeroes);
    return status;
}

pskv_status pskv_residual_fetch(void *store, const pskv_key_spec *spec, uint32_t rank,
                                pskv_file *file, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (uint64_t first = 0; first < spec->count && status == PSKV_OK;
         first += PSKV_OPEN_RESIDUAL_BLOCKS * BLOCK_ELEMENTS) {
        flight f = plan_flight(rank, first, spec->count);
        for (size_t i = 0; i < f.count; i++)
            f.calls[i] = start(store, spec, f.blocks[i], (pskv_slice){0});
        for (size_t i = 0; i < f.count; i++) {
            pskv_slice bytes;
            status = pskv_coordinator_finish_op(store, f.calls[i], status, NULL, &bytes, error);
            if (status == PSKV_OK)
                status = write_block(file, bytes, f.blocks[i].count * sizeof(float), error);
            pskv_slice_drop(&bytes);
        }
    }
    return status;
}

static pskv_status deliver(pskv_store *store, const pskv_saved_file *file, uint64_t offset,
                           uint64_t count, const pskv_key_spec *spec, uint32_t rank,
                           pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (uint64_t first = 0; first < count && status == PSKV_OK;
         first += PSKV_OPEN_RESIDUAL_BLOCKS * BLOCK_ELEMENTS) {
        flight f = plan_flight(rank, first, count);
        for (size_t i = 0; i < f.count && status == PSKV_OK; i++) {
            pskv_buffer *bytes = pskv_buffer_small(f.blocks[i].count * sizeof(float));
            status = pskv_saved_file_read(file, offset + f.blocks[i].first * sizeof(float),
                                          bytes->data, bytes->size, error);
            if (status == PSKV_OK)
                f.calls[i] = start(store, spec, f.blocks[i], pskv_slice_of(bytes));
            pskv_buffer_unref(bytes);
        }
        for (size_t i = 0; i < f.count; i++)
            status = pskv_coordinator_finish_op(store, f.calls[i], status, NULL, NULL, error);
    }
    return status;
}

/* With fewer workers than were saved, each takes on several residuals, and none is lost. */
pskv_status pskv_residuals_restore(pskv_store *store, const pskv_checkpoint *checkpoint,
                                   const pskv_key_spec *const *placed, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < checkpoint->num_residuals && status == PSKV_OK; i++) {
        const pskv_saved_residual *saved = &checkpoint->residuals[i];
        if (placed[saved->key] && placed[saved->key]->coding.kind)
            status = deliver(store, &checkpoint->files[checkpoint->num_parts], saved->offset,
                             checkpoint->keys[saved->key].spec.count, placed[saved->key],
                             saved->rank % store->num_workers, error);
    }
    return status;
}
