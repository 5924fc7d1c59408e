#include "scheduler/http/documents.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "scheduler/http/json.h"

/* Bounds a search among millions of keys. The answer's `next` says where to continue. */
#define MAX_KEYS_SEARCHED 20000

/* Takes over `document`. */
static char *dump(json_t *document)
{
    char *text = json_dumps(document, JSON_COMPACT | JSON_REAL_PRECISION(10));
    json_decref(document);
    return pskv_memory_must_have(text);
}

static void put(json_t *object, const char *name, json_t *value)
{
    json_object_set_new_nocheck(object, name, value);
}

static json_t *count(uint64_t value)
{
    return json_integer((json_int_t)PSKV_MIN(value, (uint64_t)INT64_MAX));
}

static json_t *rounded(double value)
{
    return pskv_json_number(round(value * 1000) / 1000);
}

static json_t *seconds(uint64_t us)
{
    return rounded(pskv_seconds(us));
}

static json_t *rate(const pskv_usage *usage, uint64_t amount)
{
    return count((uint64_t)fmin(pskv_usage_rate(usage, amount), 0x1p62));
}

static json_t *describe_split(pskv_split split)
{
    return json_pack("{s:o, s:o, s:o}", "computing", rounded(split.compute), "waiting",
                     rounded(split.others), "transfer", rounded(split.transfer));
}

static void describe_worker(const pskv_node_view *worker, json_t *to)
{
    const pskv_stats *stats = worker->stats;
    put(to, "pushes", count(stats->pushes));
    put(to, "pulls", count(stats->pulls));
    put(to, "seconds",
        json_pack("{s:o, s:o, s:o}", "computing", seconds(stats->compute_us), "waiting",
                  seconds(stats->others_us), "transfer", seconds(stats->transfer_us)));
    put(to, "split", describe_split(pskv_usage_split(&worker->recent)));
    json_t *reported = json_object();
    for (size_t i = 0; i < stats->num_numbers; i++)
        json_object_set_new(reported, stats->numbers[i].name,
                            pskv_json_number(stats->numbers[i].value));
    put(to, "reported", reported);
}

static void put_dropped(json_t *to, pskv_dropped_rows dropped)
{
    put(to, "expired", count(dropped.expired));
    put(to, "evictions", count(dropped.evicted));
    put(to, "deleted", count(dropped.deleted));
}

static void put_contents(json_t *to, const pskv_server_contents *contents)
{
    put(to, "stored_bytes", count(contents->stored_bytes));
    put(to, "rows", count(contents->rows));
    put(to, "candidates", count(contents->candidates));
    put_dropped(to, contents->dropped);
}

static void describe_server(const pskv_node_view *server, json_t *to)
{
    const pskv_stats *stats = server->stats;
    put(to, "busy", rounded(pskv_usage_busy(&server->recent)));
    put(to, "held_bytes", count(server->contents.held_bytes));
    put(to, "updates", count(stats->updates));
    put(to, "skipped_updates", count(stats->skipped));
    put(to, "deferred_pushes", count(stats->deferrals));
    put(to, "unordered_sums", count(stats->unordered_sums));
    put_contents(to, &server->contents);
}

static json_t *describe_node(const pskv_node_view *node)
{
    bool missing = node->activity == PSKV_ACTIVITY_MISSING;
    const pskv_stats *stats = node->stats;
    json_t *to = json_object();
    put(to, "rank", count(node->rank));
    put(to, "host", pskv_json_text(missing ? NULL : node->host));
    put(to, "state", pskv_json_text(pskv_activity_name(node->activity)));
    put(to, "heartbeat_age_s", missing ? json_null() : seconds(node->silent_us));
    put(to, "memory_bytes", count(stats->resident_bytes));
    put(to, "sent_bytes", count(stats->net.sent_bytes));
    put(to, "received_bytes", count(stats->net.received_bytes));
    put(to, "sent_bytes_per_s", rate(&node->recent, node->recent.sent_bytes));
    put(to, "received_bytes_per_s", rate(&node->recent, node->recent.received_bytes));
    put(to, "pushed_bytes", count(stats->pushed_bytes));
    put(to, "pulled_bytes", count(stats->pulled_bytes));
    if (node->role == PSKV_WORKER)
        describe_worker(node, to);
    else
        describe_server(node, to);
    return to;
}

static size_t end_of(const pskv_page *page, size_t total)
{
    return PSKV_MIN(total, page->offset + page->limit);
}

static json_t *list_nodes(const pskv_node_view *nodes, size_t total, const pskv_page *page)
{
    json_t *list = json_array();
    for (size_t rank = page->offset; rank < end_of(page, total); rank++)
        json_array_append_new(list, describe_node(&nodes[rank]));
    return list;
}

static json_t *list_observers(const pskv_view *view, const pskv_page *page)
{
    json_t *list = json_array();
    for (size_t i = page->offset; i < end_of(page, view->num_observers); i++) {
        const pskv_node_view *observer = &view->observers[i];
        json_array_append_new(list, json_pack("{s:o, s:o, s:o}", "rank", count(observer->rank),
                                              "host", pskv_json_text(observer->host),
                                              "heartbeat_age_s", seconds(observer->silent_us)));
    }
    return list;
}

static json_t *list_partitions(const pskv_view *view, const pskv_page *page)
{
    json_t *list = json_array();
    for (size_t i = page->offset; i < end_of(page, view->num_partitions); i++) {
        const pskv_partition_view *partition = &view->partitions[i];
        json_t *to = json_object();
        put(to, "partition", count(i));
        put(to, "primary", count(partition->primary));
        put(to, "backup",
            partition->backup == PSKV_NO_RANK ? json_null() : count(partition->backup));
        put(to, "whole", json_boolean(partition->is_whole));
        json_array_append_new(list, to);
    }
    return list;
}

static void put_ranks(json_t *to, const char *name, const pskv_ranks *ranks)
{
    json_t *list = json_array();
    for (uint32_t i = 0; i < pskv_ranks_listed(ranks); i++)
        json_array_append_new(list, count(ranks->lowest[i]));
    put(to, name, list);
    char count_name[32];
    snprintf(count_name, sizeof count_name, "num_%s", name);
    put(to, count_name, count(ranks->count));
}

static json_t *list_waits(const pskv_view *view)
{
    json_t *list = json_array();
    for (const pskv_group_wait *wait = view->waits; wait < view->waits + view->num_waits; wait++) {
        json_t *to = json_pack("{s:s, s:o, s:o}", "kind", pskv_group_wait_name(wait), "key",
                               pskv_json_text(wait->key), "seconds", seconds(wait->age_us));
        put_ranks(to, "workers", &wait->waiting);
        put_ranks(to, "missing", &wait->missing);
        put_ranks(to, "missing_servers", &wait->missing_servers);
        json_array_append_new(list, to);
    }
    return list;
}

static json_t *list_numbers(const pskv_view *view)
{
    json_t *all = json_object();
    for (size_t i = 0; i < view->num_numbers; i++) {
        const pskv_number_view *number = &view->numbers[i];
        put(all, number->name,
            json_pack("{s:o, s:o, s:o, s:o}", "mean", pskv_json_number(number->mean), "min",
                      pskv_json_number(number->min), "max", pskv_json_number(number->max),
                      "num_workers", count(number->num_workers)));
    }
    return all;
}

/* The sums over all nodes, of which a page may hold only some. */
static json_t *describe_totals(const pskv_view *view)
{
    pskv_usage time = {0};
    uint64_t pushed = 0, pulled = 0, updates = 0;
    for (const pskv_node_view *worker = view->workers; worker < view->servers; worker++) {
        pushed += worker->stats->pushed_bytes;
        pulled += worker->stats->pulled_bytes;
        time.compute_us += worker->recent.compute_us;
        time.others_us += worker->recent.others_us;
        time.transfer_us += worker->recent.transfer_us;
    }
    for (uint32_t rank = 0; rank < view->num_servers; rank++)
        updates += view->servers[rank].stats->updates;
    json_t *to = json_object();
    put(to, "pushed_bytes", count(pushed));
    put(to, "pulled_bytes", count(pulled));
    put(to, "updates", count(updates));
    put_contents(to, &view->contents);
    put(to, "split", describe_split(pskv_usage_split(&time)));
    return to;
}

static json_t *describe_culprit(const pskv_node_view *node)
{
    if (!node)
        return json_null();
    return json_pack("{s:s, s:o, s:o}", "role", pskv_role_name(node->role), "rank",
                     count(node->rank), "host", pskv_json_text(node->host[0] ? node->host : NULL));
}

static json_t *describe_serving(const pskv_view *view)
{
    const pskv_served *served = view->served;
    if (!served)
        return json_null();
    bool has_trouble = served->trouble.status != PSKV_OK;
    json_t *to = json_object();
    put(to, "number", count(served->number));
    put(to, "checkpoint", pskv_json_text(served->number > 0 ? served->path : NULL));
    put(to, "age_s", served->number > 0 ? seconds(view->served_age_us) : json_null());
    put(to, "trouble", pskv_json_text(has_trouble ? served->trouble.message : NULL));
    return to;
}

char *pskv_document_status(const pskv_view *view, const pskv_page *page)
{
    char id[17];
    snprintf(id, sizeof id, "%016" PRIx64, view->job_id);
    json_t *to = json_object();
    put(to, "state", pskv_json_text(pskv_view_state_name(view)));
    put(to, "diagnosis", pskv_json_text(view->diagnosis.sentence));
    put(to, "finding", pskv_json_text(pskv_finding_name(view->diagnosis.finding)));
    put(to, "culprit", describe_culprit(view->diagnosis.culprit));
    put(to, "waiting", list_waits(view));
    put(to, "serving", describe_serving(view));
    put(to, "job", pskv_json_text(view->job));
    put(to, "run", pskv_json_text(id));
    put(to, "host", pskv_json_text(view->host));
    put(to, "version", pskv_json_text(PSKV_VERSION));
    put(to, "uptime_s", seconds(view->uptime_us));
    put(to, "step_s", view->step_us ? json_real(pskv_seconds(view->step_us)) : json_null());
    put(to, "generation", count(view->generation));
    put(to, "num_workers", count(view->num_workers));
    put(to, "num_servers", count(view->num_servers));
    put(to, "num_partitions", count(view->num_partitions));
    put(to, "num_observers", count(view->num_observers));
    put(to, "replicas", count(view->replicas));
    put(to, "num_unbacked", count(view->num_unbacked));
    put(to, "num_keys", count(view->num_keys));
    put(to, "totals", describe_totals(view));
    put(to, "reported", list_numbers(view));
    put(to, "workers", list_nodes(view->workers, view->num_workers, page));
    put(to, "servers", list_nodes(view->servers, view->num_servers, page));
    put(to, "observers", list_observers(view, page));
    put(to, "partitions", list_partitions(view, page));
    return dump(to);
}

/* Chunks are dealt to the partitions in turn, so these numbers locate every chunk. */
static json_t *describe_placement(const pskv_key_spec *spec)
{
    return json_pack("{s:o, s:o, s:o}", "first_partition", count(spec->first_partition),
                     "num_partitions", count(spec->spread), "num_chunks", count(spec->num_chunks));
}

static void describe_table(const pskv_key_view *key, json_t *to)
{
    const pskv_key_spec *spec = key->spec;
    put(to, "rows", count(key->table.rows));
    put(to, "candidates", count(key->table.candidates));
    put_dropped(to, key->table.dropped);
    put(to, "stored_bytes", count(key->table.stored_bytes));
    put(to, "pushed_rows", count(key->table.pushed_rows));
    put(to, "pulled_rows", count(key->table.pulled_rows));
    put(to, "pushed_rows_per_s", rounded(key->pushed_rate));
    put(to, "pulled_rows_per_s", rounded(key->pulled_rate));
    put(to, "min_count", count(spec->min_count));
    put(to, "ttl", spec->ttl ? count(spec->ttl) : json_null());
    put(to, "missing", pskv_json_text(spec->missing == PSKV_MISSING_ZEROS ? "zeros" : "init"));
    put(to, "max_bytes", spec->max_bytes ? count(spec->max_bytes) : json_null());
}

static json_t *describe_key(const pskv_key_view *key)
{
    static const char *const modes[] = {[PSKV_MODE_DEFAULT] = "sync",
                                        [PSKV_MODE_SYNC] = "sync",
                                        [PSKV_MODE_STALE] = "stale",
                                        [PSKV_MODE_ASYNC] = "async"};
    const pskv_key_spec *spec = key->spec;
    json_t *to = json_object(), *shape = json_array();
    for (uint32_t i = 0; i < spec->ndim; i++)
        json_array_append_new(shape, count(spec->shape[i]));
    put(to, "name", pskv_json_text(spec->name));
    put(to, "shape", shape);
    put(to, "dtype", pskv_json_text(pskv_dtype_name(spec->dtype)));
    put(to, "table", json_boolean(spec->table));
    put(to, "bytes", count((spec->table ? key->table.rows : 1) * pskv_key_row_bytes(spec)));
    if (spec->table) {
        describe_table(key, to);
    } else {
        put(to, "rows", json_null());
        put(to, "evictions", json_null());
    }
    put(to, "mode", pskv_json_text(modes[spec->mode]));
    put(to, "staleness", spec->mode == PSKV_MODE_STALE ? count(spec->staleness) : json_null());
    put(to, "reduce", pskv_json_text(spec->reduce == PSKV_MEAN ? "mean" : "sum"));
    put(to, "compression",
        pskv_json_text(spec->coding.kind ? pskv_compression_name(spec->coding.kind) : NULL));
    put(to, "optimizer",
        pskv_json_text(key->rule == PSKV_RULE_NONE ? NULL : pskv_rule_name(key->rule)));
    put(to, "lr", pskv_rule_is_optimizer(key->rule) ? pskv_json_number(key->lr) : json_null());
    put(to, "version", count(key->version));
    put(to, "stored", json_boolean(key->stored));
    put(to, "placement", describe_placement(spec));
    return to;
}

char *pskv_document_keys(const pskv_monitor *monitor, const pskv_view *view, const pskv_page *page)
{
    json_t *list = json_array();
    size_t id = page->offset;
    for (pskv_key_view key;
         json_array_size(list) < page->limit && id < page->offset + MAX_KEYS_SEARCHED &&
         pskv_view_key(monitor, id, &key);
         id++)
        if (strstr(key.spec->name, page->match))
            json_array_append_new(list, describe_key(&key));
    return dump(json_pack("{s:o, s:o, s:o, s:o}", "num_keys", count(view->num_keys), "offset",
                          count(page->offset), "next",
                          id < view->num_keys ? count(id) : json_null(), "keys", list));
}

static json_t *list_column(const pskv_point *points, size_t num_points, size_t offset, bool exact)
{
    json_t *list = json_array();
    for (size_t i = 0; i < num_points; i++) {
        double value = *(const double *)((const char *)&points[i] + offset);
        json_array_append_new(list, !isfinite(value) ? json_null()
                                    : exact          ? json_real(value)
                                                     : rounded(value));
    }
    return list;
}

char *pskv_document_history(const pskv_monitor *monitor, const pskv_view *view)
{
    static const struct {
        const char *name;
        size_t offset;
    } columns[] = {
        {"pushed_bytes_per_s", offsetof(pskv_point, pushed_rate)},
        {"pulled_bytes_per_s", offsetof(pskv_point, pulled_rate)},
        {"updates_per_s", offsetof(pskv_point, update_rate)},
        {"computing", offsetof(pskv_point, split.compute)},
        {"waiting", offsetof(pskv_point, split.others)},
        {"transfer", offsetof(pskv_point, split.transfer)},
    };
    size_t num_points;
    const pskv_point *points = pskv_view_points(monitor, &num_points);
    json_t *to = json_object(), *times = json_array(), *reported = json_object();
    for (size_t i = 0; i < num_points; i++)
        json_array_append_new(times, seconds(points[i].at_us));
    put(to, "uptime_s", times);
    for (size_t i = 0; i < PSKV_COUNT(columns); i++)
        put(to, columns[i].name, list_column(points, num_points, columns[i].offset, false));
    for (size_t i = 0; i < view->num_numbers; i++)
        put(reported, view->numbers[i].name,
            list_column(points, num_points, offsetof(pskv_point, numbers) + i * sizeof(double),
                        true));
    put(to, "reported", reported);
    return dump(to);
}
