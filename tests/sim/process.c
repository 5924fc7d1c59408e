/* The drivers of the simulation: what the real programs do with sockets, threads and files. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "scheduler/journal/journal.h"
#include "tests/sim/state.h"

#define JOB_ID 7
#define MOST_READS 400
#define FIRST_ACCEPTED_PEER (UINT64_C(1) << 32)
#define LAUNCHER_PEER UINT64_MAX

static uint64_t clock_of(const sim_world *world, const sim_process *process)
{
    return world->network.now_us - process->lag_us;
}

static bool hears(const sim_process *self, const sim_process *other)
{
    bool cut = other->role == PSKV_SCHEDULER  ? self->cut_from_scheduler
               : other->role == PSKV_OBSERVER ? self->cut_from_servers && self->cut_from_workers
               : other->role == PSKV_SERVER   ? self->cut_from_servers
                                              : self->cut_from_workers;
    return !self->stopped && !self->frozen && !cut;
}

static bool is_cut(const sim_world *world, const sim_link *link)
{
    return !hears(link->dialler, link->listener) || !hears(link->listener, link->dialler) ||
           (world->mishap == SIM_CUT && link->dialler == world->victim && !link->ordered &&
            link->server == 0);
}

/* In place of `former`, which may be NULL. With no listener, it dials nobody. */
static sim_link *dial(sim_world *world, sim_process *self, sim_link *former, sim_process *listener,
                      uint32_t server)
{
    if (former)
        sim_network_break(&world->network, former, false);
    if (!listener)
        return NULL;
    sim_link *link = pskv_memory_new(1, sizeof *link);
    *link = (sim_link){self, listener, server, world->links,
                       .ordered = self->role == PSKV_SERVER || listener->role == PSKV_SCHEDULER};
    link->cut = is_cut(world, link);
    sim_network_dial(&world->network, link);
    return world->links = link;
}

void sim_links_update(sim_world *world)
{
    for (sim_link *link = world->links; link; link = link->next) {
        bool heals = link->cut && !is_cut(world, link) && link->dialled;
        link->cut = is_cut(world, link);
        if (heals && link->session)
            sim_network_break(&world->network, link, true);
        else if (heals)
            sim_network_dial(&world->network, link);
    }
}

static sim_process *latest_scheduler(sim_world *world)
{
    sim_process *process = &world->processes[world->num_processes - 1];
    while (process->role != PSKV_SCHEDULER)
        process--;
    return process;
}

static void keep_entry(sim_world *world, sim_process *self)
{
    while (self->entry_is_whole && world->num_records > 0)
        pskv_slice_drop(&world->records[--world->num_records]);
    world->records = pskv_memory_grow(world->records, &world->records_capacity,
                                      world->num_records + 1, sizeof *world->records);
    world->records[world->num_records++] = self->entry;
    self->entry = (pskv_slice){0};
}

static void start_scheduler(sim_world *world, sim_process *self)
{
    /* The entry that its predecessor was writing may have reached the disk, or not. */
    for (sim_process *each = world->processes; each < self; each++) {
        if (each->entry.owner && sim_roll(world, 2))
            keep_entry(world, each);
        pskv_slice_drop(&each->entry);
    }
    self->scheduler = pskv_scheduler_new(&world->settings, JOB_ID + world->num_records,
                                         (pskv_witness){sim_mishap_notice, world}, 0);
    pskv_error error;
    for (size_t i = 0; i < world->num_records; i++)
        if (pskv_journal_replay(pskv_scheduler_journal(self->scheduler), world->records[i],
                                &error) != PSKV_OK)
            sim_fail(world->script.seed, "the scheduler cannot recover: %s", error.message);
    if (world->num_records > 0 &&
        pskv_journal_recover(pskv_scheduler_journal(self->scheduler), &error) != PSKV_OK)
        sim_fail(world->script.seed, "the scheduler cannot go on: %s", error.message);
    for (sim_process *each = world->processes; each < self; each++)
        if (each->member && !each->stopped)
            each->control = dial(world, each, each->control, self, 0);
}

static uint32_t snapshot_of(void *process)
{
    return sim_reader_snapshot(((sim_process *)process)->reader);
}

sim_process *sim_process_start(sim_world *world, pskv_role role, uint32_t rank)
{
    PSKV_ASSERT(world->num_processes < SIM_PROCESSES);
    sim_process *self = &world->processes[world->num_processes++];
    *self = (sim_process){role, rank, .lag_us = world->network.now_us};
    world->settings.worker_rank = world->settings.server_rank = rank;
    /* In some jobs the last server has a host to itself, and so a greater share. */
    bool shares_host = role != PSKV_SERVER || rank + 1 < world->script.num_servers;
    snprintf(world->settings.host, sizeof world->settings.host, "sim");
    if (world->script.seed % 3 == 1 && role != PSKV_SCHEDULER && world->mishap != SIM_CUT)
        snprintf(world->settings.host, sizeof world->settings.host, "sim%u",
                 shares_host ? rank : SIM_WORKERS);
    if (role == PSKV_SCHEDULER) {
        start_scheduler(world, self);
        return self;
    }
    if (role != PSKV_SERVER) {
        pskv_client_config config = {.observer = role == PSKV_OBSERVER,
                                     .mode = PSKV_MODE_SYNC,
                                     .nonce = world->num_processes,
                                     .copy_bytes = 2000 * (size_t)sim_roll(world, 3),
                                     .snapshot_of_caller = snapshot_of,
                                     .driver = self};
        self->client = pskv_client_new(&world->settings, &config, 0);
        self->member = pskv_client_member(self->client);
        if (world->feed && config.observer)
            self->reader = sim_reader_new(world->feed, self->client, world->num_processes);
        else if (world->feed)
            self->follower = sim_follower_new(world->feed, self->client);
        else if (config.observer)
            self->observer = sim_observer_new(&world->script, self->client);
        else
            self->actor =
                sim_actor_new(&world->script, rank, self->client, world->mishap == SIM_DEADLOCK);
    } else {
        self->member = &self->server_member;
        pskv_member_init(self->member, &world->settings, PSKV_SERVER, world->num_processes, 0);
        self->member->join.port = (uint16_t)world->num_processes;
        /* With little memory, servers keep little room ahead, and are asked for most keys. */
        uint64_t memory_bytes = world->script.seed % 2 ? UINT32_MAX : 512 << 10;
        self->member->join.memory_bytes = memory_bytes;
        self->server = pskv_server_new(&(pskv_server_config){
            JOB_ID, world->script.num_workers, world->script.num_servers,
            world->script.num_partitions, .memory_bytes = memory_bytes,
            .hold_bytes = world->settings.hold_bytes,
            .patience_us = world->settings.patience.silence_us / 2,
            .kernels = world->settings.kernels, .log = world->settings.log, .serves = world->feed});
    }
    self->control = dial(world, self, NULL, latest_scheduler(world), 0);
    return self;
}

void sim_process_stop(sim_world *world, sim_process *process)
{
    /* What it sent last still arrives, unless it is lost. */
    for (sim_link *link = world->links; link; link = link->next)
        if ((link->dialler == process || link->listener == process) &&
            (!link->cut || process->frozen))
            sim_network_hang_up(&world->network, link);
    process->stopped = true;
    sim_links_update(world);
}

/* A task's launcher may ask at any time, in the name of a worker that lives or not. */
static void ask_for_master_port(sim_world *world, sim_process *scheduler)
{
    pskv_control control = {PSKV_JOIN,
                            .join = {PSKV_WORKER, world->network.sent % world->script.num_workers,
                                     .num_workers = world->script.num_workers,
                                     .num_servers = world->script.num_servers, .only_asks = true}};
    pskv_message *message = pskv_control_encode(&control, 0);
    pskv_scheduler_receive(scheduler->scheduler, LAUNCHER_PEER, message, NULL,
                           clock_of(world, scheduler));
    pskv_message_free(message);
}

static void check_master_port(sim_world *world, const pskv_message *message)
{
    pskv_control control;
    if (!pskv_control_decode(message, &control) || control.type != PSKV_WELCOME ||
        control.welcome.master_port != SIM_MASTER_PORT)
        sim_fail(world->script.seed, "a launcher was told something other than the master port");
    pskv_control_clear(&control);
    world->totals->ports_told++;
}

static void take_at_listener(sim_world *world, const sim_event *event)
{
    sim_process *self = event->link->listener;
    uint64_t now_us = clock_of(world, self), peer = FIRST_ACCEPTED_PEER + event->session;
    if (self->scheduler && event->type == SIM_MESSAGE) {
        pskv_scheduler_receive(self->scheduler, peer, event->message, NULL, now_us);
        if (world->network.sent % 17 == 0)
            ask_for_master_port(world, self);
    } else if (self->scheduler) {
        pskv_scheduler_down(self->scheduler, peer, now_us);
    } else if (event->type == SIM_MESSAGE &&
               !pskv_server_receive(self->server, peer, event->message, now_us)) {
        if (!event->link->dialler->struck && !self->struck)
            sim_fail(world->script.seed, "a server refused a message");
        sim_network_break(&world->network, event->link, event->link->dialled);
    }
}

static void take_control(sim_process *self, const sim_event *event, uint64_t now_us)
{
    pskv_control control;
    if (event->type == SIM_UP) {
        pskv_member_up(self->member, now_us);
    } else if (event->type == SIM_DOWN) {
        pskv_member_down(self->member, now_us);
    } else if (self->client) {
        pskv_client_control(self->client, event->message, now_us);
    } else if (pskv_member_receive(self->member, event->message, now_us, &control)) {
        pskv_server_obey(self->server, &control);
        pskv_control_clear(&control);
    }
}

static pskv_reach draw_reach(sim_world *world)
{
    uint64_t roll = sim_roll(world, 16);
    return roll == 0  ? PSKV_REACH_OTHER_HOST
           : roll % 2 ? PSKV_REACH_SHARED_MEMORY
                      : PSKV_REACH_SAME_HOST;
}

void sim_process_take(sim_world *world, const sim_event *event)
{
    sim_process *self = event->at_listener ? event->link->listener : event->link->dialler;
    uint32_t server = event->link->server;
    uint64_t now_us = clock_of(world, self);
    if (self->stopped || self->frozen)
        return;
    if (event->at_listener)
        take_at_listener(world, event);
    else if (event->link->listener->scheduler)
        take_control(self, event, now_us);
    else if (self->server && event->type != SIM_MESSAGE)
        pskv_server_link(self->server, server, event->type == SIM_UP);
    else if (self->server)
        pskv_server_receive(self->server, server + 1, event->message, now_us);
    else if (event->type == SIM_UP)
        pskv_client_link_up(self->client, server, draw_reach(world), now_us);
    else if (event->type == SIM_DOWN)
        pskv_client_link_down(self->client, server);
    else
        pskv_client_receive(self->client, server, event->message, now_us);
}

/* Each message's peer is an accepted session, or `first_dialled` + a server. */
static void send_all(sim_world *world, sim_process *self, pskv_messages *messages,
                     uint64_t first_dialled)
{
    for (pskv_message *message; (message = pskv_messages_pop(messages));) {
        if (message->peer == LAUNCHER_PEER)
            check_master_port(world, message);
        bool accepted = message->peer > FIRST_ACCEPTED_PEER;
        uint64_t server = message->peer - first_dialled;
        sim_link *link = accepted               ? world->links
                         : server < SIM_SERVERS ? self->links[server]
                                                : NULL;
        while (accepted && link && link->session != message->peer - FIRST_ACCEPTED_PEER)
            link = link->next;
        if (link)
            sim_network_send(&world->network, link, !accepted, link->session, message);
        else
            pskv_message_free(message);
    }
}

static void send_control(sim_world *world, sim_process *self)
{
    if (self->member->redial)
        sim_network_break(&world->network, self->control, true);
    self->member->redial = false;
    for (pskv_message *message; (message = pskv_messages_pop(&self->member->outbox));)
        sim_network_send(&world->network, self->control, true, self->control->session, message);
    if (self->member->state != PSKV_MEMBER_ENDED ||
        (self->actor && !sim_actor_outcome(self->actor)))
        return;
    pskv_log_write(&world->settings.log, PSKV_LOG_INFO, "at %.6f s, %s %u ends. %s",
                   pskv_seconds(world->network.now_us), pskv_role_name(self->role), self->rank,
                   self->member->outcome.message);
    sim_process_stop(world, self);
}

/* Reads fall evenly on all that the job does, and come without pause in a restore. */
static void observe(sim_world *world, sim_process *self)
{
    bool is_due = world->facts.restoring || world->network.sent >= self->read_at_message;
    bool may_read = is_due && world->facts.reads < MOST_READS, may_ask = !self->cut_from_scheduler;
    if (self->reader ? sim_reader_run(self->reader, may_read, may_ask)
                     : sim_observer_run(self->observer, may_read, may_ask))
        self->read_at_message = world->network.sent + sim_roll(world, 10u << sim_roll(world, 6));
}

static sim_process *at_route(sim_world *world, const pskv_route *route)
{
    return route->port ? &world->processes[route->port - 1] : NULL;
}

static uint64_t step_client(sim_world *world, sim_process *self, uint64_t now_us)
{
    if (pskv_client_control_tick(self->client, now_us))
        pskv_client_beat(self->client, self->actor && sim_actor_is_waiting(self->actor), now_us);
    pskv_client_data_tick(self->client, now_us);
    if (self->actor)
        sim_actor_run(self->actor, now_us);
    else if (self->follower)
        sim_follower_run(self->follower, now_us);
    else
        observe(world, self);
    for (uint32_t i = 0; i < world->script.num_servers && pskv_client_route(self->client, i); i++)
        if (pskv_client_link_is_stale(self->client, i))
            self->links[i] = dial(world, self, self->links[i],
                                  at_route(world, pskv_client_route(self->client, i)), i);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_client_flush(self->client, &messages, now_us);
    send_all(world, self, &messages, 0);
    send_control(world, self);
    uint64_t resume_us = self->actor      ? sim_actor_deadline(self->actor)
                         : self->follower ? sim_follower_deadline(self->follower)
                                          : PSKV_NEVER;
    return PSKV_MIN(pskv_member_deadline(self->member), resume_us);
}

/* Tasks take time and end in any order, as on a pool of threads. */
static uint64_t run_tasks(sim_world *world, sim_process *self, uint64_t now_us)
{
    uint64_t deadline_us = PSKV_NEVER;
    bool has_free_thread = false;
    for (size_t i = 0; i < SIM_RUNNING_TASKS; i++) {
        if (self->tasks[i] && self->task_ends_us[i] <= now_us) {
            self->tasks[i]->work.run(&self->tasks[i]->work);
            const sim_life *life = (world->feed ? &world->feed->trained : &world->script)->life;
            if (life && !self->tasks[i]->waits_for_disk)
                sim_copies_check(&world->copies, life, &self->tasks[i]->copy->replica);
            pskv_server_finish(self->server, self->tasks[i], now_us);
            self->tasks[i] = NULL;
        }
    }
    for (size_t i = 0; i < SIM_RUNNING_TASKS; i++) {
        if (!self->tasks[i] && (self->tasks[i] = pskv_server_next_task(self->server, now_us)))
            self->task_ends_us[i] = now_us + sim_roll(world, sim_roll(world, 10) ? 100 : 10000);
        if (self->tasks[i])
            deadline_us = PSKV_MIN(deadline_us, self->task_ends_us[i]);
        else
            has_free_thread = true;
    }
    uint64_t due_us = has_free_thread ? pskv_server_deadline(self->server) : PSKV_NEVER;
    return PSKV_MIN(deadline_us, due_us);
}

static uint64_t step_server(sim_world *world, sim_process *self, uint64_t now_us)
{
    if (pskv_member_tick(self->member, now_us))
        pskv_member_beat(self->member, &(pskv_pulse){0}, now_us);
    uint64_t deadline_us = run_tasks(world, self, now_us);
    for (pskv_route to; pskv_server_next_dial(self->server, &to);)
        self->links[to.server] =
            dial(world, self, self->links[to.server], at_route(world, &to), to.server);
    if (pskv_server_failure(self->server))
        sim_fail(world->script.seed, "a server %s", pskv_server_failure(self->server)->message);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_server_flush(self->server, &messages);
    send_all(world, self, &messages, 1);
    for (pskv_control news; pskv_server_next_report(self->server, &news);)
        pskv_channel_send(&self->member->channel, &news);
    send_control(world, self);
    return PSKV_MIN(deadline_us, pskv_member_deadline(self->member));
}

/* Most writes are quick, and a few outlast every timeout but the one for joining. */
static void begin_write(sim_world *world, sim_process *self, uint64_t now_us)
{
    self->entry_is_whole = world->num_records == 0 || sim_roll(world, 20) == 0;
    self->entry = pskv_journal_entry(pskv_scheduler_journal(self->scheduler), self->entry_is_whole);
    uint32_t longest_us = sim_roll(world, 100) ? 10u << 3 * sim_roll(world, 5) : 35 * PSKV_SECOND;
    self->durable_at_us = now_us + sim_roll(world, longest_us);
}

static uint64_t step_scheduler(sim_world *world, sim_process *self, uint64_t now_us)
{
    pskv_journal *journal = pskv_scheduler_journal(self->scheduler);
    if (self->entry.owner && now_us >= self->durable_at_us) {
        keep_entry(world, self);
        pskv_journal_end_write(journal, true);
    }
    pskv_scheduler_tick(self->scheduler, now_us);
    if (pskv_journal_begin_write(journal))
        begin_write(world, self, now_us);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_scheduler_flush(self->scheduler, &messages);
    if (!world->settings.state_file || (!self->entry.owner && !journal->job->unjournaled)) {
        world->start_is_recorded = world->started;
        world->replication_is_recorded = true;
    }
    send_all(world, self, &messages, 0);
    if (pskv_scheduler_outcome(self->scheduler))
        sim_process_stop(world, self);
    uint64_t deadline_us = pskv_scheduler_deadline(self->scheduler);
    return self->entry.owner ? PSKV_MIN(deadline_us, self->durable_at_us) : deadline_us;
}

uint64_t sim_process_step(sim_world *world, sim_process *process)
{
    uint64_t now_us = clock_of(world, process);
    uint64_t deadline_us = process->client   ? step_client(world, process, now_us)
                           : process->server ? step_server(world, process, now_us)
                                             : step_scheduler(world, process, now_us);
    return deadline_us == PSKV_NEVER ? PSKV_NEVER : deadline_us + process->lag_us;
}

void sim_process_free(sim_world *world, sim_process *process)
{
    if (process->client) {
        pskv_client_fail(process->client, &(pskv_error){PSKV_ERR_JOB_FAILED, "is over"}, 0);
        if (process->actor)
            sim_actor_free(process->actor);
        sim_observer_free(process->observer);
        sim_follower_free(process->follower);
        sim_reader_free(process->reader);
        pskv_client_free(process->client);
    } else if (process->server) {
        pskv_stats stats = {0};
        pskv_server_ask_for_stats(process->server, clock_of(world, process));
        pskv_server_take_stats(process->server, &stats);
        world->totals->repeated_pushes += stats.repeats;
        world->totals->deferrals += stats.deferrals;
        pskv_stats_clear(&stats);
        pskv_server_free(process->server);
        pskv_member_clear(process->member);
    }
    pskv_slice_drop(&process->entry);
    pskv_scheduler_free(process->scheduler);
}
