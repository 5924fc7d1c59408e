/* Small pushes that share a message must get the answers that they get one at a time. */
#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "common/model/optimizer.h"
#include "common/wire/message_builder.h"
#include "server/partition/partition.h"
#include "tests/unit/support/unit.h"

#define WORKERS 3
#define KEYS 12
#define STEPS 6
#define ELEMENTS 24

typedef struct push {
    pskv_piece piece;
    pskv_optimizer optimizer; /* if its size is set */
    float values[ELEMENTS];
} push;

/* What a partition has answered in a step. */
typedef struct outcome {
    uint64_t version;
    uint32_t count, flags;
    float values[ELEMENTS];
} outcome;

typedef struct rig {
    pskv_partition *partition;
    uint64_t now_us;
    size_t num_tasks, num_receipts, most_parts;
    outcome outcomes[WORKERS][KEYS];
} rig;

static size_t elements_of(uint32_t key)
{
    return 2 * (size_t)key + 1;
}

static void take_answers(rig *self, const pskv_message *sent)
{
    pskv_message *message = pskv_message_joined(sent);
    pskv_data data;
    CU_ASSERT_FATAL(pskv_data_decode(message, &data));
    const uint8_t *bytes = data.payload.data;
    for (size_t i = 0; i < data.num_pieces; i++) {
        pskv_piece piece = pskv_data_piece(&data, i);
        outcome *own = &self->outcomes[data.ends.rank][piece.key];
        self->num_receipts += piece.flags == PSKV_PIECE_RECEIPT;
        if (piece.flags != PSKV_PIECE_RECEIPT)
            *own = (outcome){piece.version, own->count + 1, .flags = piece.flags};
        if (piece.bytes > 0) {
            memcpy(own->values, bytes, piece.bytes);
            bytes += piece.bytes;
        }
    }
    self->most_parts = PSKV_MAX(self->most_parts, sent->num_parts);
    pskv_data_clear(&data);
    pskv_message_free(message);
}

static void pass_time(rig *self, uint64_t us)
{
    self->now_us += us;
    pskv_partition_tick(self->partition, self->now_us);
    for (pskv_task *task; (task = pskv_partition_next_task(self->partition)); self->num_tasks++) {
        pskv_task_run(task);
        pskv_partition_finish(self->partition, task, self->now_us);
    }
    pskv_messages answers = STAILQ_HEAD_INITIALIZER(answers);
    pskv_partition_flush(self->partition, &answers);
    for (pskv_message *message; (message = pskv_messages_pop(&answers));) {
        take_answers(self, message);
        pskv_message_free(message);
    }
}

/* In one message, whose payload the answers may overwrite if there is `room`. */
static void deliver(rig *self, uint32_t rank, const push *pushes, size_t count, bool room)
{
    pskv_messages outbox = STAILQ_HEAD_INITIALIZER(outbox);
    pskv_message_builder builder = {
        PSKV_REQUESTS, {.job_id = 1, .rank = rank, .incarnation = 1}, .outbox = &outbox};
    pskv_buffer *payload = pskv_buffer_small(count * sizeof pushes->values);
    payload->room = room ? payload->data : NULL;
    uint8_t *to = payload->data;
    for (const push *each = pushes; each < pushes + count; each++) {
        uint32_t key = each->piece.key;
        pskv_key_spec spec = {.name = "key",
                              .dtype = PSKV_FLOAT32,
                              .ndim = 1,
                              .shape = {elements_of(key)},
                              .mode = PSKV_MODE_SYNC,
                              .reduce = key % 2 ? PSKV_MEAN : PSKV_SUM,
                              .id = key,
                              .chunk_elements = ELEMENTS,
                              .num_chunks = 1};
        pskv_optimizer_import(NULL, &spec.optimizer, NULL);
        pskv_slice bytes = {payload, to, each->piece.weight ? elements_of(key) * sizeof(float) : 0};
        to = mempcpy(to, each->values, bytes.size);
        pskv_builder_add(&builder, each->piece, bytes,
                         each->optimizer.size ? &each->optimizer : NULL,
                         each->piece.flags & PSKV_PIECE_INIT ? &spec : NULL);
    }
    pskv_builder_flush(&builder);
    pskv_builder_clear(&builder);
    pskv_buffer_unref(payload);
    CU_ASSERT(pskv_partition_receive(self->partition, STAILQ_FIRST(&outbox), self->now_us));
    pskv_messages_clear(&outbox);
    pass_time(self, 1);
}

static void start(rig *self)
{
    *self = (rig){.partition = pskv_partition_new(&(pskv_partition_config){
                      .job_id = 1,
                      .num_partitions = 1,
                      .num_workers = WORKERS,
                      .memory_bytes = 1 << 24,
                      .hold_bytes = 1 << 20,
                      .kernels = pskv_kernels_select("auto"),
                  })};
    for (uint32_t key = 0; key < KEYS; key++)
        deliver(self, 0,
                &(push){.piece = {key, .serial = 1, .weight = 1, .flags = PSKV_PIECE_INIT}}, 1,
                false);
}

/* One push in `oddness` has something that a convoy cannot take, or not with the others. */
static push make_push(uint64_t *seed, uint32_t key, uint32_t step, uint64_t oddness)
{
    static const pskv_rule rules[] = {PSKV_RULE_NONE, PSKV_RULE_SGD, PSKV_RULE_ADAM};
    push made = {.piece = {key, .serial = 2 + step, .generation = step / 4, .round = step % 4,
                           .weight = 1 + (double)pskv_random_below(seed, 3),
                           .flags = PSKV_PIECE_PUSH | PSKV_PIECE_PULL | PSKV_PIECE_CHECKED}};
    for (size_t i = 0; i < ELEMENTS; i++)
        made.values[i] = (float)pskv_random_unit(seed);
    if (key % 3 != 0 && step != 2) { /* a round with none keeps the last optimizer */
        made.optimizer = PSKV_OPTIMIZER_INIT;
        pskv_optimizer_defaults(rules[key % 3], &made.optimizer, NULL);
        made.optimizer.lr = 0.5 / (1 + step);
    }
    switch (oddness ? pskv_random_below(seed, 5 * oddness) : 5) {
    case 0:
        made.piece.flags &= ~PSKV_PIECE_PULL;
        break;
    case 1:
        made.piece.flags &= ~PSKV_PIECE_CHECKED;
        made.values[0] = made.optimizer.size ? NAN : 0;
        break;
    case 2:
        made.piece.weight = 0;
        break;
    case 3:
        made.optimizer.lr *= 2;
        break;
    case 4:
        made.optimizer.size = 0;
        break;
    default:
        break;
    }
    return made;
}

static void play_step(rig *together, rig *apart, uint64_t *seed, uint32_t step, uint64_t oddness)
{
    push pushes[WORKERS][KEYS];
    size_t sent[WORKERS] = {0};
    memset(together->outcomes, 0, sizeof together->outcomes);
    memset(apart->outcomes, 0, sizeof apart->outcomes);
    for (uint32_t rank = 0; rank < WORKERS; rank++) {
        uint32_t shift = oddness && pskv_random_below(seed, 10) == 0;
        for (uint32_t i = 0; i < KEYS; i++) {
            pushes[rank][i] = make_push(seed, (i + shift) % KEYS, step, oddness);
            deliver(apart, rank, &pushes[rank][i], 1, false);
        }
    }
    for (size_t left = (size_t)WORKERS * KEYS; left > 0;) {
        uint32_t rank = (uint32_t)pskv_random_below(seed, WORKERS);
        size_t count = 2 + 2 * pskv_random_below(seed, 3);
        count = PSKV_MIN(count, KEYS - sent[rank]);
        if (count > 0)
            deliver(together, rank, &pushes[rank][sent[rank]], count,
                    !oddness || pskv_random_below(seed, 2));
        if (oddness && pskv_random_below(seed, 30) == 0)
            pass_time(together, 5 * PSKV_MS);
        sent[rank] += count;
        left -= count;
    }
    pass_time(together, oddness ? 5 * PSKV_MS : 0);
    for (size_t i = 0; i < (size_t)WORKERS * KEYS; i++)
        CU_ASSERT_EQUAL(together->outcomes[i / KEYS][i % KEYS].count, 1);
    CU_ASSERT(memcmp((char *)together->outcomes, (char *)apart->outcomes, sizeof apart->outcomes) ==
              0);
}

static pskv_stats stop(rig *self)
{
    pskv_stats stats = {0};
    pskv_partition_survey(self->partition, self->now_us, &stats);
    pskv_stats counters = {.updates = stats.updates,
                           .pushed_bytes = stats.pushed_bytes,
                           .pulled_bytes = stats.pulled_bytes,
                           .stored_bytes = stats.stored_bytes};
    CU_ASSERT_EQUAL(stats.held_bytes, 0);
    pskv_stats_clear(&stats);
    pskv_partition_free(self->partition);
    return counters;
}

static void play_job(rig *together, uint64_t seed, uint64_t oddness)
{
    rig apart;
    start(together);
    start(&apart);
    for (uint32_t step = 0; step < STEPS; step++)
        play_step(together, &apart, &seed, step, oddness);
    CU_ASSERT(apart.num_tasks > 0);
    pskv_stats got = stop(together), wanted = stop(&apart);
    CU_ASSERT_EQUAL(got.updates, wanted.updates);
    CU_ASSERT_EQUAL(got.pushed_bytes, wanted.pushed_bytes);
    CU_ASSERT_EQUAL(got.pulled_bytes, wanted.pulled_bytes);
    CU_ASSERT_EQUAL(got.stored_bytes, wanted.stored_bytes);
}

static void workers_in_step_need_no_tasks_and_no_gathering(void)
{
    for (uint64_t seed = 0; seed < 50; seed++) {
        rig together;
        play_job(&together, seed, 0);
        CU_ASSERT_EQUAL(together.num_tasks, 0);
        CU_ASSERT_EQUAL(together.most_parts, 1);
    }
}

static void whatever_is_odd_gets_the_same_answers(void)
{
    for (uint64_t seed = 0; seed < 400; seed++) {
        rig together;
        play_job(&together, seed, 5 + seed % 60);
    }
}

static void held_pushes_get_their_receipts_in_time(void)
{
    rig self;
    start(&self);
    uint64_t seed = 1, sent_us = self.now_us;
    deliver(&self, 0, (push[]){make_push(&seed, 0, 0, 0), make_push(&seed, 1, 0, 0)}, 2, true);
    CU_ASSERT_EQUAL(pskv_partition_deadline(self.partition), sent_us + 4 * PSKV_MS);
    CU_ASSERT_EQUAL(self.num_receipts, 0);
    pass_time(&self, 4 * PSKV_MS);
    CU_ASSERT_EQUAL(self.num_receipts, 2);
    pskv_partition_free(self.partition);
}

UNIT_CASES(UNIT_CASE(workers_in_step_need_no_tasks_and_no_gathering),
           UNIT_CASE(whatever_is_odd_gets_the_same_answers),
           UNIT_CASE(held_pushes_get_their_receipts_in_time))
