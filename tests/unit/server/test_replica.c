/* Deaths during a restore or a save, at moments that the simulation does not reach. */
#include "common/wire/data.h"
#include "common/wire/load.h"
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

/* More than the first burst of a fill copies. */
#define KEYS 12000

static pskv_sender sender;
static uint32_t generation;
static server_rig rig;
static pskv_codec loads;

static void begin(void)
{
    rig_open(&rig, (pskv_server_config){.num_workers = 2, .memory_bytes = 1 << 26});
    sender = (pskv_sender){RIG_JOB_ID, .incarnation = 1};
    generation = 0;
    pskv_codec_write(&loads, 0);
}

static void end(void)
{
    pskv_buffer_unref(loads.output);
    rig_close(&rig);
}

static void add_key(uint32_t id)
{
    pskv_load load = {PSKV_LOAD_KEY, .saved.spec = rig_key(id, 1, false)};
    load.saved.last = load.saved.spec.optimizer;
    load.saved.arrays = 1 << PSKV_ARRAY_VALUE;
    pskv_codec_load(&loads, &load);
}

static void add_value(uint32_t id, float value)
{
    pskv_codec_load(
        &loads, &(pskv_load){PSKV_LOAD_ELEMENTS, .key = id, .data = &value, .size = sizeof value});
}

static void send_checkpoint_op(uint64_t number, pskv_checkpoint_verb verb)
{
    pskv_data data = {PSKV_CHECKPOINT_OP, sender, .number = number, .generation = generation,
                      .checkpoint_op = {verb, .size = 1 << 16}};
    data.payload = pskv_codec_output(&loads);
    rig_to_primary(&rig, pskv_data_encode(&data, 0, 0));
    pskv_slice_drop(&data.payload);
    pskv_codec_write(&loads, 0);
}

static float pull(uint32_t id)
{
    pskv_piece piece = {id, .serial = 1, .generation = 1, .flags = PSKV_PIECE_PULL};
    pskv_data data = {PSKV_REQUESTS, sender, .pieces = (const uint8_t *)&piece, .num_pieces = 1};
    pskv_messages_clear(&rig.answers);
    rig_to_primary(&rig, pskv_data_encode(&data, 0, 0));
    float value = 0;
    CU_ASSERT_FATAL(!STAILQ_EMPTY(&rig.answers));
    pskv_slice payload = pskv_message_payload(STAILQ_FIRST(&rig.answers));
    CU_ASSERT_FATAL(payload.size == sizeof value);
    memcpy(&value, payload.data, sizeof value);
    return value;
}

static void a_backup_that_begins_during_a_restore_gets_all_of_it(void)
{
    begin();
    for (uint32_t id = 0; id < KEYS; id++) {
        add_key(id);
        add_value(id, 1);
    }
    send_checkpoint_op(1, PSKV_OP_LOAD);
    rig_assign_backup(&rig);
    rig_to_backup(&rig, pskv_messages_pop(&rig.log));
    add_value(KEYS - 1, 2);
    add_value(0, 3);
    send_checkpoint_op(2, PSKV_OP_LOAD);
    rig_follow(&rig);
    send_checkpoint_op(3, PSKV_OP_END);
    rig_follow(&rig);

    CU_ASSERT_FATAL(rig_is_whole(&rig));
    rig_fail_over(&rig);
    CU_ASSERT_EQUAL(pull(KEYS - 1), 2);
    CU_ASSERT_EQUAL(pull(0), 3);
    end();
}

static void init(uint32_t id)
{
    pskv_key_spec spec = rig_key(id, 1, false);
    pskv_piece piece = {id, .serial = 1, .bytes = sizeof(float), .flags = PSKV_PIECE_INIT};
    rig_to_primary(&rig, rig_request(&rig, sender.rank, &spec, piece, &(float){1}, NULL));
}

/* Pins the partition, and returns the bytes of the tensors in its part of the checkpoint. */
static uint64_t measure_bytes(void)
{
    send_checkpoint_op(1, PSKV_OP_PIN);
    pskv_messages_clear(&rig.answers);
    send_checkpoint_op(2, PSKV_OP_READ);
    pskv_data data;
    CU_ASSERT_FATAL(rig_next_answers(&rig, &data) && data.checkpoint_op.status == PSKV_OK);
    uint64_t bytes =
        data.checkpoint_op.size - data.payload.size; /* the first block is the header */
    pskv_data_clear(&data);
    return bytes;
}

static void the_save_after_one_whose_worker_died_has_the_keys_that_came_since(void)
{
    const size_t key_bytes = sizeof(float) + pskv_chunk_counts_bytes(&(pskv_key_spec){0});
    begin();
    init(0);
    CU_ASSERT_EQUAL(measure_bytes(), key_bytes);
    const pskv_standing standings[] = {{0, PSKV_NO_GENERATION}, {1, 0}};
    rig_roster(&rig, (pskv_roster){1, 1}, standings);
    sender.rank = 1;
    init(1);
    CU_ASSERT_EQUAL(measure_bytes(), 2 * key_bytes);
    end();
}

static void expect_success(uint64_t number)
{
    pskv_data data;
    CU_ASSERT_FATAL(rig_next_answers(&rig, &data));
    CU_ASSERT(data.type == PSKV_CHECKPOINT_DONE && data.number == number &&
              data.checkpoint_op.status == PSKV_OK);
    pskv_data_clear(&data);
}

static void a_late_repeat_of_the_last_saves_end_does_not_end_another_workers_save(void)
{
    begin();
    init(0);
    send_checkpoint_op(1, PSKV_OP_PIN);
    send_checkpoint_op(2, PSKV_OP_END);
    sender.rank = generation = 1;
    send_checkpoint_op(1, PSKV_OP_PIN);
    sender.rank = generation = 0;
    send_checkpoint_op(2, PSKV_OP_END);
    sender.rank = generation = 1;
    pskv_messages_clear(&rig.answers);
    send_checkpoint_op(2, PSKV_OP_READ);
    expect_success(2);
    end();
}

#define NO_ROOM_BYTES ((uint64_t)1 << 30)

/* From here, workers wait for the copy to a new backup, and then for any save. */
static void outrun_a_copy_and_fill_the_room_for_views(void)
{
    rig_assign_backup(&rig);
    rig.primary.partitions[0]->copying.is_outrun = true;
    rig.primary.partitions[0]->config->budget.pinned_bytes += NO_ROOM_BYTES;
    pskv_messages_clear(&rig.answers);
}

static void finish_the_copy(void)
{
    CU_ASSERT(STAILQ_EMPTY(&rig.answers));
    rig_follow(&rig);
    rig.now_us += PSKV_SECOND;
    rig_to_primary(&rig, NULL);
    rig_follow(&rig);
    CU_ASSERT(rig_is_whole(&rig));
    rig.primary.partitions[0]->config->budget.pinned_bytes -= NO_ROOM_BYTES;
}

static void a_save_that_has_waited_for_a_copy_does_not_wait_for_itself(void)
{
    begin();
    init(0);
    send_checkpoint_op(1, PSKV_OP_PIN);
    outrun_a_copy_and_fill_the_room_for_views();
    send_checkpoint_op(2, PSKV_OP_READ);
    finish_the_copy();
    expect_success(2);
    end();
}

static void a_save_whose_worker_died_while_it_waited_for_a_copy_holds_nobody_up(void)
{
    begin();
    init(0);
    outrun_a_copy_and_fill_the_room_for_views();
    send_checkpoint_op(1, PSKV_OP_PIN);
    const pskv_standing standings[] = {{0, PSKV_NO_GENERATION}, {1, 0}};
    rig_roster(&rig, (pskv_roster){1, 1}, standings);
    finish_the_copy();
    CU_ASSERT_EQUAL(rig.primary.partitions[0]->attendance.roster.number, 1);
    CU_ASSERT(LIST_EMPTY(&rig.primary.partitions[0]->keys.by_id[0]->chunks[0].store->views));
    end();
}

static void a_save_that_lacks_room_learns_that_a_worker_has_died_with_its_tensors(void)
{
    begin();
    init(0);
    send_checkpoint_op(1, PSKV_OP_PIN);
    rig.primary.partitions[0]->config->budget.pinned_bytes += NO_ROOM_BYTES;
    const pskv_standing standings[] = {{1, 0}, {0, PSKV_NO_GENERATION}};
    rig_roster(&rig, (pskv_roster){1, 1}, standings);
    pskv_messages_clear(&rig.answers);
    pskv_data data = {PSKV_CHECKPOINT_OP, sender, .number = 2,
                      .checkpoint_op = {PSKV_OP_FETCH, .size = 1, .rank = 1}};
    rig_to_primary(&rig, pskv_data_encode(&data, 0, 0));
    CU_ASSERT_FATAL(rig_next_answers(&rig, &data));
    CU_ASSERT(data.type == PSKV_CHECKPOINT_DONE && data.checkpoint_op.status == PSKV_ERR_NO_KEY);
    pskv_data_clear(&data);
    rig.primary.partitions[0]->config->budget.pinned_bytes -= NO_ROOM_BYTES;
    end();
}

static void a_save_that_waits_for_tensors_hears_at_once_that_their_worker_has_died(void)
{
    begin();
    pskv_data data = {PSKV_CHECKPOINT_OP, sender, .number = 2,
                      .checkpoint_op = {PSKV_OP_FETCH, .size = 1, .rank = 1}};
    rig_to_primary(&rig, pskv_data_encode(&data, 0, 0));
    pskv_messages_clear(&rig.answers);
    const pskv_standing alive[] = {{1, 0}, {1, 0}}, dead[] = {{1, 0}, {0, PSKV_NO_GENERATION}};
    rig_roster(&rig, (pskv_roster){1, 0}, alive);
    CU_ASSERT(STAILQ_EMPTY(&rig.answers));
    rig_roster(&rig, (pskv_roster){2, 0}, dead);
    CU_ASSERT_FATAL(rig_next_answers(&rig, &data));
    CU_ASSERT(data.type == PSKV_CHECKPOINT_DONE && data.number == 2 &&
              data.checkpoint_op.status == PSKV_ERR_NO_KEY && data.checkpoint_op.rank == 1);
    pskv_data_clear(&data);
    end();
}

UNIT_CASES(UNIT_CASE(a_backup_that_begins_during_a_restore_gets_all_of_it),
           UNIT_CASE(the_save_after_one_whose_worker_died_has_the_keys_that_came_since),
           UNIT_CASE(a_late_repeat_of_the_last_saves_end_does_not_end_another_workers_save),
           UNIT_CASE(a_save_that_has_waited_for_a_copy_does_not_wait_for_itself),
           UNIT_CASE(a_save_whose_worker_died_while_it_waited_for_a_copy_holds_nobody_up),
           UNIT_CASE(a_save_that_lacks_room_learns_that_a_worker_has_died_with_its_tensors),
           UNIT_CASE(a_save_that_waits_for_tensors_hears_at_once_that_their_worker_has_died))
