/* Each key's queue of ops: starting the first, and what follows when it is answered.
 *
 * Ops on a key run in order, one at a time on each chunk. That is what lets a partition tell a
 * repeat from a new push by a count, and what makes a pull see the caller's own last round. */
#pragma once

#include "worker/lib/core/call.h"
#include "worker/lib/core/sit_out.h"

typedef struct pskv_key_queues {
    pskv_context *context;
    pskv_known_keys *keys;
    pskv_calls *calls;
    pskv_links *links;
    pskv_sit_outs *sit_outs;
    TAILQ_HEAD(, pskv_known_key) busy_keys;
    uint64_t next_order;
    uint64_t open_ops; /* of this generation */
    uint64_t rounds;   /* the most pushes to any sync key, since the last collective was entered */
    size_t num_unreported; /* keys with an unreported error */
} pskv_key_queues;

void pskv_key_queues_add(pskv_key_queues *queues, pskv_op *op);
/* Queues one chunk of an op that has started. */
void pskv_key_queues_send_alone(pskv_key_queues *queues, pskv_op *op, uint32_t chunk,
                                uint64_t order);
/* Has all of an observer's watches end without waiting, as a close must wait for them. */
void pskv_key_queues_end_watches(pskv_key_queues *queues);
/* Ends an op whose chunks are all answered, or starts an observer's again if it must. Its call may
 * be gone afterwards. */
void pskv_key_queues_complete(pskv_key_queues *queues, pskv_op *op);
/* Makes the call return the deferred errors that no call has returned yet. */
void pskv_key_queues_report_errors(pskv_key_queues *queues, pskv_call *call);
/* Puts off the ops that wait for a collective to end, and all later ones. */
void pskv_key_queues_postpone(pskv_key_queues *queues, uint32_t generations);
/* Starts the ops that have waited for the generation that has just begun. */
void pskv_key_queues_resume(pskv_key_queues *queues);
void pskv_key_queues_abandon(pskv_key_queues *queues);
