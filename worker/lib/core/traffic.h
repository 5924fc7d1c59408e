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
} pskv_traffic;

/* Sends what the windows of the links that are up allow. */
void pskv_traffic_flush(const pskv_traffic *traffic);
/* Sends again every piece that the partition has not answered. */
void pskv_traffic_resend(const pskv_traffic *traffic, uint32_t partition);
/* False if the answers break the protocol. */
bool pskv_traffic_take_answers(const pskv_traffic *traffic, uint32_t partition,
                               const pskv_data *data);
