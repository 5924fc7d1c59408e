/* How long the scheduler waits for a job's nodes, with and without a launcher that watches them. */
#include "scheduler/monitor/monitor.h"
#include "tests/unit/support/scheduler_rig.h"
#include "tests/unit/support/unit.h"

enum {
    WORKER_0,
    WORKER_1,
    SERVER_0,
    SERVER_1,
    LAUNCHER
};

#define MASTER_PORT 29777

static scheduler_rig rig;
static const pskv_job *job;

static void open_with_one_server(bool supervised)
{
    rig_open(&rig, (pskv_settings){.num_workers = 2, .num_servers = 2, .supervised = supervised});
    job = pskv_scheduler_monitor(rig.scheduler)->job;
    rig_spawn(&rig, SERVER_0);
}

static void open_and_wait_long(void)
{
    open_with_one_server(true);
    rig_spawn(&rig, SERVER_1);
    rig_wait(&rig, 10 * job->patience.join_us);
    CU_ASSERT_EQUAL(job->state, PSKV_JOB_JOINING);
}

static void expect_failure_after_one_timeout(const char *words, size_t culprit)
{
    rig_wait(&rig, job->patience.join_us - RIG_BEAT_US);
    CU_ASSERT_EQUAL(job->state, PSKV_JOB_JOINING);
    rig_wait(&rig, RIG_BEAT_US);
    ASSERT_CONTAINS(rig.nodes[SERVER_0].outcome.message, words);
    CU_ASSERT(job->culprit == &job->workers[culprit]);
    pskv_scheduler_free(rig.scheduler);
}

static void without_a_launcher_workers_are_due_from_the_start(void)
{
    open_with_one_server(false);
    rig_spawn(&rig, SERVER_1);
    expect_failure_after_one_timeout("worker 0, worker 1 did not join", WORKER_0);
}

static void under_a_launcher_workers_are_due_once_one_has_joined(void)
{
    open_and_wait_long();
    rig_spawn(&rig, WORKER_0);
    expect_failure_after_one_timeout("worker 1 did not join", WORKER_1);
}

static void servers_are_always_due_from_the_start(void)
{
    open_with_one_server(true);
    rig.nodes[SERVER_0].report.blocked = true;
    expect_failure_after_one_timeout("server 1 did not join", SERVER_1);
}

static void an_unused_job_ends_when_the_workers_beside_all_servers_have_exited(void)
{
    open_and_wait_long();
    rig.nodes[SERVER_0].report.blocked = true;
    rig_wait(&rig, 2 * job->patience.join_us);
    CU_ASSERT_EQUAL(job->state, PSKV_JOB_JOINING);
    rig.nodes[SERVER_1].report.blocked = true;
    rig_wait(&rig, RIG_BEAT_US);
    CU_ASSERT_EQUAL(job->state, PSKV_JOB_ENDING);
    CU_ASSERT_EQUAL(job->outcome.status, PSKV_OK);
    pskv_scheduler_free(rig.scheduler);
}

static void a_job_that_a_worker_has_joined_is_not_unused(void)
{
    open_and_wait_long();
    rig_spawn(&rig, WORKER_1);
    rig.nodes[SERVER_0].report.blocked = rig.nodes[SERVER_1].report.blocked = true;
    expect_failure_after_one_timeout("worker 0 did not join", WORKER_0);
}

static void open_unused_with_a_master_port(void)
{
    rig_open(&rig, (pskv_settings){.num_workers = 2,
                                   .num_servers = 2,
                                   .supervised = true,
                                   .master_port = MASTER_PORT});
    job = pskv_scheduler_monitor(rig.scheduler)->job;
    rig_spawn(&rig, SERVER_0);
    rig_spawn(&rig, SERVER_1);
    rig.nodes[SERVER_0].report.blocked = rig.nodes[SERVER_1].report.blocked = true;
}

static const rig_node *ask_for_master_port(uint32_t num_workers)
{
    pskv_join join = {PSKV_WORKER, 1, .num_workers = num_workers, .num_servers = 2,
                      .only_asks = true};
    rig.nodes[LAUNCHER] = (rig_node){.join = join};
    rig_connect(&rig, LAUNCHER);
    return &rig.nodes[LAUNCHER];
}

static void an_unused_job_lasts_until_every_task_has_the_master_port(void)
{
    open_unused_with_a_master_port();
    CU_ASSERT_EQUAL(ask_for_master_port(3)->master_port, 0);
    ASSERT_CONTAINS(rig.nodes[LAUNCHER].outcome.message, "it expects 3 workers");
    rig_wait(&rig, RIG_BEAT_US);
    CU_ASSERT_EQUAL(job->state, PSKV_JOB_JOINING);
    CU_ASSERT_EQUAL(ask_for_master_port(2)->master_port, MASTER_PORT);
    CU_ASSERT_EQUAL(job->workers[1].state, PSKV_NODE_MISSING);
    rig_wait(&rig, RIG_BEAT_US);
    CU_ASSERT_EQUAL(job->state, PSKV_JOB_ENDING);
    CU_ASSERT_EQUAL(job->outcome.status, PSKV_OK);
    pskv_scheduler_free(rig.scheduler);
}

static void a_task_that_never_asks_is_named(void)
{
    open_unused_with_a_master_port();
    expect_failure_after_one_timeout("worker 1 did not join", WORKER_1);
}

UNIT_CASES(UNIT_CASE(without_a_launcher_workers_are_due_from_the_start),
           UNIT_CASE(under_a_launcher_workers_are_due_once_one_has_joined),
           UNIT_CASE(servers_are_always_due_from_the_start),
           UNIT_CASE(an_unused_job_ends_when_the_workers_beside_all_servers_have_exited),
           UNIT_CASE(a_job_that_a_worker_has_joined_is_not_unused),
           UNIT_CASE(an_unused_job_lasts_until_every_task_has_the_master_port),
           UNIT_CASE(a_task_that_never_asks_is_named))
