/* What the one worker that saves or restores a checkpoint asks of a partition, one operation at a
 * time.
 *
 * All requests of the generation have had their answers by then, so any that still arrive are
 * repeats. They are dropped from the first operation on. */
#pragma once

#include "server/partition/partition.h"
#include "server/snapshot/saving.h"

/* Set the partition, and leave the rest zero. */
typedef struct pskv_checkpoint_service {
    pskv_partition *partition;
    pskv_sender sender;   /* of the latest operation */
    uint32_t generation;  /* of that */
    pskv_message *answer; /* to that, kept in case it is lost */
    pskv_op_work *work;   /* on that, until it is answered */
    pskv_op_work *lent;   /* to the disk: that work, or one that has been given up */
    pskv_data passed;     /* the latest operation for a worker, without its bytes; or zeroes */
    pskv_saving saving;
} pskv_checkpoint_service;

/* No work may be running. */
void pskv_checkpoint_service_clear(pskv_checkpoint_service *service);

/* Takes an operation from a worker that the partition hears, or one worker's answer to another.
 * Returns whether a backup must be given it too. */
bool pskv_checkpoint_service_take(pskv_checkpoint_service *service, const pskv_data *data);
/* Call it with a roster before the partition has it. What a worker that has died began is given up,
 * and whoever waits for its tensors is told. */
void pskv_checkpoint_service_take_roster(pskv_checkpoint_service *service, pskv_roster roster,
                                         pskv_slice standings);
/* Whether a save's view lacks the room for any more changes to the keys. */
bool pskv_checkpoint_service_is_short(const pskv_checkpoint_service *service);

/* Returns work whose `use_disk` is now due, or NULL. Once that has run, call the second. It returns
 * the loads that the partition has taken, which are the caller's, and which a backup must take too.
 */
pskv_op_work *pskv_checkpoint_service_lend(pskv_checkpoint_service *service);
pskv_slice pskv_checkpoint_service_go_on(pskv_checkpoint_service *service);
