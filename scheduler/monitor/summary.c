/* The few lines that are printed when a job ends. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "scheduler/monitor/diagnosis.h"

#define MAX_LISTED_WORKERS 8

static void write_split(const char *who, const pskv_usage *usage, char *text, size_t capacity)
{
    pskv_split split = pskv_usage_split(usage);
    pskv_text_append(text, capacity,
                     "%s: %.0f%% computing, %.0f%% waiting for others, %.0f%% transfer; pushed %s, "
                     "pulled %s\n",
                     who, 100 * split.compute, 100 * split.others, 100 * split.transfer,
                     pskv_phrase_bytes(usage->pushed_bytes).text,
                     pskv_phrase_bytes(usage->pulled_bytes).text);
}

/* A server's last report may be a heartbeat older than the job's end. */
static void write_dropped(const char *verb, uint64_t rows, char *text, size_t capacity)
{
    if (rows > 0)
        pskv_text_append(text, capacity, "tables %s at least %" PRIu64 " row%s\n", verb, rows,
                         rows > 1 ? "s" : "");
}

static void write_tables(const pskv_view *view, char *text, size_t capacity)
{
    const pskv_dropped_rows *dropped = &view->contents.dropped;
    write_dropped("expired", dropped->expired, text, capacity);
    write_dropped("evicted", dropped->evicted, text, capacity);
    write_dropped("deleted", dropped->deleted, text, capacity);
}

void pskv_summary_write(const pskv_view *view, char *text, size_t capacity)
{
    pskv_usage all = {0};
    for (uint32_t rank = 0; rank < view->num_workers; rank++) {
        const pskv_usage *total = &view->workers[rank].total;
        all.compute_us += total->compute_us;
        all.others_us += total->others_us;
        all.transfer_us += total->transfer_us;
        all.pushed_bytes += total->pushed_bytes;
        all.pulled_bytes += total->pulled_bytes;
        all.requests += total->requests;
    }
    text[0] = '\0';
    if (all.requests == 0) {
        write_tables(view, text, capacity);
        return;
    }
    pskv_diagnosis bottleneck = pskv_bottleneck_find(view, true);
    bool few = view->num_workers <= MAX_LISTED_WORKERS;
    if (!few) {
        char who[32];
        snprintf(who, sizeof who, "all %u workers", view->num_workers);
        write_split(who, &all, text, capacity);
    }
    for (uint32_t rank = 0; rank < view->num_workers; rank++) {
        const pskv_node_view *worker = &view->workers[rank];
        if (few || worker == bottleneck.culprit)
            write_split(pskv_view_node_name(worker).text, &worker->total, text, capacity);
    }
    write_tables(view, text, capacity);
    pskv_text_append(text, capacity, "%s", bottleneck.sentence);
}
