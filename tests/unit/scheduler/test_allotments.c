/* The memory that the scheduler allots to servers, as their partitions and backups move. */
#include "common/base/memory.h"
#include "scheduler/monitor/monitor.h"
#include "tests/unit/support/scheduler_rig.h"
#include "tests/unit/support/unit.h"

#define MEMORY_BYTES (2.0 * RIG_MEMORY_BYTES)

static scheduler_rig rig;

/* Fills each primary to its limit, evenly over its partitions. Returns what they hold in all. */
static double check_that_backups_fit(void)
{
    const pskv_partition_map *map = pskv_scheduler_monitor(rig.scheduler)->partitions;
    double primaries[RIG_NODES] = {0}, bytes[RIG_NODES] = {0}, total = 0;
    const pskv_holding *end = map->holdings + map->num_partitions;
    for (const pskv_holding *each = map->holdings; each < end; each++)
        primaries[each->primary]++;
    for (const pskv_holding *each = map->holdings; each < end; each++) {
        double own =
            (double)map->allotments[each->primary].primary_bytes / primaries[each->primary];
        CU_ASSERT_FATAL(each->backup != PSKV_NO_RANK && each->backup != each->primary);
        bytes[each->primary] += own;
        bytes[each->backup] += own;
        total += own;
    }
    for (uint32_t rank = 0; rank < map->job->num_servers; rank++) {
        CU_ASSERT(map->allotments[rank].bytes <= MEMORY_BYTES);
        CU_ASSERT(bytes[rank] <= 1.02 * (double)map->allotments[rank].bytes);
    }
    return total;
}

static void primaries_get_what_leaves_room_for_their_backups(void)
{
    for (uint32_t servers = 3; servers < RIG_NODES; servers++) {
        rig_open(&rig, (pskv_settings){.num_workers = 1,
                                       .num_servers = servers,
                                       .partitions_per_server = PSKV_PARTITIONS_PER_SERVER,
                                       .replicas = 2,
                                       .max_restarts = 2});
        rig_start(&rig);
        double whole = check_that_backups_fit() / (RIG_MEMORY_BYTES * servers);
        rig_kill(&rig, 1);
        rig_serve(&rig);
        double without_one = check_that_backups_fit() / (RIG_MEMORY_BYTES * (servers - 1));
        rig_spawn(&rig, 1);
        rig_serve(&rig);
        check_that_backups_fit();
        CU_ASSERT(whole > 0.99 && without_one > 0.95);
        pskv_scheduler_free(rig.scheduler);
    }
}

UNIT_CASES(UNIT_CASE(primaries_get_what_leaves_room_for_their_backups))
