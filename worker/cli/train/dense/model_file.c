#include "worker/cli/train/dense/model_file.h"

#include <string.h>

#include "common/base/text.h"
#include "worker/cli/train/model_writer.h"

static json_t *list_classes(const pskv_schema *schema)
{
    json_t *list = json_array();
    for (size_t i = 0; i < schema->classes.count; i++) {
        const char *name = schema->sorted_classes[i]->name;
        json_array_append_new(list,
                              json_string(pskv_text_is_utf8(name) ? name : pskv_quote(name).text));
    }
    return list;
}

static pskv_model_tensor tensor_of(const pskv_parameter *parameter)
{
    pskv_model_tensor tensor =
        pskv_model_tensor_vector(parameter->key, parameter->value, parameter->count);
    tensor.ndim = parameter->ndim;
    memcpy(tensor.shape, parameter->shape, sizeof tensor.shape);
    return tensor;
}

pskv_status pskv_model_file_write(const char *path, const pskv_network *network,
                                  const pskv_schema *schema, pskv_error *error)
{
    const pskv_features *inputs = &schema->features;
    pskv_model_tensor tensors[2 + 2 * PSKV_NETWORK_MAX_LAYERS] = {
        pskv_model_tensor_vector("input.mean", inputs->mean, inputs->width),
        pskv_model_tensor_vector("input.scale", inputs->scale, inputs->width),
    };
    size_t count = 2;
    for (size_t i = 0; i < network->num_layers; i++) {
        tensors[count++] = tensor_of(&network->layers[i].weight);
        tensors[count++] = tensor_of(&network->layers[i].bias);
    }
    pskv_whole_file file;
    pskv_status status = pskv_whole_file_open(path, &file, error);
    if (status == PSKV_OK)
        status =
            pskv_model_writer_write(&file, tensors, count, "classes", list_classes(schema), error);
    return pskv_whole_file_close(&file, status, error);
}
