/* An observer of a serving job reads each call from one checkpoint, and tells the scheduler which
 * it still needs, so that the servers keep them. */
#pragma once

#include "common/wire/channel.h"

typedef struct pskv_checkpoint_use {
    uint32_t number, count; /* of snapshots and calls */
} pskv_checkpoint_use;

/* Start from zeroes. */
typedef struct pskv_checkpoints_read {
    uint32_t latest; /* that is served, or 0 */
    pskv_checkpoint_use *uses;
    size_t num_uses, capacity;
} pskv_checkpoints_read;

/* Takes a SERVED. */
void pskv_checkpoints_read_move_on(pskv_checkpoints_read *self, pskv_channel *channel,
                                   uint32_t number);
/* Holds the checkpoint `number`, which is held already, or with 0 the latest. Returns its number.
 */
uint32_t pskv_checkpoints_read_hold(pskv_checkpoints_read *self, uint32_t number);
/* Accepts 0. */
void pskv_checkpoints_read_let_go(pskv_checkpoints_read *self, pskv_channel *channel,
                                  uint32_t number);
