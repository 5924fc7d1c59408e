#include "worker/data/io/source.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"

enum {
    MIN_READ_BYTES = 512,
    MAX_READ_BYTES = 128 << 10,
    DECODER_BYTES = 32 << 10
};

struct pskv_inflater {
    z_stream stream;
    bool between_members;
    unsigned char input[DECODER_BYTES];
};

struct pskv_transcoder {
    iconv_t converter;
    size_t held;
    char input[DECODER_BYTES];
};

static pskv_status cannot_read(const char *path, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot read %s: %s", path, strerror(errno));
}

static pskv_status changed(const pskv_stored *stored, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s has changed since the reader was opened: open it again", stored->path);
}

static int64_t in_ns(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

pskv_status pskv_stored_find(const char *path, pskv_stored *stored, pskv_error *error)
{
    struct stat facts;
    if (stat(path, &facts) != 0)
        return cannot_read(path, error);
    if (!S_ISREG(facts.st_mode))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is not a regular file, so it cannot be shared out: save it to one",
                         path);
    *stored = (pskv_stored){pskv_memory_string(path), (uint64_t)facts.st_size, in_ns(facts.st_mtim),
                            in_ns(facts.st_ctim)};
    return PSKV_OK;
}

static pskv_status open_stored(pskv_source *source, const pskv_stored *stored, pskv_error *error)
{
    int fd = open(stored->path, O_RDONLY | O_CLOEXEC);
    *source = (pskv_source){.lacks_carriage = true, .stored = stored, .fd = fd};
    struct stat facts;
    if (fd < 0 || fstat(fd, &facts) != 0)
        return cannot_read(stored->path, error);
    if ((uint64_t)facts.st_size != stored->size || in_ns(facts.st_mtim) != stored->modified_ns)
        return changed(stored, error);
    return PSKV_OK;
}

/* read_stored, read_inflated and read_content each set `*size` to the bytes that they gave, which
 * is 0 only at the end. */
static pskv_status read_stored(pskv_source *source, void *to, size_t *size, pskv_error *error)
{
    *size = PSKV_MIN(*size, source->stored->size - source->stored_offset);
    for (size_t done = 0; done < *size;) {
        ssize_t got =
            pread(source->fd, (char *)to + done, *size - done, (off_t)source->stored_offset);
        if (got < 0 && errno == EINTR)
            continue;
        if (got <= 0)
            return got ? cannot_read(source->stored->path, error) : changed(source->stored, error);
        done += (size_t)got;
        source->stored_offset += (uint64_t)got;
    }
    return PSKV_OK;
}

static pskv_status bad_gzip(const pskv_source *source, const char *cause, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA, "%s: offset %" PRIu64 ": damaged gzip data: %s",
                     source->stored->path,
                     source->stored_offset - source->inflater->stream.avail_in, cause);
}

static pskv_status read_inflated(pskv_source *source, void *to, size_t *size, pskv_error *error)
{
    struct pskv_inflater *inflater = source->inflater;
    if (!inflater)
        return read_stored(source, to, size, error);
    z_stream *stream = &inflater->stream;
    stream->next_out = to;
    stream->avail_out = (uInt)*size;
    while (stream->avail_out == *size) {
        if (stream->avail_in == 0) {
            size_t got = sizeof inflater->input;
            pskv_status status = read_stored(source, inflater->input, &got, error);
            if (status != PSKV_OK)
                return status;
            stream->next_in = inflater->input;
            stream->avail_in = (uInt)got;
        }
        if (inflater->between_members && stream->avail_in == 0)
            break;
        if (inflater->between_members && *stream->next_in == 0) { /* padding, as tar leaves */
            stream->next_in++;
            stream->avail_in--;
            continue;
        }
        if (inflater->between_members)
            inflateReset(stream);
        int result = inflate(stream, Z_NO_FLUSH);
        inflater->between_members = result == Z_STREAM_END;
        if (result == Z_BUF_ERROR)
            return bad_gzip(source, "the file is cut short", error);
        if (result != Z_OK && result != Z_STREAM_END)
            return bad_gzip(source, stream->msg ? stream->msg : zError(result), error);
    }
    *size -= stream->avail_out;
    return PSKV_OK;
}

static pskv_status read_content(pskv_source *source, char *to, size_t *size, pskv_error *error)
{
    struct pskv_transcoder *t = source->transcoder;
    if (!t)
        return read_inflated(source, to, size, error);
    size_t room = *size;
    while (room == *size) {
        size_t got = sizeof t->input - t->held;
        pskv_status status = got ? read_inflated(source, t->input + t->held, &got, error) : PSKV_OK;
        if (status != PSKV_OK)
            return status;
        if ((t->held += got) == 0)
            break;
        char *from = t->input;
        bool stuck = iconv(t->converter, &from, &t->held, &to, &room) == (size_t)-1 &&
                     room == *size && (errno == EILSEQ || got == 0);
        if (stuck)
            return pskv_fail(error, PSKV_ERR_DATA,
                             "%s: offset %" PRIu64 ": damaged UTF-16: save the file as UTF-8",
                             source->stored->path, source->end_offset);
        memmove(t->input, from, t->held);
    }
    *size -= room;
    return PSKV_OK;
}

static void empty_buffer(pskv_source *source, uint64_t offset)
{
    source->at = source->end = source->buffer.data;
    source->end_offset = source->stored_offset = offset;
    source->ended = false;
}

/* How much to read: up to the horizon, and past it at most as much again as a long record has
 * needed so far. */
static size_t read_size(const pskv_source *source, size_t missing)
{
    if (!source->horizon || pskv_source_is_encoded(source))
        return MAX_READ_BYTES;
    uint64_t ahead = source->horizon - PSKV_MIN(source->horizon, source->end_offset);
    uint64_t wanted = PSKV_MAX(PSKV_MAX(ahead, missing), pskv_source_available(source));
    return PSKV_MIN(wanted + MIN_READ_BYTES, (uint64_t)MAX_READ_BYTES);
}

pskv_status pskv_source_need(pskv_source *source, size_t size, pskv_error *error)
{
    pskv_byte_vector *buffer = &source->buffer;
    while (pskv_source_available(source) < size && !source->ended) {
        buffer->size = pskv_source_available(source);
        size_t more = read_size(source, size - buffer->size);
        if (source->at != buffer->data)
            memmove(buffer->data, source->at, buffer->size);
        pskv_status status = pskv_byte_vector_reserve(buffer, more, error);
        source->at = buffer->data;
        source->end = source->at + buffer->size;
        if (status == PSKV_OK)
            status = read_content(source, (char *)buffer->data + buffer->size, &more, error);
        if (status != PSKV_OK)
            return status;
        source->lacks_carriage = source->lacks_carriage && !memchr(source->end, '\r', more);
        source->end += more;
        source->end_offset += more;
        source->ended = more == 0;
    }
    return PSKV_OK;
}

static void rewind_source(pskv_source *source)
{
    empty_buffer(source, 0);
    if (source->inflater) {
        inflateReset(&source->inflater->stream);
        source->inflater->stream.avail_in = 0;
        source->inflater->between_members = false;
    }
    if (source->transcoder)
        source->transcoder->held = 0;
}

pskv_status pskv_source_seek(pskv_source *source, uint64_t offset, pskv_error *error)
{
    uint64_t buffered = (uint64_t)(source->end - (const char *)source->buffer.data);
    bool behind = offset < source->end_offset - buffered;
    if (!pskv_source_is_encoded(source) && (behind || offset > source->end_offset)) {
        empty_buffer(source, PSKV_MIN(offset, source->stored->size));
        return PSKV_OK;
    }
    if (behind)
        rewind_source(source);
    while (source->end_offset < offset && !source->ended) {
        source->at = source->end;
        pskv_status status = pskv_source_need(source, 1, error);
        if (status != PSKV_OK)
            return status;
    }
    source->at = source->end - (source->end_offset - PSKV_MIN(offset, source->end_offset));
    return PSKV_OK;
}

static bool starts_with(const pskv_source *source, const char *two_bytes)
{
    return pskv_source_available(source) >= 2 && memcmp(source->at, two_bytes, 2) == 0;
}

static pskv_status start_inflating(pskv_source *source, pskv_error *error)
{
    source->inflater = pskv_memory_new(1, sizeof *source->inflater);
    if (inflateInit2(&source->inflater->stream, 16 + MAX_WBITS) != Z_OK)
        return pskv_fail(error, PSKV_ERR_MEMORY, "%s: cannot start zlib", source->stored->path);
    rewind_source(source);
    return pskv_source_need(source, 2, error);
}

static pskv_status start_transcoding(pskv_source *source, const char *encoding, pskv_error *error)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return pskv_fail(error, PSKV_ERR_SYSTEM, "%s: cannot convert %s here: save it as UTF-8",
                         source->stored->path, encoding);
    source->transcoder = pskv_memory_new(1, sizeof *source->transcoder);
    source->transcoder->converter = converter;
    rewind_source(source);
    return PSKV_OK;
}

pskv_status pskv_source_open(pskv_source *source, const pskv_stored *stored, pskv_error *error)
{
    pskv_source_close(source);
    pskv_status status = open_stored(source, stored, error);
    if (status == PSKV_OK)
        status = pskv_byte_vector_reserve(&source->buffer, MIN_READ_BYTES, error);
    empty_buffer(source, 0);
    source->horizon = 2;
    if (status == PSKV_OK)
        status = pskv_source_need(source, 2, error);
    source->horizon = 0;
    if (status == PSKV_OK && starts_with(source, "\x1f\x8b"))
        status = start_inflating(source, error);
    if (status == PSKV_OK && (starts_with(source, "\xff\xfe") || starts_with(source, "\xfe\xff")))
        status = start_transcoding(source, *source->at == '\xff' ? "UTF-16LE" : "UTF-16BE", error);
    if (status != PSKV_OK)
        pskv_source_close(source);
    return status;
}

void pskv_source_close(pskv_source *source)
{
    if (source->transcoder)
        iconv_close(source->transcoder->converter);
    free(source->transcoder);
    if (source->inflater)
        inflateEnd(&source->inflater->stream);
    free(source->inflater);
    pskv_byte_vector_free(&source->buffer);
    if (source->stored && source->fd >= 0)
        close(source->fd);
    *source = (pskv_source){0};
}

pskv_status pskv_stored_hash(const pskv_stored *stored, uint64_t *hash, pskv_error *error)
{
    char sample[4096];
    uint64_t samples = stored->size <= (1 << 20) ? stored->size / sizeof sample + 1 : 32;
    uint64_t last = stored->size - PSKV_MIN(stored->size, sizeof sample);
    pskv_source source = {0};
    pskv_status status = open_stored(&source, stored, error);
    *hash = pskv_mix(*hash ^ stored->size);
    for (uint64_t i = 0; i <= samples && status == PSKV_OK; i++) {
        size_t size = sizeof sample;
        source.stored_offset = last * i / samples;
        status = read_stored(&source, sample, &size, error);
        if (status == PSKV_OK)
            *hash = pskv_mix(*hash ^ pskv_hash(sample, size));
    }
    pskv_source_close(&source);
    return status;
}
