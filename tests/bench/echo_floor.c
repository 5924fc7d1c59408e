/* Usage: echo-floor CALLS PAUSE_US
 *
 * The floor of a lookup: an empty message goes to a second process and back, through ZeroMQ over
 * loopback, and both wait for it as a serving job and its observers do. Prints each call's time. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/net/zmq/socket.h"

#define WARM_UP_CALLS 100

static pskv_poller poller = {.spins = true};
static pskv_polled link_to_peer;
static bool has_come;

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    perror(what);
    _exit(1);
}

static bool take(void *polled)
{
    pskv_frames frames;
    has_come = pskv_socket_receive(polled, &frames);
    pskv_frames_close(&frames);
    return false;
}

static void open_link(void)
{
    pskv_error error;
    require(pskv_poller_open(&poller, 1, &error) == PSKV_OK &&
                pskv_polled_open(&link_to_peer, &poller, ZMQ_DEALER, take, &link_to_peer),
            "opening a socket");
}

static void send_empty(void)
{
    while (!pskv_socket_send_copy(&link_to_peer, NULL, 0, false))
        continue;
}

static void await_peer(void)
{
    for (has_come = false; !has_come; pskv_poller_serve(&poller))
        pskv_poller_wait(&poller, -1);
}

int main(int argc, char **argv)
{
    char endpoint[64] = "";
    int ends[2];
    require(argc == 3 && pipe(ends) == 0, "usage: echo-floor CALLS PAUSE_US");
    long calls = strtol(argv[1], NULL, 10), pause_us = strtol(argv[2], NULL, 10);
    pid_t child = fork();
    require(child >= 0, "fork");
    open_link();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        require(pskv_socket_bind(&link_to_peer, "tcp://127.0.0.1:*") &&
                    zmq_getsockopt(link_to_peer.socket, ZMQ_LAST_ENDPOINT, endpoint,
                                   &(size_t){sizeof endpoint}) == 0 &&
                    write(ends[1], endpoint, sizeof endpoint) > 0,
                "listening");
        for (;; send_empty())
            await_peer();
    }
    close(ends[1]);
    require(read(ends[0], endpoint, sizeof endpoint) > 0 &&
                pskv_socket_connect(&link_to_peer, endpoint),
            "connecting");
    for (long call = -WARM_UP_CALLS; call < calls; call++) {
        if (pause_us)
            usleep((useconds_t)pause_us);
        uint64_t start_us = pskv_clock_us();
        send_empty();
        await_peer();
        if (call >= 0)
            printf("%" PRIu64 "\n", pskv_clock_us() - start_us);
    }
    return 0;
}
