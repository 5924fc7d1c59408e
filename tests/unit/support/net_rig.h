/* Real nets on loopback, and a TCP proxy to put between them, all driven by the test's thread. */
#pragma once

#include <sys/types.h>

#include "common/base/clock.h"
#include "common/net/net.h"
#include "tests/unit/support/unit.h"

#define RIG_SECRET "0123456789abcdef0123456789abcdef"
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* A net, and what it has reported. */
typedef struct rig_side {
    pskv_net *net;
    uint16_t port;
    bool frozen;   /* it is not driven */
    uint64_t peer; /* of the latest UP */
    size_t ups, downs, refusals, received, received_at_down;
    pskv_messages inbox;
    pskv_error first_refusal, refusal; /* and the latest */
} rig_side;

typedef struct rig_stream {
    uint8_t *bytes; /* all that the present connection has carried */
    size_t size, capacity, forwarded;
    bool held;
    size_t flip_at; /* counted from 1; the byte is changed once */
} rig_stream;

/* Serves one connection at a time. */
typedef struct rig_proxy {
    uint16_t port, target; /* a target of 0 accepts and closes */
    int listening, ends[2];
    size_t accepted;
    rig_stream streams[2]; /* from the dialler, and from the listener */
} rig_proxy;

/* All of these last until rig_finish. A protocol of 0 is PSKV_PROTOCOL. */
rig_side *rig_new(pskv_net_config config);
rig_side *rig_listen(pskv_net_config config);
rig_side *rig_dial(pskv_net_config config, uint16_t port);
/* A dialler that is up at both ends, through `port`. */
rig_side *rig_join(pskv_net_config config, rig_side *listener, uint16_t port);
rig_proxy *rig_proxy_new(uint16_t target);
void rig_destroy(rig_side *side, int linger_ms);
/* Destroys the latest side, and makes its place free. */
void rig_drop_latest(void);
void rig_finish(void);

/* Drives everything once, and sleeps briefly if nothing happened. */
void rig_pump(void);
void rig_run_ms(uint64_t milliseconds);
#define RIG_UNTIL(condition)                                                                       \
    do {                                                                                           \
        uint64_t rig_end_us = pskv_clock_us() + 20 * PSKV_SECOND;                                  \
        while (!(condition) && pskv_clock_us() < rig_end_us)                                       \
            rig_pump();                                                                            \
        CU_ASSERT_FATAL(!!(condition));                                                            \
    } while (0)

/* A message whose every byte follows from `id`, with its payload in `parts` pieces. */
pskv_message *rig_message(uint64_t id, size_t payload_bytes, size_t parts);
bool rig_is_message(const pskv_message *message, uint64_t id, size_t payload_bytes);
/* To the latest peer. */
void rig_send(rig_side *side, uint64_t id, size_t payload_bytes);
/* The next message, which the caller frees. */
pskv_message *rig_take(rig_side *side);
void rig_expect(rig_side *side, uint64_t id, size_t payload_bytes);
pskv_net_peer_info rig_info(const rig_side *side, uint64_t peer);

void rig_proxy_cut(rig_proxy *proxy);
/* Adds bytes to what a stream has yet to forward. They may be its own. */
void rig_stream_append(rig_stream *stream, const void *bytes, size_t size);

/* Plain TCP sockets on 127.0.0.1. A negative backlog holds the port without listening. */
int rig_tcp_listen(int backlog, uint16_t *port);
int rig_tcp_connect(uint16_t port);
/* Whether the other end has closed; drops what it sent. */
bool rig_tcp_is_closed(int descriptor);
