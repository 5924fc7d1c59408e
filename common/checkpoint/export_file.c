#include "common/checkpoint/export_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/export_format.h"
#include "common/checkpoint/export_sum.h"
#include "common/checkpoint/json_walk.h"
#include "common/checkpoint/safetensors.h"

#define MOST_UNITS_IN_PIECE ((uint64_t)1 << 31)
#define REMEDY "`pskv-worker checkpoint export` writes one from a checkpoint"

typedef struct opening {
    pskv_checkpoint *checkpoint;
    const pskv_saved_file *file;
    char *header;
    uint64_t header_bytes, data_bytes; /* the second as the header has it */
    json_t *metadata;
    json_t *tensors; /* by name, each as text: a tree of them would take ten times the memory */
    size_t pieces_capacity;
    uint64_t sum;
} opening;

bool pskv_export_is_meant(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && !S_ISDIR(facts.st_mode);
}

static pskv_status refuse_foreign(const opening *self, const char *why, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s is neither a checkpoint's directory nor an export: %s. " REMEDY,
                     self->file->path, why);
}

static pskv_status refuse_short(const opening *self, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s is damaged: it ends too soon, after %" PRIu64 " bytes", self->file->path,
                     self->file->identity.bytes);
}

static pskv_status read_header(opening *self, pskv_error *error)
{
    struct {
        uint64_t size;
        char first;
    } start = {0};
    uint64_t bytes = self->file->identity.bytes;
    pskv_status status =
        pskv_saved_file_read(self->file, 0, &start, PSKV_MIN(bytes, sizeof start), error);
    if (status != PSKV_OK)
        return status;
    if (start.first != '{' || start.size > PSKV_SAFETENSORS_MAX_HEADER_BYTES)
        return refuse_foreign(self, bytes ? "it is not a safetensors file" : "it is empty", error);
    if (start.size > bytes - sizeof start.size)
        return refuse_short(self, error);
    self->header_bytes = start.size;
    if (!(self->header = malloc(start.size + 1)))
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to read %s", self->file->path);
    return pskv_saved_file_read(self->file, sizeof start.size, self->header, start.size, error);
}

static pskv_status parse_header(opening *self, pskv_error *error)
{
    pskv_json_walk walk = {self->header, .end = self->header + self->header_bytes};
    pskv_json_walk_enter(&walk, '{');
    for (json_t *name; (name = pskv_json_walk_name(&walk)); json_decref(name)) {
        const char *start = walk.at;
        json_t *value = pskv_json_walk_value(&walk);
        if (!self->metadata && strcmp(json_string_value(name), PSKV_SAFETENSORS_METADATA) == 0)
            self->metadata = json_incref(value);
        else
            json_object_set_new(self->tensors, json_string_value(name),
                                json_stringn(start, (size_t)(walk.at - start)));
        json_int_t end =
            json_integer_value(json_array_get(json_object_get(value, "data_offsets"), 1));
        self->data_bytes = PSKV_MAX(self->data_bytes, (uint64_t)PSKV_MAX(end, 0));
        json_decref(value);
    }
    if (!pskv_json_walk_is_done(&walk))
        return pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: its header is not JSON",
                         self->file->path);
    const char *format =
        json_string_value(json_object_get(self->metadata, PSKV_EXPORT_FORMAT_ENTRY));
    if (!format)
        return refuse_foreign(self, "its metadata does not describe any keys", error);
    if (strcmp(format, PSKV_EXPORT_FORMAT) != 0)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is an export of format %s, and pskv " PSKV_VERSION
                         " reads format " PSKV_EXPORT_FORMAT ": use a later pskv",
                         self->file->path, pskv_quote(format).text);
    return PSKV_OK;
}

static pskv_status check_size(const opening *self, pskv_error *error)
{
    uint64_t bytes = sizeof(uint64_t) + self->header_bytes + self->data_bytes;
    if (bytes == self->file->identity.bytes)
        return PSKV_OK;
    if (bytes > self->file->identity.bytes)
        return refuse_short(self, error);
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s is damaged: it has %" PRIu64 " bytes, and its header says %" PRIu64,
                     self->file->path, self->file->identity.bytes, bytes);
}

/* Sets the array's offset in `whole`, and its count. A table's ids decide how many rows it has. */
static pskv_status find_array(const opening *self, const pskv_saved_key *key, pskv_array array,
                              pskv_saved_piece *whole, pskv_error *error)
{
    pskv_tensor_name name = pskv_export_tensor_name(key, array);
    json_t *tensor =
        json_loads(json_string_value(json_object_get(self->tensors, name.text)), 0, NULL);
    const char *dtype;
    json_int_t begin = 0, end = 0;
    bool fits = json_unpack(tensor, "{s:s, s:[I, I]}", "dtype", &dtype, "data_offsets", &begin,
                            &end) == 0 &&
                begin >= 0 && end >= begin && strcmp(dtype, pskv_saved_key_dtype(key, array)) == 0;
    json_decref(tensor);
    uint64_t bytes = (uint64_t)end - (uint64_t)begin;
    size_t unit_bytes = pskv_saved_key_unit_bytes(key, array);
    if (array == PSKV_ARRAY_IDS)
        whole->count = bytes / unit_bytes;
    if (!fits || bytes % unit_bytes != 0 || bytes / unit_bytes != whole->count)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is damaged: tensor %s is missing, or does not fit the metadata",
                         self->file->path, pskv_quote(name.text).text);
    whole->offsets[array] = sizeof(uint64_t) + self->header_bytes + (uint64_t)begin;
    return PSKV_OK;
}

static pskv_status add_pieces(opening *self, uint32_t number, pskv_error *error)
{
    pskv_checkpoint *checkpoint = self->checkpoint;
    const pskv_saved_key *key = &checkpoint->keys[number];
    pskv_saved_piece rest = {number, .count = key->spec.count};
    pskv_status status =
        key->spec.table ? find_array(self, key, PSKV_ARRAY_IDS, &rest, error) : PSKV_OK;
    if (status != PSKV_OK || (status = find_array(self, key, PSKV_ARRAY_VALUE, &rest, error)))
        return status;
    rest.counts = (pskv_chunk_counts){key->version, .is_whole = true, .rows = rest.count};
    do {
        checkpoint->pieces = pskv_memory_grow(checkpoint->pieces, &self->pieces_capacity,
                                              checkpoint->num_pieces + 1, sizeof rest);
        pskv_saved_piece *piece = &checkpoint->pieces[checkpoint->num_pieces++];
        *piece = rest;
        piece->count = PSKV_MIN(rest.count, MOST_UNITS_IN_PIECE);
        rest.first += piece->count;
        rest.count -= piece->count;
        rest.offsets[PSKV_ARRAY_IDS] += key->spec.table * piece->count * sizeof(uint64_t);
        rest.offsets[PSKV_ARRAY_VALUE] +=
            piece->count * pskv_saved_key_unit_bytes(key, PSKV_ARRAY_VALUE);
    } while (rest.count > 0);
    checkpoint->first_pieces[number + 1] = checkpoint->num_pieces;
    return PSKV_OK;
}

static pskv_status add_key(opening *self, const char *entry, const char *text, pskv_error *error)
{
    pskv_checkpoint *checkpoint = self->checkpoint;
    const char *name = entry + strlen(PSKV_EXPORT_KEY_PREFIX);
    uint32_t number = (uint32_t)checkpoint->num_keys++;
    pskv_saved_key *key = &checkpoint->keys[number];
    if (!text || !pskv_export_parse_key(name, text, key))
        return pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: its metadata for key %s is wrong",
                         self->file->path, pskv_quote(name).text);
    pskv_map_put(&checkpoint->keys_by_name, key->spec.name, strlen(name), key);
    uint64_t values_sum = 0;
    pskv_status status = add_pieces(self, number, error);
    if (status == PSKV_OK)
        status = pskv_export_sum_saved(checkpoint, number, &values_sum, error);
    self->sum += pskv_export_sum_key(entry, text, values_sum);
    return status;
}

static pskv_status add_keys(opening *self, pskv_error *error)
{
    size_t most = json_object_size(self->metadata);
    self->checkpoint->keys = pskv_memory_new(most, sizeof(pskv_saved_key));
    self->checkpoint->first_pieces = pskv_memory_new(most + 1, sizeof(size_t));
    pskv_status status = PSKV_OK;
    for (void *at = json_object_iter(self->metadata); at && status == PSKV_OK;
         at = json_object_iter_next(self->metadata, at)) {
        const char *entry = json_object_iter_key(at);
        if (strncmp(entry, PSKV_EXPORT_KEY_PREFIX, strlen(PSKV_EXPORT_KEY_PREFIX)) == 0)
            status = add_key(self, entry, json_string_value(json_object_iter_value(at)), error);
    }
    return status;
}

static pskv_status check_sum(const opening *self, pskv_error *error)
{
    const char *given = json_string_value(json_object_get(self->metadata, PSKV_EXPORT_SUM_ENTRY));
    if (given && strcmp(given, pskv_export_sum_text(self->sum).text) == 0)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s is damaged or was edited: it does not match its checksum",
                     self->file->path);
}

pskv_status pskv_export_open(const char *path, pskv_checkpoint *checkpoint, pskv_error *error)
{
    pskv_saved_file *file = pskv_memory_new(1, sizeof *file);
    file->path = pskv_memory_string(path);
    *checkpoint = (pskv_checkpoint){
        .is_export = true, .num_parts = 1, .num_partitions = 1, .files = file, .num_files = 1};
    pskv_text_copy(checkpoint->path.text, sizeof checkpoint->path.text, path);
    pskv_status status = pskv_saved_file_open(path, &file->descriptor, &file->identity, error);
    file->digest.bytes = file->identity.bytes;
    opening self = {checkpoint, file, .tensors = json_object()};
    if (status == PSKV_OK && (status = read_header(&self, error)) == PSKV_OK)
        status = parse_header(&self, error);
    free(self.header);
    if (status == PSKV_OK)
        status = check_size(&self, error);
    if (status == PSKV_OK && (status = add_keys(&self, error)) == PSKV_OK)
        status = check_sum(&self, error);
    json_decref(self.metadata);
    json_decref(self.tensors);
    return status;
}
