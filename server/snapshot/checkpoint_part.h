/* A partition's part of a checkpoint: a safetensors file that exists only as a list of the stores
 * that have its bytes, so that saving copies nothing. No store may change while it is read. */
#pragma once

#include "common/base/file.h"
#include "server/partition/keys.h"

typedef struct pskv_checkpoint_part pskv_checkpoint_part;

pskv_checkpoint_part *pskv_part_new(const pskv_keys *keys);
/* Accepts NULL. */
void pskv_part_free(pskv_checkpoint_part *part);

uint64_t pskv_part_header_bytes(const pskv_checkpoint_part *part);
uint64_t pskv_part_bytes(const pskv_checkpoint_part *part);
/* The range must lie within the part. */
void pskv_part_read(const pskv_checkpoint_part *part, uint64_t offset, size_t size, uint8_t *to);
/* Writes the file into a draft. Where this host does not see the draft, it does nothing, and leaves
 * `digest` with no bytes. */
pskv_status pskv_part_write(const pskv_checkpoint_part *part, const char *draft,
                            pskv_digest *digest, pskv_error *error);
