#include "tests/sim/saver.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/checkpoint/safetensors.h"
#include "tests/sim/saved_table.h"

#define PIECE_BYTES 1500

struct sim_saver {
    const sim_script *script;
    uint32_t generation, partition;
    pskv_client *client;
    pskv_call *call;
    pskv_checkpoint_op checkpoint_op;
    uint8_t *part;
    uint64_t header_bytes, part_bytes, elements_seen;
    sim_saved_table table;
};

sim_saver *sim_saver_new(const sim_script *script, uint32_t generation, pskv_client *client)
{
    sim_saver *saver = pskv_memory_new(1, sizeof *saver);
    *saver =
        (sim_saver){script, generation, .client = client, .checkpoint_op.verb = PSKV_OP_MEASURE};
    return saver;
}

void sim_saver_free(sim_saver *saver)
{
    if (!saver)
        return;
    if (saver->call)
        pskv_client_release(saver->client, saver->call);
    free(saver->part);
    free(saver);
}

static bool is_checked(const sim_saver *saver, const sim_key *key)
{
    return !key->table && sim_key_is_modelled(key) && key->created_in <= saver->generation;
}

static void check_tensor(sim_saver *saver, const char *name, const json_t *about)
{
    size_t length;
    uint64_t first;
    pskv_array array;
    const sim_key *key = &saver->script->keys[name[1] - '0'];
    if (!pskv_tensor_name_parse(name, &length, &first, &array) || array != PSKV_ARRAY_VALUE ||
        !is_checked(saver, key))
        return;
    const json_t *offsets = json_object_get(about, "data_offsets");
    size_t begin = (size_t)json_integer_value(json_array_get(offsets, 0));
    size_t size = (size_t)json_integer_value(json_array_get(offsets, 1)) - begin;
    for (size_t i = 0; i < size / sizeof(float); i++, saver->elements_seen++) {
        float saved;
        memcpy(&saved, saver->part + saver->header_bytes + begin + i * sizeof saved, sizeof saved);
        if (saved != key->values[saver->generation][SIM_STEPS][first + i])
            sim_fail(saver->script->seed, "wrong result: a save holds %g in %s", saved, name);
    }
}

static void check_part(sim_saver *saver)
{
    json_t *header = pskv_safetensors_parse(saver->part + sizeof(uint64_t),
                                            saver->header_bytes - sizeof(uint64_t));
    if (!header)
        sim_fail(saver->script->seed, "wrong result: a saved part has no header");
    const char *name;
    json_t *about;
    json_object_foreach(header, name, about)
    {
        if (name[0] == 'k')
            check_tensor(saver, name, about);
    }
    if (saver->script->life)
        sim_saved_table_add(&saver->table, saver->script->life, header,
                            saver->part + saver->header_bytes);
    json_decref(header);
}

static void check_all(sim_saver *saver)
{
    uint64_t expected = 0;
    for (uint32_t i = 0; i < saver->script->num_keys; i++)
        expected += is_checked(saver, &saver->script->keys[i]) ? saver->script->keys[i].count : 0;
    if (saver->elements_seen != expected)
        sim_fail(saver->script->seed, "wrong result: a save lacks some elements");
    if (saver->script->life)
        sim_saved_table_check(&saver->table, saver->script->life, saver->generation);
}

/* Takes the answer to a checkpoint operation, and chooses the next. */
static void take_answer(sim_saver *saver, pskv_checkpoint_op result, pskv_slice bytes)
{
    pskv_checkpoint_op *checkpoint_op = &saver->checkpoint_op;
    if (checkpoint_op->verb == PSKV_OP_END) {
        *checkpoint_op = (pskv_checkpoint_op){.verb = PSKV_OP_MEASURE};
        saver->partition++;
        return;
    }
    if (checkpoint_op->verb == PSKV_OP_MEASURE) {
        free(saver->part);
        saver->part = pskv_memory_new(result.size, 1);
        saver->header_bytes = result.offset;
        saver->part_bytes = result.size;
    } else {
        memcpy(saver->part + checkpoint_op->offset, bytes.data, bytes.size);
        checkpoint_op->offset += bytes.size;
    }
    checkpoint_op->size = PSKV_MIN(PIECE_BYTES, saver->part_bytes - checkpoint_op->offset);
    checkpoint_op->verb = checkpoint_op->size > 0 ? PSKV_OP_READ : PSKV_OP_END;
    if (checkpoint_op->verb == PSKV_OP_END)
        check_part(saver);
}

bool sim_saver_run(sim_saver *saver)
{
    while (saver->partition < saver->script->num_partitions) {
        if (!saver->call)
            saver->call = pskv_client_checkpoint_op(saver->client, saver->partition,
                                                    saver->checkpoint_op, (pskv_slice){0});
        if (!pskv_call_is_over(saver->call))
            return false;
        if (pskv_client_check(saver->client, NULL) != PSKV_OK)
            return true;
        pskv_error error;
        if (pskv_call_outcome(saver->call, &error) != PSKV_OK)
            sim_fail(saver->script->seed, "an errand failed: %s", error.message);
        pskv_slice bytes;
        pskv_checkpoint_op result = pskv_call_checkpoint_result(saver->call, &bytes);
        take_answer(saver, result, bytes);
        pskv_slice_drop(&bytes);
        pskv_client_release(saver->client, saver->call);
        saver->call = NULL;
    }
    check_all(saver);
    return true;
}
