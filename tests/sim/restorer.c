#include "tests/sim/restorer.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/tensor/half.h"
#include "common/wire/load.h"
#include "tests/sim/life.h"

#define ELEMENTS_AT_ONCE 24
#define RECORD_BYTES_AT_ONCE 256
#define MOST_OPS ((SIM_KEYS + 1) * (SIM_PARTITIONS + SIM_ELEMENTS) + 2 * SIM_PARTITIONS)

typedef struct checkpoint_op {
    uint32_t partition;
    pskv_checkpoint_verb verb;
    pskv_slice loads;
} checkpoint_op;

struct sim_restorer {
    const sim_script *script;
    uint32_t generation;
    pskv_client *client;
    pskv_saved_key keys[SIM_KEYS + 1];
    size_t num_keys;
    pskv_call *call;
    checkpoint_op checkpoint_ops[MOST_OPS];
    size_t num_checkpoint_ops, next;
};

/* NULL for the table of life.h. */
static const sim_key *key_of(const sim_restorer *restorer, const pskv_saved_key *saved)
{
    const char *name = saved->spec.name;
    return strcmp(name, SIM_TABLE) == 0 ? NULL : &restorer->script->keys[name[1] - '0'];
}

static const sim_table_state *restored_table(const sim_restorer *restorer)
{
    return &restorer->script->life->states[sim_time(restorer->generation + 1, 0, SIM_PUSHED)];
}

sim_restorer *sim_restorer_new(const sim_script *script, uint32_t generation, pskv_client *client,
                               const pskv_bytes *job_keys, size_t num_job_keys)
{
    sim_restorer *restorer = pskv_memory_new(1, sizeof *restorer);
    restorer->script = script;
    restorer->generation = generation;
    restorer->client = client;
    for (size_t i = 0; i < num_job_keys; i++) {
        pskv_saved_key *saved = &restorer->keys[restorer->num_keys];
        *saved = (pskv_saved_key){0};
        pskv_codec codec;
        pskv_codec_read(&codec, (pskv_slice){.data = job_keys[i].data, .size = job_keys[i].size});
        pskv_codec_key(&codec, &saved->spec);
        PSKV_ASSERT(pskv_key_check_placement(&saved->spec, script->num_partitions));
        const sim_key *key = key_of(restorer, saved);
        if (key ? !sim_key_is_modelled(key) : sim_script_has_mortal(script)) {
            pskv_key_clear(&saved->spec);
            continue;
        }
        saved->version = key ? key->versions[generation + 1][0] : restored_table(restorer)->version;
        saved->last = saved->spec.optimizer;
        /* A key that was saved with no rule must go on with the job's. */
        if (script->seed % 2 && pskv_client_spec(client, saved->spec.name))
            pskv_optimizer_import(NULL, &saved->spec.optimizer, NULL);
        saved->arrays = 1u << PSKV_ARRAY_VALUE | pskv_saved_key_table_arrays(&saved->spec);
        if (!key && script->life->has_momentum)
            saved->arrays |= 1u << PSKV_ARRAY_SLOT;
        saved->steps = !key;
        restorer->num_keys++;
    }
    restorer->call = pskv_client_restore_keys(client, restorer->keys, restorer->num_keys);
    return restorer;
}

void sim_restorer_free(sim_restorer *restorer)
{
    if (!restorer)
        return;
    if (restorer->call)
        pskv_client_release(restorer->client, restorer->call);
    for (size_t i = 0; i < restorer->num_keys; i++)
        pskv_key_clear(&restorer->keys[i].spec);
    for (size_t i = 0; i < restorer->num_checkpoint_ops; i++)
        pskv_slice_drop(&restorer->checkpoint_ops[i].loads);
    free(restorer);
}

static void add_load(sim_restorer *restorer, const pskv_key_spec *spec, pskv_load load)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    load.key = spec->id;
    pskv_codec_load(&codec, &load);
    restorer->checkpoint_ops[restorer->num_checkpoint_ops++] =
        (checkpoint_op){pskv_key_partition(spec, load.chunk, restorer->script->num_partitions),
                        PSKV_OP_LOAD, pskv_codec_output(&codec)};
}

static void add_elements(sim_restorer *restorer, const pskv_key_spec *spec, const float *values)
{
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        size_t count = pskv_key_chunk_elements(spec, chunk);
        for (size_t done = 0; done < count; done += ELEMENTS_AT_ONCE)
            add_load(
                restorer, spec,
                (pskv_load){PSKV_LOAD_ELEMENTS, .chunk = chunk, .offset = done * sizeof *values,
                            .data = values + pskv_key_chunk_start(spec, chunk) + done,
                            .size = PSKV_MIN(ELEMENTS_AT_ONCE, count - done) * sizeof *values});
    }
}

static void add_rows(sim_restorer *restorer, const pskv_key_spec *spec, const sim_key *key,
                     const float *values)
{
    for (uint32_t row = 0; row < SIM_ROWS; row++) {
        struct __attribute__((packed)) {
            uint64_t id;
            float values[SIM_DIM];
            uint8_t mark[PSKV_ROW_MARK_BYTES];
        } record = {.id = sim_row_id(key, row)};
        memcpy(record.values, values + (size_t)row * SIM_DIM, sizeof record.values);
        add_load(restorer, spec,
                 (pskv_load){PSKV_LOAD_ROWS, .chunk = pskv_key_chunk_of_row(spec, record.id),
                             .data = &record, .size = sizeof record});
    }
}

/* Returns the end of the record. */
static uint8_t *write_row(const sim_life *life, uint64_t id, const sim_row *row, uint8_t *to)
{
    to = mempcpy(to, &id, sizeof id);
    for (const float *value = row->low; value < row->low + SIM_DIM; value++) {
        uint16_t bits = life->options.dtype == PSKV_FLOAT16 ? pskv_float16_narrow(*value)
                                                            : pskv_bfloat16_narrow(*value);
        to = life->options.dtype == PSKV_FLOAT32 ? mempcpy(to, value, sizeof *value)
                                                 : mempcpy(to, &bits, sizeof bits);
    }
    to = mempcpy(to, row->momentum, life->has_momentum ? sizeof row->momentum : 0);
    *to++ = (uint8_t)(id % 20); /* its uses */
    return mempcpy(to, &row->age, sizeof row->age);
}

/* Rows or candidates, a few in each load. */
static void add_life(sim_restorer *restorer, const pskv_key_spec *spec, pskv_load_kind kind)
{
    const sim_life *life = restorer->script->life;
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        uint8_t records[RECORD_BYTES_AT_ONCE + sizeof(sim_row)], *to = records;
        for (uint32_t i = 0; i < SIM_IDS; i++) {
            const sim_row *row = &restored_table(restorer)->rows[i];
            pskv_saved_candidate candidate = {life->ids[i], row->count, row->age};
            bool is_here = pskv_key_chunk_of_row(spec, life->ids[i]) == chunk;
            if (is_here && kind == PSKV_LOAD_ROWS && row->exists)
                to = write_row(life, life->ids[i], row, to);
            else if (is_here && kind == PSKV_LOAD_CANDIDATES && row->count > 0)
                to = mempcpy(to, &candidate, sizeof candidate);
            size_t size = (size_t)(to - records);
            if (size < (i + 1 < SIM_IDS ? RECORD_BYTES_AT_ONCE : 1))
                continue;
            add_load(restorer, spec,
                     (pskv_load){kind, .chunk = chunk, .data = records, .size = size});
            to = records;
        }
    }
}

static void add_table(sim_restorer *restorer, const pskv_saved_key *saved)
{
    const sim_table_state *state = restored_table(restorer);
    sim_facts *facts = restorer->script->facts;
    facts->latest_time =
        PSKV_MAX(facts->latest_time, sim_time(restorer->generation + 1, 0, SIM_PUSHED));
    pskv_load load = {PSKV_LOAD_KEY, *saved,
                      .dropped = {.expired = state->expired, .deleted = state->deleted}};
    for (; load.chunk < saved->spec.spread; load.chunk++)
        add_load(restorer, &saved->spec, load);
    add_life(restorer, &saved->spec, PSKV_LOAD_ROWS);
    add_life(restorer, &saved->spec, PSKV_LOAD_CANDIDATES);
}

static void add_for_all(sim_restorer *restorer, pskv_checkpoint_verb verb)
{
    for (uint32_t partition = 0; partition < restorer->script->num_partitions; partition++)
        restorer->checkpoint_ops[restorer->num_checkpoint_ops++] =
            (checkpoint_op){partition, .verb = verb};
}

static void plan_checkpoint_ops(sim_restorer *restorer)
{
    add_for_all(restorer, PSKV_OP_LOAD);
    for (const pskv_saved_key *saved = restorer->keys; saved < restorer->keys + restorer->num_keys;
         saved++) {
        const pskv_key_spec *spec = &saved->spec;
        if (!key_of(restorer, saved)) {
            add_table(restorer, saved);
            continue;
        }
        for (uint32_t chunk = 0; chunk < spec->spread; chunk++)
            add_load(restorer, spec, (pskv_load){PSKV_LOAD_KEY, *saved, .chunk = chunk});
        const float *values = key_of(restorer, saved)->values[restorer->generation + 1][0];
        if (spec->table)
            add_rows(restorer, spec, key_of(restorer, saved), values);
        else
            add_elements(restorer, spec, values);
    }
    add_for_all(restorer, PSKV_OP_END);
}

bool sim_restorer_run(sim_restorer *restorer)
{
    while (pskv_call_is_over(restorer->call)) {
        if (pskv_client_check(restorer->client, NULL) != PSKV_OK)
            return true;
        pskv_error error;
        if (pskv_call_outcome(restorer->call, &error) != PSKV_OK)
            sim_fail(restorer->script->seed, "a restore failed: %s", error.message);
        if (restorer->num_checkpoint_ops == 0)
            plan_checkpoint_ops(restorer);
        if (restorer->next == restorer->num_checkpoint_ops)
            return true;
        const checkpoint_op *next = &restorer->checkpoint_ops[restorer->next++];
        pskv_client_release(restorer->client, restorer->call);
        restorer->call =
            pskv_client_checkpoint_op(restorer->client, next->partition,
                                      (pskv_checkpoint_op){.verb = next->verb}, next->loads);
    }
    return false;
}
