#include "worker/data/io/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/error.h"

/* Prefers /var/tmp, because /tmp is often in memory, which the spool is meant to spare. */
static const char *directory(void)
{
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen ? chosen : access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

static pskv_status file_failed(pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_SYSTEM,
                     "cannot shuffle through a temporary file in %s: %s: set TMPDIR to a directory "
                     "with room for this shard",
                     directory(), strerror(errno));
}

static pskv_status flush(pskv_spool *spool, pskv_error *error)
{
    if (!spool->has_file) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/pskv-shuffle-XXXXXX", directory());
        if ((spool->fd = mkostemp(path, O_CLOEXEC)) < 0)
            return file_failed(error);
        unlink(path);
        spool->has_file = true;
    }
    for (size_t done = 0; done < spool->tail.size;) {
        ssize_t written =
            write(spool->fd, (char *)spool->tail.data + done, spool->tail.size - done);
        if (written < 0 && errno != EINTR)
            return file_failed(error);
        done += written < 0 ? 0 : (size_t)written;
    }
    spool->file_bytes += spool->tail.size;
    spool->tail.size = 0;
    return PSKV_OK;
}

pskv_status pskv_spool_add(pskv_spool *spool, const pskv_byte_vector *block, pskv_error *error)
{
    uint64_t end = spool->file_bytes + spool->tail.size + block->size;
    pskv_status status = pskv_byte_vector_add(&spool->tail, block->data, block->size, error);
    if (status == PSKV_OK)
        status = pskv_byte_vector_add(&spool->ends, &end, sizeof end, error);
    return status == PSKV_OK && spool->tail.size > spool->memory_bytes ? flush(spool, error)
                                                                       : status;
}

pskv_status pskv_spool_read(const pskv_spool *spool, uint64_t index, pskv_byte_vector *to,
                            pskv_error *error)
{
    const uint64_t *ends = spool->ends.data;
    uint64_t begin = index ? ends[index - 1] : 0, size = ends[index] - begin;
    if (begin >= spool->file_bytes)
        return pskv_byte_vector_add(to, (char *)spool->tail.data + (begin - spool->file_bytes),
                                    size, error);
    char *room = pskv_byte_vector_extend(to, size, error);
    if (!room)
        return PSKV_ERR_MEMORY;
    for (size_t done = 0; done < size;) {
        errno = EIO; /* for a file that ends early */
        ssize_t got = pread(spool->fd, room + done, size - done, (off_t)(begin + done));
        if (got <= 0 && errno != EINTR)
            return file_failed(error);
        done += got < 0 ? 0 : (size_t)got;
    }
    return PSKV_OK;
}

void pskv_spool_free(pskv_spool *spool)
{
    if (spool->has_file)
        close(spool->fd);
    pskv_byte_vector_free(&spool->ends);
    pskv_byte_vector_free(&spool->tail);
    *spool = (pskv_spool){0};
}
