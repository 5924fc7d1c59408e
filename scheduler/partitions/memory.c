/* Dividing memory among the partitions whose servers share a host or a container. */
#include "common/base/memory.h"
#include "scheduler/partitions/partitions.h"

static bool draws_on(const pskv_job *job, uint32_t rank, uint64_t pool_id)
{
    if (rank == PSKV_NO_RANK)
        return false;
    const pskv_memory_pools *pools = &job->servers[rank].join.pools;
    for (uint32_t i = 0; i < pools->count; i++)
        if (pools->each[i].id == pool_id)
            return true;
    return false;
}

/* The copies of partitions in a pool, or more if its servers are yet to get theirs: a backup that
 * is missing now must still fit when its server is back. */
static uint32_t count_copies(const pskv_partition_map *self, uint64_t pool_id)
{
    const pskv_job *job = self->job;
    uint32_t held = 0, expected = 0;
    for (uint32_t i = 0; i < self->num_partitions; i++) {
        held += draws_on(job, self->holdings[i].primary, pool_id);
        held += draws_on(job, self->holdings[i].backup, pool_id);
    }
    for (uint32_t rank = 0; rank < job->num_servers; rank++)
        expected += draws_on(job, rank, pool_id) ? job->replicas : 0;
    return PSKV_MAX(1, PSKV_MAX(held, expected));
}

static uint64_t bytes_for_a_copy(const pskv_partition_map *self, uint32_t rank)
{
    const pskv_join *join = &self->job->servers[rank].join;
    uint64_t bytes = join->memory_bytes;
    for (uint32_t i = 0; i < join->pools.count; i++) {
        const pskv_memory_pool *pool = &join->pools.each[i];
        uint64_t share = pool->bytes / count_copies(self, pool->id);
        bytes = PSKV_MIN(bytes, share);
    }
    return bytes;
}

uint64_t pskv_memory_of_partition(const pskv_partition_map *self, uint32_t partition)
{
    uint64_t allotted = self->holdings[partition].allotted_bytes;
    return allotted ? allotted : pskv_partitions_primary(self, partition)->join.memory_bytes;
}

void pskv_memory_allot(pskv_partition_map *self)
{
    for (uint32_t partition = 0; partition < self->num_partitions; partition++) {
        pskv_holding *holding = &self->holdings[partition];
        /* A backup makes every row that its primary makes. */
        uint64_t bytes = bytes_for_a_copy(self, holding->primary);
        if (holding->backup != PSKV_NO_RANK) {
            uint64_t backup_bytes = bytes_for_a_copy(self, holding->backup);
            bytes = PSKV_MIN(bytes, backup_bytes);
        }
        if (holding->epoch == 0 || bytes == pskv_memory_of_partition(self, partition))
            continue;
        holding->allotted_bytes = bytes;
        pskv_node_send(&self->job->servers[holding->primary],
                       &(pskv_control){PSKV_ALLOT, .allotment = {partition, bytes}});
    }
}
