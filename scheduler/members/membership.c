/* Joining, the start of the job, and leaving. */
#include "scheduler/members/membership.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"

#define SHORTEST_BEAT_US (10 * PSKV_MS)

static const pskv_error shut_out = {
    PSKV_ERR_REFUSED, "this process was declared dead, and the job has gone on without it"};

static pskv_status check_job(const pskv_job *job, const pskv_join *join, pskv_error *error)
{
    bool observer = join->role == PSKV_OBSERVER; /* it needs to know only the secret */
    if (strcmp(join->job, job->name) != 0 && (!observer || join->job[0]))
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it belongs to job %s, but the scheduler to job %s: check PSKV_JOB and "
                         "the port",
                         pskv_quote(join->job).text, pskv_quote(job->name).text);
    if (join->job_id && join->job_id != job->id)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it had joined another scheduler at this address, which is gone");
    if (!observer && join->num_workers != job->num_workers)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it expects %u workers, but the job has %u: set DMLC_NUM_WORKER alike "
                         "on every node",
                         join->num_workers, job->num_workers);
    if (!observer && join->num_servers != job->num_servers)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it expects %u servers, but the job has %u: set DMLC_NUM_SERVER alike "
                         "on every node",
                         join->num_servers, job->num_servers);
    return PSKV_OK;
}

static pskv_node *place_of(const pskv_job *job, const pskv_join *join)
{
    for (uint32_t i = 0; i < pskv_job_places(job); i++) {
        pskv_node *node = pskv_job_node(job, i);
        if (node->state != PSKV_NODE_MISSING && node->role == join->role &&
            node->join.nonce == join->nonce)
            return node;
    }
    return NULL;
}

static pskv_node *place_for_observer(pskv_job *job, pskv_error *error)
{
    for (uint32_t i = 0; i < job->num_observers; i++)
        if (job->observers[i]->state >= PSKV_NODE_GONE)
            return job->observers[i];
    if (job->num_observers < PSKV_MAX_OBSERVERS)
        return pskv_job_add_observer(job);
    pskv_fail(error, PSKV_ERR_REFUSED, "the job has %d observers already: close one",
              PSKV_MAX_OBSERVERS);
    return NULL;
}

/* A restarted process may come before its predecessor is known to be dead. */
static pskv_node *take_place_over(pskv_membership *self, pskv_node *nodes, uint32_t count,
                                  const pskv_join *join)
{
    pskv_phrase reason;
    for (pskv_node *node = nodes; node < nodes + count; node++) {
        bool meant = join->rank == PSKV_NO_RANK ? !node->channel.peer : join->rank == node->rank;
        if (meant && node->state == PSKV_NODE_ACTIVE &&
            pskv_deaths_would_survive(self, node, &reason)) {
            pskv_deaths_declare(self, node, "was replaced by a new process on %s", join->host);
            return node;
        }
    }
    return NULL;
}

static pskv_node *free_place(pskv_membership *self, const pskv_join *join, pskv_error *error)
{
    pskv_job *job = self->job;
    bool worker = join->role == PSKV_WORKER;
    pskv_node *nodes = worker ? job->workers : job->servers;
    uint32_t count = worker ? job->num_workers : job->num_servers;
    const char *role = pskv_role_name(join->role);
    for (pskv_node *node = nodes; node < nodes + count; node++)
        if ((node->state == PSKV_NODE_MISSING || node->state == PSKV_NODE_DEAD) &&
            (join->rank == PSKV_NO_RANK || join->rank == node->rank))
            return node;
    pskv_node *place = take_place_over(self, nodes, count, join);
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

/* Finds a place for a process that has not joined before, or says why it gets none. */
static pskv_node *find_place(pskv_membership *self, const pskv_join *join, bool is_dead,
                             pskv_error *error)
{
    pskv_job *job = self->job;
    if (is_dead || join->job_id)
        *error = shut_out;
    else if (job->state >= PSKV_JOB_ENDING)
        pskv_fail(error, PSKV_ERR_REFUSED, "the job has ended%s%s", job->outcome.status ? ": " : "",
                  job->outcome.message);
    else
        return join->role == PSKV_OBSERVER ? place_for_observer(job, error)
                                           : free_place(self, join, error);
    return NULL;
}

static void turn_away(pskv_job *job, uint64_t peer, const pskv_error *why)
{
    pskv_message *message =
        pskv_control_encode(&(pskv_control){.type = PSKV_REFUSE, .outcome = *why}, peer);
    STAILQ_INSERT_TAIL(&job->outbox, message, link);
}

void pskv_membership_refuse(pskv_membership *self, uint64_t peer, const char *who,
                            const pskv_error *why)
{
    turn_away(self->job, peer, why);
    pskv_fail(&self->last_refusal, why->status, "refused %s: %s", who, why->message);
    pskv_log_write(&self->job->log, PSKV_LOG_WARNING, "%s", self->last_refusal.message);
}

static void detach(pskv_membership *self, pskv_node *node)
{
    if (node->channel.peer)
        pskv_map_remove(&self->nodes_by_peer, &node->last_peer, sizeof node->last_peer);
    node->channel.peer = 0;
}

static void attach(pskv_membership *self, pskv_node *node, uint64_t peer)
{
    detach(self, node);
    node->channel.peer = node->last_peer = peer;
    node->heard_us = self->job->now_us;
    node->is_recovered = false;
    pskv_map_put(&self->nodes_by_peer, &node->last_peer, sizeof node->last_peer, node);
    pskv_channel_resend(&node->channel);
}

static void welcome(const pskv_membership *self, pskv_node *node)
{
    pskv_job *job = self->job;
    uint64_t *beat_us = &job->patience.beat_us;
    *beat_us = PSKV_MIN(*beat_us, PSKV_MAX(node->join.beat_us, SHORTEST_BEAT_US));
    pskv_job_wake_at(job, job->now_us + *beat_us);
    pskv_control control = {
        .type = PSKV_WELCOME,
        .welcome = {job->id, node->rank, node->incarnation, job->num_workers, job->num_servers,
                    self->partitions->num_partitions, job->replicas, job->has_journal,
                    .beat_us = *beat_us},
    };
    control.welcome.serves = job->serves;
    control.welcome.outlives = job->replicas > 1 || pskv_deaths_spare_workers(job);
    pskv_text_copy(control.welcome.host, sizeof control.welcome.host, job->host);
    pskv_node_send(node, &control);
    pskv_log_write(&job->log, PSKV_LOG_INFO, "%s joined", pskv_node_name(node).text);
    if (node->role != PSKV_OBSERVER)
        pskv_job_notice(job, PSKV_NOTICE_JOINED, node, "");
}

static void start_afresh(pskv_membership *self, pskv_node *node)
{
    detach(self, node);
    pskv_channel_clear(&node->channel);
    pskv_channel_init(&node->channel, &self->job->outbox);
    pskv_stats_clear(&node->stats);
    node->report = (pskv_pulse){0};
    node->routed = node->ready = false;
    node->journaled_sent = 0;
    self->job->unjournaled = true;
}

static void take_in(pskv_membership *self, pskv_node *node, uint64_t peer, const pskv_join *join,
                    const char *reached_at)
{
    pskv_job *job = self->job;
    start_afresh(self, node);
    attach(self, node, peer);
    node->state = PSKV_NODE_ACTIVE;
    node->incarnation++;
    node->join = *join;
    job->num_present++;
    pskv_text_copy(node->reached_at, sizeof node->reached_at, reached_at ? reached_at : "");
    welcome(self, node);
    if (node->role == PSKV_WORKER)
        job->workers_due_us = PSKV_MIN(job->workers_due_us, job->now_us);
    if (node->role != PSKV_OBSERVER && node->incarnation == 1 &&
        ++job->num_joined == job->num_nodes)
        job->state = PSKV_JOB_CONNECTING;
    if (node->role == PSKV_WORKER && node->incarnation > 1) {
        job->num_dead--;
        pskv_roster_change(job);
        node->known_in_roster = job->roster.number;
    } else if (node->role == PSKV_SERVER && job->roster.number > 0) {
        pskv_roster_send(job, node, 1);
    }
    if (job->state == PSKV_JOB_JOINING)
        return;
    pskv_partitions_assign(self->partitions);
    pskv_partitions_route(self->partitions);
}

/* Whether a JOIN is from a session that is over, or from a process that has been replaced. */
static bool is_outdated(const pskv_job *job, uint64_t peer, const pskv_join *join,
                        const pskv_node *node)
{
    if (!node && join->role == PSKV_WORKER && join->rank < job->num_workers)
        node = &job->workers[join->rank];
    else if (!node && join->role == PSKV_SERVER && join->rank < job->num_servers)
        node = &job->servers[join->rank];
    return node && peer <= node->last_peer &&
           (node->join.nonce == join->nonce || node->incarnation > 1);
}

static void tell_master_port(pskv_job *job, uint64_t peer, uint32_t rank)
{
    if (rank < job->num_workers)
        job->workers[rank].has_master_port = true;
    pskv_control answer = {PSKV_WELCOME, .number = 1, .welcome.master_port = job->master_port};
    pskv_message *message = pskv_control_encode(&answer, peer);
    STAILQ_INSERT_TAIL(&job->sendable, message, link);
}

void pskv_membership_join(pskv_membership *self, uint64_t peer, const pskv_control *control,
                          const char *reached_at)
{
    pskv_job *job = self->job;
    const pskv_join *join = &control->join;
    pskv_error why;
    bool belongs = check_job(job, join, &why) == PSKV_OK;
    if (belongs && join->only_asks) {
        tell_master_port(job, peer, join->rank);
        return;
    }
    pskv_node *node = belongs ? place_of(job, join) : NULL;
    if (is_outdated(job, peer, join, node))
        return;
    if (node && node->is_recovered && node->state != PSKV_NODE_DEAD &&
        control->acknowledged > node->channel.sent) {
        pskv_job_fail(job, NULL, PSKV_ERR_DATA,
                      "the scheduler's state file is older than what %s has heard: it must be the "
                      "very file that the last scheduler wrote, and not a copy",
                      pskv_node_name(node).text);
        turn_away(job, peer, &job->outcome); /* the node would drop END as a repeat */
    } else if (node && node->state != PSKV_NODE_DEAD) {
        /* The journal leaves out STATS messages, so the node may know of later acknowledgements. */
        node->channel.received = PSKV_MAX(node->channel.received, join->settled);
        attach(self, node, peer);
    } else if (belongs && (node = find_place(self, join, node, &why))) {
        take_in(self, node, peer, join, reached_at);
    } else {
        pskv_phrase who = {""};
        pskv_text_append(who.text, sizeof who.text, "%s %s on %s", pskv_role_article(join->role),
                         pskv_role_name(join->role), join->host);
        pskv_membership_refuse(self, peer, who.text, &why);
    }
}

static void start(const pskv_job *job, pskv_node *node)
{
    pskv_node_send(node, &(pskv_control){.type = PSKV_START,
                                         .generation = job->generation,
                                         .slow_rate = job->slow_rate,
                                         .has_unequal_shares = job->has_unequal_shares});
}

void pskv_membership_ready(pskv_job *job, pskv_node *worker)
{
    if (worker->ready)
        return;
    worker->ready = true;
    if (worker->role == PSKV_OBSERVER || worker->incarnation > 1) {
        start(job, worker);
    } else if (++job->num_ready == job->num_workers) {
        job->state = PSKV_JOB_RUNNING;
        pskv_job_notice(job, PSKV_NOTICE_STARTED, NULL, "");
        for (uint32_t rank = 0; rank < job->num_workers; rank++)
            start(job, &job->workers[rank]);
    }
}

void pskv_membership_disconnect(pskv_membership *self, pskv_node *node)
{
    detach(self, node);
    node->down_us = self->job->now_us;
    pskv_job_wake_at(self->job, node->down_us + self->job->patience.grace_us);
}

void pskv_membership_forget(pskv_job *job, pskv_node *node)
{
    node->state = PSKV_NODE_GONE;
    if (--job->num_present == 0)
        pskv_job_wake_at(job, job->now_us);
}

void pskv_membership_shut_out(pskv_membership *self, pskv_node *node)
{
    if (node->channel.peer)
        turn_away(self->job, node->channel.peer, &shut_out);
    start_afresh(self, node);
    node->state = PSKV_NODE_DEAD;
    node->down_us = self->job->now_us;
    self->job->num_present--;
}
