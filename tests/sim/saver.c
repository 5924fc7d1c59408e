#include "tests/sim/saver.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/load.h"
#include "tests/sim/courier.h"
#include "tests/sim/image.h"

/* Each but the courier's goes through the partitions. */
typedef enum stage {
    PIN,
    READ_CHANGES,
    READ_ALL,
    DESCRIBE,
    FETCH_TENSORS,
    END,
    DONE
} stage;

struct sim_saver {
    const sim_script *script;
    uint32_t generation;
    pskv_client *client;
    pskv_buffer *gathered;
    uint64_t random;
    uint32_t directory, block_bytes;
    bool is_async, lets_go;

    /* Of this try. */
    stage stage;
    uint32_t partition;
    uint64_t id, offset;
    bool has_changes, is_full, is_lost, is_kept;
    uint32_t described; /* a bit for each key */
    uint64_t pushes_at_pin;
    pskv_call *call;
    sim_courier *courier;
    uint8_t *part;
    sim_image layered, full;
};

static uint32_t roll(sim_saver *saver, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&saver->random, bound);
}

static void begin_try(sim_saver *saver)
{
    const sim_image *last = saver->script->facts->saved[saver->directory];
    saver->stage = PIN;
    saver->id = pskv_random_next(&saver->random) | 1;
    saver->has_changes = last && roll(saver, 10) > 0;
    saver->is_lost = saver->is_kept = false;
    saver->described = 0;
    memset(&saver->full, 0, sizeof saver->full);
    if (last)
        saver->layered = *last;
}

sim_saver *sim_saver_new(const sim_script *script, uint32_t generation, pskv_client *client,
                         pskv_buffer *gathered)
{
    sim_saver *saver = pskv_memory_new(1, sizeof *saver);
    saver->script = script;
    saver->generation = generation;
    saver->client = client;
    saver->gathered = gathered;
    saver->random =
        pskv_mix(script->seed + 8) + pskv_mix(generation << 8 | script->facts->worker_strikes);
    saver->directory = roll(saver, 8) == 0;
    saver->block_bytes = roll(saver, 2) ? 1500 : 60 + roll(saver, 400);
    saver->is_async = roll(saver, 3) > 0;
    begin_try(saver);
    return saver;
}

void sim_saver_free(sim_saver *saver)
{
    if (!saver)
        return;
    if (saver->call)
        pskv_client_release(saver->client, saver->call);
    sim_courier_free(saver->courier);
    pskv_buffer_unref(saver->gathered);
    free(saver->part);
    free(saver);
}

static uint64_t count_pushes(const sim_saver *saver)
{
    uint64_t pushes = 0;
    for (size_t key = 0; key < SIM_KEYS; key++)
        for (size_t rank = 0; rank < SIM_WORKERS; rank++)
            pushes += saver->script->facts->keys[key].begun_pushes[rank];
    return pushes;
}

static pskv_checkpoint_op next_op(const sim_saver *saver)
{
    pskv_checkpoint_op op = {PSKV_OP_READ, .offset = saver->offset, saver->block_bytes,
                             .id = saver->id};
    if (saver->stage == PIN)
        return (pskv_checkpoint_op){PSKV_OP_PIN, .offset = 1 + saver->directory, .id = saver->id};
    if (saver->stage == READ_CHANGES)
        op.flags = PSKV_OP_CHANGES | (saver->is_full ? 0 : PSKV_OP_LAST_PART);
    else if (saver->stage == READ_ALL)
        op.flags = PSKV_OP_LAST_PART;
    else if (saver->stage == DESCRIBE)
        op.verb = PSKV_OP_DESCRIBE;
    else
        op = (pskv_checkpoint_op){PSKV_OP_END, .flags = saver->is_kept ? PSKV_OP_SUCCEEDED : 0,
                                  .id = saver->id};
    return op;
}

/* Only a death lets a partition forget the last save. */
static void take_pin(sim_saver *saver, uint64_t last_id)
{
    const sim_facts *facts = saver->script->facts;
    const sim_image *last = facts->saved[saver->directory];
    bool is_known = last_id == (last ? last->id : 0);
    if (!is_known && facts->worker_strikes + facts->server_strikes == 0)
        sim_fail(saver->script->seed,
                 "wrong result: a partition names a save that was not the last");
    saver->has_changes &= is_known;
}

/* Returns whether the part is whole. */
static bool take_block(sim_saver *saver, const pskv_checkpoint_op *result, pskv_slice block)
{
    uint64_t part_bytes = result->size;
    if (result->offset == 0 && saver->script->facts->server_strikes > 0)
        saver->offset = 0;
    if (block.size == 0 || result->offset != saver->offset ||
        saver->offset + block.size > part_bytes)
        sim_fail(saver->script->seed, "wrong result: a save got a block that is not of its part");
    saver->part = pskv_memory_must_have(realloc(saver->part, part_bytes));
    memcpy(saver->part + saver->offset, block.data, block.size);
    saver->offset = (saver->offset + block.size) % part_bytes;
    if (saver->offset == 0)
        sim_image_apply(saver->stage == READ_ALL ? &saver->full : &saver->layered, saver->script,
                        saver->partition, saver->part);
    return saver->offset == 0;
}

static void take_keys(sim_saver *saver, pskv_slice list)
{
    const sim_script *script = saver->script;
    pskv_codec codec;
    pskv_codec_read(&codec, list);
    while (!pskv_codec_done(&codec)) {
        pskv_saved_key saved = {0};
        pskv_codec_saved_key(&codec, &saved);
        uint32_t key = codec.failed ? 0 : sim_image_key(saved.spec.name);
        if (codec.failed || saver->described >> key & 1 ||
            (key != SIM_LIFE_KEY && sim_key_is_modelled(&script->keys[key]) &&
             saved.version != script->keys[key].versions[saver->generation][SIM_STEPS]))
            sim_fail(script->seed, "wrong result: a save describes key %u wrongly", key);
        saver->described |= 1u << key;
        pskv_key_clear(&saved.spec);
    }
}

/* Returns whether the partition is done with this stage. */
static bool take_answer(sim_saver *saver)
{
    pskv_error error;
    pskv_status status = pskv_call_outcome(saver->call, &error);
    if (status != PSKV_OK && (status != PSKV_ERR_SKIPPED || saver->stage == END ||
                              saver->script->facts->server_strikes == 0))
        sim_fail(saver->script->seed, "an errand failed: %s", error.message);
    if (status != PSKV_OK) {
        saver->is_lost = true;
        saver->script->facts->saves.lost++;
        saver->stage = END;
        saver->offset = saver->partition = 0;
        return false;
    }
    pskv_slice bytes;
    pskv_checkpoint_op result = pskv_call_checkpoint_result(saver->call, &bytes);
    if (saver->stage == PIN)
        take_pin(saver, result.id);
    if (saver->stage == DESCRIBE)
        take_keys(saver, bytes);
    bool is_done = (saver->stage != READ_CHANGES && saver->stage != READ_ALL) ||
                   take_block(saver, &result, bytes);
    pskv_slice_drop(&bytes);
    return is_done;
}

static void check(const sim_saver *saver)
{
    const sim_script *script = saver->script;
    sim_save_counts *saves = &script->facts->saves;
    if (saver->is_full)
        sim_image_check(&saver->full, script, saver->generation);
    if (saver->is_full && saver->has_changes)
        sim_image_compare(&saver->layered, &saver->full, script);
    else if (saver->has_changes)
        sim_image_check(&saver->layered, script, saver->generation);
    uint32_t keys = script->life ? 1u << SIM_LIFE_KEY : 0;
    for (uint32_t key = 0; key < PSKV_MIN(script->num_keys, SIM_KEYS); key++)
        keys |= (uint32_t)(script->keys[key].created_in <= saver->generation) << key;
    if (saver->described != keys)
        sim_fail(script->seed, "wrong result: a save describes other keys than there were");
    saves->beside_pushes += count_pushes(saver) > saver->pushes_at_pin;
    saves->of_changes += saver->has_changes;
    saves->compared += saver->has_changes && saver->is_full;
}

/* Some are not kept, as when the disk is full. The next must then have their changes too. */
static void commit(sim_saver *saver)
{
    sim_image **last = &saver->script->facts->saved[saver->directory];
    saver->is_kept = roll(saver, 8) > 0;
    if (!saver->is_kept)
        return;
    *last = *last ? *last : pskv_memory_new(1, sizeof **last);
    **last = saver->is_full ? saver->full : saver->layered;
    (*last)->id = saver->id;
}

static void end_stage(sim_saver *saver)
{
    saver->partition = 0;
    if (saver->stage == PIN) {
        saver->is_full = !saver->has_changes || roll(saver, 2);
        saver->lets_go = saver->is_async;
        saver->pushes_at_pin = count_pushes(saver);
    } else if (saver->stage == DESCRIBE) {
        check(saver);
    } else if (saver->stage == FETCH_TENSORS) {
        commit(saver);
    } else if (saver->stage == END && saver->is_lost && !saver->lets_go) {
        begin_try(saver);
        return;
    }
    saver->stage++;
    saver->stage += saver->stage == READ_CHANGES && !saver->has_changes;
    saver->stage += saver->stage == READ_ALL && !saver->is_full;
}

/* Each returns whether it has got further. */
static bool fetch_tensors(sim_saver *saver)
{
    if (!saver->courier)
        saver->courier = sim_courier_new(saver->script, saver->generation, saver->client, PSKV_SAVE,
                                         pskv_buffer_ref(saver->gathered));
    if (!sim_courier_run(saver->courier))
        return false;
    if (!sim_has_failed(saver->client))
        end_stage(saver);
    return true;
}

static bool ask_partition(sim_saver *saver)
{
    if (!saver->call)
        saver->call = pskv_client_checkpoint_op(saver->client, saver->partition, next_op(saver),
                                                (pskv_slice){0});
    if (!pskv_call_is_over(saver->call))
        return false;
    if (!sim_has_failed(saver->client) && take_answer(saver) &&
        ++saver->partition == saver->script->num_partitions)
        end_stage(saver);
    pskv_client_release(saver->client, saver->call);
    saver->call = NULL;
    return true;
}

bool sim_saver_run(sim_saver *saver)
{
    while (saver->stage != DONE && !sim_has_failed(saver->client))
        if (!(saver->stage == FETCH_TENSORS ? fetch_tensors : ask_partition)(saver))
            return false;
    return true;
}

bool sim_saver_lets_go(const sim_saver *saver)
{
    return saver->lets_go;
}

pskv_status sim_saver_status(const sim_saver *saver)
{
    return saver->is_lost ? PSKV_ERR_SKIPPED : PSKV_OK;
}
