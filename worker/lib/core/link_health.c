/* Whether the links to the partitions work. The scheduler tells of a server that has died, but
 * only this worker can know that it cannot reach one that lives. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/core/state.h"

/* A host that is busy starting the job delays some of them. */
#define TIMED_PINGS 6
/* The number of a padded ping, which no probe has. */
#define PADDED_PING_NUMBER UINT64_MAX

void pskv_link_route(pskv_client *client, const pskv_route *route)
{
    if (route->partition >= client->num_links)
        return;
    const pskv_welcome *welcome = &client->member.welcome;
    pskv_link *link = &client->links[route->partition];
    bool moved = link->route.port != 0;
    link->route = *route;
    pskv_member_complete_route(&client->member, &link->route);
    link->quiet_since_us = client->now_us;
    client->news.data = true;
    if (moved) { /* the new session sends again all that has no answer */
        link->stale = true;
        link->was_stale = false;
        link->trouble[0] = '\0';
        return;
    }
    /* To a server, observers are the ranks after the workers'. */
    uint32_t rank = welcome->rank + (pskv_client_is_observer(client) ? welcome->num_workers : 0);
    link->requests = (pskv_message_builder){
        .type = PSKV_REQUESTS,
        .ends = {welcome->job_id, rank, welcome->incarnation, route->partition},
        .peer = route->partition,
        .outbox = &client->outbox,
    };
    client->num_routed++;
}

const pskv_route *pskv_client_route(const pskv_client *client, uint32_t partition)
{
    return client->links && client->num_routed == client->num_links
               ? &client->links[partition].route
               : NULL;
}

void pskv_link_ping(pskv_client *client, uint32_t partition)
{
    pskv_link *link = &client->links[partition];
    pskv_data ping = {.type = PSKV_PING, .ends = link->requests.ends, .number = client->probe};
    link->pinged_us = client->now_us;
    pskv_link_send(client, partition, pskv_data_encode(&ping, partition, 0));
}

void pskv_client_link_up(pskv_client *client, uint32_t partition, pskv_reach reach, uint64_t now_us)
{
    if (client->failed)
        return;
    client->now_us = now_us;
    client->links[partition].reach = reach;
    client->links[partition].up = true;
    client->links[partition].measuring = false;
    client->links[partition].trouble[0] = '\0';
    pskv_window_restart(&client->links[partition].window);
    pskv_link_size_window(client, &client->links[partition]);
    client->links[partition].pings_to_time = TIMED_PINGS;
    pskv_link_resend(client, partition);
    pskv_link_ping(client, partition);
}

void pskv_client_link_down(pskv_client *client, uint32_t partition)
{
    client->links[partition].up = false;
}

/* Such as "server 0 on gpu-a at 192.0.2.7:41233". */
static pskv_phrase describe(const pskv_link *link)
{
    char endpoint[PSKV_ADDRESS_BYTES + 8];
    pskv_endpoint_format(endpoint, sizeof endpoint, link->route.address, link->route.port);
    pskv_phrase phrase = {""};
    pskv_text_append(phrase.text, sizeof phrase.text, "server %u on %s at %s", link->route.server,
                     link->route.host, endpoint);
    return phrase;
}

void pskv_client_link_trouble(pskv_client *client, uint32_t partition, const char *trouble,
                              bool final, uint64_t now_us)
{
    pskv_link *link = &client->links[partition];
    pskv_text_copy(link->trouble, sizeof link->trouble, trouble);
    /* A link that has worked once has the right secret and version, whatever is said now. */
    if (!final || link->tried)
        return;
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_REFUSED, "cannot use %s: %s", describe(link).text, trouble);
    pskv_client_fail(client, &cause, now_us);
}

bool pskv_client_link_is_stale(pskv_client *client, uint32_t partition)
{
    bool stale = client->links[partition].stale;
    client->links[partition].stale = false;
    return stale;
}

/* Rank 0 measures one link for the whole job, before any tensor is on the network. Over several
 * connections, each ping would take a new one, and time only TCP's slow start. */
static pskv_link *link_to_measure(const pskv_client *client)
{
    const pskv_welcome *welcome = &client->member.welcome;
    if (welcome->rank > 0 || welcome->incarnation > 1 || pskv_client_is_observer(client) ||
        client->has_bundles)
        return NULL;
    for (pskv_link *link = client->links; link < client->links + client->num_links; link++)
        if (link->reach == PSKV_REACH_OTHER_HOST)
            return link;
    return NULL;
}

static void send_padded_ping(pskv_client *client, const pskv_link *link)
{
    pskv_data ping = {.type = PSKV_PING,
                      .ends = link->requests.ends,
                      .number = PADDED_PING_NUMBER,
                      .payload = pskv_slice_of(pskv_buffer_small(PSKV_BANDWIDTH_PROBE_BYTES))};
    memset(ping.payload.owner->data, 0, PSKV_BANDWIDTH_PROBE_BYTES);
    uint32_t partition = link->route.partition;
    pskv_link_send(client, partition, pskv_data_encode(&ping, partition, 1));
    pskv_slice_drop(&ping.payload);
}

/* Every link has answered. */
static void get_ready(pskv_client *client)
{
    pskv_control ready = {.type = PSKV_READY};
    pskv_link *link = link_to_measure(client);
    if (link && (link->pings_to_time > 0 || link->measuring))
        return;
    if (link &&
        pskv_bandwidth_probe_try(&client->bandwidth, link->window.trip_us, client->now_us)) {
        link->measuring = true;
        send_padded_ping(client, link);
        return;
    }
    if (link)
        ready.slow_rate = pskv_bandwidth_probe_slow_rate(&client->bandwidth, link->window.trip_us);
    client->ready = true;
    pskv_channel_send(&client->member.channel, &ready);
}

static void take_pong(pskv_client *client, pskv_link *link, const pskv_data *pong)
{
    if (client->probe && pong->number == client->probe) {
        link->ponged_probe = pong->number;
        link->all_parked = pong->parked == link->num_parked;
    }
    if (link->measuring && pong->number == PADDED_PING_NUMBER)
        pskv_bandwidth_probe_note(&client->bandwidth, client->now_us);
    link->measuring = false; /* the answer to a later ping shows that the padded one was lost */
    if (link->pings_to_time > 0) {
        pskv_window_note_trip(&link->window, client->now_us - link->pinged_us);
        if (--link->pings_to_time > 0)
            pskv_link_ping(client, (uint32_t)(link - client->links));
    }
    client->num_tried += !link->tried;
    link->tried = true;
    if (client->num_tried == client->num_links && !client->ready)
        get_ready(client);
}

void pskv_client_receive(pskv_client *client, uint32_t partition, const pskv_message *message,
                         uint64_t now_us)
{
    if (client->failed)
        return;
    pskv_link *link = &client->links[partition];
    client->now_us = link->quiet_since_us = now_us;
    link->was_stale = false;
    pskv_data data;
    bool understood = pskv_data_decode(message, &data);
    if (understood && data.ends.incarnation != link->requests.ends.incarnation)
        data.type = PSKV_PING; /* it was for a predecessor, and is ignored */
    if (understood && data.type == PSKV_ANSWERS)
        understood = pskv_link_take_answers(client, partition, &data);
    else if (understood && data.type == PSKV_SAT_OUT)
        pskv_collective_acknowledged(client, partition, data.number);
    else if (understood && data.type == PSKV_CHECKPOINT_DONE)
        pskv_checkpoint_op_done(client, link, &data);
    else if (understood && data.type == PSKV_CHECKPOINT_OP)
        pskv_spans_answer(client, partition, &data);
    else if (understood && data.type == PSKV_PONG)
        take_pong(client, link, &data);
    pskv_data_clear(&data);
    if (understood)
        return;
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_REFUSED,
              "and %s do not understand each other: check that both run the same build of pskv",
              describe(link).text);
    pskv_client_fail(client, &cause, now_us);
}

static void give_up(pskv_client *client, const pskv_link *link)
{
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_NETWORK, "%s %s after %g s%s%s%s: %s",
              link->tried ? "has lost contact with" : "cannot reach", describe(link).text,
              pskv_seconds(client->member.patience.silence_us), link->trouble[0] ? " (" : "",
              link->trouble, link->trouble[0] ? ")" : "",
              link->tried ? "check the network between them"
                          : "open that port, pin one with --server-ports, or set the server's "
                            "address with DMLC_NODE_HOST");
    pskv_client_fail(client, &cause, client->now_us);
}

static bool is_expecting(const pskv_client *client, const pskv_link *link)
{
    return !link->tried || link->num_sent || link->num_parked || link->queue.count ||
           link->sit_out || link->checkpoint_op || client->probe || !client->ready ||
           pskv_spans_are_lent(client);
}

static void watch(pskv_client *client, uint32_t partition)
{
    pskv_link *link = &client->links[partition];
    const pskv_patience *patience = &client->member.patience;
    /* A failover waits for the scheduler, and so does the verdict on a link. */
    const pskv_member *member = &client->member;
    link->quiet_since_us = PSKV_MAX(link->quiet_since_us, member->upheaval_us);
    if (!is_expecting(client, link) || pskv_member_misses_scheduler(member, client->now_us)) {
        link->quiet_since_us = client->now_us;
        return;
    }
    uint64_t quiet_us = client->now_us - link->quiet_since_us;
    /* If the server has frozen, the scheduler's word should come first, although the link may have
     * been quiet for the time between two pings by then. */
    bool may_move = link->tried || member->welcome.replicas > 1;
    uint64_t allowance_us =
        may_move ? patience->silence_us / 4 + 2 * patience->beat_us + PSKV_SECOND : 0;
    if (quiet_us >= patience->silence_us + allowance_us) {
        give_up(client, link);
    } else if (link->up && quiet_us >= (patience->silence_us + allowance_us) * 2 / 3 &&
               !link->was_stale) {
        link->stale = link->was_stale = true; /* a firewall may have forgotten the connection */
    } else if (quiet_us >= patience->silence_us / 4 &&
               client->now_us - link->pinged_us >= patience->silence_us / 4) {
        pskv_link_ping(client, partition);
    }
}

bool pskv_client_is_idle(const pskv_client *client)
{
    if (!TAILQ_EMPTY(&client->calls) || !STAILQ_EMPTY(&client->outbox) || client->failed ||
        !client->links)
        return false;
    for (const pskv_link *link = client->links; link < client->links + client->num_links; link++)
        if (!link->up || link->stale || link->num_listed_keys > 0 || link->pings_to_time > 0 ||
            is_expecting(client, link))
            return false;
    return true;
}

void pskv_client_data_tick(pskv_client *client, uint64_t now_us)
{
    client->now_us = now_us;
    if (client->num_routed < client->num_links)
        return;
    for (uint32_t partition = 0; partition < client->num_links && !client->failed; partition++) {
        pskv_checkpoint_op_tick(client, partition);
        watch(client, partition);
    }
}
