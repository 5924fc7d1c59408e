/* A partition's part of a checkpoint: a safetensors file that exists only as a list of where its
 * bytes lie in memory, so that saving copies nothing. The keys must not change while it lives. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/file.h"
#include "server/partition/partition.h"

typedef struct pskv_image pskv_image;

pskv_image *pskv_image_new(const pskv_partition *partition);
/* Accepts NULL. */
void pskv_image_free(pskv_image *image);

uint64_t pskv_image_header_bytes(const pskv_image *image);
uint64_t pskv_image_bytes(const pskv_image *image);
/* The range must lie within the image. */
void pskv_image_read(const pskv_image *image, uint64_t offset, size_t size, uint8_t *to);

/* Writes the file into a draft, and so belongs in a task. Where this host does not see the draft,
 * it does nothing, and leaves `digest` with no bytes. */
pskv_status pskv_image_write(const pskv_image *image, const char *draft, pskv_digest *digest,
                             pskv_error *error);

/* The arguments and results of that, for a task. */
typedef struct pskv_image_job {
    const pskv_image *image;
    pskv_path draft;
    pskv_digest digest;
    pskv_error outcome;
} pskv_image_job;
