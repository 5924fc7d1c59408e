#include "server/table/view.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/copy.h"

#define MEASURED_ROW_BYTES 8 /* what looking at a row's age counts as */

static pskv_row_store *store_of(const pskv_chunk_view *view)
{
    return ((table *)view->store)->rows;
}

static void note_changes(table_view *self, const pskv_changes *changes)
{
    const pskv_baseline *baseline = &changes->baselines[self->view.baseline];
    pskv_extent *extent = &self->view.extents[PSKV_CHANGED];
    pskv_bits_keep(self->chosen[PSKV_CHANGED], baseline->same, false);
    self->oldest[PSKV_CHANGED] = self->instant.version - baseline->instant.version;
    extent->units = pskv_bits_count(self->chosen[PSKV_CHANGED]);
    extent->candidates =
        PSKV_MIN(extent->candidates, self->instant.namings - baseline->instant.namings);
    extent->removed = self->instant.removals - baseline->instant.removals;
    if (extent->removed == 0)
        return;
    size_t bytes = extent->removed * sizeof *self->removed;
    self->removed = memcpy(pskv_memory_must_have(malloc(bytes)),
                           changes->removed + changes->num_removed - extent->removed, bytes);
    self->view.store->account->budget->pinned_bytes += bytes;
}

/* A save leaves out what had expired. */
static void pin_for_save(table_view *self, pskv_row_store *store)
{
    pskv_chunk_view *view = &self->view;
    self->instant =
        (pskv_instant){store->version, .namings = store->candidates.namings, store->count};
    pskv_changes_pin(&store->changes, &self->instant);
    for (pskv_selection each = PSKV_ALL; each <= PSKV_CHANGED; each++) {
        view->extents[each] = (pskv_extent){store->count, .candidates = store->candidates.count};
        pskv_bits_fill(&self->chosen[each], store->count);
        self->oldest[each] = UINT64_MAX;
    }
    view->counts.is_whole = !store->changes.baselines[view->baseline].same.words;
    if (!view->counts.is_whole)
        note_changes(self, &store->changes);
}

static void pin(pskv_chunk_view *view)
{
    table_view *self = (table_view *)view;
    pskv_row_store *store = store_of(view);
    view->counts.steps = store->steps;
    view->counts.rule = store->optimizer.rule;
    view->counts.dropped = store->dropped;
    view->counts.sector = store->most_rows ? 1 + store->sector : 0;
    view->last = &self->rows.rows.optimizer;
    view->arrays = 1u << PSKV_ARRAY_VALUE | pskv_saved_key_table_arrays(store->spec);
    for (pskv_array slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        view->arrays |= (store->slot_bytes[slot] > 0) << (PSKV_ARRAY_SLOT + slot);
    pskv_pinned_rows_init(&self->rows, store, view->store->account->budget,
                          view->baseline == PSKV_NO_BASELINE);
    if (view->baseline == PSKV_NO_BASELINE)
        return;
    pskv_pinned_candidates_init(&self->candidates, &store->candidates, view->store->account->budget,
                                store->version);
    (view->baseline < PSKV_BASELINES ? pin_for_save : pskv_table_begin_copy)(self, store);
}

static void clear(pskv_chunk_view *view)
{
    table_view *self = (table_view *)view;
    if (self->rows.is_for_backup)
        pskv_table_end_copy(self, store_of(view));
    pskv_pinned_rows_clear(&self->rows);
    pskv_pinned_candidates_clear(&self->candidates);
    pskv_bits_clear(&self->chosen[PSKV_ALL]);
    pskv_bits_clear(&self->chosen[PSKV_CHANGED]);
    view->store->account->budget->pinned_bytes -=
        view->extents[PSKV_CHANGED].removed * sizeof *self->removed;
    free(self->removed);
}

static bool is_lost(const pskv_chunk_view *view)
{
    const table_view *self = (const table_view *)view;
    return self->rows.kept.is_lost || pskv_pinned_candidates_are_lost(&self->candidates);
}

static void commit(const pskv_chunk_view *view)
{
    pskv_changes_commit(&store_of(view)->changes, view->baseline,
                        &((const table_view *)view)->instant);
}

static void leave_out(table_view *self, uint32_t row)
{
    self->view.counts.dropped.expired++;
    for (pskv_selection each = PSKV_ALL; each <= PSKV_CHANGED; each++) {
        self->view.extents[each].units -= pskv_bits_get(self->chosen[each], row);
        pskv_bits_unset(self->chosen[each], row);
    }
}

static bool measure(pskv_chunk_view *view, int64_t *work_bytes)
{
    table_view *self = (table_view *)view;
    pskv_extent *all = &view->extents[PSKV_ALL], *changed = &view->extents[PSKV_CHANGED];
    uint32_t num_rows = view->store->spec->ttl ? self->instant.num_rows : 0;
    uint32_t num_shards = self->candidates.shards ? PSKV_CANDIDATE_SHARDS : 0;
    for (; self->measured_rows<num_rows && * work_bytes> 0; self->measured_rows++) {
        *work_bytes -= MEASURED_ROW_BYTES;
        if (pskv_pinned_rows_has_expired(&self->rows, self->measured_rows))
            leave_out(self, self->measured_rows);
    }
    if (self->measured_shards == 0)
        all->candidates = changed->candidates = 0;
    for (; self->measured_shards<num_shards && * work_bytes> 0; self->measured_shards++)
        *work_bytes -= (int64_t)pskv_pinned_candidates_count(
            &self->candidates, self->measured_shards, self->oldest[PSKV_CHANGED], &all->candidates,
            &changed->candidates);
    view->counts.rows = all->units;
    view->counts.candidates = all->candidates;
    return self->measured_rows == num_rows && self->measured_shards == num_shards;
}

static void narrow(pskv_chunk_view *view)
{
    table_view *self = (table_view *)view;
    pskv_bits_keep(self->rows.kept.needed, self->chosen[PSKV_CHANGED], true);
}

static void scan(const pskv_chunk_view *view, pskv_scan *scan, size_t units, uint8_t *to)
{
    const table_view *self = (const table_view *)view;
    if (scan->array == PSKV_ARRAY_REMOVED) {
        memcpy(to, self->removed + scan->position, units * sizeof *self->removed);
        scan->position += units;
    } else if (scan->array == PSKV_ARRAY_CANDIDATES) {
        pskv_pinned_candidates_scan(&self->candidates, self->oldest[scan->selection],
                                    &scan->position, units, to);
    } else {
        pskv_pinned_rows_scan(&self->rows, self->chosen[scan->selection], scan->array,
                              &scan->position, units, to);
    }
}

static void release(pskv_chunk_view *view, const pskv_scan *scan)
{
    table_view *self = (table_view *)view;
    if (scan->array == PSKV_ARRAY_CANDIDATES)
        pskv_pinned_candidates_release(&self->candidates, scan->position);
    else if (scan->array < PSKV_ARRAY_CANDIDATES)
        pskv_kept_release(&self->rows.kept, (uint32_t)scan->position);
}

static pskv_store_result read_rows(const pskv_chunk_view *view, const pskv_query *query,
                                   pskv_slice *answer)
{
    return pskv_table_read((table *)view->store, &((const table_view *)view)->rows, query, answer);
}

static pskv_store_result run_command(const pskv_chunk_view *view, pskv_command command,
                                     pskv_slice bytes, pskv_buffer **answer)
{
    return pskv_table_inspect((const table *)view->store, &((const table_view *)view)->rows,
                              command, bytes, answer);
}

static uint64_t trim(const pskv_chunk_view *view, uint64_t most)
{
    pskv_row_store *store = store_of(view);
    uint64_t count = 0;
    for (; count < most && store->count > ((const table_view *)view)->rows.rows.count; count++)
        pskv_row_store_remove(store, store->count - 1);
    return count;
}

static pskv_store_result revert(const pskv_chunk_view *view)
{
    trim(view, UINT64_MAX);
    pskv_pinned_rows_revert(&((const table_view *)view)->rows, store_of(view));
    return pskv_table_count_bytes((table *)view->store);
}

const pskv_view_kind pskv_table_view = {
    .struct_bytes = sizeof(table_view),
    .pin = pin,
    .clear = clear,
    .is_lost = is_lost,
    .commit = commit,
    .measure = measure,
    .narrow = narrow,
    .scan = scan,
    .release = release,
    .copy = pskv_table_write_copy,
    .read = read_rows,
    .run_command = run_command,
    .trim = trim,
    .revert = revert,
};
