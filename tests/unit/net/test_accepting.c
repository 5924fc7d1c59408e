/* ZeroMQ's accepting thread hands a connection to another, and only then tells of it. Here it
 * pauses in between, so that all else about the connection is told first. */
#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/unit/support/net_rig.h"

#define PAUSE_MS 60
#define HANDSHAKE_MS 2000

static _Thread_local int slow_writes; /* those that wake the other thread */

#define NEXT(function) (__extension__(__typeof__(&(function))) dlsym(RTLD_NEXT, #function))

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) int accept4(int socket, __SOCKADDR_ARG address,
                                                   socklen_t *size, int flags)
{
    slow_writes = 3;
    return NEXT(accept4)(socket, address, size, flags);
}

__attribute__((visibility("default"))) ssize_t write(int file, const void *bytes, size_t size)
{
    ssize_t written = NEXT(write)(file, bytes, size);
    if (slow_writes > 0 && slow_writes--)
        usleep(PAUSE_MS * PSKV_MS);
    return written;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static const pskv_net_config config = {
    .secret = RIG_SECRET, .io_threads = 4, .handshake_ms = HANDSHAKE_MS};

static void a_greeting_that_comes_first_is_answered(void)
{
    rig_side *listener = rig_listen(config), *dialer = rig_join(config, listener, listener->port);
    rig_run_ms(4 * PAUSE_MS);
    rig_send(dialer, 1, MIB);
    rig_expect(listener, 1, MIB);
    CU_ASSERT(listener->ups == 1 && listener->downs == 0);
    rig_destroy(dialer, 0);
    RIG_UNTIL(listener->downs == 1);
    CU_ASSERT_EQUAL(listener->refusals, 0);
    rig_finish();
}

static void a_connection_that_ends_first_is_reported_as_any_other(void)
{
    rig_side *listener = rig_listen(config), *dialer = rig_join(config, listener, listener->port);
    rig_destroy(dialer, 0);
    RIG_UNTIL(listener->downs == 1);

    pskv_net_config wrong = config;
    wrong.secret = RIG_SECRET "0";
    dialer = rig_dial(wrong, listener->port);
    RIG_UNTIL(dialer->refusals == 1);
    rig_destroy(dialer, 0);
    ASSERT_CONTAINS(listener->refusal.message, "secret");

    int stranger = rig_tcp_connect(listener->port);
    CU_ASSERT_FATAL(write(stranger, "GET / HTTP/1.0\r\n\r\n", 18) == 18);
    RIG_UNTIL(listener->refusals >= 2);
    ASSERT_CONTAINS(listener->refusal.message, "does not speak pskv's protocol");
    close(stranger);
    rig_run_ms(HANDSHAKE_MS + 4 * PAUSE_MS);
    CU_ASSERT_EQUAL(listener->refusals, 2);
    rig_finish();
}

UNIT_CASES(UNIT_CASE(a_greeting_that_comes_first_is_answered),
           UNIT_CASE(a_connection_that_ends_first_is_reported_as_any_other))
