/* The table of a job whose rows are admitted, expire, and are set and deleted: what each worker
 * does to it, and a plain model of what follows. Only the rows' first values come from pskv.
 *
 * In a step, a worker pushes, pulls, and then sets and deletes rows that it owns. Nobody pulls a
 * row that another is deleting, so the order among the workers does not change the outcome. */
#pragma once

#include "pskv.h"
#include "tests/sim/script.h"

#define SIM_TABLE "life"
#define SIM_IDS 64
#define SIM_MOMENTUM 0.5f

typedef enum sim_phase {
    SIM_PUSHED,
    SIM_PULLED,
    SIM_WRITTEN,
    SIM_PHASES
} sim_phase;

#define SIM_TIMES (SIM_GENERATIONS * (SIM_STEPS + 1) * SIM_PHASES)

/* Numbers the table's states in order. */
static inline uint32_t sim_time(uint32_t generation, uint32_t rounds, sim_phase phase)
{
    return sim_moment(generation, rounds) * SIM_PHASES + phase;
}

static inline uint32_t sim_time_generation(uint32_t time)
{
    return time / sim_time(1, 0, SIM_PUSHED);
}

typedef struct sim_row {
    bool exists;
    bool is_written; /* set or deleted in this phase */
    uint32_t count;  /* of a candidate */
    uint32_t age;
    float low[SIM_DIM], high[SIM_DIM]; /* which differ only by stochastic rounding */
    float momentum[SIM_DIM];
} sim_row;

typedef struct sim_table_state {
    uint32_t restores;
    uint64_t version, expired, deleted;
    sim_row rows[SIM_IDS];
} sim_table_state;

typedef struct sim_life {
    const sim_script *script;
    pskv_table_options options; /* without its optimizer and first rows */
    bool has_momentum;
    /* Every worker takes part in each round. Otherwise each names only the rows that it owns, and
     * the model knows just the generation that the others are in. */
    bool is_in_step;
    bool is_modelled; /* otherwise which rows it has depends on eviction, or on timing */
    uint64_t ids[SIM_IDS];
    float first_values[SIM_IDS][SIM_DIM];
    sim_table_state states[SIM_TIMES];
} sim_life;

typedef struct sim_rows {
    uint32_t count, rows[SIM_IDS];
    float values[SIM_IDS][SIM_DIM];
} sim_rows;

/* What one worker does in one step. */
typedef struct sim_deeds {
    sim_rows pushed, pulled, set, deleted;
    double weight;
} sim_deeds;

/* For a script that is otherwise complete, which it borrows. The caller frees it. */
sim_life *sim_life_new(const sim_script *script);
void sim_life_first_rows(const sim_life *life, sim_rows *given);
/* `pushes` counts this step's. */
void sim_life_deeds(const sim_life *life, uint32_t rank, uint32_t generation, uint32_t pushes,
                    sim_deeds *deeds);
/* The row with this id, which must be one of the table's. */
uint32_t sim_life_row(const sim_life *life, uint64_t id);

static inline uint32_t sim_life_owner(const sim_life *life, uint32_t row)
{
    return row % life->script->num_workers;
}
