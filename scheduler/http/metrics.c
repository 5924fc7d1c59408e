/* Prometheus metrics. Few series name a rank or a table, so their number is bounded. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "scheduler/http/documents.h"

/* Higher ranks are taken together as rank="other", so that sums stay right. */
#define MAX_RANKS 128
#define MAX_TABLES 256 /* the same, as key="other" */
#define IN_TABLE(field) offsetof(pskv_table_totals, field)
#define AT(field) offsetof(pskv_stats, field)
#define IN_CONTENTS(field) offsetof(pskv_server_contents, field)

typedef struct family {
    const char *name; /* its ending gives the type and the unit */
    size_t offset;
    const char *help;
} family;

/* clang-format off */
static const family of_all[] = {
    {"memory_bytes", AT(resident_bytes), "Memory that the process holds."},
    {"sent_bytes_total", AT(net.sent_bytes), "Bytes sent between workers and servers."},
    {"received_bytes_total", AT(net.received_bytes), "Bytes received between workers and servers."},
    {"pushed_bytes_total", AT(pushed_bytes), "Tensor bytes of pushes, each counted once."},
    {"pulled_bytes_total", AT(pulled_bytes), "Tensor bytes of pulls, each counted once."},
    {0},
};
static const family of_workers[] = {
    {"pushes_total", AT(pushes), "Pushes, one for each key of each call."},
    {"pulls_total", AT(pulls), "Pulls, one for each key of each call."},
    {"computing_seconds_total", AT(compute_us), "Time outside the store's waits."},
    {"waiting_seconds_total", AT(others_us), "Time spent waiting for other workers."},
    {"transfer_seconds_total", AT(transfer_us), "Time spent waiting for the network and servers."},
    {0},
};
static const family of_servers[] = {
    {"busy_seconds_total", AT(busy_us), "Time in which the server worked."},
    {"updates_total", AT(updates), "Rounds and single pushes applied; one server counts each."},
    {"skipped_updates_total", AT(skipped), "Updates that NaN or infinity cancelled."},
    {"repeated_pushes_total", AT(repeats), "Chunks that came again, and were not applied again."},
    {"deferred_pushes_total", AT(deferrals), "Chunks that had no room to wait, and came again."},
    {"unordered_sums_total", AT(unordered_sums), "Sums out of rank order, of which there are none."},
    {"refused_total", AT(net.refused), "Connections and frames turned away."},
    {0},
};
static const family of_contents[] = {
    {"stored_bytes", IN_CONTENTS(stored_bytes), "Values and optimizer state."},
    {"held_bytes", IN_CONTENTS(held_bytes), "Pushes that wait for the rest of their round."},
    {"rows", IN_CONTENTS(rows), "Rows of all tables."},
    {"candidates", IN_CONTENTS(candidates), "Ids that have yet to reach their table's min_count."},
    {"expired_total", IN_CONTENTS(dropped.expired), "Rows that outlived their ttl in this job."},
    {"evictions_total", IN_CONTENTS(dropped.evicted), "Rows given up for room in this job."},
    {"deleted_total", IN_CONTENTS(dropped.deleted), "Rows deleted in this job."},
    {0},
};
/* A restore sets the counts of dropped rows to the checkpoint's, so they are not counters. */
static const family of_tables[] = {
    {"pskv_table_rows", IN_TABLE(rows), "Rows in a table."},
    {"pskv_table_candidates", IN_TABLE(candidates), "Ids that have yet to reach its min_count."},
    {"pskv_table_expired", IN_TABLE(dropped.expired), "Rows that outlived its ttl, in any job."},
    {"pskv_table_evictions", IN_TABLE(dropped.evicted), "Rows given up for room, in any job."},
    {"pskv_table_deleted", IN_TABLE(dropped.deleted), "Rows deleted, in any job."},
    {"pskv_table_stored_bytes", IN_TABLE(stored_bytes), "Memory of its rows, ids and state."},
    {"pskv_table_pushed_rows_total", IN_TABLE(pushed_rows), "Distinct rows of each push."},
    {"pskv_table_pulled_rows_total", IN_TABLE(pulled_rows), "Distinct rows of each pull."},
    {0},
};
/* clang-format on */

static void write_head(FILE *to, const char *name, const char *help)
{
    fprintf(to, "# HELP %s %s\n# TYPE %s %s\n", name, help, name,
            strstr(name, "_total") ? "counter" : "gauge");
}

/* Ends a sample's line. */
static void write_value(FILE *to, double value)
{
    if (isfinite(value))
        fprintf(to, " %.15g\n", value);
    else
        fputs(isnan(value) ? " NaN\n" : value > 0 ? " +Inf\n" : " -Inf\n", to);
}

static void write_single(FILE *to, const char *name, const char *help, double value)
{
    write_head(to, name, help);
    fputs(name, to);
    write_value(to, value);
}

static void write_label(FILE *to, const char *name, const char *text)
{
    pskv_phrase quoted;
    if (!pskv_text_is_utf8(text)) {
        quoted = pskv_quote(text);
        text = quoted.text;
    }
    fprintf(to, "%s=\"", name);
    for (; *text; text++) {
        if (strchr("\"\\\n", *text))
            fputc('\\', to);
        fputc(*text == '\n' ? 'n' : *text, to);
    }
    fputc('"', to);
}

static void write_ranked(FILE *to, const char *name, uint32_t rank, uint64_t value)
{
    if (rank < MAX_RANKS)
        fprintf(to, "%s{rank=\"%u\"} ", name, rank);
    else
        fprintf(to, "%s{rank=\"other\"} ", name);
    if (strstr(name, "_seconds"))
        fprintf(to, "%" PRIu64 ".%06" PRIu64 "\n", value / 1000000, value % 1000000);
    else
        fprintf(to, "%" PRIu64 "\n", value);
}

static const void *stats_of(const pskv_node_view *node)
{
    return node->stats;
}

static const void *contents_of(const pskv_node_view *node)
{
    return &node->contents;
}

/* The families' offsets are into what `part_of` gives. */
static void write_families(FILE *to, const family *each,
                           const void *(*part_of)(const pskv_node_view *),
                           const pskv_node_view *nodes, uint32_t count)
{
    for (; each->name; each++) {
        char name[64];
        snprintf(name, sizeof name, "pskv_%s_%s", pskv_role_name(nodes->role), each->name);
        write_head(to, name, each->help);
        uint64_t value = 0;
        for (uint32_t rank = 0; rank < count; rank++) {
            value += *(const uint64_t *)((const char *)part_of(&nodes[rank]) + each->offset);
            if (rank < MAX_RANKS || rank + 1 == count) {
                write_ranked(to, name, rank, value);
                value = 0;
            }
        }
    }
}

static void write_liveness(FILE *to, const pskv_node_view *nodes, uint32_t count)
{
    const char *role = pskv_role_name(nodes->role);
    char name[64];
    snprintf(name, sizeof name, "pskv_%s_heartbeat_age_seconds", role);
    write_head(to, name, "Time since a node that is in the job was last heard.");
    uint64_t oldest_us = 0;
    uint32_t in_state[PSKV_NUM_ACTIVITIES] = {0};
    for (uint32_t rank = 0; rank < count; rank++) {
        pskv_activity activity = nodes[rank].activity;
        bool present = activity != PSKV_ACTIVITY_MISSING && activity < PSKV_ACTIVITY_CLOSED;
        in_state[activity]++;
        if (present && rank < MAX_RANKS)
            write_ranked(to, name, rank, nodes[rank].silent_us);
        else if (present)
            oldest_us = PSKV_MAX(oldest_us, nodes[rank].silent_us);
    }
    if (count > MAX_RANKS)
        write_ranked(to, name, MAX_RANKS, oldest_us);

    snprintf(name, sizeof name, "pskv_%ss", role);
    write_head(to, name, "Nodes in each state.");
    for (pskv_activity each = 0; each < PSKV_NUM_ACTIVITIES; each++)
        fprintf(to, "%s{state=\"%s\"} %u\n", name, pskv_activity_name(each), in_state[each]);

    snprintf(name, sizeof name, "pskv_%s_info", role);
    write_head(to, name, "The host of each node that has joined.");
    for (uint32_t rank = 0; rank < PSKV_MIN(count, MAX_RANKS); rank++) {
        if (nodes[rank].activity == PSKV_ACTIVITY_MISSING)
            continue;
        fprintf(to, "%s{rank=\"%u\",", name, rank);
        write_label(to, "host", nodes[rank].host);
        fputs("} 1\n", to);
    }
}

static void write_numbers(FILE *to, const pskv_view *view)
{
    static const char *const kinds[] = {"mean", "min", "max"};
    write_head(to, "pskv_reported", "The workers' latest values of a number that they report.");
    for (size_t i = 0; i < view->num_numbers; i++) {
        const pskv_number_view *number = &view->numbers[i];
        const double values[] = {number->mean, number->min, number->max};
        for (size_t kind = 0; kind < PSKV_COUNT(kinds); kind++) {
            fputs("pskv_reported{", to);
            write_label(to, "name", number->name);
            fprintf(to, ",over=\"%s\"}", kinds[kind]);
            write_value(to, values[kind]);
        }
    }
}

static void write_tables(FILE *to, const family *each, const pskv_monitor *monitor,
                         bool shows_names)
{
    size_t count;
    const uint32_t *ids = pskv_view_tables(monitor, &count);
    write_head(to, each->name, each->help);
    uint64_t others = 0;
    pskv_key_view key;
    for (size_t i = 0; i < count && pskv_view_key(monitor, ids[i], &key); i++) {
        uint64_t value = *(const uint64_t *)((const char *)&key.table + each->offset);
        if (i >= MAX_TABLES) {
            others += value;
            continue;
        }
        fprintf(to, "%s{key=\"%u\"%s", each->name, ids[i], shows_names ? "," : "");
        if (shows_names)
            write_label(to, "table", key.spec->name);
        fprintf(to, "} %" PRIu64 "\n", value);
    }
    if (count > MAX_TABLES)
        fprintf(to, "%s{key=\"other\"} %" PRIu64 "\n", each->name, others);
}

static void write_job(FILE *to, const pskv_view *view)
{
    write_head(to, "pskv_info", "The job's name and pskv's version.");
    fputs("pskv_info{", to);
    write_label(to, "name", view->job);
    fputs(",version=\"" PSKV_VERSION "\"} 1\n", to);
    write_head(to, "pskv_finding", "1 for the present diagnosis.");
    for (pskv_finding each = 0; each < PSKV_NUM_FINDINGS; each++)
        fprintf(to, "pskv_finding{finding=\"%s\"} %d\n", pskv_finding_name(each),
                each == view->diagnosis.finding);
    write_single(to, "pskv_uptime_seconds", "Time since the scheduler started.",
                 pskv_seconds(view->uptime_us));
    write_single(to, "pskv_longest_wait_seconds", "The age of the oldest open wait.",
                 view->num_waits ? pskv_seconds(view->waits[0].age_us) : 0);
    write_single(to, "pskv_observers", "Observers that are attached.", view->num_observers);
    write_single(to, "pskv_unbacked_partitions",
                 "In a job with replicas, partitions that lack a whole backup.",
                 view->num_unbacked);
    write_single(to, "pskv_keys", "Keys in the store.", (double)view->num_keys);
    write_single(to, "pskv_collectives_total", "Barriers and other collectives passed.",
                 view->generation);
}

static void write_served(FILE *to, const pskv_view *view, bool shows_names)
{
    const pskv_served *served = view->served;
    write_single(to, "pskv_served_number", "Rises with each checkpoint that is served; 0 for none.",
                 served->number);
    write_single(to, "pskv_served_trouble", "1 while the newest checkpoint cannot be loaded.",
                 served->trouble.status != PSKV_OK);
    if (served->number == 0)
        return;
    write_single(to, "pskv_served_age_seconds", "Time since the served checkpoint was saved.",
                 pskv_seconds(view->served_age_us));
    if (!shows_names)
        return;
    write_head(to, "pskv_served_info", "The path of the served checkpoint.");
    fputs("pskv_served_info{", to);
    write_label(to, "checkpoint", served->path);
    fputs("} 1\n", to);
}

char *pskv_document_metrics(const pskv_monitor *monitor, const pskv_view *view,
                            const pskv_page *page)
{
    char *text = NULL;
    size_t size;
    FILE *to = pskv_memory_must_have(open_memstream(&text, &size));
    write_job(to, view);
    if (view->served)
        write_served(to, view, page->shows_names);
    write_numbers(to, view);
    write_liveness(to, view->workers, view->num_workers);
    write_families(to, of_all, stats_of, view->workers, view->num_workers);
    write_families(to, of_workers, stats_of, view->workers, view->num_workers);
    write_liveness(to, view->servers, view->num_servers);
    write_families(to, of_all, stats_of, view->servers, view->num_servers);
    write_families(to, of_servers, stats_of, view->servers, view->num_servers);
    write_families(to, of_contents, contents_of, view->servers, view->num_servers);
    for (const family *each = of_tables; each->name; each++)
        write_tables(to, each, monitor, page->shows_names);
    fclose(to);
    return pskv_memory_must_have(text);
}
