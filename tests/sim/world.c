#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "tests/sim/pace.h"
#include "tests/sim/state.h"

#define LONGEST_JOB_US (1000 * PSKV_SECOND)
/* One job in so many has the table of life.h, which about doubles its work. */
#define LIFE_EVERY 3
#define SERVING_EVERY 11
#define MANY_SAVES_EVERY 7 /* two jobs in so many */

static void choose_conditions(sim_world *world, bool verbose)
{
    static const char *const settings[] = {"PSKV_TIMEOUT=10",      "PSKV_GRACE=5",
                                           "PSKV_LOG=silent",      "PSKV_HOST_NAME=sim",
                                           "DMLC_PS_ROOT_URI=sim", NULL};
    static const double chances[] = {0, 0.002, 0.02, SIM_WORST_LOSS};
    PSKV_ASSERT(pskv_settings_load(settings, &world->settings, NULL) == PSKV_OK &&
                pskv_settings_finish(&world->settings, PSKV_WORKER, NULL) == PSKV_OK);
    if (verbose)
        world->settings.log.level = PSKV_LOG_INFO;
    world->network.max_delay_us = 50u << (3 * sim_roll(world, 4));
    world->network.loss = chances[sim_roll(world, 4)];
    world->network.repetition = chances[sim_roll(world, 4)] * 3;
    world->settings.num_workers = world->script.num_workers;
    world->settings.num_servers = world->script.num_servers;
    world->settings.supervised = world->script.seed % 2;
    world->settings.serves = world->feed;
    world->settings.master_port = SIM_MASTER_PORT;
    world->settings.partitions_per_server =
        world->script.num_partitions / world->script.num_servers;
    world->settings.hold_bytes = sim_roll(world, 2) ? -1 : 300 * (int64_t)sim_roll(world, 3);
    world->settings.chunk_bytes = 64 << sim_roll(world, 4);
    world->settings.window_bytes = 1 << (6 + sim_roll(world, 8));
}

static void add_life(sim_world *world)
{
    world->script.life = sim_life_new(&world->script);
    sim_sweeps_slowly = sim_roll(world, 2);
    /* Repeats come late enough for another worker to have deleted or updated a row. */
    world->network.most_late_us = 40 * PSKV_MS + 20 * world->network.max_delay_us;
    if (sim_roll(world, 2))
        world->network.repetition = 3 * SIM_WORST_LOSS;
}

static void play(sim_world *world)
{
    for (bool running = true; running;) {
        sim_event event;
        if (sim_network_next(&world->network, &event)) {
            sim_process_take(world, &event);
            pskv_message_free(event.message);
        }
        uint64_t next_us = sim_mishap_step(world);
        running = false;
        for (sim_process *each = world->processes; each < world->processes + world->num_processes;
             each++) {
            if (each->stopped || each->frozen)
                continue;
            uint64_t deadline_us = sim_process_step(world, each);
            next_us = PSKV_MIN(next_us, deadline_us);
            running |= !each->stopped;
        }
        running |= next_us != PSKV_NEVER;
        next_us = PSKV_MIN(next_us, sim_network_deadline(&world->network));
        if (running && next_us > LONGEST_JOB_US)
            sim_fail(world->script.seed, "the job hangs");
        if (running)
            world->network.now_us = PSKV_MAX(next_us, world->network.now_us);
    }
}

/* A worker that is giving a first value or loading a checkpoint cannot be replaced. Its successor
 * is refused even if its last message, which ends that work, is already on its way. */
static bool died_at_work(const sim_world *world, const char *message)
{
    bool refused = false;
    for (size_t i = 0; i < world->num_processes; i++)
        refused |= world->processes[i].role == PSKV_WORKER &&
                   strstr(world->processes[i].member->outcome.message, "its rank is taken");
    return (!world->feed &&
            (strstr(message, "its first value") || strstr(message, "loading a checkpoint"))) ||
           (refused && strstr(message, "was not restarted"));
}

/* Whether a failure is one that the mishap explains, and says so. */
static bool is_explained(const sim_world *world, const char *message)
{
    const sim_process *victim = world->victim;
    char blamed[64];
    if (world->mishap == SIM_ORDEAL)
        return (world->may_lose_a_copy && strstr(message, "the only whole copy")) ||
               (sim_script_has_mortal(&world->script) && died_at_work(world, message));
    if (world->mishap == SIM_DEADLOCK)
        snprintf(blamed, sizeof blamed, "deadlock: worker");
    else if (!victim)
        return false;
    else if (world->mishap == SIM_CUT)
        snprintf(blamed, sizeof blamed, "server 0 on sim at");
    else if (victim->scheduler)
        snprintf(blamed, sizeof blamed, "the scheduler on sim");
    else
        snprintf(blamed, sizeof blamed, "%s %u on sim", pskv_role_name(victim->role), victim->rank);
    return strstr(message, blamed);
}

/* The scheduler of a failed job tells the cause only for a moment, which the worst network can
 * keep from a node. */
static bool missed_the_cause(const sim_world *world, const sim_process *node)
{
    const sim_process *last = world->processes + world->num_processes - 1;
    while (last->role != PSKV_SCHEDULER)
        last--;
    return world->network.loss >= SIM_WORST_LOSS && node->member && !last->struck &&
           pskv_scheduler_outcome(last->scheduler)->status != PSKV_OK &&
           strstr(node->member->outcome.message, "the scheduler on sim");
}

static void judge(const sim_world *world, sim_totals *totals)
{
    bool failed = false;
    for (const sim_process *each = world->processes; each < world->processes + world->num_processes;
         each++) {
        bool came_too_late =
            each->member && !each->member->welcome.job_id &&
            each >= world->processes + 1 + world->script.num_workers + world->script.num_servers;
        bool saw_the_end =
            each->role == PSKV_OBSERVER && each->member->outcome.status == PSKV_ERR_CLOSED;
        if (each->struck || came_too_late || saw_the_end)
            continue;
        const pskv_error *outcome = each->scheduler ? pskv_scheduler_outcome(each->scheduler)
                                    : each->actor   ? sim_actor_outcome(each->actor)
                                                    : &each->member->outcome;
        if (outcome->status == PSKV_OK && world->mishap == SIM_DEADLOCK)
            sim_fail(world->script.seed, "a deadlock went unnoticed");
        if (outcome->status != PSKV_OK && !is_explained(world, outcome->message) &&
            !missed_the_cause(world, each))
            sim_fail(world->script.seed, "%s %u failed, with mishap %d: %s",
                     pskv_role_name(each->role), each->rank, world->mishap, outcome->message);
        failed |= outcome->status != PSKV_OK;
    }
    totals->finished += !failed;
    totals->deaths += failed && world->mishap != SIM_DEADLOCK;
    totals->deadlocks += failed && world->mishap == SIM_DEADLOCK;
    totals->late_copies += world->facts.late_copies;
    totals->reads += world->facts.reads;
    totals->reads_in_restores += world->facts.reads_in_restores;
    totals->late_restores += world->facts.late_restores;
    totals->skipped_restores += world->facts.skipped_restores;
    totals->scans += world->facts.scans;
    totals->long_scans += world->facts.long_scans;
    totals->compared_copies += world->facts.compared_copies;
    totals->half_copies += world->facts.half_copies;
    totals->saves.beside_pushes += world->facts.saves.beside_pushes;
    totals->saves.of_changes += world->facts.saves.of_changes;
    totals->saves.compared += world->facts.saves.compared;
    totals->saves.removed += world->facts.saves.removed;
    totals->saves.expired += world->facts.saves.expired;
    totals->saves.lost += world->facts.saves.lost;
    totals->serving.of_changes += world->facts.serving.of_changes;
    totals->serving.failed += world->facts.serving.failed;
    totals->serving.reads_of_older += world->facts.serving.reads_of_older;
    totals->serving.reads_in_loads += world->facts.serving.reads_in_loads;
    totals->serving.gone += world->facts.serving.gone;
    totals->messages += world->network.sent;
    totals->lost += world->network.lost;
    totals->repeated += world->network.repeated;
}

static void tear_down(sim_world *world)
{
    sim_network_clear(&world->network);
    for (size_t i = 0; i < world->num_processes; i++)
        sim_process_free(world, &world->processes[i]);
    for (sim_link *link; (link = world->links); free(link))
        world->links = link->next;
    while (world->num_records > 0)
        pskv_slice_drop(&world->records[--world->num_records]);
    free(world->records);
    for (size_t i = 0; i < SIM_DIRECTORIES; i++)
        free(world->facts.saved[i]);
    sim_feed_free(world->feed);
    free(world->script.life);
    free(world);
}

/* The feed keeps the script of the job whose checkpoints are served. */
static void prepare_serving(sim_world *world, uint64_t seed)
{
    bool has_mortal = sim_mishap_choose(world);
    world->mishap = world->mishap == SIM_DEADLOCK ? SIM_NONE : world->mishap;
    sim_script_make(&world->script, seed, false, false, &world->facts);
    world->feed = sim_feed_new(&world->script);
    world->script.num_workers = 1;
    world->script.mortal = has_mortal ? 0 : SIM_WORKERS;
    sim_sweeps_slowly = sim_roll(world, 2);
}

void sim_world_run(uint64_t seed, sim_mix mix, bool verbose, sim_totals *totals)
{
    sim_world *world = pskv_memory_new(1, sizeof *world);
    world->totals = totals;
    world->network.random = pskv_mix(seed + 2);
    bool mostly_life = mix == SIM_MOSTLY_LIFE;
    bool serves = mix == SIM_ONLY_SERVING || (mix == SIM_ALL_KINDS && seed % SERVING_EVERY == 0);
    bool saves_often = mix == SIM_MOSTLY_SAVES || seed % MANY_SAVES_EVERY < 2;
    world->strikes_saves = mix == SIM_MOSTLY_SAVES && sim_roll(world, 2);
    if (serves)
        prepare_serving(world, seed);
    else
        sim_script_make(&world->script, seed, sim_mishap_choose(world), saves_often, &world->facts);
    choose_conditions(world, verbose);
    if (!serves && world->mishap != SIM_DEADLOCK &&
        (mostly_life || mix == SIM_MOSTLY_SAVES ||
         (seed % SIM_SMALL_KEYS_EVERY != 0 && sim_roll(world, LIFE_EVERY) == 0)))
        add_life(world);
    if (mostly_life && world->script.life)
        world->script.num_keys = 1;
    sim_copies_slowly = sim_roll(world, 4) < (world->script.life ? 3 : 1);
    sim_pins_little = !serves && pskv_mix(seed + 12) % 3 == 0;
    sim_mishap_prepare(world);
    sim_process_start(world, PSKV_SCHEDULER, 0);
    for (uint32_t rank = 0; rank < world->script.num_workers; rank++)
        sim_process_start(world, PSKV_WORKER, rank);
    for (uint32_t rank = 0; rank < world->script.num_servers; rank++)
        sim_process_start(world, PSKV_SERVER, rank);
    /* In a deadlock, workers leave the script. */
    if (serves || (world->mishap != SIM_DEADLOCK && sim_roll(world, 2)))
        world->observer = sim_process_start(world, PSKV_OBSERVER, 0);
    if (serves && sim_roll(world, 2))
        sim_process_start(world, PSKV_OBSERVER, 0);
    play(world);
    judge(world, totals);
    tear_down(world);
}
