/* What goes wrong in a simulated job. Strikes come after a random number of messages, and so fall
 * evenly on all that the job does. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/monitor/monitor.h"
#include "tests/sim/state.h"

bool sim_mishap_choose(sim_world *world)
{
    uint32_t lot = sim_roll(world, 20);
    world->mishap = lot < 7 ? SIM_NONE : lot < 11 ? SIM_KILL + lot - 7 : SIM_ORDEAL;
    return world->mishap == SIM_ORDEAL && sim_roll(world, 5) < 2;
}

static void prepare_deadlock(sim_world *world)
{
    sim_script *script = &world->script;
    if (script->num_workers < 2 || script->num_keys < 2)
        world->mishap = SIM_NONE;
    for (uint32_t key = 0; key < script->num_keys && world->mishap == SIM_DEADLOCK; key++) {
        script->keys[key].kind = SIM_ALL_REDUCE;
        script->keys[key].staleness = 0;
    }
}

void sim_mishap_prepare(sim_world *world)
{
    pskv_settings *settings = &world->settings;
    bool ordeal = world->mishap == SIM_ORDEAL, harmless = world->mishap == SIM_NONE;
    if (world->mishap == SIM_DEADLOCK)
        prepare_deadlock(world);
    else if (!harmless)
        world->strikes_left = ordeal ? 1 + sim_roll(world, SIM_STRIKES) : 1;
    world->strike_at_message = sim_roll(world, 100u << sim_roll(world, 4));
    if (world->script.life || world->feed) /* a table has few rows at first */
        world->strike_at_message *= 1 + sim_roll(world, 8);
    bool may_replicate = world->mishap >= SIM_DEADLOCK || world->mishap == SIM_NONE;
    if (may_replicate && world->script.num_servers > 1 && (ordeal || sim_roll(world, 4) == 0))
        settings->replicas = 2;
    if (ordeal || sim_roll(world, 4) == 0)
        settings->state_file = "simulated";
    if (sim_script_has_mortal(&world->script)) {
        settings->max_restarts = SIM_STRIKES + SIM_STRIKES;
        if (world->script.num_workers > 1 && sim_roll(world, 2))
            settings->min_workers = world->script.num_workers - 1;
    }
}

static void tell(const sim_world *world, const sim_process *process, const char *what)
{
    pskv_log_write(&world->settings.log, PSKV_LOG_INFO, "at %.6f s, %s %u %s",
                   pskv_seconds(world->network.now_us), pskv_role_name(process->role),
                   process->rank, what);
}

void sim_mishap_notice(void *context, const pskv_notice *notice)
{
    sim_world *world = context;
    world->started |= notice->type == PSKV_NOTICE_STARTED;
    world->ending |= notice->type == PSKV_NOTICE_FINISHED || notice->type == PSKV_NOTICE_FAILED;
    if (notice->type == PSKV_NOTICE_DIED && notice->role == PSKV_SERVER)
        world->unnoticed_deaths -= world->unnoticed_deaths > 0;
    if (notice->type == PSKV_NOTICE_REPLICATED && world->unnoticed_deaths == 0) {
        world->replicated = true;
        world->replication_is_recorded = world->recovering = false;
    }
}

/* The latest process of a rank, if it is well and has joined. */
static sim_process *find_well(sim_world *world, pskv_role role, uint32_t rank)
{
    sim_process *process = &world->processes[world->num_processes - 1];
    while (process->role != role || process->rank != rank)
        process--;
    bool joined = !process->member || process->member->state == PSKV_MEMBER_JOINED;
    return !process->stopped && !process->struck && joined ? process : NULL;
}

static void freeze(sim_world *world, sim_process *victim)
{
    tell(world, victim, "freezes");
    victim->frozen = true;
    victim->frozen_at_us = world->network.now_us;
}

static bool end_the_job(sim_world *world)
{
    /* A node that is gone before all have joined is only missed when their time to join is up. */
    for (size_t i = 0; i < world->num_processes; i++)
        if (world->processes[i].member && world->processes[i].member->state == PSKV_MEMBER_JOINING)
            return false;
    pskv_role role = world->mishap == SIM_CUT ? PSKV_WORKER : sim_roll(world, 3);
    uint32_t counts[] = {world->script.num_workers, world->script.num_servers, 1};
    sim_process *victim = world->victim = find_well(world, role, sim_roll(world, counts[role]));
    if (!victim)
        return false;
    victim->struck = world->mishap != SIM_CUT;
    if (world->mishap == SIM_KILL)
        sim_process_stop(world, victim);
    else if (world->mishap == SIM_FREEZE)
        freeze(world, victim);
    return true;
}

static void strike_scheduler(sim_world *world, sim_process *victim)
{
    uint64_t now_us = world->network.now_us;
    /* Nodes wait two timeouts after they last heard of any scheduler. */
    if (victim == world->processes && sim_roll(world, 4) == 0) {
        freeze(world, victim);
        victim->kill_at_us = victim->restart_at_us = now_us + 11 * PSKV_SECOND;
    } else {
        victim->kill_at_us = now_us;
        victim->restart_at_us = now_us + 1 + sim_roll(world, 2 * PSKV_SECOND);
    }
    world->started = world->start_is_recorded;
    world->replicated &= world->replication_is_recorded;
    world->totals->recoveries[PSKV_SCHEDULER]++;
}

/* One that was frozen or cut off comes back after it was declared dead, and finds itself replaced.
 * One that has only lost the scheduler goes on talking to all others meanwhile. */
static void strike_node(sim_world *world, sim_process *victim)
{
    uint64_t now_us = world->network.now_us;
    uint32_t way = sim_roll(world, 4);
    if (way == 0)
        victim->kill_at_us = now_us;
    else if (way == 1)
        freeze(world, victim);
    else
        tell(world, victim, way == 2 ? "loses the scheduler" : "is cut off");
    victim->cut_from_scheduler = way >= 2;
    victim->cut_from_servers = victim->cut_from_workers = way == 3;
    victim->heal_at_us = way > 0 ? now_us + 45 * PSKV_SECOND + sim_roll(world, PSKV_SECOND) : 0;
    /* The observer alone still reaches this server, and does not hear that it is replaced. */
    if (victim->role == PSKV_SERVER && way == 2 && world->observer) {
        victim->cut_from_workers = true;
        world->observer->struck = world->observer->cut_from_scheduler = true;
    }
    /* The table is then copied to its successor while workers still use it. */
    bool is_awaited = victim->role == PSKV_SERVER && world->script.life && sim_roll(world, 2);
    bool needed = victim->role == PSKV_WORKER && world->settings.min_workers < 0;
    if (is_awaited)
        victim->restart_at_us = now_us + 1;
    else if (needed || sim_roll(world, 4))
        victim->restart_at_us = now_us + 1 + sim_roll(world, 100u << 3 * sim_roll(world, 7));
    if (victim->role == PSKV_SERVER) {
        world->may_lose_a_copy |= !world->replicated || !world->replication_is_recorded;
        world->replicated = false;
        world->unnoticed_deaths++;
    }
    world->totals->recoveries[victim->role]++;
}

static bool any_actor(const sim_world *world, bool (*is)(const sim_actor *actor))
{
    for (size_t i = 0; i < world->num_processes; i++)
        if (world->processes[i].actor && !world->processes[i].stopped &&
            is(world->processes[i].actor))
            return true;
    return false;
}

static void count_circumstances(sim_world *world, pskv_role role)
{
    world->totals->in_barrier[role] += any_actor(world, sim_actor_is_in_barrier);
    world->totals->in_save[role] += any_actor(world, sim_actor_is_saving);
    world->totals->in_restore[role] += any_actor(world, sim_actor_is_restoring);
    world->totals->in_recovery[role] += world->recovering;
}

static bool has_late_backup(const sim_world *world)
{
    const sim_process *process = &world->processes[world->num_processes - 1];
    while (!process->scheduler)
        process--;
    const pskv_partition_map *map = pskv_scheduler_monitor(process->scheduler)->partitions;
    for (uint32_t i = 0; i < map->num_partitions; i++)
        if (map->holdings[i].epoch > 1)
            return true;
    return world->facts.server_strikes > 0;
}

static bool try_the_job(sim_world *world)
{
    pskv_role role = sim_script_has_mortal(&world->script) && sim_roll(world, 2)
                         ? PSKV_WORKER
                         : 1 + sim_roll(world, 2);
    if (world->script.life && world->settings.replicas > 1 && sim_roll(world, 2))
        role = PSKV_SERVER;
    uint32_t rank = role == PSKV_WORKER   ? world->script.mortal
                    : role == PSKV_SERVER ? sim_roll(world, world->script.num_servers)
                                          : 0;
    sim_process *victim = find_well(world, role, rank);
    bool unsafe = role == PSKV_SERVER && !world->replicated && sim_roll(world, 8) > 0;
    /* A scheduler can always be struck, and would use up the strikes. */
    if (role == PSKV_SCHEDULER && sim_roll(world, 3) > 0)
        return false;
    /* Only a scheduler's death is survived before the job has started. */
    if (!victim || world->ending || unsafe ||
        (role == PSKV_SERVER && world->settings.replicas < 2) ||
        (role == PSKV_SCHEDULER ? world->num_records == 0 : !world->start_is_recorded))
        return false;
    count_circumstances(world, role);
    if (role == PSKV_SERVER && world->replicated && sim_roll(world, 6) == 0) {
        /* Only its links to other servers: it loses its backup, and is dropped as one. */
        tell(world, victim, "loses the other servers");
        victim->cut_from_servers = true;
        victim->heal_at_us = world->network.now_us + 1 + sim_roll(world, 20 * PSKV_SECOND);
        world->strikes_left = 1;
        return true;
    }
    if (role == PSKV_SCHEDULER && !world->recovering && sim_roll(world, 4) == 0) {
        /* For less than the nodes' time to reconnect: after that, it takes them all for dead. */
        tell(world, victim, "is cut off");
        victim->cut_from_servers = victim->cut_from_workers = true;
        victim->heal_at_us = world->network.now_us + 1 + sim_roll(world, 2 * PSKV_SECOND);
        world->totals->recoveries[role]++;
        world->strikes_left = 1;
        return true;
    }
    victim->struck = world->recovering = true;
    world->facts.worker_strikes += role == PSKV_WORKER;
    world->facts.late_backup_took_over |= role == PSKV_SERVER && has_late_backup(world);
    world->facts.server_strikes += role == PSKV_SERVER;
    (role == PSKV_SCHEDULER ? strike_scheduler : strike_node)(world, victim);
    return true;
}

static void heal(sim_world *world, sim_process *process)
{
    tell(world, process, "comes back");
    if (process->frozen)
        process->lag_us += world->network.now_us - process->frozen_at_us;
    process->frozen = process->cut_from_scheduler = false;
    process->cut_from_servers = process->cut_from_workers = false;
    sim_links_update(world);
}

/* Whether its time has come, which it does once. If not, it lowers the deadline. */
static bool is_due(const sim_world *world, uint64_t *at_us, uint64_t *deadline_us)
{
    bool due = *at_us && *at_us <= world->network.now_us;
    *at_us = due ? 0 : *at_us;
    *deadline_us = *at_us ? PSKV_MIN(*deadline_us, *at_us) : *deadline_us;
    return due;
}

/* The worst network can keep a backup's answers away for so long that it is given up. */
static bool has_lost_a_backup(const sim_world *world, const sim_process *process)
{
    if (world->network.loss < SIM_WORST_LOSS || !process->scheduler || process->stopped)
        return false;
    const pskv_partition_map *map = pskv_scheduler_monitor(process->scheduler)->partitions;
    for (uint32_t i = 0; i < map->num_partitions; i++)
        if (map->holdings[i].shunned_us > 0 && !map->holdings[i].is_whole)
            return true;
    return false;
}

uint64_t sim_mishap_step(sim_world *world)
{
    uint64_t deadline_us = PSKV_NEVER;
    for (size_t i = 0; i < world->num_processes; i++)
        world->replicated &= !has_lost_a_backup(world, &world->processes[i]);
    /* Saves and restores are short, and would seldom be hit otherwise. */
    bool is_working = world->facts.restoring || any_actor(world, sim_actor_is_saving);
    bool waits_for_work =
        world->mishap == SIM_ORDEAL &&
        (world->strikes_saves || (world->script.seed % 4 == 0 && world->strikes_left == 1));
    if (world->strikes_left > 0 &&
        (waits_for_work ? is_working && sim_roll(world, 10) == 0
                        : world->network.sent >= world->strike_at_message)) {
        bool struck = world->mishap == SIM_ORDEAL ? try_the_job(world) : end_the_job(world);
        world->strikes_left -= struck;
        world->strike_at_message =
            world->network.sent + 1 + sim_roll(world, struck ? 10u << sim_roll(world, 8) : 40);
        sim_links_update(world);
    }
    for (size_t i = 0; i < world->num_processes; i++) {
        sim_process *each = &world->processes[i];
        if (is_due(world, &each->kill_at_us, &deadline_us)) {
            tell(world, each, "is killed");
            sim_process_stop(world, each);
        }
        if (is_due(world, &each->heal_at_us, &deadline_us))
            heal(world, each);
        if (is_due(world, &each->restart_at_us, &deadline_us) &&
            (!world->ending || each->scheduler))
            tell(world, sim_process_start(world, each->role, each->rank), "is restarted");
    }
    return deadline_us;
}
