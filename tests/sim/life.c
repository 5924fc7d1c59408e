#include "tests/sim/life.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "server/table/initializer.h"
#include "tests/sim/actor.h"

/* From about here on, servers keep an expired row through some more updates. */
#define LONG_TTL 12

static uint32_t below(uint64_t *random, uint32_t bound)
{
    return (uint32_t)pskv_random_below(random, bound);
}

uint32_t sim_life_row(const sim_life *life, uint64_t id)
{
    for (uint32_t row = 0; row < SIM_IDS; row++)
        if (life->ids[row] == id)
            return row;
    sim_fail(life->script->seed, "wrong result: the table has id %" PRIu64 ", which nobody named",
             id);
}

/* To a number of the table's dtype, in the direction of `whole`. */
static float round_with(const sim_life *life, float value, float (*whole)(float))
{
    int exponent;
    frexpf(value, &exponent);
    int last_place = life->options.dtype == PSKV_FLOAT16    ? PSKV_MAX(exponent - 11, -24)
                     : life->options.dtype == PSKV_BFLOAT16 ? exponent - 8
                                                            : exponent - 24;
    return ldexpf(whole(ldexpf(value, -last_place)), last_place);
}

static void add_value(sim_rows *list, uint32_t row, uint64_t *random)
{
    for (size_t i = 0; i < SIM_DIM; i++)
        list->values[list->count][i] = 100 * ((float)pskv_random_unit(random) - 0.5f);
    list->rows[list->count++] = row;
}

void sim_life_first_rows(const sim_life *life, sim_rows *given)
{
    uint64_t random = pskv_mix(life->script->seed + 5);
    given->count = 0;
    for (uint32_t row = 0, count = below(&random, 2) * below(&random, SIM_IDS); row < count; row++)
        add_value(given, row, &random);
}

typedef enum writing {
    NOTHING,
    SET,
    DELETE
} writing;

/* What the row's owner does to it in a step, if it has that step. Steps write most rows, or few. */
static writing writing_of(const sim_life *life, uint32_t row, uint32_t moment)
{
    static const uint32_t odds[] = {3, 8, 16, 200, 200};
    uint64_t step = pskv_mix(pskv_mix(life->script->seed + 6) + moment);
    uint64_t lot = pskv_mix(step + row) % odds[step % PSKV_COUNT(odds)];
    return lot <= DELETE ? (writing)lot : NOTHING;
}

void sim_life_deeds(const sim_life *life, uint32_t rank, uint32_t generation, uint32_t pushes,
                    sim_deeds *deeds)
{
    uint32_t moment = sim_moment(generation, pushes);
    uint64_t random = pskv_mix(life->script->seed + 7) + pskv_mix(moment * SIM_WORKERS + rank);
    deeds->pushed.count = deeds->pulled.count = deeds->set.count = deeds->deleted.count = 0;
    deeds->weight = life->options.reduce == PSKV_MEAN ? below(&random, 4) : 1;
    for (uint32_t left = below(&random, SIM_IDS >> below(&random, 3)); left > 0; left--) {
        uint32_t row = below(&random, SIM_IDS);
        if (!life->is_in_step && sim_life_owner(life, row) != rank)
            continue;
        /* Sums of these are exact in 16 bits. */
        for (size_t i = 0; i < SIM_DIM; i++)
            deeds->pushed.values[deeds->pushed.count][i] = (float)below(&random, 9) - 4;
        deeds->pushed.rows[deeds->pushed.count++] = row;
    }
    for (uint32_t row = 0, rarity = 1u << below(&random, 5); row < SIM_IDS; row++) {
        bool is_own = sim_life_owner(life, row) == rank;
        writing what = writing_of(life, row, moment);
        if (below(&random, rarity) == 0 && (is_own || (life->is_in_step && what != DELETE)))
            deeds->pulled.rows[deeds->pulled.count++] = row;
        if (is_own && what != NOTHING)
            add_value(what == SET ? &deeds->set : &deeds->deleted, row, &random);
    }
}

static void create(const sim_life *life, sim_row *row, const float *value)
{
    *row = (sim_row){.exists = true};
    for (size_t i = 0; i < SIM_DIM; i++)
        row->low[i] = row->high[i] = round_with(life, value[i], rintf);
}

static void descend(const sim_life *life, sim_row *row, const float *sum, double weight)
{
    for (size_t i = 0; i < SIM_DIM; i++) {
        float step = life->options.reduce == PSKV_MEAN ? sum[i] / (float)weight : sum[i];
        if (life->has_momentum)
            step = row->momentum[i] = SIM_MOMENTUM * row->momentum[i] + step;
        row->low[i] = round_with(life, row->low[i] - step, floorf);
        row->high[i] = round_with(life, row->high[i] - step, ceilf);
    }
}

static void update(const sim_life *life, sim_table_state *state, const sim_deeds *all, size_t count)
{
    float sums[SIM_IDS][SIM_DIM] = {{0}};
    bool is_named[SIM_IDS] = {false};
    double weight = 0;
    for (const sim_deeds *each = all; each < all + count; weight += each++->weight) {
        for (size_t i = 0; i < each->pushed.count && each->weight > 0; i++) {
            is_named[each->pushed.rows[i]] = true;
            for (size_t k = 0; k < SIM_DIM; k++)
                sums[each->pushed.rows[i]][k] += (float)each->weight * each->pushed.values[i][k];
        }
    }
    state->version += weight > 0;
    for (size_t i = 0; i < SIM_IDS && weight > 0; i++) {
        sim_row *row = &state->rows[i];
        if (is_named[i] && !row->exists && ++row->count >= life->options.min_count)
            create(life, row, life->first_values[i]);
        if (is_named[i] && row->exists)
            descend(life, row, sums[i], weight);
        row->age = is_named[i] ? 1 : row->age + 1;
        if (life->options.ttl && row->age > life->options.ttl) {
            state->expired += row->exists;
            *row = (sim_row){0};
        }
    }
}

static void pull(const sim_life *life, sim_table_state *state, const sim_rows *pulled)
{
    for (const uint32_t *row = pulled->rows; row < pulled->rows + pulled->count; row++)
        if (life->options.min_count == 1 && !state->rows[*row].exists)
            create(life, &state->rows[*row], life->first_values[*row]);
}

static void set(const sim_life *life, sim_table_state *state, const sim_rows *given)
{
    for (size_t i = 0; i < given->count; i++) {
        create(life, &state->rows[given->rows[i]], given->values[i]);
        state->rows[given->rows[i]].is_written = true;
    }
}

static void erase(sim_table_state *state, const sim_rows *deleted)
{
    for (const uint32_t *row = deleted->rows; row < deleted->rows + deleted->count; row++) {
        state->deleted += state->rows[*row].exists;
        state->rows[*row] = (sim_row){.is_written = true};
    }
}

/* Fills in the states of the phases, the first of which has what came before. */
static void play_step(sim_life *life, uint32_t generation, uint32_t pushes)
{
    sim_table_state *states = &life->states[sim_time(generation, pushes, SIM_PUSHED)];
    sim_deeds all[SIM_WORKERS];
    size_t count = 0;
    for (uint32_t rank = 0; rank < life->script->num_workers && pushes > 0; rank++)
        if (pushes <= life->script->steps[rank][generation])
            sim_life_deeds(life, rank, generation, pushes, &all[count++]);
    for (size_t row = 0; row < SIM_IDS; row++)
        states->rows[row].is_written = false;
    update(life, &states[SIM_PUSHED], all, count);
    states[SIM_PULLED] = states[SIM_PUSHED];
    for (size_t i = 0; i < count; i++)
        pull(life, &states[SIM_PULLED], &all[i].pulled);
    states[SIM_WRITTEN] = states[SIM_PULLED];
    for (size_t i = 0; i < count; i++) {
        set(life, &states[SIM_WRITTEN], &all[i].set);
        erase(&states[SIM_WRITTEN], &all[i].deleted);
    }
}

/* To what the latest save held, or else to any earlier state, with any ages. Its version may be
 * about to outgrow 32 bits. */
static void restore(sim_life *life, uint32_t time, uint64_t *random)
{
    uint32_t source = 0;
    for (uint32_t generation = 0; generation < sim_time_generation(time); generation++)
        if (life->script->endings[generation] == SIM_SAVE)
            source = sim_time(generation, SIM_STEPS, SIM_WRITTEN);
    sim_table_state *state = &life->states[time];
    *state = life->states[source ? source : below(random, time)];
    state->restores = state[-1].restores + 1;
    state->version = below(random, 2) ? state->version : UINT32_MAX - below(random, 3);
    for (sim_row *row = state->rows; row < state->rows + SIM_IDS; row++) {
        memcpy(row->high, row->low, sizeof row->low);
        row->age = source ? row->age : below(random, (uint32_t)life->options.ttl + 1);
    }
}

static void declare(sim_life *life, uint64_t *random)
{
    static const pskv_dtype dtypes[] = {PSKV_FLOAT32, PSKV_FLOAT16, PSKV_BFLOAT16};
    pskv_table_options *options = &life->options;
    *options = (pskv_table_options){.dim = SIM_DIM, .init = PSKV_INIT_NORMAL, .std = 1};
    options->dtype = dtypes[below(random, PSKV_COUNT(dtypes))];
    options->mode = below(random, 4) ? PSKV_MODE_SYNC : PSKV_MODE_STALE + below(random, 2);
    options->staleness = options->mode == PSKV_MODE_STALE ? below(random, 3) : 0;
    life->is_in_step = options->mode == PSKV_MODE_SYNC && !sim_script_has_mortal(life->script);
    options->reduce = life->is_in_step && below(random, 2) ? PSKV_MEAN : PSKV_SUM;
    options->rows = below(random, 3) ? (uint64_t)below(random, 2) << 32 : SIM_IDS;
    options->min_count = below(random, 2) ? 1 : 2 + below(random, 3);
    bool has_zeros = options->min_count > 1 || below(random, 2);
    options->missing = has_zeros ? PSKV_MISSING_ZEROS : PSKV_MISSING_INIT;
    options->ttl = below(random, life->is_in_step ? 4 : 8) < 3 ? 1 + below(random, 4) : 0;
    options->ttl += options->ttl && below(random, life->is_in_step ? 4 : 2) == 0 ? LONG_TTL : 0;
    options->max_bytes = below(random, 5) ? 0 : 600 + below(random, 2000);
    life->has_momentum = below(random, 2);
    life->is_modelled = !options->max_bytes && (life->is_in_step || !options->ttl);
}

static void choose_ids(sim_life *life)
{
    const pskv_key_spec spec = {.name = SIM_TABLE,
                                .dtype = PSKV_FLOAT32,
                                .count = SIM_DIM,
                                .fill = life->options.init,
                                .std = life->options.std};
    for (uint32_t row = 0; row < SIM_IDS; row++) {
        life->ids[row] = life->options.rows == SIM_IDS
                             ? row
                             : sim_row_id(&(sim_key){.rows = life->options.rows}, row);
        pskv_fill_rows(&spec, pskv_kernels_select("portable"), pskv_fill_salt(&spec),
                       &life->ids[row], &(void *){life->first_values[row]}, 1);
        for (float *each = life->first_values[row]; each < life->first_values[row] + SIM_DIM;
             each++)
            *each = round_with(life, *each, rintf);
    }
}

sim_life *sim_life_new(const sim_script *script)
{
    uint64_t random = pskv_mix(script->seed + 4);
    sim_life *life = pskv_memory_new(1, sizeof *life);
    life->script = script;
    declare(life, &random);
    choose_ids(life);
    sim_rows first;
    sim_life_first_rows(life, &first);
    set(life, life->states, &first);
    for (uint32_t generation = 0; generation < script->num_generations; generation++) {
        for (uint32_t pushes = 0; pushes <= SIM_STEPS; pushes++) {
            uint32_t time = sim_time(generation, pushes, SIM_PUSHED);
            if (time > 0)
                life->states[time] = life->states[time - 1];
            if (time > 0 && pushes == 0 && script->endings[generation - 1] == SIM_RESTORE &&
                !sim_script_has_mortal(script))
                restore(life, time, &random);
            play_step(life, generation, pushes);
        }
    }
    return life;
}
