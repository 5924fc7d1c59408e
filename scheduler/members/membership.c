/* Joining, the start of the job, and leaving. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "scheduler/state.h"

#define SHORTEST_BEAT_US (10 * PSKV_MS)

static const pskv_error shut_out = {
    PSKV_ERR_REFUSED, "this process was declared dead, and the job has gone on without it"};

static pskv_status check_job(const pskv_scheduler *scheduler, const pskv_join *join,
                             pskv_error *error)
{
    bool observer = join->role == PSKV_OBSERVER; /* it need know no more than the secret */
    if (strcmp(join->job, scheduler->job) != 0 && (!observer || join->job[0]))
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it belongs to job %s, but the scheduler to job %s: check PSKV_JOB and "
                         "the port",
                         pskv_quote(join->job).text, pskv_quote(scheduler->job).text);
    if (join->job_id && join->job_id != scheduler->job_id)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it had joined another scheduler at this address, which is gone");
    if (!observer && join->num_workers != scheduler->num_workers)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it expects %u workers, but the job has %u: set DMLC_NUM_WORKER alike "
                         "on every node",
                         join->num_workers, scheduler->num_workers);
    if (!observer && join->num_servers != scheduler->num_servers)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it expects %u servers, but the job has %u: set DMLC_NUM_SERVER alike "
                         "on every node",
                         join->num_servers, scheduler->num_servers);
    return PSKV_OK;
}

static pskv_node *place_of(const pskv_scheduler *scheduler, const pskv_join *join)
{
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++) {
        pskv_node *node = pskv_job_node(scheduler, i);
        if (node->state != PSKV_NODE_MISSING && node->role == join->role &&
            node->join.nonce == join->nonce)
            return node;
    }
    return NULL;
}

pskv_node *pskv_membership_add_observer(pskv_scheduler *scheduler)
{
    pskv_node *observer = pskv_memory_new(1, sizeof *observer);
    observer->role = PSKV_OBSERVER;
    observer->rank = scheduler->num_observers++;
    pskv_channel_init(&observer->channel, &scheduler->outbox);
    scheduler->observers = pskv_memory_grow(scheduler->observers, &scheduler->observers_capacity,
                                            scheduler->num_observers, sizeof(pskv_node *));
    return scheduler->observers[observer->rank] = observer;
}

static pskv_node *place_for_observer(pskv_scheduler *scheduler, pskv_error *error)
{
    for (uint32_t i = 0; i < scheduler->num_observers; i++)
        if (scheduler->observers[i]->state >= PSKV_NODE_GONE)
            return scheduler->observers[i];
    if (scheduler->num_observers < PSKV_MAX_OBSERVERS)
        return pskv_membership_add_observer(scheduler);
    pskv_fail(error, PSKV_ERR_REFUSED, "the job has %d observers already: close one",
              PSKV_MAX_OBSERVERS);
    return NULL;
}

/* A restarted process may come before its predecessor is known to be dead. */
static pskv_node *take_place_over(pskv_scheduler *scheduler, pskv_node *nodes, uint32_t count,
                                  const pskv_join *join)
{
    pskv_phrase reason;
    for (pskv_node *node = nodes; node < nodes + count; node++) {
        bool meant = join->rank == PSKV_NO_RANK ? !node->channel.peer : join->rank == node->rank;
        if (meant && node->state == PSKV_NODE_ACTIVE &&
            pskv_deaths_would_survive(scheduler, node, &reason)) {
            pskv_deaths_declare(scheduler, node, "was replaced by a new process on %s", join->host);
            return node;
        }
    }
    return NULL;
}

static pskv_node *free_place(pskv_scheduler *scheduler, const pskv_join *join, pskv_error *error)
{
    bool worker = join->role == PSKV_WORKER;
    pskv_node *nodes = worker ? scheduler->workers : scheduler->servers;
    uint32_t count = worker ? scheduler->num_workers : scheduler->num_servers;
    const char *role = pskv_role_name(join->role);
    for (pskv_node *node = nodes; node < nodes + count; node++)
        if ((node->state == PSKV_NODE_MISSING || node->state == PSKV_NODE_DEAD) &&
            (join->rank == PSKV_NO_RANK || join->rank == node->rank))
            return node;
    pskv_node *place = take_place_over(scheduler, nodes, count, join);
    if (place)
        return place;
    if (join->rank == PSKV_NO_RANK)
        pskv_fail(error, PSKV_ERR_REFUSED, "the job has all its %u %ss already", count, role);
    else if (join->rank >= count)
        pskv_fail(error, PSKV_ERR_REFUSED, "it claims rank %u, but ranks of %ss end at %u",
                  join->rank, role, count - 1);
    else
        pskv_fail(error, PSKV_ERR_REFUSED, "its rank is taken by %s",
                  pskv_node_name(&nodes[join->rank]).text);
    if (nodes[join->rank < count ? join->rank : 0].is_recovered)
        pskv_text_append(
            error->message, sizeof error->message,
            ", says the scheduler's PSKV_STATE_FILE: remove that file to start a new job");
    return NULL;
}

/* A place for a process that has none. */
static pskv_node *find_place(pskv_scheduler *scheduler, const pskv_join *join, bool is_dead,
                             pskv_error *error)
{
    if (is_dead || join->job_id)
        *error = shut_out;
    else if (scheduler->state >= PSKV_JOB_ENDING)
        pskv_fail(error, PSKV_ERR_REFUSED, "the job has ended%s%s",
                  scheduler->outcome.status ? ": " : "", scheduler->outcome.message);
    else
        return join->role == PSKV_OBSERVER ? place_for_observer(scheduler, error)
                                           : free_place(scheduler, join, error);
    return NULL;
}

static void turn_away(pskv_scheduler *scheduler, uint64_t peer, const pskv_error *why)
{
    pskv_message *message =
        pskv_control_encode(&(pskv_control){.type = PSKV_REFUSE, .outcome = *why}, peer);
    STAILQ_INSERT_TAIL(&scheduler->outbox, message, link);
}

void pskv_membership_refuse(pskv_scheduler *scheduler, uint64_t peer, const char *who,
                            const pskv_error *why)
{
    turn_away(scheduler, peer, why);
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
    node->is_recovered = false;
    pskv_map_put(&scheduler->nodes_by_peer, &node->last_peer, sizeof node->last_peer, node);
    pskv_channel_resend(&node->channel);
}

static void welcome(pskv_scheduler *scheduler, pskv_node *node)
{
    uint64_t *beat_us = &scheduler->patience.beat_us;
    *beat_us = PSKV_MIN(*beat_us, PSKV_MAX(node->join.beat_us, SHORTEST_BEAT_US));
    pskv_job_wake_at(scheduler, scheduler->now_us + *beat_us);
    pskv_control control = {
        .type = PSKV_WELCOME,
        .welcome = {scheduler->job_id, node->rank, node->incarnation, scheduler->num_workers,
                    scheduler->num_servers, scheduler->replicas, scheduler->keeps_record,
                    .beat_us = *beat_us},
    };
    control.welcome.outlives = scheduler->replicas > 1 || pskv_deaths_spare_workers(scheduler);
    pskv_text_copy(control.welcome.host, sizeof control.welcome.host, scheduler->host);
    pskv_node_send(node, &control);
    pskv_log_write(&scheduler->log, PSKV_LOG_INFO, "%s joined", pskv_node_name(node).text);
    if (node->role != PSKV_OBSERVER)
        pskv_job_notice(scheduler, PSKV_NOTICE_JOINED, node, "");
}

static void start_afresh(pskv_scheduler *scheduler, pskv_node *node)
{
    detach(scheduler, node);
    pskv_channel_clear(&node->channel);
    pskv_channel_init(&node->channel, &scheduler->outbox);
    pskv_stats_clear(&node->stats);
    node->report = (pskv_pulse){0};
    node->routed = node->ready = false;
    node->recorded_sent = 0;
    scheduler->unrecorded = true;
}

static void take_in(pskv_scheduler *scheduler, pskv_node *node, uint64_t peer,
                    const pskv_join *join, const char *reached_at)
{
    start_afresh(scheduler, node);
    attach(scheduler, node, peer);
    node->state = PSKV_NODE_ACTIVE;
    node->incarnation++;
    node->join = *join;
    node->join.memory_bytes /= scheduler->replicas;
    scheduler->num_present++;
    pskv_text_copy(node->reached_at, sizeof node->reached_at, reached_at ? reached_at : "");
    welcome(scheduler, node);
    if (node->role != PSKV_OBSERVER && node->incarnation == 1 &&
        ++scheduler->num_joined == scheduler->num_nodes)
        scheduler->state = PSKV_JOB_CONNECTING;
    if (node->role == PSKV_WORKER && node->incarnation > 1) {
        scheduler->num_dead--;
        pskv_roster_change(scheduler);
        node->known_in_roster = scheduler->roster.number;
    } else if (node->role == PSKV_SERVER && scheduler->roster.number > 0) {
        pskv_roster_send(scheduler, node, 1);
    }
    if (scheduler->state == PSKV_JOB_JOINING)
        return;
    pskv_partitions_assign(scheduler);
    pskv_partitions_route(scheduler);
}

/* Whether it comes from a session that is over, or of a process that has been replaced since. */
static bool is_outdated(const pskv_scheduler *scheduler, uint64_t peer, const pskv_join *join,
                        const pskv_node *node)
{
    if (!node && join->role == PSKV_WORKER && join->rank < scheduler->num_workers)
        node = &scheduler->workers[join->rank];
    else if (!node && join->role == PSKV_SERVER && join->rank < scheduler->num_servers)
        node = &scheduler->servers[join->rank];
    return node && peer <= node->last_peer &&
           (node->join.nonce == join->nonce || node->incarnation > 1);
}

void pskv_membership_join(pskv_scheduler *scheduler, uint64_t peer, const pskv_control *control,
                          const char *reached_at)
{
    const pskv_join *join = &control->join;
    pskv_error why;
    bool belongs = check_job(scheduler, join, &why) == PSKV_OK;
    pskv_node *node = belongs ? place_of(scheduler, join) : NULL;
    if (is_outdated(scheduler, peer, join, node))
        return;
    if (node && node->is_recovered && node->state != PSKV_NODE_DEAD &&
        control->acknowledged > node->channel.sent) {
        pskv_job_fail(scheduler, NULL, PSKV_ERR_DATA,
                      "the scheduler's state file is older than what %s has heard: it must be the "
                      "very file that the last scheduler wrote, and not a copy",
                      pskv_node_name(node).text);
        turn_away(scheduler, peer, &scheduler->outcome); /* it would take END for a repeat */
    } else if (node && node->state != PSKV_NODE_DEAD) {
        /* A record leaves out statistics, although they were acknowledged. */
        node->channel.received = PSKV_MAX(node->channel.received, join->settled);
        attach(scheduler, node, peer);
    } else if (belongs && (node = find_place(scheduler, join, node, &why))) {
        take_in(scheduler, node, peer, join, reached_at);
    } else {
        pskv_phrase who = {""};
        pskv_text_append(who.text, sizeof who.text, "%s %s on %s", pskv_role_article(join->role),
                         pskv_role_name(join->role), join->host);
        pskv_membership_refuse(scheduler, peer, who.text, &why);
    }
}

static void start(const pskv_scheduler *scheduler, pskv_node *node)
{
    pskv_node_send(node, &(pskv_control){.type = PSKV_START,
                                         .generation = scheduler->generation,
                                         .slow_rate = scheduler->slow_rate});
}

void pskv_membership_ready(pskv_scheduler *scheduler, pskv_node *worker)
{
    if (worker->ready)
        return;
    worker->ready = true;
    if (worker->role == PSKV_OBSERVER || worker->incarnation > 1) {
        start(scheduler, worker);
    } else if (++scheduler->num_ready == scheduler->num_workers) {
        scheduler->state = PSKV_JOB_RUNNING;
        pskv_job_notice(scheduler, PSKV_NOTICE_STARTED, NULL, "");
        for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
            start(scheduler, &scheduler->workers[rank]);
    }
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
    if (--scheduler->num_present == 0)
        pskv_job_wake_at(scheduler, scheduler->now_us);
}

void pskv_membership_bury(pskv_scheduler *scheduler, pskv_node *node)
{
    if (node->channel.peer)
        turn_away(scheduler, node->channel.peer, &shut_out);
    start_afresh(scheduler, node);
    node->state = PSKV_NODE_DEAD;
    node->down_us = scheduler->now_us;
    scheduler->num_present--;
}
