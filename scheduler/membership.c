/* Joining, the start of the job, and leaving. */
#include <string.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/memory.h"
#include "common/net/address.h"
#include "scheduler/state.h"

#define SHORTEST_BEAT_US (10 * PSKV_MS)

static pskv_status check_job(const pskv_scheduler *scheduler, const pskv_join *join,
                             pskv_error *error)
{
    if (strcmp(join->job, scheduler->job) != 0)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it belongs to job %s, but the scheduler to job %s: check PSKV_JOB and "
                         "the port",
                         pskv_quote(join->job).text, pskv_quote(scheduler->job).text);
    if (join->job_id && join->job_id != scheduler->job_id)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it had joined another scheduler at this address, which is gone");
    if (join->num_workers != scheduler->num_workers)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it expects %u workers, but the job has %u: set DMLC_NUM_WORKER alike "
                         "on every node",
                         join->num_workers, scheduler->num_workers);
    if (join->num_servers != scheduler->num_servers)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it expects %u servers, but the job has %u: set DMLC_NUM_SERVER alike "
                         "on every node",
                         join->num_servers, scheduler->num_servers);
    return PSKV_OK;
}

/* The place that this process has, or else the one that it can take. */
static pskv_node *find_place(pskv_scheduler *scheduler, const pskv_join *join, pskv_error *error)
{
    bool worker = join->role == PSKV_WORKER;
    pskv_node *nodes = worker ? scheduler->workers : scheduler->servers, *place = NULL;
    uint32_t count = worker ? scheduler->num_workers : scheduler->num_servers;
    const char *role = pskv_role_name(join->role);
    for (uint32_t rank = count; rank-- > 0;) {
        pskv_node *node = &nodes[rank];
        if (node->state != PSKV_NODE_MISSING && node->join.nonce == join->nonce)
            return node;
        if (node->state == PSKV_NODE_MISSING && (join->rank == PSKV_NO_RANK || join->rank == rank))
            place = node;
    }
    if (scheduler->state >= PSKV_JOB_ENDING)
        pskv_fail(error, PSKV_ERR_REFUSED, "the job has ended%s%s",
                  scheduler->outcome.status ? ": " : "", scheduler->outcome.message);
    else if (place)
        return place;
    else if (join->rank == PSKV_NO_RANK)
        pskv_fail(error, PSKV_ERR_REFUSED, "the job has all its %u %ss already", count, role);
    else if (join->rank >= count)
        pskv_fail(error, PSKV_ERR_REFUSED, "it claims rank %u, but ranks of %ss end at %u",
                  join->rank, role, count - 1);
    else
        pskv_fail(error, PSKV_ERR_REFUSED, "its rank is taken by %s",
                  pskv_node_name(&nodes[join->rank]).text);
    return NULL;
}

void pskv_membership_refuse(pskv_scheduler *scheduler, uint64_t peer, const char *who,
                            const pskv_error *why)
{
    pskv_message *message =
        pskv_control_encode(&(pskv_control){.type = PSKV_REFUSE, .outcome = *why}, peer);
    STAILQ_INSERT_TAIL(&scheduler->outbox, message, link);
    pskv_fail(&scheduler->last_refusal, why->status, "refused %s: %s", who, why->message);
    pskv_log_write(&scheduler->log, PSKV_LOG_WARNING, "%s", scheduler->last_refusal.message);
}

static void detach(pskv_scheduler *scheduler, pskv_node *node)
{
    if (node->channel.peer)
        pskv_map_remove(&scheduler->nodes_by_peer, &node->last_peer, sizeof node->last_peer);
    node->channel.peer = 0;
}

static void attach(pskv_scheduler *scheduler, pskv_node *node, uint64_t peer)
{
    detach(scheduler, node);
    node->channel.peer = node->last_peer = peer;
    node->heard_us = scheduler->now_us;
    pskv_map_put(&scheduler->nodes_by_peer, &node->last_peer, sizeof node->last_peer, node);
    pskv_channel_resend(&node->channel);
}

static void send_route(const pskv_node *server, pskv_node *worker)
{
    pskv_control control = {
        .type = PSKV_ROUTE,
        .route = {.partition = server->rank, .server = server->rank, .port = server->join.port},
    };
    /* A server that came by loopback is on this host, which a worker elsewhere knows otherwise. */
    const char *address = server->join.address;
    if (server->join.beside_scheduler)
        address = pskv_address_is_loopback(worker->reached_at) ? "" : worker->reached_at;
    pskv_text_copy(control.route.address, sizeof control.route.address, address);
    pskv_text_copy(control.route.host, sizeof control.route.host, server->join.host);
    pskv_node_send(worker, &control);
}

static void welcome(pskv_scheduler *scheduler, pskv_node *node)
{
    uint64_t *beat_us = &scheduler->patience.beat_us;
    *beat_us = PSKV_MIN(*beat_us, PSKV_MAX(node->join.beat_us, SHORTEST_BEAT_US));
    pskv_job_wake_at(scheduler, scheduler->now_us + *beat_us);
    pskv_control control = {
        .type = PSKV_WELCOME,
        .welcome = {scheduler->job_id, node->rank, .incarnation = 1, .beat_us = *beat_us},
    };
    pskv_text_copy(control.welcome.host, sizeof control.welcome.host, scheduler->host);
    pskv_node_send(node, &control);
    pskv_log_write(&scheduler->log, PSKV_LOG_INFO, "%s joined", pskv_node_name(node).text);
    pskv_job_notice(scheduler, PSKV_NOTICE_JOINED, node);

    if (++scheduler->num_joined < scheduler->num_nodes)
        return;
    scheduler->state = PSKV_JOB_CONNECTING;
    for (uint32_t worker = 0; worker < scheduler->num_workers; worker++)
        for (uint32_t server = 0; server < scheduler->num_servers; server++)
            send_route(&scheduler->servers[server], &scheduler->workers[worker]);
}

void pskv_membership_join(pskv_scheduler *scheduler, uint64_t peer, const pskv_join *join,
                          const char *reached_at)
{
    pskv_error why;
    pskv_node *node =
        check_job(scheduler, join, &why) == PSKV_OK ? find_place(scheduler, join, &why) : NULL;
    if (!node) {
        pskv_phrase who = {""};
        pskv_text_append(who.text, sizeof who.text, "a %s on %s", pskv_role_name(join->role),
                         join->host);
        pskv_membership_refuse(scheduler, peer, who.text, &why);
        return;
    }
    if (peer <= node->last_peer)
        return; /* from a session that is over */
    attach(scheduler, node, peer);
    if (node->state != PSKV_NODE_MISSING)
        return;
    node->state = PSKV_NODE_ACTIVE;
    node->join = *join;
    pskv_text_copy(node->reached_at, sizeof node->reached_at, reached_at ? reached_at : "");
    welcome(scheduler, node);
}

void pskv_membership_ready(pskv_scheduler *scheduler, pskv_node *worker)
{
    if (worker->ready)
        return;
    worker->ready = true;
    if (++scheduler->num_ready < scheduler->num_workers)
        return;
    scheduler->state = PSKV_JOB_RUNNING;
    pskv_job_notice(scheduler, PSKV_NOTICE_STARTED, NULL);
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        pskv_node_send(&scheduler->workers[rank], &(pskv_control){.type = PSKV_START});
}

void pskv_membership_disconnect(pskv_scheduler *scheduler, pskv_node *node)
{
    detach(scheduler, node);
    node->down_us = scheduler->now_us;
    pskv_job_wake_at(scheduler, node->down_us + scheduler->patience.grace_us);
}

void pskv_membership_dismiss(pskv_node *node, const pskv_error *outcome)
{
    if (node->state != PSKV_NODE_ACTIVE)
        return;
    pskv_node_send(node, &(pskv_control){.type = PSKV_END, .outcome = *outcome});
    node->state = PSKV_NODE_DISMISSED;
}

void pskv_membership_forget(pskv_scheduler *scheduler, pskv_node *node)
{
    node->state = PSKV_NODE_GONE;
    if (++scheduler->num_gone == scheduler->num_joined)
        pskv_job_wake_at(scheduler, scheduler->now_us);
}
