#include "common/net/zmq/poller.h"

#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"

/* A dialled peer takes three sockets. */
#define MAX_SOCKETS 32768
/* Above a short call's round trip even if a core has to be woken, or one late answer would put both
 * ends to sleep for the next call too. */
#define SPIN_US 300
/* A yield that takes longer gave the core to other work, which a sleeper would have interrupted.
 * Spinning then pauses for so many times as long, so such yields take little of the time. */
#define LONG_YIELD_US 1000
#define PAUSE 100

enum {
    AWAKE,
    ASLEEP,
    WOKEN
};

static bool add(pskv_poller *poller, int descriptor, uint32_t events, pskv_polled *polled)
{
    struct epoll_event event = {.events = events, .data.ptr = polled};
    return epoll_ctl(poller->epoll, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

pskv_status pskv_poller_open(pskv_poller *poller, int io_threads, pskv_error *error)
{
    TAILQ_INIT(&poller->queue);
    atomic_init(&poller->sleep, AWAKE);
    poller->watched = -1;
    poller->epoll = epoll_create1(EPOLL_CLOEXEC);
    poller->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    /* Each write is an edge, so the alarm never needs reading. */
    bool ready = poller->epoll >= 0 && poller->alarm >= 0 &&
                 add(poller, poller->alarm, EPOLLIN | EPOLLET, NULL);
    poller->context = ready ? zmq_ctx_new() : NULL;
    if (!poller->context)
        return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot start the network: %s", strerror(errno));
    zmq_ctx_set(poller->context, ZMQ_IO_THREADS, PSKV_MAX(io_threads, 1));
    zmq_ctx_set(poller->context, ZMQ_MAX_SOCKETS, MAX_SOCKETS);
    return PSKV_OK;
}

void pskv_poller_close(pskv_poller *poller)
{
    while (poller->context && zmq_ctx_term(poller->context) != 0 && errno == EINTR)
        continue;
    if (poller->epoll >= 0)
        close(poller->epoll);
    if (poller->alarm >= 0)
        close(poller->alarm);
}

static void dequeue(pskv_polled *polled)
{
    if (polled->queued)
        TAILQ_REMOVE(&polled->poller->queue, polled, link);
    polled->queued = polled->certain = false;
}

void pskv_polled_touch(pskv_polled *polled)
{
    if (polled->queued || !polled->socket)
        return;
    TAILQ_INSERT_TAIL(&polled->poller->queue, polled, link);
    polled->queued = true;
}

void pskv_polled_insist(pskv_polled *polled)
{
    pskv_polled_touch(polled);
    polled->certain = polled->queued;
}

static bool collect(pskv_poller *poller, int timeout_ms)
{
    struct epoll_event events[64];
    int count = epoll_wait(poller->epoll, events, PSKV_COUNT(events), timeout_ms);
    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            pskv_polled_insist(events[i].data.ptr);
    return count > 0;
}

void pskv_poller_look(pskv_poller *poller)
{
    collect(poller, 0);
}

/* Asking also re-arms the socket's descriptor. */
static bool may_be_readable(const pskv_polled *polled)
{
    int events = 0;
    size_t size = sizeof events;
    return polled->certain || zmq_getsockopt(polled->socket, ZMQ_EVENTS, &events, &size) != 0 ||
           (events & ZMQ_POLLIN);
}

/* Returns whether something came. It yields, as ZeroMQ's threads may need this very core. */
static bool spin(pskv_poller *poller)
{
    uint64_t now_us = pskv_clock_us(), until_us = now_us + SPIN_US;
    while (poller->spins_from_us <= now_us && now_us < until_us) {
        uint64_t before_us = now_us;
        sched_yield();
        now_us = pskv_clock_us();
        if (now_us - before_us > LONG_YIELD_US)
            poller->spins_from_us = now_us + PSKV_MIN(PAUSE * (now_us - before_us), PSKV_SECOND);
        if (collect(poller, 0) || poller->sleep == WOKEN)
            return true;
    }
    return false;
}

void pskv_poller_wait(pskv_poller *poller, int timeout_ms)
{
    pskv_polled *polled;
    while ((polled = TAILQ_FIRST(&poller->queue)) && !may_be_readable(polled))
        dequeue(polled);
    if (polled || timeout_ms == 0 || !poller->spins || !spin(poller)) {
        bool woken = atomic_exchange(&poller->sleep, ASLEEP) == WOKEN;
        collect(poller, polled || woken ? 0 : timeout_ms);
    }
    /* This may swallow a wake. Unlike a store, an exchange sees what was written before it. */
    atomic_exchange(&poller->sleep, AWAKE);
}

void pskv_poller_wake(pskv_poller *poller)
{
    if (atomic_exchange(&poller->sleep, WOKEN) != ASLEEP)
        return;
    int saved = errno;
    eventfd_write(poller->alarm, 1);
    errno = saved;
}

bool pskv_poller_serve(pskv_poller *poller)
{
    pskv_polled *polled = TAILQ_FIRST(&poller->queue);
    if (!polled)
        return false;
    dequeue(polled);
    if (polled->read(polled->owner))
        pskv_polled_touch(polled);
    return true;
}

void pskv_poller_watch(pskv_poller *poller, int descriptor)
{
    if (poller->watched >= 0)
        epoll_ctl(poller->epoll, EPOLL_CTL_DEL, poller->watched, NULL);
    poller->watched = descriptor >= 0 && add(poller, descriptor, EPOLLIN, NULL) ? descriptor : -1;
}

bool pskv_polled_open(pskv_polled *polled, pskv_poller *poller, int type, bool (*read)(void *),
                      void *owner)
{
    void *socket = zmq_socket(poller->context, type);
    if (!socket)
        return false;
    int zero = 0, descriptor = -1;
    size_t size = sizeof descriptor;
    if (zmq_setsockopt(socket, ZMQ_LINGER, &zero, sizeof zero) != 0 ||
        zmq_setsockopt(socket, ZMQ_SNDHWM, &zero, sizeof zero) != 0 ||
        zmq_setsockopt(socket, ZMQ_RCVHWM, &zero, sizeof zero) != 0 ||
        zmq_getsockopt(socket, ZMQ_FD, &descriptor, &size) != 0 ||
        !add(poller, descriptor, EPOLLIN, polled)) {
        int saved = errno;
        zmq_close(socket);
        errno = saved;
        return false;
    }
    *polled = (pskv_polled){
        .poller = poller, .socket = socket, .descriptor = descriptor, .read = read, .owner = owner};
    /* A new socket signals nothing until a read has found it empty. */
    pskv_polled_insist(polled);
    return true;
}

void pskv_polled_close(pskv_polled *polled)
{
    if (!polled->socket)
        return;
    dequeue(polled);
    epoll_ctl(polled->poller->epoll, EPOLL_CTL_DEL, polled->descriptor, NULL);
    zmq_close(polled->socket);
    polled->socket = NULL;
}
