/* Where this worker's time goes.
 *
 * An answer says how long its request sat at the server waiting for other workers. That span is
 * laid from the start of its op, so spans of ops that ran side by side overlap, and those of ops
 * that followed each other add up. What no span covers of a wait was transfer. */
#pragma once

#include "worker/lib/core/call.h"
#include "worker/lib/core/link.h"

typedef struct pskv_wait_time {
    pskv_context *context;
    pskv_links *links;
    uint32_t num_waiting; /* threads */
    pskv_wait_split waited;
} pskv_wait_time;

/* A thread begins or ends a wait. */
void pskv_wait_time_thread(pskv_wait_time *self, bool waiting);
/* Before a link's counts change for a request that is sent, or for a receipt or an answer. */
void pskv_wait_time_request(const pskv_wait_time *self, pskv_link *link, pskv_op *op);
void pskv_wait_time_reply(pskv_wait_time *self, pskv_link *link, const pskv_op *op,
                          const pskv_piece *reply);
/* The scheduler has ended a wait: for the job to start, for a key, or in a collective. */
void pskv_wait_time_released(pskv_wait_time *self);
/* Brings the statistics up to date, and sends them to the scheduler. */
void pskv_wait_time_send(pskv_wait_time *self);
