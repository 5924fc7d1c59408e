/* Heartbeats, and the deadlines for nodes that are missing, disconnected or silent. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/members/membership.h"

#define MAX_LISTED 12

static bool is_awaited(const pskv_job *job, const pskv_node *node)
{
    return node->state == PSKV_NODE_MISSING &&
           (pskv_job_awaits_at_once(job, node) || job->workers_due_us != PSKV_NEVER);
}

/* Such as "worker 1, server 0". */
static pskv_phrase list_missing(const pskv_job *job)
{
    pskv_phrase list = {""};
    uint32_t count = 0;
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        const pskv_node *node = &job->workers[i];
        if (is_awaited(job, node) && count++ < MAX_LISTED)
            pskv_text_append(list.text, sizeof list.text, "%s%s %u", count > 1 ? ", " : "",
                             pskv_role_name(node->role), node->rank);
    }
    if (count > MAX_LISTED)
        pskv_text_append(list.text, sizeof list.text, " and %u more", count - MAX_LISTED);
    return list;
}

static const pskv_node *first_missing(const pskv_job *job)
{
    const pskv_node *node = job->workers;
    while (!is_awaited(job, node))
        node++;
    return node;
}

/* Whether every task has come, no worker has joined, and every server says that the worker beside
 * it has exited. */
static bool is_unused(const pskv_job *job)
{
    for (uint32_t rank = 0; rank < job->num_workers; rank++)
        if (is_awaited(job, &job->workers[rank]))
            return false;
    for (uint32_t rank = 0; rank < job->num_servers; rank++)
        if (!job->servers[rank].report.blocked)
            return false;
    return job->workers_due_us == PSKV_NEVER;
}

static void watch_joining(pskv_membership *self)
{
    pskv_job *job = self->job;
    const pskv_error *refusal = &self->last_refusal;
    uint64_t since_us = pskv_job_awaited_since_us(job);
    uint64_t give_up_us = since_us + job->patience.join_us;
    self->next_reminder_us = PSKV_MAX(self->next_reminder_us, since_us + job->patience.silence_us);
    if (is_unused(job)) {
        pskv_job_notice(job, PSKV_NOTICE_FINISHED, NULL, "");
        pskv_job_end(job);
    } else if (job->now_us >= give_up_us) {
        pskv_job_fail(job, first_missing(job), PSKV_ERR_JOB_FAILED,
                      "%s did not join the scheduler on %s within %g s (PSKV_JOIN_TIMEOUT); %s%s",
                      list_missing(job).text, job->host, pskv_seconds(job->patience.join_us),
                      refusal->status ? "meanwhile, it " : "",
                      refusal->status ? refusal->message
                                      : "check that as many were started as the job expects");
    } else if (job->now_us >= self->next_reminder_us) {
        pskv_log_write(&job->log, PSKV_LOG_WARNING, "still waiting for %s to join",
                       list_missing(job).text);
        self->next_reminder_us = job->now_us + job->patience.silence_us;
    }
    pskv_job_wake_at(job, give_up_us);
}

/* How long a node that is not connected has to come back. */
static uint64_t grace_us(const pskv_job *job, const pskv_node *node)
{
    const pskv_patience *patience = &job->patience;
    if (!node->is_recovered)
        return patience->grace_us;
    return PSKV_MAX(patience->grace_us,
                    node->state == PSKV_NODE_ACTIVE ? patience->silence_us : 2 * PSKV_SECOND);
}

static void watch_node(pskv_membership *self, pskv_node *node)
{
    pskv_job *job = self->job;
    const pskv_patience *patience = &job->patience;
    uint64_t silent_us = node->heard_us + patience->silence_us;
    /* A node that was already silent gets no more time because its connection then ends. */
    bool silent =
        node->channel.peer || (!node->is_recovered && patience->grace_us < patience->silence_us &&
                               silent_us < node->down_us + patience->grace_us);
    uint64_t dead_us = silent ? silent_us : node->down_us + grace_us(job, node);
    if (job->now_us < dead_us) {
        pskv_job_wake_at(job, dead_us);
        return;
    }
    if (node->state == PSKV_NODE_ACTIVE && silent)
        pskv_deaths_declare(self, node, "has been silent for %g s: it is frozen, or cut off",
                            pskv_seconds(patience->silence_us));
    else if (node->state == PSKV_NODE_ACTIVE)
        pskv_deaths_declare(self, node, "disconnected, and was not back in %g s: it was killed%s",
                            pskv_seconds(grace_us(job, node)),
                            node->role == PSKV_WORKER
                                ? ", crashed, or exited without closing the store"
                                : ", or crashed");
    if (node->state != PSKV_NODE_DEAD)
        pskv_membership_forget(job, node);
}

static void watch_restart(pskv_job *job, const pskv_node *worker)
{
    uint64_t give_up_us = worker->down_us + job->patience.join_us;
    if (job->now_us >= give_up_us)
        pskv_job_fail(job, worker, PSKV_ERR_JOB_FAILED,
                      "%s died, and was not restarted within %g s (PSKV_JOIN_TIMEOUT); that leaves "
                      "fewer than %u workers",
                      pskv_node_name(worker).text, pskv_seconds(job->patience.join_us),
                      job->min_workers);
    else
        pskv_job_wake_at(job, give_up_us);
}

/* An ordinary beat acknowledges messages, and so waits for the journal. A beat that acknowledges
 * nothing need not. After a death or a failure, a slow disk has it ask the node to wait longer for
 * the failover or the cause.
 */
static void send_beat(pskv_job *job, pskv_node *node)
{
    bool is_slow = pskv_job_disk_wait_us(job) >= job->patience.beat_us;
    bool has_news = job->num_deaths > 0 || job->outcome.status != PSKV_OK;
    pskv_control beat = {PSKV_BEAT, .deaths = job->num_deaths,
                         .report.blocked = is_slow && has_news};
    if (node->channel.peer && job->has_journal && (job->is_writing || job->unjournaled)) {
        pskv_message *message = pskv_control_encode(&beat, node->channel.peer);
        STAILQ_INSERT_TAIL(&job->sendable, message, link);
    }
    if (!is_slow)
        pskv_node_send(node, &beat);
    else if (node->channel.acknowledged == 0) /* a node beats only once it has its WELCOME */
        node->heard_us = job->now_us;
}

void pskv_liveness_tick(pskv_membership *self)
{
    pskv_job *job = self->job;
    if (job->state == PSKV_JOB_JOINING)
        watch_joining(self);
    bool beat = job->now_us >= self->beat_at_us + job->patience.beat_us;
    if (beat)
        self->beat_at_us = job->now_us;
    pskv_job_wake_at(job, self->beat_at_us + job->patience.beat_us);
    for (uint32_t i = 0; i < pskv_job_places(job); i++) {
        pskv_node *node = pskv_job_node(job, i);
        if (node->state == PSKV_NODE_DEAD && node->role == PSKV_WORKER && node->is_expected &&
            pskv_job_has_too_few_workers(job))
            watch_restart(job, node);
        if (node->state == PSKV_NODE_ACTIVE || node->state == PSKV_NODE_DISMISSED)
            watch_node(self, node);
        if (beat)
            send_beat(job, node);
    }
}
