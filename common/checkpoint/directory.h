/* A directory of numbered checkpoints. Each is written under a hidden name and then renamed, so a
 * reader sees it whole or not at all. claim.h keeps a directory to one job. */
#pragma once

#include <stdbool.h>

#include "common/base/file.h"

#define PSKV_MANIFEST "manifest.json"
#define PSKV_MANIFEST_SUM "manifest.json.sha256"
#define PSKV_MANIFEST_SUM_LINE "%s  " PSKV_MANIFEST "\n" /* as sha256sum writes it */
#define PSKV_WORKERS_FILE "workers.safetensors"
/* A file in a draft by which a server knows that it sees the same directory. */
#define PSKV_DRAFT_MARK "writing"

/* Creates `directory` if need be, and makes a draft in it, with its mark. The path of the draft is
 * absolute, and no other has had it. */
pskv_status pskv_draft_begin(const char *directory, pskv_path *draft, pskv_error *error);
/* Makes the draft the newest checkpoint. */
pskv_status pskv_draft_commit(const pskv_path *draft, pskv_error *error);
void pskv_draft_abandon(const pskv_path *draft);

/* Creates `directory` if need be, and refuses one that is itself a checkpoint. */
pskv_status pskv_directory_make(const char *directory, pskv_path *absolute, pskv_error *error);
/* Removes drafts that were left unfinished. Only for the job that has claimed the directory. */
void pskv_directory_clear_drafts(const char *directory);
/* Calls `visit` with the path of each entry whose name starts with `prefix`. A directory that does
 * not exist has none. */
pskv_status pskv_directory_visit(const char *directory, const char *prefix,
                                 void (*visit)(const char *path, void *context), void *context,
                                 pskv_error *error);

/* The numbers of a directory's checkpoints, newest first. */
typedef struct pskv_numbers {
    uint64_t *list; /* the caller frees it, also after a failure */
    size_t count, capacity;
} pskv_numbers;

pskv_status pskv_directory_list(const char *directory, pskv_numbers *numbers, pskv_error *error);
pskv_path pskv_checkpoint_path(const char *directory, uint64_t number);
/* Removes a checkpoint or a draft from `directory`. */
void pskv_directory_discard(const char *directory, const char *path);
/* The number of the newest checkpoint, or 0. */
pskv_status pskv_directory_highest(const char *directory, uint64_t *highest, pskv_error *error);

/* `path` itself if it is a checkpoint, or else the newest in it. `*found` is false, and that is no
 * failure, if there is none or the directory does not exist; with `found` NULL it is one. */
pskv_status pskv_directory_newest(const char *path, pskv_path *checkpoint, bool *found,
                                  pskv_error *error);
/* Adds to the failure of opening `checkpoint` which one before it may be sound, if any. */
void pskv_directory_suggest_older(const pskv_path *checkpoint, pskv_error *error);
/* For a path as the user gave it. */
pskv_status pskv_directory_refuse_url(const char *path, pskv_error *error);
