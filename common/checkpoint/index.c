/* Finding the pieces in a checkpoint's parts, and checking that they are the manifest's. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/file_header.h"
#include "common/model/optimizer.h"
#include "common/model/role.h"

typedef struct found_array {
    uint32_t key;
    pskv_array array;
    uint64_t piece, offset, bytes;
} found_array;

typedef struct indexing {
    pskv_checkpoint *checkpoint;
    size_t pieces_capacity;
    uint32_t file, layer;
    found_array *arrays; /* of that file */
    size_t num_arrays, arrays_capacity;
} indexing;

static int order_of(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static bool note_array(void *context, const pskv_listed_tensor *tensor)
{
    indexing *self = context;
    const pskv_checkpoint *checkpoint = self->checkpoint;
    found_array found = {.offset = tensor->offset, .bytes = tensor->bytes};
    size_t length;
    if (!pskv_tensor_name_parse(tensor->name, &length, &found.piece, &found.array))
        return true;
    const pskv_saved_key *key = pskv_map_get(&checkpoint->keys_by_name, tensor->name, length);
    if (key && key->from_worker && self->file + 1 != checkpoint->num_parts)
        return true; /* the servers' key, whose place the worker's tensor took */
    if (!key || strcmp(tensor->dtype, pskv_saved_key_dtype(key, found.array)) != 0)
        return false;
    found.key = (uint32_t)(key - checkpoint->keys);
    self->arrays =
        pskv_memory_grow(self->arrays, &self->arrays_capacity, self->num_arrays + 1, sizeof found);
    self->arrays[self->num_arrays++] = found;
    return true;
}

static int compare_arrays(const void *left, const void *right)
{
    const found_array *a = left, *b = right;
    return a->key != b->key ? order_of(a->key, b->key) : order_of(a->piece, b->piece);
}

/* Whether the piece has the arrays of its key, each of the right size. Where it has counts, its
 * state may be that of another rule. */
static bool fits(const pskv_checkpoint *checkpoint, const pskv_saved_piece *piece,
                 const uint64_t *bytes)
{
    const pskv_saved_key *key = &checkpoint->keys[piece->key];
    pskv_optimizer rule = PSKV_OPTIMIZER_INIT;
    if (piece->count > UINT32_MAX || piece->counts.rule > INT32_MAX ||
        pskv_optimizer_defaults((pskv_rule)piece->counts.rule, &rule, NULL) != PSKV_OK ||
        pskv_key_check_rule(&key->spec, &rule, NULL) != PSKV_OK)
        return false;
    pskv_saved_key own = piece->offsets[PSKV_ARRAY_COUNTS] ? pskv_piece_key(key, piece) : *key;
    bool fits = pskv_saved_key_has_right_arrays(&own);
    for (pskv_array array = 0; array < PSKV_ARRAY_CANDIDATES; array++) {
        bool has = pskv_saved_key_has(&own, array) &&
                   !(array == PSKV_ARRAY_USES && checkpoint->format == 1);
        fits &= has == (piece->offsets[array] > 0) &&
                bytes[array] == has * piece->count * pskv_saved_key_unit_bytes(&own, array);
    }
    return fits && bytes[PSKV_ARRAY_CANDIDATES] % sizeof(pskv_saved_candidate) == 0 &&
           bytes[PSKV_ARRAY_REMOVED] % sizeof(uint64_t) == 0;
}

/* Makes a piece of the arrays from `first` to before `end`. */
static pskv_status add_piece(indexing *self, const found_array *first, const found_array *end,
                             pskv_error *error)
{
    pskv_checkpoint *checkpoint = self->checkpoint;
    const pskv_saved_file *file = &checkpoint->files[self->file];
    const pskv_saved_key *key = &checkpoint->keys[first->key];
    pskv_saved_piece piece = {first->key, self->file, self->layer, .first = first->piece};
    uint64_t bytes[PSKV_NUM_ARRAYS] = {0};
    bool is_sound = true;
    for (const found_array *each = first; each < end; each++) {
        is_sound &= !piece.offsets[each->array];
        piece.offsets[each->array] = each->offset;
        bytes[each->array] = each->bytes;
    }
    piece.count = bytes[PSKV_ARRAY_VALUE] / pskv_saved_key_unit_bytes(key, PSKV_ARRAY_VALUE);
    piece.num_candidates = bytes[PSKV_ARRAY_CANDIDATES] / sizeof(pskv_saved_candidate);
    piece.num_removed = bytes[PSKV_ARRAY_REMOVED] / sizeof(uint64_t);
    piece.counts =
        (pskv_chunk_counts){key->version, key->steps,  key->last.rule,
                            true,         piece.count, .candidates = piece.num_candidates};
    uint64_t size = piece.offsets[PSKV_ARRAY_COUNTS] ? pskv_chunk_counts_bytes(&key->spec) : 0;
    is_sound &= bytes[PSKV_ARRAY_COUNTS] == size;
    pskv_status status = pskv_saved_file_read(file, piece.offsets[PSKV_ARRAY_COUNTS], &piece.counts,
                                              is_sound ? size : 0, error);
    if (status != PSKV_OK)
        return status;
    if (!is_sound || !fits(checkpoint, &piece, bytes))
        return pskv_file_header_refuse(
            file, pskv_tensor_name_make(key->spec.name, piece.first, PSKV_ARRAY_VALUE).text, error);
    if (key->spec.table)
        piece.chunk =
            (uint32_t)(piece.first % (key->num_chunks ? key->num_chunks : PSKV_MAX_PARTITIONS));
    checkpoint->pieces = pskv_memory_grow(checkpoint->pieces, &self->pieces_capacity,
                                          checkpoint->num_pieces + 1, sizeof piece);
    checkpoint->pieces[checkpoint->num_pieces++] = piece;
    return PSKV_OK;
}

static pskv_status index_part(indexing *self, uint32_t part, uint32_t layer, pskv_error *error)
{
    self->file = pskv_checkpoint_file(self->checkpoint, part, layer);
    self->layer = layer;
    self->num_arrays = 0;
    pskv_status status =
        pskv_file_header_visit(&self->checkpoint->files[self->file], note_array, self, error);
    if (self->num_arrays > 0)
        qsort(self->arrays, self->num_arrays, sizeof *self->arrays, compare_arrays);
    for (size_t first = 0, end = 0; first < self->num_arrays && status == PSKV_OK; first = end) {
        while (end < self->num_arrays &&
               compare_arrays(&self->arrays[first], &self->arrays[end]) == 0)
            end++;
        status = add_piece(self, self->arrays + first, self->arrays + end, error);
    }
    return status;
}

/* What a later layer can replace or add to: a table's chunk, or a piece of a dense key. */
static uint64_t place_of(const pskv_saved_key *keys, const pskv_saved_piece *piece)
{
    return keys[piece->key].spec.table ? piece->chunk : piece->first;
}

static int compare_pieces(const void *left, const void *right, void *keys)
{
    const pskv_saved_piece *a = left, *b = right;
    if (a->key != b->key)
        return order_of(a->key, b->key);
    if (place_of(keys, a) != place_of(keys, b))
        return order_of(place_of(keys, a), place_of(keys, b));
    return a->layer != b->layer ? order_of(b->layer, a->layer) : order_of(a->first, b->first);
}

static void drop_replaced(pskv_checkpoint *checkpoint)
{
    const pskv_saved_piece *last = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < checkpoint->num_pieces; i++) {
        const pskv_saved_piece *piece = &checkpoint->pieces[i];
        if (last && last->counts.is_whole && last->key == piece->key &&
            last->layer != piece->layer &&
            place_of(checkpoint->keys, last) == place_of(checkpoint->keys, piece))
            continue;
        checkpoint->pieces[kept] = *piece;
        last = &checkpoint->pieces[kept++];
    }
    checkpoint->num_pieces = kept;
}

static bool is_covered(pskv_checkpoint *checkpoint, size_t number)
{
    pskv_saved_key *key = &checkpoint->keys[number];
    const pskv_saved_piece *pieces = checkpoint->pieces;
    uint64_t covered = 0;
    for (size_t i = checkpoint->first_pieces[number], end; i < checkpoint->first_pieces[number + 1];
         i = end) {
        end = key->spec.table ? pskv_checkpoint_chunk_end(checkpoint, i) : i + 1;
        if (place_of(checkpoint->keys, &pieces[i]) != covered || !pieces[end - 1].counts.is_whole)
            return false;
        covered += key->spec.table ? 1 : pieces[i].count;
    }
    if (key->spec.table && key->num_chunks == 0) /* format 1 does not say */
        key->num_chunks = (uint32_t)covered;
    return checkpoint->first_pieces[number] < checkpoint->first_pieces[number + 1] &&
           covered == (key->spec.table ? key->num_chunks : key->spec.count);
}

pskv_status pskv_checkpoint_index(pskv_checkpoint *checkpoint, pskv_error *error)
{
    indexing self = {.checkpoint = checkpoint};
    pskv_status status = PSKV_OK;
    for (uint32_t layer = 0; layer <= checkpoint->chain.num_changes; layer++) {
        uint32_t count = layer ? checkpoint->num_partitions : checkpoint->num_parts;
        for (uint32_t part = 0; part < count && status == PSKV_OK; part++)
            status = index_part(&self, part, layer, error);
    }
    free(self.arrays);
    if (status != PSKV_OK)
        return status;
    if (checkpoint->num_pieces > 0)
        qsort_r(checkpoint->pieces, checkpoint->num_pieces, sizeof *checkpoint->pieces,
                compare_pieces, checkpoint->keys);
    drop_replaced(checkpoint);
    checkpoint->first_pieces = pskv_memory_new(checkpoint->num_keys + 1, sizeof(size_t));
    for (size_t key = 0, i = 0; key < checkpoint->num_keys; key++) {
        while (i < checkpoint->num_pieces && checkpoint->pieces[i].key == key)
            i++;
        checkpoint->first_pieces[key + 1] = i;
        if (!is_covered(checkpoint, key))
            return pskv_fail(error, PSKV_ERR_DATA, "the parts of %s do not hold all of key %s",
                             checkpoint->path.text,
                             pskv_quote(checkpoint->keys[key].spec.name).text);
    }
    return PSKV_OK;
}
