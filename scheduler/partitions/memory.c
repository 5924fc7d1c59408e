/* Dividing memory among the partitions whose servers share a host or a container. */
#include "common/base/memory.h"

#include "scheduler/state.h"

static bool draws_on(const pskv_scheduler *scheduler, uint32_t rank, uint64_t pool_id)
{
    if (rank == PSKV_NO_RANK)
        return false;
    const pskv_memory_pools *pools = &scheduler->servers[rank].join.pools;
    for (uint32_t i = 0; i < pools->count; i++)
        if (pools->each[i].id == pool_id)
            return true;
    return false;
}

/* The copies of partitions in a pool, or more if its servers are yet to get theirs: a backup that
 * is missing now must still fit when its server is back. */
static uint32_t count_copies(const pskv_scheduler *scheduler, uint64_t pool_id)
{
    uint32_t held = 0, expected = 0;
    for (uint32_t i = 0; i < scheduler->num_servers; i++) {
        held += draws_on(scheduler, scheduler->holdings[i].primary, pool_id);
        held += draws_on(scheduler, scheduler->holdings[i].backup, pool_id);
        expected += draws_on(scheduler, i, pool_id) ? scheduler->replicas : 0;
    }
    return PSKV_MAX(1, PSKV_MAX(held, expected));
}

static uint64_t bytes_for_a_copy(const pskv_scheduler *scheduler, uint32_t rank)
{
    const pskv_join *join = &scheduler->servers[rank].join;
    uint64_t bytes = join->memory_bytes;
    for (uint32_t i = 0; i < join->pools.count; i++) {
        const pskv_memory_pool *pool = &join->pools.each[i];
        uint64_t share = pool->bytes / count_copies(scheduler, pool->id);
        bytes = PSKV_MIN(bytes, share);
    }
    return bytes;
}

uint64_t pskv_memory_of_partition(const pskv_scheduler *scheduler, uint32_t partition)
{
    uint64_t allotted = scheduler->holdings[partition].allotted_bytes;
    return allotted ? allotted : pskv_job_primary(scheduler, partition)->join.memory_bytes;
}

void pskv_memory_allot(pskv_scheduler *scheduler)
{
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++) {
        pskv_holding *holding = &scheduler->holdings[partition];
        /* A backup makes every row that its primary makes. */
        uint64_t bytes = bytes_for_a_copy(scheduler, holding->primary);
        if (holding->backup != PSKV_NO_RANK) {
            uint64_t backup_bytes = bytes_for_a_copy(scheduler, holding->backup);
            bytes = PSKV_MIN(bytes, backup_bytes);
        }
        if (holding->epoch == 0 || bytes == pskv_memory_of_partition(scheduler, partition))
            continue;
        holding->allotted_bytes = bytes;
        pskv_node_send(&scheduler->servers[holding->primary],
                       &(pskv_control){PSKV_ALLOT, .allotment = {partition, bytes}});
    }
}
