/* A random job, and what serial training says of it. The model here shares no code with pskv. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SIM_WORKERS 5
#define SIM_SERVERS 3
#define SIM_PARTITIONS (3 * SIM_SERVERS)
#define SIM_KEYS 5
#define SIM_GENERATIONS 4 /* the last one only reads */
#define SIM_STEPS 5
#define SIM_ELEMENTS 160
#define SIM_ROWS 40 /* of a table */
#define SIM_DIM 4
#define SIM_DIRECTORIES 2
/* One job in so many has only small, synchronous keys, whose pushes travel in batches. */
#define SIM_SMALL_KEYS_EVERY 5

typedef enum sim_kind {
    SIM_ALL_REDUCE, /* sync, float32, summed, no rule */
    SIM_DESCENT,    /* sync, float32, weighted mean, SGD with a changing rate, and some NaN */
    SIM_STALE,      /* bounded staleness; each worker adds 1 to bits of its own */
    SIM_ASYNC,      /* the same, unbounded */
    SIM_COUNTING,   /* the same, sync */
    SIM_NUM_KINDS
} sim_kind;

typedef struct sim_key {
    char name[8];
    sim_kind kind;
    bool table;
    uint64_t rows;  /* the bound on a table's ids, or 0 */
    uint32_t count; /* elements: for a table, those of all its rows */
    uint32_t staleness;
    uint32_t creator;    /* the rank whose first value counts */
    uint32_t created_in; /* SIM_GENERATIONS if never */
    /* Sync keys, after each number of rounds of each generation. */
    float values[SIM_GENERATIONS][SIM_STEPS + 1][SIM_ELEMENTS];
    uint64_t versions[SIM_GENERATIONS][SIM_STEPS + 1];
    bool skipped[SIM_GENERATIONS][SIM_STEPS];
} sim_key;

typedef enum sim_ending {
    SIM_BARRIER,
    SIM_ALLGATHER,
    SIM_SAVE,
    SIM_RESTORE, /* gives new values to the keys that are modelled */
    SIM_READ
} sim_ending;

/* What the workers have done with a key so far, over all their incarnations. */
typedef struct sim_key_facts {
    uint32_t begun_pushes[SIM_WORKERS];
    uint32_t acknowledged_pushes; /* of the mortal worker */
    /* The latest that a pull has shown in every element: of a key that counts, or is modelled. */
    uint32_t seen_pushes[SIM_WORKERS], seen_moment;
} sim_key_facts;

typedef struct sim_save_counts {
    uint64_t beside_pushes; /* saves that were read while workers pushed */
    uint64_t of_changes,
        compared;              /* that had a layer of changes; and a full one to hold it against */
    uint64_t removed, expired; /* ids that such layers took away */
    uint64_t lost;             /* instants */
} sim_save_counts;

typedef struct sim_serving_counts {
    uint64_t of_changes, failed;   /* loads */
    uint64_t reads_of_older;       /* checkpoints than the latest */
    uint64_t reads_in_loads, gone; /* the second found their checkpoint on no server */
} sim_serving_counts;

/* What depends on how the job runs, and so is noted as it happens. */
typedef struct sim_facts {
    sim_key_facts keys[SIM_KEYS];
    bool restoring;
    uint32_t restores; /* that have ended */
    bool has_gone_on;  /* a worker has called another collective after a restore */
    uint32_t late_restores, skipped_restores; /* of restarted workers */
    uint32_t late_copies;                     /* of pushes that were deferred for long */
    uint32_t reads, reads_in_restores;        /* of the observer */
    uint32_t worker_strikes, server_strikes;  /* that the job is to survive */
    bool late_backup_took_over;               /* or may have: one that the job did not start with */
    sim_save_counts saves;
    sim_serving_counts serving;
    struct sim_image *saved[SIM_DIRECTORIES]; /* the last checkpoint in each, or NULL */
    /* Times of life.h: the latest that every chunk is known to have reached, and that any may. */
    uint32_t reached_time, latest_time;
    uint32_t scans, long_scans;            /* the second, across a round */
    uint32_t compared_copies, half_copies; /* of the table, after a turn of a backup */
} sim_facts;

typedef struct sim_script {
    uint64_t seed;
    uint32_t num_workers, num_servers, num_partitions, num_keys, num_generations;
    uint32_t steps[SIM_WORKERS][SIM_GENERATIONS];
    uint32_t closes_in[SIM_WORKERS]; /* the generation at whose end it closes */
    sim_ending endings[SIM_GENERATIONS];
    sim_key keys[SIM_KEYS];
    /* The rank that the job may lose, or SIM_WORKERS. What it adds depends on when it dies, so all
     * keys then count pushes. */
    uint32_t mortal;
    sim_facts *facts;
    struct sim_life *life; /* one more table, or NULL */
} sim_script;

/* One worker's push in one step. */
typedef struct sim_push {
    float values[SIM_ELEMENTS];
    uint32_t rows[SIM_ROWS], num_rows; /* for a table; they may repeat */
    double weight, lr;
    bool poisoned;
} sim_push;

/* Whether the script has its values; any other key counts pushes. */
static inline bool sim_key_is_modelled(const sim_key *key)
{
    return key->kind == SIM_ALL_REDUCE || key->kind == SIM_DESCENT;
}

/* Numbers the states of a modelled key in order. */
static inline uint32_t sim_moment(uint32_t generation, uint32_t rounds)
{
    return generation * (SIM_STEPS + 1) + rounds;
}

static inline bool sim_script_has_mortal(const sim_script *script)
{
    return script->mortal < SIM_WORKERS;
}

/* Where a worker may die, restores change no key. Some such jobs say that they found nothing. */
static inline bool sim_script_finds_no_checkpoint(const sim_script *script)
{
    return sim_script_has_mortal(script) && script->seed % 3 == 0;
}

/* It borrows `facts`. With `saves_often`, most generations end with a save. */
void sim_script_make(sim_script *script, uint64_t seed, bool has_mortal, bool saves_often,
                     sim_facts *facts);
uint32_t sim_script_restores_before(const sim_script *script, uint32_t generation);
void sim_script_push(const sim_script *script, uint32_t key, uint32_t rank, uint32_t generation,
                     uint32_t step, sim_push *push);
float sim_script_first_value(const sim_script *script, uint32_t rank, uint32_t element);
/* A worker's pushes to a key before a generation. */
uint32_t sim_script_pushes_before(const sim_script *script, uint32_t key, uint32_t rank,
                                  uint32_t generation);
uint64_t sim_row_id(const sim_key *key, uint32_t row);
