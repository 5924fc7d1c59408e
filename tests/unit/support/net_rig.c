#include "tests/unit/support/net_rig.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"

static rig_side sides[16];
static rig_proxy proxies[2];
static size_t num_sides, num_proxies;

rig_side *rig_new(pskv_net_config config)
{
    PSKV_ASSERT(num_sides < PSKV_COUNT(sides));
    rig_side *side = &sides[num_sides++];
    *side = (rig_side){0};
    STAILQ_INIT(&side->inbox);
    if (!config.protocol)
        config.protocol = PSKV_PROTOCOL;
    CU_ASSERT_FATAL(pskv_net_create(&config, &side->net, NULL) == PSKV_OK);
    return side;
}

rig_side *rig_listen(pskv_net_config config)
{
    rig_side *side = rig_new(config);
    CU_ASSERT_FATAL(pskv_net_listen(side->net, "127.0.0.1", 0, 0, &side->port, NULL) == PSKV_OK);
    return side;
}

rig_side *rig_dial(pskv_net_config config, uint16_t port)
{
    rig_side *side = rig_new(config);
    CU_ASSERT_EQUAL(pskv_net_dial(side->net, "127.0.0.1", port), 1);
    return side;
}

rig_side *rig_join(pskv_net_config config, rig_side *listener, uint16_t port)
{
    size_t ups = listener->ups;
    rig_side *side = rig_dial(config, port);
    RIG_UNTIL(side->ups == 1 && listener->ups == ups + 1);
    return side;
}

void rig_destroy(rig_side *side, int linger_ms)
{
    pskv_net_destroy(side->net, linger_ms);
    side->net = NULL;
}

void rig_drop_latest(void)
{
    rig_side *side = &sides[--num_sides];
    rig_destroy(side, 0);
    pskv_messages_clear(&side->inbox);
}

void rig_finish(void)
{
    while (num_sides)
        rig_drop_latest();
    while (num_proxies) {
        rig_proxy *proxy = &proxies[--num_proxies];
        rig_proxy_cut(proxy);
        close(proxy->listening);
        free(proxy->streams[0].bytes);
        free(proxy->streams[1].bytes);
    }
}

static bool pump_side(rig_side *side)
{
    bool busy = false;
    for (pskv_net_event event; side->net && !side->frozen && pskv_net_next(side->net, &event);) {
        busy = true;
        if (event.type == PSKV_NET_UP) {
            side->ups++;
            side->peer = event.peer;
        } else if (event.type == PSKV_NET_MESSAGE) {
            CU_ASSERT(event.message->peer == event.peer && side->ups > side->downs);
            side->received++;
            STAILQ_INSERT_TAIL(&side->inbox, event.message, link);
        } else if (event.type == PSKV_NET_DOWN) {
            CU_ASSERT(++side->downs <= side->ups);
            side->received_at_down = side->received;
        } else {
            CU_ASSERT(event.error->status == PSKV_ERR_REFUSED && !event.peer == !!side->port);
            CU_ASSERT(!strstr(event.error->message, RIG_SECRET));
            if (side->refusals++ == 0)
                side->first_refusal = *event.error;
            side->refusal = *event.error;
        }
    }
    return busy;
}

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int rig_tcp_listen(int backlog, uint16_t *port)
{
    struct sockaddr_in address = loopback(0);
    socklen_t size = sizeof address;
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    PSKV_ASSERT(descriptor >= 0 && bind(descriptor, (struct sockaddr *)&address, size) == 0);
    PSKV_ASSERT(backlog < 0 || listen(descriptor, backlog) == 0);
    PSKV_ASSERT(getsockname(descriptor, (struct sockaddr *)&address, &size) == 0);
    *port = ntohs(address.sin_port);
    return descriptor;
}

int rig_tcp_connect(uint16_t port)
{
    struct sockaddr_in address = loopback(port);
    int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    PSKV_ASSERT(descriptor >= 0);
    if (connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

bool rig_tcp_is_closed(int descriptor)
{
    char bytes[256];
    ssize_t size = recv(descriptor, bytes, sizeof bytes, MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno != EAGAIN);
}

rig_proxy *rig_proxy_new(uint16_t target)
{
    PSKV_ASSERT(num_proxies < PSKV_COUNT(proxies));
    rig_proxy *proxy = &proxies[num_proxies++];
    *proxy = (rig_proxy){.target = target, .ends = {-1, -1}};
    proxy->listening = rig_tcp_listen(16, &proxy->port);
    return proxy;
}

void rig_proxy_cut(rig_proxy *proxy)
{
    for (int i = 0; i < 2; i++) {
        if (proxy->ends[i] >= 0)
            close(proxy->ends[i]);
        proxy->ends[i] = -1;
    }
}

void rig_stream_append(rig_stream *stream, const void *bytes, size_t size)
{
    pskv_buffer *copy = pskv_buffer_copy(bytes, size);
    stream->bytes = pskv_memory_grow(stream->bytes, &stream->capacity, stream->size + size, 1);
    memcpy(stream->bytes + stream->size, copy->data, size);
    stream->size += size;
    pskv_buffer_unref(copy);
}

static bool accept_next(rig_proxy *proxy)
{
    proxy->ends[0] = accept(proxy->listening, NULL, NULL);
    if (proxy->ends[0] < 0)
        return false;
    proxy->accepted++;
    proxy->ends[1] = proxy->target ? rig_tcp_connect(proxy->target) : -1;
    if (proxy->ends[1] < 0)
        rig_proxy_cut(proxy);
    for (int i = 0, on = 1; i < 2 && proxy->ends[i] >= 0; i++) {
        setsockopt(proxy->ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        proxy->streams[i].size = proxy->streams[i].forwarded = 0;
    }
    return true;
}

static bool relay(rig_proxy *proxy, int from)
{
    rig_stream *stream = &proxy->streams[from];
    uint8_t bytes[1 << 16];
    ssize_t got = recv(proxy->ends[from], bytes, sizeof bytes, MSG_DONTWAIT), put = 0;
    bool ended = got == 0 || (got < 0 && errno != EAGAIN);
    if (got > 0)
        rig_stream_append(stream, bytes, (size_t)got);
    if (stream->flip_at && stream->flip_at <= stream->size) {
        stream->bytes[stream->flip_at - 1] ^= 1;
        stream->flip_at = 0;
    }
    if (!stream->held && stream->forwarded < stream->size)
        put = send(proxy->ends[1 - from], stream->bytes + stream->forwarded,
                   stream->size - stream->forwarded, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (put > 0)
        stream->forwarded += (size_t)put;
    else if (ended)
        rig_proxy_cut(proxy);
    return got > 0 || put > 0;
}

static bool pump_proxy(rig_proxy *proxy)
{
    bool busy = proxy->ends[0] < 0 && accept_next(proxy);
    for (int from = 0; from < 2 && proxy->ends[0] >= 0; from++)
        busy |= relay(proxy, from);
    return busy;
}

void rig_pump(void)
{
    bool busy = false;
    for (size_t i = 0; i < num_sides; i++)
        busy |= pump_side(&sides[i]);
    for (size_t i = 0; i < num_proxies; i++)
        busy |= pump_proxy(&proxies[i]);
    if (!busy)
        usleep(100);
}

void rig_run_ms(uint64_t milliseconds)
{
    for (uint64_t end_us = pskv_clock_us() + milliseconds * PSKV_MS; pskv_clock_us() < end_us;)
        rig_pump();
}

static pskv_buffer *pattern(uint64_t seed, size_t size)
{
    pskv_buffer *buffer = pskv_buffer_new(size + sizeof(uint64_t));
    for (size_t i = 0; i < size; i += sizeof(uint64_t))
        *(uint64_t *)(buffer->data + i) = pskv_random_next(&seed);
    buffer->size = size;
    return buffer;
}

pskv_message *rig_message(uint64_t id, size_t payload_bytes, size_t parts)
{
    pskv_message *message = pskv_message_new(0, pskv_slice_of(pattern(~id, 24 + id % 7)), parts);
    pskv_buffer *payload = pattern(pskv_mix(id), payload_bytes);
    for (size_t i = 0; i < parts; i++) {
        size_t start = payload_bytes * i / parts, end = payload_bytes * (i + 1) / parts;
        pskv_message_add(
            message, (pskv_slice){pskv_buffer_ref(payload), payload->data + start, end - start});
    }
    pskv_buffer_unref(payload);
    return message;
}

static bool same(pskv_slice a, pskv_slice b)
{
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

bool rig_is_message(const pskv_message *message, uint64_t id, size_t payload_bytes)
{
    pskv_message *expected = rig_message(id, payload_bytes, 1);
    bool equal = message->num_parts == expected->num_parts &&
                 message->payload_bytes == payload_bytes &&
                 same(message->header, expected->header) &&
                 same(pskv_message_payload(message), pskv_message_payload(expected));
    pskv_message_free(expected);
    return equal;
}

void rig_send(rig_side *side, uint64_t id, size_t payload_bytes)
{
    pskv_net_send(side->net, side->peer, rig_message(id, payload_bytes, 1));
}

pskv_message *rig_take(rig_side *side)
{
    RIG_UNTIL(!STAILQ_EMPTY(&side->inbox));
    return pskv_messages_pop(&side->inbox);
}

void rig_expect(rig_side *side, uint64_t id, size_t payload_bytes)
{
    pskv_message *message = rig_take(side);
    CU_ASSERT(rig_is_message(message, id, payload_bytes));
    pskv_message_free(message);
}

pskv_net_peer_info rig_info(const rig_side *side, uint64_t peer)
{
    pskv_net_peer_info info = {0};
    CU_ASSERT(pskv_net_peer(side->net, peer, &info));
    return info;
}
