#include "common/net/net.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/net/bundle.h"
#include "common/net/dialer.h"
#include "common/net/listener.h"
#include "common/net/session/pipeline.h"

/* A busy socket is read this often before quiet ones and the timers are looked at again. */
#define READS_PER_LOOK 32
/* Inside the net, each further stripe of a dialled peer is numbered this much higher. */
#define STRIPE_STEP (PSKV_ACCEPTED_PEERS / PSKV_MAX_CONNECTIONS)

struct pskv_net {
    pskv_transport transport;
    pid_t process;
    pskv_listener *listener;
    pskv_dialer **dialers; /* the stripes of peer 1 first */
    size_t num_dialers, dialer_capacity;
    pskv_bundles bundles;
    bool looked; /* the poller has looked for readable sockets since the last idle return */
    unsigned reads;
    const pskv_error *last_error; /* of the last event, which the caller borrows */
};

static size_t num_stripes(const pskv_net *net)
{
    return (size_t)net->transport.config.connections;
}

/* NULL unless the peer is dialled. In the array, a bundle's other dialers follow its first. */
static pskv_dialer **dialer_of(const pskv_net *net, uint64_t peer)
{
    uint64_t first = peer % STRIPE_STEP, stripe = peer / STRIPE_STEP;
    if (first == 0 || first * num_stripes(net) > net->num_dialers || stripe >= num_stripes(net))
        return NULL;
    return &net->dialers[(first - 1) * num_stripes(net) + stripe];
}

static pskv_session *find(const void *context, uint64_t peer)
{
    const pskv_net *net = context;
    if (dialer_of(net, peer))
        return pskv_dialer_session(*dialer_of(net, peer));
    return net->listener ? pskv_listener_find(net->listener, peer) : NULL;
}

static void end_stripe(void *net, uint64_t peer)
{
    pskv_net_reset(net, peer);
}

pskv_status pskv_net_create(const pskv_net_config *config, pskv_net **net, pskv_error *error)
{
    pskv_net *new = pskv_memory_new(1, sizeof *new);
    new->process = getpid();
    new->bundles = (pskv_bundles){.net = new, .find = find, .end = end_stripe};
    pskv_status status = pskv_transport_init(&new->transport, config, error);
    if (status == PSKV_OK)
        *net = new;
    else
        pskv_net_destroy(new, 0);
    return status;
}

static void collect_records(pskv_net *net)
{
    pskv_error error;
    for (pskv_session *failed; (failed = pskv_pipeline_collect(&net->transport, &error));) {
        if (pskv_session_is_dialled(failed))
            pskv_dialer_fail(*dialer_of(net, failed->peer), &error);
        else
            pskv_listener_fail(net->listener, failed, &error);
    }
}

/* Reads one message, or makes room for one; false if no socket has any. */
static bool serve(pskv_net *net)
{
    bool served =
        pskv_pipeline_wait_if_full(&net->transport) || pskv_poller_serve(&net->transport.poller);
    collect_records(net);
    return served;
}

static bool flush(pskv_net *net)
{
    bool flushed = !net->listener || pskv_listener_flush(net->listener);
    for (size_t i = 0; i < net->num_dialers; i++)
        flushed &= pskv_session_flush(pskv_dialer_session(net->dialers[i]));
    return flushed;
}

/* ZeroMQ's own lingering waits in full for a peer that has died, and stops short of the last
 * bytes for one that is slow. Reading goes on meanwhile, as the peer may be lingering too. */
static void linger(pskv_net *net, int linger_ms)
{
    uint64_t deadline_us = pskv_clock_us() + (uint64_t)linger_ms * PSKV_MS;
    pskv_poller_watch(&net->transport.poller, -1);
    while (!flush(net) && pskv_clock_us() < deadline_us) {
        pskv_poller_wait(&net->transport.poller, 1);
        for (int i = 0; i < READS_PER_LOOK && serve(net); i++)
            pskv_transport_drop_events(&net->transport);
    }
}

void pskv_net_destroy(pskv_net *net, int linger_ms)
{
    /* In a forked child ZeroMQ's threads are missing, and the connections are the parent's. */
    if (!net || net->process != getpid())
        return;
    if (linger_ms > 0)
        linger(net, linger_ms);
    for (size_t i = 0; i < net->num_dialers; i++)
        pskv_dialer_close(net->dialers[i]);
    free(net->dialers);
    pskv_bundles_clear(&net->bundles);
    pskv_listener_close(net->listener);
    pskv_pipeline_stop(&net->transport);
    pskv_transport_clear(&net->transport);
    free((void *)net->last_error);
    free(net);
}

pskv_status pskv_net_listen(pskv_net *net, const char *host, uint16_t first_port,
                            uint16_t last_port, uint16_t *port, pskv_error *error)
{
    PSKV_ASSERT(!net->listener);
    pskv_status status = pskv_listener_open(&net->transport, host && host[0] ? host : NULL,
                                            first_port, last_port, &net->listener, error);
    if (status == PSKV_OK && port)
        *port = pskv_listener_port(net->listener);
    return status;
}

uint64_t pskv_net_dial(pskv_net *net, const char *host, uint16_t port)
{
    size_t stripes = num_stripes(net);
    uint64_t peer = net->num_dialers / stripes + 1;
    net->dialers =
        pskv_memory_grow(net->dialers, &net->dialer_capacity, peer * stripes, sizeof(void *));
    for (size_t i = 0; i < stripes; i++)
        net->dialers[net->num_dialers++] =
            pskv_dialer_open(&net->transport, peer + i * STRIPE_STEP, i == 0 ? host : NULL, port);
    return peer;
}

void pskv_net_redial(pskv_net *net, uint64_t peer, const char *host, uint16_t port)
{
    PSKV_ASSERT(dialer_of(net, peer));
    pskv_dialer_aim(*dialer_of(net, peer), host, port);
}

void pskv_net_reset(pskv_net *net, uint64_t peer)
{
    pskv_session *session = find(net, peer);
    if (!session || !pskv_session_is_up(session))
        return;
    if (dialer_of(net, peer)) {
        pskv_dialer_retry(*dialer_of(net, peer));
    } else {
        pskv_descriptor_sever(&session->connection);
        pskv_session_end(session);
    }
}

void pskv_net_send(pskv_net *net, uint64_t peer, pskv_message *message)
{
    pskv_session_send(pskv_bundles_route(&net->bundles, peer, message), message);
}

static void run_timers(pskv_net *net)
{
    if (net->transport.deadline_us == PSKV_NEVER)
        return;
    uint64_t now_us = pskv_clock_us();
    if (now_us < net->transport.deadline_us)
        return;
    net->transport.deadline_us = PSKV_NEVER;
    for (size_t i = 0; i < net->num_dialers; i++)
        pskv_dialer_run_timers(net->dialers[i], now_us);
    if (net->listener)
        pskv_listener_run_timers(net->listener, now_us);
}

/* Does one piece of work; false if there is none. */
static bool advance(pskv_net *net)
{
    if (net->reads < READS_PER_LOOK && serve(net)) {
        net->reads++;
        return true;
    }
    bool must_look = !net->looked || net->reads == READS_PER_LOOK;
    if (must_look)
        pskv_poller_look(&net->transport.poller);
    run_timers(net);
    net->reads = 0;
    net->looked = must_look || net->transport.num_events > 0;
    return net->looked;
}

/* Dials a bundle's other stripes when its first comes up, and hangs them up when it goes down. */
static void lead_stripes(pskv_net *net, const pskv_net_event *event)
{
    pskv_dialer **stripes = event->peer < STRIPE_STEP ? dialer_of(net, event->peer) : NULL;
    const pskv_session *first = stripes ? pskv_dialer_session(stripes[0]) : NULL;
    for (size_t i = 1; first && i < num_stripes(net); i++) {
        if (event->type == PSKV_NET_DOWN)
            pskv_dialer_aim(stripes[i], NULL, 0);
        else if (event->type == PSKV_NET_UP && pskv_session_is_up(first) && i < first->stripe.count)
            pskv_dialer_follow(stripes[i], stripes[0], i);
    }
}

bool pskv_net_next(pskv_net *net, pskv_net_event *event)
{
    collect_records(net);
    while (!pskv_bundles_next(&net->bundles, event)) {
        while (!pskv_transport_take_event(&net->transport, event))
            if (!advance(net))
                return false;
        lead_stripes(net, event);
        if (pskv_bundles_take(&net->bundles, event))
            break;
    }
    if (dialer_of(net, event->peer))
        event->peer %= STRIPE_STEP;
    free((void *)net->last_error);
    net->last_error = event->error;
    return true;
}

void pskv_net_wait(pskv_net *net, int timeout_ms)
{
    if (net->transport.num_events > 0 || net->bundles.latest) {
        timeout_ms = 0;
    } else if (net->transport.deadline_us != PSKV_NEVER) {
        uint64_t now_us = pskv_clock_us(),
                 deadline_us = PSKV_MAX(net->transport.deadline_us, now_us);
        uint64_t left_ms = (deadline_us - now_us + PSKV_MS - 1) / PSKV_MS;
        if (timeout_ms < 0 || left_ms < (uint64_t)timeout_ms)
            timeout_ms = (int)left_ms;
    }
    pskv_poller_wait(&net->transport.poller, timeout_ms);
    net->looked = true;
}

void pskv_net_stay_awake(pskv_net *net)
{
    net->transport.poller.spins = true;
}

void pskv_net_wake(pskv_net *net)
{
    pskv_poller_wake(&net->transport.poller);
}

void pskv_net_watch(pskv_net *net, int descriptor)
{
    pskv_poller_watch(&net->transport.poller, descriptor);
}

bool pskv_net_peer(const pskv_net *net, uint64_t peer, pskv_net_peer_info *info)
{
    const pskv_session *session = find(net, peer);
    if (session)
        *info = session->info;
    pskv_dialer **stripes = dialer_of(net, peer);
    for (size_t i = 1; stripes && i < num_stripes(net) && !info->trouble[0]; i++)
        memcpy(info->trouble, pskv_dialer_session(stripes[i])->info.trouble, sizeof info->trouble);
    return session != NULL;
}

pskv_net_counters pskv_net_count(const pskv_net *net)
{
    return net->transport.counters;
}
