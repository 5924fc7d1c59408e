#include "tests/sim/saved_table.h"

#include <inttypes.h>
#include <string.h>

#include "common/checkpoint/saved_key.h"
#include "tests/sim/actor.h"

/* Empty if the part has no such tensor. */
static pskv_slice find_array(const json_t *header, const uint8_t *data, uint32_t chunk,
                             pskv_array array)
{
    const json_t *about =
        json_object_get(header, pskv_tensor_name_make(SIM_TABLE, chunk, array).text);
    const json_t *offsets = json_object_get(about, "data_offsets");
    size_t begin = (size_t)json_integer_value(json_array_get(offsets, 0));
    return (pskv_slice){NULL, data + begin,
                        (size_t)json_integer_value(json_array_get(offsets, 1)) - begin};
}

/* Leaves `to` as it is if the array has no such element. */
static void read_element(pskv_slice array, size_t index, void *to, size_t size)
{
    if ((index + 1) * size <= array.size)
        memcpy(to, array.data + index * size, size);
}

static void add_chunk(sim_saved_table *saved, const sim_life *life, const pskv_slice *arrays)
{
    size_t count = arrays[PSKV_ARRAY_IDS].size / sizeof(uint64_t);
    for (size_t i = 0; i < count; i++) {
        pskv_slice values = arrays[PSKV_ARRAY_VALUE];
        sim_row *row = &saved->rows[sim_sighting_add(
            &saved->sighting, life, pskv_id_at(arrays[PSKV_ARRAY_IDS].data, PSKV_ARRAY_OF_IDS, i),
            values.data + i * (values.size / count))];
        row->exists = true;
        read_element(arrays[PSKV_ARRAY_AGES], i, &row->age, sizeof row->age);
        read_element(arrays[PSKV_ARRAY_SLOT], i, row->momentum, sizeof row->momentum);
    }
    pskv_saved_candidate candidate = {0};
    for (size_t i = 0; i < arrays[PSKV_ARRAY_CANDIDATES].size / sizeof candidate; i++) {
        read_element(arrays[PSKV_ARRAY_CANDIDATES], i, &candidate, sizeof candidate);
        sim_row *row = &saved->rows[sim_life_row(life, candidate.id)];
        if (row->exists || row->count > 0 || candidate.count == 0 ||
            candidate.count >= life->options.min_count)
            sim_fail(life->script->seed, "wrong result: a save holds a candidate that is none");
        *row = (sim_row){.count = candidate.count, .age = candidate.age};
    }
    pskv_dropped_rows dropped = {0};
    read_element(arrays[PSKV_ARRAY_DROPPED], 0, &dropped, sizeof dropped);
    pskv_dropped_rows_add(&saved->dropped, dropped);
}

void sim_saved_table_add(sim_saved_table *saved, const sim_life *life, const json_t *header,
                         const uint8_t *data)
{
    for (uint32_t chunk = 0; chunk < life->script->num_partitions; chunk++) {
        pskv_slice arrays[PSKV_NUM_ARRAYS];
        if (find_array(header, data, chunk, PSKV_ARRAY_DROPPED).size == 0)
            continue;
        for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
            arrays[array] = find_array(header, data, chunk, array);
        add_chunk(saved, life, arrays);
    }
}

static bool is_same(const sim_life *life, const sim_row *saved, const sim_row *row)
{
    bool has_age = life->options.ttl && (row->exists || row->count > 0);
    bool is_right = saved->count == row->count && saved->age == (has_age ? row->age : 0);
    for (size_t i = 0; i < SIM_DIM; i++)
        is_right &= saved->momentum[i] == row->momentum[i];
    return is_right;
}

void sim_saved_table_check(sim_saved_table *saved, const sim_life *life, uint32_t generation)
{
    uint32_t time = sim_time(generation, SIM_STEPS, SIM_WRITTEN);
    const sim_table_state *state = &life->states[time];
    sim_sighting_end(&saved->sighting);
    sim_sighting_check(&saved->sighting, life,
                       (sim_window){"a save", SIM_ONLOOKER, time, time, .is_at_rest = true});
    for (uint32_t i = 0; i < SIM_IDS; i++) {
        const sim_row *row = &saved->rows[i];
        if (row->age > life->options.ttl ||
            (sim_row_is_known(life, i) && !is_same(life, row, &state->rows[i])))
            sim_fail(life->script->seed,
                     "wrong result: a save holds row %u with count %u, age %u and momentum %g", i,
                     row->count, row->age, row->momentum[0]);
    }
    if (life->is_modelled && !sim_script_has_mortal(life->script) &&
        (saved->dropped.expired != state->expired || saved->dropped.deleted != state->deleted))
        sim_fail(life->script->seed,
                 "wrong result: a save says that %" PRIu64 " rows expired, and %" PRIu64
                 " were deleted",
                 saved->dropped.expired, saved->dropped.deleted);
}
