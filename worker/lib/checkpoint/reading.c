/* Looking into a checkpoint without changing the job: what it holds, and the values of its dense
 * keys, which go into the workers' own memory. Each file is verified before its bytes are used. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/wire/gather.h"
#include "worker/lib/checkpoint/coordinator.h"
#include "worker/lib/checkpoint/tensors.h"

/* One at a time, as a key takes ten times the memory in JSON's tree that it does in its text. */
static char *describe_keys(const pskv_checkpoint *checkpoint)
{
    char *text;
    size_t size;
    FILE *list = pskv_memory_must_have(open_memstream(&text, &size));
    fputc('[', list);
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        json_t *key = pskv_saved_key_to_json(&checkpoint->keys[i]);
        fputs(i > 0 ? "," : "", list);
        json_dumpf(key, list, JSON_COMPACT);
        json_decref(key);
    }
    fputc(']', list);
    return pskv_memory_must_have(fclose(list) == 0 ? text : NULL);
}

static pskv_status describe(const pskv_checkpoint *checkpoint, pskv_buffer **result,
                            pskv_error *error)
{
    pskv_bytes *states;
    pskv_status status = pskv_saved_file_verify(&checkpoint->files[checkpoint->num_parts], error);
    if (status != PSKV_OK ||
        (status = pskv_checkpoint_states(checkpoint, &states, error)) != PSKV_OK)
        return status;
    char *keys = describe_keys(checkpoint);
    pskv_bytes *entries = pskv_memory_new(2 + checkpoint->num_workers, sizeof *entries);
    entries[0] = (pskv_bytes){checkpoint->path.text, strlen(checkpoint->path.text)};
    entries[1] = (pskv_bytes){keys, strlen(keys)};
    memcpy(entries + 2, states, checkpoint->num_workers * sizeof *entries);
    *result = pskv_gather_pack(entries, 2 + checkpoint->num_workers);
    free(entries);
    free(keys);
    free(states);
    return *result ? PSKV_OK
                   : pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the workers' bytes in %s",
                               checkpoint->path.text);
}

pskv_status pskv_coordinator_inspect(const char *directory, bool missing_ok, pskv_buffer **result,
                                     pskv_error *error)
{
    pskv_path path;
    bool found = true;
    pskv_status status = pskv_directory_newest(directory, &path, missing_ok ? &found : NULL, error);
    if (status != PSKV_OK || !found)
        return status;
    pskv_checkpoint checkpoint;
    status = pskv_checkpoint_open(&path, false, &checkpoint, error);
    if (status == PSKV_OK)
        status = describe(&checkpoint, result, error);
    if (status != PSKV_OK)
        pskv_directory_suggest_older(&path, error);
    pskv_checkpoint_close(&checkpoint);
    return status;
}

typedef struct delivery {
    const pskv_checkpoint *checkpoint;
    bool *verified; /* by file */
    pskv_stream stream;
    pskv_buffer *block; /* the one being filled, or NULL */
    size_t filled;
} delivery;

static pskv_status flush(delivery *self, pskv_status status, pskv_error *error)
{
    if (self->block && status == PSKV_OK)
        status = pskv_stream_deliver(
            &self->stream, (pskv_slice){self->block, self->block->data, self->filled}, error);
    pskv_buffer_unref(self->block);
    self->block = NULL;
    self->filled = 0;
    return status;
}

static pskv_status deliver_piece(delivery *self, const pskv_saved_piece *piece, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    const pskv_saved_file *file = &checkpoint->files[piece->file];
    uint64_t size = piece->count * pskv_dtype_size(checkpoint->keys[piece->key].spec.dtype);
    pskv_status status =
        self->verified[piece->file] ? PSKV_OK : pskv_saved_file_verify(file, error);
    self->verified[piece->file] = true;
    for (uint64_t done = 0, count; done < size && status == PSKV_OK; done += count) {
        if (!self->block)
            self->block = pskv_buffer_small(PSKV_STREAM_BLOCK_BYTES);
        count = PSKV_MIN(size - done, PSKV_STREAM_BLOCK_BYTES - self->filled);
        status = pskv_saved_file_read(file, piece->offsets[PSKV_ARRAY_VALUE] + done,
                                      self->block->data + self->filled, count, error);
        self->filled += count;
        if (self->filled == PSKV_STREAM_BLOCK_BYTES)
            status = flush(self, status, error);
    }
    return status;
}

static pskv_status deliver_key(delivery *self, const pskv_key_spec *wanted, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    const pskv_saved_key *key =
        pskv_map_get(&checkpoint->keys_by_name, wanted->name, strlen(wanted->name));
    if (!key || key->spec.table || key->spec.dtype != wanted->dtype ||
        key->spec.count != wanted->count)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s has no dense key %s with the %" PRIu64
                         " elements of %s that worker %u wants",
                         checkpoint->path.text, pskv_quote(wanted->name).text, wanted->count,
                         pskv_dtype_name(wanted->dtype), self->stream.rank);
    const size_t *pieces = &checkpoint->first_pieces[key - checkpoint->keys];
    pskv_status status = PSKV_OK;
    for (size_t i = pieces[0]; i < pieces[1] && status == PSKV_OK; i++)
        status = deliver_piece(self, &checkpoint->pieces[i], error);
    return status;
}

static pskv_status deliver_list(delivery *self, pskv_bytes encoded, pskv_error *error)
{
    pskv_codec list;
    pskv_codec_read(&list, (pskv_slice){.data = encoded.data, .size = encoded.size});
    pskv_status status = PSKV_OK;
    while (status == PSKV_OK && !pskv_codec_done(&list)) {
        pskv_saved_key wanted;
        status = pskv_tensor_list_next(&list, &wanted, error);
        if (status == PSKV_OK)
            status = deliver_key(self, &wanted.spec, error);
        pskv_key_clear(&wanted.spec);
    }
    status = pskv_stream_finish(&self->stream, flush(self, status, error), error);
    return status == PSKV_ERR_NO_KEY ? PSKV_OK : status; /* a dead worker wants nothing */
}

pskv_status pskv_coordinator_read(pskv_store *store, const char *directory, const pskv_bytes *lists,
                                  size_t num_lists, pskv_buffer **result, pskv_error *error)
{
    pskv_path path;
    pskv_status status = pskv_directory_newest(directory, &path, NULL, error);
    if (status != PSKV_OK)
        return status;
    pskv_checkpoint checkpoint;
    status = pskv_checkpoint_open(&path, false, &checkpoint, error);
    delivery self = {&checkpoint, .verified = pskv_memory_new(checkpoint.num_files, sizeof(bool))};
    for (uint32_t rank = 0; rank < num_lists && status == PSKV_OK; rank++) {
        self.stream = (pskv_stream){.store = store, .rank = rank};
        status = deliver_list(&self, lists[rank], error);
    }
    if (status == PSKV_OK)
        *result = pskv_gather_pack(NULL, 0);
    else
        pskv_directory_suggest_older(&path, error);
    free(self.verified);
    pskv_checkpoint_close(&checkpoint);
    return status;
}
