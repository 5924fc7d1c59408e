/* Names the bottleneck from how the nodes spent their time.
 *
 * Workers in step all take equally long, so the one that holds up the rest is the one that does
 * not wait, and what it does instead tells why. A node is only ever judged against its peers'
 * median, and a link by its speed, so that neither a loaded host nor a node that simply has more
 * to move gets the blame. */
#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/monitor/diagnosis.h"

#define SHORTEST_SPAN_US (2 * PSKV_SECOND)
/* The share of the workers' time that a fault must cost to be worth naming. */
#define NOTABLE_SHARE 0.15
#define LARGE_SHARE 0.3
#define BUSY_SHARE 0.6
/* Connections that share a link get shares of it that differ by less than this factor. */
#define SLOWER_LINK 3
/* Workers that wait for nobody are slow if they do less than the others by this factor. */
#define SLOWER_PACE 2
/* With fewer steps for each worker than this, one more or less looks like another pace. */
#define PACE_STEPS 4
/* Smaller requests take a round trip whatever the link's speed. */
#define BULK_BYTES (64 << 10)

typedef enum measure {
    COMPUTE,
    OTHERS,
    TRANSFER,
    BUSY,
    PACE,  /* pushes and pulls in a second */
    SPEED, /* bytes moved in a second spent on moving them */
    NUM_MEASURES
} measure;

typedef struct sample {
    const pskv_node_view *node;
    const pskv_usage *usage;
    double of[NUM_MEASURES];
} sample;

typedef struct group {
    sample *samples;
    size_t count;
} group;

typedef struct evidence {
    group workers, servers;
    pskv_split mean;
    uint64_t requests, tensor_bytes, step_us;
    bool past; /* the job is over, so verbs are in the past tense */
} evidence;

static uint64_t moved_bytes(const pskv_usage *usage)
{
    return usage->sent_bytes + usage->received_bytes;
}

static sample take_sample(const pskv_node_view *node, const pskv_usage *usage)
{
    pskv_split split = pskv_usage_split(usage);
    sample taken = {.node = node, .usage = usage};
    taken.of[COMPUTE] = split.compute;
    taken.of[OTHERS] = split.others;
    taken.of[TRANSFER] = split.transfer;
    taken.of[BUSY] = pskv_usage_busy(usage);
    taken.of[PACE] = pskv_usage_rate(usage, usage->requests);
    taken.of[SPEED] = (double)moved_bytes(usage) / pskv_seconds(PSKV_MAX(usage->link_us, PSKV_MS));
    return taken;
}

static group gather(const pskv_node_view *nodes, uint32_t count, bool whole_job)
{
    group all = {.samples = pskv_memory_new(count, sizeof(sample))};
    for (uint32_t rank = 0; rank < count; rank++) {
        const pskv_usage *usage = whole_job ? &nodes[rank].total : &nodes[rank].recent;
        if (usage->span_us > 0 && !nodes[rank].stands_by &&
            (whole_job || nodes[rank].activity != PSKV_ACTIVITY_CLOSED))
            all.samples[all.count++] = take_sample(&nodes[rank], usage);
    }
    return all;
}

static const sample *highest(const group *all, measure what)
{
    const sample *best = all->samples;
    for (size_t i = 1; i < all->count; i++)
        if (all->samples[i].of[what] > best->of[what])
            best = &all->samples[i];
    return best;
}

static int compare_numbers(const void *a, const void *b)
{
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

/* The median of all samples except `but`; NaN, which fails every comparison, if there are none. Of
 * two middle values it takes the healthier, so that a fault which half the nodes share shows. */
static double peers(const group *all, const sample *but, measure what)
{
    if (all->count < 2)
        return NAN;
    double *values = pskv_memory_new(all->count, sizeof *values);
    size_t count = 0;
    for (size_t i = 0; i < all->count; i++)
        if (&all->samples[i] != but)
            values[count++] = all->samples[i].of[what];
    qsort(values, count, sizeof *values, compare_numbers);
    bool higher_is_healthier = what == OTHERS || what == PACE || what == SPEED;
    double median = values[higher_is_healthier ? count / 2 : (count - 1) / 2];
    free(values);
    return median;
}

static bool uses_network(const sample *node)
{
    return node->usage->shared_bytes < moved_bytes(node->usage) / 2;
}

static pskv_phrase describe_speed(double bytes_per_second)
{
    pskv_phrase phrase = pskv_phrase_bytes((uint64_t)fmin(bytes_per_second, 0x1p63));
    pskv_text_append(phrase.text, sizeof phrase.text, "/s in and out");
    return phrase;
}

static pskv_phrase describe_traffic(const sample *node)
{
    return describe_speed(pskv_usage_rate(node->usage, moved_bytes(node->usage)));
}

static const char *tense(const evidence *facts, const char *present, const char *past)
{
    return facts->past ? past : present;
}

/* Adds to the sentence how many workers reach `limit`, if several do. */
static void mention_alike(const evidence *facts, measure what, double limit, pskv_diagnosis *found)
{
    size_t count = 0;
    for (size_t i = 0; i < facts->workers.count; i++)
        count += facts->workers.samples[i].of[what] >= limit;
    if (count > 1)
        pskv_diagnosis_add(found, " (the worst of %zu such workers)", count);
}

static bool find_slow_worker(const evidence *facts, pskv_diagnosis *found)
{
    const sample *worst = highest(&facts->workers, COMPUTE);
    double usual = peers(&facts->workers, worst, COMPUTE);
    double waiting = peers(&facts->workers, worst, OTHERS);
    if (!(worst->of[COMPUTE] - usual >= NOTABLE_SHARE &&
          waiting - worst->of[OTHERS] >= NOTABLE_SHARE / 2 && waiting >= NOTABLE_SHARE))
        return false;
    *found = pskv_diagnosis_make(PSKV_FINDING_SLOW_WORKER, worst->node, "%s %s slow",
                                 pskv_view_node_name(worst->node).text, tense(facts, "is", "was"));
    mention_alike(facts, COMPUTE, usual + NOTABLE_SHARE, found);
    pskv_diagnosis_add(found,
                       ": it %s for %.0f%% of the time, while the others %s for %.0f%% and %s for "
                       "%.0f%%",
                       tense(facts, "computes", "computed"), 100 * worst->of[COMPUTE],
                       tense(facts, "compute", "computed"), 100 * usual,
                       tense(facts, "wait", "waited"), 100 * waiting);
    return true;
}

/* Finds a slow worker by its pace, for jobs in which workers do not wait for each other. */
static bool find_straggler(const evidence *facts, pskv_diagnosis *found)
{
    const sample *worst = NULL;
    for (size_t i = 0; i < facts->workers.count; i++) {
        const sample *each = &facts->workers.samples[i];
        if (each->usage->pushed_bytes > 0 && (!worst || each->of[PACE] < worst->of[PACE]))
            worst = each;
    }
    if (!worst || facts->step_us == 0 ||
        worst->usage->span_us / facts->step_us < PACE_STEPS * facts->workers.count)
        return false;
    double usual = peers(&facts->workers, worst, PACE);
    if (!(usual >= SLOWER_PACE * worst->of[PACE]) || worst->of[COMPUTE] < 1 - LARGE_SHARE)
        return false;
    *found = pskv_diagnosis_make(
        PSKV_FINDING_SLOW_WORKER, worst->node,
        "%s %s slow: it %s %.0f%% as often as the others, which %s not wait for it",
        pskv_view_node_name(worst->node).text, tense(facts, "is", "was"),
        tense(facts, "pushes", "pushed"), 100 * worst->of[PACE] / usual, tense(facts, "do", "did"));
    return true;
}

static bool find_slow_worker_link(const evidence *facts, pskv_diagnosis *found)
{
    const sample *worst = highest(&facts->workers, TRANSFER);
    double usual = peers(&facts->workers, worst, TRANSFER);
    if (!(worst->of[TRANSFER] - usual >= NOTABLE_SHARE && uses_network(worst) &&
          peers(&facts->workers, worst, SPEED) >= SLOWER_LINK * worst->of[SPEED]))
        return false;
    *found = pskv_diagnosis_make(PSKV_FINDING_SLOW_LINK, worst->node, "the link of %s %s slow",
                                 pskv_view_node_name(worst->node).text, tense(facts, "is", "was"));
    mention_alike(facts, TRANSFER, fmax(usual + NOTABLE_SHARE, worst->of[TRANSFER] / 2), found);
    pskv_diagnosis_add(found, ": transfer %s %.0f%% of its time, at %s, and %.0f%% of the others'",
                       tense(facts, "takes", "took"), 100 * worst->of[TRANSFER],
                       describe_speed(worst->of[SPEED]).text, 100 * usual);
    return true;
}

static pskv_diagnosis blame_busy_server(const evidence *facts, const sample *server)
{
    return pskv_diagnosis_make(
        PSKV_FINDING_BUSY_SERVER, server->node,
        "%s %s the bottleneck: it %s busy for %.0f%% of the time, and transfer %s %.0f%% of the "
        "workers'",
        pskv_view_node_name(server->node).text, tense(facts, "is", "was"),
        tense(facts, "is", "was"), 100 * server->of[BUSY], tense(facts, "takes", "took"),
        100 * facts->mean.transfer);
}

static bool find_busy_server(const evidence *facts, pskv_diagnosis *found)
{
    const sample *worst = highest(&facts->servers, BUSY);
    if (facts->mean.transfer < NOTABLE_SHARE || worst->of[BUSY] < BUSY_SHARE)
        return false;
    *found = blame_busy_server(facts, worst);
    if (peers(&facts->servers, worst, BUSY) >= BUSY_SHARE)
        pskv_diagnosis_add(found, "; most other servers %s busy too", tense(facts, "are", "were"));
    return true;
}

/* The share of its time for which a worker, on average, has requests open on this server. */
static double link_share(const evidence *facts, const sample *server)
{
    return (double)server->usage->link_us / (double)server->usage->span_us /
           (double)facts->workers.count;
}

static bool find_slow_server_link(const evidence *facts, pskv_diagnosis *found)
{
    const sample *worst = facts->servers.samples;
    for (size_t i = 1; i < facts->servers.count; i++)
        if (link_share(facts, &facts->servers.samples[i]) > link_share(facts, worst))
            worst = &facts->servers.samples[i];
    double usual = peers(&facts->servers, worst, SPEED);
    if (!(facts->mean.transfer >= NOTABLE_SHARE && link_share(facts, worst) >= LARGE_SHARE &&
          uses_network(worst) && usual >= SLOWER_LINK * worst->of[SPEED]))
        return false;
    *found = pskv_diagnosis_make(
        PSKV_FINDING_SLOW_LINK, worst->node,
        "the link of %s %s slow: it %s %s, each byte %s %.0f times as long as with the other "
        "servers, and transfer %s %.0f%% of the workers' time",
        pskv_view_node_name(worst->node).text, tense(facts, "is", "was"),
        tense(facts, "carries", "carried"), describe_traffic(worst).text,
        tense(facts, "takes", "took"), usual / fmax(worst->of[SPEED], 1),
        tense(facts, "takes", "took"), 100 * facts->mean.transfer);
    return true;
}

/* A lone server has no peers to stand out from, but its link carries every worker's bytes. */
static bool find_shared_link(const evidence *facts, pskv_diagnosis *found)
{
    const sample *server = facts->servers.samples;
    if (facts->servers.count > 1 || facts->workers.count < 2 || !uses_network(server) ||
        facts->mean.transfer < LARGE_SHARE || facts->tensor_bytes / facts->requests < BULK_BYTES)
        return false;
    *found = pskv_diagnosis_make(
        PSKV_FINDING_SLOW_LINK, server->node,
        "the link of %s %s the bottleneck: it %s all the job's traffic, %s, and transfer %s %.0f%% "
        "of the workers' time",
        pskv_view_node_name(server->node).text, tense(facts, "is", "was"),
        tense(facts, "carries", "carried"), describe_traffic(server).text,
        tense(facts, "takes", "took"), 100 * facts->mean.transfer);
    return true;
}

static pskv_diagnosis blame_nobody(const evidence *facts)
{
    const pskv_split *mean = &facts->mean;
    pskv_diagnosis found;
    if (facts->requests > 0 && mean->transfer >= LARGE_SHARE && mean->transfer >= mean->others)
        found = pskv_diagnosis_make(
            PSKV_FINDING_TRANSFER, NULL, "transfer %s the job, and no link or server %s out",
            tense(facts, "limits", "limited"), tense(facts, "stands", "stood"));
    else if (mean->others >= LARGE_SHARE)
        found = pskv_diagnosis_make(
            PSKV_FINDING_UNEVEN, NULL, "workers %s for each other, and none %s out",
            tense(facts, "wait", "waited"), tense(facts, "stands", "stood"));
    else
        found = pskv_diagnosis_make(PSKV_FINDING_HEALTHY, NULL, "nothing %s wrong",
                                    tense(facts, "is", "was"));
    pskv_diagnosis_add(&found,
                       ": %.0f%% of the workers' time %s to computing, %.0f%% to waiting for "
                       "others and %.0f%% to transfer",
                       100 * mean->compute, tense(facts, "goes", "went"), 100 * mean->others,
                       100 * mean->transfer);
    return found;
}

static pskv_diagnosis weigh(evidence *facts)
{
    uint64_t span_us = 0;
    for (size_t i = 0; i < facts->workers.count; i++) {
        const sample *worker = &facts->workers.samples[i];
        span_us = PSKV_MAX(span_us, worker->usage->span_us);
        facts->mean.compute += worker->of[COMPUTE] / (double)facts->workers.count;
        facts->mean.others += worker->of[OTHERS] / (double)facts->workers.count;
        facts->mean.transfer += worker->of[TRANSFER] / (double)facts->workers.count;
        facts->requests += worker->usage->requests;
        facts->tensor_bytes += worker->usage->pushed_bytes + worker->usage->pulled_bytes;
    }
    if (span_us < SHORTEST_SPAN_US || facts->servers.count == 0)
        return pskv_diagnosis_make(
            PSKV_FINDING_STARTING, NULL, "%s",
            tense(facts, "the job has just started", "the job was too short to name a bottleneck"));
    pskv_diagnosis found;
    if (find_slow_worker(facts, &found))
        return found;
    if (facts->requests > 0 &&
        (find_busy_server(facts, &found) || find_slow_server_link(facts, &found) ||
         find_slow_worker_link(facts, &found) || find_shared_link(facts, &found) ||
         find_straggler(facts, &found)))
        return found;
    return blame_nobody(facts);
}

pskv_diagnosis pskv_bottleneck_find(const pskv_view *view, bool whole_job)
{
    evidence facts = {
        .workers = gather(view->workers, view->num_workers, whole_job),
        .servers = gather(view->servers, view->num_servers, whole_job),
        .step_us = view->step_us,
        .past = whole_job,
    };
    pskv_diagnosis found = weigh(&facts);
    free(facts.workers.samples);
    free(facts.servers.samples);
    return found;
}
