/* Small pushes that share a batch must get the answers that they get one at a time. */
#include <math.h>
#include <stdlib.h>

#include "common/base/random.h"
#include "common/model/optimizer.h"
#include "common/wire/message_builder.h"
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

#define WORKERS 3
#define KEYS 12
#define STEPS 6
#define ELEMENTS 24
#define STEPS_IN_GENERATION 4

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
    server_rig server;
    pskv_coding coding;
    size_t num_receipts, most_parts;
    outcome outcomes[WORKERS][KEYS];
} rig;

static size_t elements_of(uint32_t key)
{
    return 2 * (size_t)key + 1;
}

static pskv_key_spec spec_of(const rig *self, uint32_t key)
{
    pskv_key_spec spec = rig_key(key, elements_of(key), false);
    spec.reduce = key % 2 ? PSKV_MEAN : PSKV_SUM;
    spec.coding = self->coding;
    return spec;
}

static void take_answers(rig *self, const pskv_data *data)
{
    const uint8_t *bytes = data->payload.data;
    for (size_t i = 0; i < data->num_pieces; i++) {
        pskv_piece piece = pskv_data_piece(data, i);
        outcome *own = &self->outcomes[data->sender.rank][piece.key];
        CU_ASSERT_FALSE(piece.flags & PSKV_PIECE_REFUSED);
        self->num_receipts += piece.flags == PSKV_PIECE_RECEIPT;
        if (!(piece.flags & (PSKV_PIECE_RECEIPT | PSKV_PIECE_SIT_OUT)))
            *own = (outcome){piece.version, own->count + 1, .flags = piece.flags};
        if (piece.bytes > 0) {
            memcpy(own->values, bytes, piece.bytes);
            bytes += piece.bytes;
        }
    }
}

/* Takes over `message`, which may be NULL, and which arrives `us` from now. */
static void run(rig *self, pskv_message *message, uint64_t us)
{
    self->server.now_us += us;
    rig_to_primary(&self->server, message);
    const pskv_message *sent;
    STAILQ_FOREACH (sent, &self->server.answers, link)
        self->most_parts = PSKV_MAX(self->most_parts, sent->num_parts);
    for (pskv_data data; rig_next_answers(&self->server, &data); pskv_data_clear(&data))
        take_answers(self, &data);
}

/* Writes the push as it is sent, and returns its size. */
static size_t encode(const rig *self, const push *from, uint8_t *to)
{
    size_t count = from->piece.weight ? elements_of(from->piece.key) : 0;
    if (!self->coding.kind) {
        memcpy(to, from->values, count * sizeof(float));
        return count * sizeof(float);
    }
    pskv_coding_encode(self->server.config.kernels, self->coding, to, from->values,
                       (float[ELEMENTS]){0}, count);
    return pskv_coding_push_bytes(self->coding, count);
}

/* In one message, whose payload the answers may overwrite if it `has_reply`. */
static void deliver(rig *self, uint32_t rank, const push *pushes, size_t count, bool has_reply)
{
    pskv_messages outbox = STAILQ_HEAD_INITIALIZER(outbox);
    pskv_message_builder builder = {PSKV_REQUESTS, {RIG_JOB_ID, rank, 1}, .outbox = &outbox};
    pskv_buffer *payload = pskv_buffer_small(count * sizeof pushes->values);
    payload->reply = has_reply ? payload->data : NULL;
    uint8_t *to = payload->data;
    for (const push *each = pushes; each < pushes + count; each++) {
        pskv_slice bytes = {payload, to, encode(self, each, to)};
        to += bytes.size;
        pskv_request_extras extras = {.optimizer = each->optimizer.size ? &each->optimizer : NULL};
        pskv_builder_add_request(&builder, each->piece, bytes, &extras);
    }
    pskv_builder_flush(&builder);
    pskv_builder_clear(&builder);
    pskv_buffer_unref(payload);
    run(self, pskv_messages_pop(&outbox), 1);
}

static void sit_out(rig *self, uint32_t rank, uint32_t generation)
{
    pskv_key_spec any = spec_of(self, 0);
    pskv_piece piece = {.generation = generation,
                        .round = 1 + generation,
                        .flags = PSKV_PIECE_SIT_OUT,
                        .detail = PSKV_SITS_OUT_GENERATION};
    run(self, rig_request(&self->server, rank, &any, piece, NULL, NULL), 1);
}

static void start(rig *self, pskv_compression compression)
{
    *self = (rig){.coding = {compression, compression == PSKV_COMPRESSION_2BIT ? 0.5 : 0}};
    rig_open(&self->server, (pskv_server_config){.num_workers = WORKERS,
                                                 .memory_bytes = 1 << 24,
                                                 .hold_bytes = 1 << 20});
    for (uint32_t key = 0; key < KEYS; key++) {
        pskv_key_spec spec = spec_of(self, key);
        pskv_piece init = {key, .serial = 1, .bytes = (uint32_t)(elements_of(key) * sizeof(float)),
                           .flags = PSKV_PIECE_INIT};
        run(self, rig_request(&self->server, 0, &spec, init, (float[ELEMENTS]){0}, NULL), 1);
    }
}

/* One push in `oddness` differs from its neighbours in what it asks for. */
static push make_push(uint64_t *seed, uint32_t key, uint32_t step, uint64_t oddness)
{
    static const pskv_rule rules[] = {PSKV_RULE_NONE, PSKV_RULE_SGD, PSKV_RULE_ADAM};
    push made = {.piece = {key, .serial = 2 + step, .generation = step / STEPS_IN_GENERATION,
                           .round = step % STEPS_IN_GENERATION,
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

/* The rank `absent`, if there is one, sits out the generation from its first step on. */
static void play_step(rig *together, rig *apart, uint64_t *seed, uint32_t step, uint64_t oddness,
                      uint32_t absent)
{
    push pushes[WORKERS][KEYS];
    size_t sent[WORKERS] = {0};
    memset(together->outcomes, 0, sizeof together->outcomes);
    memset(apart->outcomes, 0, sizeof apart->outcomes);
    for (uint32_t rank = 0; rank < WORKERS; rank++) {
        uint32_t shift = oddness && pskv_random_below(seed, 10) == 0;
        if (rank == absent)
            sit_out(apart, rank, step / STEPS_IN_GENERATION);
        for (uint32_t i = 0; i < KEYS && rank != absent; i++) {
            pushes[rank][i] = make_push(seed, (i + shift) % KEYS, step, oddness);
            deliver(apart, rank, &pushes[rank][i], 1, false);
        }
    }
    size_t in_step = 2 + pskv_random_below(seed, 5); /* then all cut their messages alike */
    for (size_t left = (size_t)WORKERS * KEYS; left > 0;) {
        uint32_t rank = (uint32_t)pskv_random_below(seed, WORKERS);
        size_t count = !oddness ? in_step : 2 + 2 * pskv_random_below(seed, 3);
        count = PSKV_MIN(count, KEYS - sent[rank]);
        if (rank == absent)
            sit_out(together, rank, step / STEPS_IN_GENERATION);
        else if (count > 0)
            deliver(together, rank, &pushes[rank][sent[rank]], count,
                    !oddness || pskv_random_below(seed, 2));
        if (oddness && pskv_random_below(seed, 30) == 0)
            run(together, NULL, 5 * PSKV_MS);
        sent[rank] += count;
        left -= count;
    }
    run(together, NULL, oddness ? 5 * PSKV_MS : 0);
    for (size_t i = 0; i < (size_t)WORKERS * KEYS; i++)
        CU_ASSERT_EQUAL(together->outcomes[i / KEYS][i % KEYS].count, i / KEYS != absent);
    CU_ASSERT(memcmp((char *)together->outcomes, (char *)apart->outcomes, sizeof apart->outcomes) ==
              0);
}

static pskv_stats stop(rig *self)
{
    pskv_stats stats = {0};
    pskv_server_ask_for_stats(self->server.primary.core, self->server.now_us);
    CU_ASSERT(pskv_server_take_stats(self->server.primary.core, &stats));
    pskv_stats counters = {.updates = stats.updates,
                           .pushed_bytes = stats.pushed_bytes,
                           .pulled_bytes = stats.pulled_bytes,
                           .stored_bytes = stats.stored_bytes};
    CU_ASSERT_EQUAL(stats.held_bytes, 0);
    pskv_stats_clear(&stats);
    rig_close(&self->server);
    return counters;
}

static void play_job(rig *together, uint64_t seed, uint64_t oddness, pskv_compression compression,
                     uint32_t absent)
{
    rig apart;
    start(together, compression);
    start(&apart, compression);
    for (uint32_t step = 0; step < STEPS; step++)
        play_step(together, &apart, &seed, step, oddness, absent);
    pskv_stats got = stop(together), wanted = stop(&apart);
    CU_ASSERT_EQUAL(got.updates, wanted.updates);
    CU_ASSERT_EQUAL(got.pushed_bytes, wanted.pushed_bytes);
    CU_ASSERT_EQUAL(got.pulled_bytes, wanted.pulled_bytes);
    CU_ASSERT_EQUAL(got.stored_bytes, wanted.stored_bytes);
}

static void answers_that_overwrite_their_pushes_go_back_as_one_part(void)
{
    static const pskv_compression kinds[] = {PSKV_COMPRESSION_NONE, PSKV_COMPRESSION_FLOAT16,
                                             PSKV_COMPRESSION_BFLOAT16};
    for (uint64_t seed = 0; seed < 60; seed++) {
        rig together;
        play_job(&together, seed, 0, kinds[seed % 3], WORKERS);
        CU_ASSERT_EQUAL(together.most_parts, 1);
    }
}

static void whatever_is_odd_gets_the_same_answers(void)
{
    for (uint64_t seed = 0; seed < 400; seed++) {
        rig together;
        play_job(&together, seed, 5 + seed % 60, seed % 4, seed / 4 % (2 * WORKERS));
    }
}

static void held_pushes_get_their_receipts_in_time(void)
{
    rig self;
    start(&self, PSKV_COMPRESSION_NONE);
    uint64_t seed = 1, sent_us = self.server.now_us + 1;
    deliver(&self, 0, (push[]){make_push(&seed, 0, 0, 0), make_push(&seed, 1, 0, 0)}, 2, true);
    CU_ASSERT_EQUAL(pskv_server_deadline(self.server.primary.core), sent_us + 4 * PSKV_MS);
    CU_ASSERT_EQUAL(self.num_receipts, 0);
    run(&self, NULL, 4 * PSKV_MS);
    CU_ASSERT_EQUAL(self.num_receipts, 2);
    rig_close(&self.server);
}

UNIT_CASES(UNIT_CASE(answers_that_overwrite_their_pushes_go_back_as_one_part),
           UNIT_CASE(whatever_is_odd_gets_the_same_answers),
           UNIT_CASE(held_pushes_get_their_receipts_in_time))
