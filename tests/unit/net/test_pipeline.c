/* Records that are sealed and opened on other threads. A net with one I/O thread does both itself,
 * and so is the reference for the bytes on the wire. */
#include <glob.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "tests/unit/support/net_rig.h"

#define THREADS 3
#define LARGE (256 * KIB)

static const pskv_net_config single = {.secret = RIG_SECRET};
static const pskv_net_config pooled = {.secret = RIG_SECRET, .io_threads = THREADS};

static size_t count_sealing_threads(void)
{
    glob_t found;
    size_t count = 0;
    CU_ASSERT_FATAL(glob("/proc/self/task/*/comm", 0, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(found.gl_pathv[i], "r");
        count += file && fgets(name, sizeof name, file) && strcmp(name, "pskv-seal\n") == 0;
        if (file)
            fclose(file);
    }
    globfree(&found);
    return count;
}

/* Sizes differ widely, so that later records are often ready before earlier ones. */
static size_t size_of(uint64_t id)
{
    return pskv_mix(id) % (id % 3 ? 20 * KIB : id % 4 ? 2 * LARGE : 8 * LARGE);
}

static void send_mixed(rig_side *from, uint64_t count)
{
    for (uint64_t id = 0; id < count; id++)
        pskv_net_send(from->net, from->peer, rig_message(id, size_of(id), 1 + id % 5));
}

static void expect_mixed(rig_side *to, uint64_t count)
{
    for (uint64_t id = 0; id < count; id++)
        rig_expect(to, id, size_of(id));
}

static void threads_start_for_the_first_large_encrypted_record(void)
{
    pskv_net_config configs[] = {single, pooled, pooled, pooled};
    configs[1].security = PSKV_SECURITY_AUTH;
    configs[2].shared_bytes = MIB;
    for (size_t i = 0; i < PSKV_COUNT(configs); i++) {
        rig_side *listener = rig_listen(configs[i]);
        rig_side *dialer = rig_join(configs[i], listener, listener->port);
        rig_send(dialer, 0, 60 * KIB);
        rig_expect(listener, 0, 60 * KIB);
        CU_ASSERT_EQUAL(count_sealing_threads(), 0);
        /* As in a batch, the parts of one buffer share a reference. */
        pskv_message *batch = rig_message(1, LARGE, 2);
        pskv_buffer_unref(batch->parts[1].owner);
        batch->parts[1].owner = NULL;
        pskv_net_send(dialer->net, dialer->peer, batch);
        rig_expect(listener, 1, LARGE);
        CU_ASSERT_EQUAL(count_sealing_threads(), i == 3 ? 2 * THREADS : 0);
        rig_finish();
    }
    RIG_UNTIL(count_sealing_threads() == 0);
}

static void order_holds_across_renewals_bundles_and_shared_memory(void)
{
    for (int variant = 0; variant < 5; variant++) {
        pskv_net_config listens = variant == 0 ? single : pooled;
        pskv_net_config dials = variant == 1 ? single : pooled;
        listens.key_life_bytes = dials.key_life_bytes = 2 * LARGE;
        dials.connections = variant == 3 ? 3 : 1;
        /* Too little, so that records in shared memory queue behind encrypted ones. */
        listens.shared_bytes = dials.shared_bytes = variant == 4 ? MIB : 0;
        rig_side *listener = rig_listen(listens),
                 *dialer = rig_join(dials, listener, listener->port);
        send_mixed(dialer, 100);
        send_mixed(listener, 100);
        expect_mixed(listener, 100);
        expect_mixed(dialer, 100);
        CU_ASSERT(listener->downs == 0 && dialer->downs == 0);
        rig_finish();
    }
}

/* A record starts after two bytes of ZeroMQ's, and its third byte says whether it renews. */
static size_t count_renewals(pskv_net_config config)
{
    config.key_life_bytes = 2 * (LARGE + KIB);
    rig_side *listener = rig_listen(single);
    rig_proxy *proxy = rig_proxy_new(listener->port);
    rig_side *dialer = rig_join(config, listener, proxy->port);
    const rig_stream *stream = &proxy->streams[0];
    size_t start = stream->size, renewals = 0;
    for (int i = 0; i < 12; i++)
        rig_send(dialer, 0, LARGE);
    RIG_UNTIL(listener->received == 12);
    for (size_t at = start; at < stream->size; at += (stream->size - start) / 12)
        renewals += stream->bytes[at + 2 + 2];
    rig_finish();
    return renewals;
}

static void keys_wear_as_they_do_on_one_thread(void)
{
    /* Two records wear a key out, and the third announces the next. */
    CU_ASSERT(count_renewals(single) == 4 && count_renewals(pooled) == 4);
}

static void nothing_arrives_after_a_changed_record(void)
{
    for (int from_listener = 0; from_listener < 2; from_listener++) {
        rig_side *listener = rig_listen(pooled);
        rig_proxy *proxy = rig_proxy_new(listener->port);
        rig_side *dialer = rig_join(pooled, listener, proxy->port);
        rig_side *from = from_listener ? listener : dialer, *to = from_listener ? dialer : listener;
        rig_stream *stream = &proxy->streams[from_listener];
        /* The receiver finds them all waiting, and the changed one takes longest to open. */
        stream->flip_at = stream->size + 2 * LARGE;
        to->frozen = true;
        size_t end = stream->size + 7 * LARGE;
        for (uint64_t id = 0; id < 6; id++)
            rig_send(from, id, id == 1 ? 4 * LARGE : id % 3 == 2 ? 10 : LARGE);
        RIG_UNTIL(stream->forwarded > end);
        to->frozen = false;
        RIG_UNTIL(to->ups == 2 && from->ups == 2);
        CU_ASSERT(to->received == 1 && to->downs == 1 && pskv_net_count(to->net).refused == 1);
        rig_expect(to, 0, LARGE);
        if (to == listener)
            ASSERT_CONTAINS(to->refusal.message, "changed or replayed");
        send_mixed(from, 10);
        expect_mixed(to, 10);
        rig_finish();
    }
}

static void a_lingering_sender_is_heard_to_the_end_before_down(void)
{
    for (int from_listener = 0; from_listener < 2; from_listener++) {
        rig_side *listener = rig_listen(pooled),
                 *dialer = rig_join(pooled, listener, listener->port);
        rig_side *from = from_listener ? listener : dialer, *to = from_listener ? dialer : listener;
        /* Few enough for ZeroMQ's queue, as nobody drives the receiver meanwhile. */
        send_mixed(from, 25);
        rig_destroy(from, 20000);
        RIG_UNTIL(to->downs == 1);
        CU_ASSERT_EQUAL_FATAL(to->received_at_down, 25);
        expect_mixed(to, 25);
        rig_finish();
    }
}

static void send_copies(rig_side *from, pskv_buffer *buffer, int count)
{
    for (int i = 0; i < count; i++) {
        pskv_message *message = pskv_message_new(0, (pskv_slice){0}, 1);
        pskv_message_add(message, pskv_slice_of(pskv_buffer_ref(buffer)));
        pskv_net_send(from->net, from->peer, message);
    }
}

static void buffers_come_back_without_a_call_and_by_the_end_of_destroy(void)
{
    rig_side *listener = rig_listen(pooled), *dialer = rig_join(pooled, listener, listener->port);
    pskv_buffer *buffer = pskv_buffer_new(MIB);
    memset(buffer->data, 1, MIB);
    dialer->frozen = true;
    send_copies(dialer, buffer, 4);
    RIG_UNTIL(!pskv_buffer_is_shared(buffer));
    send_copies(dialer, buffer, 40);
    rig_destroy(dialer, 0);
    CU_ASSERT_FALSE(pskv_buffer_is_shared(buffer));
    pskv_buffer_unref(buffer);
    rig_finish();
}

static void a_reset_drops_the_work_in_flight(void)
{
    rig_side *listener = rig_listen(pooled), *dialer = rig_join(pooled, listener, listener->port);
    for (size_t round = 1; round <= 8; round++) {
        rig_side *from = round % 2 ? listener : dialer, *to = round % 2 ? dialer : listener;
        rig_side *ends = round / 2 % 2 ? from : to;
        send_mixed(from, 40);
        if (ends == to)
            RIG_UNTIL(!STAILQ_EMPTY(&to->inbox));
        pskv_net_reset(ends->net, ends->peer);
        RIG_UNTIL(listener->ups > round && dialer->ups > round && listener->downs == round);
        for (uint64_t id = 0; !STAILQ_EMPTY(&to->inbox); id++)
            rig_expect(to, id, size_of(id));
        rig_send(from, 99, LARGE);
        rig_expect(to, 99, LARGE);
    }
    CU_ASSERT(pskv_net_count(listener->net).refused + pskv_net_count(dialer->net).refused == 0);
    rig_finish();
}

static void a_receiver_reads_only_a_little_ahead_of_its_caller(void)
{
    rig_side *listener = rig_listen(pooled), *dialer = rig_join(single, listener, listener->port);
    listener->frozen = true;
    for (int i = 0; i < 30; i++)
        rig_send(dialer, 0, MIB);
    rig_run_ms(200);
    for (size_t taken = 1; taken <= 30; taken++) {
        pskv_net_event event;
        while (!pskv_net_next(listener->net, &event))
            pskv_net_wait(listener->net, -1); /* only the threads can end the last wait */
        CU_ASSERT(rig_is_message(event.message, 0, MIB));
        pskv_message_free(event.message);
        CU_ASSERT(pskv_net_count(listener->net).received_bytes / MIB <= taken + 2 * THREADS);
    }
    rig_finish();
}

static void a_forked_child_leaves_the_work_to_its_parent(void)
{
    rig_side *listener = rig_listen(pooled), *dialer = rig_join(pooled, listener, listener->port);
    send_mixed(dialer, 40);
    pid_t pid = fork();
    if (pid == 0) {
        pskv_net_destroy(dialer->net, 1000);
        execl("/bin/true", "true", NULL);
        _exit(1);
    }
    int status = -1;
    CU_ASSERT(waitpid(pid, &status, 0) == pid && status == 0);
    expect_mixed(listener, 40);
    rig_finish();
}

UNIT_CASES(UNIT_CASE(threads_start_for_the_first_large_encrypted_record),
           UNIT_CASE(order_holds_across_renewals_bundles_and_shared_memory),
           UNIT_CASE(keys_wear_as_they_do_on_one_thread),
           UNIT_CASE(nothing_arrives_after_a_changed_record),
           UNIT_CASE(a_lingering_sender_is_heard_to_the_end_before_down),
           UNIT_CASE(buffers_come_back_without_a_call_and_by_the_end_of_destroy),
           UNIT_CASE(a_reset_drops_the_work_in_flight),
           UNIT_CASE(a_receiver_reads_only_a_little_ahead_of_its_caller),
           UNIT_CASE(a_forked_child_leaves_the_work_to_its_parent))
