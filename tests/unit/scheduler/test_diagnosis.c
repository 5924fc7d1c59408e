/* The diagnosis of made-up jobs, above all of those that only look like some fault. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/monitor/diagnosis.h"
#include "tests/unit/support/unit.h"

#define SPAN_US (10 * PSKV_SECOND)
#define MIB (UINT64_C(1) << 20)

static pskv_node_view nodes[256];
static pskv_view view;

static void spend(uint32_t rank, unsigned compute_percent, unsigned others_percent)
{
    pskv_usage *usage = &view.workers[rank].recent;
    usage->compute_us = SPAN_US / 100 * compute_percent;
    usage->others_us = SPAN_US / 100 * others_percent;
    usage->link_us = usage->transfer_us = SPAN_US - usage->compute_us - usage->others_us;
}

/* Each worker spends its time alike, and moves 100 MiB through links that are alike. */
static void begin(uint32_t workers, uint32_t servers, unsigned compute, unsigned others)
{
    static const pskv_error fine = {.status = PSKV_OK};
    static const pskv_stats none;
    view = (pskv_view){.state = PSKV_JOB_RUNNING, .outcome = &fine, .step_us = 100 * PSKV_MS};
    view.num_workers = workers;
    view.num_servers = servers;
    view.workers = nodes;
    view.servers = nodes + workers;
    pskv_usage usage = {.span_us = SPAN_US, .sent_bytes = 100 * MIB, .pushed_bytes = 100 * MIB};
    usage.requests = 100;
    for (uint32_t rank = 0; rank < workers; rank++) {
        nodes[rank] =
            (pskv_node_view){PSKV_WORKER, rank, "h", PSKV_ACTIVITY_COMPUTING, .recent = usage};
        spend(rank, compute, others);
    }
    usage = (pskv_usage){.span_us = SPAN_US, .received_bytes = 100 * MIB * workers / servers};
    usage.link_us = workers * nodes[0].recent.transfer_us;
    for (uint32_t rank = 0; rank < servers; rank++)
        view.servers[rank] = (pskv_node_view){
            PSKV_SERVER, rank, "h", PSKV_ACTIVITY_SERVING, .recent = usage, .stats = &none};
}

static bool finds(pskv_finding finding, const pskv_node_view *culprit, const char *words)
{
    pskv_diagnosis found = pskv_diagnose(&view);
    return unit_contains(found.sentence, words) && found.finding == finding &&
           found.culprit == culprit;
}

static pskv_group_wait *add_wait(pskv_hold_up kind, unsigned age_s, uint32_t waiting)
{
    pskv_group_wait *wait = &view.waits[view.num_waits++];
    *wait = (pskv_group_wait){.kind = kind, .key = "w", .age_us = age_s * PSKV_SECOND};
    pskv_ranks_add(&wait->waiting, waiting);
    view.workers[waiting].activity = PSKV_ACTIVITY_WAITING;
    return wait;
}

static void what_all_share_is_nobodys_fault(void)
{
    begin(4, 2, 90, 4);
    CU_ASSERT(finds(PSKV_FINDING_HEALTHY, NULL, "90% of the workers' time goes to computing, 4%"));
    begin(4, 2, 50, 45);
    CU_ASSERT(finds(PSKV_FINDING_UNEVEN, NULL, "none stands out"));
    begin(4, 2, 30, 5);
    CU_ASSERT(finds(PSKV_FINDING_TRANSFER, NULL, "65% to transfer"));
    begin(1, 1, 30, 0);
    CU_ASSERT(finds(PSKV_FINDING_TRANSFER, NULL, "70% to transfer"));
}

static void a_slow_worker_is_found_at_every_rank_and_size(void)
{
    for (uint32_t workers = 2; workers < 250; workers = workers * 3 - 1) {
        for (uint32_t slow = 0; slow < workers; slow++) {
            begin(workers, 2, 60, 30);
            spend(slow, 90, 0);
            CU_ASSERT(
                finds(PSKV_FINDING_SLOW_WORKER, &nodes[slow], "is slow: it computes for 90%"));
        }
    }
}

static void a_slow_half_is_found(void)
{
    begin(8, 2, 50, 45);
    for (uint32_t rank = 4; rank < 8; rank++)
        spend(rank, 88 + rank, 0);
    CU_ASSERT(finds(PSKV_FINDING_SLOW_WORKER, &nodes[7], "(the worst of 4 such workers)"));
}

/* Its computing hides its transfers, which take as long as the others'. */
static void a_worker_that_only_computes_more_is_not_slow(void)
{
    begin(3, 2, 72, 2);
    spend(1, 97, 1);
    nodes[1].recent.link_us = nodes[0].recent.link_us;
    CU_ASSERT(finds(PSKV_FINDING_HEALTHY, NULL, "nothing is wrong"));
}

static void a_lower_pace_counts_only_over_enough_steps(void)
{
    begin(3, 2, 99, 0);
    nodes[2].recent.requests = 40;
    CU_ASSERT(finds(PSKV_FINDING_SLOW_WORKER, &nodes[2], "pushes 40% as often"));
    view.step_us = 4 * PSKV_SECOND;
    CU_ASSERT(finds(PSKV_FINDING_HEALTHY, NULL, "nothing is wrong"));
    view.step_us = PSKV_MS;
    nodes[2].recent.pushed_bytes = 0; /* it only evaluates */
    CU_ASSERT(finds(PSKV_FINDING_HEALTHY, NULL, "nothing is wrong"));
}

static void a_link_is_slow_only_if_its_bytes_take_longer(void)
{
    begin(3, 2, 50, 45);
    spend(0, 50, 0);
    CU_ASSERT(finds(PSKV_FINDING_SLOW_LINK, &nodes[0], "50% of its time, at 20.0 MiB/s"));
    nodes[0].recent.shared_bytes = 100 * MIB;
    CU_ASSERT(finds(PSKV_FINDING_UNEVEN, NULL, "wait for each other"));
    nodes[0].recent.shared_bytes = 0;
    nodes[0].recent.received_bytes = 900 * MIB;
    CU_ASSERT(finds(PSKV_FINDING_UNEVEN, NULL, "wait for each other"));
}

static void a_server_with_more_to_carry_has_no_slow_link(void)
{
    begin(4, 3, 40, 0);
    view.servers[0].recent.link_us /= 10;
    view.servers[2].recent.link_us /= 10;
    CU_ASSERT(finds(PSKV_FINDING_SLOW_LINK, &view.servers[1], "10 times as long"));
    view.servers[1].recent.received_bytes *= 10;
    CU_ASSERT(finds(PSKV_FINDING_TRANSFER, NULL, "no link or server stands out"));
    view.servers[1].recent.busy_us = SPAN_US / 10 * 9;
    CU_ASSERT(finds(PSKV_FINDING_BUSY_SERVER, &view.servers[1], "busy for 90%"));
}

static void a_busy_server_that_delays_nobody_is_fine(void)
{
    begin(4, 2, 95, 0);
    view.servers[0].recent.busy_us = SPAN_US;
    CU_ASSERT(finds(PSKV_FINDING_HEALTHY, NULL, "nothing is wrong"));
}

static void a_lone_servers_link_is_blamed_for_bulk_but_not_for_round_trips(void)
{
    begin(4, 1, 30, 5);
    CU_ASSERT(finds(PSKV_FINDING_SLOW_LINK, view.servers, "all the job's traffic, 40.0 MiB/s"));
    nodes[0].recent.requests = 1000000;
    CU_ASSERT(finds(PSKV_FINDING_TRANSFER, NULL, "transfer limits the job"));
}

static void a_stall_is_traced_to_the_worker_that_waits_for_nobody(void)
{
    begin(3, 1, 90, 0);
    pskv_group_wait *barrier = add_wait(PSKV_HOLD_UP_COLLECTIVE, 20, 2);
    pskv_ranks_add(&barrier->missing, 0);
    pskv_ranks_add(&barrier->missing, 1);
    pskv_ranks_add(&add_wait(PSKV_HOLD_UP_ROUND, 10, 0)->missing, 1);
    CU_ASSERT(finds(PSKV_FINDING_STALLED, &nodes[1],
                    "worker 2 has waited 20 s for workers 0 and 1 to reach barrier; worker 1 on h "
                    "is busy outside the store"));
    nodes[1].activity = PSKV_ACTIVITY_WAITING;
    CU_ASSERT(finds(PSKV_FINDING_STALLED, NULL, "which wait for other workers in turn"));
    view.servers[0].activity = PSKV_ACTIVITY_SILENT;
    CU_ASSERT(finds(PSKV_FINDING_SILENT, view.servers, "server 0 on h has sent no heartbeat"));
}

static void a_wait_within_a_long_step_is_no_stall(void)
{
    begin(2, 1, 90, 5);
    pskv_ranks_add(&add_wait(PSKV_HOLD_UP_ROUND, 20, 0)->missing, 1);
    CU_ASSERT(finds(PSKV_FINDING_STALLED, &nodes[1], "for worker 1 to push key \"w\""));
    view.step_us = 30 * PSKV_SECOND;
    CU_ASSERT(finds(PSKV_FINDING_HEALTHY, NULL, "nothing is wrong"));
}

static void a_stuck_transfer_blames_the_end_that_its_cases_share(void)
{
    begin(3, 2, 90, 0);
    pskv_group_wait *wait = add_wait(PSKV_HOLD_UP_TRANSFER, 5, 1);
    pskv_ranks_add(&wait->missing_servers, 1);
    CU_ASSERT(finds(PSKV_FINDING_STALLED, &nodes[1], "waited 5 s for server 1 to answer"));
    pskv_ranks_add(&wait->waiting, 2);
    CU_ASSERT(finds(PSKV_FINDING_STALLED, &view.servers[1], "workers 1 and 2 have waited"));
}

static void ranks_that_the_job_lacks_are_not_looked_up(void)
{
    begin(2, 1, 90, 0);
    pskv_group_wait *wait = add_wait(PSKV_HOLD_UP_ROUND, 5, 1);
    pskv_ranks_add(&wait->missing, 1u << 30);
    pskv_ranks_add(&wait->missing_servers, 1u << 30);
    CU_ASSERT(finds(PSKV_FINDING_STALLED, NULL, "has waited 5 s"));
}

static void a_large_jobs_summary_is_short_and_shows_the_culprit(void)
{
    char text[4096];
    begin(200, 8, 60, 30);
    pskv_summary_write(&view, text, sizeof text);
    CU_ASSERT_STRING_EQUAL(text, "");
    spend(137, 90, 0);
    for (size_t i = 0; i < 208; i++)
        nodes[i].total = nodes[i].recent;
    pskv_summary_write(&view, text, sizeof text);
    CU_ASSERT_STRING_EQUAL(
        text, "all 200 workers: 60% computing, 30% waiting for others, 10% transfer; pushed 19.5 "
              "GiB, pulled 0 B\n"
              "worker 137 on h: 90% computing, 0% waiting for others, 10% transfer; pushed 100.0 "
              "MiB, pulled 0 B\n"
              "worker 137 on h was slow: it computed for 90% of the time, while the others "
              "computed for 60% and waited for 30%");
}

UNIT_CASES(UNIT_CASE(what_all_share_is_nobodys_fault),
           UNIT_CASE(a_slow_worker_is_found_at_every_rank_and_size),
           UNIT_CASE(a_slow_half_is_found), UNIT_CASE(a_worker_that_only_computes_more_is_not_slow),
           UNIT_CASE(a_lower_pace_counts_only_over_enough_steps),
           UNIT_CASE(a_link_is_slow_only_if_its_bytes_take_longer),
           UNIT_CASE(a_server_with_more_to_carry_has_no_slow_link),
           UNIT_CASE(a_busy_server_that_delays_nobody_is_fine),
           UNIT_CASE(a_lone_servers_link_is_blamed_for_bulk_but_not_for_round_trips),
           UNIT_CASE(a_stall_is_traced_to_the_worker_that_waits_for_nobody),
           UNIT_CASE(a_wait_within_a_long_step_is_no_stall),
           UNIT_CASE(a_stuck_transfer_blames_the_end_that_its_cases_share),
           UNIT_CASE(ranks_that_the_job_lacks_are_not_looked_up),
           UNIT_CASE(a_large_jobs_summary_is_short_and_shows_the_culprit))
