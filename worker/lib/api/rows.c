/* The public calls that set, delete, list and count a table's rows. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/base/sized.h"
#include "worker/lib/api/given_rows.h"
#include "worker/lib/driver/store.h"

/* What a pskv_row_scan has as its position. */
typedef struct scan_position {
    uint64_t order, id;
    uint32_t chunk;
    uint32_t restored_in; /* plus 1; 0 before the first answer */
} scan_position;

/* Takes the lock only if it succeeds. The spec lasts as long as the store. */
static pskv_status enter_with_table(pskv_store *store, const char *key, const char *call,
                                    bool writes, const pskv_key_spec **spec, pskv_error *error)
{
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    if (writes)
        status = pskv_client_check_worker(store->client, call, error);
    if (status == PSKV_OK)
        status = pskv_store_find(store, &key, 1, sizeof key, error);
    if (status == PSKV_OK && !(*spec = pskv_client_spec(store->client, key))->table)
        status = pskv_fail(error, PSKV_ERR_MISMATCH, "key %s is not a table, which %s needs",
                           pskv_quote(key).text, call);
    return status == PSKV_OK ? status : pskv_store_leave(store, status, error);
}

/* Drops the lock. */
static pskv_status write_rows(pskv_store *store, pskv_command command, const pskv_row_item *rows,
                              pskv_error *error)
{
    pskv_call *call = pskv_client_prepare_write(store->client, command, rows);
    pskv_store_load(store, call);
    pskv_client_submit(store->client, call);
    return pskv_store_leave(store, pskv_store_run(store, call, error), error);
}

pskv_status pskv_set_rows(pskv_store *store, const pskv_row_item *rows, pskv_error *error)
{
    if (!rows)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "set_rows needs rows, but they are NULL");
    const pskv_key_spec *spec;
    pskv_status status = enter_with_table(store, rows->key, "set_rows", true, &spec, error);
    if (status != PSKV_OK)
        return status;
    bool must_be_finite = pskv_client_keeps_finite(store->client, rows->key);
    pskv_store_leave(store, PSKV_OK, NULL);
    status = pskv_rows_check(rows, PSKV_PIECE_PUSH, spec, error);
    if (status == PSKV_OK)
        status = pskv_given_rows_check(rows, spec->dtype, must_be_finite, "values", error);
    pskv_store_enter(store, NULL);
    return status == PSKV_OK ? write_rows(store, PSKV_COMMAND_SET, rows, error)
                             : pskv_store_leave(store, status, error);
}

pskv_status pskv_delete_rows(pskv_store *store, const char *key, const uint64_t *ids,
                             uint64_t count, pskv_error *error)
{
    const pskv_key_spec *spec = NULL;
    pskv_status status = enter_with_table(store, key, "delete_rows", true, &spec, error);
    if (status != PSKV_OK)
        return status;
    if (count > PSKV_MAX_IDS || (count > 0 && !ids))
        return pskv_store_leave(store,
                                pskv_fail(error, PSKV_ERR_ARGUMENT,
                                          "table %s: delete_rows needs a list of at most 2^30 ids",
                                          pskv_quote(key).text),
                                error);
    return write_rows(store, PSKV_COMMAND_DELETE,
                      &(pskv_row_item){key, spec->dtype, .count = count, .ids = ids}, error);
}

static pskv_status refuse_answer(const pskv_key_spec *spec, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA, "a server described table %s wrongly",
                     pskv_quote(spec->name).text);
}

/* Appends the answer's rows to the scan's, and moves the position past them. */
static pskv_status take_rows(pskv_store *store, const pskv_key_spec *spec, pskv_slice answer,
                             pskv_row_scan *scan, scan_position *at, pskv_error *error)
{
    pskv_scan_cursor next;
    size_t row_bytes = pskv_key_row_bytes(spec);
    if (answer.size < sizeof next)
        return refuse_answer(spec, error);
    memcpy(&next, answer.data, sizeof next);
    if (next.count > scan->capacity - scan->count ||
        answer.size != sizeof next + next.count * (sizeof *scan->ids + row_bytes))
        return refuse_answer(spec, error);
    const uint8_t *ids = answer.data + sizeof next, *rows = ids + next.count * sizeof *scan->ids;
    uint8_t *out = (uint8_t *)scan->out + scan->count * scan->dim * pskv_dtype_size(scan->dtype);
    memcpy(scan->ids + scan->count, ids, (size_t)(rows - ids));
    if (scan->dtype == spec->dtype)
        memcpy(out, rows, next.count * row_bytes);
    else
        pskv_kernels_widen(pskv_client_row_context(store->client).kernels, spec->dtype, out, rows,
                           next.count * spec->count);
    scan->count += next.count;
    bool is_end = next.order >= PSKV_SCAN_END;
    *at = (scan_position){is_end ? 0 : next.order, next.id, at->chunk + is_end, at->restored_in};
    return PSKV_OK;
}

static pskv_status scan_chunk(pskv_store *store, const pskv_key_spec *spec, pskv_row_scan *scan,
                              scan_position *at, pskv_error *error)
{
    pskv_scan_cursor cursor = {at->order, at->id, scan->capacity - scan->count};
    pskv_call *call = pskv_client_read_chunks(store->client, spec->name, PSKV_COMMAND_SCAN,
                                              at->chunk, 1, &cursor, sizeof cursor);
    pskv_status status = pskv_store_complete(store, call, error);
    uint32_t restored_in;
    pskv_slice answer = pskv_call_chunk_answer(call, at->chunk, &restored_in);
    if (status == PSKV_OK && !store->is_served && at->restored_in &&
        at->restored_in != restored_in + 1)
        status = pskv_fail(error, PSKV_ERR_MISMATCH,
                           "the job restored a checkpoint during this scan of table %s, whose rows "
                           "so far may be gone: scan it again",
                           pskv_quote(spec->name).text);
    at->restored_in = restored_in + 1;
    if (status == PSKV_OK)
        status = take_rows(store, spec, answer, scan, at, error);
    pskv_client_release(store->client, call);
    return status;
}

pskv_status pskv_scan_rows(pskv_store *store, pskv_row_scan *given, pskv_error *error)
{
    pskv_row_scan scan = PSKV_ROW_SCAN_INIT;
    if (pskv_sized_check(given, "pskv_row_scan", error) != PSKV_OK ||
        pskv_sized_read(given, &scan, sizeof scan, "pskv_row_scan", error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    const pskv_key_spec *spec;
    pskv_status status = enter_with_table(store, scan.key, "scan_rows", false, &spec, error);
    if (status != PSKV_OK)
        return status;
    scan_position at;
    _Static_assert(sizeof at <= sizeof scan.position, "it fits");
    memcpy(&at, scan.position, sizeof at);
    status = pskv_rows_check(
        &(pskv_row_item){scan.key, scan.dtype, scan.dim, scan.capacity, scan.ids, .out = scan.out},
        PSKV_PIECE_PULL, spec, error);
    if (status == PSKV_OK && (scan.capacity == 0 || at.order >= PSKV_SCAN_END))
        status = pskv_fail(
            error, PSKV_ERR_ARGUMENT,
            "table %s: a scan needs a capacity above 0, and a position that began as zeros",
            pskv_quote(spec->name).text);
    for (scan.count = 0;
         status == PSKV_OK && at.chunk < spec->num_chunks && scan.count <= scan.capacity / 2;)
        status = scan_chunk(store, spec, &scan, &at, error);
    memcpy(scan.position, &at, sizeof at);
    if (status == PSKV_OK)
        pskv_sized_write(given, &scan, sizeof scan);
    return pskv_store_leave(store, status, error);
}

/* One step in every chunk. `*restored_in` is as in a scan_position. */
static pskv_status count_some(pskv_store *store, const pskv_key_spec *spec,
                              pskv_count_cursor *cursors, uint32_t *restored_in, pskv_error *error)
{
    pskv_call *call = pskv_client_read_chunks(store->client, spec->name, PSKV_COMMAND_COUNT, 0,
                                              spec->num_chunks, cursors, sizeof *cursors);
    pskv_status status = pskv_store_complete(store, call, error);
    uint32_t latest = 0;
    for (uint32_t chunk = 0; chunk < spec->num_chunks && status == PSKV_OK; chunk++) {
        pskv_slice answer = pskv_call_chunk_answer(call, chunk, &latest);
        if (answer.size == sizeof *cursors)
            memcpy(&cursors[chunk], answer.data, answer.size);
        else
            status = refuse_answer(spec, error);
    }
    bool was_restored = *restored_in && *restored_in != latest + 1;
    if (was_restored)
        memset(cursors, 0, spec->num_chunks * sizeof *cursors);
    *restored_in = latest + 1;
    pskv_client_release(store->client, call);
    return status;
}

pskv_status pskv_table_stats(pskv_store *store, const char *key, pskv_table_counts *counts,
                             pskv_error *error)
{
    if (pskv_sized_check(counts, "pskv_table_counts", error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    const pskv_key_spec *spec;
    pskv_status status = enter_with_table(store, key, "table_stats", false, &spec, error);
    if (status != PSKV_OK)
        return status;
    pskv_count_cursor *cursors = pskv_memory_new(spec->num_chunks, sizeof *cursors);
    pskv_table_counts all = PSKV_TABLE_COUNTS_INIT;
    uint32_t restored_in = 0;
    for (bool is_done = false; !is_done && status == PSKV_OK;) {
        status = count_some(store, spec, cursors, &restored_in, error);
        is_done = true;
        for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++)
            is_done &= cursors[chunk].is_done != 0;
    }
    for (const pskv_count_cursor *each = cursors; each < cursors + spec->num_chunks; each++) {
        all.rows += each->rows;
        all.candidates += each->candidates;
        all.bytes += each->bytes;
        all.evicted += each->dropped.evicted;
        all.expired += each->dropped.expired;
        all.deleted += each->dropped.deleted;
    }
    free(cursors);
    if (status == PSKV_OK)
        pskv_sized_write(counts, &all, sizeof all);
    return pskv_store_leave(store, status, error);
}
