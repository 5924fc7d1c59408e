/* Sessions of several connections. */
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/address.h"
#include "tests/unit/support/net_rig.h"

#define STRIPES 3

static const pskv_net_config bundled = {
    .secret = RIG_SECRET, .security = PSKV_SECURITY_ENCRYPT, .connections = STRIPES};

/* This process's connections to the port. */
static size_t find_connections(uint16_t port, int *found)
{
    size_t count = 0;
    pskv_endpoint remote;
    for (int descriptor = 0; descriptor < 512; descriptor++)
        if (pskv_endpoint_remote(descriptor, &remote) && remote.port == port)
            found[count++] = descriptor;
    return count;
}

static size_t size_of(uint64_t id)
{
    return pskv_mix(id) % (id % 3 ? 100 : 600 * KIB);
}

static void exchange(rig_side *one, rig_side *other, uint64_t first, uint64_t count)
{
    for (uint64_t id = first; id < first + count; id++) {
        rig_send(one, id, size_of(id));
        rig_send(other, id + 1000, size_of(id + 1000));
    }
    for (uint64_t id = first; id < first + count; id++) {
        rig_expect(other, id, size_of(id));
        rig_expect(one, id + 1000, size_of(id + 1000));
    }
}

static void messages_keep_their_order_and_use_every_connection(void)
{
    rig_side *listener = rig_listen(bundled), *dialer = rig_join(bundled, listener, listener->port);
    exchange(dialer, listener, 0, 200);
    int found[512];
    CU_ASSERT_EQUAL_FATAL(find_connections(listener->port, found), STRIPES);
    for (size_t i = 0; i < STRIPES; i++) {
        struct tcp_info info;
        CU_ASSERT(getsockopt(found[i], IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) ==
                  0);
        CU_ASSERT(info.tcpi_bytes_acked > 3 * MIB && info.tcpi_bytes_received > 3 * MIB);
    }
    CU_ASSERT(dialer->peer == 1 && dialer->ups == 1 && listener->ups == 1);
    rig_finish();
}

static void losing_any_connection_ends_the_session_without_a_gap_in_it(void)
{
    rig_side *listener = rig_listen(bundled), *dialer = rig_join(bundled, listener, listener->port);
    for (size_t round = 1; round <= 3 * STRIPES; round++) {
        int found[512];
        RIG_UNTIL(find_connections(listener->port, found) == STRIPES);
        exchange(dialer, listener, 20 * round, 10);
        for (uint64_t id = 0; id < 30; id++)
            rig_send(dialer, id, size_of(id));
        if (round == 1)
            pskv_net_reset(dialer->net, dialer->peer);
        else if (round == 2)
            pskv_net_reset(listener->net, listener->peer);
        else if (round == 3)
            pskv_net_redial(dialer->net, dialer->peer, "127.0.0.1", listener->port);
        else
            shutdown(found[round % STRIPES], SHUT_RDWR);
        RIG_UNTIL(dialer->ups > round && listener->ups > round && listener->downs == round);
        CU_ASSERT(dialer->downs == round && dialer->peer == 1);
        for (uint64_t id = 0; !STAILQ_EMPTY(&listener->inbox); id++)
            rig_expect(listener, id, size_of(id));
    }
    rig_finish();
}

static void shared_memory_needs_only_one(void)
{
    pskv_net_config sharing = bundled;
    sharing.shared_bytes = MIB;
    rig_side *listener = rig_listen(sharing), *dialer = rig_join(sharing, listener, listener->port);
    exchange(dialer, listener, 0, 20);
    int found[512];
    CU_ASSERT(rig_info(dialer, 1).shared_memory && find_connections(listener->port, found) == 1);
    rig_finish();
}

UNIT_CASES(UNIT_CASE(messages_keep_their_order_and_use_every_connection),
           UNIT_CASE(losing_any_connection_ends_the_session_without_a_gap_in_it),
           UNIT_CASE(shared_memory_needs_only_one))
