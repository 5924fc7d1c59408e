/* Reading the manifest: the format, the keys, and each file's checksum. Its own checksum is in a
 * file beside it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/format1.h"
#include "common/checkpoint/json_walk.h"
#include "common/model/role.h"

pskv_file_name pskv_part_name(uint32_t partition, uint32_t layer)
{
    pskv_file_name name;
    if (layer == 0)
        snprintf(name.text, sizeof name.text, "part-%u.safetensors", partition);
    else
        snprintf(name.text, sizeof name.text, "changes-%u-%u.safetensors", layer, partition);
    return name;
}

static pskv_status check_own_sum(const pskv_checkpoint *checkpoint, int manifest, const char *path,
                                 pskv_error *error)
{
    pskv_path sum_path = pskv_path_join(checkpoint->path.text, PSKV_MANIFEST_SUM);
    pskv_digest digest;
    pskv_phrase found;
    int sum;
    pskv_status status = pskv_saved_file_open(sum_path.text, &sum, &(pskv_file_identity){0}, error);
    if (status != PSKV_OK)
        return status;
    size_t size = PSKV_MIN((size_t)lseek(sum, 0, SEEK_END), sizeof found.text);
    status = pskv_file_read(sum, sum_path.text, 0, found.text, size, error);
    close(sum);
    if (status != PSKV_OK || (status = pskv_file_digest(manifest, path, &digest, error)) != PSKV_OK)
        return status;
    pskv_phrase line;
    snprintf(line.text, sizeof line.text, PSKV_MANIFEST_SUM_LINE, digest.sha256);
    if (size == strlen(line.text) && memcmp(found.text, line.text, size) == 0)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s does not match " PSKV_MANIFEST_SUM
                     ": one of them is damaged, or was edited or copied as text",
                     path);
}

/* Returns how many were sound, before the first that was not. */
static size_t walk_keys(pskv_checkpoint *checkpoint, pskv_json_walk *walk, json_int_t format)
{
    size_t capacity = checkpoint->num_keys, num_sound = 0;
    pskv_json_walk_enter(walk, '[');
    while (pskv_json_walk_has_more(walk, ']')) {
        json_t *json = pskv_json_walk_value(walk);
        if (format == 1)
            pskv_format1_upgrade(json);
        if (num_sound == checkpoint->num_keys) {
            /* Not zeroed, so that what is spare takes no memory. */
            if (num_sound == capacity)
                checkpoint->keys = pskv_memory_must_have(reallocarray(
                    checkpoint->keys, capacity = 2 * capacity + 1, sizeof *checkpoint->keys));
            num_sound += pskv_saved_key_from_json(json, &checkpoint->keys[checkpoint->num_keys++]);
        }
        json_decref(json);
    }
    return num_sound;
}

/* Takes the keys, and returns the rest, in which "keys" is their number that are sound. NULL unless
 * the text is a JSON object. */
static json_t *walk_manifest(pskv_checkpoint *checkpoint, pskv_json_walk walk)
{
    json_t *rest = json_object();
    pskv_json_walk_enter(&walk, '{');
    for (json_t *name; (name = pskv_json_walk_name(&walk)); json_decref(name)) {
        const char *text = json_string_value(name);
        json_int_t format = json_integer_value(json_object_get(rest, "format"));
        walk.failed |= json_object_get(rest, text) != NULL;
        json_object_set_new(rest, text,
                            strcmp(text, "keys") == 0 && format <= PSKV_CHECKPOINT_FORMAT
                                ? json_integer((json_int_t)walk_keys(checkpoint, &walk, format))
                                : pskv_json_walk_value(&walk));
    }
    if (pskv_json_walk_is_done(&walk))
        return rest;
    json_decref(rest);
    return NULL;
}

static pskv_status name_keys(pskv_checkpoint *checkpoint, size_t num_sound, pskv_error *error)
{
    bool any_from_worker = false;
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        pskv_saved_key *key = &checkpoint->keys[i];
        if (i == num_sound ||
            pskv_map_get(&checkpoint->keys_by_name, key->spec.name, strlen(key->spec.name)))
            return pskv_fail(error, PSKV_ERR_DATA, "entry %zu of \"keys\" is wrong or repeated",
                             i + 1);
        pskv_map_put(&checkpoint->keys_by_name, key->spec.name, strlen(key->spec.name), key);
        any_from_worker |= key->from_worker;
    }
    checkpoint->num_partitions = checkpoint->num_parts - any_from_worker;
    return PSKV_OK;
}

static bool take_file(pskv_checkpoint *checkpoint, json_t *files, const char *name)
{
    pskv_saved_file *file = &checkpoint->files[checkpoint->num_files++];
    const char *sha256 = "";
    json_int_t bytes = 0;
    bool sound =
        json_unpack(files, "{s:{s:I, s:s}}", name, "bytes", &bytes, "sha256", &sha256) == 0;
    file->path = pskv_memory_string(pskv_path_join(checkpoint->path.text, name).text);
    file->descriptor = -1;
    file->digest.bytes = (uint64_t)bytes;
    pskv_text_copy(file->digest.sha256, sizeof file->digest.sha256, sha256);
    return sound;
}

static bool take_files(pskv_checkpoint *checkpoint, json_t *files)
{
    uint32_t num_layers = checkpoint->chain.num_changes + 1;
    checkpoint->files =
        pskv_memory_new(pskv_checkpoint_file(checkpoint, 0, num_layers), sizeof *checkpoint->files);
    bool sound = true;
    for (uint32_t part = 0; part < checkpoint->num_parts && sound; part++)
        sound = take_file(checkpoint, files, pskv_part_name(part, 0).text);
    sound = sound && take_file(checkpoint, files, PSKV_WORKERS_FILE);
    for (uint32_t layer = 1; layer < num_layers; layer++)
        for (uint32_t part = 0; part < checkpoint->num_partitions && sound; part++)
            sound = take_file(checkpoint, files, pskv_part_name(part, layer).text);
    return sound;
}

static uint64_t id_in(const json_t *json)
{
    return json_is_string(json) ? strtoull(json_string_value(json), NULL, 16) : 0;
}

static pskv_status take_manifest(pskv_checkpoint *checkpoint, json_t *manifest, pskv_error *error)
{
    json_int_t format, num_workers, num_parts, num_servers = 0, num_sound;
    const char *created;
    json_t *files, *since = json_object_get(manifest, "changes_since");
    json_error_t fault;
    if (json_unpack_ex(manifest, &fault, 0, "{s:I, s:s, s:I, s?I, s:I, s:o, s:I}", "format",
                       &format, "created", &created, "workers", &num_workers, "servers",
                       &num_servers, "parts", &num_parts, "files", &files, "keys", &num_sound) != 0)
        return pskv_fail(error, PSKV_ERR_DATA, "%s", pskv_quote(fault.text).text);
    if (format < 1 || num_workers < 1 || num_workers > PSKV_MAX_WORKERS || num_servers < 0 ||
        num_servers > PSKV_MAX_SERVERS || num_parts < 1 || num_parts > PSKV_MAX_PARTITIONS + 1 ||
        json_array_size(since) > PSKV_MAX_CHANGES)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "its format, workers, servers, parts or changes are wrong");
    pskv_text_copy(checkpoint->created, sizeof checkpoint->created, created);
    checkpoint->format = (uint32_t)format;
    checkpoint->num_workers = (uint32_t)num_workers;
    checkpoint->num_servers = (uint32_t)num_servers;
    checkpoint->num_parts = (uint32_t)num_parts;
    pskv_chain *chain = &checkpoint->chain;
    chain->id = id_in(json_object_get(manifest, "id"));
    for (; chain->num_changes < json_array_size(since); chain->num_changes++)
        chain->since[chain->num_changes] = id_in(json_array_get(since, chain->num_changes));
    if (name_keys(checkpoint, (size_t)num_sound, error) != PSKV_OK)
        return PSKV_ERR_DATA;
    return take_files(checkpoint, files)
               ? PSKV_OK
               : pskv_fail(error, PSKV_ERR_DATA, "it lacks a file's size or checksum");
}

static pskv_status refuse_text(const char *path, const char *text, size_t size, pskv_error *error)
{
    json_error_t fault;
    json_t *whole = json_loadb(text, size, JSON_REJECT_DUPLICATES, &fault);
    json_decref(whole);
    if (whole)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is not a checkpoint's manifest: it has no list of keys", path);
    return pskv_fail(error, PSKV_ERR_DATA, "%s:%d: it is not JSON in UTF-8: %s", path, fault.line,
                     pskv_quote(fault.text).text);
}

static pskv_status take_text(pskv_checkpoint *checkpoint, int descriptor, const char *path,
                             const char *text, size_t size, pskv_error *error)
{
    json_t *manifest = walk_manifest(checkpoint, (pskv_json_walk){text, .end = text + size});
    /* The format comes before the checksum, which a later format may keep elsewhere. */
    json_int_t format = json_integer_value(json_object_get(manifest, "format"));
    pskv_status status = format <= PSKV_CHECKPOINT_FORMAT
                             ? check_own_sum(checkpoint, descriptor, path, error)
                             : pskv_fail(error, PSKV_ERR_DATA,
                                         "%s has format %lld, and pskv " PSKV_VERSION
                                         " reads up to format %d: use a later pskv",
                                         path, (long long)format, PSKV_CHECKPOINT_FORMAT);
    if (status == PSKV_OK && !manifest)
        status = refuse_text(path, text, size, error);
    if (status == PSKV_OK && (status = take_manifest(checkpoint, manifest, error)) != PSKV_OK)
        pskv_error_prefix(error, "%s is not a checkpoint's manifest", path);
    json_decref(manifest);
    return status;
}

static pskv_status open_files(pskv_checkpoint *checkpoint, pskv_error *error)
{
    uint64_t most_open = pskv_saved_file_most_open();
    for (uint32_t i = 0; i < checkpoint->num_files; i++) {
        pskv_saved_file *file = &checkpoint->files[i];
        pskv_status status =
            pskv_saved_file_open(file->path, &file->descriptor, &file->identity, error);
        if (status != PSKV_OK)
            return status;
        if (file->identity.bytes != file->digest.bytes)
            return pskv_fail(error, PSKV_ERR_DATA,
                             "%s is damaged: it has %" PRIu64
                             " bytes, and the manifest says %" PRIu64,
                             file->path, file->identity.bytes, file->digest.bytes);
        if (i >= most_open) {
            close(file->descriptor);
            file->descriptor = -1;
        }
    }
    return PSKV_OK;
}

pskv_status pskv_manifest_read(const pskv_path *folder, pskv_checkpoint *checkpoint,
                               pskv_error *error)
{
    *checkpoint = (pskv_checkpoint){.path = *folder};
    pskv_path path = pskv_path_join(folder->text, PSKV_MANIFEST);
    int descriptor;
    pskv_status status = pskv_saved_file_open(path.text, &descriptor, &checkpoint->manifest, error);
    if (status != PSKV_OK)
        return status;
    size_t size = checkpoint->manifest.bytes;
    char *text = malloc(size + 1);
    status = text ? pskv_file_read(descriptor, path.text, 0, text, size, error)
                  : pskv_fail(error, PSKV_ERR_MEMORY, "no memory to read %s", path.text);
    if (status == PSKV_OK)
        status = take_text(checkpoint, descriptor, path.text, text, size, error);
    free(text);
    close(descriptor);
    return status != PSKV_OK ? status : open_files(checkpoint, error);
}
