/* When a server writes a table's rows into the memory of the worker that pulls them, and when into
 * a room of its own. */
#include "server/partition/round.h"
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

/* A pull of the row, twice, from each chunk, which may come with a push of no rows. */
static pskv_message *pull_from_all(uint32_t rank, uint16_t flags)
{
    pskv_messages outbox = STAILQ_HEAD_INITIALIZER(outbox);
    pskv_message_builder builder = {PSKV_REQUESTS, {RIG_JOB_ID, rank, 1}, .outbox = &outbox};
    const uint64_t ids[] = {record.id, record.id};
    for (uint32_t chunk = 0; chunk < table.num_chunks; chunk++) {
        pskv_request_extras extras = {chunk, .full_run_bytes = 1 << 20,
                                      .query = {NULL, (const uint8_t *)ids, sizeof ids},
                                      .room.size = 2 * pskv_key_row_bytes(&table)};
        pskv_piece piece = {0, chunk, 2, .weight = 1, .flags = PSKV_PIECE_PULL | flags};
        pskv_builder_add_request(&builder, piece, (pskv_slice){0}, &extras);
    }
    pskv_builder_flush(&builder);
    pskv_builder_clear(&builder);
    return pskv_messages_pop(&outbox);
}

/* Two of its rows are too long to be joined by a copy. Chunk c's starts with c. */
static void start_wide(void)
{
    static struct {
        uint64_t id;
        float row[1 << 14];
    } wide;
    rig_open(&rig, (pskv_server_config){.num_workers = 2,
                                        .num_partitions = RIG_PARTITIONS,
                                        .memory_bytes = 1 << 26,
                                        .hold_bytes = 1 << 24});
    table = rig_key(0, PSKV_COUNT(wide.row), true);
    table.num_chunks = table.spread = RIG_PARTITIONS;
    table.count = PSKV_COUNT(wide.row);
    table.chunk_elements = 8;
    for (uint32_t chunk = 0; chunk < table.num_chunks; chunk++) {
        wide.id = record.id;
        wide.row[0] = (float)chunk;
        pskv_piece init = {0, chunk, 1, .bytes = sizeof wide, .flags = PSKV_PIECE_INIT};
        rig_to_primary(&rig, rig_request(&rig, 0, &table, init, &wide, NULL));
    }
    pskv_messages_clear(&rig.answers);
}

/* Checks the rows for a rank, and returns how many messages bring them. */
static size_t count_messages(uint32_t rank)
{
    size_t count = 0, num_rows = 0;
    const pskv_message *message;
    STAILQ_FOREACH (message, &rig.answers, link) {
        pskv_data data;
        CU_ASSERT_FATAL(message->num_parts == 1 && pskv_data_decode(message, &data));
        pskv_slice rest = data.payload;
        for (size_t i = 0; data.sender.rank == rank && i < data.num_pieces; i++, num_rows++) {
            pskv_piece answer = pskv_data_piece(&data, i);
            CU_ASSERT_FATAL(answer.bytes == 2 * pskv_key_row_bytes(&table) && !answer.placed_bytes);
            CU_ASSERT_EQUAL(*(const float *)pskv_data_take(&rest, answer.bytes).data, answer.chunk);
        }
        count += data.sender.rank == rank;
        pskv_data_clear(&data);
    }
    CU_ASSERT_EQUAL(num_rows, table.num_chunks);
    return count;
}

static void partitions_that_end_in_any_order_answer_in_one_message_with_no_copy(void)
{
    start_wide();
    for (uint32_t rank = 0; rank <= 2; rank += 2) { /* a worker, and an observer */
        pskv_message *message = pull_from_all(rank, 0);
        CU_ASSERT_FATAL(pskv_server_receive(rig.primary.core, RIG_PEER, message, 0));
        pskv_message_free(message);
        pskv_task *tasks[RIG_PARTITIONS];
        for (size_t i = 0; i < RIG_PARTITIONS; i++)
            tasks[i ^ 1] = pskv_server_next_task(rig.primary.core, 0);
        for (size_t i = 0; i < RIG_PARTITIONS; i++) {
            tasks[i]->work.run(&tasks[i]->work);
            pskv_server_finish(rig.primary.core, tasks[i], 0);
        }
        rig_to_primary(&rig, NULL);
        CU_ASSERT_EQUAL(count_messages(rank), 1);
    }
    rig_close(&rig);
}

static void a_request_that_has_a_receipt_holds_no_room(void)
{
    start_wide();
    rig_to_primary(&rig, pull_from_all(0, PSKV_PIECE_PUSH));
    const pskv_request *request = TAILQ_FIRST(&rig.primary.partitions[0]->open)->requests;
    pskv_buffer *room = pskv_buffer_ref(request->room.owner);
    CU_ASSERT_FATAL(room && STAILQ_EMPTY(&rig.answers));
    rig.now_us += PSKV_SECOND;
    rig_to_primary(&rig, NULL);
    CU_ASSERT(!STAILQ_EMPTY(&rig.answers) && !pskv_buffer_is_shared(room));
    pskv_buffer_unref(room);
    pskv_messages_clear(&rig.answers);
    rig_to_primary(&rig, pull_from_all(1, PSKV_PIECE_PUSH));
    CU_ASSERT_EQUAL(count_messages(0), RIG_PARTITIONS);
    CU_ASSERT_EQUAL(count_messages(1), 1);
    rig_close(&rig);
}

UNIT_CASES(UNIT_CASE(partitions_that_end_in_any_order_answer_in_one_message_with_no_copy),
           UNIT_CASE(a_request_that_has_a_receipt_holds_no_room),
           UNIT_CASE(only_a_room_that_holds_the_rows_gets_them),
           UNIT_CASE(a_room_that_may_be_in_use_again_is_left_alone))
