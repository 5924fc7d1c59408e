/* A directory of numbered checkpoints. Each is written under a hidden name and then renamed, so a
 * reader sees it whole or not at all. One job saves to a directory at a time. */
#pragma once

#include <stdbool.h>

#include "common/checkpoint/file.h"

#define PSKV_MANIFEST "manifest.json"
#define PSKV_MANIFEST_SUM "manifest.json.sha256"
#define PSKV_WORKERS_FILE "workers.safetensors"
/* A file in a draft by which a server knows that it sees the same directory. */
#define PSKV_DRAFT_MARK "writing"

/* Creates `directory` if need be, clears away drafts that were left unfinished, and makes a new one
 * with its mark. The path of the draft is absolute, and no other has had it. */
pskv_status pskv_draft_begin(const char *directory, pskv_path *draft, pskv_error *error);
/* Makes the draft the newest checkpoint, and removes all but the newest `keep`. */
pskv_status pskv_draft_commit(const pskv_path *draft, uint32_t keep, pskv_error *error);
void pskv_draft_abandon(const pskv_path *draft);

/* `path` itself if it is a checkpoint, or else the newest in it. `*found` is false, and that is no
 * failure, if there is none or the directory does not exist; with `found` NULL it is one. */
pskv_status pskv_directory_newest(const char *path, pskv_path *checkpoint, bool *found,
                                  pskv_error *error);
/* Adds to the failure of opening `checkpoint` that there is one before it, if there is. */
void pskv_directory_suggest_older(const pskv_path *checkpoint, pskv_error *error);
