#include "worker/cli/checkpoint/export.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/merge.h"
#include "common/checkpoint/safetensors.h"

/* A worker's tensor NAME#zeros holds an id, whose row of the table NAME is exported as zeros. */
#define ZERO_ROW "#zeros"
#define BLOCK_BYTES PSKV_MAX_ROW_BYTES

typedef struct saved_row {
    uint64_t id;
    uint32_t piece, row;
} saved_row;

typedef struct exporting {
    const pskv_checkpoint *checkpoint;
    const pskv_saved_key **keys;
    size_t num_keys;
    bool *chosen; /* by the checkpoint's order */
    uint8_t *block;
    FILE *to;
    const char *path;
} exporting;

static size_t number_of(const exporting *self, const pskv_saved_key *key)
{
    return (size_t)(key - self->checkpoint->keys);
}

static size_t width_of(const pskv_saved_key *key)
{
    return pskv_dtype_size(key->spec.dtype);
}

/* With the widest elements first, every tensor is aligned. */
static int compare_keys(const void *left, const void *right)
{
    const pskv_saved_key *a = *(const pskv_saved_key *const *)left;
    const pskv_saved_key *b = *(const pskv_saved_key *const *)right;
    if (width_of(a) != width_of(b))
        return width_of(a) > width_of(b) ? -1 : 1;
    return strcmp(a->spec.name, b->spec.name);
}

/* Chooses each stand-in in place of its key. */
static void choose_stand_ins(exporting *self)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        const pskv_saved_key *stand_in = &checkpoint->keys[i];
        const pskv_saved_key *key = pskv_map_get(&checkpoint->keys_by_name, stand_in->spec.name,
                                                 pskv_saved_key_export_length(stand_in));
        if (key && key != stand_in && self->chosen[number_of(self, key)]) {
            self->chosen[number_of(self, key)] = false;
            self->chosen[i] = true;
        }
    }
}

static pskv_status choose_keys(exporting *self, char *const *names, size_t num_names,
                               pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    for (size_t i = 0; i < num_names; i++) {
        const pskv_saved_key *key =
            pskv_map_get(&checkpoint->keys_by_name, names[i], strlen(names[i]));
        if (!key)
            return pskv_checkpoint_lacks_key(checkpoint, names[i], PSKV_ERR_NO_KEY, error);
        self->chosen[number_of(self, key)] = true;
    }
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        self->chosen[i] |= num_names == 0 && !checkpoint->keys[i].is_private;
    choose_stand_ins(self);
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        if (self->chosen[i])
            self->keys[self->num_keys++] = &checkpoint->keys[i];
    qsort(self->keys, self->num_keys, sizeof(pskv_saved_key *), compare_keys);
    return PSKV_OK;
}

static pskv_status add_tensor(const exporting *self, const pskv_saved_key *key, pskv_array array,
                              pskv_safetensors *header, pskv_error *error)
{
    const pskv_key_spec *spec = &key->spec;
    bool ids = array == PSKV_ARRAY_IDS;
    pskv_tensor_name name;
    snprintf(name.text, sizeof name.text, "%.*s%s", (int)pskv_saved_key_export_length(key),
             spec->name,
             !spec->table ? ""
             : ids        ? ".ids"
                          : ".rows");
    const pskv_saved_key *other =
        pskv_map_get(&self->checkpoint->keys_by_name, name.text, strlen(name.text));
    if (strcmp(name.text, PSKV_SAFETENSORS_METADATA) == 0 ||
        (other && other != key && !other->spec.table && self->chosen[number_of(self, other)]))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "key %s would be written as %s, and that name is taken: list the keys to "
                         "export",
                         pskv_quote(spec->name).text, pskv_quote(name.text).text);
    uint64_t shape[] = {pskv_checkpoint_count(self->checkpoint, number_of(self, key)), spec->count};
    pskv_safetensors_add(header, name.text, pskv_saved_key_dtype(key, array),
                         spec->table ? shape : spec->shape, spec->table ? 2u - ids : spec->ndim,
                         shape[0] * pskv_saved_key_unit_bytes(key, array));
    return PSKV_OK;
}

static pskv_status put(const exporting *self, const void *data, size_t size, pskv_error *error)
{
    return fwrite(data, 1, size, self->to) == size ? PSKV_OK
                                                   : pskv_file_fail("write", self->path, error);
}

/* The tables' ids come before all values, as no element is wider. */
static pskv_status write_header(const exporting *self, pskv_error *error)
{
    pskv_safetensors header = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < self->num_keys && status == PSKV_OK; i++)
        if (self->keys[i]->spec.table)
            status = add_tensor(self, self->keys[i], PSKV_ARRAY_IDS, &header, error);
    for (size_t i = 0; i < self->num_keys && status == PSKV_OK; i++)
        status = add_tensor(self, self->keys[i], PSKV_ARRAY_VALUE, &header, error);
    pskv_buffer *bytes = pskv_safetensors_finish(&header);
    if (status == PSKV_OK && bytes->size > PSKV_SAFETENSORS_MAX_HEADER_BYTES)
        status = pskv_fail(error, PSKV_ERR_MEMORY,
                           "a safetensors header cannot name all of %zu keys: list those to export",
                           self->num_keys);
    if (status == PSKV_OK)
        status = put(self, bytes->data, bytes->size, error);
    pskv_buffer_unref(bytes);
    return status;
}

static pskv_status copy(const exporting *self, const pskv_saved_piece *piece, uint64_t first,
                        size_t count, pskv_error *error)
{
    const pskv_saved_key *key = &self->checkpoint->keys[piece->key];
    pskv_status status = pskv_piece_read(&self->checkpoint->files[piece->file], key, piece,
                                         PSKV_ARRAY_VALUE, first, count, self->block, error);
    size_t size = count * pskv_saved_key_unit_bytes(key, PSKV_ARRAY_VALUE);
    return status != PSKV_OK ? status : put(self, self->block, size, error);
}

static pskv_status write_dense(const exporting *self, size_t key, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    size_t at_once = BLOCK_BYTES / width_of(&checkpoint->keys[key]);
    pskv_status status = PSKV_OK;
    for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1]; i++) {
        const pskv_saved_piece *piece = &checkpoint->pieces[i];
        for (uint64_t first = 0; first < piece->count && status == PSKV_OK; first += at_once)
            status = copy(self, piece, first, PSKV_MIN(at_once, piece->count - first), error);
    }
    return status;
}

static int compare_places(const void *left, const void *right)
{
    const saved_row *a = left, *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

static pskv_status find_rows(const exporting *self, size_t key, saved_row *places,
                             pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    size_t found = 0, count = pskv_checkpoint_count(checkpoint, key);
    pskv_status status = PSKV_OK;
    for (size_t i = checkpoint->first_pieces[key], end;
         i < checkpoint->first_pieces[key + 1] && status == PSKV_OK; i = end) {
        end = pskv_checkpoint_chunk_end(checkpoint, i);
        pskv_merge merge = {&checkpoint->keys[key], checkpoint->files, &checkpoint->pieces[i],
                            end - i, .most_at_once = 16384};
        const pskv_merged *block = &merge.block;
        while ((status = pskv_merge_next(&merge, error)) == PSKV_OK && block->piece)
            for (size_t j = 0; j < block->count; j++, found++)
                places[PSKV_MIN(found, count)] =
                    (saved_row){block->ids[j], (uint32_t)(block->piece - checkpoint->pieces),
                                (uint32_t)(block->first + block->places[j])};
        pskv_merge_clear(&merge);
    }
    if (status != PSKV_OK)
        return status;
    if (found != count)
        return pskv_fail(error, PSKV_ERR_DATA, "the parts of %s do not hold all of table %s",
                         checkpoint->path.text, pskv_quote(checkpoint->keys[key].spec.name).text);
    qsort(places, found, sizeof *places, compare_places);
    return PSKV_OK;
}

/* Sets `*zero_row` to the place of the table's ZERO_ROW among the sorted `places`, or to NULL. */
static pskv_status find_zero_row(const exporting *self, size_t key, const saved_row *places,
                                 uint64_t count, const saved_row **zero_row, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    pskv_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s" ZERO_ROW, checkpoint->keys[key].spec.name);
    const pskv_saved_key *note =
        pskv_map_get(&checkpoint->keys_by_name, name.text, strlen(name.text));
    *zero_row = NULL;
    if (!note || !note->is_private || note->spec.table || note->spec.dtype != PSKV_INT64 ||
        note->spec.count != 1)
        return PSKV_OK;
    const pskv_saved_piece *piece =
        &checkpoint->pieces[checkpoint->first_pieces[number_of(self, note)]];
    saved_row wanted = {0};
    pskv_status status = pskv_piece_read(&checkpoint->files[piece->file], note, piece,
                                         PSKV_ARRAY_VALUE, 0, 1, &wanted.id, error);
    if (status == PSKV_OK)
        *zero_row = bsearch(&wanted, places, count, sizeof *places, compare_places);
    return status;
}

/* Sorts the ids again for each array, so that only one table's places are in memory at a time. */
static pskv_status write_table(const exporting *self, size_t key, pskv_array array,
                               pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    uint64_t count = pskv_checkpoint_count(checkpoint, key);
    saved_row *places = calloc(count + 1, sizeof *places);
    if (!places)
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no memory to sort the %" PRIu64 " ids of table %s", count,
                         pskv_quote(checkpoint->keys[key].spec.name).text);
    pskv_status status = find_rows(self, key, places, error);
    const saved_row *zero_row = NULL;
    if (status == PSKV_OK)
        status = find_zero_row(self, key, places, count, &zero_row, error);
    size_t row_bytes = pskv_saved_key_unit_bytes(&checkpoint->keys[key], PSKV_ARRAY_VALUE);
    for (const saved_row *place = places; place < places + count && status == PSKV_OK; place++) {
        if (array == PSKV_ARRAY_IDS)
            status = put(self, &place->id, sizeof place->id, error);
        else if (place == zero_row)
            status = put(self, memset(self->block, 0, row_bytes), row_bytes, error);
        else
            status = copy(self, &checkpoint->pieces[place->piece], place->row, 1, error);
    }
    free(places);
    return status;
}

pskv_status pskv_export_write(const pskv_checkpoint *checkpoint, char *const *names,
                              size_t num_names, FILE *to, const char *path, pskv_error *error)
{
    exporting self = {
        .checkpoint = checkpoint,
        .keys = pskv_memory_new(checkpoint->num_keys, sizeof(pskv_saved_key *)),
        .chosen = pskv_memory_new(checkpoint->num_keys, sizeof(bool)),
        .block = pskv_memory_new(BLOCK_BYTES, 1),
        .to = to,
        .path = path,
    };
    pskv_status status = choose_keys(&self, names, num_names, error);
    if (status == PSKV_OK)
        status = write_header(&self, error);
    for (size_t i = 0; i < self.num_keys && status == PSKV_OK; i++)
        if (self.keys[i]->spec.table)
            status = write_table(&self, number_of(&self, self.keys[i]), PSKV_ARRAY_IDS, error);
    for (size_t i = 0; i < self.num_keys && status == PSKV_OK; i++) {
        size_t key = number_of(&self, self.keys[i]);
        status = self.keys[i]->spec.table ? write_table(&self, key, PSKV_ARRAY_VALUE, error)
                                          : write_dense(&self, key, error);
    }
    free(self.keys);
    free(self.chosen);
    free(self.block);
    return status;
}
