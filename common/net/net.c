#include "common/net/net.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/memory.h"
#include "common/net/dialer.h"
#include "common/net/listener.h"

/* A busy socket is read this often before quiet ones and the timers are looked at again. */
#define READS_PER_LOOK 32

struct pskv_net {
    pskv_node node;
    pid_t process;
    pskv_listener *listener;
    pskv_dialer **dialers; /* peer 1 first */
    size_t num_dialers, dialer_capacity;
    bool looked; /* for readable sockets, since pskv_net_next last found nothing */
    unsigned reads;
    pskv_error *lent_error;
};

pskv_status pskv_net_create(const pskv_net_config *config, pskv_net **net, pskv_error *error)
{
    pskv_net *new = pskv_memory_new(1, sizeof *new);
    new->process = getpid();
    pskv_status status = pskv_node_init(&new->node, config, error);
    if (status == PSKV_OK)
        *net = new;
    else
        pskv_net_destroy(new, 0);
    return status;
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
    pskv_poller_watch(&net->node.poller, -1);
    while (!flush(net) && pskv_clock_us() < deadline_us) {
        pskv_poller_wait(&net->node.poller, 1);
        for (int i = 0; i < READS_PER_LOOK && pskv_poller_serve(&net->node.poller); i++)
            pskv_node_drop_notices(&net->node);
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
    pskv_listener_close(net->listener);
    pskv_node_clear(&net->node);
    free(net->lent_error);
    free(net);
}

pskv_status pskv_net_listen(pskv_net *net, const char *host, uint16_t first_port,
                            uint16_t last_port, uint16_t *port, pskv_error *error)
{
    PSKV_ASSERT(!net->listener);
    pskv_status status = pskv_listener_open(&net->node, host && host[0] ? host : NULL, first_port,
                                            last_port, &net->listener, error);
    if (status == PSKV_OK && port)
        *port = pskv_listener_port(net->listener);
    return status;
}

uint64_t pskv_net_dial(pskv_net *net, const char *host, uint16_t port)
{
    uint64_t peer = net->num_dialers + 1;
    net->dialers = pskv_memory_grow(net->dialers, &net->dialer_capacity, peer, sizeof(void *));
    net->dialers[net->num_dialers++] = pskv_dialer_open(&net->node, peer, host, port);
    return peer;
}

static bool is_dialled(const pskv_net *net, uint64_t peer)
{
    return peer >= 1 && peer <= net->num_dialers;
}

static pskv_session *find(const pskv_net *net, uint64_t peer)
{
    if (is_dialled(net, peer))
        return pskv_dialer_session(net->dialers[peer - 1]);
    return net->listener ? pskv_listener_find(net->listener, peer) : NULL;
}

void pskv_net_redial(pskv_net *net, uint64_t peer, const char *host, uint16_t port)
{
    PSKV_ASSERT(is_dialled(net, peer));
    pskv_dialer_aim(net->dialers[peer - 1], host, port);
}

void pskv_net_reset(pskv_net *net, uint64_t peer)
{
    pskv_session *session = find(net, peer);
    if (!session || !pskv_session_is_up(session))
        return;
    if (is_dialled(net, peer)) {
        pskv_dialer_reset(net->dialers[peer - 1]);
    } else {
        pskv_descriptor_sever(&session->connection);
        pskv_session_end(session);
    }
}

void pskv_net_send(pskv_net *net, uint64_t peer, pskv_message *message)
{
    pskv_session *session = find(net, peer);
    if (session)
        pskv_session_send(session, message);
    pskv_message_free(message);
}

static void run_timers(pskv_net *net)
{
    if (net->node.deadline_us == PSKV_NEVER)
        return;
    uint64_t now_us = pskv_clock_us();
    if (now_us < net->node.deadline_us)
        return;
    net->node.deadline_us = PSKV_NEVER;
    for (size_t i = 0; i < net->num_dialers; i++)
        pskv_dialer_run_timers(net->dialers[i], now_us);
    if (net->listener)
        pskv_listener_run_timers(net->listener, now_us);
}

/* Does one piece of work; false if there is none. */
static bool advance(pskv_net *net)
{
    if (net->reads < READS_PER_LOOK && pskv_poller_serve(&net->node.poller)) {
        net->reads++;
        return true;
    }
    bool must_look = !net->looked || net->reads == READS_PER_LOOK;
    if (must_look)
        pskv_poller_look(&net->node.poller);
    run_timers(net);
    net->reads = 0;
    net->looked = must_look || net->node.num_notices > 0;
    return net->looked;
}

bool pskv_net_next(pskv_net *net, pskv_net_event *event)
{
    pskv_notice notice;
    while (!pskv_node_take_notice(&net->node, &notice))
        if (!advance(net))
            return false;
    free(net->lent_error);
    net->lent_error = notice.error;
    /* Nothing is read while notices wait, so a session that is up now is the one that this tells
     * of, and not a later one. */
    pskv_session *session = notice.type == PSKV_NET_UP ? find(net, notice.peer) : NULL;
    if (session)
        session->writable = pskv_session_is_up(session);
    *event = (pskv_net_event){notice.type, notice.peer, notice.message, notice.error};
    return true;
}

void pskv_net_wait(pskv_net *net, int timeout_ms)
{
    if (net->node.num_notices > 0) {
        timeout_ms = 0;
    } else if (net->node.deadline_us != PSKV_NEVER) {
        uint64_t now_us = pskv_clock_us(), deadline_us = PSKV_MAX(net->node.deadline_us, now_us);
        uint64_t left_ms = (deadline_us - now_us + PSKV_MS - 1) / PSKV_MS;
        if (timeout_ms < 0 || left_ms < (uint64_t)timeout_ms)
            timeout_ms = (int)left_ms;
    }
    pskv_poller_wait(&net->node.poller, timeout_ms);
    net->looked = true;
}

void pskv_net_wake(pskv_net *net)
{
    pskv_poller_wake(&net->node.poller);
}

void pskv_net_watch(pskv_net *net, int descriptor)
{
    pskv_poller_watch(&net->node.poller, descriptor);
}

bool pskv_net_peer(const pskv_net *net, uint64_t peer, pskv_net_peer_info *info)
{
    const pskv_session *session = find(net, peer);
    if (session)
        *info = session->info;
    return session != NULL;
}

pskv_net_counters pskv_net_count(const pskv_net *net)
{
    return net->node.counters;
}
