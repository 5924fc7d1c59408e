/* The most pressing thing to say of a job: a slow state file, its end, a silent node, a missing
 * one, what it serves, a wait that lasts, and only then where its time goes. */
#include "scheduler/monitor/diagnosis.h"

#include <stdarg.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

/* A wait is a stall once it is this long, and this many usual steps. */
#define SHORTEST_STALL_US (2 * PSKV_SECOND)
#define STALL_STEPS 3
#define MAX_NAMED_RANKS 6

pskv_diagnosis pskv_diagnosis_make(pskv_finding finding, const pskv_node_view *culprit,
                                   const char *format, ...)
{
    pskv_diagnosis diagnosis = {.finding = finding, .culprit = culprit};
    char sentence[2 * sizeof diagnosis.sentence];
    va_list args;
    va_start(args, format);
    vsnprintf(sentence, sizeof sentence, format, args);
    va_end(args);
    pskv_text_copy(diagnosis.sentence, sizeof diagnosis.sentence, sentence);
    return diagnosis;
}

void pskv_diagnosis_add(pskv_diagnosis *diagnosis, const char *format, ...)
{
    char more[sizeof diagnosis->sentence];
    va_list args;
    va_start(args, format);
    vsnprintf(more, sizeof more, format, args);
    va_end(args);
    pskv_text_append(diagnosis->sentence, sizeof diagnosis->sentence, "%s", more);
}

pskv_phrase pskv_view_node_name(const pskv_node_view *node)
{
    pskv_phrase name;
    snprintf(name.text, sizeof name.text, "%s %u%s%s", pskv_role_name(node->role), node->rank,
             node->host[0] ? " on " : "", node->host);
    return name;
}

/* Such as "workers 0, 2 and 5". */
static pskv_phrase name_ranks(pskv_role role, const pskv_ranks *ranks)
{
    pskv_phrase phrase = {""};
    uint32_t named = PSKV_MIN(ranks->count, MAX_NAMED_RANKS);
    pskv_text_append(phrase.text, sizeof phrase.text, "%s%s ", pskv_role_name(role),
                     ranks->count > 1 ? "s" : "");
    for (uint32_t i = 0; i < named; i++) {
        const char *joint = i + 1 == ranks->count ? " and " : ", ";
        pskv_text_append(phrase.text, sizeof phrase.text, "%s%u", i ? joint : "", ranks->lowest[i]);
    }
    if (named < ranks->count)
        pskv_text_append(phrase.text, sizeof phrase.text, " and %u more", ranks->count - named);
    return phrase;
}

static pskv_phrase name_missing(const pskv_group_wait *wait)
{
    pskv_phrase phrase = {""};
    if (wait->missing.count > 0)
        phrase = name_ranks(PSKV_WORKER, &wait->missing);
    if (wait->missing_servers.count > 0)
        pskv_text_append(phrase.text, sizeof phrase.text, "%s%s", phrase.text[0] ? " and " : "",
                         name_ranks(PSKV_SERVER, &wait->missing_servers).text);
    return phrase;
}

static const pskv_node_view *find_silent(const pskv_view *view, uint32_t *count)
{
    const pskv_node_view *found = NULL;
    *count = 0;
    for (uint32_t i = 0; i < view->num_workers + view->num_servers; i++) {
        const pskv_node_view *node = &view->workers[i];
        if (node->activity != PSKV_ACTIVITY_SILENT)
            continue;
        ++*count;
        if (!found || node->silent_us > found->silent_us)
            found = node;
    }
    return found;
}

static pskv_diagnosis tell_disk_wait(const pskv_view *view)
{
    pskv_diagnosis diagnosis =
        pskv_diagnosis_make(PSKV_FINDING_STALLED, NULL,
                            "the scheduler has waited %.0f s for the disk of PSKV_STATE_FILE on "
                            "%s, which holds up collectives, new keys and failover",
                            pskv_seconds(view->disk_wait_us), view->host);
    diagnosis.stalled_us = view->disk_wait_us;
    return diagnosis;
}

static pskv_diagnosis tell_end(const pskv_view *view)
{
    if (view->outcome->status == PSKV_OK)
        return pskv_diagnosis_make(PSKV_FINDING_FINISHED, NULL, "the job has finished");
    return pskv_diagnosis_make(PSKV_FINDING_FAILED, view->first_cause, "the job failed: %s",
                               view->outcome->message);
}

static pskv_diagnosis tell_silence(const pskv_node_view *node, uint32_t count)
{
    pskv_diagnosis diagnosis =
        pskv_diagnosis_make(PSKV_FINDING_SILENT, node, "%s has sent no heartbeat for %.1f s",
                            pskv_view_node_name(node).text, pskv_seconds(node->silent_us));
    diagnosis.stalled_us = node->silent_us;
    if (count > 1)
        pskv_diagnosis_add(&diagnosis, " (%u nodes are silent)", count);
    pskv_diagnosis_add(&diagnosis, ": it is stopped, frozen or cut off");
    return diagnosis;
}

static pskv_diagnosis tell_start(const pskv_view *view)
{
    const pskv_group_wait *wait = &view->waits[0];
    const pskv_node_view *first = wait->missing.count > 0
                                      ? &view->workers[wait->missing.lowest[0]]
                                      : &view->servers[wait->missing_servers.lowest[0]];
    bool several = wait->missing.count + wait->missing_servers.count > 1;
    bool joining = wait->kind == PSKV_HOLD_UP_JOIN;
    return pskv_diagnosis_make(joining ? PSKV_FINDING_MISSING : PSKV_FINDING_STARTING, first,
                               "the job cannot start yet: %s %s not %s after %.0f s",
                               name_missing(wait).text, several ? "have" : "has",
                               joining ? "joined" : "reached every server",
                               pskv_seconds(wait->age_us));
}

static pskv_diagnosis tell_serving(const pskv_view *view)
{
    const pskv_served *served = view->served;
    const pskv_node_view *loader = view->workers;
    pskv_diagnosis diagnosis =
        served->number > 0
            ? pskv_diagnosis_make(PSKV_FINDING_SERVING, NULL, "the job serves %s, saved %.0f s ago",
                                  served->path, pskv_seconds(view->served_age_us))
            : pskv_diagnosis_make(PSKV_FINDING_NO_CHECKPOINT, NULL,
                                  "the job has loaded no checkpoint yet");
    if (loader->activity == PSKV_ACTIVITY_FAILED) {
        diagnosis.finding = PSKV_FINDING_BEHIND;
        diagnosis.culprit = loader;
        pskv_diagnosis_add(&diagnosis, "; its loader, %s, is dead, and has not been restarted",
                           pskv_view_node_name(loader).text);
    } else if (served->trouble.status != PSKV_OK) {
        diagnosis.finding = PSKV_FINDING_BEHIND;
        pskv_diagnosis_add(&diagnosis, "; it cannot load the newest: %s", served->trouble.message);
    }
    if (view->num_unbacked > 0)
        pskv_diagnosis_add(&diagnosis, "; partitions without a whole backup: %u",
                           view->num_unbacked);
    return diagnosis;
}

/* Whether a worker is blocked by the wait. A push can leave a round open while its worker runs. */
static bool holds_anyone(const pskv_view *view, const pskv_group_wait *wait)
{
    for (uint32_t i = 0; i < pskv_ranks_listed(&wait->waiting); i++) {
        uint32_t rank = wait->waiting.lowest[i];
        if (rank < view->num_workers && view->workers[rank].activity != PSKV_ACTIVITY_COMPUTING)
            return true;
    }
    return false;
}

/* The first node that is waited for and does not itself wait for other workers, or NULL. */
static const pskv_node_view *find_cause(const pskv_view *view, const pskv_group_wait *wait)
{
    for (uint32_t i = 0; i < pskv_ranks_listed(&wait->missing); i++) {
        uint32_t rank = wait->missing.lowest[i];
        if (rank < view->num_workers && (view->workers[rank].activity != PSKV_ACTIVITY_WAITING ||
                                         wait->kind == PSKV_HOLD_UP_CHECKPOINT))
            return &view->workers[rank];
    }
    if (wait->missing_servers.count == 0 || wait->missing_servers.lowest[0] >= view->num_servers)
        return NULL;
    /* Blames the worker or the server that all the unfinished transfers have in common. */
    if (wait->waiting.count == 1 && (view->num_workers > 1 || wait->missing_servers.count > 1))
        return &view->workers[wait->waiting.lowest[0]];
    return wait->missing_servers.count == 1 ? &view->servers[wait->missing_servers.lowest[0]]
                                            : NULL;
}

static const char *describe_cause(const pskv_node_view *worker)
{
    if (worker->activity == PSKV_ACTIVITY_FAILED)
        return "dead, and has not been restarted";
    return worker->activity == PSKV_ACTIVITY_TRANSFERRING ? "still transferring"
                                                          : "busy outside the store";
}

static pskv_diagnosis tell_stall(const pskv_group_wait *wait, const pskv_node_view *cause)
{
    static const char *const deeds[] = {
        [PSKV_HOLD_UP_INIT] = "to init",
        [PSKV_HOLD_UP_ROUND] = "to push",
        [PSKV_HOLD_UP_STALENESS] = "to catch up on",
        [PSKV_HOLD_UP_TRANSFER] = "to answer on",
    };
    pskv_diagnosis diagnosis = pskv_diagnosis_make(
        PSKV_FINDING_STALLED, cause, "%s %s waited %.0f s for %s ",
        name_ranks(PSKV_WORKER, &wait->waiting).text, wait->waiting.count > 1 ? "have" : "has",
        pskv_seconds(wait->age_us), name_missing(wait).text);
    diagnosis.stalled_us = wait->age_us;
    if (wait->kind == PSKV_HOLD_UP_COLLECTIVE)
        pskv_diagnosis_add(&diagnosis, "to reach %s", pskv_collective_name(wait->collective));
    else if (wait->kind == PSKV_HOLD_UP_CHECKPOINT)
        pskv_diagnosis_add(&diagnosis, "to finish with the checkpoint");
    else
        pskv_diagnosis_add(&diagnosis, "%s key %s", deeds[wait->kind], pskv_quote(wait->key).text);
    if (wait->kind == PSKV_HOLD_UP_TRANSFER || wait->kind == PSKV_HOLD_UP_CHECKPOINT)
        return diagnosis;
    if (!cause)
        pskv_diagnosis_add(&diagnosis, ", which %s for other workers in turn",
                           wait->missing.count > 1 ? "wait" : "waits");
    else
        pskv_diagnosis_add(&diagnosis, "; %s is %s", pskv_view_node_name(cause).text,
                           describe_cause(cause));
    return diagnosis;
}

/* The oldest stall that leads straight to its cause, or else the oldest. */
static const pskv_group_wait *find_stall(const pskv_view *view)
{
    uint64_t stall_us = PSKV_MAX(SHORTEST_STALL_US, STALL_STEPS * view->step_us);
    const pskv_group_wait *oldest = NULL;
    for (size_t i = 0; i < view->num_waits && view->waits[i].age_us >= stall_us; i++) {
        if (!holds_anyone(view, &view->waits[i]))
            continue;
        if (find_cause(view, &view->waits[i]))
            return &view->waits[i];
        oldest = oldest ? oldest : &view->waits[i];
    }
    return oldest;
}

pskv_diagnosis pskv_diagnose(const pskv_view *view)
{
    if (view->disk_wait_us >= SHORTEST_STALL_US)
        return tell_disk_wait(view);
    if (view->state > PSKV_JOB_RUNNING)
        return tell_end(view);
    uint32_t num_silent;
    const pskv_node_view *silent = find_silent(view, &num_silent);
    if (silent)
        return tell_silence(silent, num_silent);
    if (view->state < PSKV_JOB_RUNNING)
        return tell_start(view);
    if (view->served)
        return tell_serving(view);
    const pskv_group_wait *stall = find_stall(view);
    return stall ? tell_stall(stall, find_cause(view, stall)) : pskv_bottleneck_find(view, false);
}
