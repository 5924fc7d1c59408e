/* The files of a checkpoint: written durably, with their checksums. Errors name the file. */
#pragma once

#include <limits.h>

#include "pskv.h"

/* The longest directory, which leaves room for the names of a checkpoint and its files. */
#define PSKV_MAX_DIRECTORY_BYTES 4000

typedef struct pskv_path {
    char text[PATH_MAX];
} pskv_path;

/* Too long a result names no file, so using it fails with a message. */
pskv_path pskv_path_join(const char *directory, const char *name);
/* From the root, and with no slash at its end. It need not exist, so links are not followed. */
pskv_path pskv_path_absolute(const char *path);

/* A file's size and checksum. */
typedef struct pskv_digest {
    uint64_t bytes;
    char sha256[65]; /* hexadecimal */
} pskv_digest;

typedef struct pskv_file pskv_file;

/* The file must not exist. */
pskv_status pskv_file_create(const char *path, pskv_file **file, pskv_error *error);
pskv_status pskv_file_write(pskv_file *file, const void *data, size_t size, pskv_error *error);
/* Frees `file`, which may be NULL. If `status` is PSKV_OK, first makes it durable and fills
 * `digest`, which may be NULL. Returns `status`, or else its own failure. */
pskv_status pskv_file_finish(pskv_file *file, pskv_status status, pskv_digest *digest,
                             pskv_error *error);
/* Creates, writes and finishes a file. */
pskv_status pskv_file_put(const char *path, const void *data, size_t size, pskv_digest *digest,
                          pskv_error *error);

/* Reads exactly `size` bytes. `path` is for the message. */
pskv_status pskv_file_read(int descriptor, const char *path, uint64_t offset, void *data,
                           size_t size, pskv_error *error);
/* Reads the whole file. */
pskv_status pskv_file_digest(int descriptor, const char *path, pskv_digest *digest,
                             pskv_error *error);
/* Fails with errno's cause, such as "cannot read PATH: Permission denied". */
pskv_status pskv_file_fail(const char *verb, const char *path, pskv_error *error);
