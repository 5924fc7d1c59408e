#include "server/table/read.h"

#include <stdlib.h>
#include <string.h>

#include "server/table/blocks.h"
#include "server/table/initializer.h"
#include "server/table/life.h"
#include "server/table/resolve.h"

/* A step of a scan gives at most so many rows, and looks at about as many. */
#define SCANNED_AT_ONCE 16384

/* Copies the rows that exist, and lists the places of the other ids. Returns how many those are. */
static size_t copy_rows(pskv_row_store *store, const pskv_kernels *kernels, const uint8_t *ids,
                        size_t count, bool is_use, uint8_t *out, uint32_t *missing)
{
    const pskv_key_spec *spec = store->spec;
    pskv_step_arrays rows[PSKV_ROWS_AT_ONCE];
    pskv_row_term copies[PSKV_ROWS_AT_ONCE];
    pskv_id_layout query = pskv_key_query(spec);
    uint64_t some[PSKV_ROWS_AT_ONCE];
    size_t num_missing = 0;
    for (size_t first = 0; first < count; first += PSKV_ROWS_AT_ONCE) {
        size_t done = PSKV_MIN(count - first, PSKV_ROWS_AT_ONCE), found = 0;
        for (size_t i = 0; i < done; i++)
            some[i] = pskv_id_at(ids, query, first + i);
        pskv_rows_resolve(store, some, done, is_use ? PSKV_ROWS_TO_READ : PSKV_ROWS_TO_PEEK, rows,
                          NULL);
        for (size_t i = 0; i < done; i++, out += store->row_bytes) {
            copies[found] = (pskv_row_term){out, .row = rows[i].weights};
            missing[num_missing] = (uint32_t)(first + i);
            found += rows[i].weights != NULL;
            num_missing += rows[i].weights == NULL;
        }
        pskv_kernels_copy_rows(kernels, spec->dtype, copies, found, spec->count);
    }
    return num_missing;
}

/* Answers for up to PSKV_ROWS_AT_ONCE ids that have no row, which are at these places. */
static void give_missing(pskv_row_store *store, const pskv_kernels *kernels, const uint8_t *ids,
                         const uint32_t *places, size_t count, bool creates, uint8_t *out)
{
    const pskv_key_spec *spec = store->spec;
    uint64_t own_ids[PSKV_ROWS_AT_ONCE];
    void *answers[PSKV_ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++) {
        own_ids[i] = pskv_id_at(ids, pskv_key_query(spec), places[i]);
        answers[i] = out + places[i] * store->row_bytes;
    }
    bool gives_zeros = spec->missing == PSKV_MISSING_ZEROS;
    if (creates || !gives_zeros)
        pskv_fill_rows(spec, kernels, store->salt, own_ids, answers, count);
    for (size_t i = 0; i < count; i++) {
        uint32_t row = creates ? pskv_life_create(store, own_ids[i], &(bool){false}) : PSKV_NO_ROW;
        if (row != PSKV_NO_ROW)
            memcpy(pskv_row_store_value(store, row), answers[i], store->row_bytes);
        else if (gives_zeros)
            memset(answers[i], 0, store->row_bytes);
    }
}

/* The rows that are there come first, so that no new row evicts one that this pull names. */
void pskv_rows_read(pskv_row_store *store, const pskv_kernels *kernels, const uint8_t *ids,
                    size_t count, bool is_use, uint8_t *out)
{
    const pskv_key_spec *spec = store->spec;
    uint32_t few[16 * PSKV_ROWS_AT_ONCE];
    uint32_t *missing = count <= PSKV_COUNT(few) ? few : pskv_memory_new(count, sizeof *missing);
    size_t num_missing = copy_rows(store, kernels, ids, count, is_use, out, missing);
    bool creates = is_use && spec->min_count == 1;
    if (creates)
        pskv_life_make_way(store, num_missing);
    for (size_t first = 0; first < num_missing; first += PSKV_ROWS_AT_ONCE)
        give_missing(store, kernels, ids, missing + first,
                     PSKV_MIN(num_missing - first, PSKV_ROWS_AT_ONCE), creates, out);
    if (missing != few)
        free(missing);
}

static bool is_unchanged(const pskv_row_store *store, const pskv_pinned_rows *pinned)
{
    return !pinned->kept.segments && store->count == pinned->rows.count &&
           store->version == pinned->rows.version;
}

void pskv_rows_read_pinned(pskv_row_store *store, const pskv_pinned_rows *pinned,
                           const pskv_kernels *kernels, const uint8_t *ids, size_t count,
                           uint8_t *out)
{
    if (is_unchanged(store, pinned)) {
        pskv_rows_read(store, kernels, ids, count, false, out);
        return;
    }
    pskv_id_layout query = pskv_key_query(store->spec);
    for (uint32_t i = 0; i < PSKV_MIN(count, PSKV_ROWS_AT_ONCE); i++)
        __builtin_prefetch(pskv_index_bucket(&store->index, tag_of(pskv_id_at(ids, query, i)), 0));
    for (uint32_t i = 0; i < count; i++) {
        uint64_t id = pskv_id_at(ids, query, i);
        uint32_t row = pskv_row_store_find(store, id);
        if (!pskv_bits_get(pinned->kept.needed, row))
            row = pskv_pinned_rows_find_kept(pinned, id);
        if (row == PSKV_NO_ROW || pskv_pinned_rows_has_expired(pinned, row))
            give_missing(store, kernels, ids, &i, 1, false, out);
        else
            memcpy(out + i * store->row_bytes, pskv_pinned_rows_value(pinned, row),
                   store->row_bytes);
    }
}

typedef struct scanned_row {
    uint32_t order, row;
    uint64_t id;
} scanned_row;

typedef struct scanning {
    scanned_row *rows;
    size_t count, capacity;
} scanning;

static void list_row(void *context, uint32_t order, uint32_t row)
{
    scanning *self = context;
    self->rows = pskv_memory_grow(self->rows, &self->capacity, self->count + 1, sizeof *self->rows);
    self->rows[self->count++] = (scanned_row){order, .row = row};
}

static int compare_rows(const void *left, const void *right)
{
    const scanned_row *a = left, *b = right;
    if (a->order != b->order)
        return a->order < b->order ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

static void list_index(const pskv_index *index, uint64_t order, uint64_t end, scanning *all)
{
    while (order < end)
        order = pskv_index_visit(index, order, end, list_row, all);
}

/* Lists the rows from the cursor on, as far as nearly `most` are expected. Returns where it ended.
 */
static uint64_t list_rows(const pskv_row_store *store, const pskv_pinned_rows *pinned,
                          pskv_scan_cursor cursor, size_t most, scanning *all)
{
    uint64_t count = PSKV_MAX(store->count, pinned ? pinned->rows.count : 0);
    uint64_t span = (most - most / 16) * PSKV_SCAN_END / (count + 1) + 1;
    uint64_t end = PSKV_MIN(cursor.order + span, PSKV_SCAN_END);
    list_index(&store->index, cursor.order, end, all);
    size_t kept = 0;
    if (pinned) {
        for (size_t i = 0; i < all->count; i++) {
            all->rows[kept] = all->rows[i];
            kept += pskv_bits_get(pinned->kept.needed, all->rows[i].row);
        }
        all->count = kept;
        list_index(&pinned->index, cursor.order, end, all);
    }
    for (size_t i = 0; i < all->count; i++) {
        uint32_t row = all->rows[i].row;
        all->rows[i].id = pinned ? pskv_pinned_rows_id(pinned, row) : *id_of(store, row);
    }
    kept = 0;
    for (size_t i = 0; i < all->count; i++) {
        scanned_row row = all->rows[kept] = all->rows[i];
        bool is_gone =
            pinned ? pskv_pinned_rows_has_expired(pinned, row.row) : has_expired(store, row.row);
        kept += !is_gone && (row.order > cursor.order || row.id >= cursor.id);
    }
    all->count = kept;
    return end;
}

pskv_buffer *pskv_rows_scan(const pskv_row_store *store, const pskv_pinned_rows *pinned,
                            const pskv_kernels *kernels, pskv_scan_cursor cursor)
{
    const pskv_key_spec *spec = store->spec;
    size_t most = PSKV_MIN(PSKV_MIN(cursor.count, SCANNED_AT_ONCE), spec->chunk_elements);
    scanning all = {0};
    pskv_scan_cursor next = {.order = list_rows(store, pinned, cursor, most, &all)};
    if (all.count > most) {
        qsort(all.rows, all.count, sizeof *all.rows, compare_rows);
        next = (pskv_scan_cursor){all.rows[most].order, .id = all.rows[most].id};
    }
    next.count = PSKV_MIN(all.count, most);
    pskv_buffer *answer =
        pskv_buffer_new(sizeof next + next.count * (sizeof next.id + store->row_bytes));
    uint8_t *ids = answer ? mempcpy(answer->data, &next, sizeof next) : NULL;
    pskv_row_term copies[PSKV_ROWS_AT_ONCE];
    for (size_t first = 0; ids && first < next.count; first += PSKV_ROWS_AT_ONCE) {
        size_t some = PSKV_MIN(next.count - first, PSKV_ROWS_AT_ONCE);
        uint8_t *to = ids + next.count * sizeof next.id + first * store->row_bytes;
        for (size_t i = 0; i < some; i++, to += store->row_bytes) {
            const scanned_row *row = &all.rows[first + i];
            pskv_id_put(ids, PSKV_ARRAY_OF_IDS, first + i, row->id);
            copies[i] = (pskv_row_term){to, .row = pinned ? pskv_pinned_rows_value(pinned, row->row)
                                                          : pskv_row_store_value(store, row->row)};
        }
        pskv_kernels_copy_rows(kernels, spec->dtype, copies, some, spec->count);
    }
    free(all.rows);
    return answer;
}
