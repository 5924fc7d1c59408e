/* When a server may write a table's rows into the memory of the worker that pulls them. */
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

#define UNTOUCHED 0xEE

static server_rig rig;
static pskv_key_spec table;
static const struct {
    uint64_t id;
    float row[2];
} record = {5, {1, 2}};

static void start(void)
{
    rig_open(&rig, (pskv_server_config){.num_workers = 1, .memory_bytes = 1 << 24});
    table = rig_key(0, 2, true);
    pskv_piece init = {.serial = 1, .bytes = sizeof record, .flags = PSKV_PIECE_INIT};
    rig_to_primary(&rig, rig_request(&rig, 0, &table, init, &record, NULL));
    pskv_messages_clear(&rig.answers);
}

/* Pulls the row through a session, and returns whether it was put in the room. Either way it must
 * come, and the room must have nothing else. */
static bool is_placed(uint64_t peer, uint32_t serial, size_t room_bytes, uint32_t room_offset)
{
    pskv_piece pull = {.serial = serial, .flags = PSKV_PIECE_PULL, .query_bytes = sizeof record.id};
    pull.room_offset = room_offset;
    pskv_data data = {PSKV_REQUESTS,
                      {RIG_JOB_ID, 0, 1},
                      .pieces = (const uint8_t *)&pull,
                      .num_pieces = 1,
                      .queries = {NULL, (const uint8_t *)&record.id, sizeof record.id}};
    pskv_message *message = pskv_data_encode(&data, 0, 0);
    pskv_buffer *room = pskv_buffer_new(room_bytes);
    memset(room->data, UNTOUCHED, room_bytes);
    message->room = pskv_buffer_ref(room);
    CU_ASSERT_FATAL(pskv_server_receive(rig.primary.core, peer, message, 0));
    pskv_message_free(message);
    rig_to_primary(&rig, NULL);
    CU_ASSERT_FATAL(rig_next_answers(&rig, &data));
    pskv_piece answer = pskv_data_piece(&data, 0);
    CU_ASSERT_FATAL(answer.flags == 0 && answer.bytes + answer.placed_bytes == sizeof record.row);
    uint8_t *place = answer.placed_bytes ? room->data + room_offset - 1 : NULL;
    CU_ASSERT(memcmp(place ? place : data.payload.data, (const uint8_t *)record.row, 8) == 0);
    if (place)
        memset(place, UNTOUCHED, sizeof record.row);
    for (size_t i = 0; i < room_bytes; i++)
        CU_ASSERT_EQUAL(room->data[i], UNTOUCHED);
    CU_ASSERT_FALSE(pskv_buffer_is_shared(room) && !data.room);
    pskv_data_clear(&data);
    pskv_buffer_unref(room);
    return place;
}

static void only_a_room_that_holds_the_rows_gets_them(void)
{
    start();
    CU_ASSERT(is_placed(RIG_PEER, 2, 8, 1));
    CU_ASSERT(is_placed(RIG_PEER, 3, 64, 57));
    CU_ASSERT_FALSE(is_placed(RIG_PEER, 4, 64, 58));
    CU_ASSERT_FALSE(is_placed(RIG_PEER, 5, 64, 0));
    CU_ASSERT_FALSE(is_placed(RIG_PEER, 6, 64, UINT32_MAX));
    rig_close(&rig);
}

static void a_room_that_may_be_in_use_again_is_left_alone(void)
{
    start();
    CU_ASSERT_FALSE(is_placed(RIG_PEER - 1, 2, 64, 1)); /* an earlier session's */
    CU_ASSERT(is_placed(RIG_PEER, 3, 64, 1));
    rig_close(&rig);
}

UNIT_CASES(UNIT_CASE(only_a_room_that_holds_the_rows_gets_them),
           UNIT_CASE(a_room_that_may_be_in_use_again_is_left_alone))
