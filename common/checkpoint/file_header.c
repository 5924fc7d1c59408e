#include "common/checkpoint/file_header.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/checkpoint/json_walk.h"
#include "common/checkpoint/safetensors.h"

pskv_status pskv_file_header_refuse(const pskv_saved_file *file, const char *name,
                                    pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: tensor %s does not fit the manifest",
                     file->path, pskv_quote(name).text);
}

static bool locate(const pskv_saved_file *file, json_t *json, uint64_t data_start,
                   pskv_listed_tensor *tensor)
{
    json_int_t begin, end;
    if (json_unpack(json, "{s:s, s:[I, I]}", "dtype", &tensor->dtype, "data_offsets", &begin,
                    &end) != 0 ||
        begin < 0 || end < begin || data_start + (uint64_t)end > file->digest.bytes)
        return false;
    tensor->offset = data_start + (uint64_t)begin;
    tensor->bytes = (uint64_t)(end - begin);
    return true;
}

pskv_status pskv_file_header_visit(const pskv_saved_file *file,
                                   bool (*visit)(void *context, const pskv_listed_tensor *tensor),
                                   void *context, pskv_error *error)
{
    uint64_t size = 0;
    pskv_status status = pskv_saved_file_read(file, 0, &size, sizeof size, error);
    char *text = status == PSKV_OK && size < file->digest.bytes ? malloc(size + 1) : NULL;
    if (text)
        status = pskv_saved_file_read(file, sizeof size, text, size, error);
    pskv_json_walk walk = {.failed = true};
    if (text && status == PSKV_OK)
        walk = (pskv_json_walk){text, .end = text + size};
    pskv_json_walk_enter(&walk, '{');
    for (json_t *name; status == PSKV_OK && (name = pskv_json_walk_name(&walk));
         json_decref(name)) {
        pskv_listed_tensor tensor = {.name = json_string_value(name)};
        json_t *json = pskv_json_walk_value(&walk);
        if (json && strcmp(tensor.name, PSKV_SAFETENSORS_METADATA) != 0 &&
            !(locate(file, json, sizeof size + size, &tensor) && visit(context, &tensor)))
            status = pskv_file_header_refuse(file, tensor.name, error);
        json_decref(json);
    }
    if (status == PSKV_OK && !pskv_json_walk_is_done(&walk))
        status = pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: it has no safetensors header",
                           file->path);
    free(text);
    return status;
}
