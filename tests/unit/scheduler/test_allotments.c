/* The memory that the scheduler allots to servers, as their partitions and backups move, and as
 * their tables grow between heartbeats. */
#include "common/base/memory.h"
#include "scheduler/journal/journal.h"
#include "scheduler/monitor/monitor.h"
#include "tests/unit/support/scheduler_rig.h"
#include "tests/unit/support/unit.h"

#define MEMORY_BYTES (2.0 * RIG_MEMORY_BYTES)
#define KIB (UINT64_C(1) << 10)

static scheduler_rig rig;

/* Fills each primary to its limit, evenly over its partitions. Returns what they hold in all. */
static double check_that_backups_fit(void)
{
    const pskv_partition_map *map = pskv_scheduler_monitor(rig.scheduler)->partitions;
    double primaries[RIG_NODES] = {0}, bytes[RIG_NODES] = {0}, total = 0;
    const pskv_holding *end = map->holdings + map->num_partitions;
    for (const pskv_holding *each = map->holdings; each < end; each++)
        primaries[each->primary]++;
    for (const pskv_holding *each = map->holdings; each < end; each++) {
        double own =
            (double)map->rooms[each->primary].told.primary_bytes / primaries[each->primary];
        CU_ASSERT_FATAL(each->backup != PSKV_NO_RANK && each->backup != each->primary);
        bytes[each->primary] += own;
        bytes[each->backup] += own;
        total += own;
    }
    for (uint32_t rank = 0; rank < map->job->num_servers; rank++) {
        CU_ASSERT(map->rooms[rank].told.bytes <= MEMORY_BYTES);
        CU_ASSERT(bytes[rank] <= 1.02 * (double)map->rooms[rank].told.bytes);
    }
    return total;
}

static void primaries_get_what_leaves_room_for_their_backups(void)
{
    for (uint32_t servers = 3; servers < RIG_NODES; servers++) {
        rig_open(&rig, (pskv_settings){.num_workers = 1,
                                       .num_servers = servers,
                                       .partitions_per_server = PSKV_PARTITIONS_PER_SERVER,
                                       .replicas = 2,
                                       .max_restarts = 2});
        rig_start(&rig);
        double whole = check_that_backups_fit() / (RIG_MEMORY_BYTES * servers);
        rig_kill(&rig, 1);
        rig_serve(&rig);
        double without_one = check_that_backups_fit() / (RIG_MEMORY_BYTES * (servers - 1));
        rig_spawn(&rig, 1);
        rig_serve(&rig);
        check_that_backups_fit();
        CU_ASSERT(whole > 0.99 && without_one > 0.95);
        pskv_scheduler_free(rig.scheduler);
    }
}

/* Two workers and a server, with key 0 of 200 KiB, which has no optimizer. */
static rig_node *begin_with_a_key(void)
{
    rig_open(&rig,
             (pskv_settings){
                 .num_workers = 2, .num_servers = 1, .max_restarts = 1, .state_file = "state"});
    rig_start(&rig);
    rig_init(&rig, 0, "w", 200 * KIB);
    rig_say(&rig, 0, (pskv_control){PSKV_KEY_STORED, .spec.name = "w"});
    CU_ASSERT_EQUAL(rig.nodes[0].num_keys_placed, 1);
    return &rig.nodes[2];
}

/* Asks for 400 KiB. */
static void ask_for_adam(size_t worker)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    pskv_codec_state_need(&codec, &(pskv_state_need){0, 8});
    pskv_slice needs = pskv_codec_output(&codec);
    rig_say(&rig, worker, (pskv_control){PSKV_KEY_RESERVE, .query = 2, .payload = needs});
    pskv_slice_drop(&needs);
}

static uint64_t promised_bytes(void)
{
    const pskv_allotment *told = &pskv_scheduler_monitor(rig.scheduler)->partitions->rooms[0].told;
    return told->dense_bytes + told->spare_bytes;
}

static void rows_that_no_heartbeat_has_reported_count(void)
{
    for (int is_init = 0; is_init < 2; is_init++) {
        begin_with_a_key()->table_bytes = 500 * KIB;
        if (is_init)
            rig_init(&rig, 0, "more", 400 * KIB);
        else
            ask_for_adam(0);
        CU_ASSERT_EQUAL(rig.nodes[0].outcome.status, PSKV_ERR_MEMORY);
        ASSERT_CONTAINS(rig.nodes[0].outcome.message, "which holds 700");
        rig_init(&rig, 0, "less", 200 * KIB);
        CU_ASSERT_EQUAL(rig.nodes[0].num_keys_placed, 2);
        pskv_scheduler_free(rig.scheduler);
    }
}

static void small_keys_do_not_wait_for_the_server(void)
{
    begin_with_a_key()->is_slow = true;
    rig_init(&rig, 0, "small", KIB);
    CU_ASSERT_EQUAL(rig.nodes[0].num_keys_placed, 2);
    pskv_scheduler_free(rig.scheduler);
}

static void room_for_a_worker_that_has_died_goes_back_to_the_rows(void)
{
    rig_node *server = begin_with_a_key();
    server->is_slow = true;
    ask_for_adam(1);
    CU_ASSERT(promised_bytes() >= 600 * KIB);
    rig_kill(&rig, 1);
    server->is_slow = false;
    rig_wait(&rig, RIG_BEAT_US);
    CU_ASSERT_EQUAL(promised_bytes(), 200 * KIB);
    pskv_scheduler_free(rig.scheduler);
}

static void a_question_that_waits_for_a_server_outlives_the_scheduler(void)
{
    rig_node *server = begin_with_a_key();
    server->is_slow = true;
    ask_for_adam(1);
    rig_init(&rig, 0, "more", 100 * KIB);
    pskv_slice entry = pskv_journal_entry(pskv_scheduler_journal(rig.scheduler), true);
    pskv_scheduler_free(rig.scheduler);
    rig.scheduler = pskv_scheduler_new(&rig.settings, 0, (pskv_witness){0}, rig.now_us);
    pskv_journal *journal = pskv_scheduler_journal(rig.scheduler);
    CU_ASSERT_FATAL(pskv_journal_replay(journal, entry, NULL) == PSKV_OK);
    CU_ASSERT_FATAL(pskv_journal_recover(journal, NULL) == PSKV_OK);
    pskv_slice_drop(&entry);
    for (size_t node = 0; node < 3; node++)
        rig_connect(&rig, node);
    CU_ASSERT(rig.nodes[1].num_reserved == 0 && rig.nodes[0].num_keys_placed == 1);
    server->is_slow = false;
    rig_wait(&rig, RIG_BEAT_US);
    CU_ASSERT(rig.nodes[1].num_reserved == 1 && rig.nodes[0].num_keys_placed == 2);
    pskv_scheduler_free(rig.scheduler);
}

/* Workers may reach it before it has had the scheduler's next message. */
static void a_backup_has_room_for_rows_before_it_takes_over(void)
{
    rig_open(&rig,
             (pskv_settings){.num_workers = 1, .num_servers = 2, .replicas = 2, .max_restarts = 2});
    rig_start(&rig);
    rig_kill(&rig, 1);
    rig_spawn(&rig, 1);
    rig_serve(&rig);
    CU_ASSERT_EQUAL(rig.nodes[1].primary_bytes, 0);
    rig.nodes[1].led_without_room = false;
    rig_kill(&rig, 2);
    rig_spawn(&rig, 2);
    CU_ASSERT(rig.nodes[1].primary_bytes > 0 && !rig.nodes[1].led_without_room);
    pskv_scheduler_free(rig.scheduler);
}

UNIT_CASES(UNIT_CASE(primaries_get_what_leaves_room_for_their_backups),
           UNIT_CASE(a_backup_has_room_for_rows_before_it_takes_over),
           UNIT_CASE(rows_that_no_heartbeat_has_reported_count),
           UNIT_CASE(small_keys_do_not_wait_for_the_server),
           UNIT_CASE(room_for_a_worker_that_has_died_goes_back_to_the_rows),
           UNIT_CASE(a_question_that_waits_for_a_server_outlives_the_scheduler))
