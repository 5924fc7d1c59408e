/* Delivery, connecting and waiting. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/address.h"
#include "tests/unit/support/net_rig.h"

static const pskv_net_config plain = {.security = PSKV_SECURITY_NONE};
static const pskv_net_config secret = {.secret = RIG_SECRET};

static void exchange_every_size(rig_side *from, rig_side *to)
{
    const size_t sizes[] = {0, 1, 33, 4095, 4096, 8192, 8193, 100001, MIB, 3 * MIB};
    const size_t parts[] = {1, 3, 1000};
    for (size_t i = 0; i < PSKV_COUNT(sizes) * PSKV_COUNT(parts); i++)
        pskv_net_send(from->net, from->peer, rig_message(i, sizes[i / 3], parts[i % 3]));
    for (size_t i = 0; i < PSKV_COUNT(sizes) * PSKV_COUNT(parts); i++)
        rig_expect(to, i, sizes[i / 3]);
    CU_ASSERT_EQUAL(pskv_net_count(from->net).sent_bytes, pskv_net_count(to->net).received_bytes);
    CU_ASSERT(pskv_net_count(from->net).sent_bytes > 12 * MIB);
}

static void messages_arrive_whole_and_in_order_in_every_mode(void)
{
    for (int mode = 0; mode < 10; mode++) {
        pskv_net_config config = {.security = PSKV_MIN(mode / 2, PSKV_SECURITY_NONE),
                                  .secret = mode < 8 ? RIG_SECRET : NULL,
                                  .shared_bytes = mode % 2 ? 4 * MIB : 0,
                                  .io_threads = 1 + mode % 3};
        rig_side *listener = rig_listen(config),
                 *dialer = rig_join(config, listener, listener->port);
        exchange_every_size(dialer, listener);
        exchange_every_size(listener, dialer);
        for (rig_side *side = listener; side; side = side == listener ? dialer : NULL) {
            pskv_net_peer_info info = rig_info(side, side->peer);
            CU_ASSERT_EQUAL(info.encrypted, config.security <= PSKV_SECURITY_ENCRYPT);
            CU_ASSERT_EQUAL(info.shared_memory, mode % 2);
            CU_ASSERT_EQUAL(pskv_net_count(side->net).shared_bytes > 0, mode % 2);
            CU_ASSERT_STRING_EQUAL(info.address, "127.0.0.1");
            CU_ASSERT_STRING_EQUAL(info.local_address, "127.0.0.1");
            CU_ASSERT(side->downs == 0 && pskv_net_count(side->net).refused == 0);
        }
        rig_finish();
    }
}

static void within_a_host_neither_end_paces(void)
{
    rig_side *listener = rig_listen(secret);
    rig_join(secret, listener, listener->port);
    size_t ends = 0;
    for (int number = 0; number < 256; number++) {
        char name[16] = "";
        pskv_endpoint local, remote;
        if (!pskv_endpoint_local(number, &local) || !pskv_endpoint_remote(number, &remote) ||
            (local.port != listener->port && remote.port != listener->port))
            continue;
        getsockopt(number, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name});
        CU_ASSERT_STRING_EQUAL(name, "reno");
        ends++;
    }
    CU_ASSERT_EQUAL(ends, 2);
    rig_finish();
}

static void the_largest_and_the_smallest_message_fit(void)
{
    pskv_net_config config = {.secret = RIG_SECRET, .security = PSKV_SECURITY_ENCRYPT};
    rig_side *listener = rig_listen(config), *dialer = rig_join(config, listener, listener->port);
    pskv_message *message = rig_message(1, PSKV_MAX_PAYLOAD_BYTES, 1);
    pskv_slice payload = pskv_slice_ref(message->parts[0]);
    pskv_slice_drop(&message->header);
    message->header = pskv_slice_ref(payload);
    message->header.size = PSKV_MAX_HEADER_BYTES;
    pskv_net_send(dialer->net, 1, message);
    pskv_net_send(dialer->net, 1, pskv_message_new(0, (pskv_slice){0}, 0));
    message = rig_take(listener);
    CU_ASSERT_FATAL(message->header.size == PSKV_MAX_HEADER_BYTES &&
                    message->payload_bytes == payload.size);
    CU_ASSERT(memcmp(message->header.data, payload.data, PSKV_MAX_HEADER_BYTES) == 0);
    CU_ASSERT(memcmp(message->parts[0].data, payload.data, payload.size) == 0);
    pskv_message_free(message);
    message = rig_take(listener);
    CU_ASSERT(message->header.size == 0 && message->num_parts == 0);
    pskv_message_free(message);
    pskv_slice_drop(&payload);
    rig_finish();
}

static void either_end_can_reset_and_the_dialler_comes_back(void)
{
    rig_side *listener = rig_listen(secret), *dialer = rig_join(secret, listener, listener->port);
    for (size_t round = 1; round <= 6; round++) {
        rig_side *side = round % 2 ? listener : dialer;
        uint64_t old = listener->peer;
        pskv_net_reset(side->net, side->peer);
        rig_send(side, 99, 10);
        RIG_UNTIL(listener->ups == round + 1 && dialer->ups == round + 1 &&
                  listener->downs == round);
        pskv_net_peer_info info;
        CU_ASSERT(dialer->downs == round && dialer->peer == 1 && listener->peer > old);
        CU_ASSERT_FALSE(pskv_net_peer(listener->net, old, &info));
        pskv_net_send(listener->net, old, rig_message(99, 10, 1));
        rig_send(listener, round, 10);
        rig_send(dialer, round, 10);
        rig_expect(dialer, round, 10);
        rig_expect(listener, round, 10);
    }
    CU_ASSERT(listener->refusals == 0 && dialer->refusals == 0);
    rig_finish();
}

static void a_dialler_moves_to_another_listener_or_to_none(void)
{
    rig_side *old = rig_listen(secret), *new = rig_listen(secret);
    rig_side *dialer = rig_join(secret, old, old->port);
    dialer->frozen = true;
    rig_send(old, 99, 10);
    rig_run_ms(20);
    pskv_net_redial(dialer->net, 1, "127.0.0.1", new->port);
    dialer->frozen = false;
    RIG_UNTIL(old->downs == 1 && new->ups == 1 && dialer->ups == 2);
    CU_ASSERT(dialer->downs == 1 && dialer->peer == 1);
    rig_send(new, 1, 10);
    rig_expect(dialer, 1, 10);

    pskv_net_redial(dialer->net, 1, NULL, 0);
    RIG_UNTIL(new->downs == 1 && dialer->downs == 2);
    rig_run_ms(150);
    CU_ASSERT(dialer->ups == 2 && new->ups == 1);

    /* An attempt that is stuck in its handshake is given up too. */
    uint16_t silent_port = 0;
    int silent = rig_tcp_listen(1, &silent_port);
    pskv_net_redial(dialer->net, 1, "127.0.0.1", silent_port);
    rig_run_ms(20);
    pskv_net_redial(dialer->net, 1, "127.0.0.1", old->port);
    RIG_UNTIL(old->ups == 2 && dialer->ups == 3);
    rig_send(dialer, 2, 10);
    rig_expect(old, 2, 10);
    CU_ASSERT(dialer->downs == 2 && dialer->received == 1 && dialer->refusals == 0);
    close(silent);
    rig_finish();
}

/* Whatever the cuts, a session delivers the first so many messages that were sent into it. */
static void a_cut_loses_only_the_tail_of_its_session(void)
{
    rig_side *listener = rig_listen(secret);
    rig_proxy *proxy = rig_proxy_new(listener->port);
    rig_side *dialer = rig_join(secret, listener, proxy->port);
    uint64_t seed = 7;
    for (size_t session = 1; session <= 12; session++) {
        for (uint64_t i = 0; i < 60; i++) {
            rig_send(dialer, session * 100 + i, 20000);
            rig_send(listener, session * 100 + i, 20000);
        }
        size_t wanted = listener->received + pskv_random_below(&seed, 40);
        RIG_UNTIL(listener->received >= wanted);
        rig_proxy_cut(proxy);
        RIG_UNTIL(listener->downs == session && dialer->downs == session);
        RIG_UNTIL(listener->ups == session + 1 && dialer->ups == session + 1);
        for (rig_side *side = listener; side; side = side == listener ? dialer : NULL) {
            CU_ASSERT_EQUAL(side->received, side->received_at_down);
            for (uint64_t i = 0; !STAILQ_EMPTY(&side->inbox); i++)
                rig_expect(side, session * 100 + i, 20000);
        }
    }
    CU_ASSERT(pskv_net_count(listener->net).refused + pskv_net_count(dialer->net).refused == 0);
    rig_finish();
}

static void a_dialler_waits_for_a_late_listener_and_says_why(void)
{
    uint16_t port;
    int reserved = rig_tcp_listen(-1, &port);
    rig_side *dialer = rig_dial(secret, port), *listener = rig_new(secret);
    pskv_net_send(dialer->net, 1, rig_message(99, 10, 1));
    RIG_UNTIL(strstr(rig_info(dialer, 1).trouble, "connection refused"));
    close(reserved);
    CU_ASSERT_FATAL(
        pskv_net_listen(listener->net, "localhost", port, port, &listener->port, NULL) == PSKV_OK);
    RIG_UNTIL(dialer->ups && listener->ups);
    CU_ASSERT_STRING_EQUAL(rig_info(dialer, 1).trouble, "");
    rig_send(dialer, 1, 10);
    rig_expect(listener, 1, 10);
    rig_finish();
}

static void attempts_that_lead_nowhere_end_and_say_why(void)
{
    pskv_net_config hasty = {.secret = RIG_SECRET, .handshake_ms = 100};
    uint16_t mute_port, full_port;
    int mute = rig_tcp_listen(64, &mute_port), full = rig_tcp_listen(0, &full_port);
    /* The kernel drops a SYN for a full backlog, as a firewall would. */
    int filler = rig_tcp_connect(full_port);
    rig_proxy *closer = rig_proxy_new(0);
    rig_side *to_mute = rig_dial(hasty, mute_port), *to_full = rig_dial(hasty, full_port);
    rig_side *to_closer = rig_dial(plain, closer->port), *to_nobody = rig_new(plain);
    pskv_net_dial(to_nobody->net, "no such host", 1);
    RIG_UNTIL(strstr(rig_info(to_mute, 1).trouble, "handshake timed out"));
    RIG_UNTIL(strstr(rig_info(to_full, 1).trouble, "no answer"));
    RIG_UNTIL(strstr(rig_info(to_closer, 1).trouble, "closed in the handshake"));
    RIG_UNTIL(closer->accepted >= 4);
    ASSERT_CONTAINS(rig_info(to_nobody, 1).trouble,
                    "cannot resolve the host name \"no such host\"");
    CU_ASSERT(to_mute->refusals + to_full->refusals + to_closer->refusals == 0);
    rig_finish();
    close(filler);
    close(full);
    close(mute);
}

static void a_listener_reports_what_is_wrong_with_its_address(void)
{
    rig_side *first = rig_listen(secret), *second = rig_new(secret);
    pskv_error error;
    uint16_t port = 0, taken = first->port;
    char number[32];
    snprintf(number, sizeof number, "port %u of 127.0.0.1", taken);
    CU_ASSERT(pskv_net_listen(second->net, "127.0.0.1", taken, taken, &port, &error) != PSKV_OK);
    ASSERT_CONTAINS(error.message, number);
    ASSERT_CONTAINS(error.message, "already in use");
    CU_ASSERT(pskv_net_listen(second->net, "no such host", 0, 0, &port, &error) != PSKV_OK);
    ASSERT_CONTAINS(error.message, "cannot resolve");
    CU_ASSERT(pskv_net_listen(second->net, "203.0.113.77", 0, 0, &port, &error) != PSKV_OK);
    ASSERT_CONTAINS(error.message, "203.0.113.77: that is not an address of this host");
    CU_ASSERT(pskv_net_listen(second->net, "127.0.0.1", 9, 8, &port, &error) != PSKV_OK);
    ASSERT_CONTAINS(error.message, "9-8 is empty");
    uint16_t last = (uint16_t)PSKV_MIN(taken + 50, UINT16_MAX);
    CU_ASSERT(pskv_net_listen(second->net, "127.0.0.1", taken, last, &port, &error) == PSKV_OK);
    CU_ASSERT(port > taken && port <= last);
    rig_finish();
}

static void ipv6_and_ipv4_reach_one_port(void)
{
    rig_side *probe = rig_new(plain), *listener = rig_new(secret), *dialer = rig_new(secret);
    if (pskv_net_listen(probe->net, "::1", 0, 0, &probe->port, NULL) != PSKV_OK) {
        printf("skipped: this host has no IPv6 ");
        rig_finish();
        return;
    }
    CU_ASSERT_FATAL(pskv_net_listen(listener->net, NULL, 0, 0, &listener->port, NULL) == PSKV_OK);
    const char *hosts[][2] = {{"::1", "::1"}, {"[::1]", "::1"}, {"127.0.0.1", "127.0.0.1"}};
    for (size_t i = 1; i <= PSKV_COUNT(hosts); i++) {
        CU_ASSERT_EQUAL(pskv_net_dial(dialer->net, hosts[i - 1][0], listener->port), i);
        RIG_UNTIL(listener->ups == i && dialer->ups == i);
        CU_ASSERT_STRING_EQUAL(rig_info(listener, listener->peer).address, hosts[i - 1][1]);
        CU_ASSERT_STRING_EQUAL(rig_info(dialer, i).local_address, hosts[i - 1][1]);
        rig_send(dialer, i, MIB);
        rig_expect(listener, i, MIB);
    }
    rig_finish();
}

static void addresses_are_classified_and_found(void)
{
    const char *near[] = {"127.0.0.1", "127.0.1.1", "::1", "::ffff:127.9.9.9"};
    const char *far[] = {"128.0.0.1", "0.0.0.0", "::", "::ffff:10.0.0.127", "localhost", ""};
    for (size_t i = 0; i < PSKV_COUNT(near); i++)
        CU_ASSERT(pskv_address_is_loopback(near[i]));
    for (size_t i = 0; i < PSKV_COUNT(far); i++)
        CU_ASSERT_FALSE(pskv_address_is_loopback(far[i]));
    char address[PSKV_ADDRESS_BYTES] = "";
    pskv_error error;
    CU_ASSERT(pskv_address_of_interface("lo", address, &error) == PSKV_OK);
    CU_ASSERT_STRING_EQUAL(address, "127.0.0.1");
    CU_ASSERT(pskv_address_of_interface("nope0", address, &error) == PSKV_ERR_NETWORK);
    ASSERT_CONTAINS(error.message, "\"nope0\" does not exist");
    ASSERT_CONTAINS(error.message, "lo (127.0.0.1)");
}

static void a_subnet_stands_for_an_interface(void)
{
    const char *with[] = {"127.0.0.0/8", "127.0.0.1/32", "127.0.0.3/30", "126.0.0.0/7"};
    const char *without[] = {"127.0.0.2/31", "127.0.0.0/32", "127.128.0.0/9", "7f00::/8"};
    const char *malformed[] = {"127.0.0.0/", "127.0.0.0/33", "127/8", "::/129", "/8", "::/8x"};
    pskv_error error;
    for (size_t i = 0; i < PSKV_COUNT(with); i++) {
        char address[PSKV_ADDRESS_BYTES] = "";
        CU_ASSERT(pskv_address_of_interface(with[i], address, &error) == PSKV_OK);
        CU_ASSERT_STRING_EQUAL(address, "127.0.0.1");
    }
    char address[PSKV_ADDRESS_BYTES];
    for (size_t i = 0; i < PSKV_COUNT(without); i++) {
        CU_ASSERT(pskv_address_of_interface(without[i], address, &error) == PSKV_ERR_NETWORK);
        ASSERT_CONTAINS(error.message, "lo (127.0.0.1)");
    }
    for (size_t i = 0; i < PSKV_COUNT(malformed); i++)
        CU_ASSERT(pskv_address_of_interface(malformed[i], address, &error) == PSKV_ERR_CONFIG);
}

static void many_peers_join_at_once(void)
{
    const size_t peers = 100;
    pskv_net_config config = {.secret = RIG_SECRET, .shared_bytes = MIB};
    rig_side *listener = rig_listen(config), *dialer = rig_new(config);
    for (size_t i = 0; i < peers; i++)
        pskv_net_dial(dialer->net, "127.0.0.1", listener->port);
    RIG_UNTIL(listener->ups == peers && dialer->ups == peers);
    for (uint64_t peer = 1; peer <= peers; peer++) {
        CU_ASSERT(rig_info(dialer, peer).shared_memory);
        pskv_net_send(dialer->net, peer, rig_message(peer, 10000, 1));
    }
    for (size_t i = 0; i < peers; i++) {
        pskv_message *message = rig_take(listener);
        pskv_net_send(listener->net, message->peer, message);
    }
    for (size_t i = 0; i < peers; i++) {
        pskv_message *message = rig_take(dialer);
        CU_ASSERT(rig_is_message(message, message->peer, 10000));
        pskv_message_free(message);
    }
    rig_destroy(dialer, 0);
    RIG_UNTIL(listener->downs == peers);
    CU_ASSERT_EQUAL(listener->refusals, 0);
    rig_finish();
}

/* The listener's socket is never empty here, so it cannot wait for that to report the other. */
static void a_talker_starves_neither_messages_nor_disconnections(void)
{
    enum {
        PEERS = 12,
        FLOOD = 3000
    };
    rig_side *listener = rig_listen(plain), *quiet = rig_join(plain, listener, listener->port);
    uint64_t quiet_peer = listener->peer;
    rig_side *talker = rig_new(plain);
    for (int i = 0; i < PEERS; i++)
        pskv_net_dial(talker->net, "127.0.0.1", listener->port);
    RIG_UNTIL(listener->ups == PEERS + 1 && talker->ups == PEERS);
    for (uint64_t i = 0; i < FLOOD; i++)
        pskv_net_send(talker->net, 1 + i % PEERS, rig_message(i, 8, 1));
    for (uint64_t i = 0; i < 3; i++)
        rig_send(quiet, i, 8);
    rig_destroy(quiet, 5000);
    listener->frozen = true;
    rig_run_ms(300);
    size_t heard = 0, before_down = 0;
    pskv_net_event event = {0};
    while (pskv_net_next(listener->net, &event) && event.type == PSKV_NET_MESSAGE) {
        heard += event.peer == quiet_peer;
        before_down++;
        pskv_message_free(event.message);
    }
    CU_ASSERT(event.type == PSKV_NET_DOWN && event.peer == quiet_peer);
    CU_ASSERT(heard == 3 && before_down < FLOOD / 10);
    rig_finish();
}

static void *wake_soon(void *net)
{
    usleep(20000);
    pskv_net_wake(net);
    return NULL;
}

/* A wait without a timeout that did not end would hang the test. */
static void check_waits(rig_side *side)
{
    pskv_net_event event;
    pskv_net_wake(side->net);
    CU_ASSERT_FALSE(pskv_net_next(side->net, &event));
    pskv_net_wait(side->net, -1);
    pthread_t thread;
    CU_ASSERT_FATAL(pthread_create(&thread, NULL, wake_soon, side->net) == 0);
    pskv_net_wait(side->net, -1);
    pthread_join(thread, NULL);
    int ends[2];
    CU_ASSERT_FATAL(pipe(ends) == 0 && write(ends[1], "", 1) == 1);
    pskv_net_watch(side->net, ends[0]);
    pskv_net_wait(side->net, -1);
    pskv_net_wait(side->net, -1);
    pskv_net_watch(side->net, -1);
    uint64_t start_us = pskv_clock_us();
    clock_t start_cpu = clock();
    pskv_net_wait(side->net, 100);
    CU_ASSERT(pskv_clock_us() - start_us >= 100 * PSKV_MS);
    CU_ASSERT(clock() - start_cpu < CLOCKS_PER_SEC / 40);
    close(ends[0]);
    close(ends[1]);
}

static void waits_end_for_wakes_and_watched_descriptors_and_otherwise_sleep(void)
{
    rig_side *side = rig_new(plain);
    check_waits(side);
    pskv_net_stay_awake(side->net);
    check_waits(side);
    rig_finish();
}

enum {
    RALLY = 3000
};

/* Returns every message until the count is reached, sleeping without a timeout in between. */
static void *rally(void *argument)
{
    rig_side *side = argument;
    while (side->received < RALLY) {
        pskv_net_wait(side->net, -1);
        for (pskv_net_event event; pskv_net_next(side->net, &event);) {
            if (event.type == PSKV_NET_UP && !side->port)
                pskv_net_send(side->net, event.peer, rig_message(1, 20000, 1));
            side->ups += event.type == PSKV_NET_UP;
            if (event.type == PSKV_NET_MESSAGE) {
                side->received += rig_is_message(event.message, 1, 20000);
                pskv_net_send(side->net, event.peer, event.message);
            }
        }
    }
    return NULL;
}

static void ignore_signal(int number)
{
    (void)number;
}

static void rally_between_threads(pskv_net_config config)
{
    rig_side *listener = rig_listen(config), *dialer = rig_dial(config, listener->port);
    pthread_t thread;
    CU_ASSERT_FATAL(pthread_create(&thread, NULL, rally, listener) == 0);
    rally(dialer);
    pthread_join(thread, NULL);
    CU_ASSERT(listener->ups == 1 && dialer->ups == 1);
    rig_finish();
}

static void sleepers_miss_no_message(void)
{
    rally_between_threads((pskv_net_config){.secret = RIG_SECRET, .shared_bytes = MIB});
}

static void signals_disturb_nothing(void)
{
    struct sigaction action = {.sa_handler = ignore_signal};
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    rally_between_threads(
        (pskv_net_config){.secret = RIG_SECRET, .security = PSKV_SECURITY_ENCRYPT});
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
}

UNIT_CASES(UNIT_CASE(messages_arrive_whole_and_in_order_in_every_mode),
           UNIT_CASE(within_a_host_neither_end_paces),
           UNIT_CASE(the_largest_and_the_smallest_message_fit),
           UNIT_CASE(either_end_can_reset_and_the_dialler_comes_back),
           UNIT_CASE(a_dialler_moves_to_another_listener_or_to_none),
           UNIT_CASE(a_cut_loses_only_the_tail_of_its_session),
           UNIT_CASE(a_dialler_waits_for_a_late_listener_and_says_why),
           UNIT_CASE(attempts_that_lead_nowhere_end_and_say_why),
           UNIT_CASE(a_listener_reports_what_is_wrong_with_its_address),
           UNIT_CASE(ipv6_and_ipv4_reach_one_port), UNIT_CASE(addresses_are_classified_and_found),
           UNIT_CASE(a_subnet_stands_for_an_interface), UNIT_CASE(many_peers_join_at_once),
           UNIT_CASE(a_talker_starves_neither_messages_nor_disconnections),
           UNIT_CASE(waits_end_for_wakes_and_watched_descriptors_and_otherwise_sleep),
           UNIT_CASE(sleepers_miss_no_message), UNIT_CASE(signals_disturb_nothing))
