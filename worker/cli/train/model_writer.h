/* A trained model's file: whether it can be written, and writing one from tensors in memory. It is
 * a safetensors file, and replaces an older one only when it is whole. */
#pragma once

#include <jansson.h>

#include "worker/cli/common/whole_file.h"
#include "worker/cli/train/flags.h"

typedef struct pskv_model_tensor {
    const char *name;
    const char *dtype; /* as safetensors names it */
    uint32_t ndim;
    uint64_t shape[2], bytes;
    const void *values;
} pskv_model_tensor;

/* A float32 tensor of one dimension. */
pskv_model_tensor pskv_model_tensor_vector(const char *name, const float *values, uint64_t count);

/* Whether --output could be written, so that a mistake shows before the training. */
pskv_status pskv_model_writer_check(const pskv_train_flags *flags, pskv_error *error);

/* Writes the header, and the tensors in their order. Takes over `metadata`, which may be NULL. */
pskv_status pskv_model_writer_write(pskv_whole_file *file, const pskv_model_tensor *tensors,
                                    size_t count, const char *metadata_name, json_t *metadata,
                                    pskv_error *error);
