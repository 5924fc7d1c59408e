/* What a checkpoint must hold: exactly what lived at its instant. */
#include <inttypes.h>
#include <string.h>

#include "tests/sim/image.h"
#include "tests/sim/request.h"
#include "tests/sim/sighting.h"

/* Returns the key's values as a pull would give them. */
static sim_values values_of(const sim_key_image *image, const sim_script *script,
                            const sim_key *key)
{
    sim_values values = {0};
    uint32_t width = key->table ? SIM_DIM : 1;
    size_t bytes = width * (sim_key_is_modelled(key) ? sizeof(float) : sizeof(int64_t));
    for (uint32_t i = 0; i < key->count / width; i++) {
        /* A table that counts has no first rows. */
        if (!image->units[i].exists && (!key->table || sim_key_is_modelled(key)))
            sim_fail(script->seed, "wrong result: a save lacks some of %s", key->name);
        memcpy((uint8_t *)&values + i * bytes, image->units[i].value, bytes);
    }
    return values;
}

static void check_key(const sim_image *image, const sim_script *script, uint32_t index,
                      uint32_t generation)
{
    const sim_key *key = &script->keys[index];
    sim_values values = values_of(&image->keys[index], script, key);
    for (uint32_t i = 0; i < key->count && sim_key_is_modelled(key); i++)
        if (values.floats[i] != key->values[generation][SIM_STEPS][i])
            sim_fail(script->seed, "wrong result: a save holds %g in %s", values.floats[i],
                     key->name);
    for (uint32_t rank = 0; rank < script->num_workers && !sim_key_is_modelled(key); rank++) {
        uint32_t pushes = sim_script_pushes_before(script, index, rank, generation + 1);
        for (uint32_t i = 0; i < key->count; i++) {
            uint32_t seen = sim_values_count(&values, key, i, rank);
            if (rank == script->mortal ? seen > pushes : seen != pushes)
                sim_fail(script->seed,
                         "wrong result: a save holds %u pushes of worker %u to %s, not %u", seen,
                         rank, key->name, pushes);
        }
    }
}

static bool is_same(const sim_life *life, const sim_unit *saved, const sim_row *row)
{
    bool has_age = life->options.ttl && (row->exists || row->count > 0);
    bool is_right = saved->count == row->count && saved->age == (has_age ? row->age : 0);
    float momentum[SIM_DIM];
    memcpy(momentum, saved->state, sizeof momentum);
    for (size_t i = 0; i < SIM_DIM; i++)
        is_right &= momentum[i] == row->momentum[i];
    return is_right;
}

static void check_life(const sim_key_image *image, const sim_life *life, uint32_t generation)
{
    uint32_t time = sim_time(generation, SIM_STEPS, SIM_WRITTEN);
    const sim_table_state *state = &life->states[time];
    sim_sighting sighting = {0};
    for (uint32_t i = 0; i < SIM_IDS; i++)
        if (image->units[i].exists)
            sim_sighting_add(&sighting, life, life->ids[i], image->units[i].value);
    sim_sighting_end(&sighting);
    sim_sighting_check(&sighting, life,
                       (sim_window){"a save", SIM_ONLOOKER, time, time, .is_at_rest = true});
    for (uint32_t i = 0; i < SIM_IDS; i++) {
        const sim_unit *row = &image->units[i];
        if (row->age > life->options.ttl ||
            (sim_row_is_known(life, i) && !is_same(life, row, &state->rows[i])))
            sim_fail(
                life->script->seed,
                "wrong result: a save holds row %u with another count (%u), age (%u) or momentum",
                i, row->count, row->age);
    }
    pskv_dropped_rows dropped = {0};
    for (uint32_t partition = 0; partition < life->script->num_partitions; partition++)
        pskv_dropped_rows_add(&dropped, image->counts[partition].dropped);
    if (life->is_modelled && !sim_script_has_mortal(life->script) &&
        (dropped.expired != state->expired || dropped.deleted != state->deleted))
        sim_fail(life->script->seed,
                 "wrong result: a save says that %" PRIu64 " rows expired, and %" PRIu64
                 " were deleted",
                 dropped.expired, dropped.deleted);
}

void sim_image_check(const sim_image *image, const sim_script *script, uint32_t generation)
{
    static const sim_key_image nothing;
    for (uint32_t key = 0; key < script->num_keys; key++) {
        if (script->keys[key].created_in <= generation)
            check_key(image, script, key, generation);
        else if (memcmp(image->keys[key].units, nothing.units, sizeof nothing.units) != 0)
            sim_fail(script->seed, "wrong result: a save holds key %u, which came later", key);
    }
    if (script->life)
        check_life(&image->keys[SIM_LIFE_KEY], script->life, generation);
}

void sim_image_compare(const sim_image *layered, const sim_image *full, const sim_script *script)
{
    for (uint32_t key = 0; key <= SIM_LIFE_KEY; key++) {
        const sim_key_image *one = &layered->keys[key], *other = &full->keys[key];
        for (uint32_t i = 0; i < SIM_ELEMENTS; i++)
            if (memcmp(&one->units[i], &other->units[i], sizeof *one->units) != 0 ||
                memcmp(&one->counts[i], &other->counts[i], sizeof *one->counts) != 0)
                sim_fail(
                    script->seed,
                    "wrong result: the layers of a save differ from a full one in key %u, at %u",
                    key, i);
    }
}
