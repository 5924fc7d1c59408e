#include "worker/cli/model_file.h"

#include <endian.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/text.h"
#include "worker/cli/output.h"

/* The caller frees the text. */
static char *list_classes(const pskv_schema *schema)
{
    json_t *list = json_array();
    for (size_t i = 0; i < schema->classes.count; i++) {
        const char *name = schema->sorted_classes[i]->name;
        json_array_append_new(list,
                              json_string(pskv_text_is_utf8(name) ? name : pskv_quote(name).text));
    }
    char *text = json_dumps(list, JSON_COMPACT);
    json_decref(list);
    return text;
}

/* The caller frees the text. */
static char *make_header(const pskv_parameter *tensors, size_t count, const pskv_schema *schema)
{
    char *classes = list_classes(schema);
    json_t *header = json_pack("{s{ss}}", "__metadata__", "classes", classes);
    free(classes);
    json_int_t begin = 0;
    for (const pskv_parameter *tensor = tensors; tensor < tensors + count; tensor++) {
        json_t *shape = json_array();
        for (uint32_t i = 0; i < tensor->ndim; i++)
            json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
        json_int_t end = begin + (json_int_t)(tensor->count * sizeof(float));
        json_object_set_new(
            header, tensor->key,
            json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets", begin, end));
        begin = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    json_decref(header);
    PSKV_ASSERT(text);
    return text;
}

pskv_status pskv_model_file_write(const char *path, const pskv_network *network,
                                  const pskv_schema *schema, pskv_error *error)
{
    pskv_parameter tensors[2 + 2 * PSKV_NETWORK_MAX_LAYERS] = {
        {"input.mean", 1, {schema->width}, schema->width, schema->mean, NULL},
        {"input.scale", 1, {schema->width}, schema->width, schema->scale, NULL},
    };
    size_t count = 2;
    for (size_t i = 0; i < network->num_layers; i++) {
        tensors[count++] = network->layers[i].weight;
        tensors[count++] = network->layers[i].bias;
    }
    FILE *file;
    pskv_status status = pskv_output_open(path, &file, error);
    if (status != PSKV_OK)
        return status;
    char *header = make_header(tensors, count, schema);
    size_t padded = (strlen(header) + 7) / 8 * 8;
    uint64_t length = htole64(padded);
    fwrite(&length, sizeof length, 1, file);
    fprintf(file, "%-*s", (int)padded, header);
    free(header);
    for (size_t i = 0; i < count; i++)
        fwrite(tensors[i].value, sizeof(float), tensors[i].count, file);
    return pskv_output_close(path, file, error);
}
