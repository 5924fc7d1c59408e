/* The collectives that this worker has called. The first is under way: the worker enters it, sits
 * out, arrives once its earlier ops are answered, and is released by the scheduler. */
#pragma once

#include "worker/lib/core/key_queue.h"
#include "worker/lib/core/wait_time.h"

typedef struct pskv_collectives {
    pskv_context *context;
    pskv_known_keys *keys;
    pskv_calls *calls;
    pskv_sit_outs *sit_outs;
    pskv_key_queues *queues;
    pskv_wait_time *wait_time;
    STAILQ_HEAD(, pskv_call) waiting;
    bool arrived, closing;
    /* The save that goes on after its collective. */
    pskv_call *saving;     /* or NULL */
    uint32_t saved_in;     /* the generation of that collective */
    bool called_save;      /* and did not only wait in a barrier */
    pskv_error unreported; /* its failure, until the program has been told */
    bool saved_alone;      /* as RELEASE said, with no barrier or allgather since */
} pskv_collectives;

/* Takes over `gathered`, which may be NULL. */
pskv_call *pskv_collectives_add(pskv_collectives *self, pskv_collective kind,
                                pskv_buffer *gathered);
/* Makes a returning worker's later requests wait for a barrier to admit it. */
void pskv_collectives_seek_admission(pskv_collectives *self);
/* Call it after each event that may have ended an op or a call, or acknowledged sitting out. */
void pskv_collectives_try_arrive(pskv_collectives *self);
/* Takes a GATHER, PERFORM, REENTER, SKIP, RELEASE or SAVED. */
void pskv_collectives_take(pskv_collectives *self, const pskv_control *control);
