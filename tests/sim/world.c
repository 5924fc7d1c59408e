#include "tests/sim/world.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/memory.h"
#include "scheduler/scheduler.h"
#include "server/partition.h"
#include "tests/sim/actor.h"
#include "tests/sim/network.h"

#define SCHEDULER (SIM_WORKERS + SIM_SERVERS)
#define JOB_ID 7
#define MAX_RUNNING_TASKS 3
#define LONGEST_JOB_US (1000 * PSKV_SECOND)

typedef enum mishap {
    NONE,
    KILL,
    FREEZE,
    CUT, /* one link between a worker and a server */
    DEADLOCK
} mishap;

/* Workers are nodes from 0, servers from SIM_WORKERS, and the scheduler is the last. */
typedef struct node {
    bool exists, stopped;
    pskv_member *member;
    sim_link control;

    pskv_client *client;
    sim_actor *actor;
    sim_link data[SIM_SERVERS];

    pskv_member server;
    pskv_partition *partition;
    pskv_task *tasks[MAX_RUNNING_TASKS];
    uint64_t task_ends_us[MAX_RUNNING_TASKS], sessions[SIM_WORKERS];
} node;

typedef struct world {
    sim_script script;
    sim_network network;
    pskv_settings settings;
    pskv_scheduler *scheduler;
    node nodes[SCHEDULER + 1];
    mishap mishap;
    uint32_t victim;
    uint64_t mishap_us, struck_us;
} world;

static uint32_t roll(world *w, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&w->network.random, bound);
}

static void choose_conditions(world *w)
{
    static const char *const settings[] = {"PSKV_TIMEOUT=10",      "PSKV_GRACE=5",
                                           "PSKV_LOG=silent",      "PSKV_HOST_NAME=sim",
                                           "DMLC_PS_ROOT_URI=sim", NULL};
    static const double chances[] = {0, 0.002, 0.02, 0.08};
    PSKV_ASSERT(pskv_settings_load(settings, &w->settings, NULL) == PSKV_OK &&
                pskv_settings_finish(&w->settings, PSKV_WORKER, NULL) == PSKV_OK);
    w->network.random = pskv_mix(w->script.seed + 2);
    w->network.max_delay_us = 50u << (3 * roll(w, 4));
    w->network.loss = chances[roll(w, 4)];
    w->network.repetition = chances[roll(w, 4)] * 3;
    w->settings.num_workers = w->script.num_workers;
    w->settings.num_servers = w->script.num_servers;
    w->settings.chunk_bytes = 64 << roll(w, 4);
    w->settings.window_bytes = 1 << (6 + roll(w, 8));

    w->mishap = roll(w, 5) ? NONE : 1 + roll(w, 4);
    uint32_t role = w->mishap == CUT ? 0 : roll(w, 3);
    w->victim = role == 0   ? roll(w, w->script.num_workers)
                : role == 1 ? SIM_WORKERS + roll(w, w->script.num_servers)
                            : SCHEDULER;
    w->mishap_us = w->mishap == NONE ? PSKV_NEVER : roll(w, 60 * w->network.max_delay_us);
    if (w->mishap != DEADLOCK)
        return;
    w->mishap_us = PSKV_NEVER;
    if (w->script.num_workers < 2 || w->script.num_keys < 2)
        w->mishap = NONE;
    for (uint32_t key = 0; key < w->script.num_keys && w->mishap == DEADLOCK; key++) {
        w->script.keys[key].kind = SIM_ALL_REDUCE;
        w->script.keys[key].staleness = 0;
    }
}

static void add_nodes(world *w)
{
    w->scheduler = pskv_scheduler_new(&w->settings, JOB_ID, (pskv_observer){0}, 0);
    w->nodes[SCHEDULER].exists = true;
    for (uint32_t rank = 0; rank < w->script.num_workers; rank++) {
        node *worker = &w->nodes[rank];
        w->settings.worker_rank = rank;
        pskv_client_config config = {PSKV_MODE_SYNC, .nonce = 1 + rank,
                                     .copy_bytes = 2000 * (size_t)roll(w, 3)};
        worker->client = pskv_client_new(&w->settings, &config, 0);
        worker->member = pskv_client_member(worker->client);
        worker->actor = sim_actor_new(&w->script, rank, worker->client, w->mishap == DEADLOCK);
        for (uint32_t server = 0; server < w->script.num_servers; server++)
            worker->data[server] = (sim_link){.dialler = rank, .listener = SIM_WORKERS + server};
    }
    for (uint32_t rank = 0; rank < w->script.num_servers; rank++) {
        node *server = &w->nodes[SIM_WORKERS + rank];
        w->settings.server_rank = rank;
        server->member = &server->server;
        pskv_member_init(server->member, &w->settings, PSKV_SERVER, 100 + rank, 0);
        server->server.join.port = 1;
        server->server.join.memory_bytes = UINT32_MAX;
        server->partition = pskv_partition_new(&(pskv_partition_config){
            JOB_ID, rank, w->script.num_servers, w->script.num_workers, .memory_bytes = UINT32_MAX,
            .hold_bytes = w->script.exact_sums ? 0 : UINT32_MAX, .kernels = w->settings.kernels,
            .log = w->settings.log});
    }
    for (uint32_t i = 0; i < SCHEDULER; i++) {
        node *each = &w->nodes[i];
        each->exists = each->member != NULL;
        each->control = (sim_link){.dialler = i, .listener = SCHEDULER, .ordered = true};
        if (each->exists)
            sim_network_dial(&w->network, &each->control);
    }
}

/* A process that ends closes its connections; a frozen one leaves them open. */
static void stop_node(world *w, uint32_t index, bool frozen)
{
    w->nodes[index].stopped = true;
    for (uint32_t i = 0; i < SCHEDULER; i++) {
        for (uint32_t j = 0; j <= SIM_SERVERS && w->nodes[i].exists; j++) {
            sim_link *link = j == SIM_SERVERS ? &w->nodes[i].control : &w->nodes[i].data[j];
            if (link->dialler == link->listener ||
                (link->dialler != index && link->listener != index))
                continue;
            link->cut = true;
            if (!frozen) /* what it sent last still arrives, unless it is lost */
                sim_network_hang_up(&w->network, link);
        }
    }
}

static void take_at_listener(world *w, const sim_event *event)
{
    uint64_t now_us = w->network.now_us;
    node *server = &w->nodes[event->link->listener];
    if (event->link->listener != SCHEDULER && event->type == SIM_MESSAGE) {
        server->sessions[event->link->dialler] = event->session;
        if (!pskv_partition_receive(server->partition, event->message, now_us))
            sim_fail(w->script.seed, "a partition refused a message");
    } else if (event->type == SIM_MESSAGE) {
        pskv_scheduler_receive(w->scheduler, event->session, event->message, NULL, now_us);
    } else if (event->link->listener == SCHEDULER) {
        pskv_scheduler_down(w->scheduler, event->session, now_us);
    }
}

static void take_at_dialler(world *w, const sim_event *event)
{
    uint64_t now_us = w->network.now_us;
    node *self = &w->nodes[event->link->dialler];
    uint32_t partition = event->link->listener - SIM_WORKERS;
    bool control = event->link->listener == SCHEDULER;
    pskv_control unused;
    if (control && event->type == SIM_UP)
        pskv_member_up(self->member, now_us);
    else if (control && event->type == SIM_DOWN)
        pskv_member_down(self->member, now_us);
    else if (control && self->client)
        pskv_client_control(self->client, event->message, now_us);
    else if (control && pskv_member_receive(self->member, event->message, now_us, &unused))
        pskv_control_clear(&unused);
    else if (!control && event->type == SIM_UP)
        pskv_client_link_up(self->client, partition, now_us);
    else if (!control && event->type == SIM_DOWN)
        pskv_client_link_down(self->client, partition);
    else if (!control)
        pskv_client_receive(self->client, partition, event->message, now_us);
}

static void send_control(world *w, uint32_t index)
{
    node *self = &w->nodes[index];
    for (pskv_message *message; (message = pskv_messages_pop(&self->member->outbox));)
        sim_network_send(&w->network, &self->control, true, self->control.session, message);
    if (self->member->state == PSKV_MEMBER_ENDED &&
        (!self->actor || sim_actor_outcome(self->actor)))
        stop_node(w, index, false);
}

static uint64_t step_worker(world *w, uint32_t index)
{
    node *self = &w->nodes[index];
    uint64_t now_us = w->network.now_us;
    if (pskv_client_control_tick(self->client, now_us))
        pskv_client_beat(self->client, sim_actor_is_waiting(self->actor), now_us);
    pskv_client_data_tick(self->client, now_us);
    sim_actor_run(self->actor, now_us);
    for (uint32_t i = 0; i < w->script.num_servers && pskv_client_route(self->client, i); i++) {
        sim_link *link = &self->data[i];
        if (!link->dialled && !link->cut)
            sim_network_dial(&w->network, link);
        else if (pskv_client_link_is_stale(self->client, i))
            sim_network_break(&w->network, link, true);
    }
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_client_flush(self->client, &messages, now_us);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));) {
        sim_link *link = &self->data[message->peer];
        sim_network_send(&w->network, link, true, link->session, message);
    }
    send_control(w, index);
    return PSKV_MIN(pskv_member_deadline(self->member), sim_actor_deadline(self->actor));
}

/* Tasks take time and end in any order, as on a pool of threads. */
static uint64_t run_tasks(world *w, node *self)
{
    uint64_t now_us = w->network.now_us, deadline_us = PSKV_NEVER;
    for (size_t i = 0; i < MAX_RUNNING_TASKS; i++) {
        if (self->tasks[i] && self->task_ends_us[i] <= now_us) {
            pskv_task_run(self->tasks[i]);
            pskv_partition_finish(self->partition, self->tasks[i], now_us);
            self->tasks[i] = NULL;
        }
    }
    for (size_t i = 0; i < MAX_RUNNING_TASKS; i++) {
        if (!self->tasks[i] && (self->tasks[i] = pskv_partition_next_task(self->partition)))
            self->task_ends_us[i] = now_us + roll(w, roll(w, 10) ? 100 : 10000);
        if (self->tasks[i])
            deadline_us = PSKV_MIN(deadline_us, self->task_ends_us[i]);
    }
    return deadline_us;
}

static uint64_t step_server(world *w, uint32_t index)
{
    node *self = &w->nodes[index];
    uint64_t now_us = w->network.now_us;
    if (pskv_member_tick(self->member, now_us))
        pskv_member_beat(self->member, &(pskv_pulse){0}, now_us);
    uint64_t deadline_us = run_tasks(w, self);
    pskv_partition_tick(self->partition, now_us);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_partition_flush(self->partition, &messages);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));)
        sim_network_send(&w->network, &w->nodes[message->peer].data[index - SIM_WORKERS], false,
                         self->sessions[message->peer], message);
    send_control(w, index);
    deadline_us = PSKV_MIN(deadline_us, pskv_partition_deadline(self->partition));
    return PSKV_MIN(deadline_us, pskv_member_deadline(self->member));
}

static uint64_t step_scheduler(world *w)
{
    pskv_scheduler_tick(w->scheduler, w->network.now_us);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_scheduler_flush(w->scheduler, &messages);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));) {
        sim_link *link = &w->nodes[0].control;
        for (uint32_t i = 1; i < SCHEDULER; i++)
            if (w->nodes[i].control.session == message->peer)
                link = &w->nodes[i].control;
        sim_network_send(&w->network, link, false, message->peer, message);
    }
    if (pskv_scheduler_outcome(w->scheduler))
        stop_node(w, SCHEDULER, false);
    return pskv_scheduler_deadline(w->scheduler);
}

static void strike(world *w)
{
    /* A node that is gone before all have joined is only missed when their time to join is up. */
    for (uint32_t i = 0; i < SCHEDULER; i++) {
        if (w->nodes[i].exists && w->nodes[i].member->state == PSKV_MEMBER_JOINING) {
            w->mishap_us += w->network.max_delay_us;
            return;
        }
    }
    if (w->mishap == CUT)
        w->nodes[w->victim].data[0].cut = true;
    else
        stop_node(w, w->victim, w->mishap == FREEZE);
    w->struck_us = w->network.now_us;
    w->mishap_us = PSKV_NEVER;
}

static void play(world *w)
{
    for (bool running = true; running;) {
        sim_event event;
        if (sim_network_next(&w->network, &event)) {
            if (!w->nodes[event.at_listener ? event.link->listener : event.link->dialler].stopped)
                (event.at_listener ? take_at_listener : take_at_dialler)(w, &event);
            pskv_message_free(event.message);
        }
        if (w->network.now_us >= w->mishap_us)
            strike(w);
        uint64_t next_us = w->mishap_us;
        running = false;
        for (uint32_t i = 0; i <= SCHEDULER; i++) {
            if (!w->nodes[i].exists || w->nodes[i].stopped)
                continue;
            uint64_t deadline_us = i == SCHEDULER    ? step_scheduler(w)
                                   : i < SIM_WORKERS ? step_worker(w, i)
                                                     : step_server(w, i);
            next_us = PSKV_MIN(next_us, deadline_us);
            running |= !w->nodes[i].stopped;
        }
        next_us = PSKV_MIN(next_us, sim_network_deadline(&w->network));
        if (running && next_us > LONGEST_JOB_US)
            sim_fail(w->script.seed, "the job hangs");
        w->network.now_us = running ? PSKV_MAX(next_us, w->network.now_us) : w->network.now_us;
    }
}

/* Returns whether the node failed. If so, it must have been for the mishap, and say so. */
static bool check_outcome(const world *w, const pskv_error *outcome)
{
    char blamed[64] = "deadlock: worker";
    if (w->mishap == CUT)
        snprintf(blamed, sizeof blamed, "server 0 on sim at");
    else if (w->mishap != DEADLOCK && w->victim == SCHEDULER)
        snprintf(blamed, sizeof blamed, "the scheduler on sim");
    else if (w->mishap != DEADLOCK)
        snprintf(blamed, sizeof blamed, "%s %u on sim",
                 w->victim < SIM_WORKERS ? "worker" : "server",
                 w->victim < SIM_WORKERS ? w->victim : w->victim - SIM_WORKERS);
    if (outcome->status == PSKV_OK && w->mishap == DEADLOCK)
        sim_fail(w->script.seed, "a deadlock went unnoticed");
    if (outcome->status == PSKV_OK)
        return false;
    if (w->mishap == NONE || !strstr(outcome->message, blamed))
        sim_fail(w->script.seed, "it failed, with mishap %d to node %u: %s", w->mishap, w->victim,
                 outcome->message);
    return true;
}

static void judge(const world *w, sim_totals *totals)
{
    bool failed = false;
    for (uint32_t i = 0; i <= SCHEDULER; i++) {
        const node *each = &w->nodes[i];
        if (!each->exists || (i == w->victim && w->struck_us && w->mishap != CUT))
            continue;
        failed |= check_outcome(w, i == SCHEDULER ? pskv_scheduler_outcome(w->scheduler)
                                   : each->actor  ? sim_actor_outcome(each->actor)
                                                  : &each->member->outcome);
    }
    totals->finished += !failed;
    totals->deaths += failed && w->mishap != DEADLOCK;
    totals->deadlocks += failed && w->mishap == DEADLOCK;
    totals->messages += w->network.sent;
    totals->lost += w->network.lost;
    totals->repeated += w->network.repeated;
}

static void tear_down(world *w, sim_totals *totals)
{
    sim_network_clear(&w->network);
    for (node *each = w->nodes; each < w->nodes + SCHEDULER; each++) {
        if (each->client) {
            pskv_client_fail(each->client, &(pskv_error){PSKV_ERR_JOB_FAILED, "is over"}, 0);
            sim_actor_free(each->actor);
            pskv_client_free(each->client);
        } else if (each->partition) {
            pskv_stats stats;
            pskv_partition_survey(each->partition, w->network.now_us, &stats);
            totals->repeated_pushes += stats.repeats;
            totals->unordered_sums += stats.unordered_sums;
            pskv_stats_clear(&stats);
            pskv_partition_free(each->partition);
            pskv_member_clear(each->member);
        }
    }
    pskv_scheduler_free(w->scheduler);
}

void sim_world_run(uint64_t seed, sim_totals *totals)
{
    world *w = pskv_memory_new(1, sizeof *w);
    sim_script_make(&w->script, seed);
    choose_conditions(w);
    add_nodes(w);
    play(w);
    judge(w, totals);
    tear_down(w, totals);
    free(w);
}
