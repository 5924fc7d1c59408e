#include "common/net/dialer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/net/name_lookup.h"
#include "common/net/session/zap.h"

#define FIRST_PAUSE_US (10 * PSKV_MS)
#define LAST_PAUSE_US (100 * PSKV_MS)
#define REFUSED_PAUSE_US PSKV_SECOND
/* The wait for TCP to connect: short at first, to get past a dead address, then longer. */
#define FIRST_PATIENCE_US PSKV_SECOND
#define LAST_PATIENCE_US (4 * PSKV_SECOND)
#define RESOLVE_EVERY_US PSKV_SECOND
/* How long an attempt waits for a look-up, if it has addresses from an earlier one. */
#define LOOKUP_PATIENCE_US (100 * PSKV_MS)
#define MAX_FORK_RETRIES 3
/* Turning reconnection off instead would make ZeroMQ discard what has arrived. */
#define NEVER_RECONNECT_MS (1 << 29)

#define EVENTS                                                                                     \
    (ZMQ_EVENT_CONNECTED | ZMQ_EVENT_CONNECT_DELAYED | ZMQ_EVENT_CONNECT_RETRIED |                 \
     ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH)

typedef enum dialer_state {
    PAUSED,
    CONNECTING,
    CONNECTED,
    DRAINING /* disconnected, perhaps with messages still to be read */
} dialer_state;

struct pskv_dialer {
    pskv_transport *transport;
    char *host; /* NULL while it is idle */
    uint16_t port;
    pskv_addresses addresses;
    pskv_name_lookup *lookup; /* of `host`, or NULL */
    size_t current;           /* the index of the address in use, or to try next */
    uint64_t lookup_started_us, resolve_after_us, pause_us, patience_us;

    dialer_state state;
    uint64_t deadline_us, connected_us;
    bool routed;    /* this host had a route for the attempt */
    uint64_t forks; /* of the process, when the attempt began */
    unsigned fork_retries;
    uint64_t affinity; /* one of ZeroMQ's threads, so that a connection's events come in order */
    pskv_polled dealer, monitor;
    pskv_session session;
};

static void set_deadline(pskv_dialer *dialer, uint64_t time_us)
{
    dialer->deadline_us = time_us;
    pskv_transport_schedule(dialer->transport, time_us);
}

static pskv_phrase target_of(const pskv_dialer *dialer)
{
    return pskv_phrase_endpoint(dialer->host, dialer->port);
}

static void note_trouble(pskv_dialer *dialer, const char *trouble)
{
    pskv_net_peer_info *info = &dialer->session.info;
    if (strncmp(info->trouble, trouble, sizeof info->trouble - 1) != 0)
        pskv_log_write(&dialer->transport->config.log, PSKV_LOG_DEBUG, "connecting to %s: %s",
                       target_of(dialer).text, trouble);
    pskv_text_copy(info->trouble, sizeof info->trouble, trouble);
}

static void hang_up(pskv_dialer *dialer)
{
    pskv_session_end(&dialer->session);
    pskv_descriptor_sever(&dialer->session.connection);
    pskv_descriptor_forget(&dialer->session.connection);
    pskv_socket_close(&dialer->dealer, &dialer->monitor);
    dialer->state = PAUSED;
}

/* The first retry is at once, and so is the move to another address. */
void pskv_dialer_retry(pskv_dialer *dialer)
{
    uint64_t now_us = pskv_clock_us();
    bool was_up = pskv_session_is_up(&dialer->session);
    hang_up(dialer);
    if (!was_up && ++dialer->current < dialer->addresses.count) {
        set_deadline(dialer, now_us);
        return;
    }
    if (!was_up)
        dialer->current = 0;
    else if (now_us - dialer->connected_us > LAST_PAUSE_US)
        dialer->pause_us = 0;
    set_deadline(dialer, now_us + dialer->pause_us);
    dialer->pause_us = PSKV_MIN(PSKV_MAX(2 * dialer->pause_us, FIRST_PAUSE_US), LAST_PAUSE_US);
}

static void fail(pskv_dialer *dialer, const char *trouble)
{
    if (!pskv_session_is_up(&dialer->session))
        note_trouble(dialer, trouble);
    pskv_dialer_retry(dialer);
}

static void on_refused(pskv_dialer *dialer, const char *reason)
{
    pskv_error error;
    pskv_fail(&error, PSKV_ERR_REFUSED, "%s refused the connection: %s", target_of(dialer).text,
              reason);
    pskv_transport_refuse(dialer->transport, dialer->session.peer, &error);
    fail(dialer, reason);
    set_deadline(dialer, pskv_clock_us() + REFUSED_PAUSE_US);
}

void pskv_dialer_fail(pskv_dialer *dialer, const pskv_error *error)
{
    if (error->status == PSKV_ERR_REFUSED) {
        on_refused(dialer, error->message);
        return;
    }
    /* A new connection may mend this, so the caller is not told that it was refused. */
    if (error->status == PSKV_ERR_DATA) {
        dialer->transport->counters.refused++;
        if (strcmp(dialer->session.info.trouble, error->message) != 0)
            pskv_log_write(&dialer->transport->config.log, PSKV_LOG_WARNING,
                           "refused a message from %s: %s", target_of(dialer).text, error->message);
    }
    fail(dialer, error->message);
}

static bool read_message(void *owner)
{
    pskv_dialer *dialer = owner;
    pskv_session *session = &dialer->session;
    pskv_frames frames;
    if (!pskv_socket_receive(&dialer->dealer, &frames)) {
        if (dialer->state == DRAINING && !pskv_session_has_incoming(session))
            fail(dialer, "the connection was closed in the handshake: is that port pskv's?");
        return false;
    }
    pskv_error error;
    bool was_up = pskv_session_is_up(session);
    pskv_status status =
        dialer->state == CONNECTING
            ? pskv_fail(&error, PSKV_ERR_DATA, "the peer spoke before it was greeted")
            : pskv_session_receive(session, frames.frame, frames.count, &error);
    pskv_frames_close(&frames);
    if (status != PSKV_OK) {
        pskv_dialer_fail(dialer, &error);
    } else if (!was_up && pskv_session_is_up(session)) {
        dialer->deadline_us = PSKV_NEVER;
        dialer->patience_us = FIRST_PATIENCE_US;
        dialer->fork_retries = 0;
        session->info.trouble[0] = '\0';
    }
    if (dialer->state == DRAINING)
        pskv_polled_insist(&dialer->dealer);
    return true;
}

static void on_connected(pskv_dialer *dialer, int number)
{
    pskv_session *session = &dialer->session;
    pskv_descriptor descriptor = pskv_descriptor_identify(number);
    pskv_endpoint local, remote;
    dialer->state = CONNECTED;
    dialer->connected_us = pskv_clock_us();
    set_deadline(dialer, pskv_transport_handshake_deadline(dialer->transport));
    /* The connection may have ended already, and its number be that of some other socket. If that
     * one leads to the same port, a disconnection event is waiting, and clears this again. */
    if (pskv_endpoint_local(number, &local) && pskv_endpoint_remote(number, &remote) &&
        remote.port == dialer->port) {
        session->connection = descriptor;
        pskv_descriptor_register(&session->connection);
        pskv_text_copy(session->info.local_address, PSKV_ADDRESS_BYTES, local.address);
    }
    pskv_error error;
    if (pskv_session_start(session, &error) != PSKV_OK && error.status != PSKV_ERR_NETWORK)
        pskv_dialer_fail(dialer, &error);
}

static void on_disconnected(pskv_dialer *dialer)
{
    pskv_descriptor_forget(&dialer->session.connection);
    dialer->state = DRAINING;
    pskv_polled_insist(&dialer->dealer);
}

static bool handle_event(pskv_dialer *dialer)
{
    int event, value;
    if (!dialer->monitor.socket || !pskv_socket_next_event(&dialer->monitor, &event, &value))
        return false;
    if (event == ZMQ_EVENT_CONNECT_DELAYED) {
        dialer->routed = true;
    } else if (event == ZMQ_EVENT_CONNECTED) {
        on_connected(dialer, value);
    } else if (event == ZMQ_EVENT_DISCONNECTED) {
        on_disconnected(dialer);
    } else if (event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH) {
        pskv_descriptor_forget(&dialer->session.connection);
        on_refused(dialer, pskv_zap_explain(dialer->transport, value));
    } else if (dialer->state == CONNECTING) {
        fail(dialer, dialer->routed ? "connection refused, or the host is unreachable"
                                    : "there is no route to that address");
    }
    return true;
}

static bool read_events(void *owner)
{
    pskv_dialer *dialer = owner;
    bool was_connecting = dialer->state == CONNECTING;
    while (handle_event(dialer))
        continue;
    /* A child forked before the descriptor was on the list would hold this connection open. */
    if (was_connecting && dialer->state == CONNECTED &&
        pskv_descriptor_count_forks() != dialer->forks &&
        dialer->fork_retries++ < MAX_FORK_RETRIES) {
        hang_up(dialer);
        set_deadline(dialer, 0);
    }
    return false;
}

static void finish_lookup(pskv_dialer *dialer, uint64_t now_us)
{
    if (dialer->lookup->error.status == PSKV_OK)
        dialer->addresses = dialer->lookup->addresses;
    else
        note_trouble(dialer, dialer->lookup->error.message);
    pskv_name_lookup_free(dialer->lookup);
    dialer->lookup = NULL;
    dialer->resolve_after_us = now_us + RESOLVE_EVERY_US;
}

/* Returns the time at which to try for addresses again, or 0 if there is one to dial now. Names
 * come and go with a cluster's pods, so each pass over the addresses asks again; but not too often,
 * and a look-up that fails or is slow leaves the addresses that are known. */
static uint64_t find_addresses(pskv_dialer *dialer, uint64_t now_us)
{
    bool just_lost = dialer->connected_us && dialer->pause_us < LAST_PAUSE_US;
    if (dialer->current > 0 || just_lost)
        return 0;
    if (!dialer->lookup && now_us >= dialer->resolve_after_us) {
        dialer->lookup = pskv_name_lookup_start(dialer->host);
        dialer->lookup_started_us = now_us;
    }
    if (dialer->lookup && dialer->lookup->done)
        finish_lookup(dialer, now_us);
    if (!dialer->lookup)
        return dialer->addresses.count > 0 ? 0 : dialer->resolve_after_us;
    uint64_t waited_us = now_us - dialer->lookup_started_us;
    if (waited_us >= LOOKUP_PATIENCE_US && dialer->addresses.count > 0)
        return 0;
    if (waited_us >= FIRST_PATIENCE_US)
        note_trouble(dialer, "the name service has not answered: repair it, or give an address");
    return now_us + PSKV_MIN(PSKV_MS + waited_us / 4, LAST_PAUSE_US);
}

static bool connect_to(pskv_dialer *dialer, const char *address)
{
    pskv_transport *transport = dialer->transport;
    pskv_polled *dealer = &dialer->dealer;
    char endpoint[sizeof(pskv_phrase) + 8];
    snprintf(endpoint, sizeof endpoint, "tcp://%s",
             pskv_phrase_endpoint(address, dialer->port).text);
    return pskv_polled_open(dealer, &transport->poller, ZMQ_DEALER, read_message, dialer) &&
           pskv_socket_limit(dealer) && pskv_zap_present(transport, dealer) &&
           pskv_socket_set_bytes(dealer, ZMQ_AFFINITY, &dialer->affinity, sizeof(uint64_t)) &&
           pskv_socket_set(dealer, ZMQ_IPV6, strchr(address, ':') != NULL) &&
           pskv_socket_set(dealer, ZMQ_RECONNECT_IVL, NEVER_RECONNECT_MS) &&
           pskv_socket_monitor(dealer, EVENTS, ++transport->monitors, &dialer->monitor,
                               read_events) &&
           pskv_socket_connect(dealer, endpoint);
}

static void attempt(pskv_dialer *dialer, uint64_t now_us)
{
    uint64_t later_us = find_addresses(dialer, now_us);
    if (later_us) {
        set_deadline(dialer, later_us);
        return;
    }
    const char *address = dialer->addresses.text[dialer->current];
    pskv_net_peer_info *info = &dialer->session.info;
    pskv_text_copy(info->address, sizeof info->address, address);
    info->encrypted = info->same_host = info->shared_memory = false;
    dialer->state = CONNECTING;
    dialer->routed = false;
    dialer->forks = pskv_descriptor_count_forks();
    uint64_t limit_us = pskv_transport_handshake_deadline(dialer->transport);
    set_deadline(dialer, PSKV_MIN(limit_us, pskv_clock_us() + dialer->patience_us));
    if (!connect_to(dialer, address)) {
        pskv_error error;
        pskv_fail(&error, PSKV_ERR_SYSTEM, "cannot open a connection: %s", zmq_strerror(errno));
        fail(dialer, error.message);
    }
}

void pskv_dialer_run_timers(pskv_dialer *dialer, uint64_t now_us)
{
    if (dialer->deadline_us <= now_us)
        read_events(dialer);
    if (dialer->deadline_us > now_us) {
        pskv_transport_schedule(dialer->transport, dialer->deadline_us);
    } else if (dialer->state == PAUSED) {
        attempt(dialer, now_us);
    } else if (dialer->state == CONNECTING) {
        if (dialer->current + 1 == dialer->addresses.count)
            dialer->patience_us = PSKV_MIN(2 * dialer->patience_us, LAST_PATIENCE_US);
        fail(dialer, "no answer: the host is down, or a firewall drops packets for that port");
    } else {
        fail(dialer, "the port accepts connections, but the handshake timed out");
    }
}

void pskv_dialer_aim(pskv_dialer *dialer, const char *host, uint16_t port)
{
    hang_up(dialer);
    /* A look-up of the same name goes on, or stuck ones would pile up. */
    if (dialer->lookup && (!host || strcmp(host, dialer->host) != 0)) {
        pskv_name_lookup_free(dialer->lookup);
        dialer->lookup = NULL;
    }
    free(dialer->host);
    dialer->host = host ? pskv_memory_string(host) : NULL;
    dialer->port = port;
    dialer->addresses.count = dialer->current = 0;
    dialer->resolve_after_us = dialer->pause_us = dialer->connected_us = 0;
    dialer->patience_us = FIRST_PATIENCE_US;
    dialer->fork_retries = 0;
    dialer->session.info = (pskv_net_peer_info){0};
    set_deadline(dialer, host ? 0 : PSKV_NEVER);
}

void pskv_dialer_follow(pskv_dialer *dialer, const pskv_dialer *first, size_t index)
{
    pskv_dialer_aim(dialer, first->session.info.address, first->port);
    dialer->session.stripe = first->session.stripe;
    dialer->session.stripe.index = (uint8_t)index;
}

pskv_dialer *pskv_dialer_open(pskv_transport *transport, uint64_t peer, const char *host,
                              uint16_t port)
{
    pskv_dialer *dialer = pskv_memory_new(1, sizeof *dialer);
    dialer->transport = transport;
    dialer->affinity = UINT64_C(1)
                       << transport->dialers++ % PSKV_MAX(transport->config.io_threads, 1);
    dialer->session =
        (pskv_session){.transport = transport, .polled = &dialer->dealer, .peer = peer};
    pskv_dialer_aim(dialer, host, port);
    return dialer;
}

void pskv_dialer_close(pskv_dialer *dialer)
{
    pskv_dialer_aim(dialer, NULL, 0);
    free(dialer);
}

pskv_session *pskv_dialer_session(pskv_dialer *dialer)
{
    return &dialer->session;
}
