/* The tensors that the header of a checkpoint's file lists. */
#pragma once

#include <stdbool.h>

#include "common/checkpoint/saved_file.h"

typedef struct pskv_listed_tensor {
    const char *name, *dtype;
    uint64_t offset, bytes; /* within the file */
} pskv_listed_tensor;

/* Calls `visit` with each, and fails if it returns false: the tensor does not fit the manifest. */
pskv_status pskv_file_header_visit(const pskv_saved_file *file,
                                   bool (*visit)(void *context, const pskv_listed_tensor *tensor),
                                   void *context, pskv_error *error);
pskv_status pskv_file_header_refuse(const pskv_saved_file *file, const char *name,
                                    pskv_error *error);
