/* The modules of the worker's core, from the lowest up. Each knows only those before it. Only the
 * files that implement client.h include this: they pass each event to the modules that it concerns.
 */
#pragma once

#include "worker/lib/core/checkpoint_op.h"
#include "worker/lib/core/client.h"
#include "worker/lib/core/link_health.h"
#include "worker/lib/core/traffic.h"

struct pskv_client {
    pskv_client_config config;
    bool check_finite;
    bool is_read_only;
    pskv_still_read still_read; /* in a serving job's worker */

    pskv_context context;
    pskv_known_keys keys;
    pskv_calls calls;
    pskv_links links;
    pskv_health health;
    pskv_wait_time wait_time;
    pskv_sit_outs sit_outs;
    pskv_key_queues queues;
    pskv_traffic traffic;
    pskv_collectives collectives;
    pskv_checkpoint_ops checkpoint_ops;
};

/* client.c: acts on what the modules have recorded, such as a failure, at the end of an event. */
void pskv_client_end_event(pskv_client *client);
/* declare.c: takes a KEY_FOUND, KEY_UPLOAD or KEY_DENIED. */
void pskv_client_take_key(pskv_client *client, pskv_control *control);
/* client_links.c: takes a ROUTE. */
void pskv_client_take_route(pskv_client *client, const pskv_route *route, pskv_slice partitions);
/* client_links.c: whether a piece about sitting out, or a checkpoint operation, waits for the
 * link. */
bool pskv_client_has_unanswered(const pskv_client *client, uint32_t server);
