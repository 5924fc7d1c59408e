#include "worker/cli/common/whole_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/file.h"
#include "common/base/text.h"

#define MOST_DRAFT_NAMES 1000

#ifndef STATX_ATTR_MOUNT_ROOT /* from Linux 5.8 */
#define STATX_ATTR_MOUNT_ROOT 0x2000
#endif

/* Nothing can be renamed over a file that is mounted by itself, as in a container. */
bool pskv_whole_file_needs_draft(const char *path)
{
    struct statx facts;
    return statx(AT_FDCWD, path, 0, STATX_TYPE, &facts) != 0 ||
           (S_ISREG(facts.stx_mode) && !(facts.stx_attributes & STATX_ATTR_MOUNT_ROOT));
}

/* A killed process leaves its draft, and in a container the next one has the same pid. */
static void open_draft(pskv_whole_file *file)
{
    if (!realpath(file->path, file->target))
        pskv_text_copy(file->target, sizeof file->target, file->path);
    for (int i = 0; i < MOST_DRAFT_NAMES; i++) {
        snprintf(file->draft, sizeof file->draft, "%s.%d.partial", file->target, (int)getpid() + i);
        if ((file->stream = fopen(file->draft, "wbxe")) || errno != EEXIST)
            return;
    }
}

pskv_status pskv_whole_file_open(const char *path, pskv_whole_file *file, pskv_error *error)
{
    *file = (pskv_whole_file){.path = path};
    if (pskv_whole_file_needs_draft(path))
        open_draft(file);
    else
        file->stream = fopen(path, "wbe");
    return file->stream ? PSKV_OK : pskv_file_fail("write", path, error);
}

pskv_status pskv_whole_file_write(pskv_whole_file *file, const void *data, size_t size,
                                  pskv_error *error)
{
    return size == 0 || fwrite(data, 1, size, file->stream) == size
               ? PSKV_OK
               : pskv_file_fail("write", file->path, error);
}

pskv_status pskv_whole_file_close(pskv_whole_file *file, pskv_status status, pskv_error *error)
{
    if (!file->stream)
        return status;
    bool has_draft = file->draft[0];
    if (status == PSKV_OK &&
        (fflush(file->stream) != 0 || (has_draft && fsync(fileno(file->stream)) != 0)))
        status = pskv_file_fail("write", file->path, error);
    if (fclose(file->stream) != 0 && status == PSKV_OK)
        status = pskv_file_fail("write", file->path, error);
    if (has_draft && status == PSKV_OK && rename(file->draft, file->target) != 0)
        status = pskv_file_fail("write", file->path, error);
    if (has_draft && status != PSKV_OK)
        unlink(file->draft);
    return status;
}

pskv_status pskv_whole_file_check(const char *path, pskv_error *error)
{
    if (!pskv_whole_file_needs_draft(path))
        return PSKV_OK;
    pskv_whole_file file;
    pskv_status status = pskv_whole_file_open(path, &file, error);
    if (status != PSKV_OK)
        pskv_error_prefix(error, "the file needs a draft in the same directory");
    pskv_whole_file_close(&file, PSKV_ERR_INTERRUPTED, NULL);
    return status;
}
