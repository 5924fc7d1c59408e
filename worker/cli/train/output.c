#include "worker/cli/train/output.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"

static pskv_status cannot_write(const char *path, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot write %s: %s", path, strerror(errno));
}

static bool is_file(const char *path, const struct stat *file)
{
    struct stat facts;
    return path && stat(path, &facts) == 0 && facts.st_dev == file->st_dev &&
           facts.st_ino == file->st_ino;
}

pskv_status pskv_output_check(const char *path, const pskv_train_flags *flags, pskv_error *error)
{
    struct stat facts;
    bool existed = stat(path, &facts) == 0;
    if (existed && (is_file(flags->data, &facts) || is_file(flags->test, &facts)))
        return pskv_fail(error, PSKV_ERR_CONFIG, "%s is this run's data: write to another file",
                         path);
    /* Opening and closing a pipe would tell its reader that the output has ended. */
    if (existed && S_ISFIFO(facts.st_mode))
        return PSKV_OK;
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return cannot_write(path, error);
    close(fd);
    if (!existed)
        unlink(path);
    return PSKV_OK;
}

pskv_status pskv_output_open(const char *path, FILE **file, pskv_error *error)
{
    *file = fopen(path, "wbe");
    return *file ? PSKV_OK : cannot_write(path, error);
}

pskv_status pskv_output_close(const char *path, FILE *file, pskv_error *error)
{
    bool failed = ferror(file);
    return fclose(file) != 0 || failed ? cannot_write(path, error) : PSKV_OK;
}
