#include "worker/lib/checkpoint/describing.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/wire/load.h"

/* So many partitions are asked together. */
#define ASKED_AT_ONCE 32

typedef struct describing {
    pskv_store *store;
    pskv_manifest_writer *manifest;
    const pskv_map *replaced;
    pskv_map unsent_rules; /* of unsent_rule, by name */
} describing;

typedef struct unsent_rule {
    char *key;
    pskv_optimizer optimizer;
} unsent_rule;

static bool take_unsent_rules(describing *self, pskv_bytes rules)
{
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

static void note_first_optimizer(pskv_store *store, pskv_saved_key *key)
{
    pskv_store_enter(store, NULL);
    const pskv_key_spec *created = pskv_client_spec(store->client, key->spec.name);
    if (created && !pskv_optimizer_alike(&created->optimizer, &key->spec.optimizer))
        key->first = created->optimizer;
    pskv_store_leave(store, PSKV_OK, NULL);
}

/* The caller of save may have set an optimizer or a rate that no push has carried yet. */
static pskv_status add_key(const describing *self, pskv_saved_key *key, pskv_error *error)
{
    const char *name = key->spec.name;
    if (pskv_map_get(self->replaced, name, strlen(name)))
        return PSKV_OK;
    const unsent_rule *rule = pskv_map_get(&self->unsent_rules, name, strlen(name));
    if (rule)
        key->spec.optimizer = rule->optimizer;
    note_first_optimizer(self->store, key);
    key->num_chunks = key->spec.num_chunks;
    return pskv_manifest_add_key(self->manifest, key, error);
}

static pskv_status add_keys(const describing *self, pskv_slice list, pskv_error *error)
{
    pskv_codec codec;
    pskv_codec_read(&codec, list);
    pskv_status status = PSKV_OK;
    while (status == PSKV_OK && !pskv_codec_done(&codec)) {
        pskv_saved_key key = {0};
        pskv_codec_saved_key(&codec, &key);
        bool is_sound = !codec.failed && pskv_key_check(&key.spec, NULL) == PSKV_OK &&
                        pskv_optimizer_import(&key.last, &key.last, NULL) == PSKV_OK;
        status = is_sound ? add_key(self, &key, error)
                          : pskv_fail(error, PSKV_ERR_DATA, "a server described a key wrongly");
        pskv_key_clear(&key.spec);
    }
    return status;
}

static pskv_call *ask(const describing *self, uint32_t partition, uint64_t first_id)
{
    pskv_checkpoint_op op = {PSKV_OP_DESCRIBE, .offset = first_id, .id = self->manifest->chain.id};
    return pskv_coordinator_start_op(self->store, partition, op, (pskv_slice){0});
}

static pskv_status describe_partitions(const describing *self, uint32_t first, pskv_error *error)
{
    pskv_call *calls[ASKED_AT_ONCE];
    uint32_t count = PSKV_MIN(ASKED_AT_ONCE, self->store->num_partitions - first);
    pskv_status status = PSKV_OK;
    for (uint32_t i = 0; i < count; i++)
        calls[i] = ask(self, first + i, 0);
    for (uint32_t i = 0; i < count;) {
        pskv_checkpoint_op result;
        pskv_slice list;
        status = pskv_coordinator_finish_op(self->store, calls[i], status, &result, &list, error);
        if (status == PSKV_OK)
            status = add_keys(self, list, error);
        pskv_slice_drop(&list);
        if (status == PSKV_OK && result.offset > 0)
            calls[i] = ask(self, first + i, result.offset);
        else
            i++;
    }
    return status;
}

pskv_status pskv_describe_keys(pskv_store *store, pskv_manifest_writer *manifest,
                               pskv_bytes unsent_rules, const pskv_map *replaced, pskv_error *error)
{
    describing self = {store, manifest, .replaced = replaced};
    pskv_status status = take_unsent_rules(&self, unsent_rules)
                             ? PSKV_OK
                             : pskv_fail(error, PSKV_ERR_DATA, "a worker's request is malformed");
    for (uint32_t first = 0; first < store->num_partitions && status == PSKV_OK;
         first += ASKED_AT_ONCE)
        status = describe_partitions(&self, first, error);
    size_t cursor = 0;
    for (unsent_rule *rule; (rule = pskv_map_next(&self.unsent_rules, &cursor));) {
        free(rule->key);
        free(rule);
    }
    pskv_map_clear(&self.unsent_rules);
    return status;
}
