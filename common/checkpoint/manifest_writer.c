#include "common/checkpoint/manifest_writer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/safetensors.h"

static pskv_status write_workers(const pskv_manifest_writer *self, pskv_digest *digest,
                                 pskv_error *error)
{
    const pskv_workers_share *workers = &self->workers;
    const pskv_bytes *states = workers->states;
    uint32_t num_workers = workers->count;
    size_t num_residuals = self->num_compressed * num_workers;
    pskv_safetensors header = {0};
    pskv_lineage_write(workers->lineage, &header);
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        char name[16];
        snprintf(name, sizeof name, "%u", rank);
        if (states[rank].data)
            pskv_safetensors_add(&header, name, "U8", &states[rank].size, 1, states[rank].size);
    }
    for (size_t i = 0; i < num_residuals; i++) {
        const pskv_key_spec *spec = &self->compressed[i / num_workers];
        pskv_safetensors_add(&header, pskv_residual_name(spec->name, i % num_workers).text, "F32",
                             spec->shape, spec->ndim, spec->count * sizeof(float));
    }
    pskv_buffer *start = pskv_safetensors_finish(&header);
    pskv_file *file = NULL;
    pskv_status status =
        pskv_file_create(pskv_path_join(self->draft->text, PSKV_WORKERS_FILE).text, &file, error);
    if (status == PSKV_OK)
        status = pskv_file_write(file, start->data, start->size, error);
    for (uint32_t rank = 0; rank < num_workers && status == PSKV_OK; rank++)
        if (states[rank].data)
            status = pskv_file_write(file, states[rank].data, states[rank].size, error);
    for (size_t i = 0; i < num_residuals && status == PSKV_OK; i++)
        status = workers->fetch(workers->context, &self->compressed[i / num_workers],
                                i % num_workers, file, error);
    pskv_buffer_unref(start);
    return pskv_file_finish(file, status, digest, error);
}

static pskv_status put(const pskv_manifest_writer *self, const char *text, pskv_error *error)
{
    return pskv_file_write(self->file, text, strlen(text), error);
}

/* Takes over `json`. */
static pskv_status put_json(const pskv_manifest_writer *self, const char *before, json_t *json,
                            size_t flags, pskv_error *error)
{
    char *text = pskv_memory_must_have(json_dumps(json, flags));
    pskv_status status = put(self, before, error);
    if (status == PSKV_OK)
        status = put(self, text, error);
    free(text);
    json_decref(json);
    return status;
}

/* The format comes first, as it says how to read the keys. */
static pskv_status begin(pskv_manifest_writer *self, pskv_error *error)
{
    if (self->file)
        return PSKV_OK;
    char opening[64];
    snprintf(opening, sizeof opening, "{\n \"format\": %d,\n \"keys\": [", PSKV_CHECKPOINT_FORMAT);
    pskv_status status =
        pskv_file_create(pskv_path_join(self->draft->text, PSKV_MANIFEST).text, &self->file, error);
    return status != PSKV_OK ? status : put(self, opening, error);
}

pskv_status pskv_manifest_add_key(pskv_manifest_writer *self, const pskv_saved_key *key,
                                  pskv_error *error)
{
    pskv_status status = begin(self, error);
    if (status != PSKV_OK)
        return status;
    if (key->spec.coding.kind) {
        self->compressed = pskv_memory_grow(self->compressed, &self->compressed_capacity,
                                            self->num_compressed + 1, sizeof key->spec);
        self->compressed[self->num_compressed++] = pskv_key_copy(&key->spec);
    }
    return put_json(self, self->num_keys++ ? ",\n  " : "\n  ", pskv_saved_key_to_json(key), 0,
                    error);
}

void pskv_manifest_add_file(pskv_manifest_writer *self, const char *name, const pskv_digest *digest)
{
    self->files = self->files ? self->files : json_object();
    json_object_set_new(
        self->files, name,
        json_pack("{s:I, s:s}", "bytes", (json_int_t)digest->bytes, "sha256", digest->sha256));
}

static json_t *id_to_json(uint64_t id)
{
    return json_sprintf("%016" PRIx64, id);
}

static pskv_status write_rest(pskv_manifest_writer *self, pskv_error *error)
{
    pskv_digest digest;
    pskv_status status = begin(self, error);
    if (status != PSKV_OK || (status = write_workers(self, &digest, error)) != PSKV_OK)
        return status;
    pskv_manifest_add_file(self, PSKV_WORKERS_FILE, &digest);
    json_t *since = json_array();
    for (uint32_t i = 0; i < self->chain.num_changes; i++)
        json_array_append_new(since, id_to_json(self->chain.since[i]));
    char created[32];
    time_t now = time(NULL);
    strftime(created, sizeof created, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &(struct tm){0}));
    json_t *rest =
        json_pack("{s:s, s:s, s:i, s:i, s:i, s:o, s:o, s:O}", "pskv", PSKV_VERSION, "created",
                  created, "workers", (int)self->workers.count, "servers", (int)self->num_servers,
                  "parts", (int)self->num_parts, "id", id_to_json(self->chain.id), "changes_since",
                  since, "files", self->files);
    status = put_json(self, "\n ],", rest, JSON_INDENT(1) | JSON_EMBED, error);
    return status != PSKV_OK ? status : put(self, "}\n", error);
}

pskv_status pskv_manifest_finish(pskv_manifest_writer *self, pskv_status status, pskv_error *error)
{
    pskv_digest digest;
    if (status == PSKV_OK)
        status = write_rest(self, error);
    status = pskv_file_finish(self->file, status, &digest, error);
    for (size_t i = 0; i < self->num_compressed; i++)
        pskv_key_clear(&self->compressed[i]);
    free(self->compressed);
    json_decref(self->files);
    if (status != PSKV_OK)
        return status;
    pskv_phrase line;
    snprintf(line.text, sizeof line.text, PSKV_MANIFEST_SUM_LINE, digest.sha256);
    return pskv_file_put(pskv_path_join(self->draft->text, PSKV_MANIFEST_SUM).text, line.text,
                         strlen(line.text), NULL, error);
}
