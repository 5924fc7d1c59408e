/* A simulated job, shared by the files that drive it, strike it and judge it. */
#pragma once

#include "scheduler/scheduler.h"
#include "server/server.h"
#include "tests/sim/actor.h"
#include "tests/sim/copies.h"
#include "tests/sim/follower.h"
#include "tests/sim/network.h"
#include "tests/sim/observer.h"
#include "tests/sim/reader.h"
#include "tests/sim/world.h"

#define SIM_STRIKES 3
#define SIM_PROCESSES (SIM_WORKERS + SIM_SERVERS + 2 + SIM_STRIKES)
#define SIM_RUNNING_TASKS 3
#define SIM_MASTER_PORT 29777

/* A server's port is 1 + its place among the processes. */
typedef struct sim_process {
    pskv_role role;
    uint32_t rank;
    bool stopped, frozen;
    bool struck; /* how it ends is then not judged */
    bool cut_from_scheduler, cut_from_servers, cut_from_workers;
    uint64_t lag_us;                                              /* of its clock */
    uint64_t frozen_at_us, heal_at_us, kill_at_us, restart_at_us; /* the last three 0 for never */

    pskv_member *member;
    sim_link *control;
    sim_link *links[SIM_SERVERS]; /* by server: a worker's, or a primary's to its backups */

    pskv_client *client;
    sim_actor *actor; /* one of these four */
    sim_observer *observer;
    sim_follower *follower;
    sim_reader *reader;
    uint64_t read_at_message; /* the observer's next read, as the network counts them */

    pskv_member server_member;
    pskv_server *server;
    pskv_task *tasks[SIM_RUNNING_TASKS];
    uint64_t task_ends_us[SIM_RUNNING_TASKS];

    pskv_scheduler *scheduler;
    pskv_slice entry; /* of the journal, on its way to the disk until `durable_at_us` */
    bool entry_is_whole;
    uint64_t durable_at_us;
} sim_process;

#define SIM_WORST_LOSS 0.08

typedef enum sim_mishap {
    SIM_NONE,
    /* These end the job. */
    SIM_KILL,
    SIM_FREEZE,
    SIM_CUT, /* one link between a worker and a server */
    SIM_DEADLOCK,
    SIM_ORDEAL /* several strikes, which the job is set up to survive */
} sim_mishap;

typedef struct sim_world {
    sim_script script;
    sim_facts facts;
    sim_feed *feed; /* of a serving job; otherwise NULL */
    sim_copies copies;
    sim_network network;
    pskv_settings settings;
    sim_totals *totals;

    sim_process processes[SIM_PROCESSES];
    size_t num_processes;
    sim_process *observer; /* or NULL */
    sim_link *links;
    pskv_slice *records; /* the scheduler's state file */
    size_t num_records, records_capacity;

    sim_mishap mishap;
    sim_process *victim;        /* of a mishap that ends the job */
    uint64_t strike_at_message; /* as the network counts them */
    uint32_t strikes_left;
    bool strikes_saves; /* all strikes of an ordeal wait for a save or a restore */
    /* What the scheduler has announced. */
    bool started, start_is_recorded, ending, replicated, replication_is_recorded;
    uint32_t unnoticed_deaths;
    bool recovering;      /* since the last strike, as far as is known */
    bool may_lose_a_copy; /* a server was struck before its replacement was filled */
} sim_world;

static inline uint32_t sim_roll(sim_world *world, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&world->network.random, bound);
}

/* process.c: the drivers. */
sim_process *sim_process_start(sim_world *world, pskv_role role, uint32_t rank);
/* It closes its connections. */
void sim_process_stop(sim_world *world, sim_process *process);
void sim_process_take(sim_world *world, const sim_event *event);
/* Returns its deadline. */
uint64_t sim_process_step(sim_world *world, sim_process *process);
void sim_process_free(sim_world *world, sim_process *process);
/* After a process has been frozen or cut off, or has come back. */
void sim_links_update(sim_world *world);

/* mishap.c */
/* Before the script is made. Returns whether a worker is to be mortal. */
bool sim_mishap_choose(sim_world *world);
/* After that, and before any process starts. */
void sim_mishap_prepare(sim_world *world);
void sim_mishap_notice(void *world, const pskv_notice *notice);
/* Strikes, heals and restarts as is due. Returns its deadline. */
uint64_t sim_mishap_step(sim_world *world);
