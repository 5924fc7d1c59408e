#include "common/base/host.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/cgroup.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"

/* An eighth of each pool is kept in reserve, up to this much. */
#define MOST_RESERVE_BYTES ((uint64_t)1 << 30)
/* A reading of the spare memory lasts this long, or as long as it would take to use it all up at a
 * rate that is several times what a host reaches. */
#define SPARE_AGE_US (20 * PSKV_MS)
#define FASTEST_BYTES_PER_US (256 << 10)

static uint64_t host_bytes(void)
{
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static uint64_t limit_of(pskv_cgroup group)
{
    return pskv_cgroup_number(group.directory,
                              group.is_version_1 ? "memory.limit_in_bytes" : "memory.max", "", 0);
}

/* Containers have host names of their own, but share the kernel's number for this boot. */
static uint64_t host_id(void)
{
    char text[128] = "";
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!boot || !fgets(text, sizeof text, boot))
        gethostname(text, sizeof text - 1);
    if (boot)
        fclose(boot);
    return pskv_hash(text, strlen(text));
}

/* Keys get three quarters. The rest is for pushes that are held, for links, and for the job's other
 * nodes. */
static pskv_memory_pool pool_of(uint64_t id, uint64_t total_bytes)
{
    return (pskv_memory_pool){id, total_bytes / 4 * 3};
}

static void add_pool(pskv_cgroup group, void *context)
{
    pskv_memory_pools *pools = context;
    uint64_t limit = limit_of(group);
    struct stat folder;
    if (limit >= host_bytes() || pools->count == PSKV_MAX_POOLS ||
        stat(group.directory, &folder) != 0)
        return;
    /* A group's path depends on the namespace, but its inode does not. */
    pools->each[pools->count++] = pool_of(pskv_mix(pools->each[0].id ^ folder.st_ino), limit);
}

pskv_memory_pools pskv_host_memory_pools(void)
{
    pskv_memory_pools pools = {1, {pool_of(host_id(), host_bytes())}};
    pskv_cgroup_walk("memory", add_pool, &pools);
    return pools;
}

static uint64_t less(uint64_t bytes, uint64_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

static uint64_t spare_of(uint64_t free_bytes, uint64_t total_bytes)
{
    return less(free_bytes, PSKV_MIN(total_bytes / 8, MOST_RESERVE_BYTES));
}

/* What a group counts as used, but the kernel takes back before it kills. */
static uint64_t cached_bytes(pskv_cgroup group)
{
    static const char *const fields[][2] = {{"active_file ", "total_active_file "},
                                            {"inactive_file ", "total_inactive_file "},
                                            {"slab_reclaimable ", "slab_reclaimable "}};
    uint64_t total = 0;
    for (size_t i = 0; i < PSKV_COUNT(fields); i++) {
        uint64_t bytes =
            pskv_cgroup_number(group.directory, "memory.stat", fields[i][group.is_version_1], 0);
        total += bytes == PSKV_UNLIMITED ? 0 : bytes;
    }
    return total;
}

static void lower_spare(pskv_cgroup group, void *context)
{
    uint64_t *spare = context, limit = limit_of(group);
    if (limit >= host_bytes())
        return;
    uint64_t used = pskv_cgroup_number(
        group.directory, group.is_version_1 ? "memory.usage_in_bytes" : "memory.current", "", 0);
    if (used == PSKV_UNLIMITED)
        return;
    uint64_t own = spare_of(less(limit, less(used, cached_bytes(group))), limit);
    *spare = PSKV_MIN(*spare, own);
}

uint64_t pskv_host_spare_bytes(void)
{
    static _Atomic uint64_t last_bytes, good_until_us;
    uint64_t now_us = pskv_clock_us();
    if (now_us < good_until_us)
        return last_bytes;
    uint64_t kib = pskv_cgroup_number("/proc", "meminfo", "MemAvailable:", 0);
    uint64_t spare = kib == PSKV_UNLIMITED ? kib : spare_of(kib << 10, host_bytes());
    pskv_cgroup_walk("memory", lower_spare, &spare);
    last_bytes = spare;
    good_until_us =
        now_us + PSKV_MAX(SPARE_AGE_US, PSKV_MIN(spare, host_bytes()) / FASTEST_BYTES_PER_US);
    return spare;
}

uint64_t pskv_host_resident_bytes(void)
{
    uint64_t pages = pskv_cgroup_number("/proc/self", "statm", "", 1);
    return pages == PSKV_UNLIMITED ? 0 : pages * (uint64_t)sysconf(_SC_PAGESIZE);
}

static void lower_cores(pskv_cgroup group, void *context)
{
    uint64_t *cores = context;
    bool old = group.is_version_1;
    uint64_t quota =
        pskv_cgroup_number(group.directory, old ? "cpu.cfs_quota_us" : "cpu.max", "", 0);
    uint64_t period =
        pskv_cgroup_number(group.directory, old ? "cpu.cfs_period_us" : "cpu.max", "", old ? 0 : 1);
    if (quota != PSKV_UNLIMITED && period != PSKV_UNLIMITED && quota > 0 && period > 0)
        *cores = PSKV_MIN(*cores, (quota + period - 1) / period);
}

int pskv_host_cores(void)
{
    cpu_set_t allowed;
    uint64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? (uint64_t)CPU_COUNT(&allowed)
                         : (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
    pskv_cgroup_walk("cpu", lower_cores, &cores);
    return (int)cores;
}

uint64_t pskv_host_idle_ticks(void)
{
    cpu_set_t allowed;
    FILE *file = sched_getaffinity(0, sizeof allowed, &allowed) ? NULL : fopen("/proc/stat", "re");
    if (!file)
        return 0;
    uint64_t ticks = 0;
    /* The first line sums the rest: "cpuN user nice system idle iowait ...". */
    for (char line[256]; fgets(line, sizeof line, file) && strncmp(line, "cpu", 3) == 0;) {
        uint64_t fields[6];
        char *next = line + 3;
        for (size_t i = 0; i < PSKV_COUNT(fields); i++)
            fields[i] = strtoull(next, &next, 10);
        if (line[3] != ' ' && CPU_ISSET(fields[0], &allowed))
            ticks += fields[4] + fields[5];
    }
    fclose(file);
    return ticks;
}
