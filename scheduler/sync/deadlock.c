#include "scheduler/sync/deadlock.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

/* Workers must be blocked for this long, since a thread new to the store may yet unblock them. */
#define STEADY_US (2 * PSKV_SECOND)
#define MAX_LISTED_WAITS 6

void pskv_deadlock_init(pskv_deadlock *self, const pskv_partition_map *partitions, bool only_warns)
{
    *self = (pskv_deadlock){partitions->job, partitions, .only_warns = only_warns};
    self->workers = pskv_memory_new(self->job->num_workers, sizeof *self->workers);
}

void pskv_deadlock_clear(pskv_deadlock *self)
{
    free(self->workers);
}

void pskv_deadlock_progress(pskv_deadlock *self, pskv_node *worker)
{
    worker->report.blocked = false;
    self->probing = self->was_reported = false;
}

void pskv_deadlock_report(pskv_deadlock *self, pskv_node *worker, const pskv_pulse *report)
{
    if (!report->blocked || !worker->report.blocked ||
        report->progress != worker->report.progress) {
        pskv_deadlock_progress(self, worker);
        self->workers[worker->rank].steady_since_us = self->job->now_us;
    }
    worker->report = *report;
}

void pskv_deadlock_tick(pskv_deadlock *self)
{
    pskv_job *job = self->job;
    /* After a death, workers may wait for a restart, or for servers to hear of it. An init may
     * wait for servers to make room. */
    if (self->probing || self->was_reported || job->saver || job->serves ||
        pskv_job_has_too_few_workers(job) ||
        pskv_partitions_roster(self->partitions) < job->roster.number ||
        pskv_memory_is_unsettled(self->partitions))
        return;
    uint64_t steady_us = PSKV_MIN(STEADY_US, job->patience.silence_us / 2);
    for (uint32_t rank = 0; rank < job->num_workers; rank++) {
        const pskv_node *worker = &job->workers[rank];
        if (worker->state == PSKV_NODE_ACTIVE &&
            (!worker->report.blocked ||
             job->now_us < self->workers[worker->rank].steady_since_us + steady_us))
            return;
    }
    self->probing = true;
    self->num_probed = 0;
    self->probe++;
    for (uint32_t rank = 0; rank < job->num_workers; rank++) {
        self->workers[rank].probed = false;
        pskv_node_send(&job->workers[rank],
                       &(pskv_control){.type = PSKV_PROBE, .probe = self->probe});
    }
}

static pskv_phrase describe_wait(const pskv_pulse *report)
{
    static const char *const openings[] = {
        [PSKV_WAIT_NONE] = "for key",
        [PSKV_WAIT_TRANSFER] = "for key",
        [PSKV_WAIT_ROUND] = "for the others to push key",
        [PSKV_WAIT_STALENESS] = "for the others to catch up on key",
        [PSKV_WAIT_INIT] = "for a lower rank to init key",
    };
    pskv_phrase phrase = {""};
    if (report->waits_for == PSKV_WAIT_COLLECTIVE)
        pskv_text_append(phrase.text, sizeof phrase.text, "in %s",
                         pskv_collective_name(report->collective));
    else
        pskv_text_append(phrase.text, sizeof phrase.text, "%s %s", openings[report->waits_for],
                         pskv_quote(report->key).text);
    return phrase;
}

static bool wait_alike(const pskv_node *a, const pskv_node *b)
{
    return a->state == PSKV_NODE_ACTIVE && b->state == PSKV_NODE_ACTIVE &&
           a->report.waits_for == b->report.waits_for &&
           a->report.collective == b->report.collective &&
           strcmp(a->report.key, b->report.key) == 0;
}

/* Writes one clause for each different wait, so that the odd worker stands out in a large job. */
static void describe_waits(pskv_deadlock *self, char *text, size_t capacity)
{
    pskv_node *workers = self->job->workers;
    uint32_t clauses = 0;
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++) {
        if (!self->workers[rank].probed)
            continue;
        if (clauses++ == MAX_LISTED_WAITS) {
            pskv_text_append(text, capacity, "; and more");
            return;
        }
        pskv_text_append(text, capacity, "%s%s waits %s", clauses > 1 ? "; " : "",
                         pskv_node_name(&workers[rank]).text,
                         describe_wait(&workers[rank].report).text);
        uint32_t alike = 0;
        for (uint32_t other = rank + 1; other < self->job->num_workers; other++) {
            if (!wait_alike(&workers[rank], &workers[other]))
                continue;
            self->workers[other].probed = false;
            if (++alike <= 3)
                pskv_text_append(text, capacity, ", as does worker %u", other);
        }
        if (alike > 3)
            pskv_text_append(text, capacity, ", as do %u more", alike - 3);
    }
}

void pskv_deadlock_probed(pskv_deadlock *self, pskv_node *worker, const pskv_control *control)
{
    pskv_job *job = self->job;
    if (!self->probing || control->probe != self->probe || self->workers[worker->rank].probed)
        return;
    pskv_deadlock_report(self, worker, &control->report);
    self->workers[worker->rank].probed = true;
    if (!self->probing || ++self->num_probed < job->num_workers - job->num_closed - job->num_dead)
        return;
    self->probing = false;
    self->was_reported = true;
    char waits[sizeof job->outcome.message] = "";
    describe_waits(self, waits, sizeof waits);
    if (self->only_warns)
        pskv_log_write(&job->log, PSKV_LOG_WARNING, "deadlock: %s", waits);
    else
        pskv_job_fail(job, NULL, PSKV_ERR_DEADLOCK, "deadlock: %s", waits);
}
