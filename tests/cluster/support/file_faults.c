/* For LD_PRELOAD. Lists in the file FAULT_LOG each call that changes anything under FAULT_FOLDER,
 * or only those on paths that contain FAULT_NAME. The one whose number, over all processes, is
 * FAULT_AT kills its process if FAULT is "kill", stops it if that is "stop", and otherwise fails
 * for want of space. With FAULT "hold", all of them wait while the file FAULT_AT exists. As on NFS,
 * FAULT "no-locks" makes flock fail, "lone-locks" makes every lock succeed as if the others were on
 * other hosts, "stale" makes readdir fail, and "no-links" link. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LINE_BYTES 512
#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static bool fault_is(const char *kind)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, kind) == 0;
}

static bool fails(const char *call, const char *path)
{
    const char *folder = getenv("FAULT_FOLDER"), *at = getenv("FAULT_AT"),
               *name = getenv("FAULT_NAME");
    if (!folder || !at || strncmp(path, folder, strlen(folder)) != 0 ||
        (name && !strstr(path, name)))
        return false;
    while (fault_is("hold") && access(at, F_OK) == 0)
        usleep(1000);
    char line[LINE_BYTES + 1];
    snprintf(line, sizeof line, "%-8s %-*.*s\n", call, LINE_BYTES - 10, LINE_BYTES - 10, path);
    long log =
        syscall(SYS_openat, AT_FDCWD, getenv("FAULT_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0666);
    syscall(SYS_write, log, line, LINE_BYTES);
    long number = (long)lseek((int)log, 0, SEEK_CUR) / LINE_BYTES;
    close((int)log);
    if (number != strtol(at, NULL, 10))
        return false;
    if (fault_is("kill") || fault_is("stop"))
        kill(getpid(), fault_is("kill") ? SIGKILL : SIGSTOP);
    errno = ENOSPC;
    return !fault_is("stop");
}

static bool fails_on(const char *call, int descriptor)
{
    char link[64], path[LINE_BYTES] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && fails(call, path);
}

int open64(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return flags & O_CREAT && fails("create", path) ? -1 : REAL(open64)(path, flags, mode);
}

ssize_t write(int descriptor, const void *data, size_t size)
{
    return fails_on("write", descriptor) ? -1 : REAL(write)(descriptor, data, size);
}

int fsync(int descriptor)
{
    return fails_on("fsync", descriptor) ? -1 : REAL(fsync)(descriptor);
}

int mkdir(const char *path, mode_t mode)
{
    return fails("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

int rename(const char *from, const char *to)
{
    return fails("rename", to) ? -1 : REAL(rename)(from, to);
}

int link(const char *from, const char *to)
{
    if (fault_is("no-links"))
        return errno = EPERM, -1;
    return fails("link", to) ? -1 : REAL(link)(from, to);
}

int unlinkat(int directory, const char *name, int flags)
{
    return fails_on("unlink", directory) ? -1 : REAL(unlinkat)(directory, name, flags);
}

int flock(int descriptor, int operation)
{
    if (fault_is("lone-locks"))
        return 0;
    if (!fault_is("no-locks"))
        return REAL(flock)(descriptor, operation);
    errno = ENOLCK;
    return -1;
}

struct dirent64 *readdir64(DIR *listing)
{
    if (!fault_is("stale"))
        return REAL(readdir64)(listing);
    errno = ESTALE;
    return NULL;
}
