/* The keys of the job, and where their chunks go. A key takes its value from the lowest rank that
 * is not sitting out, which depends on what the workers' programs do and never on their timing. */
#pragma once

#include "scheduler/partitions/partitions.h"

typedef enum pskv_key_state {
    PSKV_KEY_AWAITED, /* workers wait for the rank that is to give its value */
    PSKV_KEY_STORING,
    PSKV_KEY_READY
} pskv_key_state;

/* A worker's init or look-up that has no answer yet. A look-up's spec has no name. */
typedef struct pskv_key_waiter {
    uint32_t rank;
    uint64_t query;
    pskv_key_spec spec;
} pskv_key_waiter;

typedef struct pskv_registered_key {
    char *name;
    pskv_key_state state;
    pskv_key_spec spec; /* once it is no longer awaited */
    uint32_t creator;
    pskv_optimizer optimizer; /* as a checkpoint or a worker last gave it; at first, the spec's */
    uint32_t state_bytes; /* for each element, that the heaviest of its optimizers has room for */
    bool rule_was_set;    /* by a worker, since the key was created or restored */
    bool restored;        /* its optimizer is a checkpoint's, which an init need not repeat */
    bool restoring;       /* workers are yet to be told that it was restored */
    bool unjournaled;
    pskv_key_waiter *waiters;
    size_t num_waiters, waiters_capacity;
    TAILQ_ENTRY(pskv_registered_key) link; /* while it is awaited */
} pskv_registered_key;

typedef enum pskv_room {
    PSKV_ROOM_KEPT,
    PSKV_ROOM_ASKED_FOR, /* try again when the servers have answered */
    PSKV_ROOM_LACKING
} pskv_room;

typedef struct pskv_registry {
    pskv_job *job; /* borrowed, as is `partitions` */
    pskv_partition_map *partitions;
    uint64_t chunk_bytes; /* as set; or 0, to follow the links */
    pskv_map keys_by_name;
    pskv_registered_key **keys; /* by id; an awaited key has none */
    size_t num_keys, keys_capacity, num_storing;
    TAILQ_HEAD(, pskv_registered_key) awaited_keys;
    /* Questions that wait for servers to keep room. The peer of each is its worker's rank. */
    pskv_messages postponed;
    pskv_registered_key **unjournaled_keys; /* changed since the journal's last entry */
    size_t num_unjournaled_keys, unjournaled_keys_capacity;
} pskv_registry;

void pskv_registry_init(pskv_registry *self, pskv_partition_map *partitions,
                        const pskv_settings *settings);
void pskv_registry_clear(pskv_registry *self);

/* These handle KEY_INIT, KEY_FIND, KEY_RESTORE, KEY_RESERVE, KEY_RULE and KEY_STORED. */
void pskv_registry_declare(pskv_registry *self, pskv_node *worker, pskv_control *control);
void pskv_registry_find(pskv_registry *self, pskv_node *worker, const pskv_control *control);
void pskv_registry_restore(pskv_registry *self, pskv_node *worker, pskv_control *control);
void pskv_registry_reserve(pskv_registry *self, pskv_node *worker, pskv_control *control);
void pskv_registry_take_rule(pskv_registry *self, pskv_control *control);
/* Returns whether the key has become ready. */
bool pskv_registry_stored(pskv_registry *self, pskv_node *worker, const char *name);

/* The lowest rank that is not sitting out, or else the number of workers. */
uint32_t pskv_registry_source_rank(const pskv_registry *self);
/* Creates the awaited keys that now can be: a worker began to sit out, so another may be the one to
 * give a key its value; or the servers have made room. */
void pskv_registry_reconsider(pskv_registry *self);
/* Each key's encoded spec, as by pskv_gather_pack. */
pskv_buffer *pskv_registry_pack(const pskv_registry *self);
void pskv_registry_announce_restored(pskv_registry *self);
/* Gives a restarted worker the optimizers that the others have set. */
void pskv_registry_announce_rules(pskv_registry *self, uint32_t rank);
/* The name of a key that the worker is storing, or NULL. */
const char *pskv_registry_stored_by(const pskv_registry *self, uint32_t rank);
/* Forgets the unanswered questions of a worker that has died. */
void pskv_registry_withdraw(pskv_registry *self, uint32_t rank);
/* Adds a key in the awaited state. */
pskv_registered_key *pskv_registry_add(pskv_registry *self, const char *name);
void pskv_registry_drop_waiters(pskv_registered_key *key);

/* placement.c. Fills in the spec's placement, except the id. Fails if the servers have no room. */
pskv_status pskv_placement_plan(pskv_registry *self, pskv_key_spec *spec, pskv_error *error);
void pskv_placement_reserve(pskv_registry *self, const pskv_registered_key *key);
/* As pskv_memory_secure, for a planned key. */
bool pskv_placement_secure(pskv_registry *self, const pskv_key_spec *spec);
/* Room for all the needs together, each of another placed key. `error` says what is lacking. */
pskv_room pskv_placement_secure_growth(pskv_registry *self, const pskv_state_need *needs,
                                       size_t count, pskv_error *error);
/* Reserves room for so much state. Returns whether that is more than the key had. */
bool pskv_placement_grow(pskv_registry *self, pskv_registered_key *key, uint32_t state_bytes);
/* Takes what rank 0 has measured: the bytes a second of a slow link, or 0. */
void pskv_placement_note_rate(pskv_registry *self, uint64_t slow_rate);
