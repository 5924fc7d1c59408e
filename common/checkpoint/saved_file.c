#include "common/checkpoint/saved_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"

pskv_status pskv_saved_file_open(const char *path, int *descriptor, pskv_file_identity *identity,
                                 pskv_error *error)
{
    /* O_NONBLOCK, so that a pipe in the file's place cannot hang the open. */
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*descriptor < 0 && errno == ENOENT)
        return pskv_fail(error, PSKV_ERR_DATA, "%s is missing", path);
    if (*descriptor < 0)
        return pskv_file_fail("read", path, error);
    struct stat facts;
    if (fstat(*descriptor, &facts) == 0 && S_ISREG(facts.st_mode)) {
        *identity = (pskv_file_identity){facts.st_ino, (uint64_t)facts.st_size,
                                         (uint64_t)facts.st_mtim.tv_sec * 1000000000 +
                                             (uint64_t)facts.st_mtim.tv_nsec};
        return PSKV_OK;
    }
    close(*descriptor);
    *descriptor = -1;
    return pskv_fail(error, PSKV_ERR_DATA, "%s is not a regular file", path);
}

uint64_t pskv_saved_file_most_open(void)
{
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) == 0 ? files.rlim_cur / 4 : 0;
}

/* Call end_use afterwards, also on failure. */
static pskv_status begin_use(const pskv_saved_file *file, int *descriptor, pskv_error *error)
{
    *descriptor = file->descriptor;
    if (*descriptor >= 0)
        return PSKV_OK;
    pskv_file_identity identity = {0};
    pskv_status status = pskv_saved_file_open(file->path, descriptor, &identity, error);
    if (status == PSKV_ERR_DATA ||
        (status == PSKV_OK && memcmp(&identity, &file->identity, sizeof identity) != 0))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s was removed or changed while it was being read: try again, or raise "
                         "ulimit -n so that it can be kept open",
                         file->path);
    return status;
}

static pskv_status end_use(const pskv_saved_file *file, int descriptor, pskv_status status)
{
    if (descriptor != file->descriptor)
        close(descriptor);
    return status;
}

pskv_status pskv_saved_file_read(const pskv_saved_file *file, uint64_t offset, void *data,
                                 size_t size, pskv_error *error)
{
    int descriptor;
    pskv_status status = begin_use(file, &descriptor, error);
    if (status == PSKV_OK)
        status = pskv_file_read(descriptor, file->path, offset, data, size, error);
    return end_use(file, descriptor, status);
}

pskv_status pskv_saved_file_verify(const pskv_saved_file *file, pskv_error *error)
{
    int descriptor;
    pskv_digest digest;
    pskv_status status = begin_use(file, &descriptor, error);
    if (status == PSKV_OK)
        status = pskv_file_digest(descriptor, file->path, &digest, error);
    if (status == PSKV_OK && strcmp(digest.sha256, file->digest.sha256) != 0)
        status = pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: it does not match its checksum",
                           file->path);
    return end_use(file, descriptor, status);
}
