/* Dividing memory: among the copies of partitions, where servers share a host or a container; and
 * between keys, which the scheduler places, and rows, which servers make by themselves. */
#include <string.h>

#include "common/base/memory.h"
#include "scheduler/partitions/partitions.h"

/* A server is asked for a little more than a key needs, so that most small keys need not wait. */
#define MOST_EXTRA_BYTES ((uint64_t)4 << 20)
#define EXTRA_SHARE 256

/* What a server is the primary of. */
typedef struct placed {
    uint64_t bytes, dense_bytes;
} placed;

static void count_placed(const pskv_partition_map *self, placed *by_rank)
{
    memset(by_rank, 0, self->job->num_servers * sizeof *by_rank);
    for (uint32_t i = 0; i < self->num_partitions; i++) {
        by_rank[self->holdings[i].primary].bytes += self->holdings[i].placed_bytes;
        by_rank[self->holdings[i].primary].dense_bytes += self->holdings[i].dense_bytes;
    }
}

static uint64_t extra_bytes(const pskv_server_room *room)
{
    return PSKV_MIN(MOST_EXTRA_BYTES, room->told.primary_bytes / EXTRA_SHARE);
}

static uint64_t free_bytes(const pskv_server_room *room, uint64_t dense_bytes,
                           const pskv_node *server)
{
    uint64_t used = dense_bytes + server->stats.table_bytes;
    return room->told.primary_bytes - PSKV_MIN(used, room->told.primary_bytes);
}

static void tell(pskv_partition_map *self, uint32_t rank, placed own, uint64_t spare_bytes)
{
    pskv_server_room *room = &self->rooms[rank];
    pskv_node *server = &self->job->servers[rank];
    room->told.dense_bytes = own.dense_bytes;
    room->told.spare_bytes = spare_bytes;
    room->kept_bytes = own.bytes;
    pskv_node_send(server, &(pskv_control){PSKV_ALLOT, .allotment = room->told});
    room->unanswered = server->channel.sent;
}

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
    placed all[PSKV_MAX_SERVERS];
    count_placed(self, all);
    uint64_t copy_bytes[PSKV_MAX_SERVERS], primary_bytes[PSKV_MAX_SERVERS] = {0};
    for (const pskv_holding *each = self->holdings; each < end; each++) {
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
        pskv_allotment due = {.bytes = copy_bytes[rank] * PSKV_MAX(copies[rank], usual),
                              primary_bytes[rank]};
        pskv_server_room *room = &self->rooms[rank];
        if (job->servers[rank].state != PSKV_NODE_ACTIVE) {
            *room = (pskv_server_room){0};
        } else if (due.bytes != room->told.bytes || due.primary_bytes != room->told.primary_bytes ||
                   all[rank].bytes > room->kept_bytes) {
            room->told = due;
            tell(self, rank, all[rank], 0);
        }
    }
}

bool pskv_memory_is_unsettled(const pskv_partition_map *self)
{
    for (uint32_t i = 0; i < self->num_partitions; i++)
        if (!self->holdings[i].serves || self->rooms[self->holdings[i].primary].unanswered)
            return true;
    return false;
}

bool pskv_memory_secure(pskv_partition_map *self, const uint64_t *needed)
{
    if (pskv_memory_is_unsettled(self))
        return false;
    placed all[PSKV_MAX_SERVERS];
    count_placed(self, all);
    bool is_kept = true;
    for (uint32_t rank = 0; rank < self->job->num_servers; rank++) {
        const pskv_server_room *room = &self->rooms[rank];
        if (all[rank].bytes + needed[rank] <= room->kept_bytes)
            continue;
        uint64_t left =
            free_bytes(room, all[rank].dense_bytes + needed[rank], &self->job->servers[rank]);
        tell(self, rank, all[rank], needed[rank] + PSKV_MIN(extra_bytes(room), left / 2));
        is_kept = false;
    }
    return is_kept;
}

void pskv_memory_take_answer(pskv_partition_map *self, pskv_node *server,
                             const pskv_allotted *answer)
{
    pskv_server_room *room = &self->rooms[server->rank];
    if (room->unanswered == 0 || answer->number != room->unanswered)
        return;
    room->unanswered = 0;
    server->stats.table_bytes = answer->table_bytes;
    if (room->told.spare_bytes <= free_bytes(room, room->told.dense_bytes, server))
        room->kept_bytes += room->told.spare_bytes;
}

void pskv_memory_release(pskv_partition_map *self)
{
    if (pskv_memory_is_unsettled(self))
        return;
    placed all[PSKV_MAX_SERVERS];
    count_placed(self, all);
    for (uint32_t rank = 0; rank < self->job->num_servers; rank++)
        if (self->rooms[rank].kept_bytes > all[rank].bytes + extra_bytes(&self->rooms[rank]))
            tell(self, rank, all[rank], 0);
}
