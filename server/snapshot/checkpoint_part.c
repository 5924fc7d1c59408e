#include "server/snapshot/checkpoint_part.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/checkpoint/safetensors.h"

#define MEASURED_AT_ONCE_BYTES ((int64_t)2 << 20)
/* A piece of a table has the rows of so many requests. A view keeps the rows of a piece until all
 * its arrays are written, and each piece costs a reader some time and memory. */
#define REQUESTS_IN_PIECE 16
#define HEADER_BYTES_PER_ARRAY 80

/* A tensor of the part. */
typedef struct place {
    size_t entry;
    uint64_t piece; /* within its chunk */
    pskv_array array;
} place;

struct pskv_checkpoint_part {
    const pskv_pinned_keys *view;
    pskv_selection selection;
    bool is_last;
    size_t num_measured; /* entries */
    uint64_t bytes;
    pskv_slice header; /* what is left of it */

    place at;
    pskv_saved_key key; /* of that entry */
    pskv_scan scan;
    uint64_t done;                 /* units of that tensor */
    uint64_t rows_start, rows_end; /* the positions of its piece's rows, as far as they are known */
};

static uint64_t rows_in_piece(const pskv_key_spec *spec)
{
    return spec->table ? (uint64_t)spec->chunk_elements * REQUESTS_IN_PIECE : UINT64_MAX;
}

static uint64_t count_pieces(const pskv_chunk_view *view, pskv_selection selection)
{
    uint64_t units = view->extents[selection].units;
    if (selection == PSKV_CHANGED && !view->counts.is_whole && !view->store->spec->table)
        return 0;
    return units == 0 ? 1 : (units - 1) / rows_in_piece(view->store->spec) + 1;
}

/* Returns whether the piece has the array. */
static bool count_units(const pskv_chunk_view *view, pskv_selection selection, place at,
                        uint64_t *units)
{
    const pskv_key_spec *spec = view->store->spec;
    const pskv_extent *extent = &view->extents[selection];
    if (at.array == PSKV_ARRAY_COUNTS)
        *units = pskv_chunk_counts_bytes(spec) / sizeof(uint64_t);
    else if (at.array >= PSKV_ARRAY_CANDIDATES)
        *units = at.array == PSKV_ARRAY_REMOVED ? extent->removed : extent->candidates;
    else
        *units = PSKV_MIN(extent->units - at.piece * rows_in_piece(spec), rows_in_piece(spec));
    if (at.array > PSKV_ARRAY_CANDIDATES)
        return at.array == PSKV_ARRAY_COUNTS || (at.piece == 0 && *units > 0);
    return view->arrays >> at.array & 1 && (at.array < PSKV_ARRAY_CANDIDATES || at.piece == 0);
}

uint64_t pskv_part_estimate(const pskv_pinned_keys *view, pskv_selection selection)
{
    uint64_t bytes = 0, units;
    for (place at = {0}; at.entry < view->num_entries; at.entry++) {
        const pskv_chunk_view *chunk = view->entries[at.entry].chunk;
        pskv_saved_key key = pskv_pinned_keys_describe(&view->entries[at.entry]);
        for (at.piece = 0; at.piece < count_pieces(chunk, selection); at.piece++)
            for (at.array = 0; at.array < PSKV_NUM_ARRAYS; at.array++)
                if (count_units(chunk, selection, at, &units))
                    bytes +=
                        units * pskv_saved_key_unit_bytes(&key, at.array) + HEADER_BYTES_PER_ARRAY;
    }
    return bytes;
}

pskv_checkpoint_part *pskv_part_new(const pskv_pinned_keys *view, pskv_selection selection,
                                    bool is_last)
{
    pskv_checkpoint_part *part = pskv_memory_new(1, sizeof *part);
    part->view = view;
    part->selection = part->scan.selection = selection;
    part->is_last = is_last;
    return part;
}

void pskv_part_free(pskv_checkpoint_part *part)
{
    if (part)
        pskv_slice_drop(&part->header);
    free(part);
}

static void list_tensors(const pskv_checkpoint_part *part, size_t entry, pskv_safetensors *header)
{
    const pskv_chunk_view *view = part->view->entries[entry].chunk;
    const pskv_key_spec *spec = view->store->spec;
    pskv_saved_key key = pskv_pinned_keys_describe(&part->view->entries[entry]);
    for (place at = {0}; at.piece < count_pieces(view, part->selection); at.piece++) {
        uint64_t name = spec->table ? view->store->chunk + at.piece * spec->num_chunks
                                    : pskv_key_chunk_start(spec, view->store->chunk);
        for (at.array = 0; at.array < PSKV_NUM_ARRAYS; at.array++) {
            uint64_t units, shape[2];
            if (!count_units(view, part->selection, at, &units))
                continue;
            uint32_t ndim = pskv_saved_key_shape(&key, at.array, units, shape);
            pskv_safetensors_add(header, pskv_tensor_name_make(spec->name, name, at.array).text,
                                 pskv_saved_key_dtype(&key, at.array), shape, ndim,
                                 units * pskv_saved_key_unit_bytes(&key, at.array));
        }
    }
}

uint64_t pskv_part_measure(pskv_checkpoint_part *part)
{
    if (part->bytes > 0)
        return part->bytes;
    int64_t work_bytes = MEASURED_AT_ONCE_BYTES;
    for (; part->num_measured < part->view->num_entries; part->num_measured++) {
        pskv_chunk_view *view = part->view->entries[part->num_measured].chunk;
        const pskv_view_kind *kind = view->store->kind->views;
        if (kind->measure && !kind->is_lost(view) && !kind->measure(view, &work_bytes))
            return 0;
        if (part->is_last && part->selection == PSKV_CHANGED)
            kind->narrow(view);
    }
    pskv_safetensors header = {0};
    for (size_t entry = 0; entry < part->view->num_entries; entry++)
        list_tensors(part, entry, &header);
    part->header = pskv_slice_of(pskv_safetensors_finish(&header));
    return part->bytes = part->header.size + header.data_bytes;
}

static void release(const pskv_checkpoint_part *part, pskv_array array, uint64_t position)
{
    pskv_chunk_view *view = part->view->entries[part->at.entry].chunk;
    if (part->is_last)
        view->store->kind->views->release(view, &(pskv_scan){part->selection, array, position});
}

/* Moves on from a tensor that is written, or that the piece does not have. */
static void move_on(pskv_checkpoint_part *part, const pskv_chunk_view *view)
{
    place *at = &part->at;
    bool is_last_piece = at->piece + 1 >= count_pieces(view, part->selection);
    if (at->array == PSKV_ARRAY_AGES)
        release(part, at->array, is_last_piece ? UINT64_MAX : part->rows_end);
    if (at->array == PSKV_ARRAY_CANDIDATES)
        release(part, at->array, UINT64_MAX);
    part->done = 0;
    if (++at->array < PSKV_NUM_ARRAYS)
        return;
    part->rows_end = is_last_piece ? 0 : part->rows_end;
    *at = is_last_piece ? (place){.entry = at->entry + 1}
                        : (place){at->entry, .piece = at->piece + 1};
}

static void write_units(pskv_checkpoint_part *part, const pskv_chunk_view *view, size_t count,
                        uint8_t *to)
{
    pskv_scan *scan = &part->scan;
    if (part->done == 0)
        *scan = (pskv_scan){part->selection, part->at.array,
                            part->at.array < PSKV_ARRAY_CANDIDATES ? part->rows_start : 0};
    if (scan->array == PSKV_ARRAY_COUNTS) {
        pskv_chunk_counts counts = view->counts;
        counts.is_whole |= part->selection == PSKV_ALL;
        memcpy(to, (const uint64_t *)&counts + part->done, count * sizeof(uint64_t));
    } else {
        view->store->kind->views->scan(view, scan, count, to);
    }
    if (scan->array < PSKV_ARRAY_CANDIDATES)
        part->rows_end = scan->position;
    if (scan->array == PSKV_ARRAY_CANDIDATES)
        release(part, scan->array, scan->position);
    part->done += count;
}

/* Moves on to units that are yet to be written. Returns how many the tensor has left; 0 at the end.
 */
static uint64_t find_units(pskv_checkpoint_part *part)
{
    for (uint64_t units; part->at.entry < part->view->num_entries;) {
        const pskv_view_entry *entry = &part->view->entries[part->at.entry];
        if (part->at.array == 0 && part->done == 0) {
            part->key = pskv_pinned_keys_describe(entry);
            part->rows_start = part->rows_end;
        }
        if (count_pieces(entry->chunk, part->selection) > 0 &&
            count_units(entry->chunk, part->selection, part->at, &units) && part->done < units)
            return units - part->done;
        move_on(part, entry->chunk);
    }
    return 0;
}

bool pskv_part_next(pskv_checkpoint_part *part, size_t size, pskv_slice *block)
{
    if (part->header.size > 0) {
        size = PSKV_MIN(size, part->header.size);
        *block = pskv_slice_ref((pskv_slice){part->header.owner, part->header.data, size});
        part->header.data += size;
        part->header.size -= size;
        return true;
    }
    *block = (pskv_slice){0};
    for (uint64_t left; (left = find_units(part)) > 0;) {
        const pskv_chunk_view *view = part->view->entries[part->at.entry].chunk;
        size_t unit_bytes = pskv_saved_key_unit_bytes(&part->key, part->at.array);
        if (!block->owner && (block->owner = pskv_buffer_new(PSKV_MAX(size, unit_bytes))))
            block->data = block->owner->data;
        if (!block->owner || view->store->kind->views->is_lost(view)) {
            pskv_slice_drop(block);
            return false;
        }
        size_t count = PSKV_MIN(left, (block->owner->size - block->size) / unit_bytes);
        if (count == 0)
            break;
        write_units(part, view, count, block->owner->data + block->size);
        block->size += count * unit_bytes;
    }
    return true;
}
