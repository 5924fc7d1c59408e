/* What the scheduler's core decides and shows after deaths. Whole jobs are in the simulation. */
#include "common/base/memory.h"
#include "scheduler/journal/journal.h"
#include "scheduler/monitor/view.h"
#include "tests/unit/support/scheduler_rig.h"
#include "tests/unit/support/unit.h"

#define KIB (UINT64_C(1) << 10)
enum {
    SERVER_0 = 2,
    SERVER_1,
    OBSERVER
};

static scheduler_rig rig;
static pskv_stats stats[OBSERVER];
static pskv_view *view;

static void begin(void)
{
    memset(stats, 0, sizeof stats);
    rig_open(&rig, (pskv_settings){.num_workers = 2,
                                   .num_servers = 2,
                                   .replicas = 2,
                                   .max_restarts = 2,
                                   .state_file = "state"});
    rig_start(&rig);
}

static void end(void)
{
    pskv_view_free(view);
    view = NULL;
    pskv_scheduler_free(rig.scheduler);
}

static const pskv_diagnosis *look(void)
{
    pskv_view_free(view);
    view = pskv_view_new(pskv_scheduler_monitor(rig.scheduler));
    return &view->diagnosis;
}

static void report(size_t node)
{
    rig_say(&rig, node, (pskv_control){PSKV_STATS, .stats = stats[node]});
}

/* Both partitions end up on server 1, and their backups on a new server 0. */
static void fail_over(void)
{
    rig_kill(&rig, SERVER_0);
    rig_spawn(&rig, SERVER_0);
    rig_serve(&rig);
}

static bool has_room(const char *name, uint64_t bytes)
{
    rig_init(&rig, 0, name, bytes);
    return rig.nodes[0].outcome.status == PSKV_OK;
}

static void a_server_has_room_for_each_partition_that_it_takes_over(void)
{
    begin();
    CU_ASSERT(has_room("first", 800 * KIB));
    fail_over();
    stats[SERVER_1].stored_bytes = 800 * KIB;
    report(SERVER_1);
    CU_ASSERT(has_room("second", 600 * KIB));

    /* Tables have since filled both. */
    stats[SERVER_1].stored_bytes = 2000 * KIB;
    report(SERVER_1);
    CU_ASSERT_FALSE(has_room("third", 100 * KIB));
    ASSERT_CONTAINS(rig.nodes[0].outcome.message, "of server 1 on h, which holds");
    CU_ASSERT(has_room("fourth", 20 * KIB));
    end();
}

/* Else a disk that stays slow would hide a cut link for ever. */
static void a_slow_disk_asks_for_no_patience_until_a_death(void)
{
    begin();
    pskv_job *job = pskv_scheduler_journal(rig.scheduler)->job;
    job->is_writing = true;
    rig_wait(&rig, 4 * RIG_BEAT_US);
    CU_ASSERT_FALSE(rig.nodes[0].must_wait_longer);
    rig_kill(&rig, SERVER_0);
    rig_wait(&rig, 2 * RIG_BEAT_US);
    CU_ASSERT(rig.nodes[0].must_wait_longer);
    end();
}

static void a_slow_disk_asks_for_patience_after_a_failure(void)
{
    begin();
    pskv_job *job = pskv_scheduler_journal(rig.scheduler)->job;
    job->is_writing = true;
    rig_wait(&rig, 4 * RIG_BEAT_US);
    pskv_job_fail(job, NULL, PSKV_ERR_JOB_FAILED, "a cause");
    rig_wait(&rig, 2 * RIG_BEAT_US);
    CU_ASSERT(rig.nodes[0].must_wait_longer);
    end();
}

static void a_transfer_waits_for_the_server_that_now_has_the_partition(void)
{
    begin();
    rig_init(&rig, 0, "w", KIB);
    fail_over();
    pskv_ranks_add(&stats[0].awaited_links, 1);
    report(0);
    pskv_pulse pulse = {.waits_for = PSKV_WAIT_TRANSFER, .key = "w", .waited_us = 5 * PSKV_SECOND};
    rig_say(&rig, 0, (pskv_control){PSKV_BEAT, .report = pulse});
    look();
    CU_ASSERT_FATAL(view->num_waits == 1);
    const pskv_ranks *servers = &view->waits[0].missing_servers;
    CU_ASSERT(servers->count == 1 && servers->lowest[0] == 1);
    end();
}

static void a_server_with_only_backups_is_no_measure_for_the_others(void)
{
    begin();
    fail_over();
    uint64_t link_us[2] = {0};
    for (int beat = 0; beat < 20; beat++) {
        link_us[1] += RIG_BEAT_US / 2;
        for (size_t node = 0; node < OBSERVER; node++) {
            stats[node].net.received_bytes += 100 * KIB;
            if (node < SERVER_0) {
                stats[node].compute_us = stats[node].transfer_us = link_us[1];
                stats[node].pushes++;
                stats[node].link_busy_us = link_us;
                stats[node].num_links = 2;
            }
            report(node);
        }
        rig_wait(&rig, RIG_BEAT_US);
    }
    CU_ASSERT_EQUAL(look()->finding, PSKV_FINDING_TRANSFER);
    CU_ASSERT(view->servers[0].total.link_us == 0 && view->servers[1].total.link_us > 0);
    end();
}

static void a_failure_is_not_blamed_on_a_death_that_was_survived(void)
{
    begin();
    rig_kill(&rig, SERVER_0);
    rig_wait(&rig, PSKV_SECOND);
    rig_kill(&rig, SERVER_1);
    ASSERT_CONTAINS(look()->sentence, "the job failed: server 1 on h was killed");
    CU_ASSERT_PTR_EQUAL(view->diagnosis.culprit, &view->servers[1]);
    end();
}

static void let_wait(size_t worker)
{
    rig_wait(&rig, 5 * PSKV_SECOND);
    stats[worker].others_us += 5 * PSKV_SECOND;
    report(worker);
}

static void a_barrier_that_lacks_a_dead_worker_names_it(void)
{
    begin();
    rig_meet(&rig, 0, PSKV_BARRIER);
    rig_kill(&rig, 1);
    rig_serve(&rig);
    let_wait(0);
    ASSERT_CONTAINS(look()->sentence, "worker 0 has waited 5 s for worker 1 to reach barrier; "
                                      "worker 1 on h is dead, and has not been restarted");
    end();
}

static void a_long_save_names_the_worker_that_does_it(void)
{
    begin();
    rig_meet(&rig, 0, PSKV_SAVE);
    rig_meet(&rig, 1, PSKV_SAVE);
    let_wait(1);
    CU_ASSERT_STRING_EQUAL(look()->sentence,
                           "worker 1 has waited 5 s for worker 0 to finish with the checkpoint");
    end();
}

static void the_view_follows_backups_and_observers(void)
{
    begin();
    rig_spawn(&rig, OBSERVER);
    rig_spawn(&rig, OBSERVER + 1);
    rig_kill(&rig, OBSERVER);
    rig_kill(&rig, SERVER_0);
    look();
    CU_ASSERT(view->num_observers == 1 && view->observers[0].rank == 1);
    CU_ASSERT(view->partitions[0].primary == 1 && view->partitions[0].backup == PSKV_NO_RANK);
    rig_spawn(&rig, SERVER_0);
    look();
    CU_ASSERT(view->partitions[0].backup == 0 && !view->partitions[0].is_whole);
    CU_ASSERT_EQUAL(view->num_unbacked, 2);
    rig_serve(&rig);
    look();
    CU_ASSERT(view->partitions[0].is_whole && view->num_unbacked == 0);
    end();
}

/* Takes over `entry`. */
static void recover_from(pskv_slice entry)
{
    pskv_scheduler_free(rig.scheduler);
    rig.scheduler = pskv_scheduler_new(&rig.settings, 2, (pskv_witness){0}, rig.now_us);
    CU_ASSERT_FATAL(pskv_journal_replay(pskv_scheduler_journal(rig.scheduler), entry, NULL) ==
                    PSKV_OK);
    CU_ASSERT_FATAL(pskv_journal_recover(pskv_scheduler_journal(rig.scheduler), NULL) == PSKV_OK);
    pskv_slice_drop(&entry);
}

static void an_old_copy_of_the_state_file_ends_the_job(void)
{
    begin();
    pskv_slice old = pskv_journal_entry(pskv_scheduler_journal(rig.scheduler), true);
    rig_meet(&rig, 0, PSKV_BARRIER);
    rig_meet(&rig, 1, PSKV_BARRIER);
    recover_from(pskv_journal_entry(pskv_scheduler_journal(rig.scheduler), true));
    rig_connect(&rig, 1);
    CU_ASSERT_NOT_EQUAL(look()->finding, PSKV_FINDING_FAILED);
    recover_from(old);
    rig_connect(&rig, 1);
    ASSERT_CONTAINS(look()->sentence, "state file is older than what worker 1 on h has heard");
    ASSERT_CONTAINS(rig.nodes[1].outcome.message, "state file is older");
    end();
}

static void a_new_job_is_told_of_the_state_file_that_an_old_one_left(void)
{
    rig_open(&rig, (pskv_settings){.num_workers = 2, .num_servers = 2, .state_file = "state"});
    rig_start(&rig);
    recover_from(pskv_journal_entry(pskv_scheduler_journal(rig.scheduler), true));
    rig_spawn(&rig, SERVER_0);
    ASSERT_CONTAINS(rig.nodes[SERVER_0].outcome.message, "remove that file to start a new job");
    end();
}

UNIT_CASES(UNIT_CASE(a_server_has_room_for_each_partition_that_it_takes_over),
           UNIT_CASE(a_transfer_waits_for_the_server_that_now_has_the_partition),
           UNIT_CASE(a_server_with_only_backups_is_no_measure_for_the_others),
           UNIT_CASE(a_failure_is_not_blamed_on_a_death_that_was_survived),
           UNIT_CASE(a_barrier_that_lacks_a_dead_worker_names_it),
           UNIT_CASE(a_long_save_names_the_worker_that_does_it),
           UNIT_CASE(a_slow_disk_asks_for_no_patience_until_a_death),
           UNIT_CASE(a_slow_disk_asks_for_patience_after_a_failure),
           UNIT_CASE(the_view_follows_backups_and_observers),
           UNIT_CASE(an_old_copy_of_the_state_file_ends_the_job),
           UNIT_CASE(a_new_job_is_told_of_the_state_file_that_an_old_one_left))
