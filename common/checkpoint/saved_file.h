/* Reading one file of a checkpoint. It is kept open if it can be, so that a job that removes old
 * checkpoints cannot take it from the reader. Otherwise each read opens it, and checks that it is
 * still the same file. */
#pragma once

#include <sys/stat.h>

#include "common/base/file.h"

typedef struct pskv_saved_file {
    char *path;
    int descriptor;     /* or -1 */
    struct stat facts;  /* as it was first opened */
    pskv_digest digest; /* as the manifest has it */
} pskv_saved_file;

/* Fails unless it is a regular file. The descriptor is the caller's. */
pskv_status pskv_saved_file_open(const char *path, int *descriptor, struct stat *facts,
                                 pskv_error *error);
/* How many files one reader may keep open, and leave the program enough descriptors. */
uint64_t pskv_saved_file_most_open(void);
pskv_status pskv_saved_file_read(const pskv_saved_file *file, uint64_t offset, void *data,
                                 size_t size, pskv_error *error);
pskv_status pskv_saved_file_digest(const pskv_saved_file *file, pskv_digest *digest,
                                   pskv_error *error);
