/* Which tasks a server gives out while others are running, and what its partitions tell in turn. */
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

#define OBSERVER 1

static server_rig rig;

static pskv_message *request(uint32_t rank, uint32_t key, uint32_t serial, uint16_t flags)
{
    pskv_key_spec spec = rig_key(key, 1, false);
    spec.first_partition = key % rig.config.num_partitions;
    pskv_piece piece = {key, .serial = serial, .generation = serial > 1, .weight = 1,
                        .flags = flags};
    piece.round = flags & PSKV_PIECE_PUSH ? serial - 2 : 0;
    piece.bytes = flags == PSKV_PIECE_PULL ? 0 : sizeof(float);
    return rig_request(&rig, rank, &spec, piece, &(float){(float)serial}, NULL);
}

static void start(uint32_t num_keys)
{
    rig_open(&rig, (pskv_server_config){.num_workers = 1,
                                        .num_partitions = 2,
                                        .memory_bytes = 1 << 28,
                                        .uses_files = true});
    for (uint32_t key = 0; key < num_keys; key++)
        rig_to_primary(&rig, request(0, key, 1, PSKV_PIECE_INIT));
    pskv_messages_clear(&rig.answers);
}

/* Runs nothing. */
static void queue(pskv_message *message)
{
    CU_ASSERT(pskv_server_receive(rig.primary.core, RIG_PEER, message, 0));
    pskv_message_free(message);
}

static pskv_task *next(void)
{
    return pskv_server_next_task(rig.primary.core, 0);
}

static void run(pskv_task *task)
{
    CU_ASSERT_FATAL(task != NULL);
    task->work.run(&task->work);
    pskv_server_finish(rig.primary.core, task, 0);
}

/* The next message must be for `rank`, and have these values. */
static void expect(uint32_t rank, const float *values, size_t count)
{
    pskv_data data;
    pskv_server_flush(rig.primary.core, &rig.answers);
    CU_ASSERT_FATAL(rig_next_answers(&rig, &data));
    CU_ASSERT(data.type == PSKV_ANSWERS && data.sender.rank == rank);
    CU_ASSERT(data.payload.size == count * sizeof(float) &&
              memcmp(data.payload.data, (const char *)values, data.payload.size) == 0);
    CU_ASSERT(STAILQ_EMPTY(&rig.answers));
    pskv_data_clear(&data);
}

static const uint16_t pushpull = PSKV_PIECE_PUSH | PSKV_PIECE_PULL;

static void a_partition_has_one_turn_at_a_time_and_others_go_on(void)
{
    start(4);
    queue(request(0, 0, 2, pushpull));
    pskv_task *first = next();
    queue(request(0, 2, 2, PSKV_PIECE_PULL));
    queue(request(0, 0, 3, pushpull));
    CU_ASSERT_PTR_NULL(next());
    queue(request(0, 1, 2, pushpull));
    pskv_task *other = next();
    CU_ASSERT_FATAL(first && other && first->thread != other->thread && !next());
    run(other);
    run(first);
    expect(0, (float[]){2, 2}, 2); /* the two turns' answers share a message */
    run(next());
    CU_ASSERT_PTR_NULL(next());
    expect(0, (float[]){1, 3}, 2);
    rig_close(&rig);
}

/* Returns the task that writes partition 0. It does not see the draft, and so makes no file. */
static pskv_task *begin_write(void)
{
    pskv_data pin = {
        PSKV_CHECKPOINT_OP, {RIG_JOB_ID, 0, 1}, .number = 1, .checkpoint_op.verb = PSKV_OP_PIN};
    rig_to_primary(&rig, pskv_data_encode(&pin, 0, 0));
    pskv_messages_clear(&rig.answers);
    pskv_data write = {PSKV_CHECKPOINT_OP, pin.sender, .number = 2};
    write.checkpoint_op.verb = PSKV_OP_WRITE;
    write.payload = pskv_slice_of(pskv_buffer_copy("/dev/null/draft", sizeof "/dev/null/draft"));
    queue(pskv_data_encode(&write, 0, 0));
    pskv_slice_drop(&write.payload);
    run(next());
    pskv_task *task = next();
    CU_ASSERT_FATAL(task && task->waits_for_disk && !next());
    return task;
}

static void nobody_waits_while_a_part_is_written(void)
{
    start(2);
    pskv_task *write = begin_write();
    rig_to_primary(&rig, request(OBSERVER, 0, 1, PSKV_PIECE_PULL));
    expect(OBSERVER, (float[]){1}, 1);
    rig_to_primary(&rig, request(0, 0, 2, pushpull));
    expect(0, (float[]){2}, 1);
    rig_to_primary(&rig, request(0, 1, 2, pushpull));
    expect(0, (float[]){2}, 1);
    run(write);
    rig_to_primary(&rig, NULL);
    pskv_data done;
    CU_ASSERT_FATAL(rig_next_answers(&rig, &done));
    CU_ASSERT_EQUAL(done.type, PSKV_CHECKPOINT_DONE);
    pskv_data_clear(&done);
    rig_close(&rig);
}

static void a_copy_that_is_dropped_lives_until_its_tasks_are_back(void)
{
    start(1);
    pskv_task *write = begin_write();
    queue(request(OBSERVER, 0, 1, PSKV_PIECE_PULL));
    pskv_task *turn = next();
    pskv_server_obey(rig.primary.core,
                     &(pskv_control){PSKV_ASSIGN, .assignment = {0, 9, .duty = PSKV_DUTY_NONE}});
    run(turn);
    CU_ASSERT(pskv_budget_key_bytes(rig.primary.budget) > 0);
    run(write);
    CU_ASSERT_EQUAL(pskv_budget_key_bytes(rig.primary.budget), 0);
    rig_to_primary(&rig, request(0, 0, 2, pushpull));
    CU_ASSERT(STAILQ_EMPTY(&rig.answers));
    rig_close(&rig);
}

static void statistics_wait_for_a_running_turn(void)
{
    start(2);
    queue(request(0, 1, 2, pushpull));
    pskv_task *turn = next();
    pskv_stats stats;
    pskv_server_ask_for_stats(rig.primary.core, 0);
    CU_ASSERT_FALSE(pskv_server_take_stats(rig.primary.core, &stats));
    run(turn);
    CU_ASSERT_FATAL(pskv_server_take_stats(rig.primary.core, &stats));
    CU_ASSERT(stats.updates == 1 && stats.stored_bytes == 2 * sizeof(float));
    pskv_stats_clear(&stats);
    rig_close(&rig);
}

static void every_partition_tells_of_its_keys_when_more_change_than_a_report_holds(void)
{
    const uint32_t num_keys = 2 * PSKV_MAX_KEY_STATS;
    start(num_keys);
    size_t told[2] = {0};
    for (uint32_t serial = 2; serial < 6; serial++) {
        for (uint32_t key = 0; key < num_keys; key++)
            rig_to_primary(&rig, request(0, key, serial, PSKV_PIECE_PUSH));
        pskv_stats stats;
        pskv_server_ask_for_stats(rig.primary.core, 0);
        CU_ASSERT_FATAL(pskv_server_take_stats(rig.primary.core, &stats));
        for (size_t i = 0; i < stats.num_key_stats; i++)
            told[stats.key_stats[i].partition]++;
        pskv_stats_clear(&stats);
    }
    CU_ASSERT(told[0] >= PSKV_MAX_KEY_STATS && told[1] >= PSKV_MAX_KEY_STATS);
    rig_close(&rig);
}

UNIT_CASES(UNIT_CASE(a_partition_has_one_turn_at_a_time_and_others_go_on),
           UNIT_CASE(nobody_waits_while_a_part_is_written),
           UNIT_CASE(a_copy_that_is_dropped_lives_until_its_tasks_are_back),
           UNIT_CASE(statistics_wait_for_a_running_turn),
           UNIT_CASE(every_partition_tells_of_its_keys_when_more_change_than_a_report_holds))
