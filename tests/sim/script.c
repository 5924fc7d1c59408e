#include "tests/sim/script.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"

static uint32_t below(uint64_t *random, uint32_t bound)
{
    return (uint32_t)pskv_random_below(random, bound);
}

uint64_t sim_row_id(const sim_key *key, uint32_t row)
{
    return (row % 2 ? UINT64_MAX - row / 2 : pskv_mix(row)) & (key->rows - 1);
}

float sim_script_first_value(const sim_script *script, uint32_t rank, uint32_t element)
{
    return (float)((script->seed + element) % 7 + 10 * (uint64_t)rank);
}

void sim_script_push(const sim_script *script, uint32_t key, uint32_t rank, uint32_t generation,
                     uint32_t step, sim_push *push)
{
    uint64_t random =
        pskv_mix(script->seed) + pskv_mix(key << 24 | rank << 16 | generation << 8 | step);
    bool descent = script->keys[key].kind == SIM_DESCENT;
    for (size_t i = 0; i < SIM_ELEMENTS; i++)
        push->values[i] = ldexpf((float)pskv_random_unit(&random) - 0.5f, (int)below(&random, 12));
    push->num_rows = below(&random, 4) ? below(&random, SIM_ROWS + 1) : 0;
    for (size_t i = 0; i < push->num_rows; i++)
        push->rows[i] = below(&random, SIM_ROWS);
    push->weight = descent ? below(&random, 4) : 1;
    push->lr = 0.5 / (1 + step + generation);
    push->poisoned = descent && push->weight > 0 && below(&random, 12) == 0 &&
                     (script->keys[key].table ? push->num_rows : script->keys[key].count) > 0;
}

uint32_t sim_script_pushes_before(const sim_script *script, uint32_t key, uint32_t rank,
                                  uint32_t generation)
{
    uint32_t pushes = 0;
    for (uint32_t earlier = script->keys[key].created_in; earlier < generation; earlier++)
        pushes += script->steps[rank][earlier];
    return pushes;
}

uint32_t sim_script_restores_before(const sim_script *script, uint32_t generation)
{
    uint32_t restores = 0;
    for (uint32_t earlier = 0; earlier < generation; earlier++)
        restores += script->endings[earlier] == SIM_RESTORE;
    return restores;
}

/* Values that training does not reach, and a version that may be lower than the last. */
static void restore(sim_key *key, uint32_t generation, uint64_t *random)
{
    for (uint32_t i = 0; i < key->count; i++)
        key->values[generation][0][i] = (float)(100000 * generation + below(random, 1000));
    key->versions[generation][0] = below(random, 20);
}

/* A table's push as a dense one: repeated rows are summed in order. */
static void spread_rows(sim_push *push, bool touched[SIM_ELEMENTS])
{
    float dense[SIM_ELEMENTS] = {0};
    memset(touched, 0, SIM_ELEMENTS);
    for (size_t i = 0; i < (size_t)push->num_rows * SIM_DIM; i++) {
        size_t element = (size_t)push->rows[i / SIM_DIM] * SIM_DIM + i % SIM_DIM;
        dense[element] += push->values[i];
        touched[element] = true;
    }
    memcpy(push->values, dense, sizeof dense);
}

static void play_round(sim_script *script, uint32_t index, uint32_t generation, uint32_t step)
{
    sim_key *key = &script->keys[index];
    float *values = key->values[generation][step + 1], sums[SIM_ELEMENTS] = {0};
    bool any[SIM_ELEMENTS] = {false}, touched[SIM_ELEMENTS];
    double total_weight = 0, lr = 0;
    memcpy(values, key->values[generation][step], sizeof sums);
    key->versions[generation][step + 1] = key->versions[generation][step];
    for (uint32_t rank = 0; rank < script->num_workers && generation >= key->created_in; rank++) {
        if (step >= script->steps[rank][generation])
            continue;
        sim_push push;
        sim_script_push(script, index, rank, generation, step, &push);
        memset(touched, true, sizeof touched);
        if (key->table)
            spread_rows(&push, touched);
        key->skipped[generation][step] |= push.poisoned;
        total_weight += push.weight;
        lr = push.lr;
        for (size_t i = 0; i < key->count && push.weight > 0; i++) {
            sums[i] += (float)push.weight * push.values[i];
            any[i] |= touched[i];
        }
    }
    if (total_weight == 0 || key->skipped[generation][step])
        return;
    key->versions[generation][step + 1]++;
    for (size_t i = 0; i < key->count; i++)
        if (any[i])
            values[i] = key->kind == SIM_ALL_REDUCE
                            ? sums[i]
                            : values[i] - (float)lr * (sums[i] / (float)total_weight);
}

static void make_key(sim_script *script, uint32_t index, uint64_t *random)
{
    sim_key *key = &script->keys[index];
    snprintf(key->name, sizeof key->name, "k%u", index);
    key->kind =
        sim_script_has_mortal(script) ? SIM_STALE + below(random, 3) : below(random, SIM_NUM_KINDS);
    key->table = below(random, 3) == 0;
    key->rows = (pskv_mix(script->seed + index) % 2) << 32;
    key->count = key->table         ? SIM_ELEMENTS
                 : below(random, 2) ? below(random, SIM_ELEMENTS + 1)
                                    : below(random, 3);
    if (script->seed % SIM_SMALL_KEYS_EVERY == 0) {
        key->kind = key->kind == SIM_STALE || key->kind == SIM_ASYNC ? SIM_COUNTING : key->kind;
        key->table = false;
        key->count = 1 + key->count % 8;
    }
    key->staleness = key->kind == SIM_STALE ? below(random, 3) : 0;
    /* Workers with no steps in a generation make no init in it either. */
    key->created_in = SIM_GENERATIONS;
    for (uint32_t generation = script->num_generations,
                  first = !sim_script_has_mortal(script) && below(random, 3) == 0;
         generation-- > first;) {
        for (uint32_t rank = script->num_workers; rank-- > 0;) {
            if (script->steps[rank][generation] > 0) {
                key->created_in = generation;
                key->creator = rank;
            }
        }
    }
    for (uint32_t i = 0; i < key->count; i++)
        key->values[0][0][i] = sim_script_first_value(script, key->creator, i);
    for (uint32_t generation = 0; generation < script->num_generations; generation++) {
        if (generation > 0) {
            memcpy(key->values[generation][0], key->values[generation - 1][SIM_STEPS],
                   sizeof key->values[0][0]);
            key->versions[generation][0] = key->versions[generation - 1][SIM_STEPS];
        }
        if (generation > key->created_in && script->endings[generation - 1] == SIM_RESTORE)
            restore(key, generation, random);
        for (uint32_t step = 0; step < SIM_STEPS; step++)
            play_round(script, index, generation, step);
    }
}

/* Whether one worker is left after the generation, and another had more steps in it. The one that
 * is left could not push after a save or a restore. */
static bool leaves_one_behind(const sim_script *script, uint32_t generation)
{
    uint32_t left = 0, own = 0, most = 0;
    for (uint32_t rank = 0; rank < script->num_workers; rank++) {
        most = PSKV_MAX(most, script->steps[rank][generation]);
        if (script->closes_in[rank] > generation) {
            left++;
            own = script->steps[rank][generation];
        }
    }
    return left == 1 && own < most;
}

void sim_script_make(sim_script *script, uint64_t seed, bool has_mortal, bool saves_often,
                     sim_facts *facts)
{
    uint64_t random = pskv_mix(seed);
    memset(script, 0, sizeof *script);
    script->seed = seed;
    script->num_workers = 1 + below(&random, SIM_WORKERS);
    script->num_servers = 1 + below(&random, SIM_SERVERS);
    script->num_partitions =
        script->num_servers * (1 + below(&random, SIM_PARTITIONS / SIM_SERVERS));
    script->num_keys = 1 + below(&random, SIM_KEYS);
    script->num_generations = 2 + below(&random, SIM_GENERATIONS - 1);
    uint32_t last = script->num_generations - 1;
    for (uint32_t rank = 0; rank < script->num_workers; rank++) {
        script->closes_in[rank] = below(&random, 5) ? last : below(&random, last);
        for (uint32_t generation = 0; generation < last && generation <= script->closes_in[rank];
             generation++)
            script->steps[rank][generation] = below(&random, SIM_STEPS + 1);
        /* Whoever dies, another then creates the keys. */
        script->steps[rank][0] += has_mortal && script->steps[rank][0] == 0;
    }
    for (uint32_t generation = 0; generation < SIM_GENERATIONS; generation++)
        script->endings[generation] = below(&random, 6) % 5;
    for (uint32_t generation = 0; generation < last && saves_often; generation++)
        if (pskv_mix(seed + generation) % 8 > 0)
            script->endings[generation] = SIM_SAVE;
    if (has_mortal && below(&random, 2)) /* as programs begin */
        script->endings[0] = SIM_RESTORE;
    script->facts = facts;
    script->mortal = has_mortal ? below(&random, script->num_workers) : SIM_WORKERS;
    for (uint32_t generation = 0; generation < last; generation++)
        if (script->endings[generation] >= SIM_SAVE && leaves_one_behind(script, generation))
            script->endings[generation] = SIM_ALLGATHER;
    for (uint32_t index = 0; index < script->num_keys; index++)
        make_key(script, index, &random);
}
