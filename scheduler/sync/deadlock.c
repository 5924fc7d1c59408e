/* Deadlock detection, in two waves so that it cannot mistake a slow job for a stuck one.
 *
 * First, every worker's heartbeats say for a while that it is blocked with nothing in flight. Then
 * each is probed: it asks its servers whether all its requests wait for other workers, and reports
 * again. If none has moved, all were stuck at the instant the probe was sent. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/state.h"

/* A thread that has not used the store yet gets this long to come to the rescue. */
#define STEADY_US (2 * PSKV_SECOND)
#define MAX_LISTED_WAITS 6

void pskv_deadlock_progress(pskv_scheduler *scheduler, pskv_node *worker)
{
    worker->report.blocked = false;
    scheduler->probing = scheduler->deadlock_told = false;
}

void pskv_deadlock_report(pskv_scheduler *scheduler, pskv_node *worker, const pskv_pulse *report)
{
    if (!report->blocked || !worker->report.blocked ||
        report->progress != worker->report.progress) {
        pskv_deadlock_progress(scheduler, worker);
        worker->steady_since_us = scheduler->now_us;
    }
    worker->report = *report;
}

void pskv_deadlock_tick(pskv_scheduler *scheduler)
{
    /* After a death, workers may wait for a restart, or for servers to hear of it. */
    if (scheduler->probing || scheduler->deadlock_told || pskv_deaths_leave_too_few(scheduler) ||
        pskv_partitions_roster(scheduler) < scheduler->roster.number)
        return;
    uint64_t steady_us = PSKV_MIN(STEADY_US, scheduler->patience.silence_us / 2);
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        const pskv_node *worker = &scheduler->workers[rank];
        if (worker->state == PSKV_NODE_ACTIVE &&
            (!worker->report.blocked || scheduler->now_us < worker->steady_since_us + steady_us))
            return;
    }
    scheduler->probing = true;
    scheduler->num_probed = 0;
    scheduler->probe++;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        scheduler->workers[rank].probed = false;
        pskv_node_send(&scheduler->workers[rank],
                       &(pskv_control){.type = PSKV_PROBE, .probe = scheduler->probe});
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

/* One clause for each different wait, so that the odd worker out shows in a large job too. */
static void describe_waits(pskv_scheduler *scheduler, char *text, size_t capacity)
{
    pskv_node *workers = scheduler->workers;
    uint32_t clauses = 0;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        if (!workers[rank].probed)
            continue;
        if (clauses++ == MAX_LISTED_WAITS) {
            pskv_text_append(text, capacity, "; and more");
            return;
        }
        pskv_text_append(text, capacity, "%s%s waits %s", clauses > 1 ? "; " : "",
                         pskv_node_name(&workers[rank]).text,
                         describe_wait(&workers[rank].report).text);
        uint32_t alike = 0;
        for (uint32_t other = rank + 1; other < scheduler->num_workers; other++) {
            if (!wait_alike(&workers[rank], &workers[other]))
                continue;
            workers[other].probed = false;
            if (++alike <= 3)
                pskv_text_append(text, capacity, ", as does worker %u", other);
        }
        if (alike > 3)
            pskv_text_append(text, capacity, ", as do %u more", alike - 3);
    }
}

void pskv_deadlock_probed(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control)
{
    if (!scheduler->probing || control->probe != scheduler->probe || worker->probed)
        return;
    pskv_deadlock_report(scheduler, worker, &control->report);
    worker->probed = true;
    if (!scheduler->probing || ++scheduler->num_probed < scheduler->num_workers -
                                                             scheduler->num_closed -
                                                             scheduler->num_dead)
        return;
    scheduler->probing = false;
    scheduler->deadlock_told = true;
    char waits[sizeof scheduler->outcome.message] = "";
    describe_waits(scheduler, waits, sizeof waits);
    if (scheduler->deadlock_warns)
        pskv_log_write(&scheduler->log, PSKV_LOG_WARNING, "deadlock: %s", waits);
    else
        pskv_job_fail(scheduler, NULL, PSKV_ERR_DEADLOCK, "deadlock: %s", waits);
}
