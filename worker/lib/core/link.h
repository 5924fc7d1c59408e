/* The links to the servers, and the map that says which link leads to each partition. */
#pragma once

#include "common/wire/message_builder.h"
#include "worker/lib/core/context.h"
#include "worker/lib/core/send_queue.h"
#include "worker/lib/core/window.h"

/* Waiting time, as it is split into what other workers caused and the rest. */
typedef struct pskv_wait_split {
    uint64_t others_us, own_us;
    uint64_t booked_us; /* the two sums cover the time up to here */
    uint64_t heard_us;  /* when the last receipt or answer came */
} pskv_wait_split;

typedef struct pskv_link {
    uint32_t server;         /* its index, and the peer of its messages */
    pskv_route route;        /* its port is 0 while the server has no partition */
    uint32_t num_partitions; /* that it leads to */
    bool up;
    pskv_reach reach;
    pskv_send_queue queue;
    pskv_message_builder requests;
    pskv_window window;
    uint64_t num_sent, num_parked; /* chunks; the deferred ones count as parked too */
    uint64_t num_deferred;
    pskv_wait_split waited; /* of the time with requests that are sent or parked */
} pskv_link;

/* It has no links or partitions until the scheduler's welcome. */
typedef struct pskv_links {
    pskv_context *context;
    pskv_link *all;
    pskv_link **of_partition; /* NULL until the scheduler has said */
    uint32_t num_links, num_partitions, num_routed;
    pskv_messages outbox;
    pskv_window first_window;
    size_t shared_window_bytes;
    bool window_is_set; /* by the user */
    uint64_t slow_rate; /* this and the next as the scheduler gave them */
    bool has_unequal_shares;
} pskv_links;

void pskv_links_init(pskv_links *links, pskv_context *context, const pskv_settings *settings);
/* Makes as many links and partitions as the welcome says. */
void pskv_links_make(pskv_links *links);
/* Drops all that waits to be sent. */
void pskv_links_abandon(pskv_links *links);
void pskv_links_clear(pskv_links *links);
/* Fits the least window to what is known of the link. */
void pskv_links_size_window(const pskv_links *links, pskv_link *link);
static inline pskv_link *pskv_links_of_chunk(const pskv_links *links, const pskv_key_spec *spec,
                                             uint32_t chunk)
{
    return links->of_partition[pskv_key_partition(spec, chunk, links->num_partitions)];
}

/* Addresses `data` to a partition, and encodes it. */
pskv_message *pskv_links_encode(const pskv_links *links, uint32_t partition, pskv_data *data);
/* Takes over the message, and drops it if the link to its peer is down. */
void pskv_links_send(pskv_links *links, pskv_message *message);
