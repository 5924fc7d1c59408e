/* Dividing memory among the copies of partitions, where servers share a host or a container. */
#include "common/base/memory.h"
#include "scheduler/partitions/partitions.h"

static bool draws_on(const pskv_node *server, uint64_t pool_id)
{
    for (uint32_t i = 0; i < server->join.pools.count; i++)
        if (server->join.pools.each[i].id == pool_id)
            return true;
    return false;
}

/* What a server can give each of its copies, of which `copies` has the count for each rank. A
 * server counts as having at least the `usual` number: a backup that is missing now must still fit
 * when its server is back. */
static uint64_t bytes_for_a_copy(const pskv_job *job, const pskv_node *server,
                                 const uint32_t *copies, uint32_t usual)
{
    uint64_t bytes = server->join.memory_bytes / PSKV_MAX(copies[server->rank], usual);
    for (uint32_t i = 0; i < server->join.pools.count; i++) {
        const pskv_memory_pool *pool = &server->join.pools.each[i];
        uint32_t held = 0, expected = 0;
        for (uint32_t rank = 0; rank < job->num_servers; rank++) {
            if (draws_on(&job->servers[rank], pool->id)) {
                held += copies[rank];
                expected += usual;
            }
        }
        bytes = PSKV_MIN(bytes, pool->bytes / PSKV_MAX(1, PSKV_MAX(held, expected)));
    }
    return bytes;
}

void pskv_memory_allot(pskv_partition_map *self)
{
    pskv_job *job = self->job;
    const pskv_holding *end = self->holdings + self->num_partitions;
    uint32_t usual = self->num_partitions / job->num_servers * job->replicas;
    uint32_t copies[PSKV_MAX_SERVERS] = {0};
    uint64_t dense_bytes[PSKV_MAX_SERVERS] = {0};
    uint64_t copy_bytes[PSKV_MAX_SERVERS], primary_bytes[PSKV_MAX_SERVERS] = {0};
    for (const pskv_holding *each = self->holdings; each < end; each++) {
        dense_bytes[each->primary] += each->dense_bytes;
        copies[each->primary]++;
        if (each->backup != PSKV_NO_RANK)
            copies[each->backup]++;
    }
    for (uint32_t rank = 0; rank < job->num_servers; rank++)
        copy_bytes[rank] = bytes_for_a_copy(job, &job->servers[rank], copies, usual);
    /* A backup makes every row that its primary makes. */
    for (const pskv_holding *each = self->holdings; each < end; each++)
        primary_bytes[each->primary] +=
            PSKV_MIN(copy_bytes[each->primary],
                     copy_bytes[each->backup == PSKV_NO_RANK ? each->primary : each->backup]);
    for (uint32_t rank = 0; rank < job->num_servers && self->holdings[0].epoch > 0; rank++) {
        pskv_allotment due = {copy_bytes[rank] * PSKV_MAX(copies[rank], usual), primary_bytes[rank],
                              dense_bytes[rank]};
        pskv_allotment *told = &self->allotments[rank];
        if (job->servers[rank].state != PSKV_NODE_ACTIVE) {
            *told = (pskv_allotment){0};
        } else if (due.bytes != told->bytes || due.primary_bytes != told->primary_bytes ||
                   due.dense_bytes != told->dense_bytes) {
            *told = due;
            pskv_node_send(&job->servers[rank], &(pskv_control){PSKV_ALLOT, .allotment = due});
        }
    }
}
