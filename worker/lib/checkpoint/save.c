/* Saving. Each server that sees the directory writes its own part, all at once; this worker fetches
 * the parts of the others. It then writes the manifest, and makes the checkpoint visible. */
#include <stdlib.h>
#include <string.h>

#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/safetensors.h"
#include "common/error.h"
#include "common/memory.h"
#include "worker/lib/checkpoint/performer.h"

#define READ_BYTES ((uint64_t)2 << 20)

typedef struct saving {
    pskv_store *store;
    pskv_path draft;
    pskv_digest *parts;
    json_t *keys;
} saving;

static pskv_status have_servers_write(saving *self, pskv_error *error)
{
    uint32_t count = self->store->num_servers;
    pskv_call **calls = pskv_memory_new(count, sizeof(pskv_call *));
    pskv_buffer *path = pskv_buffer_small(strlen(self->draft.text));
    memcpy(path->data, self->draft.text, path->size);
    for (uint32_t i = 0; i < count; i++)
        calls[i] = pskv_errand_start(self->store, i, (pskv_errand){.verb = PSKV_ERRAND_WRITE},
                                     pskv_slice_of(path));
    pskv_status status = PSKV_OK;
    for (uint32_t i = 0; i < count; i++) {
        pskv_errand result;
        pskv_slice sha256;
        status = pskv_errand_finish(self->store, calls[i], status, &result, &sha256, error);
        if (status == PSKV_OK && sha256.size == sizeof self->parts[i].sha256) {
            self->parts[i].bytes = result.size;
            memcpy(self->parts[i].sha256, sha256.data, sha256.size - 1);
        }
        pskv_slice_drop(&sha256);
    }
    pskv_buffer_unref(path);
    free(calls);
    return status;
}

static pskv_call *start_reading(const saving *self, uint32_t partition, uint64_t offset,
                                uint64_t end)
{
    pskv_errand errand = {PSKV_ERRAND_READ, .offset = offset,
                          .size = PSKV_MIN(READ_BYTES, end - offset)};
    return offset < end ? pskv_errand_start(self->store, partition, errand, (pskv_slice){0}) : NULL;
}

/* Copies the first `end` bytes of a part: its header to `header`, and all to `file` if there is
 * one. The next block is on its way while this one is written. */
static pskv_status fetch(const saving *self, uint32_t partition, uint64_t end, pskv_buffer *header,
                         pskv_file *file, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    pskv_call *call = start_reading(self, partition, 0, end);
    for (uint64_t offset = 0; call; offset += READ_BYTES) {
        pskv_slice block;
        status = pskv_errand_finish(self->store, call, status, NULL, &block, error);
        if (status == PSKV_OK && block.size != PSKV_MIN(READ_BYTES, end - offset))
            status =
                pskv_fail(error, PSKV_ERR_DATA, "server %u sent too little of its part", partition);
        call = status == PSKV_OK ? start_reading(self, partition, offset + READ_BYTES, end) : NULL;
        if (status == PSKV_OK && offset < header->size)
            memcpy(header->data + offset, block.data, PSKV_MIN(block.size, header->size - offset));
        if (status == PSKV_OK && file)
            status = pskv_file_write(file, block.data, block.size, error);
        pskv_slice_drop(&block);
    }
    return status;
}

/* This worker may have set an optimizer or a rate that no push has carried yet. */
static bool add_key(saving *self, const char *text)
{
    json_t *json = text ? json_loads(text, 0, NULL) : NULL;
    pskv_saved_key key;
    bool sound = pskv_saved_key_from_json(json, &key);
    if (sound) {
        pskv_store_enter(self->store, NULL);
        pskv_client_unsent_rule(self->store->client, key.spec.name, &key.spec.optimizer);
        pskv_store_leave(self->store, PSKV_OK, NULL);
        json_array_append_new(self->keys, pskv_saved_key_to_json(&key));
    }
    pskv_key_clear(&key.spec);
    json_decref(json);
    return sound;
}

static pskv_status take_keys(saving *self, uint32_t partition, const pskv_buffer *header,
                             pskv_error *error)
{
    json_t *json =
        pskv_safetensors_parse(header->data + sizeof(uint64_t), header->size - sizeof(uint64_t));
    json_t *text;
    const char *name;
    bool sound = json;
    json_object_foreach(json_object_get(json, "__metadata__"), name, text) sound &=
        add_key(self, json_string_value(text));
    json_decref(json);
    return sound
               ? PSKV_OK
               : pskv_fail(error, PSKV_ERR_DATA, "server %u described its part wrongly", partition);
}

static pskv_status collect_part(saving *self, uint32_t partition, pskv_error *error)
{
    pskv_errand sizes;
    pskv_call *call = pskv_errand_start(
        self->store, partition, (pskv_errand){.verb = PSKV_ERRAND_MEASURE}, (pskv_slice){0});
    pskv_status status = pskv_errand_finish(self->store, call, PSKV_OK, &sizes, NULL, error);
    if (status != PSKV_OK)
        return status;
    pskv_buffer *header = pskv_buffer_new(PSKV_MAX(sizes.offset, sizeof(uint64_t)));
    if (!header)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the list of server %u's tensors",
                         partition);
    pskv_file *file = NULL;
    if (self->parts[partition].bytes == 0)
        status = pskv_file_create(
            pskv_path_join(self->draft.text, pskv_part_name(partition).text).text, &file, error);
    if (status == PSKV_OK)
        status = fetch(self, partition, file ? sizes.size : header->size, header, file, error);
    status = pskv_file_finish(file, status, &self->parts[partition], error);
    if (status == PSKV_OK)
        status = take_keys(self, partition, header, error);
    pskv_buffer_unref(header);
    return status;
}

/* Older checkpoints are about to go, so this one must open. */
static pskv_status commit(saving *self, uint32_t keep, const pskv_bytes *states, pskv_error *error)
{
    pskv_status status =
        pskv_manifest_write(&self->draft, self->keys, self->parts, self->store->num_servers, states,
                            self->store->num_workers, error);
    if (status != PSKV_OK)
        return status;
    pskv_checkpoint written;
    status = pskv_checkpoint_open(&self->draft, false, &written, error);
    pskv_checkpoint_close(&written);
    return status != PSKV_OK ? status : pskv_draft_commit(&self->draft, keep, error);
}

pskv_status pskv_perform_save(pskv_store *store, const char *directory, uint32_t keep,
                              const pskv_bytes *states, pskv_error *error)
{
    saving self = {.store = store};
    pskv_status status = pskv_draft_begin(directory, &self.draft, error);
    if (status != PSKV_OK)
        return status;
    self.parts = pskv_memory_new(store->num_servers, sizeof *self.parts);
    self.keys = json_array();
    status = have_servers_write(&self, error);
    for (uint32_t partition = 0; partition < store->num_servers && status == PSKV_OK; partition++)
        status = collect_part(&self, partition, error);
    status = pskv_errands_end(store, status, error);
    if (status == PSKV_OK)
        status = commit(&self, keep, states, error);
    if (status != PSKV_OK)
        pskv_draft_abandon(&self.draft);
    json_decref(self.keys);
    free(self.parts);
    return status;
}
