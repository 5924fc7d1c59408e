/* Pushes that a server has no room to hold, among made-up workers that follow the protocol. The
 * results must have the bits of plain sums in rank order, whatever was deferred, lost or moved. */
#include <math.h>
#include <stdlib.h>

#include "common/base/random.h"
#include "common/model/optimizer.h"
#include "server/partition/round.h"
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

#define MOST_WORKERS 7
#define PARTITIONS 3
#define KEYS 8
#define STEPS 3
#define ELEMENTS 32 /* of a dense key, and rows of a table */
#define MOST_PARTS 3
#define PART_ROWS 8
#define AMPLE_BYTES (1 << 24)

typedef struct record {
    uint64_t id;
    float values[2];
} record;

/* What a worker knows of its latest piece on a key. */
typedef enum progress {
    UNSENT,
    SENT,
    PARKED,
    DEFERRED,
    DONE
} progress;

typedef struct push {
    progress progress;
    uint32_t serial, step, part;
} push;

typedef struct job {
    server_rig rig;
    uint64_t seed;
    uint32_t num_workers;
    push pushes[MOST_WORKERS][KEYS];
    pskv_messages requests[MOST_WORKERS]; /* on their way */
    size_t num_done;
} job;

/* Over all jobs of a case, to show that it reached what it is for. */
static struct {
    size_t deferrals, invitations, receipts, failovers, partial_sums[2];
} seen;

static bool is_table(uint32_t key)
{
    return key >= KEYS - 3;
}

static bool is_async(uint32_t key)
{
    return key == 0 || key == KEYS - 1;
}

static const pskv_optimizer *optimizer_of(uint32_t key)
{
    static pskv_optimizer add;
    add = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_ADD, &add, NULL);
    return is_table(key) || is_async(key) ? &add : NULL;
}

/* The odd ids are for ballast. */
static uint32_t id_of(uint32_t key)
{
    return 2 * key;
}

static pskv_key_spec spec_of(uint32_t key)
{
    pskv_key_spec spec = rig_key(id_of(key), is_table(key) ? 2 : ELEMENTS, is_table(key));
    spec.first_partition = key % PARTITIONS;
    spec.mode = is_async(key) ? PSKV_MODE_ASYNC : PSKV_MODE_SYNC;
    spec.fill = is_table(key) ? PSKV_INIT_ZEROS : spec.fill;
    if (optimizer_of(key))
        spec.optimizer = *optimizer_of(key);
    return spec;
}

/* The order of addition shows in the bits, except for async keys, which have none. */
static float value_of(uint32_t rank, uint32_t key, uint32_t step, uint64_t index)
{
    uint64_t seed = rank | key << 8 | step << 16 | index << 24;
    double unit = pskv_random_unit(&seed);
    return (float)(is_async(key) ? floor(100 * unit)
                                 : ldexp(unit - 0.5, (int)pskv_random_below(&seed, 20)));
}

static uint32_t parts_of(uint32_t rank, uint32_t key, uint32_t step)
{
    return is_table(key) ? 1 + (rank + key + step) % MOST_PARTS : 1;
}

/* A worker pushes neighbouring rows, from that of its rank on. */
static float plain_sum(const job *self, uint32_t key, uint32_t step, uint32_t index)
{
    float sum = 0;
    for (uint32_t rank = 0; rank < self->num_workers; rank++)
        if (!is_table(key) || index - rank < PART_ROWS * parts_of(rank, key, step))
            sum += value_of(rank, key, step, index);
    return sum;
}

static void send_piece(job *self, uint32_t rank, uint32_t key)
{
    const push *own = &self->pushes[rank][key];
    float values[ELEMENTS];
    record records[PART_ROWS];
    _Static_assert(sizeof values == sizeof records, "all pieces have one size");
    for (uint32_t i = 0; i < ELEMENTS; i++)
        values[i] = value_of(rank, key, own->step, i);
    for (uint32_t i = 0; i < PART_ROWS; i++) {
        uint32_t id = rank + own->part * PART_ROWS + i;
        records[i] = (record){id, {values[id], -values[id]}};
    }
    pskv_piece piece = {id_of(key), .serial = own->serial, .round = own->step, .weight = 1};
    piece.flags = PSKV_PIECE_PUSH | (is_table(key) ? 0 : PSKV_PIECE_PULL);
    if (own->part + 1 < parts_of(rank, key, own->step))
        piece.flags |= PSKV_PIECE_MORE;
    if (pskv_random_below(&self->seed, 4) == 0)
        piece.flags |= PSKV_PIECE_PROMPT;
    if (own->progress == SENT)
        piece.bytes = sizeof values;
    else
        piece.flags |= own->progress == PARKED ? PSKV_PIECE_AGAIN : PSKV_PIECE_DEFERRED;
    if (own->progress == DEFERRED)
        piece.deferred_bytes = sizeof values;
    pskv_key_spec spec = spec_of(key);
    pskv_message *message =
        rig_request(&self->rig, rank, &spec, piece, is_table(key) ? (void *)records : values,
                    optimizer_of(key));
    STAILQ_INSERT_TAIL(&self->requests[rank], message, link);
}

/* Sends the worker's next piece on the key, if it has one; at times as a mere announcement. */
static void go_on(job *self, uint32_t rank, uint32_t key)
{
    push *own = &self->pushes[rank][key];
    if (own->progress != UNSENT)
        return;
    own->progress = pskv_random_below(&self->seed, 6) ? SENT : DEFERRED;
    send_piece(self, rank, key);
}

static void check_pulled(const job *self, pskv_piece answer, uint32_t step, const uint8_t *bytes)
{
    float expected[ELEMENTS];
    for (uint32_t i = 0; i < ELEMENTS; i++)
        expected[i] = plain_sum(self, answer.key / 2, step, i);
    CU_ASSERT_FATAL(answer.bytes == sizeof expected);
    CU_ASSERT_FATAL(memcmp((const char *)expected, bytes, sizeof expected) == 0);
}

static void take_answer(job *self, uint32_t rank, pskv_piece answer, const uint8_t *bytes)
{
    uint32_t key = answer.key / 2;
    push *own = &self->pushes[rank][key];
    if (answer.serial != own->serial || own->progress == DONE)
        return;
    CU_ASSERT_FATAL(!(answer.flags & ~PSKV_PIECE_INTERIM));
    if (answer.flags & (PSKV_PIECE_DEFERRED | PSKV_PIECE_INVITED)) {
        /* After its receipt, the worker no longer has the bytes. */
        CU_ASSERT_FATAL(own->progress != PARKED);
        bool is_invited = answer.flags == PSKV_PIECE_INVITED;
        ++*(is_invited ? &seen.invitations : &seen.deferrals);
        own->progress = is_invited ? SENT : DEFERRED;
        if (is_invited)
            send_piece(self, rank, key);
    } else if (answer.flags == PSKV_PIECE_RECEIPT) {
        own->progress = PARKED;
        seen.receipts++;
    } else {
        if (!optimizer_of(key))
            check_pulled(self, answer, own->step, bytes);
        own->serial++;
        own->part = (own->part + 1) % parts_of(rank, key, own->step);
        own->step += own->part == 0;
        own->progress = own->step == STEPS ? DONE : UNSENT;
        self->num_done += own->progress == DONE;
    }
}

static bool carry_answers(job *self)
{
    pskv_data data;
    if (!rig_next_answers(&self->rig, &data))
        return false;
    for (size_t i = 0, offset = 0; i < data.num_pieces; i++) {
        pskv_piece answer = pskv_data_piece(&data, i);
        take_answer(self, data.sender.rank, answer,
                    answer.bytes ? data.payload.data + offset : NULL);
        offset += answer.bytes;
    }
    pskv_data_clear(&data);
    return true;
}

static void wait_us(job *self, uint64_t us)
{
    self->rig.now_us += us;
    rig_to_primary(&self->rig, NULL);
    if (self->rig.backup.core)
        rig_to_backup(&self->rig, NULL);
}

/* All that is on its way is lost, and the workers repeat what is open. */
static void reconnect(job *self)
{
    pskv_messages_clear(&self->rig.answers);
    for (uint32_t rank = 0; rank < self->num_workers; rank++) {
        pskv_messages_clear(&self->requests[rank]);
        for (uint32_t key = 0; key < KEYS; key++)
            if (self->pushes[rank][key].progress != UNSENT &&
                self->pushes[rank][key].progress != DONE)
                send_piece(self, rank, key);
    }
}

static void allot(job *self, uint64_t bytes)
{
    pskv_server_obey(self->rig.primary.core,
                     &(pskv_control){PSKV_ALLOT, .allotment = {.bytes = bytes, AMPLE_BYTES}});
}

static void disturb(job *self)
{
    server_rig *rig = &self->rig;
    uint64_t choice = pskv_random_below(&self->seed, 400);
    if (choice == 0) {
        reconnect(self);
    } else if (choice < 5) {
        allot(self, choice < 3 ? 0 : AMPLE_BYTES);
    } else if (choice < 9 && !rig->backup.core) {
        rig_assign_backup(rig);
    } else if (choice < 8 && rig_is_whole(rig)) {
        CU_ASSERT_PTR_NULL_FATAL(pskv_server_failure(rig->backup.core));
        rig_fail_over(rig);
        reconnect(self);
        seen.failovers++;
    }
}

static void note_partial_sums(const job *self)
{
    for (uint32_t key = 0; key < KEYS; key++) {
        const pskv_partition *partition = self->rig.primary.partitions[key % PARTITIONS];
        const pskv_round *round = pskv_keys_find(&partition->keys, id_of(key))->chunks->open;
        seen.partial_sums[is_table(key)] += round && round->partial.owner;
    }
}

static void take_random_step(job *self)
{
    uint32_t rank = (uint32_t)pskv_random_below(&self->seed, self->num_workers);
    uint64_t choice = pskv_random_below(&self->seed, 16);
    if (choice < 5)
        go_on(self, rank, (uint32_t)pskv_random_below(&self->seed, KEYS));
    else if (choice < 9)
        rig_to_primary(&self->rig, pskv_messages_pop(&self->requests[rank]));
    else if (choice < 12)
        carry_answers(self);
    else if (choice < 15 && !STAILQ_EMPTY(&self->rig.log))
        rig_to_backup(&self->rig, pskv_messages_pop(&self->rig.log));
    else if (choice == 15)
        wait_us(self, pskv_random_below(&self->seed, 6 * PSKV_MS));
    note_partial_sums(self);
    if (rig_is_whole(&self->rig) && STAILQ_EMPTY(&self->rig.log))
        CU_ASSERT_FATAL(self->rig.backup.budget->held_bytes ==
                        self->rig.primary.budget->held_bytes);
}

/* Lets all but the rank `late` go as far as they can. */
static void settle(job *self, uint32_t late)
{
    for (int quiet = 0; quiet < 2; quiet++) {
        for (uint32_t rank = 0; rank < self->num_workers; rank++) {
            for (uint32_t key = 0; key < KEYS && rank != late; key++)
                go_on(self, rank, key);
            while (!STAILQ_EMPTY(&self->requests[rank]))
                rig_to_primary(&self->rig, pskv_messages_pop(&self->requests[rank]));
        }
        wait_us(self, 30 * PSKV_MS);
        rig_follow(&self->rig);
        while (carry_answers(self))
            quiet = -1;
    }
}

static void start(job *self, uint64_t seed, int64_t hold_bytes)
{
    *self = (job){.seed = seed, .num_workers = 2 + seed % (MOST_WORKERS - 1)};
    rig_open(&self->rig, (pskv_server_config){.num_workers = self->num_workers,
                                              .num_partitions = PARTITIONS,
                                              .memory_bytes = AMPLE_BYTES,
                                              .hold_bytes = hold_bytes});
    for (uint32_t key = 0; key < KEYS; key++) {
        static const float zeroes[ELEMENTS];
        pskv_key_spec spec = spec_of(key);
        pskv_piece init = {id_of(key), .serial = 1, .bytes = is_table(key) ? 0 : sizeof zeroes,
                           .flags = PSKV_PIECE_INIT};
        rig_to_primary(&self->rig, rig_request(&self->rig, 0, &spec, init, zeroes, NULL));
        for (uint32_t rank = 0; rank < self->num_workers; rank++)
            self->pushes[rank][key].serial = 2;
    }
    for (uint32_t rank = 0; rank < self->num_workers; rank++)
        STAILQ_INIT(&self->requests[rank]);
    pskv_messages_clear(&self->rig.answers);
}

/* Keys that fill a burst each, so that a new backup has some of the others long before the rest. */
static void add_ballast(job *self)
{
    static const float zeroes[1 << 18];
    for (uint32_t key = 1; key <= PARTITIONS; key++) {
        pskv_key_spec spec = rig_key(id_of(key) + 1, PSKV_COUNT(zeroes), false);
        spec.first_partition = key % PARTITIONS;
        pskv_piece init = {spec.id, .serial = 1, .bytes = sizeof zeroes, .flags = PSKV_PIECE_INIT};
        rig_to_primary(&self->rig, rig_request(&self->rig, 0, &spec, init, zeroes, NULL));
    }
    pskv_messages_clear(&self->rig.answers);
}

/* Of a key to which each push was added. */
static void check_total(job *self, uint32_t key)
{
    uint64_t ids[ELEMENTS];
    float expected[2 * ELEMENTS];
    size_t stride = is_table(key) ? 2 : 1;
    for (uint32_t i = 0; i < ELEMENTS; i++) {
        float total = 0;
        for (uint32_t step = 0; step < STEPS; step++)
            total += plain_sum(self, key, step, i);
        ids[i] = i;
        expected[stride * i] = total;
        expected[stride * i + 1] = 0 - total;
    }
    pskv_key_spec spec = spec_of(key);
    pskv_piece pull = {id_of(key), .serial = self->pushes[0][key].serial, .round = STEPS,
                       .bytes = is_table(key) ? sizeof ids : 0, .flags = PSKV_PIECE_PULL};
    rig_to_primary(&self->rig, rig_request(&self->rig, 0, &spec, pull, ids, NULL));
    rig_follow(&self->rig);
    pskv_data data;
    CU_ASSERT_FATAL(rig_next_answers(&self->rig, &data));
    CU_ASSERT_FATAL(data.payload.size == stride * ELEMENTS * sizeof(float));
    CU_ASSERT(memcmp((const char *)expected, data.payload.data, data.payload.size) == 0);
    pskv_data_clear(&data);
}

static void check_idle(const rig_server *server)
{
    CU_ASSERT_PTR_NULL_FATAL(pskv_server_failure(server->core));
    CU_ASSERT(server->budget->held_bytes == 0 && server->budget->invited_bytes == 0);
    CU_ASSERT_EQUAL(pskv_server_deadline(server->core), PSKV_NEVER);
}

static void finish(job *self)
{
    settle(self, PSKV_NO_RANK);
    if (self->rig.backup.core) {
        check_idle(&self->rig.primary);
        check_idle(&self->rig.backup);
        CU_ASSERT_FATAL(rig_is_whole(&self->rig));
        CU_ASSERT_EQUAL(self->rig.backup.budget->backup_bytes,
                        pskv_budget_key_bytes(self->rig.primary.budget));
        rig_fail_over(&self->rig);
    }
    CU_ASSERT_FATAL(self->num_done == (size_t)self->num_workers * KEYS);
    for (uint32_t key = 0; key < KEYS; key++)
        if (optimizer_of(key))
            check_total(self, key);
    check_idle(&self->rig.primary);
    rig_close(&self->rig);
}

static void play_jobs(uint64_t count, bool is_disturbed)
{
    static const int64_t hold_bytes[] = {0, 0, 300, 1500, AMPLE_BYTES};
    memset(&seen, 0, sizeof seen);
    for (uint64_t seed = 0; seed < count; seed++) {
        job self;
        start(&self, seed, hold_bytes[seed % PSKV_COUNT(hold_bytes)]);
        if (is_disturbed && seed % 7 == 0)
            add_ballast(&self);
        for (uint32_t step = 0; step < 600 * self.num_workers; step++) {
            take_random_step(&self);
            if (is_disturbed)
                disturb(&self);
        }
        finish(&self);
    }
    CU_ASSERT(seen.deferrals > count && seen.invitations > count && seen.receipts > count);
    CU_ASSERT(seen.partial_sums[0] > count && seen.partial_sums[1] > count);
}

static void sums_are_in_rank_order_whatever_is_deferred(void)
{
    play_jobs(90, false);
}

static void backups_are_filled_and_take_over_in_the_middle_of_it(void)
{
    play_jobs(240, true);
    CU_ASSERT(seen.failovers > 240);
}

static void what_is_held_stays_bounded_while_a_rank_is_late(void)
{
    for (uint64_t seed = 0; seed < 120; seed++) {
        job self;
        uint64_t hold_bytes = seed / 6 % 4 * 500;
        start(&self, seed, (int64_t)hold_bytes);
        settle(&self, (uint32_t)pskv_random_below(&self.seed, self.num_workers));
        /* A push whose earlier parts were kept has its last part kept too. */
        uint64_t last_parts = hold_bytes ? 2 * (self.num_workers - 1) : 0;
        CU_ASSERT(self.rig.primary.budget->held_bytes <=
                  hold_bytes + last_parts * PART_ROWS * sizeof(record));
        CU_ASSERT_EQUAL(self.rig.primary.budget->invited_bytes, 0);
        finish(&self);
    }
}

UNIT_CASES(UNIT_CASE(sums_are_in_rank_order_whatever_is_deferred),
           UNIT_CASE(backups_are_filled_and_take_over_in_the_middle_of_it),
           UNIT_CASE(what_is_held_stays_bounded_while_a_rank_is_late))
