/* The server's core against a worker that is wrong. What a right one sees is in the simulation. */
#include <stdlib.h>

#include "common/model/optimizer.h"
#include "common/model/role.h"
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

#define WORKERS 3
#define ELEMENTS 8

enum {
    DENSE,
    TABLE,
    BYSTANDER
};

static server_rig rig;

/* As it would arrive, with all its floats equal to `value`. */
static pskv_message *encode(uint32_t rank, pskv_piece piece, float value,
                            const pskv_optimizer *optimizer)
{
    float values[ELEMENTS];
    for (size_t i = 0; i < ELEMENTS; i++)
        values[i] = value;
    pskv_key_spec spec = rig_key(piece.key, piece.key == TABLE ? 2 : ELEMENTS, piece.key == TABLE);
    return rig_request(&rig, rank, &spec, piece, values, optimizer);
}

static void deliver(pskv_message *message, uint64_t now_us)
{
    pskv_messages_clear(&rig.answers);
    rig.now_us = now_us;
    rig_to_primary(&rig, message);
}

/* The flags of the first answer, or -1 if there is none; `value` gets its first float. */
static int first_answer(float *value)
{
    pskv_data data;
    if (!rig_next_answers(&rig, &data))
        return -1;
    if (data.payload.size > 0)
        memcpy(value, data.payload.data, sizeof *value);
    int flags = pskv_data_piece(&data, 0).flags;
    pskv_data_clear(&data);
    return flags;
}

static int ask(uint32_t rank, pskv_piece piece, float *value)
{
    deliver(encode(rank, piece, *value, NULL), rig.now_us);
    return first_answer(value);
}

static void start(void)
{
    rig_open(&rig, (pskv_server_config){
                       .num_workers = WORKERS, .memory_bytes = 1 << 24, .hold_bytes = 64});
    for (uint32_t key = DENSE; key <= BYSTANDER; key++) {
        float value = 7;
        pskv_piece init = {key, .serial = 1, .bytes = 4 * ELEMENTS, .flags = PSKV_PIECE_INIT};
        CU_ASSERT_EQUAL(ask(0, init, &value), 0);
    }
}

static void stop(void)
{
    CU_ASSERT_PTR_NULL(pskv_server_failure(rig.primary.core));
    rig_close(&rig);
}

static void refuses_wrong_requests_and_goes_on(void)
{
    const pskv_piece good = {DENSE, .serial = 2, .weight = 1, .bytes = 4 * ELEMENTS,
                             .flags = PSKV_PIECE_PUSH | PSKV_PIECE_PULL};
    pskv_piece wrong[] = {good, good, good, good, good, good, good, good, good};
    wrong[0].key = 99;
    wrong[1].chunk = 1;
    wrong[2].bytes -= 4;
    wrong[3].round = 1;
    wrong[4].weight = -1;
    wrong[5].detail = 1;
    wrong[6].flags |= PSKV_PIECE_AGAIN;
    wrong[7].flags |= PSKV_PIECE_MORE;
    wrong[8].key = TABLE, wrong[8].bytes -= 4;
    start();
    float value = 100;
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        CU_ASSERT_EQUAL(ask(1, wrong[i], &value), PSKV_PIECE_REFUSED);
    CU_ASSERT_EQUAL(ask(WORKERS, good, &value), PSKV_PIECE_REFUSED); /* an observer */
    CU_ASSERT_EQUAL(ask(WORKERS + PSKV_MAX_OBSERVERS, good, &value), -1);
    for (uint32_t rank = 0; rank < WORKERS; rank++) {
        value = (float)(1 << rank);
        CU_ASSERT_EQUAL(ask(rank, good, &value), rank + 1 < WORKERS ? -1 : 0);
    }
    CU_ASSERT_EQUAL(value, 1 + 2 + 4);
    stop();
}

static void one_buffer_answers_all_that_pull_unless_it_is_a_workers(void)
{
    for (int is_lent = 0; is_lent < 2; is_lent++) {
        start();
        const float *answers[WORKERS] = {0};
        for (uint32_t rank = 0; rank < WORKERS; rank++) {
            pskv_piece push = {DENSE, .serial = 2, .weight = 1, .bytes = 4 * ELEMENTS,
                               .flags = PSKV_PIECE_PUSH | (rank > 0 ? PSKV_PIECE_PULL : 0)};
            pskv_message *message = encode(rank, push, (float)(1 << rank), NULL);
            message->parts[0].owner->lent = is_lent && rank == 1;
            deliver(message, 0);
        }
        size_t count = 0;
        const pskv_message *sent;
        STAILQ_FOREACH (sent, &rig.answers, link)
            if (sent->payload_bytes > 0)
                answers[count++] = (const float *)sent->parts[0].data;
        CU_ASSERT_FATAL(count == 2);
        CU_ASSERT(answers[0][ELEMENTS - 1] == 7 && answers[1][ELEMENTS - 1] == 7);
        CU_ASSERT_EQUAL(answers[0] != answers[1], is_lent);
        stop();
    }
}

/* When a push at time 0 gets its receipt, while requests for another key come every `gap_ms`.
 * In place of the second of those, its own key may get a request with `flags`. */
static uint64_t receipt_ms(uint64_t gap_ms, uint16_t flags)
{
    start();
    pskv_piece push = {DENSE, .serial = 2, .weight = 1, .bytes = 4 * ELEMENTS,
                       .flags = PSKV_PIECE_PUSH};
    deliver(encode(0, push, 1, NULL), 0);
    for (uint32_t i = 1; i < 100 && i * gap_ms * PSKV_MS < pskv_server_deadline(rig.primary.core);
         i++) {
        pskv_piece other = {BYSTANDER, .serial = i};
        if (i == 2 && flags)
            other = flags == PSKV_PIECE_PUSH ? push : (pskv_piece){DENSE, .flags = flags};
        deliver(encode(1, other, 0, NULL), i * gap_ms * PSKV_MS);
    }
    uint64_t due_us = pskv_server_deadline(rig.primary.core);
    deliver(NULL, due_us);
    CU_ASSERT_EQUAL(first_answer(&(float){0}), PSKV_PIECE_RECEIPT);
    stop();
    return due_us / PSKV_MS;
}

static void a_receipt_waits_longer_while_there_is_other_work(void)
{
    CU_ASSERT_EQUAL(receipt_ms(5, 0), 4);
    CU_ASSERT_EQUAL(receipt_ms(3, 0), 24);
    CU_ASSERT_EQUAL(receipt_ms(3, PSKV_PIECE_PULL), 24);
    CU_ASSERT_EQUAL(receipt_ms(3, PSKV_PIECE_PUSH), 6 + 24);
}

static void a_row_that_all_workers_push_is_reserved_once(void)
{
    start();
    float value = 0;
    CU_ASSERT_EQUAL(ask(0, (pskv_piece){TABLE, .serial = 1, .flags = PSKV_PIECE_INIT}, &value), 0);
    pskv_account *account = &rig.primary.partitions[0]->account;
    account->has_backup = true; /* so that it lists what it reserves */
    /* Records enough for the room to count as tight, and all with one id. */
    static const uint8_t records[16 * 4096];
    pskv_key_spec spec = rig_key(TABLE, 2, true);
    pskv_piece push = {TABLE, .serial = 2, .weight = 1, .bytes = sizeof records,
                       .flags = PSKV_PIECE_PUSH};
    for (uint32_t rank = 0; rank < WORKERS; rank++)
        deliver(rig_request(&rig, rank, &spec, push, records, NULL), 0);
    CU_ASSERT_FATAL(account->num_grants == 1 && pskv_key_check(&spec, NULL) == PSKV_OK);
    CU_ASSERT_EQUAL(account->grants[0].bytes / pskv_key_row_cost(&spec), 1);
    stop();
}

static void a_late_repeat_of_init_changes_nothing(void)
{
    start();
    float value = 1;
    pskv_piece init = {DENSE, .serial = 1, .bytes = 4 * ELEMENTS, .flags = PSKV_PIECE_INIT};
    CU_ASSERT_EQUAL(ask(0, init, &value), 0);
    CU_ASSERT_EQUAL(ask(0, (pskv_piece){DENSE, .serial = 2, .flags = PSKV_PIECE_PULL}, &value), 0);
    CU_ASSERT_EQUAL(value, 7);
    stop();
}

static pskv_message *random_request(uint64_t *seed)
{
    pskv_piece piece = {
        .key = (uint32_t)pskv_random_below(seed, BYSTANDER),
        .serial = (uint32_t)pskv_random_below(seed, 9),
        .generation = pskv_random_below(seed, 50) == 0,
        .round = pskv_random_below(seed, 3),
        .weight = (double)pskv_random_below(seed, 3),
        .bytes =
            pskv_random_below(seed, 3) ? 4 * ELEMENTS : 8 * (uint32_t)pskv_random_below(seed, 4),
        .flags = (uint16_t)(pskv_random_below(seed, 2) ? 2 * pskv_random_below(seed, 4)
                                                       : pskv_random_next(seed)),
    };
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(pskv_random_below(seed, PSKV_RULE_ROWWISE_ADAGRAD + 1), &optimizer,
                            NULL);
    return encode((uint32_t)pskv_random_below(seed, WORKERS), piece, 1, &optimizer);
}

static void nonsense_leaves_other_keys_whole(void)
{
    for (uint64_t job = 0; job < 400; job++) {
        uint64_t seed = job;
        start();
        for (uint64_t step = 0; step < 150; step++) {
            pskv_message *message = random_request(&seed);
            uint8_t *header = message->header.owner->data;
            size_t at = pskv_random_below(&seed, 4 * message->header.size);
            if (at < message->header.size && pskv_random_below(&seed, 4))
                header[at] = (uint8_t)(pskv_random_next(&seed) | 4); /* never the bystander's id */
            else if (at < message->header.size)
                message->header.size = at;
            deliver(message, step * PSKV_MS);
        }
        float value = 0;
        CU_ASSERT_EQUAL(
            ask(0, (pskv_piece){BYSTANDER, .serial = 2, .flags = PSKV_PIECE_PULL}, &value), 0);
        CU_ASSERT_EQUAL(value, 7);
        stop();
    }
}

UNIT_CASES(UNIT_CASE(refuses_wrong_requests_and_goes_on),
           UNIT_CASE(one_buffer_answers_all_that_pull_unless_it_is_a_workers),
           UNIT_CASE(a_receipt_waits_longer_while_there_is_other_work),
           UNIT_CASE(a_row_that_all_workers_push_is_reserved_once),
           UNIT_CASE(a_late_repeat_of_init_changes_nothing),
           UNIT_CASE(nonsense_leaves_other_keys_whole))
