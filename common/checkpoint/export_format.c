#include "common/checkpoint/export_format.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"

/* An entry has these members of the key as a manifest gives it, and of its "table". */
static const char *const key_members[] = {"dtype", "shape", "version", NULL};
static const char *const table_members[] = {"init", "std", "seed", "rows", "missing", NULL};

static void copy_members(json_t *to, const json_t *from, const char *const *names)
{
    for (; *names; names++)
        json_object_set(to, *names, json_object_get(from, *names));
}

pskv_tensor_name pskv_export_tensor_name(const pskv_saved_key *key, pskv_array array)
{
    const char *suffix = array == PSKV_ARRAY_IDS ? PSKV_EXPORT_IDS : PSKV_EXPORT_ROWS;
    pskv_tensor_name name;
    snprintf(name.text, sizeof name.text, "%.*s%s", (int)pskv_saved_key_export_length(key),
             key->spec.name, key->spec.table ? suffix : "");
    return name;
}

char *pskv_export_describe(const pskv_saved_key *key, const uint64_t *padding_id)
{
    json_t *saved = pskv_saved_key_to_json(key);
    json_t *entry = json_pack("{s:s}", "kind", key->spec.table ? "table" : "dense");
    copy_members(entry, saved, key_members);
    if (key->spec.table)
        copy_members(entry, json_object_get(saved, "table"), table_members);
    if (padding_id)
        json_object_set_new(entry, "padding_id", json_sprintf("%" PRIu64, *padding_id));
    char *text = pskv_memory_must_have(json_dumps(entry, JSON_COMPACT));
    json_decref(entry);
    json_decref(saved);
    return text;
}

static void add_table(json_t *saved, const json_t *entry)
{
    json_t *table =
        json_pack("{s:s, s:i, s:i, s:i}", "max_bytes", "0", "min_count", 1, "ttl", 0, "chunks", 1);
    copy_members(table, entry, table_members);
    json_object_set_new(saved, "table", table);
    json_object_set_new(saved, "arrays", json_pack("[s, s, s]", "value", "ids", "uses"));
}

bool pskv_export_parse_key(const char *name, const char *text, pskv_saved_key *key)
{
    json_t *entry = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    const char *kind = json_string_value(json_object_get(entry, "kind"));
    const char *no_rule = pskv_rule_name(PSKV_RULE_NONE);
    json_t *saved =
        json_pack("{s:s, s:s, s:s, s:i, s:{s:s}, s:{s:s}, s:i, s:[s]}", "name", name, "reduce",
                  "sum", "mode", "sync", "staleness", 0, "optimizer", "rule", no_rule,
                  "last_optimizer", "rule", no_rule, "steps", 0, "arrays", "value");
    copy_members(saved, entry, key_members);
    if (kind && strcmp(kind, "table") == 0)
        add_table(saved, entry);
    bool is_sound =
        pskv_saved_key_from_json(saved, key) && kind && (key->spec.table || !strcmp(kind, "dense"));
    json_decref(saved);
    json_decref(entry);
    return is_sound;
}
