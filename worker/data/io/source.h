/* A file's content through a buffer: gzip is inflated, and UTF-16 becomes UTF-8. Offsets count
 * that content. It uses no file offset of the kernel's, which a fork would share. */
#pragma once

#include <stdbool.h>

#include "worker/data/io/byte_vector.h"

/* The longest record of any format. */
#define PSKV_MAX_RECORD_BYTES ((size_t)1 << 29)

/* A file as it was when it was listed. Whoever holds it owns `path`. */
typedef struct pskv_stored {
    char *path;
    uint64_t size;
    int64_t modified_ns;
    int64_t changed_ns; /* its ctime, which no edit can set back */
} pskv_stored;

/* Refuses anything but a regular file. */
pskv_status pskv_stored_find(const char *path, pskv_stored *stored, pskv_error *error);
/* Mixes the file's size and a sample of its bytes (all of them, up to 1 MiB) into `hash`. */
pskv_status pskv_stored_hash(const pskv_stored *stored, uint64_t *hash, pskv_error *error);

/* Start from zeroes. */
typedef struct pskv_source {
    const char *at, *end; /* bytes not yet consumed; the caller advances `at` */
    bool ended;           /* nothing follows `end` */
    bool lacks_carriage;  /* it is known that no byte read so far is a CR */
    uint64_t end_offset;
    uint64_t horizon;          /* a hint: read little past this offset; 0 is none */
    const pskv_stored *stored; /* borrowed; NULL while closed */
    int fd;
    uint64_t stored_offset;
    struct pskv_inflater *inflater;
    struct pskv_transcoder *transcoder;
    pskv_byte_vector buffer;
} pskv_source;

/* Closes whatever was open. Fails if the file is not as it was listed. */
pskv_status pskv_source_open(pskv_source *source, const pskv_stored *stored, pskv_error *error);
void pskv_source_close(pskv_source *source);

/* An encoded source seeks by decoding all that comes before. */
static inline bool pskv_source_is_encoded(const pskv_source *source)
{
    return source->inflater || source->transcoder;
}

static inline size_t pskv_source_available(const pskv_source *source)
{
    return (size_t)(source->end - source->at);
}

static inline uint64_t pskv_source_offset(const pskv_source *source)
{
    return source->end_offset - pskv_source_available(source);
}

/* Reads until `size` bytes are available or the content has ended. The bytes may move. */
pskv_status pskv_source_need(pskv_source *source, size_t size, pskv_error *error);
/* Stops at the end of the content, if that comes first. */
pskv_status pskv_source_seek(pskv_source *source, uint64_t offset, pskv_error *error);
