/* What the scheduler's core makes of the nodes' reports over hours, on a made-up clock. */
#include <math.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "scheduler/monitor/view.h"
#include "tests/unit/support/scheduler_rig.h"
#include "tests/unit/support/unit.h"

enum {
    NUM_WORKERS = 2,
    NUM_NODES = 4 /* the last two are servers */
};

static scheduler_rig rig;
static struct {
    pskv_stats stats[NUM_NODES];
    pskv_key_stats news[NUM_NODES];
    pskv_view *view;
} job;

/* A running job with one key. */
static void begin(void)
{
    memset(&job, 0, sizeof job);
    rig_open(&rig, (pskv_settings){.num_workers = NUM_WORKERS, .num_servers = 2});
    rig_start(&rig);
    rig_init(&rig, 0, "w", 4);
    for (size_t node = NUM_WORKERS; node < NUM_NODES; node++) {
        job.news[node].partition = (uint32_t)(node - NUM_WORKERS);
        job.stats[node].key_stats = &job.news[node];
        job.stats[node].num_key_stats = 1;
    }
}

static void end(void)
{
    pskv_view_free(job.view);
    pskv_scheduler_free(rig.scheduler);
}

/* Half a second in which worker `waiter`, if there is such, waits for the other. */
static void beat(size_t waiter)
{
    rig.now_us += RIG_BEAT_US;
    for (size_t node = 0; node < NUM_NODES; node++) {
        pskv_stats *stats = &job.stats[node];
        if (node < NUM_WORKERS) {
            *(node == waiter ? &stats->others_us : &stats->compute_us) += RIG_BEAT_US;
            stats->pushed_bytes += 500;
        }
        rig_say(&rig, node, (pskv_control){.type = PSKV_STATS, .stats = *stats});
    }
    pskv_scheduler_tick(rig.scheduler, rig.now_us);
    pskv_view_free(job.view);
    job.view = pskv_view_new(pskv_scheduler_monitor(rig.scheduler));
}

static void step(unsigned beats, unsigned waiting_beats, size_t waiter)
{
    for (unsigned i = 0; i < beats; i++)
        beat(i >= beats - waiting_beats ? waiter : NUM_NODES);
    job.news[NUM_WORKERS].version++;
}

static void the_diagnosis_follows_the_job_within_seconds(void)
{
    begin();
    step(1, 0, 0);
    CU_ASSERT_EQUAL(job.view->diagnosis.finding, PSKV_FINDING_STARTING);
    for (int i = 0; i < 1000; i++)
        step(1, 0, 0);
    CU_ASSERT_EQUAL(job.view->diagnosis.finding, PSKV_FINDING_HEALTHY);
    CU_ASSERT_EQUAL(job.view->step_us, RIG_BEAT_US);
    for (int i = 0; i < 4; i++)
        step(2, 1, 0);
    ASSERT_CONTAINS(job.view->diagnosis.sentence, "worker 1 on h is slow");
    for (int i = 0; i < 12; i++)
        step(1, 0, 0);
    CU_ASSERT_EQUAL(job.view->diagnosis.finding, PSKV_FINDING_HEALTHY);
    end();
}

/* Any five seconds of it would show one worker waiting for the other. */
static void long_steps_are_judged_several_at_a_time(void)
{
    begin();
    for (size_t i = 0; i < 20; i++) {
        step(40, 12, i % 2);
        CU_ASSERT(i < 6 || job.view->diagnosis.finding == PSKV_FINDING_HEALTHY);
    }
    CU_ASSERT_EQUAL(job.view->step_us, 20 * PSKV_SECOND);
    end();
}

static void plots_cover_the_whole_job_in_bounded_memory(void)
{
    begin();
    pskv_named_number loss = {"loss", .count = 1};
    job.stats[1].numbers = &loss;
    job.stats[1].num_numbers = 1;
    for (int i = 0; i < 4 * 3600; i++) {
        loss.value = pskv_seconds(rig.now_us + RIG_BEAT_US);
        step(1, 1, 0);
    }
    size_t count;
    const pskv_point *points = pskv_view_points(pskv_scheduler_monitor(rig.scheduler), &count);
    CU_ASSERT_FATAL(count >= PSKV_MAX_POINTS / 2 && count < PSKV_MAX_POINTS);
    CU_ASSERT(points[0].at_us <= rig.now_us / 100);
    CU_ASSERT(points[count - 1].at_us >= rig.now_us / 100 * 99);
    for (size_t i = 0; i < count; i++) {
        CU_ASSERT_DOUBLE_EQUAL(points[i].pushed_rate, 2000, 1e-6);
        CU_ASSERT_DOUBLE_EQUAL(points[i].split.others, 0.5, 1e-9);
        CU_ASSERT_DOUBLE_EQUAL(points[i].numbers[0], pskv_seconds(points[i].at_us), 1e-9);
        CU_ASSERT(isnan(points[i].numbers[1]));
    }
    end();
}

static void rows_are_summed_over_partitions_as_they_rise_and_fall(void)
{
    begin();
    rig_init_table(&rig, 0, "t", 0, 4);
    job.news[2] = (pskv_key_stats){1, .version = 3, .rows = 10, .stored_bytes = 100};
    job.news[3] = (pskv_key_stats){1, 1, .rows = 5, .dropped.evicted = 1, .stored_bytes = 50};
    beat(0);
    job.news[3] =
        (pskv_key_stats){1, 1, .version = 3, .rows = 2, .dropped.evicted = 4, .stored_bytes = 20};
    beat(0);
    job.news[3] = (pskv_key_stats){2, 1, .rows = 99};
    beat(0);
    pskv_key_view key;
    CU_ASSERT_FATAL(pskv_view_key(pskv_scheduler_monitor(rig.scheduler), 1, &key));
    CU_ASSERT(key.version == 3 && key.table.rows == 12 && key.table.dropped.evicted == 4);
    CU_ASSERT(key.table.stored_bytes == 120);
    CU_ASSERT_FALSE(pskv_view_key(pskv_scheduler_monitor(rig.scheduler), 2, &key));
    end();
}

/* Server 1 takes over a chunk, and lacks at first what server 0 did last. */
static void a_dropped_row_counts_for_the_server_that_first_reports_it(void)
{
    begin();
    rig_init_table(&rig, 0, "t", 0, 4);
    job.news[2] = (pskv_key_stats){1, .dropped.expired = 107, .dropped_in_job.expired = 7};
    beat(0);
    job.stats[2].num_key_stats = 0;
    for (uint64_t own = 5; own <= 9; own++) {
        job.news[3] =
            (pskv_key_stats){1, .dropped.expired = 100 + own, .dropped_in_job.expired = own};
        beat(0);
        CU_ASSERT_EQUAL(job.view->servers[0].contents.dropped.expired, 7);
        CU_ASSERT_EQUAL(job.view->servers[1].contents.dropped.expired, own > 7 ? own - 7 : 0);
    }
    pskv_key_view key;
    CU_ASSERT_FATAL(pskv_view_key(pskv_scheduler_monitor(rig.scheduler), 1, &key));
    CU_ASSERT(key.table.dropped.expired == 109 && job.view->contents.dropped.expired == 9);
    end();
}

static void a_tables_rates_are_those_of_the_last_seconds(void)
{
    begin();
    rig_init_table(&rig, 0, "t", 0, 4);
    for (uint64_t step = 1; step <= 60; step++) {
        uint64_t rows = step <= 20 ? 1000 : 10;
        job.news[2] = (pskv_key_stats){1, .version = step, .pushed_rows = rows};
        job.news[3] = (pskv_key_stats){1, 1, .pushed_rows = rows, .pulled_rows = 3 * rows};
        beat(0);
    }
    pskv_key_view key;
    CU_ASSERT_FATAL(pskv_view_key(pskv_scheduler_monitor(rig.scheduler), 1, &key));
    CU_ASSERT(key.table.pushed_rows == 2 * 20400 && key.table.pulled_rows == 3 * 20400);
    CU_ASSERT_DOUBLE_EQUAL(key.pushed_rate, 20.0 * PSKV_SECOND / RIG_BEAT_US, 1e-6);
    CU_ASSERT_DOUBLE_EQUAL(key.pulled_rate, 30.0 * PSKV_SECOND / RIG_BEAT_US, 1e-6);

    job.news[2].pushed_rows = job.news[3].pushed_rows = 0;
    for (size_t i = 0; i < 16; i++)
        beat(0);
    CU_ASSERT_FATAL(pskv_view_key(pskv_scheduler_monitor(rig.scheduler), 1, &key));
    CU_ASSERT_EQUAL(key.pushed_rate, 0);
    CU_ASSERT_DOUBLE_EQUAL(key.pulled_rate, 30.0 * PSKV_SECOND / RIG_BEAT_US, 1e-6);
    end();
}

static void a_round_on_several_servers_is_one_wait(void)
{
    begin();
    pskv_open_round rounds[2] = {{.age_us = 7, .waiting = {1, {0}}, .missing = {1, {1}}}};
    rounds[1] = rounds[0];
    rounds[1].age_us = 9;
    for (size_t i = 0; i < 2; i++) {
        job.stats[NUM_WORKERS + i].open_rounds = &rounds[i];
        job.stats[NUM_WORKERS + i].num_open_rounds = 1;
    }
    beat(0);
    CU_ASSERT_FATAL(job.view->num_waits == 1);
    CU_ASSERT_EQUAL(job.view->waits[0].age_us, 9);
    CU_ASSERT_STRING_EQUAL(job.view->waits[0].key, "w");
    end();
}

static void names_past_the_jobs_limit_are_left_out(void)
{
    begin();
    pskv_named_number numbers[NUM_WORKERS][PSKV_MAX_NUMBERS] = {0};
    for (size_t rank = 0; rank < NUM_WORKERS; rank++) {
        for (size_t i = 0; i < PSKV_MAX_NUMBERS; i++) {
            snprintf(numbers[rank][i].name, sizeof numbers[rank][i].name, "%zu", i + 10 * rank);
            numbers[rank][i].value = (double)rank;
        }
        job.stats[rank].numbers = numbers[rank];
        job.stats[rank].num_numbers = PSKV_MAX_NUMBERS;
    }
    beat(0);
    CU_ASSERT_FATAL(job.view->num_numbers == PSKV_MAX_NUMBERS);
    for (size_t i = 0; i < PSKV_MAX_NUMBERS; i++)
        CU_ASSERT_DOUBLE_EQUAL(job.view->numbers[i].mean, i < 10 ? 0 : 0.5, 0);
    end();
}

UNIT_CASES(UNIT_CASE(the_diagnosis_follows_the_job_within_seconds),
           UNIT_CASE(long_steps_are_judged_several_at_a_time),
           UNIT_CASE(plots_cover_the_whole_job_in_bounded_memory),
           UNIT_CASE(rows_are_summed_over_partitions_as_they_rise_and_fall),
           UNIT_CASE(a_dropped_row_counts_for_the_server_that_first_reports_it),
           UNIT_CASE(a_tables_rates_are_those_of_the_last_seconds),
           UNIT_CASE(a_round_on_several_servers_is_one_wait),
           UNIT_CASE(names_past_the_jobs_limit_are_left_out))
