/* Saving. Each server that sees the directory writes its partitions' parts; this worker fetches
 * the parts of the others, and the tensors that workers gave. It then writes the manifest, and
 * makes the checkpoint visible. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/safetensors.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"
#include "worker/lib/checkpoint/coordinator.h"
#include "worker/lib/checkpoint/request.h"
#include "worker/lib/checkpoint/workers_part.h"

#define READ_BYTES ((uint64_t)2 << 20)
/* So many parts are asked for together, each with a first block that is all of a small one. */
#define PARTS_AT_ONCE 32
#define FIRST_READ_BYTES (READ_BYTES / 8)

typedef struct saving {
    pskv_store *store;
    pskv_path directory, draft;
    pskv_lineage lineage;
    bool apart; /* as pskv_lineage_choose gives it */
    pskv_digest *parts;
    pskv_workers_part given;
    pskv_save_request request; /* of the lowest rank that called save */
    pskv_bytes *states, *tensor_lists;
    pskv_map unsent_rules; /* of unsent_rule, by name */
    json_t *keys;
    pskv_key_spec *compressed;
    size_t num_compressed, compressed_capacity;
} saving;

typedef struct unsent_rule {
    char *key;
    pskv_optimizer optimizer;
} unsent_rule;

static bool take_unsent_rules(saving *self)
{
    pskv_bytes rules = self->request.unsent_rules;
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    pskv_codec codec;
    pskv_codec_read(&codec, (pskv_slice){.data = rules.data, .size = rules.size});
    while (!codec.failed && !pskv_codec_done(&codec)) {
        unsent_rule *rule = pskv_memory_new(1, sizeof *rule);
        bool differs = false;
        pskv_codec_name(&codec, &rule->key);
        pskv_codec_bool(&codec, &differs);
        if (differs)
            pskv_codec_optimizer(&codec, &optimizer);
        if (pskv_optimizer_import(&optimizer, &rule->optimizer, NULL) != PSKV_OK ||
            pskv_map_get(&self->unsent_rules, rule->key, strlen(rule->key))) {
            free(rule->key);
            free(rule);
            return false;
        }
        pskv_map_put(&self->unsent_rules, rule->key, strlen(rule->key), rule);
    }
    return !codec.failed;
}

static bool take_requests(saving *self, const pskv_bytes *requests, size_t count)
{
    for (size_t rank = count; rank-- > 0;) {
        if (!requests[rank].data)
            continue;
        if (!pskv_save_request_unpack(requests[rank], &self->request))
            return false;
        self->states[rank] = self->request.state;
        self->tensor_lists[rank] = self->request.tensors;
    }
    return count == self->store->num_workers && self->request.keep > 0 && take_unsent_rules(self);
}

static pskv_status have_servers_write(saving *self, pskv_error *error)
{
    uint32_t count = self->store->num_partitions;
    pskv_call **calls = pskv_memory_new(count, sizeof(pskv_call *));
    pskv_buffer *path = pskv_buffer_small(strlen(self->draft.text));
    memcpy(path->data, self->draft.text, path->size);
    for (uint32_t i = 0; i < count; i++)
        calls[i] = pskv_coordinator_start_op(
            self->store, i, (pskv_checkpoint_op){.verb = PSKV_OP_WRITE}, pskv_slice_of(path));
    pskv_status status = PSKV_OK;
    for (uint32_t i = 0; i < count; i++) {
        pskv_checkpoint_op result;
        pskv_slice sha256;
        status = pskv_coordinator_finish_op(self->store, calls[i], status, &result, &sha256, error);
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

/* A partition's part, whose header this worker fetches, and the rest unless a server wrote it. */
typedef struct incoming {
    uint32_t partition;
    uint64_t header_bytes, wanted_bytes;
    pskv_call *call;
    uint64_t asked_bytes; /* by that call */
    pskv_file *file;      /* or NULL */
} incoming;

static void start_reading(const saving *self, incoming *part, uint64_t offset)
{
    part->asked_bytes =
        PSKV_MIN(offset ? READ_BYTES : FIRST_READ_BYTES, part->wanted_bytes - offset);
    pskv_checkpoint_op read = {PSKV_OP_READ, .offset = offset, .size = part->asked_bytes};
    if (read.size > 0)
        part->call = pskv_coordinator_start_op(self->store, part->partition, read, (pskv_slice){0});
}

/* Finishes the part's calls whatever `status` is. The next block is on its way while one is
 * written. */
static pskv_status fetch(const saving *self, incoming *part, pskv_status status,
                         pskv_buffer *header, pskv_error *error)
{
    for (uint64_t offset = 0; part->call;) {
        pskv_slice block;
        status = pskv_coordinator_finish_op(self->store, part->call, status, NULL, &block, error);
        part->call = NULL;
        if (status == PSKV_OK && block.size != part->asked_bytes)
            status = pskv_fail(error, PSKV_ERR_DATA, "a server sent too little of %s",
                               pskv_part_name(part->partition).text);
        if (status == PSKV_OK)
            start_reading(self, part, offset + block.size);
        if (status == PSKV_OK && offset < header->size)
            memcpy(header->data + offset, block.data, PSKV_MIN(block.size, header->size - offset));
        if (status == PSKV_OK && part->file)
            status = pskv_file_write(part->file, block.data, block.size, error);
        offset += block.size;
        pskv_slice_drop(&block);
    }
    return status;
}

static void note_first_optimizer(pskv_store *store, pskv_saved_key *key)
{
    pskv_store_enter(store, NULL);
    const pskv_key_spec *created = pskv_client_spec(store->client, key->spec.name);
    if (created && !pskv_optimizer_alike(&created->optimizer, &key->spec.optimizer))
        key->first = created->optimizer;
    pskv_store_leave(store, PSKV_OK, NULL);
}

/* The caller of save may have set an optimizer or a rate that no push has carried yet. */
static bool add_key(saving *self, const char *text)
{
    json_t *json = text ? json_loads(text, 0, NULL) : NULL;
    pskv_saved_key key;
    bool sound = pskv_saved_key_from_json(json, &key);
    bool kept =
        sound && !pskv_map_get(&self->given.keys_by_name, key.spec.name, strlen(key.spec.name));
    if (kept) {
        const unsent_rule *rule =
            pskv_map_get(&self->unsent_rules, key.spec.name, strlen(key.spec.name));
        if (rule)
            key.spec.optimizer = rule->optimizer;
        note_first_optimizer(self->store, &key);
        json_array_append_new(self->keys, pskv_saved_key_to_json(&key));
    }
    if (kept && key.spec.coding.kind) {
        self->compressed = pskv_memory_grow(self->compressed, &self->compressed_capacity,
                                            self->num_compressed + 1, sizeof key.spec);
        self->compressed[self->num_compressed++] = pskv_key_copy(&key.spec);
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
    json_object_foreach(json_object_get(json, PSKV_SAFETENSORS_METADATA), name, text)
    {
        sound &= add_key(self, json_string_value(text));
    }
    json_decref(json);
    return sound ? PSKV_OK
                 : pskv_fail(error, PSKV_ERR_DATA, "a server described %s wrongly",
                             pskv_part_name(partition).text);
}

/* Takes the part's sizes, and asks for its first block. */
static pskv_status begin_part(saving *self, incoming *part, pskv_status status, pskv_error *error)
{
    pskv_checkpoint_op sizes;
    status = pskv_coordinator_finish_op(self->store, part->call, status, &sizes, NULL, error);
    part->call = NULL;
    if (status == PSKV_OK && self->parts[part->partition].bytes == 0) {
        pskv_path path = pskv_path_join(self->draft.text, pskv_part_name(part->partition).text);
        unlink(path.text); /* a primary that has died may have begun it */
        status = pskv_file_create(path.text, &part->file, error);
    }
    if (status != PSKV_OK)
        return status;
    part->header_bytes = PSKV_MAX(sizes.offset, sizeof(uint64_t));
    part->wanted_bytes = part->file ? sizes.size : part->header_bytes;
    start_reading(self, part, 0);
    return PSKV_OK;
}

static pskv_status collect_part(saving *self, incoming *part, pskv_status status, pskv_error *error)
{
    pskv_buffer *header = pskv_buffer_new(part->header_bytes);
    if (!header && status == PSKV_OK)
        status = pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the list of tensors in %s",
                           pskv_part_name(part->partition).text);
    status = fetch(self, part, status, header, error);
    if (status == PSKV_OK)
        status = take_keys(self, part->partition, header, error);
    pskv_buffer_unref(header);
    /* A partition keeps its last answer, which is a whole block, until it is asked again. */
    if (status == PSKV_OK && part->wanted_bytes > FIRST_READ_BYTES)
        part->call =
            pskv_coordinator_start_op(self->store, part->partition,
                                      (pskv_checkpoint_op){.verb = PSKV_OP_END}, (pskv_slice){0});
    return status;
}

/* Each step is taken for all the parts before the next, so that they share its wait. */
static pskv_status collect_parts(saving *self, uint32_t first, pskv_error *error)
{
    incoming parts[PARTS_AT_ONCE];
    uint32_t count = PSKV_MIN(PARTS_AT_ONCE, self->store->num_partitions - first);
    pskv_status status = PSKV_OK;
    for (uint32_t i = 0; i < count; i++)
        parts[i] = (incoming){first + i,
                              .call = pskv_coordinator_start_op(
                                  self->store, first + i,
                                  (pskv_checkpoint_op){.verb = PSKV_OP_MEASURE}, (pskv_slice){0})};
    for (uint32_t i = 0; i < count; i++)
        status = begin_part(self, &parts[i], status, error);
    for (uint32_t i = 0; i < count; i++)
        status = collect_part(self, &parts[i], status, error);
    for (uint32_t i = 0; i < count; i++) {
        status = pskv_coordinator_finish_op(self->store, parts[i].call, status, NULL, NULL, error);
        status = pskv_file_finish(parts[i].file, status, &self->parts[first + i], error);
    }
    return status;
}

/* Older checkpoints are about to go, so this one must open. */
static pskv_status commit(saving *self, pskv_error *error)
{
    pskv_workers_share workers = {.lineage = self->lineage,
                                  .states = self->states,
                                  .count = self->store->num_workers,
                                  .num_servers = self->store->num_servers,
                                  .compressed = self->compressed,
                                  .num_compressed = self->num_compressed,
                                  .fetch = pskv_residual_fetch,
                                  .context = self->store};
    uint32_t num_parts = self->store->num_partitions + (self->given.num_keys > 0);
    pskv_status status =
        pskv_manifest_write(&self->draft, self->keys, self->parts, num_parts, &workers, error);
    if (status != PSKV_OK)
        return status;
    pskv_checkpoint written;
    status = pskv_checkpoint_open(&self->draft, false, &written, error);
    pskv_checkpoint_close(&written);
    if (status != PSKV_OK || (status = pskv_draft_commit(&self->draft, error)) != PSKV_OK)
        return status;
    pskv_lineage_prune(self->directory.text, self->lineage.id, self->request.keep);
    if (self->apart)
        pskv_log_write(&self->store->log, PSKV_LOG_WARNING,
                       "%s has checkpoints that this job does not continue. This save removed "
                       "none of them, but a restore takes this job's, which are newer",
                       pskv_quote(self->request.directory.text).text);
    return PSKV_OK;
}

static pskv_status plan_given(saving *self, pskv_error *error)
{
    const char *required = self->request.required;
    pskv_status status =
        pskv_workers_part_plan(&self->given, self->tensor_lists, self->store->num_workers, error);
    if (status == PSKV_OK && *required &&
        !pskv_map_get(&self->given.keys_by_name, required, strlen(required)))
        return pskv_fail(error, PSKV_ERR_NO_KEY,
                         "no worker gave tensor %s, which is required: the one that had it may "
                         "have died",
                         pskv_quote(required).text);
    return status;
}

static pskv_status begin(saving *self, pskv_error *error)
{
    pskv_store *store = self->store;
    const char *directory = self->directory.text;
    pskv_status status = pskv_directory_make(self->request.directory.text, &self->directory, error);
    if (status != PSKV_OK)
        return status;
    pthread_mutex_lock(&store->stop_lock);
    status = pskv_claims_check_unchanged(&store->claims, self->request.directory.text,
                                         store->job_id, error);
    if (status == PSKV_OK)
        status = pskv_claims_take(&store->claims, directory, store->job_id, error);
    if (status == PSKV_OK)
        status = pskv_lineage_choose(directory, store->job_id, &store->restored, &self->lineage,
                                     &self->apart, error);
    pthread_mutex_unlock(&store->stop_lock);
    if (status != PSKV_OK)
        return status;
    pskv_directory_clear_drafts(directory);
    return pskv_draft_begin(directory, &self->draft, error);
}

void pskv_saver_look(pskv_store *store, const char *directory)
{
    pthread_mutex_lock(&store->stop_lock);
    pskv_claims_look(&store->claims, directory);
    pthread_mutex_unlock(&store->stop_lock);
}

void pskv_saver_share_claim(pskv_store *store, const char *directory)
{
    pthread_mutex_lock(&store->stop_lock);
    pskv_claims_share(&store->claims, directory, store->job_id);
    pthread_mutex_unlock(&store->stop_lock);
}

static pskv_status save(saving *self, pskv_error *error)
{
    pskv_status status = plan_given(self, error);
    if (status != PSKV_OK || (status = begin(self, error)) != PSKV_OK)
        return status;
    status = have_servers_write(self, error);
    for (uint32_t first = 0; first < self->store->num_partitions && status == PSKV_OK;
         first += PARTS_AT_ONCE)
        status = collect_parts(self, first, error);
    status = pskv_coordinator_end(self->store, status, error);
    if (status == PSKV_OK && self->given.num_keys > 0)
        status = pskv_workers_part_write(&self->given, self->store, &self->draft, self->keys,
                                         &self->parts[self->store->num_partitions], error);
    if (status == PSKV_OK)
        status = commit(self, error);
    if (status != PSKV_OK)
        pskv_draft_abandon(&self->draft);
    return status;
}

pskv_status pskv_coordinator_save(pskv_store *store, const pskv_bytes *requests,
                                  size_t num_requests, pskv_error *error)
{
    saving self = {.store = store,
                   .parts = pskv_memory_new(store->num_partitions + 1, sizeof(pskv_digest)),
                   .states = pskv_memory_new(num_requests, sizeof(pskv_bytes)),
                   .tensor_lists = pskv_memory_new(num_requests, sizeof(pskv_bytes)),
                   .keys = json_array()};
    pskv_status status = take_requests(&self, requests, num_requests)
                             ? save(&self, error)
                             : pskv_fail(error, PSKV_ERR_DATA, "a worker's request is malformed");
    size_t cursor = 0;
    for (unsent_rule *rule; (rule = pskv_map_next(&self.unsent_rules, &cursor));) {
        free(rule->key);
        free(rule);
    }
    pskv_map_clear(&self.unsent_rules);
    for (size_t i = 0; i < self.num_compressed; i++)
        pskv_key_clear(&self.compressed[i]);
    free(self.compressed);
    json_decref(self.keys);
    pskv_workers_part_clear(&self.given);
    free(self.tensor_lists);
    free(self.states);
    free(self.parts);
    return status;
}
