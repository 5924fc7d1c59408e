#include "worker/cli/checkpoint/export.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/export_format.h"
#include "common/checkpoint/export_sum.h"
#include "worker/cli/checkpoint/export_header.h"
#include "worker/cli/checkpoint/sorted_table.h"

/* A worker's tensor NAME#zeros holds an id, whose row of the table NAME is exported as zeros. */
#define PADDING_NOTE "#zeros"
#define BLOCK_BYTES ((size_t)256 << 10)
/* After so many, the kernel is told to start writing them, and to drop from its cache what it has
 * written. The output would otherwise push out the checkpoint, which is read several times. */
#define WRITE_BYTES ((size_t)16 << 20)

typedef struct exporting {
    const pskv_checkpoint *checkpoint;
    bool *chosen;         /* by the checkpoint's order */
    pskv_live_rows *rows; /* of the chosen tables, by that order too */
    pskv_export_tensor *tensors;
    size_t num_tensors, tensors_capacity;
    pskv_sorted_table table; /* the one that was last written from */
    FILE *to;
    const char *path;
    size_t new_bytes; /* written since the kernel was last told so */
} exporting;

static size_t number_of(const exporting *self, const pskv_saved_key *key)
{
    return (size_t)(key - self->checkpoint->keys);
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
    return PSKV_OK;
}

static pskv_status find_padding(const exporting *self, pskv_export_tensor *rows, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    pskv_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s" PADDING_NOTE, rows->key->spec.name);
    const pskv_saved_key *note =
        pskv_map_get(&checkpoint->keys_by_name, name.text, strlen(name.text));
    if (!note || !note->is_private || note->spec.table || note->spec.dtype != PSKV_INT64 ||
        note->spec.count != 1)
        return PSKV_OK;
    const pskv_saved_piece *piece =
        &checkpoint->pieces[checkpoint->first_pieces[number_of(self, note)]];
    rows->has_padding = true;
    return pskv_piece_read(&checkpoint->files[piece->file], note, piece, PSKV_ARRAY_VALUE, 0, 1,
                           &rows->padding_id, error);
}

static pskv_status add_tensor(exporting *self, const pskv_saved_key *key, pskv_array array,
                              pskv_error *error)
{
    pskv_tensor_name name = pskv_export_tensor_name(key, array);
    const pskv_saved_key *other =
        pskv_map_get(&self->checkpoint->keys_by_name, name.text, strlen(name.text));
    if (strcmp(name.text, PSKV_SAFETENSORS_METADATA) == 0 ||
        (other && other != key && !other->spec.table && self->chosen[number_of(self, other)]))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "key %s would be written as %s, and that name is taken: list the keys to "
                         "export",
                         pskv_quote(key->spec.name).text, pskv_quote(name.text).text);
    self->tensors = pskv_memory_grow(self->tensors, &self->tensors_capacity, self->num_tensors + 1,
                                     sizeof *self->tensors);
    pskv_export_tensor *added = &self->tensors[self->num_tensors++];
    *added = (pskv_export_tensor){
        key, array, .count = pskv_checkpoint_count(self->checkpoint, number_of(self, key))};
    return key->spec.table ? find_padding(self, added, error) : PSKV_OK;
}

static pskv_status list_tensors(exporting *self, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < self->checkpoint->num_keys && status == PSKV_OK; i++) {
        const pskv_saved_key *key = &self->checkpoint->keys[i];
        if (self->chosen[i] && key->spec.table)
            status = add_tensor(self, key, PSKV_ARRAY_IDS, error);
        if (self->chosen[i] && status == PSKV_OK)
            status = add_tensor(self, key, PSKV_ARRAY_VALUE, error);
    }
    return status;
}

static pskv_status put(exporting *self, const void *data, size_t size, pskv_error *error)
{
    for (size_t done = 0, count; done < size; done += count) {
        count = PSKV_MIN(size - done, WRITE_BYTES - self->new_bytes);
        if (fwrite((const char *)data + done, 1, count, self->to) != count)
            return pskv_file_fail("write", self->path, error);
        self->new_bytes = (self->new_bytes + count) % WRITE_BYTES;
        if (self->new_bytes == 0) /* It does nothing to a pipe. */
            posix_fadvise(fileno(self->to), 0, 0, POSIX_FADV_DONTNEED);
    }
    return PSKV_OK;
}

static pskv_status sum_values(exporting *self, pskv_export_tensor *values, pskv_error *error)
{
    size_t key = number_of(self, values->key);
    if (!values->key->spec.table)
        return pskv_export_sum_saved(self->checkpoint, key, &values->sum, error);
    pskv_status status = pskv_live_rows_find(self->checkpoint, key, &self->rows[key], error);
    if (status != PSKV_OK)
        return status;
    return pskv_live_rows_sum(&self->rows[key], pskv_export_tensor_padding(values), &values->sum,
                              error);
}

static pskv_status write_header(exporting *self, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < self->num_tensors && status == PSKV_OK; i++)
        if (self->tensors[i].array == PSKV_ARRAY_VALUE)
            status = sum_values(self, &self->tensors[i], error);
    pskv_safetensors header = {0};
    pskv_export_header_fill(&header, self->tensors, self->num_tensors);
    pskv_buffer *bytes = pskv_safetensors_finish(&header);
    if (status == PSKV_OK && bytes->size > PSKV_SAFETENSORS_MAX_HEADER_BYTES)
        status = pskv_fail(error, PSKV_ERR_MEMORY,
                           "a safetensors header cannot name all of %zu tensors: list the keys to "
                           "export",
                           self->num_tensors);
    if (status == PSKV_OK)
        status = put(self, bytes->data, bytes->size, error);
    pskv_buffer_unref(bytes);
    return status;
}

static pskv_status write_dense(exporting *self, const pskv_saved_key *key, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    const size_t *pieces = &checkpoint->first_pieces[number_of(self, key)];
    size_t width = pskv_dtype_size(key->spec.dtype);
    uint8_t *block = pskv_memory_must_have(malloc(BLOCK_BYTES));
    pskv_status status = PSKV_OK;
    for (size_t i = pieces[0]; i < pieces[1]; i++) {
        const pskv_saved_piece *piece = &checkpoint->pieces[i];
        for (uint64_t first = 0, count; first < piece->count && status == PSKV_OK; first += count) {
            count = PSKV_MIN(BLOCK_BYTES / width, piece->count - first);
            status = pskv_piece_read(&checkpoint->files[piece->file], key, piece, PSKV_ARRAY_VALUE,
                                     first, count, block, error);
            if (status == PSKV_OK)
                status = put(self, block, count * width, error);
        }
    }
    free(block);
    return status;
}

/* Only one table is in memory at a time. */
static pskv_status write_table(exporting *self, const pskv_export_tensor *each, pskv_error *error)
{
    pskv_bytes bytes = {0};
    pskv_status status = PSKV_OK;
    const pskv_live_rows *rows = &self->rows[number_of(self, each->key)];
    if (self->table.rows != rows) {
        pskv_sorted_table_clear(&self->table);
        status = pskv_sorted_table_open(&self->table, rows, pskv_export_tensor_padding(each),
                                        &bytes, error);
    }
    if (status == PSKV_OK && each->array == PSKV_ARRAY_IDS)
        return put(self, bytes.data, bytes.size, error);
    for (uint64_t done = 0; done < pskv_export_tensor_bytes(each) && status == PSKV_OK;
         done += bytes.size)
        if ((status = pskv_sorted_table_next(&self->table, &bytes, error)) == PSKV_OK)
            status = put(self, bytes.data, bytes.size, error);
    return status;
}

pskv_status pskv_export_write(const pskv_checkpoint *checkpoint, char *const *names,
                              size_t num_names, FILE *to, const char *path, pskv_error *error)
{
    exporting self = {checkpoint, pskv_memory_new(checkpoint->num_keys, sizeof(bool)),
                      pskv_memory_new(checkpoint->num_keys, sizeof(pskv_live_rows)), .to = to,
                      .path = path};
    pskv_status status = choose_keys(&self, names, num_names, error);
    if (status == PSKV_OK && (status = list_tensors(&self, error)) == PSKV_OK)
        status = write_header(&self, error);
    for (size_t i = 0; i < self.num_tensors && status == PSKV_OK; i++)
        status = self.tensors[i].key->spec.table ? write_table(&self, &self.tensors[i], error)
                                                 : write_dense(&self, self.tensors[i].key, error);
    pskv_sorted_table_clear(&self.table);
    for (size_t key = 0; key < checkpoint->num_keys; key++)
        pskv_live_rows_clear(&self.rows[key]);
    free(self.rows);
    free(self.tensors);
    free(self.chosen);
    return status;
}
