#include "common/host.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/memory.h"

/* The lowest limit in `file` of the group at `path` and of those above it. Cuts `path` down. */
static uint64_t lowest_limit(const char *mount, char *path, const char *file)
{
    uint64_t lowest = UINT64_MAX;
    for (char *cut = path + strlen(path); cut; cut = strrchr(path, '/')) {
        *cut = '\0';
        char name[PATH_MAX + 64], text[32];
        snprintf(name, sizeof name, "%s%s/%s", mount, path, file);
        FILE *limit = fopen(name, "re");
        if (!limit)
            continue;
        uint64_t bytes = fgets(text, sizeof text, limit) ? strtoull(text, NULL, 10) : 0;
        if (bytes > 0) /* "max" reads as 0 */
            lowest = PSKV_MIN(lowest, bytes);
        fclose(limit);
    }
    return lowest;
}

uint64_t pskv_host_memory_bytes(void)
{
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return bytes;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        char *version_1 = strstr(line, ":memory:");
        uint64_t limit = UINT64_MAX;
        if (version_1)
            limit = lowest_limit("/sys/fs/cgroup/memory", version_1 + 8, "memory.limit_in_bytes");
        else if (strncmp(line, "0::", 3) == 0)
            limit = lowest_limit("/sys/fs/cgroup", line + 3, "memory.max");
        bytes = PSKV_MIN(bytes, limit);
    }
    fclose(groups);
    return bytes;
}

uint64_t pskv_host_resident_bytes(void)
{
    char text[128] = "", *resident;
    FILE *pages = fopen("/proc/self/statm", "re");
    if (!pages)
        return 0;
    resident = fgets(text, sizeof text, pages) ? strchr(text, ' ') : NULL;
    fclose(pages);
    return resident ? strtoull(resident, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE) : 0;
}

int pskv_host_cores(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}
