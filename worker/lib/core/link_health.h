/* Whether the links to the servers work. The scheduler tells of a server that has died, but
 * only this worker can know that it cannot reach one that lives. */
#pragma once

#include "common/base/text.h"
#include "worker/lib/core/bandwidth_probe.h"
#include "worker/lib/core/link.h"

typedef struct pskv_link_health {
    bool tried; /* it has answered a ping */
    bool stale, was_stale;
    char trouble[sizeof(pskv_error)];
    uint64_t quiet_since_us, pinged_us;
    uint32_t pings_to_time; /* one after another, as a session starts */
    bool measuring;         /* a padded ping is on its way */
    uint64_t ponged_probe;
    bool all_parked; /* as the pong for that probe said */
} pskv_link_health;

typedef struct pskv_health {
    pskv_context *context;
    pskv_links *links;
    pskv_link_health *servers;
    bool has_bundles; /* of several connections for each link */
    bool ready;       /* the scheduler has been told that every link works */
    pskv_bandwidth_probe bandwidth;
    uint64_t probe; /* the scheduler's check for a deadlock that is to be answered, or 0 */
} pskv_health;

/* Says where a server is; with no port, that it has no partitions left. */
void pskv_health_route(pskv_health *health, const pskv_route *route);
/* Starts a session. Ping the link once what it lacks has been sent again. */
void pskv_health_link_up(pskv_health *health, uint32_t server, pskv_reach reach);
void pskv_health_ping(pskv_health *health, uint32_t server);
void pskv_health_take_pong(pskv_health *health, uint32_t server, const pskv_data *pong);
void pskv_health_note_trouble(pskv_health *health, uint32_t server, const char *trouble,
                              bool final);
/* Whether requests, the start of the job or a probe wait for the link. */
bool pskv_health_is_expecting(const pskv_health *health, uint32_t server);
/* Pings a silent link, marks it stale, and at last fails the job. `is_needed` if something other
 * than the above waits for it. */
void pskv_health_watch(pskv_health *health, uint32_t server, bool is_needed);
/* Such as "server 0 on gpu-a at 192.0.2.7:41233". */
pskv_phrase pskv_link_describe(const pskv_link *link);
