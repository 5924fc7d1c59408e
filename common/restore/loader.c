#include "common/restore/loader.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/tensor/dtype.h"
#include "common/tensor/step.h"

#define MOST_ROWS_AT_ONCE 16384
#define NOWHERE UINT32_MAX
#define LOW_USES 8

static void give(const pskv_loader *self, pskv_load load)
{
    load.key = self->source.key.saved.spec.id;
    self->give(self->context, &self->source.key.saved.spec, &load);
}

/* State that was saved under another rule than the chunk's is left as it starts. */
static bool has_array(const pskv_loader *self, const pskv_saved_piece *piece, pskv_array array)
{
    const pskv_saved_key *key = &self->source.key.saved;
    bool is_state = array >= PSKV_ARRAY_SLOT && array < PSKV_ARRAY_IDS;
    return pskv_saved_key_has(key, array) && piece->offsets[array] &&
           (!is_state || piece->counts.rule == key->last.rule);
}

static pskv_status step_dense(pskv_loader *self, pskv_error *error)
{
    const pskv_saved_key *key = &self->source.key.saved;
    const pskv_saved_piece *piece = &self->source.pieces[self->piece];
    uint32_t chunk = self->source.key.chunk;
    uint64_t start = pskv_key_chunk_start(&key->spec, chunk);
    uint64_t first = PSKV_MAX(start, piece->first) + self->done;
    uint64_t end =
        PSKV_MIN(start + pskv_key_chunk_elements(&key->spec, chunk), piece->first + piece->count);
    if (first >= end || !has_array(self, piece, self->array)) {
        self->done = 0;
        self->array = (self->array + 1) % PSKV_ARRAY_IDS;
        self->piece += self->array == 0;
        return PSKV_OK;
    }
    size_t unit_bytes = pskv_saved_key_unit_bytes(key, self->array);
    size_t count = PSKV_MIN(end - first, PSKV_LOADER_BLOCK_BYTES / unit_bytes);
    uint8_t *block = pskv_memory_must_have(malloc(count * unit_bytes));
    pskv_status status = pskv_piece_read(&self->source.files[piece->file], key, piece, self->array,
                                         first - piece->first, count, block, error);
    if (status == PSKV_OK)
        give(self, (pskv_load){PSKV_LOAD_ELEMENTS, .chunk = chunk, .array = self->array,
                               .offset = (first - start) * unit_bytes, .data = block,
                               .size = count * unit_bytes});
    free(block);
    self->done += count;
    return status;
}

/* The arrays of a row's record, in order. */
static const pskv_array row_arrays[] = {PSKV_ARRAY_IDS,      PSKV_ARRAY_VALUE,    PSKV_ARRAY_SLOT,
                                        PSKV_ARRAY_SLOT + 1, PSKV_ARRAY_SLOT + 2, PSKV_ARRAY_USES,
                                        PSKV_ARRAY_AGES};

static size_t field_bytes(const pskv_saved_key *key, pskv_array array)
{
    bool is_sent = pskv_saved_key_has(key, array) || array >= PSKV_ARRAY_IDS;
    return is_sent ? pskv_saved_key_unit_bytes(key, array) : 0;
}

static size_t record_bytes(const pskv_saved_key *key, pskv_array array)
{
    size_t bytes = array == PSKV_ARRAY_IDS ? 0 : pskv_saved_key_unit_bytes(key, array);
    for (size_t i = 0; array == PSKV_ARRAY_IDS && i < PSKV_COUNT(row_arrays); i++)
        bytes += field_bytes(key, row_arrays[i]);
    return bytes;
}

/* What a row's saved uses are in the job's table, whose eviction starts at sector 0. Plain counts
 * keep their order, and the low ones, which many rows share, are spread over the sectors. */
static uint8_t adopt_uses(uint8_t uses, uint64_t saved_sector, bool evicts, size_t place)
{
    unsigned sector = (uses + 1 - saved_sector) % PSKV_SECTORS, adopted;
    if (uses == PSKV_UNKNOWN_USES)
        return uses;
    if (saved_sector)
        adopted = evicts ? uses - uses % PSKV_SECTORS + sector : uses / PSKV_SECTORS;
    else if (uses < LOW_USES)
        adopted = uses * PSKV_SECTORS + place % (PSKV_SECTORS - 1);
    else
        adopted = LOW_USES * PSKV_SECTORS + uses - LOW_USES;
    return (uint8_t)PSKV_MIN(adopted, PSKV_MOST_USES);
}

/* Sets `column` to one of the arrays of the merged block, for each place in it. */
static pskv_status read_column(const pskv_loader *self, pskv_array array, pskv_error *error)
{
    const pskv_saved_key *key = &self->source.key.saved;
    const pskv_merged *block = &self->merge.block;
    size_t bytes = block->span * field_bytes(key, array);
    pskv_dtype wide = pskv_dtype_wide(key->spec.dtype);
    pskv_status status = PSKV_OK;
    if (array == PSKV_ARRAY_USES && self->source.has_values_only)
        memset(self->column, 0, bytes);
    else if (array == PSKV_ARRAY_USES || has_array(self, block->piece, array))
        status = pskv_piece_read(&self->source.files[block->piece->file], key, block->piece, array,
                                 block->first, block->span, self->column, error);
    else
        pskv_step_start_slot(&key->last, wide, self->column, bytes / pskv_dtype_size(wide));
    uint64_t sector = self->merge.pieces->counts.sector;
    bool evicts = key->spec.max_bytes > 0;
    for (size_t i = 0; array == PSKV_ARRAY_USES && (sector || evicts) && !status && i < bytes; i++)
        self->column[i] = adopt_uses(self->column[i], sector, evicts, block->first + i);
    return status;
}

/* Copies a field into the record of each of the block's units that has one. It is `from`'s next, or
 * with `places`, the one there. */
static inline __attribute__((always_inline)) void scatter(uint8_t *to, size_t stride,
                                                          const uint32_t *numbers, size_t count,
                                                          const void *from, const uint32_t *places,
                                                          size_t bytes)
{
    for (size_t i = 0; i < count; i++)
        if (numbers[i] != NOWHERE)
            memcpy(to + numbers[i] * stride,
                   (const uint8_t *)from + (places ? places[i] : i) * bytes, bytes);
}

static pskv_status make_rows(const pskv_loader *self, const uint32_t *numbers, size_t stride,
                             pskv_error *error)
{
    const pskv_merged *block = &self->merge.block;
    uint8_t *field = self->records;
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < PSKV_COUNT(row_arrays) && status == PSKV_OK; i++) {
        pskv_array array = row_arrays[i];
        size_t bytes = field_bytes(&self->source.key.saved, array);
        if (array == PSKV_ARRAY_IDS)
            scatter(field, stride, numbers, block->count, block->ids, NULL, sizeof(uint64_t));
        else if (array == PSKV_ARRAY_AGES)
            scatter(field, stride, numbers, block->count, block->ages, NULL, sizeof(uint32_t));
        else if (bytes > 0 && (status = read_column(self, array, error)) == PSKV_OK)
            scatter(field, stride, numbers, block->count, self->column, block->places, bytes);
        field += bytes;
    }
    return status;
}

static pskv_status make_records(const pskv_loader *self, const uint32_t *numbers, size_t stride,
                                pskv_error *error)
{
    const pskv_merged *block = &self->merge.block;
    if (block->array == PSKV_ARRAY_IDS)
        return make_rows(self, numbers, stride, error);
    for (size_t i = 0; block->array == PSKV_ARRAY_CANDIDATES && i < block->count; i++)
        block->candidates[block->places[i]].age = block->ages[i];
    if (block->array == PSKV_ARRAY_CANDIDATES)
        scatter(self->records, stride, numbers, block->count, block->candidates, block->places,
                stride);
    else
        scatter(self->records, stride, numbers, block->count, block->ids, NULL, stride);
    return PSKV_OK;
}

/* Gives each chunk the records of its ids in the merged block. */
static pskv_status give_block(const pskv_loader *self, pskv_error *error)
{
    const pskv_source *source = &self->source;
    const pskv_key_spec *spec = &source->key.saved.spec;
    const pskv_merged *block = &self->merge.block;
    uint32_t lowest = source->is_for_all_chunks ? 0 : source->key.chunk;
    uint32_t num_chunks = source->is_for_all_chunks ? spec->num_chunks : 1;
    uint32_t *ends = pskv_memory_new(num_chunks + 1 + block->count, sizeof *ends);
    uint32_t *numbers = ends + num_chunks + 1;
    for (size_t i = 0; i < block->count; i++) {
        numbers[i] = pskv_key_chunk_of_row(spec, block->ids[i]) - lowest;
        if (numbers[i] < num_chunks)
            ends[numbers[i] + 1]++;
    }
    for (uint32_t chunk = 0; chunk < num_chunks; chunk++)
        ends[chunk + 1] += ends[chunk];
    for (size_t i = 0; i < block->count; i++)
        numbers[i] = numbers[i] < num_chunks ? ends[numbers[i]]++ : NOWHERE;
    size_t stride = record_bytes(&source->key.saved, block->array);
    pskv_status status = ends[num_chunks] ? make_records(self, numbers, stride, error) : PSKV_OK;
    pskv_load_kind kind = block->array == PSKV_ARRAY_IDS          ? PSKV_LOAD_ROWS
                          : block->array == PSKV_ARRAY_CANDIDATES ? PSKV_LOAD_CANDIDATES
                                                                  : PSKV_LOAD_REMOVED;
    for (uint32_t chunk = 0, start = 0; chunk < num_chunks && status == PSKV_OK;
         start = ends[chunk++])
        if (ends[chunk] > start)
            give(self,
                 (pskv_load){kind, .chunk = lowest + chunk, .data = self->records + start * stride,
                             .size = (ends[chunk] - start) * stride});
    free(ends);
    return status;
}

static void begin_merge(pskv_loader *self)
{
    const pskv_source *source = &self->source;
    const pskv_saved_piece *first = &source->pieces[self->piece];
    size_t count = 1;
    size_t stride = record_bytes(&source->key.saved, PSKV_ARRAY_IDS);
    size_t at_once = PSKV_MAX(1, PSKV_MIN(PSKV_LOADER_BLOCK_BYTES / stride, MOST_ROWS_AT_ONCE));
    while (self->piece + count < source->num_pieces && first[count].chunk == first->chunk)
        count++;
    self->as_saved = source->key.saved;
    self->as_saved.spec.ttl = source->saved_ttl;
    self->merge = (pskv_merge){&self->as_saved,
                               source->files,
                               first,
                               count,
                               at_once,
                               source->key.saved.spec.min_count > 1 && !source->has_values_only,
                               .gives_removed = source->key.mode == PSKV_ROWS_KEPT};
    if (self->records)
        return;
    self->column = pskv_memory_must_have(malloc(at_once * stride));
    self->records =
        pskv_memory_must_have(malloc(at_once * PSKV_MAX(stride, sizeof(pskv_saved_candidate))));
}

static pskv_status step_table(pskv_loader *self, pskv_error *error)
{
    if (!self->merge.pieces)
        begin_merge(self);
    pskv_status status = pskv_merge_next(&self->merge, error);
    if (status != PSKV_OK || self->merge.block.piece)
        return status != PSKV_OK ? status : give_block(self, error);
    self->piece += self->merge.num_pieces;
    pskv_merge_clear(&self->merge);
    self->merge = (pskv_merge){0};
    return PSKV_OK;
}

pskv_status pskv_loader_step(pskv_loader *self, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    if (!self->has_begun && !self->source.is_for_all_chunks)
        give(self, self->source.key);
    self->has_begun = true;
    if (self->piece < self->source.num_pieces)
        status = (self->source.key.saved.spec.table ? step_table : step_dense)(self, error);
    self->is_done = self->piece == self->source.num_pieces;
    return status;
}

void pskv_loader_clear(pskv_loader *self)
{
    pskv_merge_clear(&self->merge);
    free(self->column);
    free(self->records);
    *self = (pskv_loader){0};
}
