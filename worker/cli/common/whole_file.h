/* Writing a file that replaces an older one only when it is whole. The bytes go to a draft beside
 * it, which is then renamed. A pipe, a device or a mount point is written directly. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#include "pskv.h"

typedef struct pskv_whole_file {
    FILE *stream;
    const char *path;          /* borrowed */
    char target[PATH_MAX];     /* the path, with its links followed */
    char draft[PATH_MAX + 32]; /* empty if there is none */
} pskv_whole_file;

/* If not, opening the file already empties it. */
bool pskv_whole_file_needs_draft(const char *path);
/* Close the file whether or not this succeeds. */
pskv_status pskv_whole_file_open(const char *path, pskv_whole_file *file, pskv_error *error);
pskv_status pskv_whole_file_write(pskv_whole_file *file, const void *data, size_t size,
                                  pskv_error *error);
/* If `status` is PSKV_OK, syncs the draft to disk and renames it; otherwise removes it. Returns
 * `status`, or else its own failure. */
pskv_status pskv_whole_file_close(pskv_whole_file *file, pskv_status status, pskv_error *error);

/* Fails if `path` needs a draft and none can be made. Changes nothing. */
pskv_status pskv_whole_file_check(const char *path, pskv_error *error);
