#include "common/net/socket.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/memory.h"
#include "common/wire/message.h"

/* Beyond this many unread messages from a peer, TCP holds the sender back. */
#define RECEIVE_QUEUE_MESSAGES 32
/* In a forked child every call is "interrupted" for good. */
#define MAX_INTERRUPTIONS 1000

static bool again(int *interruptions)
{
    return errno == EINTR && ++*interruptions < MAX_INTERRUPTIONS;
}

static bool receive_frame(pskv_watched *source, zmq_msg_t *frame)
{
    zmq_msg_init(frame);
    int interruptions = 0;
    do {
        if (zmq_msg_recv(frame, source->socket, ZMQ_DONTWAIT) >= 0)
            return true;
    } while (again(&interruptions));
    zmq_msg_close(frame);
    return false;
}

bool pskv_socket_receive(pskv_watched *source, pskv_frames *frames)
{
    frames->count = 0;
    for (bool more = true; more; frames->count++) {
        zmq_msg_t excess;
        bool kept = frames->count < PSKV_COUNT(frames->frame);
        zmq_msg_t *frame = kept ? &frames->frame[frames->count] : &excess;
        if (!receive_frame(source, frame))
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

bool pskv_socket_send(pskv_watched *source, zmq_msg_t *frame, bool more)
{
    pskv_watched_touch(source);
    int interruptions = 0;
    do {
        if (zmq_msg_send(frame, source->socket, ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0)) >= 0)
            return true;
    } while (again(&interruptions));
    zmq_msg_close(frame);
    return false;
}

bool pskv_socket_send_copy(pskv_watched *source, const void *data, size_t size, bool more)
{
    zmq_msg_t frame;
    if (zmq_msg_init_size(&frame, size) != 0)
        return false;
    if (size)
        memcpy(zmq_msg_data(&frame), data, size);
    return pskv_socket_send(source, &frame, more);
}

bool pskv_socket_set(pskv_watched *source, int option, int value)
{
    return zmq_setsockopt(source->socket, option, &value, sizeof value) == 0;
}

static bool attach(pskv_watched *source, int (*call)(void *, const char *), const char *endpoint)
{
    pskv_watched_touch(source);
    int result, interruptions = 0;
    while ((result = call(source->socket, endpoint)) != 0 && again(&interruptions))
        continue;
    return result == 0;
}

bool pskv_socket_bind(pskv_watched *source, const char *endpoint)
{
    return attach(source, zmq_bind, endpoint);
}

bool pskv_socket_connect(pskv_watched *source, const char *endpoint)
{
    return attach(source, zmq_connect, endpoint);
}

bool pskv_socket_limit(pskv_watched *source)
{
    int64_t frame_bytes = PSKV_MAX_PAYLOAD_BYTES;
    /* TCP's keep-alive finds an idle connection that a firewall has forgotten. Unlike ZeroMQ's
     * heartbeats, it is answered by a peer that is not reading. Handshakes have our own timers. */
    return zmq_setsockopt(source->socket, ZMQ_MAXMSGSIZE, &frame_bytes, sizeof frame_bytes) == 0 &&
           pskv_socket_set(source, ZMQ_RCVHWM, RECEIVE_QUEUE_MESSAGES) &&
           pskv_socket_set(source, ZMQ_HANDSHAKE_IVL, 0) &&
           pskv_socket_set(source, ZMQ_TCP_KEEPALIVE, 1) &&
           pskv_socket_set(source, ZMQ_TCP_KEEPALIVE_IDLE, 30) &&
           pskv_socket_set(source, ZMQ_TCP_KEEPALIVE_INTVL, 10) &&
           pskv_socket_set(source, ZMQ_TCP_KEEPALIVE_CNT, 6);
}

bool pskv_socket_monitor(pskv_watched *source, int events, uint64_t serial, pskv_watched *monitor,
                         bool (*read)(void *))
{
    char endpoint[48];
    snprintf(endpoint, sizeof endpoint, "inproc://monitor-%" PRIu64, serial);
    if (!pskv_watched_open(monitor, source->poller, ZMQ_PAIR, read, source->owner))
        return false;
    int result, interruptions = 0;
    while ((result = zmq_socket_monitor(source->socket, endpoint, events)) != 0 &&
           again(&interruptions))
        continue;
    return result == 0 && pskv_socket_connect(monitor, endpoint);
}

bool pskv_socket_next_event(pskv_watched *monitor, int *event, int *value)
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

void pskv_socket_close(pskv_watched *source, pskv_watched *monitor)
{
    /* First, as an event with no reader would block ZeroMQ's I/O thread for good. */
    if (source->socket)
        zmq_socket_monitor(source->socket, NULL, 0);
    pskv_watched_close(source);
    pskv_watched_close(monitor);
}
