/* The memory that a server's partitions share, and what becomes of pushes and backups without it.
 */
#include <pthread.h>

#include "common/base/random.h"
#include "tests/unit/support/server_rig.h"
#include "tests/unit/support/unit.h"

#define MIB (UINT64_C(1) << 20)
#define THREADS 4
#define NO_ANSWER (-1)

typedef struct client {
    pthread_t thread;
    pskv_account account;
    uint64_t seed, refusals, most_bytes;
} client;

static void *reserve_and_release(void *argument)
{
    client *self = argument;
    for (int step = 0; step < 50000; step++) {
        uint64_t wanted = pskv_random_below(&self->seed, MIB / 4);
        self->refusals +=
            pskv_account_reserve(&self->account, (pskv_grant){.bytes = wanted}) < wanted;
        uint64_t total = self->account.budget->table_bytes;
        self->most_bytes = PSKV_MAX(self->most_bytes, total);
        if (pskv_random_below(&self->seed, 8) == 0)
            pskv_account_charge(&self->account, -(int64_t)self->account.table_bytes);
        self->account.held_bytes = wanted;
        pskv_account_publish(&self->account);
    }
    pskv_account_close(&self->account);
    return NULL;
}

static void accounts_on_many_threads_stay_within_the_limit_and_return_everything(void)
{
    pskv_budget budget = {2 * MIB, .primary_limit_bytes = MIB};
    client clients[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        clients[i] = (client){.account.budget = &budget, .seed = i};
        CU_ASSERT_FATAL(
            !pthread_create(&clients[i].thread, NULL, reserve_and_release, &clients[i]));
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(clients[i].thread, NULL);
        CU_ASSERT(clients[i].refusals > 0 && clients[i].most_bytes == MIB);
    }
    CU_ASSERT(budget.table_bytes == 0 && budget.held_bytes == 0);
}

static void rows_leave_what_is_promised_and_spare_bytes_only_if_those_fit(void)
{
    pskv_budget budget = {8 * MIB, 8 * MIB, .table_bytes = 3 * MIB};
    pskv_account account = {.budget = &budget};
    CU_ASSERT_EQUAL(pskv_budget_promise(&budget, 2 * MIB, 4 * MIB), 3 * MIB);
    CU_ASSERT_EQUAL(pskv_account_room(&account), 3 * MIB);
    pskv_budget_promise(&budget, 2 * MIB, 2 * MIB);
    pskv_account_charge_dense(&account, 3 * MIB);
    CU_ASSERT_EQUAL(pskv_account_reserve(&account, (pskv_grant){.bytes = 2 * MIB}), MIB);
}

/* What each of the two wants depends on its own server's memory. */
static void a_backup_gets_exactly_what_its_primary_got(void)
{
    pskv_budget budget = {0};
    pskv_account account = {.budget = &budget, .is_backup = true};
    for (uint64_t wanted = MIB; wanted <= 3 * MIB; wanted += MIB) {
        pskv_account_add_grant(&account, (pskv_grant){.bytes = 2 * MIB});
        CU_ASSERT_EQUAL(pskv_account_reserve(&account, (pskv_grant){.bytes = wanted}), 2 * MIB);
    }
    pskv_account_close(&account);
}

static void some_pushes_may_always_be_invited_but_not_all(void)
{
    pskv_budget budget = {MIB, MIB, .table_bytes = 2 * MIB, .held_bytes = MIB};
    CU_ASSERT(pskv_budget_invite(&budget, 1024 * MIB));
    CU_ASSERT_FALSE(pskv_budget_invite(&budget, 1));

    /* With room, as many as fit in it. */
    budget = (pskv_budget){1024 * MIB, .hold_limit_bytes = 100 * MIB, .held_bytes = 30 * MIB};
    uint64_t count = 0;
    while (count < 1000 && pskv_budget_invite(&budget, MIB))
        count++;
    CU_ASSERT(count == 70 && budget.invited_bytes == 70 * MIB);
}

/* ---- In a server ---- */

static server_rig rig;
static float pulled;

/* The flags of the last answer to `rank` since the previous call; `pulled` gets its first float. */
static int answer_to(uint32_t rank)
{
    int flags = NO_ANSWER;
    for (pskv_data data; rig_next_answers(&rig, &data); pskv_data_clear(&data)) {
        if (data.sender.rank != rank)
            continue;
        flags = pskv_data_piece(&data, data.num_pieces - 1).flags;
        if (data.payload.size > 0)
            memcpy(&pulled, data.payload.data, sizeof pulled);
    }
    return flags;
}

static void init(pskv_key_spec spec)
{
    static const uint8_t zeroes[MIB];
    pskv_piece piece = {spec.id, .serial = 1, .flags = PSKV_PIECE_INIT};
    piece.bytes = spec.table ? 0 : (uint32_t)(spec.shape[0] * sizeof(float));
    rig_to_primary(&rig, rig_request(&rig, 0, &spec, piece, zeroes, NULL));
}

static void wait_for_receipts(void)
{
    rig.now_us += 30 * PSKV_MS;
    rig_to_primary(&rig, NULL);
    rig_follow(&rig);
}

/* To key 0, which has one element. */
static void push(uint32_t rank, uint16_t flags)
{
    pskv_key_spec spec = rig_key(0, 1, false);
    pskv_piece piece = {
        .serial = 2, .weight = 1, .flags = PSKV_PIECE_PUSH | PSKV_PIECE_PULL | flags};
    piece.bytes = flags & PSKV_PIECE_AGAIN ? 0 : sizeof(float);
    rig_to_primary(&rig, rig_request(&rig, rank, &spec, piece, &(float){(float)(1 << rank)}, NULL));
}

static void start(void)
{
    rig_open(&rig, (pskv_server_config){.num_workers = 3, .memory_bytes = MIB, .hold_bytes = -1});
    init(rig_key(0, 1, false));
}

static uint64_t primary_bytes(void)
{
    return rig.primary.budget->dense_bytes + rig.primary.budget->table_bytes;
}

static void allot(const rig_server *server, uint64_t bytes)
{
    pskv_server_obey(server->core,
                     &(pskv_control){PSKV_ALLOT, .allotment = {.bytes = bytes, bytes}});
}

static void kill_rank_0(void)
{
    rig_roster(&rig, (pskv_roster){1, 0},
               (pskv_standing[]){{0, PSKV_NO_GENERATION}, {1, 0}, {1, 0}});
}

/* Rank 1 comes, and has no room to wait for rank 2. Returns the sum. */
static float complete_round(void)
{
    push(1, 0);
    wait_for_receipts();
    CU_ASSERT_EQUAL(answer_to(1), PSKV_PIECE_DEFERRED);
    push(2, 0);
    CU_ASSERT_EQUAL(answer_to(1), PSKV_PIECE_INVITED);
    push(1, 0);
    CU_ASSERT_EQUAL(answer_to(1), 0);
    CU_ASSERT(rig.primary.budget->held_bytes == 0 && rig.primary.budget->invited_bytes == 0);
    rig_close(&rig);
    return pulled;
}

static void a_push_with_a_receipt_is_never_deferred(void)
{
    for (int fails_over = 0; fails_over < 2; fails_over++) {
        start();
        if (fails_over)
            rig_assign_backup(&rig);
        rig_follow(&rig);
        push(0, 0);
        wait_for_receipts();
        CU_ASSERT_EQUAL(answer_to(0), PSKV_PIECE_RECEIPT);
        if (fails_over)
            rig_fail_over(&rig);
        allot(&rig.primary, 0);
        push(0, PSKV_PIECE_AGAIN);
        wait_for_receipts();
        CU_ASSERT_EQUAL(answer_to(0), PSKV_PIECE_RECEIPT);
        CU_ASSERT_EQUAL(complete_round(), 1 + 2 + 4);
    }
}

static void a_dead_workers_push_counts_unless_it_was_deferred(void)
{
    for (int was_deferred = 0; was_deferred < 2; was_deferred++) {
        start();
        allot(&rig.primary, 0);
        push(0, 0);
        if (was_deferred)
            wait_for_receipts();
        kill_rank_0();
        CU_ASSERT_EQUAL(complete_round(), !was_deferred + 2 + 4);
    }
}

static void a_worker_that_dies_when_invited_frees_its_round(void)
{
    start();
    allot(&rig.primary, 0);
    push(0, 0);
    wait_for_receipts();
    push(1, 0);
    push(2, 0);
    CU_ASSERT(answer_to(0) == PSKV_PIECE_INVITED && rig.primary.budget->invited_bytes > 0);
    kill_rank_0();
    CU_ASSERT(answer_to(1) == 0 && pulled == 2 + 4);
    CU_ASSERT(rig.primary.budget->held_bytes == 0 && rig.primary.budget->invited_bytes == 0);
    rig_close(&rig);
}

static void tables_in_all_partitions_fill_one_limit(void)
{
    rig_open(&rig, (pskv_server_config){
                       .num_workers = 1, .num_partitions = RIG_PARTITIONS, .memory_bytes = MIB});
    pskv_key_spec specs[RIG_PARTITIONS];
    for (uint32_t key = 0; key < RIG_PARTITIONS; key++) {
        specs[key] = rig_key(key, 16, true);
        specs[key].first_partition = key;
        init(specs[key]);
    }
    rig_assign_backup(&rig);
    rig_follow(&rig);
    uint64_t seed = 1, ids[200];
    int flags = 0;
    for (uint32_t serial = 2; serial < 200; serial++) {
        /* Partition 0 gets most, which is far more than an equal share. */
        uint32_t key = serial % 2 ? 0 : (uint32_t)pskv_random_below(&seed, RIG_PARTITIONS);
        for (size_t i = 0; i < PSKV_COUNT(ids); i++)
            ids[i] = pskv_random_next(&seed);
        pskv_piece pull = {key, .serial = serial, .bytes = sizeof ids, .flags = PSKV_PIECE_PULL};
        rig_to_primary(&rig, rig_request(&rig, 0, &specs[key], pull, ids, NULL));
        rig_follow(&rig);
        flags = answer_to(0);
        CU_ASSERT(primary_bytes() <= MIB);
    }
    CU_ASSERT(flags == PSKV_PIECE_FULL && primary_bytes() > MIB - 1000);
    CU_ASSERT(rig.primary.partitions[0]->account.table_bytes > MIB / 2);
    for (uint32_t i = 0; i < RIG_PARTITIONS; i++)
        CU_ASSERT_EQUAL(rig.backup.partitions[i]->account.contents.rows,
                        rig.primary.partitions[i]->account.contents.rows);

    uint64_t key_bytes = primary_bytes();
    rig_fail_over(&rig);
    CU_ASSERT(primary_bytes() == key_bytes && !rig.primary.budget->backup_bytes);
    for (uint32_t i = 0; i < RIG_PARTITIONS; i++)
        pskv_server_obey(
            rig.primary.core,
            &(pskv_control){PSKV_ASSIGN, .assignment = {i, 9, .duty = PSKV_DUTY_NONE}});
    CU_ASSERT_EQUAL(primary_bytes(), 0);
    rig_close(&rig);
}

static void decline(uint64_t key_bytes, uint64_t room_bytes)
{
    rig_open(&rig, (pskv_server_config){.num_workers = 1, .memory_bytes = 16 * MIB});
    init(rig_key(0, 1, false));
    for (uint32_t key = 1; key <= 4; key++)
        init(rig_key(key, key_bytes / sizeof(float), false));
    rig_assign_backup(&rig);
    allot(&rig.backup, room_bytes);
    rig_follow(&rig);
    CU_ASSERT_EQUAL(rig.backing[0], PSKV_BACKING_NO_ROOM);
    CU_ASSERT(rig.backup.budget->backup_bytes < room_bytes + 2 * MIB);
    pskv_messages_clear(&rig.answers);
    push(0, 0);
    rig_follow(&rig);

    /* In the next epoch it has room, and nothing is left of the first attempt. */
    allot(&rig.backup, 16 * MIB);
    rig_assign_backup(&rig);
    rig_follow(&rig);
    CU_ASSERT(answer_to(0) == 0 && pulled == 1 && rig_is_whole(&rig));
    CU_ASSERT_EQUAL(rig.backup.budget->backup_bytes, primary_bytes());
    rig_close(&rig);
}

static void a_backup_with_no_room_declines(void)
{
    decline(MIB, MIB);
}

static void a_backup_declines_a_copy_that_comes_in_one_message(void)
{
    decline(4096, 4096);
}

UNIT_CASES(UNIT_CASE(accounts_on_many_threads_stay_within_the_limit_and_return_everything),
           UNIT_CASE(rows_leave_what_is_promised_and_spare_bytes_only_if_those_fit),
           UNIT_CASE(a_backup_gets_exactly_what_its_primary_got),
           UNIT_CASE(some_pushes_may_always_be_invited_but_not_all),
           UNIT_CASE(a_push_with_a_receipt_is_never_deferred),
           UNIT_CASE(a_dead_workers_push_counts_unless_it_was_deferred),
           UNIT_CASE(a_worker_that_dies_when_invited_frees_its_round),
           UNIT_CASE(tables_in_all_partitions_fill_one_limit),
           UNIT_CASE(a_backup_with_no_room_declines),
           UNIT_CASE(a_backup_declines_a_copy_that_comes_in_one_message))
