/* Memory that a dialler lends: the region by itself, and on a link. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/shm/loans.h"
#include "common/net/shm/pool.h"
#include "tests/unit/support/net_rig.h"

static bool is_all(const uint8_t *bytes, size_t size, uint8_t value)
{
    return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static uint8_t *filled(pskv_region *region, size_t size, uint8_t value)
{
    uint8_t *memory = pskv_region_alloc(region, size);
    CU_ASSERT_FATAL(memory != NULL);
    return memset(memory, value, size);
}

/* What a peer sees of the bytes. */
static pskv_buffer *borrow(pskv_loans *loans, pskv_region *region, uint8_t *bytes, size_t size)
{
    uint64_t offset;
    CU_ASSERT_FATAL(pskv_region_lend(region, bytes, size, &offset));
    pskv_buffer *loan =
        pskv_loans_take(loans, &(pskv_loan){offset, offset, (uintptr_t)bytes}, size);
    CU_ASSERT_FATAL(loan && loan->reply == loan->data);
    return loan;
}

static void allocations_never_overlap_and_give_their_room_back(void)
{
    pskv_region *region = pskv_region_new(true);
    pskv_loans *loans = pskv_loans_open(dup(pskv_region_file(region)));
    uint8_t *held[24] = {NULL};
    size_t sizes[PSKV_COUNT(held)];
    uint64_t seed = 1, offset;
    for (size_t step = 0; step < 2000 + PSKV_COUNT(held); step++) {
        size_t i = step < 2000 ? pskv_random_below(&seed, PSKV_COUNT(held)) : step - 2000;
        if (held[i]) {
            pskv_buffer *loan = borrow(loans, region, held[i], sizes[i]);
            CU_ASSERT_FATAL(is_all(loan->data, sizes[i], (uint8_t)(i + 1)));
            pskv_buffer_unref(loan);
            CU_ASSERT_FALSE(pskv_region_lend(region, held[i], sizes[i] + 64 * KIB, &offset));
            CU_ASSERT_FALSE(pskv_region_lend(region, held[i] - 1, 1, &offset));
            pskv_region_free(held[i]);
            held[i] = NULL;
        } else if (step < 2000) {
            sizes[i] = 1 + pskv_random_below(&seed, 64 * KIB);
            held[i] = filled(region, sizes[i], (uint8_t)(i + 1));
        }
    }
    struct stat status;
    CU_ASSERT(fstat(pskv_region_file(region), &status) == 0 && status.st_blocks == 0);
    CU_ASSERT((size_t)status.st_size < 3 * PSKV_COUNT(held) * 64 * KIB);
    CU_ASSERT_PTR_NULL(pskv_loans_take(loans, &(pskv_loan){.offset = (uint64_t)status.st_size}, 1));
    CU_ASSERT_PTR_NULL(pskv_loans_take(loans, &(pskv_loan){0, UINT64_MAX - 1, 1}, 2));
    CU_ASSERT_PTR_NULL(pskv_region_alloc(region, SIZE_MAX));
    CU_ASSERT_PTR_NULL(pskv_loans_open(memfd_create("unsealed", MFD_ALLOW_SEALING)));
    pskv_loans_close(loans);
    pskv_region_close(region);
}

static void after_a_recall_neither_side_sees_the_other_write(void)
{
    pskv_region *region = pskv_region_new(true);
    pskv_loans *loans = pskv_loans_open(dup(pskv_region_file(region)));
    uint8_t *read = filled(region, MIB, 1), *written = filled(region, MIB, 2);
    pskv_buffer *reading = borrow(loans, region, read, MIB);
    pskv_buffer *writing = borrow(loans, region, written, MIB);
    pskv_region_recall(region);
    pskv_region_settle(region);
    uint64_t offset;
    CU_ASSERT_FALSE(pskv_region_lend(region, read, MIB, &offset));
    pskv_loans_close(loans);
    pskv_region_close(region);

    memset(writing->reply, 3, MIB);
    CU_ASSERT(is_all(written, MIB, 2));
    memset(read, 4, MIB);
    pskv_region_free(read);
    pskv_region_free(written);
    CU_ASSERT(is_all(reading->data, MIB, 1));
    pskv_buffer_unref(reading);
    pskv_buffer_unref(writing);
}

static void a_child_that_frees_its_copy_leaves_the_parents_bytes(void)
{
    pskv_region *region = pskv_region_new(true);
    uint8_t *memory = filled(region, MIB, 7);
    pid_t child = fork();
    if (child == 0) {
        bool readable = is_all(memory, MIB, 7);
        pskv_region_free(memory);
        _exit(!readable);
    }
    int status;
    CU_ASSERT(waitpid(child, &status, 0) == child && status == 0);
    CU_ASSERT(is_all(memory, MIB, 7));
    pskv_region_free(memory);
    pskv_region_close(region);
}

static void a_limit_on_file_sizes_gives_ordinary_memory(void)
{
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    pskv_region *region = pskv_region_new(true);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB / 2, before.rlim_max});
    uint8_t *memory = filled(region, MIB, 1);
    setrlimit(RLIMIT_FSIZE, &before);
    uint64_t offset;
    CU_ASSERT_FALSE(pskv_region_lend(region, memory, MIB, &offset));
    pskv_region_free(memory);
    pskv_region_close(region);
}

/* The buffer in which the bytes arrive. */
static pskv_buffer *pass(rig_side *from, rig_side *to, pskv_slice bytes, bool lendable,
                         uint8_t *reply)
{
    pskv_message *message = pskv_message_new(0, pskv_slice_of(pskv_buffer_copy("head", 4)), 1);
    pskv_message_add(message, bytes);
    message->lendable = lendable;
    message->reply = reply;
    pskv_net_send(from->net, from->peer, message);
    message = rig_take(to);
    CU_ASSERT(message->header.size == 4 && memcmp(message->header.data, "head", 4) == 0);
    CU_ASSERT(message->payload_bytes == bytes.size &&
              memcmp(message->parts[0].data, bytes.data, bytes.size) == 0);
    pskv_buffer *arrived = pskv_buffer_ref(message->parts[0].owner);
    pskv_message_free(message);
    return arrived;
}

static void a_link_lends_only_what_it_may(void)
{
    const pskv_security modes[] = {PSKV_SECURITY_AUTO, PSKV_SECURITY_ENCRYPT, PSKV_SECURITY_NONE};
    static uint8_t outside[64 * KIB];
    for (size_t i = 0; i < PSKV_COUNT(modes); i++) {
        pskv_net_config config = {.secret = RIG_SECRET, .security = modes[i], .shared_bytes = MIB};
        rig_side *listener = rig_listen(config);
        config.region = pskv_region_new(true);
        rig_side *dialer = rig_join(config, listener, listener->port);
        uint8_t *values = filled(config.region, MIB, 1), *out = filled(config.region, MIB, 0);
        pskv_slice bytes = {NULL, values + 8, sizeof outside};
        pskv_buffer *got[] = {
            pass(dialer, listener, bytes, true, out + 4),
            pass(dialer, listener, bytes, true, outside),
            pass(dialer, listener, bytes, false, NULL),
            pass(dialer, listener, (pskv_slice){NULL, outside, sizeof outside}, true, out),
        };
        values[8] = 9; /* which only a loan shows */
        CU_ASSERT(got[0]->data[0] == 9 && got[1]->data[0] == 9 && !got[1]->reply);
        CU_ASSERT(got[2]->data[0] == 1 && got[3]->transient);
        rig_finish();
        memset(got[0]->reply, 5, bytes.size);
        CU_ASSERT(out[3] == 0 && is_all(out + 4, bytes.size, 5) && out[4 + bytes.size] == 0);
        for (size_t k = 0; k < PSKV_COUNT(got); k++)
            pskv_buffer_unref(got[k]);
        pskv_region_close(config.region);
        pskv_region_free(values);
        pskv_region_free(out);
    }
}

static void replies_to_a_loan_arrive_where_its_lender_wants_them(void)
{
    pskv_net_config config = {.secret = RIG_SECRET, .shared_bytes = MIB};
    rig_side *listener = rig_listen(config);
    config.region = pskv_region_new(true);
    rig_side *dialer = rig_join(config, listener, listener->port);
    uint8_t *values = filled(config.region, MIB, 1), *out = filled(config.region, MIB, 0);
    pskv_buffer *loan = pass(dialer, listener, (pskv_slice){NULL, values, MIB / 2}, true, out + 8);
    for (size_t offset = 0; offset < MIB / 2; offset += MIB / 4) {
        pskv_slice reply = {pskv_buffer_ref(loan), memset(loan->reply + offset, 5, MIB / 4),
                            MIB / 4};
        pskv_buffer *arrived = pass(listener, dialer, reply, false, NULL);
        CU_ASSERT(arrived->data == out + 8 + offset && is_all(arrived->data, MIB / 4, 5));
        pskv_buffer_unref(arrived);
    }
    /* The lent bytes themselves are no reply. */
    pskv_buffer *copy = pass(listener, dialer, pskv_slice_of(loan), false, NULL);
    CU_ASSERT(copy->transient && is_all(values, MIB, 1));
    pskv_buffer_unref(copy);
    /* A peer cannot name memory that was never lent, or more than an allocation has. */
    uint8_t *kept = filled(config.region, MIB, 2);
    CU_ASSERT_PTR_NULL(pskv_region_view(config.region, (uintptr_t)kept, 1));
    CU_ASSERT_PTR_NULL(pskv_region_view(config.region, (uintptr_t)out + 1, MIB));
    CU_ASSERT_PTR_NULL(pskv_region_view(config.region, (uintptr_t)&config, 1));
    rig_finish();
    pskv_region_close(config.region);
    pskv_region_free(values);
    pskv_region_free(out);
    pskv_region_free(kept);
}

static void a_pool_uses_its_buffers_again_and_they_outlive_it(void)
{
    pskv_region *region = pskv_region_new(true);
    pskv_pool *pool = pskv_pool_new(region);
    pskv_buffer *first = pskv_pool_take(pool, MIB), *held = pskv_pool_take(pool, MIB);
    const uint8_t *address = memset(first->data, 1, MIB);
    memset(held->data, 2, MIB);
    pskv_buffer_unref(first);
    first = pskv_pool_take(pool, MIB + KIB);
    CU_ASSERT(first->data == address && first->size == MIB + KIB && is_all(first->data, MIB, 1));
    pskv_buffer_unref(first);
    for (size_t size = 128 * KIB; size < 8 * MIB; size += size / 2) {
        pskv_buffer *each = pskv_pool_take(pool, size);
        memset(each->data, 3, size);
        pskv_buffer_unref(each);
    }
    struct stat status;
    CU_ASSERT(fstat(pskv_region_file(region), &status) == 0 &&
              (size_t)status.st_blocks * 512 < 9 * MIB);
    pskv_pool_close(pool);
    pskv_region_close(region);
    CU_ASSERT(is_all(held->data, MIB, 2));
    pskv_buffer_unref(held);
}

/* More of them than the arena holds at once. */
static void a_room_and_a_large_header_arrive_with_or_without_shared_memory(void)
{
    for (size_t shared_bytes = 0; shared_bytes <= MIB; shared_bytes += MIB) {
        pskv_net_config config = {.secret = RIG_SECRET, .shared_bytes = shared_bytes};
        rig_side *listener = rig_listen(config);
        config.region = pskv_region_new(true);
        pskv_pool *pool = pskv_pool_new(config.region);
        rig_side *dialer = rig_join(config, listener, listener->port);
        pskv_buffer *room = pskv_pool_take(pool, MIB);
        for (uint8_t round = 1; round <= 8; round++) {
            pskv_buffer *header = pskv_buffer_new(300 * KIB);
            memset(header->data, round, header->size);
            pskv_message *message = pskv_message_new(0, pskv_slice_of(header), 0);
            message->room = pskv_buffer_ref(room);
            pskv_net_send(dialer->net, dialer->peer, message);
            message = rig_take(listener);
            CU_ASSERT(message->header.size == 300 * KIB &&
                      is_all(message->header.data, 300 * KIB, round));
            CU_ASSERT_FATAL(!message->room == !shared_bytes);
            if (message->room)
                memset(message->room->data, round, message->room->size);
            CU_ASSERT(!shared_bytes || is_all(room->data, MIB, round));
            pskv_message_free(message);
        }
        pskv_net_counters counters = pskv_net_count(dialer->net);
        uint64_t tcp_bytes = counters.sent_bytes - counters.shared_bytes;
        CU_ASSERT(shared_bytes ? tcp_bytes < KIB : tcp_bytes >= 8 * 300 * KIB);
        rig_finish();
        pskv_buffer_unref(room);
        pskv_pool_close(pool);
        pskv_region_close(config.region);
    }
}

UNIT_CASES(UNIT_CASE(a_pool_uses_its_buffers_again_and_they_outlive_it),
           UNIT_CASE(a_room_and_a_large_header_arrive_with_or_without_shared_memory),
           UNIT_CASE(allocations_never_overlap_and_give_their_room_back),
           UNIT_CASE(after_a_recall_neither_side_sees_the_other_write),
           UNIT_CASE(a_child_that_frees_its_copy_leaves_the_parents_bytes),
           UNIT_CASE(a_limit_on_file_sizes_gives_ordinary_memory),
           UNIT_CASE(a_link_lends_only_what_it_may),
           UNIT_CASE(replies_to_a_loan_arrive_where_its_lender_wants_them))
