#include "worker/cli/train/dense/model_file.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/checkpoint/safetensors.h"
#include "worker/cli/train/output.h"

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

static pskv_buffer *make_header(const pskv_parameter *tensors, size_t count,
                                const pskv_schema *schema)
{
    pskv_safetensors header = {0};
    char *classes = list_classes(schema);
    pskv_safetensors_add_metadata(&header, "classes", classes);
    free(classes);
    for (const pskv_parameter *tensor = tensors; tensor < tensors + count; tensor++)
        pskv_safetensors_add(&header, tensor->key, "F32", tensor->shape, tensor->ndim,
                             tensor->count * sizeof(float));
    return pskv_safetensors_finish(&header);
}

pskv_status pskv_model_file_write(const char *path, const pskv_network *network,
                                  const pskv_schema *schema, pskv_error *error)
{
    const pskv_features *inputs = &schema->features;
    pskv_parameter tensors[2 + 2 * PSKV_NETWORK_MAX_LAYERS] = {
        {"input.mean", 1, {inputs->width}, inputs->width, inputs->mean, NULL},
        {"input.scale", 1, {inputs->width}, inputs->width, inputs->scale, NULL},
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
    pskv_buffer *header = make_header(tensors, count, schema);
    fwrite(header->data, 1, header->size, file);
    pskv_buffer_unref(header);
    for (size_t i = 0; i < count; i++)
        fwrite(tensors[i].value, sizeof(float), tensors[i].count, file);
    return pskv_output_close(path, file, error);
}
