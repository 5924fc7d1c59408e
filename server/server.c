#include "server/server.h"

#include <stdlib.h>
#include <string.h>

#include "server/answers.h"
#include "server/backup_links.h"
#include "server/dense/store.h"
#include "server/idle_sit_outs.h"
#include "server/table/store.h"

typedef struct session {
    uint64_t peer;
    uint32_t incarnation;
} session;

/* What this server knows of a partition. */
typedef struct place {
    uint32_t epoch;  /* the highest that it has heard of */
    uint32_t backup; /* of a primary: 1 + the rank of its backup's server, or 0 */
    pskv_copy *copy; /* or NULL */
} place;

struct pskv_server {
    pskv_partition_config config;
    uint32_t num_servers;
    uint64_t patience_us;
    place *places; /* by partition */
    pskv_turns turns;
    pskv_backup_links links;
    pskv_idle_sit_outs sit_outs;
    session *sessions; /* of workers and observers, by rank */
    pskv_roster roster;
    pskv_slice standings; /* empty before the first roster */

    pskv_answers answers;
    pskv_messages addressed;
    pskv_allotted allotted; /* not yet reported, unless its number is 0 */
    bool wants_stats;
    pskv_stats stats;
    pskv_error failure;
};

pskv_server *pskv_server_new(const pskv_server_config *config)
{
    pskv_server *server = pskv_memory_new(1, sizeof *server);
    server->config =
        (pskv_partition_config){config->job_id,
                                config->num_partitions,
                                config->num_workers,
                                &pskv_dense_store,
                                &pskv_table_store,
                                config->kernels,
                                config->log,
                                .budget = {config->memory_bytes, config->memory_bytes,
                                           config->hold_bytes, .spare_bytes = config->spare_bytes},
                                config->serves,
                                config->uses_files};
    server->num_servers = config->num_servers;
    server->patience_us = config->patience_us;
    server->places = pskv_memory_new(config->num_partitions, sizeof *server->places);
    server->links.by_server = pskv_memory_new(config->num_servers, sizeof(pskv_backup_link));
    server->sessions = pskv_memory_new(config->num_workers + PSKV_MAX_OBSERVERS, sizeof(session));
    server->sit_outs.by_rank = pskv_memory_new(config->num_workers, sizeof(pskv_piece));
    pskv_turns_init(&server->turns);
    pskv_answers_init(&server->answers, config->job_id, config->num_workers);
    STAILQ_INIT(&server->addressed);
    return server;
}

void pskv_server_free(pskv_server *server)
{
    if (!server)
        return;
    pskv_turns_clear(&server->turns);
    pskv_answers_clear(&server->answers);
    pskv_messages_clear(&server->addressed);
    pskv_slice_drop(&server->standings);
    pskv_stats_clear(&server->stats);
    free(server->places);
    free(server->links.by_server);
    free(server->sessions);
    free(server->sit_outs.by_rank);
    free(server);
}

static void end_idleness(pskv_server *server)
{
    pskv_idle_sit_outs_hand_on(&server->sit_outs, &server->turns, server->config.num_workers);
}

/* A route with no port is no backup. */
static void set_backup(pskv_server *server, place *own, const pskv_route *route)
{
    if (route->port)
        pskv_backup_links_use(&server->links, route);
    if (own->backup)
        pskv_backup_links_leave(&server->links, own->backup - 1);
    own->backup = route->port ? route->server + 1 : 0;
}

static void drop_copy(pskv_server *server, place *own)
{
    set_backup(server, own, &(pskv_route){0});
    if (own->copy)
        pskv_turns_drop(&server->turns, own->copy);
    own->copy = NULL;
}

static void queue_roster(const pskv_server *server, pskv_copy *copy)
{
    if (copy->is_primary && server->standings.size > 0)
        pskv_turns_queue(copy, (pskv_event){.kind = PSKV_EVENT_ROSTER,
                                            .roster = server->roster,
                                            .data.payload = pskv_slice_ref(server->standings)});
}

static void assign(pskv_server *server, const pskv_assignment *order)
{
    place *own = &server->places[order->partition];
    own->epoch = order->epoch;
    /* A backup's copy is made when its log begins, which may be before this order comes. */
    if (order->duty != PSKV_DUTY_PRIMARY) {
        drop_copy(server, own);
        return;
    }
    if (!own->copy)
        own->copy = pskv_turns_add(&server->turns, &server->config, order->partition, 0,
                                   server->patience_us);
    own->copy->is_primary = true;
    set_backup(server, own, &order->backup);
    pskv_turns_queue(own->copy, (pskv_event){.kind = PSKV_EVENT_LEAD,
                                             .epoch = order->epoch,
                                             .has_backup = own->backup > 0});
    if (own->backup && server->links.by_server[own->backup - 1].is_up)
        pskv_turns_queue(own->copy, (pskv_event){.kind = PSKV_EVENT_LINK, .is_up = true});
    queue_roster(server, own->copy);
}

static void allot(pskv_server *server, const pskv_allotment *share, uint64_t number)
{
    pskv_budget *budget = &server->config.budget;
    budget->limit_bytes = share->bytes;
    budget->primary_limit_bytes = share->primary_bytes;
    server->allotted = (pskv_allotted){
        number, pskv_budget_promise(budget, share->dense_bytes, share->spare_bytes)};
}

void pskv_server_obey(pskv_server *server, const pskv_control *control)
{
    const pskv_assignment *order = &control->assignment;
    if (control->type == PSKV_ROSTER || control->type == PSKV_ASSIGN)
        end_idleness(server);
    if (control->type == PSKV_ROSTER &&
        control->payload.size == server->config.num_workers * sizeof(pskv_standing)) {
        server->roster = control->roster;
        pskv_slice_drop(&server->standings);
        server->standings = pskv_slice_ref(control->payload);
        pskv_copy *copy;
        TAILQ_FOREACH (copy, &server->turns.copies, link)
            queue_roster(server, copy);
    } else if (control->type == PSKV_ALLOT) {
        allot(server, &control->allotment, control->number);
    } else if (control->type == PSKV_ASSIGN && order->partition < server->config.num_partitions &&
               order->backup.server < server->num_servers &&
               order->epoch > server->places[order->partition].epoch) {
        assign(server, order);
    }
}

bool pskv_server_next_report(pskv_server *server, pskv_control *report)
{
    if (server->allotted.number > 0) {
        *report = (pskv_control){PSKV_ALLOTTED, .allotted = server->allotted};
        server->allotted.number = 0;
        return true;
    }
    pskv_copy *copy;
    TAILQ_FOREACH (copy, &server->turns.copies, link) {
        if (!copy->must_report)
            continue;
        copy->must_report = false;
        *report = (pskv_control){PSKV_SERVING, .serving = copy->serving};
        return true;
    }
    return false;
}

bool pskv_server_next_dial(pskv_server *server, pskv_route *route)
{
    return pskv_backup_links_next_dial(&server->links, route);
}

void pskv_server_link(pskv_server *server, uint32_t rank, bool up)
{
    end_idleness(server);
    server->links.by_server[rank].is_up = up;
    pskv_copy *copy;
    TAILQ_FOREACH (copy, &server->turns.copies, link)
        if (server->places[copy->partition].backup == rank + 1)
            pskv_turns_queue(copy, (pskv_event){.kind = PSKV_EVENT_LINK, .is_up = up});
}

/* Takes over `data`. With no copy, it is dropped: its sender will hear where the partition is. */
static void deliver(pskv_copy *copy, pskv_data *data)
{
    if (copy)
        pskv_turns_queue(copy, (pskv_event){.kind = PSKV_EVENT_DATA, .data = *data});
    else
        pskv_data_clear(data);
    *data = (pskv_data){0};
}

static pskv_copy *primary_of(const pskv_server *server, uint32_t partition)
{
    pskv_copy *copy =
        partition < server->config.num_partitions ? server->places[partition].copy : NULL;
    return copy && copy->is_primary ? copy : NULL;
}

/* The log of a former primary is ignored, which is what fences it. */
static void take_log(pskv_server *server, uint64_t peer, pskv_data *data)
{
    place *own = &server->places[data->partition];
    uint32_t epoch = data->sender.incarnation;
    bool is_log = data->type == PSKV_LOG;
    end_idleness(server);
    if (is_log && data->number == 1 &&
        (epoch > own->epoch || (epoch == own->epoch && !own->copy))) {
        drop_copy(server, own);
        own->epoch = epoch;
        own->copy = pskv_turns_add(&server->turns, &server->config, data->partition, epoch,
                                   server->patience_us);
    }
    if (epoch != own->epoch || !own->copy || own->copy->is_primary == is_log)
        return;
    own->copy->primary_peer = PSKV_MAX(own->copy->primary_peer, peer);
    deliver(own->copy, data);
}

/* Whether the sender is an observer or a living worker. If so, its answers go to this session
 * unless it has a later one. */
static bool admit(pskv_server *server, uint64_t peer, const pskv_sender *sender)
{
    pskv_standing standing = {.incarnation = 1};
    if (sender->rank >= server->config.num_workers)
        standing.incarnation = sender->incarnation;
    else if (server->standings.size > 0)
        memcpy(&standing, server->standings.data + sender->rank * sizeof standing, sizeof standing);
    if (sender->rank >= server->config.num_workers + PSKV_MAX_OBSERVERS ||
        sender->incarnation != standing.incarnation)
        return false;
    session *latest = &server->sessions[sender->rank];
    if (sender->incarnation > latest->incarnation ||
        (sender->incarnation == latest->incarnation && peer > latest->peer))
        *latest = (session){peer, sender->incarnation};
    return true;
}

/* A ping waits for no partition. While any has work, no worker can be stuck here. */
static void answer_ping(pskv_server *server, const pskv_data *ping)
{
    pskv_data pong = {.type = PSKV_PONG, .sender = ping->sender, .number = ping->number};
    uint32_t rank = ping->sender.rank;
    const pskv_copy *copy;
    TAILQ_FOREACH (copy, &server->turns.copies, link) {
        if (!copy->is_primary || ping->number == 0 || rank >= server->config.num_workers)
            continue;
        if (!pskv_turns_is_idle(copy)) {
            pong.parked = UINT64_MAX;
            break;
        }
        pong.parked += pskv_partition_count_parked(copy->replica.partition, rank);
    }
    pskv_answers_add(&server->answers, PSKV_ALL_PARTITIONS, pskv_data_encode(&pong, rank, 0));
}

/* Takes over a batch, or a checkpoint operation. */
static void take_batch(pskv_server *server, pskv_data *batch)
{
    const pskv_sender *sender = &batch->sender;
    if (batch->partition != PSKV_ALL_PARTITIONS || sender->rank >= server->config.num_workers) {
        end_idleness(server);
        deliver(primary_of(server, batch->partition), batch);
        return;
    }
    if (pskv_idle_sit_outs_keep(&server->sit_outs, &server->turns, batch)) {
        pskv_piece answer = {.chunk = PSKV_ALL_PARTITIONS,
                             .version = pskv_data_piece(batch, 0).round,
                             .flags = PSKV_PIECE_SIT_OUT};
        pskv_outbox_answer(&server->answers.outbox, sender->rank, sender->incarnation, answer,
                           (pskv_slice){0});
    } else {
        end_idleness(server);
        pskv_copy *copy;
        TAILQ_FOREACH (copy, &server->turns.copies, link) {
            pskv_data own = pskv_data_ref(batch);
            own.partition = copy->partition;
            deliver(copy->is_primary ? copy : NULL, &own);
        }
    }
    pskv_data_clear(batch);
}

static bool dispatch(pskv_server *server, uint64_t peer, pskv_data *data)
{
    if (data->sender.job_id != server->config.job_id || data->sender.incarnation == 0 ||
        data->partition >= server->config.num_partitions)
        return false;
    if (data->type >= PSKV_LOG) {
        take_log(server, peer, data);
        return true;
    }
    bool is_worker = data->sender.rank < server->config.num_workers;
    if (!admit(server, peer, &data->sender))
        return false;
    /* Its worker has sent it again since, and may have had the answer and used the room again. */
    if (peer != server->sessions[data->sender.rank].peer || data->room_bytes > 0) {
        pskv_buffer_unref(data->room);
        data->room = data->room_bytes > 0 ? pskv_buffer_new(data->room_bytes) : NULL;
    }
    pskv_batch_cursor cursor = {0};
    if (data->type == PSKV_REQUESTS)
        for (pskv_data batch; pskv_data_next_batch(data, &cursor, &batch);)
            take_batch(server, &batch);
    else if (data->type == PSKV_PING)
        answer_ping(server, data);
    else if (data->type >= PSKV_CHECKPOINT_OP && is_worker)
        take_batch(server, data);
    else
        return false;
    return true;
}

bool pskv_server_receive(pskv_server *server, uint64_t peer, const pskv_message *message,
                         uint64_t now_us)
{
    pskv_data data;
    server->turns.active_us = now_us;
    bool understood = pskv_data_decode(message, &data) && dispatch(server, peer, &data);
    pskv_data_clear(&data);
    return understood;
}

pskv_task *pskv_server_next_task(pskv_server *server, uint64_t now_us)
{
    return pskv_turns_next(&server->turns, now_us);
}

static void add_stats(pskv_server *server, pskv_copy *copy, uint64_t now_us)
{
    copy->owes_stats = false;
    copy->replica.partition->now_us = now_us;
    if (copy->replica.backup)
        return;
    if (!copy->has_told_all)
        pskv_keys_note_all(&copy->replica.partition->keys);
    copy->has_told_all = true;
    pskv_partition_add_stats(copy->replica.partition, &server->stats);
}

static void note_serving(pskv_server *server, pskv_copy *copy)
{
    const pskv_serving *now = &copy->replica.serving, *last = &copy->serving;
    uint32_t backup = server->places[copy->partition].backup;
    if (now->epoch == last->epoch && now->backing == last->backing && now->roster == last->roster)
        return;
    /* A firewall may have forgotten the connection, which other partitions would go on with. */
    if (now->backing == PSKV_BACKING_LOST && last->backing != PSKV_BACKING_LOST && backup)
        pskv_backup_links_dial_anew(&server->links, backup - 1);
    copy->serving = *now;
    copy->must_report = true;
}

void pskv_server_finish(pskv_server *server, pskv_task *task, uint64_t now_us)
{
    pskv_copy *copy = pskv_turns_finish(&server->turns, task, now_us);
    if (!copy)
        return;
    pskv_replica *replica = &copy->replica;
    if (server->failure.status == PSKV_OK && replica->partition->failure.status != PSKV_OK)
        server->failure = replica->partition->failure;
    uint64_t other = replica->backup ? copy->primary_peer : server->places[copy->partition].backup;
    for (pskv_message *message; (message = pskv_messages_pop(&replica->messages));) {
        if (message->peer == PSKV_TO_OTHER_COPY) {
            message->peer = other;
            STAILQ_INSERT_TAIL(&server->addressed, message, link);
        } else {
            pskv_answers_add(&server->answers, copy->partition, message);
        }
    }
    note_serving(server, copy);
    if (copy->owes_stats)
        add_stats(server, copy, now_us);
}

void pskv_server_run_all(pskv_server *server, uint64_t now_us)
{
    for (pskv_task *task; (task = pskv_server_next_task(server, now_us));) {
        task->work.run(&task->work);
        pskv_server_finish(server, task, now_us);
    }
}

uint64_t pskv_server_deadline(const pskv_server *server)
{
    return pskv_turns_deadline(&server->turns);
}

void pskv_server_flush(pskv_server *server, pskv_messages *messages)
{
    pskv_messages answers = STAILQ_HEAD_INITIALIZER(answers);
    pskv_answers_flush(&server->answers, &answers);
    pskv_message *message;
    STAILQ_FOREACH (message, &answers, link)
        message->peer = server->sessions[message->peer].peer;
    STAILQ_CONCAT(messages, &server->addressed);
    STAILQ_CONCAT(messages, &answers);
}

const pskv_error *pskv_server_failure(const pskv_server *server)
{
    return server->failure.status == PSKV_OK ? NULL : &server->failure;
}

void pskv_server_retell(pskv_server *server)
{
    pskv_copy *copy;
    TAILQ_FOREACH (copy, &server->turns.copies, link)
        copy->has_told_all = false;
}

void pskv_server_ask_for_stats(pskv_server *server, uint64_t now_us)
{
    pskv_copy *copy = TAILQ_FIRST(&server->turns.copies);
    if (server->wants_stats)
        return;
    if (copy) { /* a report's lists are limited, so the partitions take turns to come first */
        TAILQ_REMOVE(&server->turns.copies, copy, link);
        TAILQ_INSERT_TAIL(&server->turns.copies, copy, link);
    }
    TAILQ_FOREACH (copy, &server->turns.copies, link) {
        if (copy->is_running)
            copy->owes_stats = true;
        else
            add_stats(server, copy, now_us);
    }
    server->wants_stats = true;
}

bool pskv_server_take_stats(pskv_server *server, pskv_stats *stats)
{
    if (!server->wants_stats)
        return false;
    const pskv_copy *copy;
    TAILQ_FOREACH (copy, &server->turns.copies, link)
        if (copy->owes_stats)
            return false;
    *stats = server->stats;
    server->stats = (pskv_stats){0};
    server->wants_stats = false;
    return true;
}
