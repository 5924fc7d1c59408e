/* Reading one file of a checkpoint. It is kept open if it can be, so that a job that removes old
 * checkpoints cannot take it from the reader. Otherwise each read opens it, and checks that it is
 * still the same file. */
#pragma once

#include "common/base/file.h"

/* Tells a file from any other, and from itself after a change. Hosts that share it agree. */
typedef struct pskv_file_identity {
    uint64_t inode, bytes, changed_ns;
} pskv_file_identity;

typedef struct pskv_saved_file {
    char *path;
    int descriptor;              /* or -1 */
    pskv_file_identity identity; /* as it was first opened */
    pskv_digest digest;          /* as the manifest has it */
} pskv_saved_file;

/* Fails unless it is a regular file. The descriptor is the caller's. */
pskv_status pskv_saved_file_open(const char *path, int *descriptor, pskv_file_identity *identity,
                                 pskv_error *error);
/* How many files one reader may keep open, and leave the program enough descriptors. */
uint64_t pskv_saved_file_most_open(void);
pskv_status pskv_saved_file_read(const pskv_saved_file *file, uint64_t offset, void *data,
                                 size_t size, pskv_error *error);
/* Reads every byte against its checksum. */
pskv_status pskv_saved_file_verify(const pskv_saved_file *file, pskv_error *error);
