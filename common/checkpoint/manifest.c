/* The manifest: the format, the keys, and each file's checksum. Its own checksum is in a file
 * beside it. */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/format1.h"
#include "common/checkpoint/safetensors.h"
#include "common/model/role.h"

pskv_file_name pskv_part_name(uint32_t partition)
{
    pskv_file_name name;
    snprintf(name.text, sizeof name.text, "part-%u.safetensors", partition);
    return name;
}

static pskv_status write_workers(const pskv_path *draft, const pskv_workers_share *workers,
                                 pskv_digest *digest, pskv_error *error)
{
    const pskv_bytes *states = workers->states;
    uint32_t num_workers = workers->count;
    size_t num_residuals = workers->num_compressed * num_workers;
    pskv_safetensors header = {0};
    pskv_lineage_write(workers->lineage, &header);
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        char name[16];
        snprintf(name, sizeof name, "%u", rank);
        if (states[rank].data)
            pskv_safetensors_add(&header, name, "U8", &states[rank].size, 1, states[rank].size);
    }
    for (size_t i = 0; i < num_residuals; i++) {
        const pskv_key_spec *spec = &workers->compressed[i / num_workers];
        pskv_safetensors_add(&header, pskv_residual_name(spec->name, i % num_workers).text, "F32",
                             spec->shape, spec->ndim, spec->count * sizeof(float));
    }
    pskv_buffer *start = pskv_safetensors_finish(&header);
    pskv_file *file = NULL;
    pskv_status status =
        pskv_file_create(pskv_path_join(draft->text, PSKV_WORKERS_FILE).text, &file, error);
    if (status == PSKV_OK)
        status = pskv_file_write(file, start->data, start->size, error);
    for (uint32_t rank = 0; rank < num_workers && status == PSKV_OK; rank++)
        if (states[rank].data)
            status = pskv_file_write(file, states[rank].data, states[rank].size, error);
    for (size_t i = 0; i < num_residuals && status == PSKV_OK; i++)
        status = workers->fetch(workers->context, &workers->compressed[i / num_workers],
                                i % num_workers, file, error);
    pskv_buffer_unref(start);
    return pskv_file_finish(file, status, digest, error);
}

static void add_file(json_t *files, const char *name, const pskv_digest *digest)
{
    json_object_set_new(
        files, name,
        json_pack("{s:I, s:s}", "bytes", (json_int_t)digest->bytes, "sha256", digest->sha256));
}

/* As sha256sum writes it. */
static pskv_phrase sum_line(const pskv_digest *digest)
{
    pskv_phrase line;
    snprintf(line.text, sizeof line.text, "%s  " PSKV_MANIFEST "\n", digest->sha256);
    return line;
}

pskv_status pskv_manifest_write(const pskv_path *draft, json_t *keys, const pskv_digest *parts,
                                uint32_t num_parts, const pskv_workers_share *workers,
                                pskv_error *error)
{
    pskv_digest digest;
    pskv_status status = write_workers(draft, workers, &digest, error);
    if (status != PSKV_OK)
        return status;
    json_t *files = json_object();
    for (uint32_t part = 0; part < num_parts; part++)
        add_file(files, pskv_part_name(part).text, &parts[part]);
    add_file(files, PSKV_WORKERS_FILE, &digest);
    char created[32];
    time_t now = time(NULL);
    strftime(created, sizeof created, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &(struct tm){0}));
    json_t *manifest = json_pack(
        "{s:i, s:s, s:s, s:i, s:i, s:i, s:o, s:O}", "format", PSKV_CHECKPOINT_FORMAT, "pskv",
        PSKV_VERSION, "created", created, "workers", (int)workers->count, "servers",
        (int)workers->num_servers, "parts", (int)num_parts, "files", files, "keys", keys);
    char *text = pskv_memory_must_have(json_dumps(manifest, JSON_INDENT(1)));
    json_decref(manifest);
    status = pskv_file_put(pskv_path_join(draft->text, PSKV_MANIFEST).text, text, strlen(text),
                           &digest, error);
    free(text);
    if (status != PSKV_OK)
        return status;
    pskv_phrase line = sum_line(&digest);
    return pskv_file_put(pskv_path_join(draft->text, PSKV_MANIFEST_SUM).text, line.text,
                         strlen(line.text), NULL, error);
}

static pskv_status check_own_sum(const pskv_checkpoint *checkpoint, int manifest, const char *path,
                                 pskv_error *error)
{
    pskv_path sum_path = pskv_path_join(checkpoint->path.text, PSKV_MANIFEST_SUM);
    pskv_digest digest;
    pskv_phrase found;
    int sum;
    pskv_status status = pskv_saved_file_open(sum_path.text, &sum, &(struct stat){0}, error);
    if (status != PSKV_OK)
        return status;
    size_t size = PSKV_MIN((size_t)lseek(sum, 0, SEEK_END), sizeof found.text);
    status = pskv_file_read(sum, sum_path.text, 0, found.text, size, error);
    close(sum);
    if (status != PSKV_OK || (status = pskv_file_digest(manifest, path, &digest, error)) != PSKV_OK)
        return status;
    pskv_phrase line = sum_line(&digest);
    if (size == strlen(line.text) && memcmp(found.text, line.text, size) == 0)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s does not match " PSKV_MANIFEST_SUM
                     ": one of them is damaged, or was edited or copied as text",
                     path);
}

static pskv_status take_keys(pskv_checkpoint *checkpoint, const json_t *keys, pskv_error *error)
{
    checkpoint->keys = pskv_memory_new(json_array_size(keys), sizeof *checkpoint->keys);
    while (checkpoint->num_keys < json_array_size(keys)) {
        pskv_saved_key *key = &checkpoint->keys[checkpoint->num_keys];
        if (!pskv_saved_key_from_json(json_array_get(keys, checkpoint->num_keys++), key) ||
            pskv_map_get(&checkpoint->keys_by_name, key->spec.name, strlen(key->spec.name)))
            return pskv_fail(error, PSKV_ERR_DATA, "entry %zu of \"keys\" is wrong or repeated",
                             checkpoint->num_keys);
        pskv_map_put(&checkpoint->keys_by_name, key->spec.name, strlen(key->spec.name), key);
    }
    return PSKV_OK;
}

static bool take_files(pskv_checkpoint *checkpoint, json_t *files)
{
    checkpoint->files = pskv_memory_new(checkpoint->num_parts + 1, sizeof *checkpoint->files);
    bool sound = true;
    for (uint32_t i = 0; i <= checkpoint->num_parts; i++) {
        pskv_file_name name =
            i < checkpoint->num_parts ? pskv_part_name(i) : (pskv_file_name){PSKV_WORKERS_FILE};
        pskv_saved_file *file = &checkpoint->files[i];
        const char *sha256 = "";
        json_int_t bytes = 0;
        sound &= json_unpack(files, "{s:{s:I, s:s}}", name.text, "bytes", &bytes, "sha256",
                             &sha256) == 0;
        file->path = pskv_memory_string(pskv_path_join(checkpoint->path.text, name.text).text);
        file->descriptor = -1;
        file->digest.bytes = (uint64_t)bytes;
        pskv_text_copy(file->digest.sha256, sizeof file->digest.sha256, sha256);
    }
    return sound;
}

static pskv_status take_manifest(pskv_checkpoint *checkpoint, json_t *manifest, pskv_error *error)
{
    json_int_t format, num_workers, num_parts, num_servers = 0;
    const char *created;
    json_t *files, *keys;
    json_error_t fault;
    if (json_unpack_ex(manifest, &fault, 0, "{s:I, s:s, s:I, s?I, s:I, s:o, s:o}", "format",
                       &format, "created", &created, "workers", &num_workers, "servers",
                       &num_servers, "parts", &num_parts, "files", &files, "keys", &keys) != 0)
        return pskv_fail(error, PSKV_ERR_DATA, "%s", pskv_quote(fault.text).text);
    if (format < 1 || num_workers < 1 || num_workers > PSKV_MAX_WORKERS || num_servers < 0 ||
        num_servers > PSKV_MAX_SERVERS || num_parts < 1 || num_parts > PSKV_MAX_PARTITIONS + 1 ||
        !json_is_array(keys))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "its format, workers, servers, parts or keys are wrong");
    pskv_text_copy(checkpoint->created, sizeof checkpoint->created, created);
    checkpoint->num_workers = (uint32_t)num_workers;
    checkpoint->num_servers = (uint32_t)num_servers;
    checkpoint->num_parts = (uint32_t)num_parts;
    if (!take_files(checkpoint, files))
        return pskv_fail(error, PSKV_ERR_DATA, "it lacks a file's size or checksum");
    checkpoint->format = (uint32_t)format;
    if (format == 1)
        pskv_format1_upgrade(keys);
    return take_keys(checkpoint, keys, error);
}

pskv_status pskv_manifest_read(pskv_checkpoint *checkpoint, pskv_error *error)
{
    pskv_path path = pskv_path_join(checkpoint->path.text, PSKV_MANIFEST);
    int descriptor;
    pskv_status status = pskv_saved_file_open(path.text, &descriptor, &(struct stat){0}, error);
    if (status != PSKV_OK)
        return status;
    /* The format comes before the checksum, which a later format may keep elsewhere. */
    json_error_t fault;
    json_t *manifest = json_load_file(path.text, JSON_REJECT_DUPLICATES, &fault);
    json_int_t format = json_integer_value(json_object_get(manifest, "format"));
    if (format > PSKV_CHECKPOINT_FORMAT)
        status = pskv_fail(error, PSKV_ERR_DATA,
                           "%s has format %lld, and pskv " PSKV_VERSION
                           " reads up to format %d: use a later pskv",
                           path.text, (long long)format, PSKV_CHECKPOINT_FORMAT);
    else
        status = check_own_sum(checkpoint, descriptor, path.text, error);
    close(descriptor);
    if (status == PSKV_OK && !manifest)
        status = pskv_fail(error, PSKV_ERR_DATA, "%s:%d: it is not JSON in UTF-8: %s", path.text,
                           fault.line, pskv_quote(fault.text).text);
    if (status == PSKV_OK && (status = take_manifest(checkpoint, manifest, error)) != PSKV_OK)
        pskv_error_prefix(error, "%s is not a checkpoint's manifest", path.text);
    json_decref(manifest);
    uint64_t most_open = pskv_saved_file_most_open();
    for (uint32_t i = 0; i <= checkpoint->num_parts && status == PSKV_OK; i++) {
        pskv_saved_file *file = &checkpoint->files[i];
        status = pskv_saved_file_open(file->path, &descriptor, &file->facts, error);
        if (status == PSKV_OK && i < most_open)
            file->descriptor = descriptor;
        else if (status == PSKV_OK)
            close(descriptor);
    }
    return status;
}
