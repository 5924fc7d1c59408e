/* The requests on the links: pieces go out within a window of bytes, and answers come back. */
#pragma once

#include "worker/lib/core/key_queue.h"
#include "worker/lib/core/wait_time.h"

typedef struct pskv_traffic {
    pskv_context *context;
    pskv_known_keys *keys;
    pskv_links *links;
    pskv_key_queues *queues;
    pskv_wait_time *wait_time;
    bool lends; /* servers may sum in the callers' memory */
    bool has_copied_late;
} pskv_traffic;

/* Sends what the windows of the links that are up allow. */
void pskv_traffic_flush(const pskv_traffic *traffic);
/* Sends again every piece that the partition has not answered. */
void pskv_traffic_resend(const pskv_traffic *traffic, uint32_t partition);
/* Moves what is queued or open on a partition from its former link to its present one. */
void pskv_traffic_move(const pskv_traffic *traffic, uint32_t partition, pskv_link *former);
/* Has the callers copy their pushes, where those have been deferred for too long. */
void pskv_traffic_tick(pskv_traffic *traffic);
/* False if the answers break the protocol. */
bool pskv_traffic_take_answers(const pskv_traffic *traffic, pskv_link *link, const pskv_data *data);
