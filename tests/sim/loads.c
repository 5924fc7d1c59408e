#include "tests/sim/loads.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/tensor/half.h"

#define ELEMENTS_AT_ONCE 24
#define RECORD_BYTES_AT_ONCE 256

struct sim_load_op {
    uint32_t partition;
    pskv_checkpoint_op op;
    pskv_slice payload;
};

void sim_loads_clear(sim_loads *loads, pskv_client *client)
{
    if (loads->call)
        pskv_client_release(client, loads->call);
    sim_loads_drop_from(loads, 0);
    free(loads->ops);
    *loads = (sim_loads){.script = loads->script};
}

void sim_loads_drop_from(sim_loads *loads, size_t first)
{
    while (loads->count > first)
        pskv_slice_drop(&loads->ops[--loads->count].payload);
}

static void add_op(sim_loads *loads, struct sim_load_op op)
{
    loads->ops = pskv_memory_grow(loads->ops, &loads->capacity, loads->count + 1, sizeof op);
    loads->ops[loads->count++] = op;
}

void sim_loads_add_for_all(sim_loads *loads, pskv_checkpoint_op op, pskv_slice payload)
{
    for (uint32_t partition = 0; partition < loads->script->num_partitions; partition++)
        add_op(loads, (struct sim_load_op){partition, op, pskv_slice_ref(payload)});
}

void sim_loads_add(sim_loads *loads, const pskv_key_spec *spec, pskv_load load)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    load.key = spec->id;
    pskv_codec_load(&codec, &load);
    add_op(loads,
           (struct sim_load_op){pskv_key_partition(spec, load.chunk, loads->script->num_partitions),
                                {.verb = PSKV_OP_LOAD},
                                pskv_codec_output(&codec)});
}

static void add_elements(sim_loads *loads, const pskv_key_spec *spec, const float *values)
{
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        size_t count = pskv_key_chunk_elements(spec, chunk);
        for (size_t done = 0; done < count; done += ELEMENTS_AT_ONCE)
            sim_loads_add(
                loads, spec,
                (pskv_load){PSKV_LOAD_ELEMENTS, .chunk = chunk, .offset = done * sizeof *values,
                            .data = values + pskv_key_chunk_start(spec, chunk) + done,
                            .size = PSKV_MIN(ELEMENTS_AT_ONCE, count - done) * sizeof *values});
    }
}

static void add_rows(sim_loads *loads, const pskv_key_spec *spec, const sim_key *key,
                     const float *values)
{
    for (uint32_t row = 0; row < SIM_ROWS; row++) {
        struct __attribute__((packed)) {
            uint64_t id;
            float values[SIM_DIM];
            uint8_t mark[PSKV_ROW_MARK_BYTES];
        } record = {.id = sim_row_id(key, row)};
        memcpy(record.values, values + (size_t)row * SIM_DIM, sizeof record.values);
        sim_loads_add(loads, spec,
                      (pskv_load){PSKV_LOAD_ROWS, .chunk = pskv_key_chunk_of_row(spec, record.id),
                                  .data = &record, .size = sizeof record});
    }
}

void sim_loads_add_values(sim_loads *loads, const pskv_key_spec *spec, const sim_key *key,
                          const float *values)
{
    if (spec->table)
        add_rows(loads, spec, key, values);
    else
        add_elements(loads, spec, values);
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
    *to++ = (uint8_t)(id % 5 ? id * 37 : PSKV_UNKNOWN_USES); /* any uses, in any sector */
    return mempcpy(to, &row->age, sizeof row->age);
}

void sim_loads_add_life(sim_loads *loads, const pskv_key_spec *spec, pskv_load_kind kind,
                        const sim_life *life, const sim_row *rows)
{
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        uint8_t records[RECORD_BYTES_AT_ONCE + sizeof(sim_row)], *to = records;
        for (uint32_t i = 0; i < SIM_IDS; i++) {
            const sim_row *row = &rows[i];
            pskv_saved_candidate candidate = {life->ids[i], row->count, row->age};
            bool is_here = pskv_key_chunk_of_row(spec, life->ids[i]) == chunk;
            if (is_here && kind == PSKV_LOAD_ROWS && row->exists)
                to = write_row(life, life->ids[i], row, to);
            else if (is_here && kind == PSKV_LOAD_CANDIDATES && row->count > 0)
                to = mempcpy(to, &candidate, sizeof candidate);
            else if (is_here && kind == PSKV_LOAD_REMOVED && row->exists)
                to = mempcpy(to, &life->ids[i], sizeof *life->ids);
            size_t size = (size_t)(to - records);
            if (size < (i + 1 < SIM_IDS ? RECORD_BYTES_AT_ONCE : 1))
                continue;
            sim_loads_add(loads, spec,
                          (pskv_load){kind, .chunk = chunk, .data = records, .size = size});
            to = records;
        }
    }
}

bool sim_loads_send(sim_loads *loads, pskv_client *client)
{
    while (!loads->call || pskv_call_is_over(loads->call)) {
        pskv_error error;
        if (sim_has_failed(client))
            return true;
        if (loads->call && pskv_call_outcome(loads->call, &error) != PSKV_OK)
            sim_fail(loads->script->seed, "a load failed: %s", error.message);
        if (loads->next == loads->count)
            return true;
        if (loads->call)
            pskv_client_release(client, loads->call);
        const struct sim_load_op *next = &loads->ops[loads->next++];
        loads->call = pskv_client_checkpoint_op(client, next->partition, next->op, next->payload);
    }
    return false;
}
