/* Deaths during a restore or a save, at moments that the simulation does not reach. */
#include "common/model/optimizer.h"
#include "common/wire/data.h"
#include "common/wire/load.h"
#include "common/wire/message_builder.h"
#include "tests/unit/support/replica_rig.h"
#include "tests/unit/support/unit.h"

/* More than the first burst of a fill copies. */
#define KEYS 600

static pskv_ends ends;
static replica_rig rig;
static pskv_codec loads;

static void begin(void)
{
    rig_open(&rig, &(pskv_partition_config){1, 0, 1, 2, .memory_bytes = 1 << 20,
                                            .kernels = pskv_kernels_select("auto")});
    ends = (pskv_ends){.job_id = 1, .incarnation = 1};
    pskv_codec_write(&loads, 0);
}

static void end(void)
{
    pskv_buffer_unref(loads.output);
    rig_close(&rig);
}

static pskv_key_spec spec_of(uint32_t id)
{
    pskv_key_spec spec = {.name = "key",
                          .dtype = PSKV_FLOAT32,
                          .mode = PSKV_MODE_SYNC,
                          .id = id,
                          .chunk_elements = 1};
    pskv_optimizer_import(NULL, &spec.optimizer, NULL);
    return spec;
}

static void add_key(uint32_t id)
{
    pskv_load load = {PSKV_LOAD_KEY, .saved.spec = spec_of(id)};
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
    pskv_data data = {PSKV_CHECKPOINT_OP, ends, number, .checkpoint_op.verb = verb};
    data.payload = pskv_codec_output(&loads);
    rig_to_primary(&rig, pskv_data_encode(&data, 0, 0));
    pskv_slice_drop(&data.payload);
    pskv_codec_write(&loads, 0);
}

static void follow(void)
{
    while (!STAILQ_EMPTY(&rig.log))
        rig_to_backup(&rig, pskv_messages_pop(&rig.log));
}

static float pull(uint32_t id)
{
    pskv_piece piece = {id, .serial = 1, .generation = 1, .flags = PSKV_PIECE_PULL};
    pskv_data data = {PSKV_REQUESTS, ends, .pieces = (const uint8_t *)&piece, .num_pieces = 1};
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
    follow();
    send_checkpoint_op(3, PSKV_OP_END);
    follow();

    CU_ASSERT_FATAL(rig.is_whole);
    rig_fail_over(&rig);
    CU_ASSERT_EQUAL(pull(KEYS - 1), 2);
    CU_ASSERT_EQUAL(pull(0), 3);
    end();
}

static void init(uint32_t id)
{
    pskv_messages outbox = STAILQ_HEAD_INITIALIZER(outbox);
    pskv_message_builder builder = {PSKV_REQUESTS, ends, .outbox = &outbox};
    pskv_key_spec spec = spec_of(id);
    pskv_buffer *value = pskv_buffer_copy(&(float){1}, sizeof(float));
    pskv_builder_add(&builder, (pskv_piece){id, .serial = 1, .flags = PSKV_PIECE_INIT},
                     pskv_slice_of(value), NULL, &spec);
    pskv_builder_flush(&builder);
    pskv_builder_clear(&builder);
    pskv_buffer_unref(value);
    rig_to_primary(&rig, pskv_messages_pop(&outbox));
}

/* Of the tensors in the partition's part of a checkpoint. */
static uint64_t measure_bytes(void)
{
    pskv_messages_clear(&rig.answers);
    send_checkpoint_op(1, PSKV_OP_MEASURE);
    pskv_data data = {0};
    CU_ASSERT_FATAL(!STAILQ_EMPTY(&rig.answers) &&
                    pskv_data_decode(STAILQ_FIRST(&rig.answers), &data));
    return data.checkpoint_op.size - data.checkpoint_op.offset;
}

static void the_save_after_one_whose_worker_died_has_the_keys_that_came_since(void)
{
    begin();
    init(0);
    CU_ASSERT_EQUAL(measure_bytes(), sizeof(float));
    const pskv_standing standings[] = {{0, PSKV_NO_GENERATION}, {1, 0}};
    pskv_buffer *bytes = pskv_buffer_copy(standings, sizeof standings);
    pskv_server_obey(
        rig.primary,
        &(pskv_control){PSKV_ROSTER, .roster = {1, 1}, .payload = pskv_slice_of(bytes)},
        rig.now_us);
    pskv_buffer_unref(bytes);
    ends.rank = 1;
    init(1);
    CU_ASSERT_EQUAL(measure_bytes(), 2 * sizeof(float));
    end();
}

UNIT_CASES(UNIT_CASE(a_backup_that_begins_during_a_restore_gets_all_of_it),
           UNIT_CASE(the_save_after_one_whose_worker_died_has_the_keys_that_came_since))
