/* Workers hear of a primary once it serves. A backup can take over once its primary has said that
 * the backup is whole. */
#include "scheduler/partitions/partitions.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/address.h"

void pskv_partitions_init(pskv_partition_map *self, pskv_job *job, const pskv_settings *settings)
{
    uint32_t count = job->num_servers * (uint32_t)settings->partitions_per_server;
    *self = (pskv_partition_map){job,
                                 count,
                                 pskv_memory_new(count, sizeof *self->holdings),
                                 settings->even_placement,
                                 count,
                                 job->num_servers,
                                 .rooms = pskv_memory_new(job->num_servers, sizeof *self->rooms),
                                 pskv_memory_new(job->num_servers, sizeof *self->full_until_us)};
    for (uint32_t partition = 0; partition < count; partition++)
        self->holdings[partition] =
            (pskv_holding){.primary = partition % job->num_servers, .backup = PSKV_NO_RANK};
}

void pskv_partitions_clear(pskv_partition_map *self)
{
    free(self->holdings);
    free(self->rooms);
    free(self->full_until_us);
}

static pskv_route route_to(const pskv_node *server, const pskv_node *dialler)
{
    pskv_route route = {.server = server->rank, .port = server->join.port};
    /* A server that came by loopback is on this host, which a node elsewhere knows otherwise. */
    const char *address = server->join.address;
    if (server->join.beside_scheduler)
        address = pskv_address_is_loopback(dialler->reached_at) ? "" : dialler->reached_at;
    pskv_text_copy(route.address, sizeof route.address, address);
    pskv_text_copy(route.host, sizeof route.host, server->join.host);
    return route;
}

static void send_route(const pskv_node *server, const uint32_t *partitions, size_t count,
                       pskv_node *client)
{
    pskv_slice list = pskv_slice_of(
        pskv_memory_must_have(pskv_buffer_copy(partitions, count * sizeof *partitions)));
    pskv_node_send(client,
                   &(pskv_control){PSKV_ROUTE, .route = route_to(server, client), .payload = list});
    pskv_slice_drop(&list);
}

static void send_all_routes(const pskv_partition_map *self, pskv_node *client)
{
    uint32_t *partitions = pskv_memory_new(self->num_partitions, sizeof *partitions);
    for (uint32_t rank = 0; rank < self->job->num_servers; rank++) {
        size_t count = 0;
        for (uint32_t partition = 0; partition < self->num_partitions; partition++)
            if (self->holdings[partition].primary == rank)
                partitions[count++] = partition;
        if (count > 0)
            send_route(&self->job->servers[rank], partitions, count, client);
    }
    free(partitions);
}

/* On another host if it can be, and then with the fewest copies. */
static uint32_t choose_backup(const pskv_partition_map *self, const pskv_holding *holding)
{
    const pskv_job *job = self->job;
    uint32_t count = job->num_servers, best = PSKV_NO_RANK, best_cost = UINT32_MAX;
    uint32_t copies[PSKV_MAX_SERVERS] = {0};
    for (const pskv_holding *each = self->holdings; each < self->holdings + self->num_partitions;
         each++) {
        copies[each->primary]++;
        if (each->backup != PSKV_NO_RANK)
            copies[each->backup]++;
    }
    const char *host = job->servers[holding->primary].join.host;
    for (uint32_t step = 1; step < count && job->replicas > 1; step++) {
        const pskv_node *server = &job->servers[(holding->primary + step) % count];
        uint32_t cost =
            copies[server->rank] + (strcmp(server->join.host, host) ? 0 : 2 * self->num_partitions);
        bool shunned = (server->rank == holding->shunned && job->now_us < holding->shunned_us) ||
                       job->now_us < self->full_until_us[server->rank];
        if (server->state == PSKV_NODE_ACTIVE && !shunned && cost < best_cost) {
            best = server->rank;
            best_cost = cost;
        }
    }
    return best;
}

static void order(pskv_partition_map *self, uint32_t partition, uint32_t rank, pskv_duty duty)
{
    const pskv_holding *holding = &self->holdings[partition];
    pskv_node *server = &self->job->servers[rank];
    pskv_control control = {PSKV_ASSIGN, .assignment = {partition, holding->epoch, .duty = duty}};
    if (duty == PSKV_DUTY_PRIMARY && holding->backup != PSKV_NO_RANK)
        control.assignment.backup = route_to(&self->job->servers[holding->backup], server);
    pskv_node_send(server, &control);
}

/* Begins an epoch, with a new backup if one can be had. */
static void assign(pskv_partition_map *self, uint32_t partition)
{
    pskv_holding *holding = &self->holdings[partition];
    uint32_t former = holding->backup;
    holding->backup = PSKV_NO_RANK;
    holding->backup = choose_backup(self, holding);
    holding->is_whole = false;
    holding->epoch++;
    order(self, partition, holding->primary, PSKV_DUTY_PRIMARY);
    if (holding->backup != PSKV_NO_RANK)
        order(self, partition, holding->backup, PSKV_DUTY_BACKUP);
    if (former != PSKV_NO_RANK && former != holding->backup)
        order(self, partition, former, PSKV_DUTY_NONE);
}

void pskv_partitions_assign(pskv_partition_map *self)
{
    if (self->job->replicas == 1 && self->holdings[0].epoch > 0)
        return;
    if (self->holdings[0].epoch == 0)
        pskv_balance_partitions(self);
    for (uint32_t partition = 0; partition < self->num_partitions; partition++) {
        const pskv_holding *holding = &self->holdings[partition];
        if (holding->epoch == 0 ||
            (holding->backup == PSKV_NO_RANK && choose_backup(self, holding) != PSKV_NO_RANK))
            assign(self, partition);
    }
    pskv_memory_allot(self);
}

uint64_t pskv_partitions_roster(const pskv_partition_map *self)
{
    uint64_t roster = UINT64_MAX;
    for (uint32_t partition = 0; partition < self->num_partitions; partition++)
        roster = PSKV_MIN(roster, self->holdings[partition].roster);
    return roster;
}

void pskv_partitions_route(pskv_partition_map *self)
{
    pskv_job *job = self->job;
    /* A job starts with its replicas in place, so that the links between servers are tried too. */
    bool needs_backup = job->replicas > 1 && job->state < PSKV_JOB_RUNNING;
    for (uint32_t partition = 0; partition < self->num_partitions; partition++) {
        const pskv_holding *holding = &self->holdings[partition];
        if (!holding->serves || (needs_backup && !holding->is_whole))
            return;
    }
    uint64_t roster = pskv_partitions_roster(self);
    for (uint32_t i = 0; i < pskv_job_places(job); i++) {
        pskv_node *node = pskv_job_node(job, i);
        if (node->role == PSKV_SERVER || node->state != PSKV_NODE_ACTIVE || node->routed ||
            roster < node->known_in_roster)
            continue;
        node->routed = true;
        send_all_routes(self, node);
    }
}

static void drop_backup(pskv_partition_map *self, uint32_t partition, pskv_backing why)
{
    pskv_job *job = self->job;
    pskv_holding *holding = &self->holdings[partition];
    const pskv_node *primary = &job->servers[holding->primary];
    const pskv_node *backup = &job->servers[holding->backup];
    if (job->state < PSKV_JOB_RUNNING) {
        pskv_job_fail(job, primary, PSKV_ERR_NETWORK,
                      "%s cannot reach its backup, %s, at %s port %u: with replicas, the servers' "
                      "ports must be open to each other too",
                      pskv_node_name(primary).text, pskv_node_name(backup).text,
                      backup->join.address, backup->join.port);
        return;
    }
    uint64_t again_us = job->now_us + job->patience.silence_us;
    if (why == PSKV_BACKING_LOST) {
        pskv_log_write(&job->log, PSKV_LOG_WARNING,
                       "%s gets no answer from %s, which is no longer the backup of partition %u",
                       pskv_node_name(primary).text, pskv_node_name(backup).text, partition);
        holding->shunned = holding->backup;
        holding->shunned_us = again_us;
    } else {
        if (self->full_until_us[backup->rank] == 0)
            pskv_log_write(&job->log, PSKV_LOG_WARNING,
                           "%s has no room for more backups: add servers, or raise "
                           "PSKV_SERVER_MEMORY",
                           pskv_node_name(backup).text);
        self->full_until_us[backup->rank] = again_us;
    }
    assign(self, partition);
    pskv_memory_allot(self);
}

static bool are_all_backed(const pskv_partition_map *self)
{
    for (uint32_t partition = 0; partition < self->num_partitions; partition++)
        if (!self->holdings[partition].is_whole)
            return false;
    return true;
}

bool pskv_partitions_serving(pskv_partition_map *self, const pskv_node *server,
                             const pskv_serving *report)
{
    pskv_job *job = self->job;
    if (report->partition >= self->num_partitions)
        return false;
    pskv_holding *holding = &self->holdings[report->partition];
    if (server->rank != holding->primary || report->epoch != holding->epoch)
        return false;
    for (uint32_t i = 0; i < pskv_job_places(job) && !holding->serves; i++)
        if (pskv_job_node(job, i)->routed)
            send_route(server, &report->partition, 1, pskv_job_node(job, i));
    holding->serves = true;
    holding->roster = report->roster;
    if (report->backing >= PSKV_BACKING_LOST && holding->backup != PSKV_NO_RANK) {
        drop_backup(self, report->partition, report->backing);
    } else if (report->backing == PSKV_BACKING_WHOLE && !holding->is_whole) {
        holding->is_whole = true;
        if (are_all_backed(self))
            pskv_job_notice(job, PSKV_NOTICE_REPLICATED, NULL, "");
    }
    pskv_partitions_route(self);
    return true;
}

uint32_t pskv_partitions_only_on(const pskv_partition_map *self, const pskv_node *server)
{
    for (uint32_t partition = 0; partition < self->num_partitions; partition++) {
        const pskv_holding *holding = &self->holdings[partition];
        if (holding->primary == server->rank && !holding->is_whole)
            return partition;
    }
    return PSKV_NO_RANK;
}

void pskv_partitions_replace(pskv_partition_map *self, const pskv_node *dead)
{
    uint32_t taken_over[PSKV_MAX_SERVERS] = {0};
    bool *has_changed = pskv_memory_new(self->num_partitions, sizeof *has_changed);
    self->full_until_us[dead->rank] = 0;
    for (uint32_t partition = 0; partition < self->num_partitions; partition++) {
        pskv_holding *holding = &self->holdings[partition];
        has_changed[partition] = holding->primary == dead->rank || holding->backup == dead->rank;
        if (holding->primary == dead->rank) {
            *holding = (pskv_holding){holding->epoch, holding->backup, .backup = PSKV_NO_RANK,
                                      .placed_bytes = holding->placed_bytes,
                                      .dense_bytes = holding->dense_bytes};
            taken_over[holding->primary]++;
        }
        if (holding->shunned == dead->rank)
            holding->shunned_us = 0;
    }
    /* A new primary serves at once, and must by then have the room for its partitions' rows. */
    pskv_memory_allot(self);
    for (uint32_t partition = 0; partition < self->num_partitions; partition++)
        if (has_changed[partition])
            assign(self, partition);
    free(has_changed);
    for (uint32_t rank = 0; rank < self->job->num_servers; rank++)
        if (taken_over[rank] > 0)
            pskv_log_write(&self->job->log, PSKV_LOG_WARNING,
                           "%s takes over %u of the partitions of server %u",
                           pskv_node_name(&self->job->servers[rank]).text, taken_over[rank],
                           dead->rank);
    pskv_memory_allot(self);
}

void pskv_partitions_code(pskv_partition_map *self, pskv_codec *codec)
{
    pskv_codec_enum(codec, &self->num_balanced, self->num_partitions);
    pskv_codec_enum(codec, &self->num_spare, self->num_partitions);
    pskv_codec_enum(codec, &self->period, self->num_balanced);
    codec->failed |= self->period == 0;
    for (uint32_t partition = 0; partition < self->num_partitions; partition++) {
        pskv_holding *holding = &self->holdings[partition];
        pskv_codec_u32(codec, &holding->epoch);
        pskv_codec_enum(codec, &holding->primary, self->job->num_servers - 1);
        pskv_codec_u32(codec, &holding->backup);
        pskv_codec_bool(codec, &holding->serves);
        pskv_codec_bool(codec, &holding->is_whole);
        pskv_codec_u64(codec, &holding->roster);
        codec->failed |= holding->backup == PSKV_NO_RANK
                             ? holding->is_whole
                             : holding->backup >= self->job->num_servers;
    }
}
