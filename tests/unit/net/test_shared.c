/* Shared memory: the arena by itself, and on a link. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/shm/arena.h"
#include "common/net/shm/rendezvous.h"
#include "tests/unit/support/net_rig.h"

#define BLOCKS 64

static const pskv_net_config sharing = {.secret = RIG_SECRET, .shared_bytes = MIB};

static size_t count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CU_ASSERT_FATAL(maps != NULL);
    size_t count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:pskv") != NULL;
    fclose(maps);
    return count;
}

/* The first of `blocks` free blocks in a row, or BLOCKS. */
static uint32_t first_fit(pskv_buffer *const *holders, size_t blocks)
{
    size_t row = 0;
    for (uint32_t block = 0; block < BLOCKS; block++) {
        row = holders[block] ? 0 : row + 1;
        if (row == blocks)
            return block + 1 - (uint32_t)blocks;
    }
    return BLOCKS;
}

static void release(pskv_buffer **holders, pskv_buffer *buffer)
{
    for (size_t i = 0; buffer && i < BLOCKS; i++)
        if (holders[i] == buffer)
            holders[i] = NULL;
    if (buffer)
        CU_ASSERT(memcmp(buffer->data, buffer->data + 1, buffer->size - 1) == 0 &&
                  buffer->data[0] == (uint8_t)buffer->size);
    pskv_buffer_unref(buffer);
}

static void the_arena_agrees_with_a_model_under_any_order_of_release(void)
{
    int file = pskv_arena_create_file(BLOCKS);
    pskv_arena *sender = pskv_arena_map(file, BLOCKS, true);
    pskv_arena *receiver = pskv_arena_map(file, BLOCKS, false);
    CU_ASSERT_FATAL(sender && receiver);
    close(file);
    pskv_buffer *holders[BLOCKS] = {NULL};
    uint64_t seed = 11;
    size_t full = 0;
    for (int step = 0; step < 20000; step++) {
        release(holders, holders[pskv_random_below(&seed, BLOCKS)]);
        size_t size = 1 + pskv_random_below(&seed, 12 * PSKV_BLOCK_BYTES);
        size_t blocks = (size + PSKV_BLOCK_BYTES - 1) / PSKV_BLOCK_BYTES;
        uint32_t block = BLOCKS, expected = first_fit(holders, blocks);
        uint8_t *room = pskv_arena_claim(sender, size, &block);
        CU_ASSERT_FATAL(block == expected && !room == (expected == BLOCKS));
        full += !room;
        if (!room)
            continue;
        memset(room, (uint8_t)size, size);
        pskv_buffer *buffer = pskv_arena_receive(receiver, block, 0, size, false);
        CU_ASSERT_FATAL(buffer && buffer->transient);
        for (size_t i = 0; i < blocks; i++)
            holders[block + i] = buffer;
    }
    CU_ASSERT(full > 1000 && full < 19000);
    pskv_arena_close(sender);
    pskv_arena_close(receiver);
    for (size_t i = 0; i < BLOCKS; i++)
        release(holders, holders[i]);
    CU_ASSERT_EQUAL(count_mappings(), 0);
}

static void a_run_with_several_replies_is_free_after_the_last_release(void)
{
    enum {
        REPLIES = 4,
        EACH_BYTES = BLOCKS * PSKV_BLOCK_BYTES / REPLIES
    };
    int file = pskv_arena_create_file(BLOCKS);
    pskv_arena *worker = pskv_arena_map(file, BLOCKS, true);
    pskv_arena *server = pskv_arena_map(file, BLOCKS, false);
    close(file);
    for (uint64_t seed = 0; seed < 30; seed++) {
        uint32_t block;
        uint8_t *run = pskv_arena_claim(worker, (size_t)REPLIES * EACH_BYTES, &block);
        CU_ASSERT_FATAL(run != NULL);
        pskv_buffer *users[1 + REPLIES] = {
            pskv_arena_receive(server, block, 0, (size_t)REPLIES * EACH_BYTES, false)};
        for (size_t i = 0; i < REPLIES; i++) {
            pskv_slice reply = {users[0], users[0]->reply + i * EACH_BYTES, EACH_BYTES};
            uint64_t offset;
            CU_ASSERT_FATAL(pskv_arena_reply(server, reply, &block, &offset));
            users[1 + i] = pskv_arena_receive(worker, block, offset, reply.size, true);
            CU_ASSERT_PTR_EQUAL(users[1 + i]->data, run + i * EACH_BYTES);
            CU_ASSERT_FALSE(pskv_arena_reply(worker, pskv_slice_of(users[1 + i]), &block, &offset));
        }
        uint64_t random = seed;
        for (size_t left = PSKV_COUNT(users); left > 0; left--) {
            CU_ASSERT_PTR_NULL(pskv_arena_claim(worker, 1, &block));
            size_t next = pskv_random_below(&random, left);
            pskv_buffer_unref(users[next]);
            users[next] = users[left - 1];
        }
    }
    pskv_arena_close(worker);
    pskv_arena_close(server);
}

static void the_arena_takes_nothing_on_trust(void)
{
    int file = pskv_arena_create_file(BLOCKS), unsealed = memfd_create("unsealed", 0);
    CU_ASSERT(ftruncate(file, 0) != 0 && (fcntl(file, F_GETFD) & FD_CLOEXEC));
    CU_ASSERT(ftruncate(unsealed, lseek(file, 0, SEEK_END)) == 0);
    CU_ASSERT_PTR_NULL(pskv_arena_map(unsealed, BLOCKS, true));
    CU_ASSERT_PTR_NULL(pskv_arena_map(file, BLOCKS + 1, true));
    CU_ASSERT_PTR_NULL(pskv_arena_map(file, 0, true));
    pskv_arena *sender = pskv_arena_map(file, BLOCKS, true);
    pskv_arena *receiver = pskv_arena_map(file, BLOCKS, false);
    uint32_t block;
    CU_ASSERT_PTR_NULL(pskv_arena_receive(receiver, 0, 0, 1, false));
    CU_ASSERT_PTR_NULL(pskv_arena_claim(sender, BLOCKS * PSKV_BLOCK_BYTES + 1, &block));
    CU_ASSERT(pskv_arena_claim(sender, 1, &block) && pskv_arena_claim(sender, 1, &block));
    CU_ASSERT_PTR_NULL(
        pskv_arena_receive(receiver, 1, 0, (BLOCKS - 1) * PSKV_BLOCK_BYTES + 1, false));
    CU_ASSERT_PTR_NULL(pskv_arena_receive(sender, 1, (BLOCKS - 1) * PSKV_BLOCK_BYTES, 1, true));
    CU_ASSERT_PTR_NULL(pskv_arena_receive(sender, 1, UINT64_MAX, 2, true));
    CU_ASSERT_PTR_NULL(pskv_arena_receive(receiver, BLOCKS, 0, 1, false));
    CU_ASSERT_PTR_NULL(pskv_arena_receive(receiver, UINT32_MAX, 0, 1, false));
    CU_ASSERT_PTR_NULL(pskv_arena_receive(sender, 1, 0, 1, false));
    pskv_arena_close(sender);
    pskv_arena_close(receiver);
    close(unsealed);
    close(file);
}

static void only_the_token_opens_a_rendezvous(void)
{
    pskv_rendezvous rendezvous = {0};
    pskv_rendezvous_open(&rendezvous);
    pskv_invitation right = rendezvous.invitation, wrong = right;
    wrong.token[15] ^= 1;
    pskv_rendezvous visits[3] = {0};
    int sent = pskv_arena_create_file(1), received = -1, gift = sent;
    CU_ASSERT_FALSE(pskv_rendezvous_collect(&rendezvous, &received, &gift));
    CU_ASSERT(pskv_rendezvous_visit(&wrong, sent, &visits[0]));
    gift = sent;
    CU_ASSERT_FALSE(pskv_rendezvous_collect(&rendezvous, &received, &gift));
    CU_ASSERT(gift == -1 && pskv_rendezvous_take_gift(&visits[0]) == -1);
    CU_ASSERT(pskv_rendezvous_visit(&wrong, -1, &visits[1]));
    CU_ASSERT(pskv_rendezvous_visit(&right, sent, &visits[2]));
    gift = sent;
    CU_ASSERT(pskv_rendezvous_collect(&rendezvous, &received, &gift) && gift == sent);
    CU_ASSERT(received >= 0 && (fcntl(received, F_GETFD) & FD_CLOEXEC));
    CU_ASSERT_EQUAL(pskv_rendezvous_take_gift(&visits[1]), -1);
    CU_ASSERT_EQUAL(close(pskv_rendezvous_take_gift(&visits[2])), 0);
    for (size_t i = 0; i < PSKV_COUNT(visits); i++)
        pskv_rendezvous_close(&visits[i]);
    pskv_rendezvous_close(&rendezvous);
    CU_ASSERT_FALSE(pskv_rendezvous_visit(&right, sent, &visits[0]));
    close(received);
    close(sent);
}

static pskv_message *pass(rig_side *from, rig_side *to, uint64_t id, size_t size, bool shared)
{
    rig_send(from, id, size);
    pskv_message *message = rig_take(to);
    CU_ASSERT_FATAL(rig_is_message(message, id, size));
    CU_ASSERT_EQUAL(message->parts[0].owner->transient, shared);
    return message;
}

static void *free_message(void *message)
{
    pskv_message_free(message);
    return NULL;
}

static void a_full_arena_falls_back_to_the_link_and_recovers(void)
{
    rig_side *listener = rig_listen(sharing), *dialer = rig_join(sharing, listener, listener->port);
    pskv_message *held[4];
    for (uint64_t i = 0; i < 4; i++)
        held[i] = pass(dialer, listener, i, 256 * KIB, true);
    pskv_message_free(pass(dialer, listener, 4, 256 * KIB, false));
    pskv_message_free(pass(listener, dialer, 5, MIB, true));
    pskv_message_free(pass(listener, dialer, 6, 100, false));

    const uint8_t *place = held[2]->parts[0].data;
    pthread_t thread;
    CU_ASSERT_FATAL(pthread_create(&thread, NULL, free_message, held[2]) == 0);
    pthread_join(thread, NULL);
    pskv_message_free(pass(dialer, listener, 7, 256 * KIB + 1, false));
    held[2] = pass(dialer, listener, 2, 256 * KIB, true);
    CU_ASSERT_PTR_EQUAL(held[2]->parts[0].data, place);
    CU_ASSERT_EQUAL(pskv_net_count(listener->net).shared_bytes, 9 * (256 * KIB));

    /* A new session has an arena of its own, and what was received outlives both and the net. */
    pskv_net_reset(dialer->net, 1);
    RIG_UNTIL(listener->ups == 2 && dialer->ups == 2);
    pskv_message_free(pass(dialer, listener, 8, MIB, true));
    rig_finish();
    CU_ASSERT_EQUAL(count_mappings(), 1);
    for (uint64_t i = 0; i < 4; i++) {
        CU_ASSERT(rig_is_message(held[i], i, 256 * KIB));
        pskv_message_free(held[i]);
    }
    CU_ASSERT_EQUAL(count_mappings(), 0);
}

/* Sends the payload of `message` back to where it came from, and returns what arrives there. */
static pskv_message *send_back(rig_side *from, rig_side *to, pskv_message *message)
{
    pskv_net_send(from->net, from->peer, message);
    return rig_take(to);
}

static void a_run_goes_back_to_its_sender_and_stays_claimed_while_either_reads_it(void)
{
    rig_side *listener = rig_listen(sharing), *dialer = rig_join(sharing, listener, listener->port);
    /* With the listener's half full, only the dialler's own run can carry the reply. */
    pskv_message *filler = pass(listener, dialer, 0, MIB, true);
    pskv_message *back = send_back(listener, dialer, pass(dialer, listener, 1, MIB, true));
    CU_ASSERT(rig_is_message(back, 1, MIB) && back->parts[0].owner->transient);
    pskv_message_free(pass(dialer, listener, 2, MIB, false));
    CU_ASSERT(rig_is_message(back, 1, MIB));
    pskv_message_free(back);

    pskv_message *request = pass(dialer, listener, 3, MIB, true);
    pskv_message *kept = pskv_message_joined(request);
    back = send_back(listener, dialer, request);
    CU_ASSERT(rig_is_message(back, 3, MIB) && back->parts[0].owner->transient);
    pskv_message_free(back);
    pskv_message_free(pass(dialer, listener, 4, MIB, false));
    pskv_message_free(filler);

    /* A run of an earlier session is copied like any other bytes. */
    pskv_net_reset(dialer->net, 1);
    RIG_UNTIL(listener->ups == 2 && dialer->ups == 2);
    back = send_back(listener, dialer, kept);
    CU_ASSERT(rig_is_message(back, 3, MIB));
    pskv_message_free(back);
    rig_finish();
    CU_ASSERT_EQUAL(count_mappings(), 0);
}

static void the_smaller_wish_decides(void)
{
    const size_t wishes[][2] = {{0, MIB}, {MIB, 0}, {4 * MIB, MIB}, {MIB, 4 * MIB}};
    for (size_t i = 0; i < PSKV_COUNT(wishes); i++) {
        rig_side *listener =
            rig_listen((pskv_net_config){.secret = RIG_SECRET, .shared_bytes = wishes[i][0]});
        rig_side *dialer =
            rig_join((pskv_net_config){.secret = RIG_SECRET, .shared_bytes = wishes[i][1]},
                     listener, listener->port);
        CU_ASSERT_EQUAL(count_mappings(), i < 2 ? 0 : 2);
        pskv_message_free(pass(dialer, listener, 1, MIB, i >= 2));
        pskv_message_free(pass(listener, dialer, 2, MIB + 1, false));
        rig_finish();
    }
}

static void a_limit_on_file_sizes_only_turns_sharing_off(void)
{
    struct rlimit before;
    CU_ASSERT_FATAL(fflush(stdout) == 0 && getrlimit(RLIMIT_FSIZE, &before) == 0);
    CU_ASSERT_FATAL(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max}) == 0);
    rig_side *listener = rig_listen(sharing), *dialer = rig_join(sharing, listener, listener->port);
    setrlimit(RLIMIT_FSIZE, &before);
    pskv_message_free(pass(dialer, listener, 1, MIB, false));
    CU_ASSERT(rig_info(dialer, 1).same_host);
    rig_finish();
}

UNIT_CASES(UNIT_CASE(the_arena_agrees_with_a_model_under_any_order_of_release),
           UNIT_CASE(a_run_with_several_replies_is_free_after_the_last_release),
           UNIT_CASE(the_arena_takes_nothing_on_trust),
           UNIT_CASE(only_the_token_opens_a_rendezvous),
           UNIT_CASE(a_full_arena_falls_back_to_the_link_and_recovers),
           UNIT_CASE(a_run_goes_back_to_its_sender_and_stays_claimed_while_either_reads_it),
           UNIT_CASE(the_smaller_wish_decides),
           UNIT_CASE(a_limit_on_file_sizes_only_turns_sharing_off))
