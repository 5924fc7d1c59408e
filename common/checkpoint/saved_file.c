#include "common/checkpoint/saved_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/error.h"

pskv_status pskv_saved_file_open(const char *path, int *descriptor, struct stat *facts,
                                 pskv_error *error)
{
    /* O_NONBLOCK, so that a pipe in the file's place cannot hang the open. */
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*descriptor < 0 && errno == ENOENT)
        return pskv_fail(error, PSKV_ERR_DATA, "%s is missing", path);
    if (*descriptor < 0)
        return pskv_file_fail("read", path, error);
    if (fstat(*descriptor, facts) == 0 && S_ISREG(facts->st_mode))
        return PSKV_OK;
    close(*descriptor);
    *descriptor = -1;
    return pskv_fail(error, PSKV_ERR_DATA, "%s is not a regular file", path);
}

uint64_t pskv_saved_file_most_open(void)
{
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) == 0 ? files.rlim_cur / 4 : 0;
}

static bool is_same(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

/* Call end_use afterwards, also on failure. */
static pskv_status begin_use(const pskv_saved_file *file, int *descriptor, pskv_error *error)
{
    *descriptor = file->descriptor;
    if (*descriptor >= 0)
        return PSKV_OK;
    struct stat facts = {0};
    pskv_status status = pskv_saved_file_open(file->path, descriptor, &facts, error);
    if (status == PSKV_ERR_DATA || (status == PSKV_OK && !is_same(&facts, &file->facts)))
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

pskv_status pskv_saved_file_digest(const pskv_saved_file *file, pskv_digest *digest,
                                   pskv_error *error)
{
    int descriptor;
    pskv_status status = begin_use(file, &descriptor, error);
    if (status == PSKV_OK)
        status = pskv_file_digest(descriptor, file->path, digest, error);
    return end_use(file, descriptor, status);
}
