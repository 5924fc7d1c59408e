/* One copy of a partition, as a primary or a backup. It takes turns: in each, one thread gives it
 * the events that have queued up, and it runs them to completion. */
#pragma once

#include "server/replica/backup.h"
#include "server/replica/primary.h"

typedef enum pskv_event_kind {
    PSKV_EVENT_DATA,   /* one batch, a checkpoint operation, or a message of the other copy */
    PSKV_EVENT_ROSTER, /* `data` has only the standings, as its payload */
    PSKV_EVENT_LEAD,   /* it is the primary in this epoch */
    PSKV_EVENT_LINK,   /* to its backup */
    PSKV_EVENT_DISK    /* `for_disk` has used the disk */
} pskv_event_kind;

typedef struct pskv_event {
    STAILQ_ENTRY(pskv_event) link;
    pskv_event_kind kind;
    pskv_data data; /* with references of its own */
    pskv_roster roster;
    uint32_t epoch;
    bool has_backup, is_up;
} pskv_event;
typedef STAILQ_HEAD(pskv_events, pskv_event) pskv_events;

/* Frees them all. */
void pskv_events_clear(pskv_events *events);

typedef struct pskv_replica {
    pskv_partition *partition;
    pskv_checkpoint_service checkpoints;
    pskv_backup *backup;   /* while it is one */
    pskv_primary *primary; /* while it is one that has a backup */
    uint64_t patience_us;
    pskv_events for_workers, for_observers; /* that must wait */
    bool has_waited_for_copy;               /* some of the first came while it was outrun */
    uint64_t caught_up_at;                  /* the log's position when it did with its roster */
    uint64_t caught_up_with;

    /* What its turns have left for the caller. Peers are as in pskv_primary_flush. */
    pskv_messages messages;
    pskv_op_work *for_disk; /* or NULL; the caller clears it, and has it use the disk */
    pskv_serving serving;   /* its epoch is 0 in a backup */
} pskv_replica;

/* With an epoch it is a backup, and otherwise awaits PSKV_EVENT_LEAD. */
void pskv_replica_init(pskv_replica *replica, pskv_partition_config *config, uint32_t partition,
                       uint32_t backup_epoch, uint64_t patience_us);
void pskv_replica_clear(pskv_replica *replica);

/* Takes over the events. `active_us` is when the server last had work. */
void pskv_replica_run(pskv_replica *replica, pskv_events *events, uint64_t now_us,
                      uint64_t active_us);
/* When it needs a turn, even with no events. */
uint64_t pskv_replica_deadline(const pskv_replica *replica, uint64_t active_us);
/* About how many bytes a turn will go through, whose events bring `event_bytes`. */
uint64_t pskv_replica_turn_bytes(const pskv_replica *replica, const pskv_events *events,
                                 uint64_t event_bytes);
