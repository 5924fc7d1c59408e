/* What the one worker that saves or restores a checkpoint asks of a partition.
 *
 * All requests have had their answers by then, so any that still arrive are repeats. They are
 * dropped from the first operation on, which keeps the keys still until the next generation. */
#pragma once

#include "server/partition/partition.h"
#include "server/snapshot/checkpoint_part.h"

/* Set the partition, and leave the rest zero. */
typedef struct pskv_checkpoint_service {
    pskv_partition *partition;
    uint32_t rank;        /* that sent the latest operation */
    pskv_message *answer; /* to that, kept in case it is lost */
    pskv_checkpoint_part *part;
    uint64_t part_made_at; /* the partition's count of updates then */

    /* Until the part is written, the partition must be given nothing of a worker's. */
    bool is_writing;
    bool must_write; /* for the caller to clear, as it sees to that */
    pskv_path draft;
    pskv_digest digest;
    pskv_error outcome;
} pskv_checkpoint_service;

void pskv_checkpoint_service_clear(pskv_checkpoint_service *service);
/* Takes an operation from a worker that the partition hears, or one worker's answer to another.
 * Returns whether a backup must be given it too. */
bool pskv_checkpoint_service_take(pskv_checkpoint_service *service, const pskv_data *data);
/* Forgets the part, which a worker that has died may have left. */
void pskv_checkpoint_service_drop_part(pskv_checkpoint_service *service);

/* Once `must_write` is set: the first, on any thread, waits for the disk; the second answers. */
void pskv_checkpoint_service_write(pskv_checkpoint_service *service);
void pskv_checkpoint_service_finish_writing(pskv_checkpoint_service *service);
