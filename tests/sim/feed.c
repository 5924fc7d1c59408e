#include "tests/sim/feed.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"

/* A serving job has exactly the values that it is given, and no state or candidates. */
static void keep_values(sim_life *life)
{
    life->is_modelled = true;
    life->has_momentum = false;
    life->options.max_bytes = 0;
    for (sim_table_state *state = life->states; state < life->states + SIM_TIMES; state++) {
        for (sim_row *row = state->rows; row < state->rows + SIM_IDS; row++) {
            memcpy(row->high, row->low, sizeof row->low);
            row->count = 0;
            row->age = life->options.ttl ? row->age : 0;
        }
    }
}

sim_feed *sim_feed_new(const sim_script *trained)
{
    sim_feed *feed = pskv_memory_new(1, sizeof *feed);
    feed->trained = *trained;
    feed->trained.life = sim_life_new(&feed->trained);
    keep_values(feed->trained.life);
    uint64_t random = pskv_mix(trained->seed + 9);
    for (uint32_t moment = 0; moment < sim_moment(trained->num_generations, 0) &&
                              feed->num_checkpoints < SIM_CHECKPOINTS;
         moment += 1 + (uint32_t)pskv_random_below(&random, 4))
        feed->times[feed->num_checkpoints++] = moment * SIM_PHASES + SIM_WRITTEN;
    return feed;
}

void sim_feed_free(sim_feed *feed)
{
    if (feed)
        free(feed->trained.life);
    free(feed);
}

static uint32_t rounds_at(uint32_t time)
{
    return time / SIM_PHASES % (SIM_STEPS + 1);
}

const float *sim_feed_values(const sim_feed *feed, uint32_t key, uint32_t time)
{
    const sim_key *own = &feed->trained.keys[key];
    uint32_t generation = sim_time_generation(time);
    bool has_it = sim_key_is_modelled(own) && !own->table && own->created_in <= generation;
    return has_it ? own->values[generation][rounds_at(time)] : NULL;
}

static pskv_saved_key saved_key(pskv_key_spec spec, uint64_t version)
{
    spec.ndim = 1;
    spec.mode = PSKV_MODE_SYNC;
    spec.optimizer = PSKV_OPTIMIZER_INIT;
    PSKV_ASSERT(pskv_key_check(&spec, NULL) == PSKV_OK);
    return (pskv_saved_key){spec, version, spec.optimizer,
                            .arrays = 1u << PSKV_ARRAY_VALUE | pskv_saved_key_table_arrays(&spec)};
}

size_t sim_feed_keys(const sim_feed *feed, uint32_t time, pskv_saved_key keys[SIM_KEYS + 1])
{
    const sim_life *life = feed->trained.life;
    const pskv_table_options *options = &life->options;
    size_t count = 0;
    keys[count++] = saved_key((pskv_key_spec){.name = SIM_TABLE,
                                              .dtype = options->dtype,
                                              .shape = {SIM_DIM},
                                              .table = true,
                                              .fill = options->init,
                                              .std = options->std,
                                              .rows = options->rows,
                                              .ttl = options->ttl,
                                              .min_count = options->min_count,
                                              .missing = options->missing},
                              life->states[time].version);
    for (uint32_t index = 0; index < feed->trained.num_keys; index++) {
        const sim_key *key = &feed->trained.keys[index];
        if (sim_feed_values(feed, index, time))
            keys[count++] = saved_key((pskv_key_spec){.name = (char *)key->name,
                                                      .dtype = PSKV_FLOAT32,
                                                      .shape = {key->count}},
                                      key->versions[sim_time_generation(time)][rounds_at(time)]);
    }
    return count;
}

/* Leaves out the rows that have only aged. A row that has expired is not among the removed. */
static void find_changes(const sim_life *life, uint32_t held, uint32_t time, sim_row *changed,
                         sim_row *removed)
{
    const sim_table_state *before = &life->states[held];
    uint64_t aged_by = life->options.ttl ? life->states[time].version - before->version : 0;
    for (size_t i = 0; i < SIM_IDS; i++) {
        const sim_row *row = &before->rows[i];
        bool lives = row->exists && row->age + aged_by <= life->options.ttl;
        bool is_same = lives && row->age + aged_by == changed[i].age;
        for (size_t k = 0; k < SIM_DIM; k++)
            is_same &= row->low[k] == changed[i].low[k];
        removed[i].exists = lives && !changed[i].exists;
        changed[i].exists &= !is_same;
    }
}

static void add_for_chunks(sim_loads *loads, const pskv_key_spec *spec, pskv_load load)
{
    for (; load.chunk < spec->num_chunks; load.chunk++)
        sim_loads_add(loads, spec, load);
}

static void plan_table(const sim_life *life, uint32_t time, const uint32_t *held,
                       const pskv_saved_key *saved, sim_loads *loads)
{
    sim_table_state state = life->states[time];
    sim_row removed[SIM_IDS] = {0};
    if (held)
        find_changes(life, *held, time, state.rows, removed);
    add_for_chunks(loads, &saved->spec,
                   (pskv_load){PSKV_LOAD_KEY, *saved, held ? PSKV_ROWS_KEPT : PSKV_ROWS_COMPARED,
                               .dropped = {.expired = state.expired, .deleted = state.deleted}});
    sim_loads_add_life(loads, &saved->spec, PSKV_LOAD_ROWS, life, state.rows);
    sim_loads_add_life(loads, &saved->spec, PSKV_LOAD_REMOVED, life, removed);
    if (!held)
        add_for_chunks(loads, &saved->spec, (pskv_load){.kind = PSKV_LOAD_NO_MORE});
}

void sim_feed_plan(const sim_feed *feed, uint32_t time, const uint32_t *held,
                   const pskv_saved_key *keys, size_t num_keys, sim_loads *loads)
{
    plan_table(feed->trained.life, time, held, keys, loads);
    for (const pskv_saved_key *saved = keys + 1; saved < keys + num_keys; saved++) {
        uint32_t key = (uint32_t)(saved->spec.name[1] - '0');
        const float *values = sim_feed_values(feed, key, time);
        const float *before = held ? sim_feed_values(feed, key, *held) : NULL;
        if (before && memcmp((const void *)before, (const void *)values,
                             saved->spec.count * sizeof *values) == 0)
            continue;
        add_for_chunks(loads, &saved->spec, (pskv_load){PSKV_LOAD_KEY, .saved = *saved});
        sim_loads_add_values(loads, &saved->spec, NULL, values);
    }
}
