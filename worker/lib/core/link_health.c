#include "worker/lib/core/link_health.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/address.h"

/* A host that is busy starting the job delays some of them. */
#define TIMED_PINGS 6
/* The number of a padded ping, which no probe has. */
#define PADDED_PING_NUMBER UINT64_MAX

void pskv_health_route(pskv_health *health, const pskv_route *route)
{
    pskv_link *link = &health->links->all[route->server];
    pskv_link_health *own = &health->servers[route->server];
    pskv_route former = link->route;
    link->route = *route;
    pskv_member_complete_route(&health->context->member, &link->route);
    own->quiet_since_us = health->context->now_us;
    own->tried |= health->ready;
    health->context->due.data = true;
    if (former.port == route->port && strcmp(former.address, link->route.address) == 0)
        return;
    own->stale = true; /* the new session sends again all that has no answer */
    own->was_stale = false;
    own->trouble[0] = '\0';
}

void pskv_health_ping(pskv_health *health, uint32_t server)
{
    pskv_link *link = &health->links->all[server];
    pskv_link_health *own = &health->servers[server];
    pskv_data ping = {.type = PSKV_PING, .sender = link->requests.sender, .number = health->probe};
    own->pinged_us = health->context->now_us;
    pskv_links_send(health->links, pskv_data_encode(&ping, server, 0));
}

void pskv_health_link_up(pskv_health *health, uint32_t server, pskv_reach reach)
{
    pskv_link *link = &health->links->all[server];
    pskv_link_health *own = &health->servers[server];
    link->reach = reach;
    link->up = true;
    own->measuring = false;
    own->trouble[0] = '\0';
    own->pings_to_time = TIMED_PINGS;
    pskv_window_restart(&link->window);
    pskv_links_size_window(health->links, link);
}

pskv_phrase pskv_link_describe(const pskv_link *link)
{
    pskv_phrase phrase = {""};
    pskv_text_append(phrase.text, sizeof phrase.text, "server %u on %s at %s", link->route.server,
                     link->route.host,
                     pskv_phrase_endpoint(link->route.address, link->route.port).text);
    return phrase;
}

void pskv_health_note_trouble(pskv_health *health, uint32_t server, const char *trouble, bool final)
{
    pskv_link *link = &health->links->all[server];
    pskv_link_health *own = &health->servers[server];
    pskv_text_copy(own->trouble, sizeof own->trouble, trouble);
    /* A link that has worked once has the right secret and version, whatever is said now. */
    if (!final || own->tried)
        return;
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_REFUSED, "cannot use %s: %s", pskv_link_describe(link).text,
              trouble);
    pskv_context_fail(health->context, &cause);
}

/* Rank 0 measures one link for the whole job, before any tensor is on the network. Over several
 * connections, each ping would take a new one, and time only TCP's slow start. */
static pskv_link *link_to_measure(const pskv_health *health)
{
    const pskv_welcome *welcome = &health->context->member.welcome;
    if (welcome->rank > 0 || welcome->incarnation > 1 ||
        pskv_context_is_observer(health->context) || health->has_bundles)
        return NULL;
    for (pskv_link *link = health->links->all; link < health->links->all + health->links->num_links;
         link++)
        if (link->reach == PSKV_REACH_OTHER_HOST)
            return link;
    return NULL;
}

static void send_padded_ping(pskv_health *health, const pskv_link *link)
{
    pskv_data ping = {.type = PSKV_PING,
                      .sender = link->requests.sender,
                      .number = PADDED_PING_NUMBER,
                      .payload = pskv_slice_of(pskv_buffer_small(PSKV_BANDWIDTH_PROBE_BYTES))};
    memset(ping.payload.owner->data, 0, PSKV_BANDWIDTH_PROBE_BYTES);
    pskv_links_send(health->links, pskv_data_encode(&ping, link->server, 1));
    pskv_slice_drop(&ping.payload);
}

/* Once every link has answered: measures one, and then tells the scheduler. */
static void get_ready(pskv_health *health)
{
    for (uint32_t server = 0; server < health->links->num_links; server++)
        if (health->links->all[server].num_partitions > 0 && !health->servers[server].tried)
            return;
    pskv_control ready = {.type = PSKV_READY};
    pskv_link *link = link_to_measure(health);
    pskv_link_health *own = link ? &health->servers[link->server] : NULL;
    if (link && (own->pings_to_time > 0 || own->measuring))
        return;
    if (link && pskv_bandwidth_probe_try(&health->bandwidth, link->window.trip_us,
                                         health->context->now_us)) {
        own->measuring = true;
        send_padded_ping(health, link);
        return;
    }
    if (link)
        ready.slow_rate = pskv_bandwidth_probe_slow_rate(&health->bandwidth, link->window.trip_us);
    health->ready = true;
    pskv_context_send(health->context, &ready);
}

void pskv_health_take_pong(pskv_health *health, uint32_t server, const pskv_data *pong)
{
    pskv_link *link = &health->links->all[server];
    pskv_link_health *own = &health->servers[server];
    if (health->probe && pong->number == health->probe) {
        own->ponged_probe = pong->number;
        own->all_parked = pong->parked == link->num_parked;
    }
    if (own->measuring && pong->number == PADDED_PING_NUMBER)
        pskv_bandwidth_probe_note(&health->bandwidth, health->context->now_us);
    own->measuring = false; /* the answer to a later ping shows that the padded one was lost */
    if (own->pings_to_time > 0) {
        pskv_window_note_trip(&link->window, health->context->now_us - own->pinged_us);
        if (--own->pings_to_time > 0)
            pskv_health_ping(health, server);
    }
    own->tried = true;
    if (!health->ready)
        get_ready(health);
}

static void give_up(pskv_health *health, const pskv_link *link, const pskv_link_health *own)
{
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_NETWORK, "%s %s after %g s%s%s%s: %s",
              own->tried ? "has lost contact with" : "cannot reach", pskv_link_describe(link).text,
              pskv_seconds(health->context->member.patience.silence_us),
              own->trouble[0] ? " (" : "", own->trouble, own->trouble[0] ? ")" : "",
              own->tried ? "check the network between them"
                         : "open that port, pin one with --server-ports, or set the server's "
                           "address with DMLC_NODE_HOST");
    pskv_context_fail(health->context, &cause);
}

bool pskv_health_is_expecting(const pskv_health *health, uint32_t server)
{
    const pskv_link *link = &health->links->all[server];
    return !health->servers[server].tried || link->num_sent || link->num_parked ||
           link->queue.count || health->probe || !health->ready;
}

void pskv_health_watch(pskv_health *health, uint32_t server, bool is_needed)
{
    pskv_link *link = &health->links->all[server];
    pskv_link_health *own = &health->servers[server];
    const pskv_patience *patience = &health->context->member.patience;
    /* A failover waits for the scheduler, and so does the verdict on a link. */
    const pskv_member *member = &health->context->member;
    own->quiet_since_us = PSKV_MAX(own->quiet_since_us, member->upheaval_us);
    if (link->num_partitions == 0 || !(is_needed || pskv_health_is_expecting(health, server)) ||
        pskv_member_misses_scheduler(member, health->context->now_us)) {
        own->quiet_since_us = health->context->now_us;
        return;
    }
    uint64_t quiet_us = health->context->now_us - own->quiet_since_us;
    /* If the server has frozen, the scheduler should be the one to say so, although the link may
     * have been quiet for the time between two pings by then. */
    bool may_move = own->tried || member->welcome.replicas > 1;
    uint64_t allowance_us =
        may_move ? patience->silence_us / 4 + 2 * patience->beat_us + PSKV_SECOND : 0;
    if (quiet_us >= patience->silence_us + allowance_us) {
        give_up(health, link, own);
    } else if (link->up && quiet_us >= (patience->silence_us + allowance_us) * 2 / 3 &&
               !own->was_stale) {
        own->stale = own->was_stale = true; /* a firewall may have forgotten the connection */
    } else if (quiet_us >= patience->silence_us / 4 &&
               health->context->now_us - own->pinged_us >= patience->silence_us / 4) {
        pskv_health_ping(health, server);
    }
}
