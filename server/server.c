#include "server/server.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "server/replica/backup.h"
#include "server/replica/primary.h"

typedef struct session {
    uint64_t peer;
    uint32_t incarnation;
} session;

/* One copy of a partition. */
typedef struct pskv_replica {
    TAILQ_ENTRY(pskv_replica) link;
    pskv_partition *partition;
    pskv_follower *follower; /* while it is a backup */
    pskv_leader *leader;     /* while it is a primary that has one */
    /* A backup keeps its primary's time, and goes on from there when it takes over. */
    uint64_t clock_offset_us;
    size_t tasks_out;
    bool is_dropped; /* it is freed when its tasks are back */

    session *sessions; /* of workers and observers, by rank */
    uint64_t primary;  /* a backup's session */
    pskv_serving told;
    uint64_t settled_roster, settled_at; /* and the log's position when it was seen to be */
} pskv_replica;

typedef struct slot {
    uint32_t epoch; /* the highest that this server has heard of */
    pskv_replica *replica;
    pskv_route backup;
    bool must_dial;
} slot;

struct pskv_server {
    pskv_partition_config config;
    uint64_t patience_us;
    slot *slots; /* by partition */
    size_t num_dials;
    TAILQ_HEAD(replicas, pskv_replica) replicas, dropped;
    pskv_roster roster;
    pskv_slice standings;
    pskv_error failure;
};

pskv_server *pskv_server_new(const pskv_partition_config *config, uint64_t patience_us)
{
    pskv_server *server = pskv_memory_new(1, sizeof *server);
    server->config = *config;
    server->patience_us = patience_us;
    server->slots = pskv_memory_new(config->num_partitions, sizeof *server->slots);
    TAILQ_INIT(&server->replicas);
    TAILQ_INIT(&server->dropped);
    return server;
}

static void free_replica(struct replicas *list, pskv_replica *replica)
{
    TAILQ_REMOVE(list, replica, link);
    pskv_leader_free(replica->leader);
    pskv_follower_free(replica->follower);
    pskv_partition_free(replica->partition);
    free(replica->sessions);
    free(replica);
}

void pskv_server_free(pskv_server *server)
{
    if (!server)
        return;
    TAILQ_CONCAT(&server->replicas, &server->dropped, link);
    for (pskv_replica *each = TAILQ_FIRST(&server->replicas), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        free_replica(&server->replicas, each);
    }
    pskv_slice_drop(&server->standings);
    free(server->slots);
    free(server);
}

static void set_backup(pskv_server *server, uint32_t partition, const pskv_route *backup)
{
    slot *own = &server->slots[partition];
    if (!own->must_dial && (own->backup.port || backup->port)) {
        own->must_dial = true;
        server->num_dials++;
    }
    own->backup = *backup;
    own->backup.partition = partition;
}

static void drop_replica(pskv_server *server, uint32_t partition)
{
    pskv_replica *replica = server->slots[partition].replica;
    server->slots[partition].replica = NULL;
    set_backup(server, partition, &(pskv_route){0});
    if (replica && replica->tasks_out == 0) {
        free_replica(&server->replicas, replica);
    } else if (replica) {
        replica->is_dropped = true;
        TAILQ_REMOVE(&server->replicas, replica, link);
        TAILQ_INSERT_TAIL(&server->dropped, replica, link);
    }
}

static pskv_replica *add_replica(pskv_server *server, uint32_t partition)
{
    pskv_partition_config config = server->config;
    config.index = partition;
    drop_replica(server, partition);
    pskv_replica *replica = pskv_memory_new(1, sizeof *replica);
    replica->partition = pskv_partition_new(&config);
    replica->sessions =
        pskv_memory_new(config.num_workers + PSKV_MAX_OBSERVERS, sizeof *replica->sessions);
    TAILQ_INSERT_TAIL(&server->replicas, replica, link);
    return server->slots[partition].replica = replica;
}

static void log_event(const pskv_replica *replica, pskv_entry event, pskv_slice payload)
{
    if (replica->leader)
        pskv_leader_log(replica->leader, event, (pskv_slice){0}, payload);
}

static void enforce_roster(const pskv_server *server, pskv_replica *replica, uint64_t now_us)
{
    if (replica->follower || server->roster.number <= replica->partition->roster)
        return;
    pskv_partition_begin(replica->partition, now_us + replica->clock_offset_us);
    pskv_roster_enforce(replica->partition, server->roster, server->standings);
    log_event(replica,
              (pskv_entry){PSKV_ENTRY_ROSTER, server->roster.first_generation,
                           .value = server->roster.number, .bytes = server->standings},
              (pskv_slice){0});
}

static void take_over(pskv_replica *replica, uint64_t now_us)
{
    replica->clock_offset_us = pskv_follower_time(replica->follower) + 1 - now_us;
    pskv_follower_free(replica->follower);
    replica->follower = NULL;
    /* The traffic so far was counted at the former primary. */
    pskv_stats *counters = &replica->partition->counters;
    counters->pushed_bytes = counters->pulled_bytes = counters->repeats = 0;
    counters->updates = counters->skipped = 0;
}

static void become_primary(pskv_server *server, const pskv_assignment *order, uint64_t now_us)
{
    pskv_replica *replica = server->slots[order->partition].replica;
    if (order->epoch == 1) {
        replica = add_replica(server, order->partition);
    } else if (!replica || (replica->follower && !pskv_follower_is_whole(replica->follower))) {
        pskv_fail(&server->failure, PSKV_ERR_JOB_FAILED,
                  "was to take over partition %u, of which it has no whole copy", order->partition);
        return;
    }
    if (replica->follower)
        take_over(replica, now_us);
    pskv_leader_free(replica->leader);
    replica->leader = NULL;
    enforce_roster(server, replica, now_us);
    replica->settled_at = 0;
    if (order->backup.port)
        replica->leader =
            pskv_leader_new(replica->partition, order->epoch, server->patience_us, now_us);
    set_backup(server, order->partition, &order->backup);
}

void pskv_server_obey(pskv_server *server, const pskv_control *control, uint64_t now_us)
{
    const pskv_assignment *order = &control->assignment;
    if (control->type == PSKV_ROSTER &&
        control->payload.size == server->config.num_workers * sizeof(pskv_standing)) {
        server->roster = control->roster;
        pskv_slice_drop(&server->standings);
        server->standings = pskv_slice_ref(control->payload);
        pskv_replica *replica;
        TAILQ_FOREACH (replica, &server->replicas, link)
            enforce_roster(server, replica, now_us);
    } else if (control->type == PSKV_ALLOT &&
               control->allotment.partition < server->config.num_partitions) {
        pskv_replica *replica = server->slots[control->allotment.partition].replica;
        if (replica)
            pskv_partition_config_set_memory(&replica->partition->config, control->allotment.bytes);
    } else if (control->type == PSKV_ASSIGN && order->partition < server->config.num_partitions &&
               order->epoch > server->slots[order->partition].epoch) {
        server->slots[order->partition].epoch = order->epoch;
        /* A backup's copy is made when its log begins, which may be before this order comes. */
        if (order->duty == PSKV_DUTY_PRIMARY)
            become_primary(server, order, now_us);
        else
            drop_replica(server, order->partition);
    }
}

static void settle_roster(pskv_replica *replica)
{
    pskv_partition *partition = replica->partition;
    if (replica->settled_roster == partition->roster || !pskv_roster_is_settled(partition))
        return;
    replica->settled_roster = partition->roster;
    replica->settled_at = replica->leader ? pskv_leader_position(replica->leader) : 0;
    /* A worker that died while it saved has left one, which would lack the keys that come next. */
    pskv_checkpoint_op_drop_image(partition);
}

static pskv_serving serving_of(const pskv_server *server, const pskv_replica *replica)
{
    const pskv_partition *partition = replica->partition;
    const pskv_leader *leader = replica->leader;
    bool safe = !leader || pskv_leader_is_safe(leader, replica->settled_at);
    return (pskv_serving){
        .partition = partition->config.index,
        .epoch = server->slots[partition->config.index].epoch,
        .backing = leader ? pskv_leader_backing(leader) : PSKV_BACKING_NONE,
        .roster = safe ? replica->settled_roster : replica->told.roster,
    };
}

bool pskv_server_next_report(pskv_server *server, pskv_serving *serving)
{
    pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link) {
        if (replica->follower)
            continue;
        settle_roster(replica);
        const pskv_serving told = replica->told;
        *serving = replica->told = serving_of(server, replica);
        if (serving->epoch != told.epoch || serving->backing != told.backing ||
            serving->roster != told.roster)
            return true;
    }
    return false;
}

bool pskv_server_next_dial(pskv_server *server, pskv_route *backup)
{
    for (slot *each = server->slots; server->num_dials > 0; each++) {
        if (each->must_dial) {
            each->must_dial = false;
            server->num_dials--;
            *backup = each->backup;
            return true;
        }
    }
    return false;
}

void pskv_server_link(pskv_server *server, uint32_t partition, bool up)
{
    const pskv_replica *replica = server->slots[partition].replica;
    if (replica && replica->leader)
        pskv_leader_link(replica->leader, up);
}

/* The log of a former primary is ignored, which is what fences it. */
static bool take_log(pskv_server *server, uint64_t peer, const pskv_message *message,
                     uint64_t now_us)
{
    pskv_data data;
    if (!pskv_data_decode(message, &data))
        return false;
    slot *own = &server->slots[data.ends.partition];
    uint32_t epoch = data.ends.incarnation;
    if (data.type == PSKV_LOG && data.number == 1 &&
        (epoch > own->epoch || (epoch == own->epoch && !own->replica))) {
        own->epoch = epoch;
        add_replica(server, data.ends.partition);
        own->replica->follower = pskv_follower_new(own->replica->partition, epoch);
    }
    pskv_replica *replica = epoch == own->epoch ? own->replica : NULL;
    if (replica && replica->follower && data.type == PSKV_LOG) {
        replica->primary = PSKV_MAX(replica->primary, peer);
        pskv_follower_receive(replica->follower, message, data.number);
        replica->clock_offset_us = pskv_follower_time(replica->follower) - now_us;
    } else if (replica && replica->leader && data.type == PSKV_LOGGED) {
        pskv_leader_acknowledged(replica->leader, data.number, now_us);
    }
    return true;
}

bool pskv_server_receive(pskv_server *server, uint64_t peer, const pskv_message *message,
                         uint64_t now_us)
{
    pskv_data_type type;
    pskv_ends ends;
    if (!pskv_data_peek(message, &type, &ends) || ends.job_id != server->config.job_id ||
        ends.partition >= server->config.num_partitions)
        return false;
    if (type >= PSKV_LOG)
        return take_log(server, peer, message, now_us);
    pskv_replica *replica = server->slots[ends.partition].replica;
    if (!replica || replica->follower)
        return false;
    pskv_slice payload = pskv_message_payload(message);
    if (replica->leader && payload.owner)
        payload.owner->room = NULL; /* the backup is to get the bytes as they came */
    if (!pskv_partition_receive(replica->partition, message, now_us + replica->clock_offset_us))
        return false;
    session *latest = &replica->sessions[ends.rank];
    if (ends.incarnation > latest->incarnation ||
        (ends.incarnation == latest->incarnation && peer > latest->peer))
        *latest = (session){peer, ends.incarnation};
    if (type != PSKV_PING && ends.rank < server->config.num_workers)
        log_event(replica, (pskv_entry){PSKV_ENTRY_MESSAGE, .bytes = message->header}, payload);
    else if (type != PSKV_PING && replica->leader)
        pskv_leader_confirm(replica->leader);
    return true;
}

pskv_task *pskv_server_next_task(pskv_server *server)
{
    pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link) {
        pskv_task *task = pskv_partition_next_task(replica->partition);
        if (task) {
            task->owner = replica;
            replica->tasks_out++;
            return task;
        }
    }
    return NULL;
}

void pskv_server_finish(pskv_server *server, pskv_task *task, uint64_t now_us)
{
    pskv_replica *replica = task->owner;
    pskv_partition *partition = replica->partition;
    replica->tasks_out--;
    if (replica->is_dropped) {
        if (replica->tasks_out == 0)
            free_replica(&server->dropped, replica);
    } else if (replica->follower) {
        pskv_follower_finish(replica->follower, task);
    } else if (task == &partition->checkpoint_ops.task) {
        pskv_partition_finish(partition, task, now_us + replica->clock_offset_us);
    } else {
        const pskv_round *round = (pskv_round *)task;
        pskv_entry event = {PSKV_ENTRY_FINISH, round->key->spec.id, .chunk = round->chunk_number};
        pskv_partition_finish(partition, task, now_us + replica->clock_offset_us);
        log_event(replica, event, (pskv_slice){0});
    }
}

bool pskv_server_tick(pskv_server *server, uint64_t now_us)
{
    bool went_on = false;
    pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link) {
        went_on |= pskv_partition_tick(replica->partition, now_us + replica->clock_offset_us);
        went_on |= replica->leader && pskv_leader_tick(replica->leader, now_us);
    }
    return went_on;
}

uint64_t pskv_server_deadline(const pskv_server *server)
{
    uint64_t earliest_us = PSKV_NEVER;
    const pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link) {
        uint64_t deadline_us = pskv_partition_deadline(replica->partition);
        if (deadline_us != PSKV_NEVER)
            earliest_us = PSKV_MIN(earliest_us, deadline_us - replica->clock_offset_us);
    }
    return earliest_us;
}

static void flush_replica(pskv_replica *replica, pskv_messages *messages)
{
    pskv_messages made = STAILQ_HEAD_INITIALIZER(made);
    pskv_message *message = replica->follower ? pskv_follower_flush(replica->follower) : NULL;
    if (message) {
        message->peer = replica->primary;
        STAILQ_INSERT_TAIL(messages, message, link);
    } else if (replica->leader) {
        pskv_leader_flush(replica->leader, &made);
    } else {
        pskv_partition_flush(replica->partition, &made);
    }
    STAILQ_FOREACH (message, &made, link)
        message->peer = message->peer == PSKV_TO_BACKUP ? replica->partition->config.index + 1
                                                        : replica->sessions[message->peer].peer;
    STAILQ_CONCAT(messages, &made);
}

void pskv_server_flush(pskv_server *server, pskv_messages *messages)
{
    pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link)
        flush_replica(replica, messages);
}

const pskv_error *pskv_server_failure(const pskv_server *server)
{
    const pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link)
        if (pskv_partition_failure(replica->partition))
            return pskv_partition_failure(replica->partition);
    return server->failure.status == PSKV_OK ? NULL : &server->failure;
}

void pskv_server_survey(pskv_server *server, uint64_t now_us, pskv_stats *stats)
{
    *stats = (pskv_stats){0};
    pskv_replica *replica;
    TAILQ_FOREACH (replica, &server->replicas, link)
        if (!replica->follower)
            pskv_partition_survey(replica->partition, now_us + replica->clock_offset_us, stats);
}
