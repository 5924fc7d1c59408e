/* Where in a checkpoint's files a chunk's contents are. The worker that restores works that out.
 * It sends it to a server that sees the files, or else reads them itself. */
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "common/wire/load.h"

typedef struct pskv_source {
    pskv_load key; /* the PSKV_LOAD_KEY of the chunk */
    /* Then `key` has been given to each chunk already, and each gets its share of the rows. */
    bool is_for_all_chunks;
    bool has_values_only;
    uint64_t saved_ttl;
    /* As a checkpoint orders them. A table's are those of some saved chunks, from some layer on. */
    const pskv_saved_piece *pieces;
    size_t num_pieces;
    const pskv_saved_file *files; /* by a piece's `file` */
} pskv_source;

/* A file, by its name in `folder`. Reading allocates its path, and leaves it closed. */
void pskv_codec_saved_file(pskv_codec *codec, const char *folder, pskv_saved_file *file);

/* For one chunk. */
void pskv_source_write(pskv_codec *codec, const pskv_source *source);
/* Call pskv_source_free afterwards, also after a fault. */
void pskv_source_read(pskv_codec *codec, const char *folder, uint32_t num_partitions,
                      pskv_source *source);
void pskv_source_free(pskv_source *source);
