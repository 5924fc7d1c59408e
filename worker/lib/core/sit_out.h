/* Telling the partitions that this worker sits out their rounds, during a collective.
 *
 * It tells each partition at once that it sits out all keys but those that still have ops, and
 * then each of those as its last op is answered. Sitting a key out any sooner would let later
 * rounds change what an answer holds; waiting for all keys would deadlock. */
#pragma once

#include "worker/lib/core/known_keys.h"
#include "worker/lib/core/link.h"

typedef struct pskv_sit_out {
    pskv_piece piece; /* the latest; a partition is sent one at a time */
    pskv_slice keys;  /* its bytes, until it is answered */
    bool is_unanswered;
    uint32_t *listed_keys; /* for the next piece */
    size_t num_listed_keys, listed_keys_capacity;
} pskv_sit_out;

typedef struct pskv_sit_outs {
    pskv_context *context;
    pskv_links *links;
    pskv_sit_out *partitions;
    size_t num_unanswered, num_listed; /* over all partitions */
    uint64_t number;                   /* of the latest piece */
} pskv_sit_outs;

/* Whether rounds wait for this worker at all. If not, it tells the partitions nothing. */
static inline bool pskv_sit_outs_are_needed(const pskv_sit_outs *self)
{
    return !self->context->returning && !pskv_context_is_observer(self->context);
}

/* Lists the key for the next piece to each of its partitions. */
void pskv_sit_outs_list(pskv_sit_outs *self, const pskv_known_key *key);
/* Sits out every key but the listed ones. */
void pskv_sit_outs_begin(pskv_sit_outs *self, bool closing);
/* Sits out the keys that were listed since, on each partition that can be told now. */
void pskv_sit_outs_flush(pskv_sit_outs *self);
void pskv_sit_outs_take_answer(pskv_sit_outs *self, const pskv_link *link, uint32_t partition,
                               uint64_t number);
void pskv_sit_outs_resend(pskv_sit_outs *self, uint32_t partition);
/* Whether the partition has acknowledged all that there is to tell it. */
bool pskv_sit_outs_are_told(const pskv_sit_outs *self, uint32_t partition);
/* The same for all partitions. */
static inline bool pskv_sit_outs_are_all_told(const pskv_sit_outs *self)
{
    return self->num_unanswered == 0 && self->num_listed == 0;
}

/* Empties the lists, as the collective is over. */
void pskv_sit_outs_end(pskv_sit_outs *self);
void pskv_sit_outs_clear(pskv_sit_outs *self);
