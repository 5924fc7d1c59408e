#include "common/net/shm/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

bool pskv_memfd_grow(int file, uint64_t bytes)
{
    /* Growing any file past `ulimit -f` would raise SIGXFSZ. */
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes <= limit.rlim_cur &&
           ftruncate(file, (off_t)bytes) == 0;
}

int pskv_memfd_create(const char *name, uint64_t bytes, bool may_grow)
{
    int seals = F_SEAL_SHRINK | F_SEAL_SEAL | (may_grow ? 0 : F_SEAL_GROW);
    int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file >= 0 && (!pskv_memfd_grow(file, bytes) || fcntl(file, F_ADD_SEALS, seals) != 0)) {
        close(file);
        return -1;
    }
    return file;
}

bool pskv_memfd_cannot_shrink(int file)
{
    int seals = fcntl(file, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK);
}
