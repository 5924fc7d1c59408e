/* Who waits for whom. The scheduler itself knows of joining, inits and collectives; servers tell
 * of rounds, and workers of transfers. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/monitor/monitor.h"

/* A transfer that is shorter than this is not listed as a wait. */
#define NOTABLE_TRANSFER_US PSKV_SECOND

static bool is_same_wait(const pskv_group_wait *a, const pskv_group_wait *b)
{
    return a->kind == b->kind && a->key == b->key;
}

/* Adds a wait to the view, which keeps only the oldest, sorted. Of duplicates the older stays. */
static void offer(pskv_view *view, const pskv_group_wait *wait)
{
    size_t slot = 0;
    while (slot < view->num_waits && !is_same_wait(&view->waits[slot], wait))
        slot++;
    slot = PSKV_MIN(slot, PSKV_MAX_WAITS - 1);
    if (slot == view->num_waits)
        view->num_waits++;
    else if (view->waits[slot].age_us >= wait->age_us)
        return;
    for (; slot > 0 && view->waits[slot - 1].age_us < wait->age_us; slot--)
        view->waits[slot] = view->waits[slot - 1];
    view->waits[slot] = *wait;
}

static void list_start(const pskv_job *job, pskv_view *view)
{
    bool joining = job->state == PSKV_JOB_JOINING;
    pskv_group_wait wait = {.kind = joining ? PSKV_HOLD_UP_JOIN : PSKV_HOLD_UP_CONNECT};
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        const pskv_node *node = &job->workers[i];
        bool there = node->state != PSKV_NODE_MISSING;
        if (node->role == PSKV_WORKER)
            pskv_ranks_add((joining ? there : node->ready) ? &wait.waiting : &wait.missing,
                           node->rank);
        else if (!there)
            pskv_ranks_add(&wait.missing_servers, node->rank);
    }
    wait.age_us = job->now_us - pskv_job_awaited_since_us(job);
    offer(view, &wait);
}

static void list_collective(const pskv_monitor *self, pskv_view *view)
{
    const pskv_job *job = self->job;
    bool awaits_save = job->saver && self->collectives->num_arrived == job->num_members;
    const pskv_node *coordinator = awaits_save ? job->saver : job->coordinator;
    bool too_few = job->num_members + job->num_closed < job->min_workers;
    pskv_group_wait wait = {.kind =
                                coordinator ? PSKV_HOLD_UP_CHECKPOINT : PSKV_HOLD_UP_COLLECTIVE};
    for (uint32_t rank = 0; rank < job->num_workers; rank++) {
        const pskv_node *worker = &job->workers[rank];
        const pskv_collective_call *call = &self->collectives->calls[rank];
        bool needed = pskv_node_is_member(worker) || (too_few && !coordinator);
        if (worker == coordinator || (needed && !call->arrived))
            pskv_ranks_add(&wait.missing, rank);
        if (worker == coordinator || !call->arrived || worker->state != PSKV_NODE_ACTIVE)
            continue;
        pskv_ranks_add(&wait.waiting, rank);
        if (job->now_us - call->arrived_us >= wait.age_us) {
            wait.age_us = job->now_us - call->arrived_us;
            wait.collective = call->kind;
        }
    }
    if (wait.waiting.count > 0 && wait.missing.count > 0)
        offer(view, &wait);
}

static void list_rounds(const pskv_monitor *self, const pskv_stats *stats, pskv_view *view)
{
    for (size_t i = 0; i < stats->num_open_rounds; i++) {
        const pskv_open_round *round = &stats->open_rounds[i];
        if (round->key >= self->registry->num_keys || round->missing.count == 0)
            continue;
        const pskv_registered_key *key = self->registry->keys[round->key];
        pskv_group_wait wait = {
            .kind = key->spec.mode == PSKV_MODE_SYNC ? PSKV_HOLD_UP_ROUND : PSKV_HOLD_UP_STALENESS,
            .key = key->name,
            .age_us = round->age_us,
            .waiting = round->waiting,
            .missing = round->missing,
        };
        offer(view, &wait);
    }
}

/* The worker whose value a key is to have. */
static uint32_t giver_of(const pskv_monitor *self, const pskv_registered_key *key)
{
    if (key->state != PSKV_KEY_AWAITED)
        return key->creator;
    return PSKV_MIN(pskv_registry_source_rank(self->registry), self->job->num_workers - 1);
}

static void merge_ranks(pskv_ranks *into, const pskv_ranks *more)
{
    pskv_ranks all = {0};
    uint32_t i = 0, j = 0;
    while (i < pskv_ranks_listed(into) || j < pskv_ranks_listed(more)) {
        uint32_t a = i < pskv_ranks_listed(into) ? into->lowest[i] : PSKV_NO_RANK;
        uint32_t b = j < pskv_ranks_listed(more) ? more->lowest[j] : PSKV_NO_RANK;
        pskv_ranks_add(&all, PSKV_MIN(a, b));
        i += a <= b;
        j += b <= a;
    }
    all.count = PSKV_MAX(all.count, PSKV_MAX(into->count, more->count));
    *into = all;
}

/* Reads a wait for an init or a transfer from a worker's heartbeat: nothing else reports those. */
static bool read_pulse(const pskv_monitor *self, const pskv_node *worker, pskv_group_wait *wait)
{
    const pskv_pulse *pulse = &worker->report;
    const pskv_registered_key *key =
        pskv_map_get(&self->registry->keys_by_name, pulse->key, strlen(pulse->key));
    if (!key)
        return false;
    *wait = (pskv_group_wait){.key = key->name, .age_us = pulse->waited_us};
    if (pulse->waits_for == PSKV_WAIT_INIT) {
        wait->kind = PSKV_HOLD_UP_INIT;
        pskv_ranks_add(&wait->missing, giver_of(self, key));
        return key->state != PSKV_KEY_READY && wait->missing.lowest[0] != worker->rank;
    }
    wait->kind = PSKV_HOLD_UP_TRANSFER;
    wait->missing_servers = worker->stats.awaited_links;
    return pulse->waits_for == PSKV_WAIT_TRANSFER && pulse->waited_us >= NOTABLE_TRANSFER_US &&
           wait->missing_servers.count > 0;
}

static void list_pulses(const pskv_monitor *self, pskv_view *view)
{
    pskv_group_wait groups[PSKV_MAX_WAITS], wait;
    size_t num_groups = 0;
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++) {
        const pskv_node *worker = &self->job->workers[rank];
        if (worker->state != PSKV_NODE_ACTIVE ||
            view->workers[rank].activity == PSKV_ACTIVITY_SILENT ||
            !read_pulse(self, worker, &wait))
            continue;
        size_t i = 0;
        while (i < num_groups && !is_same_wait(&groups[i], &wait))
            i++;
        if (i == PSKV_MAX_WAITS)
            continue;
        if (i == num_groups)
            groups[num_groups++] = wait;
        pskv_ranks_add(&groups[i].waiting, rank);
        merge_ranks(&groups[i].missing_servers, &wait.missing_servers);
        groups[i].age_us = PSKV_MAX(groups[i].age_us, wait.age_us);
    }
    for (size_t i = 0; i < num_groups; i++)
        offer(view, &groups[i]);
}

void pskv_waits_list(const pskv_monitor *self, pskv_view *view)
{
    const pskv_job *job = self->job;
    if (job->state < PSKV_JOB_RUNNING)
        list_start(job, view);
    if (job->state != PSKV_JOB_RUNNING || job->serves) /* no observer waits for a load */
        return;
    list_collective(self, view);
    list_pulses(self, view);
    for (uint32_t rank = 0; rank < job->num_servers; rank++)
        if (view->servers[rank].activity != PSKV_ACTIVITY_SILENT)
            list_rounds(self, &job->servers[rank].stats, view);
}
