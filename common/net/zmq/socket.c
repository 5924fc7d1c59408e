#include "common/net/zmq/socket.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/message.h"

/* Beyond this many unread messages from a peer, TCP holds the sender back. */
#define RECEIVE_QUEUE_MESSAGES 32
/* In a forked child every call is "interrupted" for good. */
#define MAX_INTERRUPTIONS 1000

static bool again(int *interruptions)
{
    return errno == EINTR && ++*interruptions < MAX_INTERRUPTIONS;
}

static bool receive_frame(pskv_polled *polled, zmq_msg_t *frame)
{
    zmq_msg_init(frame);
    int interruptions = 0;
    do {
        if (zmq_msg_recv(frame, polled->socket, ZMQ_DONTWAIT) >= 0)
            return true;
    } while (again(&interruptions));
    zmq_msg_close(frame);
    return false;
}

bool pskv_socket_receive(pskv_polled *polled, pskv_frames *frames)
{
    frames->count = 0;
    for (bool more = true; more; frames->count++) {
        zmq_msg_t excess;
        bool kept = frames->count < PSKV_COUNT(frames->frame);
        zmq_msg_t *frame = kept ? &frames->frame[frames->count] : &excess;
        if (!receive_frame(polled, frame))
            break;
        more = zmq_msg_more(frame);
        if (!kept)
            zmq_msg_close(frame);
    }
    return frames->count > 0;
}

void pskv_frames_close(pskv_frames *frames)
{
    for (size_t i = 0; i < PSKV_MIN(frames->count, PSKV_COUNT(frames->frame)); i++)
        zmq_msg_close(&frames->frame[i]);
}

bool pskv_socket_send(pskv_polled *polled, zmq_msg_t *frame, bool more)
{
    pskv_polled_touch(polled);
    int interruptions = 0;
    do {
        if (zmq_msg_send(frame, polled->socket, ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0)) >= 0)
            return true;
    } while (again(&interruptions));
    return false;
}

bool pskv_socket_send_copy(pskv_polled *polled, const void *data, size_t size, bool more)
{
    zmq_msg_t frame;
    if (zmq_msg_init_size(&frame, size) != 0)
        return false;
    if (size)
        memcpy(zmq_msg_data(&frame), data, size);
    bool sent = pskv_socket_send(polled, &frame, more);
    zmq_msg_close(&frame);
    return sent;
}

bool pskv_socket_set_bytes(pskv_polled *polled, int option, const void *bytes, size_t size)
{
    return zmq_setsockopt(polled->socket, option, bytes, size) == 0;
}

bool pskv_socket_set(pskv_polled *polled, int option, int value)
{
    return pskv_socket_set_bytes(polled, option, &value, sizeof value);
}

static bool attach(pskv_polled *polled, int (*call)(void *, const char *), const char *endpoint)
{
    pskv_polled_touch(polled);
    int result, interruptions = 0;
    while ((result = call(polled->socket, endpoint)) != 0 && again(&interruptions))
        continue;
    return result == 0;
}

bool pskv_socket_bind(pskv_polled *polled, const char *endpoint)
{
    return attach(polled, zmq_bind, endpoint);
}

bool pskv_socket_connect(pskv_polled *polled, const char *endpoint)
{
    return attach(polled, zmq_connect, endpoint);
}

bool pskv_socket_limit(pskv_polled *polled)
{
    int64_t frame_bytes = PSKV_MAX_PAYLOAD_BYTES;
    /* TCP's keep-alive finds an idle connection that a firewall has forgotten. Unlike ZeroMQ's
     * heartbeats, it is answered by a peer that is not reading. Handshakes have our own timers. */
    return pskv_socket_set_bytes(polled, ZMQ_MAXMSGSIZE, &frame_bytes, sizeof frame_bytes) &&
           pskv_socket_set(polled, ZMQ_RCVHWM, RECEIVE_QUEUE_MESSAGES) &&
           pskv_socket_set(polled, ZMQ_HANDSHAKE_IVL, 0) &&
           pskv_socket_set(polled, ZMQ_TCP_KEEPALIVE, 1) &&
           pskv_socket_set(polled, ZMQ_TCP_KEEPALIVE_IDLE, 30) &&
           pskv_socket_set(polled, ZMQ_TCP_KEEPALIVE_INTVL, 10) &&
           pskv_socket_set(polled, ZMQ_TCP_KEEPALIVE_CNT, 6);
}

bool pskv_socket_monitor(pskv_polled *polled, int events, uint64_t serial, pskv_polled *monitor,
                         bool (*read)(void *))
{
    char endpoint[48];
    snprintf(endpoint, sizeof endpoint, "inproc://monitor-%" PRIu64, serial);
    if (!pskv_polled_open(monitor, polled->poller, ZMQ_PAIR, read, polled->owner))
        return false;
    int result, interruptions = 0;
    while ((result = zmq_socket_monitor(polled->socket, endpoint, events)) != 0 &&
           again(&interruptions))
        continue;
    return result == 0 && pskv_socket_connect(monitor, endpoint);
}

bool pskv_socket_next_event(pskv_polled *monitor, int *event, int *value)
{
    pskv_frames frames;
    if (!pskv_socket_receive(monitor, &frames))
        return false;
    const uint8_t *data = zmq_msg_data(&frames.frame[0]);
    uint16_t number;
    int32_t detail;
    memcpy(&number, data, sizeof number);
    memcpy(&detail, data + sizeof number, sizeof detail);
    pskv_frames_close(&frames);
    *event = number;
    *value = detail;
    return true;
}

void pskv_socket_close(pskv_polled *polled, pskv_polled *monitor)
{
    /* The monitor stops first, as an event with no reader would block ZeroMQ's I/O thread for
     * good. */
    if (polled->socket)
        zmq_socket_monitor(polled->socket, NULL, 0);
    pskv_polled_close(polled);
    pskv_polled_close(monitor);
}
