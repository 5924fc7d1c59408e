#include "worker/cli/train/model_writer.h"

#include <stdlib.h>

#include "common/checkpoint/safetensors.h"
#include "worker/cli/train/output.h"

pskv_model_tensor pskv_model_tensor_vector(const char *name, const float *values, uint64_t count)
{
    return (pskv_model_tensor){name, "F32", 1, {count}, count * sizeof *values, values};
}

pskv_status pskv_model_writer_check(const pskv_train_flags *flags, pskv_error *error)
{
    pskv_status status = pskv_output_check(flags->output, flags, error);
    return status == PSKV_OK ? pskv_whole_file_check(flags->output, error) : status;
}

pskv_status pskv_model_writer_write(pskv_whole_file *file, const pskv_model_tensor *tensors,
                                    size_t count, const char *metadata_name, json_t *metadata,
                                    pskv_error *error)
{
    pskv_safetensors header = {0};
    if (metadata) {
        char *text = json_dumps(metadata, JSON_COMPACT);
        pskv_safetensors_add_metadata(&header, metadata_name, text);
        free(text);
        json_decref(metadata);
    }
    for (const pskv_model_tensor *each = tensors; each < tensors + count; each++)
        pskv_safetensors_add(&header, each->name, each->dtype, each->shape, each->ndim,
                             each->bytes);
    pskv_buffer *start = pskv_safetensors_finish(&header);
    pskv_status status = pskv_whole_file_write(file, start->data, start->size, error);
    pskv_buffer_unref(start);
    for (size_t i = 0; i < count && status == PSKV_OK; i++)
        status = pskv_whole_file_write(file, tensors[i].values, tensors[i].bytes, error);
    return status;
}
