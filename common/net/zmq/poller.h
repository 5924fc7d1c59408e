/* Which ZeroMQ sockets have something to read, with few system calls: one epoll set over their
 * descriptors, and a queue of the sockets that are worth asking, served in turn. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "pskv.h"

typedef struct pskv_poller pskv_poller;

/* A socket and its reader. Its owner keeps it at one address for as long as the poller runs. */
typedef struct pskv_polled {
    TAILQ_ENTRY(pskv_polled) link;
    pskv_poller *poller;
    void *socket; /* NULL while closed */
    int descriptor;
    bool queued, certain;
    /* Handles one message; false if there was none. It may close the socket. */
    bool (*read)(void *owner);
    void *owner;
} pskv_polled;

struct pskv_poller {
    void *context;
    int epoll, alarm, watched;
    atomic_int sleep;
    bool spins; /* before it sleeps */
    uint64_t spins_from_us;
    TAILQ_HEAD(, pskv_polled) queue;
};

/* Close the poller whether or not this succeeds. */
pskv_status pskv_poller_open(pskv_poller *poller, int io_threads, pskv_error *error);
/* Call it after closing every socket. Returns once ZeroMQ has released all that it was sending. */
void pskv_poller_close(pskv_poller *poller);
/* Queues the sockets that have become readable, without sleeping or using up a wake. */
void pskv_poller_look(pskv_poller *poller);
/* The same, sleeping if there is nothing to read. A negative timeout is for ever. */
void pskv_poller_wait(pskv_poller *poller, int timeout_ms);
/* Lets the next socket in the queue read one message; false if the queue is empty. */
bool pskv_poller_serve(pskv_poller *poller);
void pskv_poller_wake(pskv_poller *poller);
/* Replaces the watched descriptor, which stays the caller's; -1 is none. */
void pskv_poller_watch(pskv_poller *poller, int descriptor);

/* A socket that never lingers and queues without limit. False, with errno, on failure. */
bool pskv_polled_open(pskv_polled *polled, pskv_poller *poller, int type, bool (*read)(void *),
                      void *owner);
/* Accepts a closed or zeroed socket. */
void pskv_polled_close(pskv_polled *polled);
/* Call after any other use of the socket, which may have swallowed its descriptor's signal. */
void pskv_polled_touch(pskv_polled *polled);
/* Has its reader called even if no message arrives. */
void pskv_polled_insist(pskv_polled *polled);
