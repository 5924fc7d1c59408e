/* A client written byte by byte from docs/transport.md, over a plain TCP socket. */
#include <sys/socket.h>
#include <unistd.h>

#include "tests/unit/support/net_rig.h"

#define PUT(descriptor, literal) put(descriptor, literal, sizeof(literal) - 1)
#define EXPECT(descriptor, literal) expect(descriptor, literal, sizeof(literal) - 1)
#define ZEROES_16 "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"

static void put(int descriptor, const void *bytes, size_t size)
{
    CU_ASSERT_FATAL(send(descriptor, bytes, size, MSG_NOSIGNAL) == (ssize_t)size);
}

static void get(int descriptor, void *bytes, size_t size)
{
    RIG_UNTIL(recv(descriptor, bytes, size, MSG_PEEK | MSG_DONTWAIT) == (ssize_t)size);
    CU_ASSERT_FATAL(recv(descriptor, bytes, size, 0) == (ssize_t)size);
}

static void expect(int descriptor, const void *bytes, size_t size)
{
    uint8_t got[256];
    get(descriptor, got, size);
    CU_ASSERT_FATAL(memcmp(got, bytes, size) == 0);
}

/* Through ZMTP 3.0's greeting and its PLAIN handshake. */
static int connect_plain(const rig_side *listener)
{
    int descriptor = rig_tcp_connect(listener->port);
    uint8_t bytes[256] = "\xff\0\0\0\0\0\0\0\0\x7f\3\0PLAIN";
    put(descriptor, bytes, 64);
    get(descriptor, bytes, 64);
    PUT(descriptor, "\4\x10\5HELLO\4pskv\4none");
    EXPECT(descriptor, "\4\x08\7WELCOME");
    PUT(descriptor, "\4\x1f\x08INITIATE\x0bSocket-Type\0\0\0\6DEALER");
    get(descriptor, bytes, 2);
    get(descriptor, bytes, bytes[1]);
    CU_ASSERT(memcmp(bytes, "\5READY", 6) == 0);
    return descriptor;
}

static int join(rig_side *listener)
{
    size_t ups = listener->ups;
    int descriptor = connect_plain(listener);
    PUT(descriptor, "\0\5"
                    "\1\4\0\0\0");
    EXPECT(descriptor, "\0\5"
                       "\1\4\0\0\0");
    PUT(descriptor, "\0\1"
                    "\2");
    PUT(descriptor, "\0\x35"
                    "\3\0\0\0\x25\0\0\0\0\0\0\0\0\0\0\0"
                    "\3\0\0\0\0" ZEROES_16 ZEROES_16);
    EXPECT(descriptor, "\0\x15"
                       "\4\0\0\0\5\0\0\0\0\0\0\0\0\0\0\0"
                       "\3\0\0\0\0");
    PUT(descriptor, "\0\x12"
                    "\5\0\0\0\2\0\0\0\0\0\0\0\0\0\0\0"
                    "\0\0");
    RIG_UNTIL(listener->ups == ups + 1);
    return descriptor;
}

static void a_client_from_the_manual_is_understood(void)
{
    rig_side *listener =
        rig_listen((pskv_net_config){.security = PSKV_SECURITY_NONE, .shared_bytes = MIB});
    int client = join(listener);
    PUT(client, "\1\x14"
                "\6\1\0\0\4\0\0\0\7\0\0\0\0\0\0\0head"
                "\0\7payload");
    pskv_net_send(listener->net, listener->peer, rig_take(listener));
    EXPECT(client, "\0\x1b"
                   "\6\0\0\0\4\0\0\0\7\0\0\0\0\0\0\0headpayload");
    close(client);
    RIG_UNTIL(listener->downs == 1);
    CU_ASSERT_EQUAL(listener->refusals, 0);
    rig_finish();
}

static void expect_refusal(rig_side *listener, int client, const void *bytes, size_t size)
{
    size_t refusals = listener->refusals;
    put(client, bytes, size);
    RIG_UNTIL(rig_tcp_is_closed(client) && listener->refusals > refusals);
    CU_ASSERT(listener->refusals == refusals + 1 && listener->received == 0);
    close(client);
}

#define REFUSED(client, literal) expect_refusal(listener, client, literal, sizeof(literal) - 1)

static void malformed_frames_are_refused(void)
{
    rig_side *listener =
        rig_listen((pskv_net_config){.security = PSKV_SECURITY_NONE, .shared_bytes = MIB});
    /* In place of a greeting: nothing, half of one, two frames, and data. */
    REFUSED(connect_plain(listener), "\0\0");
    REFUSED(connect_plain(listener), "\0\2\1\4");
    REFUSED(connect_plain(listener), "\1\5\1\4\0\0\0\0\0");
    REFUSED(connect_plain(listener), "\0\x10\6\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0");
    /* A second greeting, a short prefix, and sizes that lie. */
    REFUSED(join(listener), "\0\5\1\4\0\0\0");
    REFUSED(join(listener), "\0\3\6\0\0");
    REFUSED(join(listener), "\0\x10\6\0\0\0\xff\xff\xff\xff\1\0\0\0\0\0\0\0");
    REFUSED(join(listener), "\0\x10\6\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0");
    REFUSED(join(listener), "\1\x10\6\1\0\0\0\0\0\0\2\0\0\0\0\0\0\0\0\1x");
    /* A second frame that is missing, many too many, and shared memory that there is not. */
    REFUSED(join(listener), "\0\x10\6\1\0\0\0\0\0\0\1\0\0\0\0\0\0\0");
    REFUSED(join(listener), "\1\x10\6\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
                            "\1\0\1\0\1\0\1\0\1\0\1\0\1\0\1\0\1\0\1\0\0\0");
    REFUSED(join(listener), "\0\x10\6\2\0\0\0\0\0\0\1\0\0\0\0\0\0\0");
    REFUSED(join(listener), "\0\x10\6\3\0\0\0\0\0\0\0\0\0\0\0\0\0\0");

    /* ZeroMQ itself hangs up on a frame over 16 MiB. */
    int client = join(listener);
    PUT(client, "\2\0\0\0\0\1\0\0\1");
    RIG_UNTIL(rig_tcp_is_closed(client) && listener->downs == listener->ups);
    close(client);
    rig_finish();
}

static void a_handshake_that_stalls_expires(void)
{
    rig_side *listener =
        rig_listen((pskv_net_config){.security = PSKV_SECURITY_NONE, .handshake_ms = 500});
    int silent = connect_plain(listener), stalled = connect_plain(listener);
    PUT(stalled, "\0\5\1\4\0\0\0");
    RIG_UNTIL(rig_tcp_is_closed(silent) && rig_tcp_is_closed(stalled));
    rig_run_ms(20);
    CU_ASSERT(listener->refusals == 2 && listener->ups == 0 && listener->downs == 0);
    ASSERT_CONTAINS(listener->refusal.message, "from 127.0.0.1");
    close(silent);
    close(stalled);
    rig_finish();
}

UNIT_CASES(UNIT_CASE(a_client_from_the_manual_is_understood),
           UNIT_CASE(malformed_frames_are_refused), UNIT_CASE(a_handshake_that_stalls_expires))
