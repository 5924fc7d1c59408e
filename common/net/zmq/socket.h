/* ZeroMQ's calls as listeners and diallers both need them: never blocking, and proof against
 * signals. */
#pragma once

#include <stdint.h>
#include <zmq.h>

#include "common/net/zmq/poller.h"

/* The frames of one message. Those past the room here are counted and dropped. */
typedef struct pskv_frames {
    size_t count;
    zmq_msg_t frame[8];
} pskv_frames;

/* False if no message is waiting; otherwise close `frames`. */
bool pskv_socket_receive(pskv_polled *polled, pskv_frames *frames);
void pskv_frames_close(pskv_frames *frames);
/* Moves the contents out of `frame`, which the caller still closes. */
bool pskv_socket_send(pskv_polled *polled, zmq_msg_t *frame, bool more);
bool pskv_socket_send_copy(pskv_polled *polled, const void *data, size_t size, bool more);

/* These return false, with errno, on failure. */
bool pskv_socket_set(pskv_polled *polled, int option, int value);
bool pskv_socket_set_bytes(pskv_polled *polled, int option, const void *bytes, size_t size);
bool pskv_socket_bind(pskv_polled *polled, const char *endpoint);
bool pskv_socket_connect(pskv_polled *polled, const char *endpoint);
/* Sets the limits of a socket that faces the network. */
bool pskv_socket_limit(pskv_polled *polled);

/* Opens `monitor` to read the `events` (ZMQ_EVENT_*) of `polled`, with the same owner.
 * `serial` is unique within the context. */
bool pskv_socket_monitor(pskv_polled *polled, int events, uint64_t serial, pskv_polled *monitor,
                         bool (*read)(void *));
/* False if no event is waiting. */
bool pskv_socket_next_event(pskv_polled *monitor, int *event, int *value);
/* Closes a socket and its monitor, either of which may be closed already. */
void pskv_socket_close(pskv_polled *polled, pskv_polled *monitor);
