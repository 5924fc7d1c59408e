/* The map: which server is the primary of each partition, and which its backup. Workers hear of a
 * primary once it serves, and a backup can take over once its primary has said that it is whole. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/address.h"
#include "scheduler/state.h"

static pskv_route route_to(const pskv_node *server, uint32_t partition, const pskv_node *dialler)
{
    pskv_route route = {.partition = partition, .server = server->rank, .port = server->join.port};
    /* A server that came by loopback is on this host, which a node elsewhere knows otherwise. */
    const char *address = server->join.address;
    if (server->join.beside_scheduler)
        address = pskv_address_is_loopback(dialler->reached_at) ? "" : dialler->reached_at;
    pskv_text_copy(route.address, sizeof route.address, address);
    pskv_text_copy(route.host, sizeof route.host, server->join.host);
    return route;
}

static void send_route(const pskv_scheduler *scheduler, uint32_t partition, pskv_node *client)
{
    const pskv_node *primary = pskv_job_primary(scheduler, partition);
    pskv_node_send(
        client, &(pskv_control){.type = PSKV_ROUTE, .route = route_to(primary, partition, client)});
}

/* On another host if it can be, and then with the fewest copies. */
static uint32_t choose_backup(const pskv_scheduler *scheduler, const pskv_holding *holding)
{
    uint32_t count = scheduler->num_servers, best = PSKV_NO_RANK, best_cost = UINT32_MAX;
    uint32_t copies[PSKV_MAX_SERVERS] = {0};
    for (const pskv_holding *each = scheduler->holdings; each < scheduler->holdings + count;
         each++) {
        copies[each->primary]++;
        if (each->backup != PSKV_NO_RANK)
            copies[each->backup]++;
    }
    const char *host = scheduler->servers[holding->primary].join.host;
    for (uint32_t step = 1; step < count && scheduler->replicas > 1; step++) {
        const pskv_node *server = &scheduler->servers[(holding->primary + step) % count];
        uint32_t cost = copies[server->rank] + (strcmp(server->join.host, host) ? 0 : 2 * count);
        bool shunned = server->rank == holding->shunned && scheduler->now_us < holding->shunned_us;
        if (server->state == PSKV_NODE_ACTIVE && !shunned && cost < best_cost) {
            best = server->rank;
            best_cost = cost;
        }
    }
    return best;
}

static void order(pskv_scheduler *scheduler, uint32_t partition, uint32_t rank, pskv_duty duty)
{
    const pskv_holding *holding = &scheduler->holdings[partition];
    pskv_node *server = &scheduler->servers[rank];
    pskv_control control = {PSKV_ASSIGN, .assignment = {partition, holding->epoch, .duty = duty}};
    if (duty == PSKV_DUTY_PRIMARY && holding->backup != PSKV_NO_RANK)
        control.assignment.backup =
            route_to(&scheduler->servers[holding->backup], partition, server);
    pskv_node_send(server, &control);
}

/* Begins an epoch, with a new backup if one can be had. */
static void assign(pskv_scheduler *scheduler, uint32_t partition)
{
    pskv_holding *holding = &scheduler->holdings[partition];
    uint32_t former = holding->backup;
    holding->backup = PSKV_NO_RANK;
    holding->backup = choose_backup(scheduler, holding);
    holding->is_whole = false;
    holding->epoch++;
    order(scheduler, partition, holding->primary, PSKV_DUTY_PRIMARY);
    if (holding->backup != PSKV_NO_RANK)
        order(scheduler, partition, holding->backup, PSKV_DUTY_BACKUP);
    if (former != PSKV_NO_RANK && former != holding->backup)
        order(scheduler, partition, former, PSKV_DUTY_NONE);
}

void pskv_partitions_assign(pskv_scheduler *scheduler)
{
    if (scheduler->replicas == 1 && scheduler->holdings[0].epoch > 0)
        return;
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++) {
        const pskv_holding *holding = &scheduler->holdings[partition];
        if (holding->epoch == 0 ||
            (holding->backup == PSKV_NO_RANK && choose_backup(scheduler, holding) != PSKV_NO_RANK))
            assign(scheduler, partition);
    }
    pskv_memory_allot(scheduler);
}

uint64_t pskv_partitions_roster(const pskv_scheduler *scheduler)
{
    uint64_t roster = UINT64_MAX;
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++)
        roster = PSKV_MIN(roster, scheduler->holdings[partition].roster);
    return roster;
}

void pskv_partitions_route(pskv_scheduler *scheduler)
{
    /* A job starts with its replicas in place, so that the links between servers are tried too. */
    bool needs_backup = scheduler->replicas > 1 && scheduler->state < PSKV_JOB_RUNNING;
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++) {
        const pskv_holding *holding = &scheduler->holdings[partition];
        if (!holding->serves || (needs_backup && !holding->is_whole))
            return;
    }
    uint64_t roster = pskv_partitions_roster(scheduler);
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++) {
        pskv_node *node = pskv_job_node(scheduler, i);
        if (node->role == PSKV_SERVER || node->state != PSKV_NODE_ACTIVE || node->routed ||
            roster < node->known_in_roster)
            continue;
        node->routed = true;
        for (uint32_t partition = 0; partition < scheduler->num_servers; partition++)
            send_route(scheduler, partition, node);
    }
}

static void drop_backup(pskv_scheduler *scheduler, uint32_t partition)
{
    pskv_holding *holding = &scheduler->holdings[partition];
    const pskv_node *primary = &scheduler->servers[holding->primary];
    const pskv_node *backup = &scheduler->servers[holding->backup];
    if (scheduler->state < PSKV_JOB_RUNNING) {
        pskv_job_fail(scheduler, primary, PSKV_ERR_NETWORK,
                      "%s cannot reach its backup, %s, at %s port %u: with replicas, the servers' "
                      "ports must be open to each other too",
                      pskv_node_name(primary).text, pskv_node_name(backup).text,
                      backup->join.address, backup->join.port);
        return;
    }
    pskv_log_write(&scheduler->log, PSKV_LOG_WARNING,
                   "%s gets no answer from %s, which is no longer the backup of partition %u",
                   pskv_node_name(primary).text, pskv_node_name(backup).text, partition);
    holding->shunned = holding->backup;
    holding->shunned_us = scheduler->now_us + scheduler->patience.silence_us;
    assign(scheduler, partition);
    pskv_memory_allot(scheduler);
}

static bool are_all_backed(const pskv_scheduler *scheduler)
{
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++)
        if (!scheduler->holdings[partition].is_whole)
            return false;
    return true;
}

void pskv_partitions_serving(pskv_scheduler *scheduler, const pskv_node *server,
                             const pskv_serving *news)
{
    if (news->partition >= scheduler->num_servers)
        return;
    pskv_holding *holding = &scheduler->holdings[news->partition];
    if (server->rank != holding->primary || news->epoch != holding->epoch)
        return;
    for (uint32_t i = 0; i < pskv_job_places(scheduler) && !holding->serves; i++)
        if (pskv_job_node(scheduler, i)->routed)
            send_route(scheduler, news->partition, pskv_job_node(scheduler, i));
    holding->serves = true;
    holding->roster = news->roster;
    if (news->backing == PSKV_BACKING_LOST && holding->backup != PSKV_NO_RANK) {
        drop_backup(scheduler, news->partition);
    } else if (news->backing == PSKV_BACKING_WHOLE && !holding->is_whole) {
        holding->is_whole = true;
        if (are_all_backed(scheduler))
            pskv_job_notice(scheduler, PSKV_NOTICE_REPLICATED, NULL, "");
    }
    pskv_partitions_route(scheduler);
    pskv_collective_proceed(scheduler);
}

uint32_t pskv_partitions_only_on(const pskv_scheduler *scheduler, const pskv_node *server)
{
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++) {
        const pskv_holding *holding = &scheduler->holdings[partition];
        if (holding->primary == server->rank && !holding->is_whole)
            return partition;
    }
    return PSKV_NO_RANK;
}

void pskv_partitions_replace(pskv_scheduler *scheduler, const pskv_node *dead)
{
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++) {
        pskv_holding *holding = &scheduler->holdings[partition];
        if (holding->primary == dead->rank) {
            *holding = (pskv_holding){holding->epoch, holding->backup, .backup = PSKV_NO_RANK,
                                      .placed_bytes = holding->placed_bytes};
            pskv_log_write(&scheduler->log, PSKV_LOG_WARNING, "%s takes over partition %u",
                           pskv_node_name(&scheduler->servers[holding->primary]).text, partition);
            assign(scheduler, partition);
        } else if (holding->backup == dead->rank) {
            assign(scheduler, partition);
        }
        if (holding->shunned == dead->rank)
            holding->shunned_us = 0;
    }
    pskv_memory_allot(scheduler);
}
