/* Runs seeded jobs in the simulation. A failure prints its seed; --first-seed repeats it. */
#include <inttypes.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include "common/config/options.h"
#include "tests/sim/actor.h"
#include "tests/sim/world.h"

/* So many jobs must show every kind of trouble, or the simulation has stopped causing it. */
#define ENOUGH_JOBS 2000

typedef struct choices {
    int64_t jobs, first_seed;
    bool life, saving, serving, verbose;
} choices;

static const pskv_option flags[] = {
    {"jobs", NULL, PSKV_OPTION_INTEGER, offsetof(choices, jobs), "3000", "How many to run",
     .min = 1, .max = 1e12},
    {"first-seed", NULL, PSKV_OPTION_INTEGER, offsetof(choices, first_seed), "1",
     "The first job's seed", .max = 1e15},
    {"life", NULL, PSKV_OPTION_SWITCH, offsetof(choices, life),
     .help = "Give each job a table whose rows come and go, and only one other key"},
    {"saving", NULL, PSKV_OPTION_SWITCH, offsetof(choices, saving),
     .help = "Give each job such a table, and end most generations with a save"},
    {"serving", NULL, PSKV_OPTION_SWITCH, offsetof(choices, serving),
     .help = "Run only jobs that serve checkpoints"},
    {"verbose", NULL, PSKV_OPTION_SWITCH, offsetof(choices, verbose),
     .help = "Print each strike, and the scheduler's log"},
    {0},
};

void sim_fail(uint64_t seed, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    printf("seed %" PRIu64 ": ", seed);
    vprintf(format, args);
    va_end(args);
    printf("\n");
    fflush(stdout);
    _Exit(1);
}

int main(int argc, char **argv)
{
    choices chosen = {0};
    pskv_arguments arguments = {.count = argc - 1, .words = argv + 1};
    pskv_error error = {PSKV_OK, "usage: sim [FLAG...]"};
    pskv_options_default(flags, &chosen);
    if (pskv_options_parse(flags, 0, &arguments, &chosen, &error) != PSKV_OK || arguments.help ||
        arguments.count > 0) {
        fprintf(stderr, "%s\n", error.message);
        pskv_options_help(flags, 0, stderr);
        return 2;
    }
    sim_mix mix = chosen.serving  ? SIM_ONLY_SERVING
                  : chosen.saving ? SIM_MOSTLY_SAVES
                  : chosen.life   ? SIM_MOSTLY_LIFE
                                  : SIM_ALL_KINDS;
    sim_totals all = {0};
    for (int64_t job = 0; job < chosen.jobs; job++)
        sim_world_run((uint64_t)(chosen.first_seed + job), mix, chosen.verbose, &all);
    printf("%" PRIu64 " jobs finished, %" PRIu64 " named a death or a cut link, %" PRIu64
           " named a deadlock\n%" PRIu64 " messages: %" PRIu64 " lost, %" PRIu64 " repeated\n"
           "%" PRIu64 " pushes arrived again; %" PRIu64 " were deferred, and %" PRIu64
           " copied late\n",
           all.finished, all.deaths, all.deadlocks, all.messages, all.lost, all.repeated,
           all.repeated_pushes, all.deferrals, all.late_copies);
    printf("observers read %" PRIu64 " times, %" PRIu64 " of them in a restore\n"
           "restarted workers did %" PRIu64 " restores, and skipped %" PRIu64 "\n",
           all.reads, all.reads_in_restores, all.late_restores, all.skipped_restores);
    printf("%" PRIu64 " scans ended, %" PRIu64 " of them across a round\n"
           "backups were compared %" PRIu64 " times, and had half a table %" PRIu64 " times\n",
           all.scans, all.long_scans, all.compared_copies, all.half_copies);
    const sim_save_counts *saves = &all.saves;
    printf("%" PRIu64 " saves were read beside pushes, and %" PRIu64 " lost their instant\n%" PRIu64
           " were of changes, which removed %" PRIu64 " ids and let %" PRIu64 " expire; %" PRIu64
           " were compared with a full one\n",
           saves->beside_pushes, saves->lost, saves->of_changes, saves->removed, saves->expired,
           saves->compared);
    const sim_serving_counts *serving = &all.serving;
    printf("serving jobs loaded changes %" PRIu64 " times, and gave up %" PRIu64 " loads\n%" PRIu64
           " reads came in a load, %" PRIu64 " were of an older checkpoint, and %" PRIu64
           " found theirs gone\n",
           serving->of_changes, serving->failed, serving->reads_in_loads, serving->reads_of_older,
           serving->gone);
    bool varied = all.long_scans && all.compared_copies && all.half_copies &&
                  all.reads_in_restores && all.late_restores && all.skipped_restores &&
                  all.finished && all.deaths && all.deadlocks && all.lost && all.repeated &&
                  all.repeated_pushes && all.deferrals && all.late_copies && all.ports_told;
    bool has_saved = saves->beside_pushes && saves->removed && saves->expired && saves->compared;
    varied &= has_saved;
    bool has_served = serving->of_changes && serving->failed && serving->reads_in_loads &&
                      serving->reads_of_older;
    varied &= has_served || mix != SIM_ALL_KINDS;
    for (pskv_role role = PSKV_WORKER; role <= PSKV_SCHEDULER; role++) {
        printf("%" PRIu64 " times a %s died or was cut off in a job set up for it: %" PRIu64
               " in a barrier, %" PRIu64 " in a save, %" PRIu64 " in a restore, %" PRIu64
               " in another recovery\n",
               all.recoveries[role], pskv_role_name(role), all.in_barrier[role], all.in_save[role],
               all.in_restore[role], all.in_recovery[role]);
        varied &= all.in_barrier[role] && all.in_save[role] && all.in_restore[role] &&
                  all.in_recovery[role];
    }
    varied = mix == SIM_ONLY_SERVING ? has_served : mix == SIM_MOSTLY_SAVES ? has_saved : varied;
    return varied || chosen.jobs < ENOUGH_JOBS ? 0 : 1;
}
