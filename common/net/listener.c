/* A ROUTER names its peers by route, and its monitor names them by descriptor. The two are joined
 * when a route's first message arrives: the monitor is read to its end, so that it has told of
 * every earlier holder of the descriptor, and the descriptor's next disconnection is the route's.
 * If the route was already dead by then the join may be wrong, but such a session never comes up,
 * since that takes an answer to our own greeting.
 *
 * The thread that accepts a connection hands it to another, and only then tells the monitor. So all
 * else about a connection may come before the word that it was accepted. */
#include "common/net/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/memory.h"
#include "common/net/port.h"
#include "common/net/session/zap.h"

#define EVENTS                                                                                     \
    (ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_ACCEPT_FAILED | ZMQ_EVENT_DISCONNECTED |                       \
     ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL |                        \
     ZMQ_EVENT_HANDSHAKE_FAILED_AUTH)

typedef struct connection {
    LIST_ENTRY(connection) link;
    int number;
    pskv_descriptor descriptor; /* none if it closed before we looked */
    pskv_endpoint local, remote;
    uint64_t deadline_us; /* for the handshake */
    bool is_early;        /* the monitor has yet to say that it was accepted */
    bool has_ended;       /* while it was early */
    bool greeted;         /* it has had a session */
    bool refused;         /* its refusal has been reported */
} connection;

/* An accepted session. */
typedef struct guest {
    pskv_session session;
    LIST_ENTRY(guest) link;
    connection *connection; /* NULL once it has disconnected */
    uint64_t deadline_us;   /* for the handshake */
    uint64_t heard_turn;    /* of its last message, or of its disconnection if that is later */
} guest;

typedef LIST_HEAD(guests, guest) guests;

struct pskv_listener {
    pskv_transport *transport;
    pskv_polled router, monitor;
    pskv_zap zap;
    uint16_t port;
    pskv_descriptor listening[PSKV_MAX_ADDRESSES];
    LIST_HEAD(, connection) connections;
    pskv_map by_descriptor;
    guests present, leaving; /* leaving: disconnected, perhaps with messages still to be read */
    pskv_map by_route, by_peer;
    uint64_t last_peer, turns;
    /* ZeroMQ reports every end of its handshake, without naming the connection, except when it
     * drops a peer that does not speak ZMTP. So a connection that closes before its first message,
     * with no such report left to account for it, was a stranger's. One report more than
     * there are such connections is kept, for one that is not known yet. */
    size_t silent_connections, accounted_for;
    bool warned_of_descriptors;
};

static void refuse(pskv_listener *listener, const char *address, const char *what,
                   const char *reason)
{
    pskv_error error;
    pskv_fail(&error, PSKV_ERR_REFUSED, "refused %s from %s at port %u: %s", what,
              address[0] ? address : "a stranger", listener->port, reason);
    pskv_transport_refuse(listener->transport, 0, &error);
}

static void remove_guest(pskv_listener *listener, guest *gone)
{
    pskv_session *session = &gone->session;
    pskv_session_end(session);
    pskv_map_remove(&listener->by_route, session->route, session->route_size);
    pskv_map_remove(&listener->by_peer, &session->peer, sizeof session->peer);
    LIST_REMOVE(gone, link);
    free(gone);
}

/* Stops counting a connection as silent. Returns whether a report accounts for it. */
static bool end_silence(pskv_listener *listener)
{
    bool accounted = listener->accounted_for > 0;
    listener->silent_connections--;
    listener->accounted_for =
        PSKV_MIN(listener->accounted_for - accounted, listener->silent_connections + 1);
    return accounted;
}

static void remove_connection(pskv_listener *listener, connection *gone)
{
    pskv_descriptor_forget(&gone->descriptor);
    pskv_map_remove(&listener->by_descriptor, &gone->number, sizeof gone->number);
    LIST_REMOVE(gone, link);
    free(gone);
}

static connection *find_connection(const pskv_listener *listener, int number)
{
    return pskv_map_get(&listener->by_descriptor, &number, sizeof number);
}

static void end_connection(pskv_listener *listener, connection *gone)
{
    if (!gone->greeted && !end_silence(listener) && !gone->refused)
        refuse(listener, gone->remote.address, "a connection", "it does not speak pskv's protocol");
    for (guest *each = LIST_FIRST(&listener->present), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->connection != gone)
            continue;
        each->connection = NULL;
        each->heard_turn = listener->turns;
        LIST_REMOVE(each, link);
        LIST_INSERT_HEAD(&listener->leaving, each, link);
        pskv_polled_insist(&listener->router);
    }
    remove_connection(listener, gone);
}

/* What has the number now, which may be some other socket of this process, or nothing. */
static connection look_at(const pskv_listener *listener, int number)
{
    connection seen = {.number = number, .is_early = true};
    pskv_descriptor descriptor = pskv_descriptor_identify(number);
    if (pskv_endpoint_local(number, &seen.local) && seen.local.port == listener->port &&
        pskv_endpoint_remote(number, &seen.remote))
        seen.descriptor = descriptor;
    return seen;
}

/* The early connection with that number. It is made, unless it is known. */
static connection *meet(pskv_listener *listener, const connection *seen)
{
    connection *known = find_connection(listener, seen->number);
    if (known && known->is_early &&
        (known->has_ended || !seen->descriptor.inode ||
         known->descriptor.inode == seen->descriptor.inode))
        return known;
    if (known) /* ZeroMQ reports no disconnection if it cannot even set a connection up */
        end_connection(listener, known);
    connection *new = pskv_memory_new(1, sizeof *new);
    *new = *seen;
    pskv_descriptor_register(&new->descriptor);
    new->deadline_us = pskv_transport_handshake_deadline(listener->transport);
    pskv_transport_schedule(listener->transport, new->deadline_us);
    pskv_map_put(&listener->by_descriptor, &new->number, sizeof new->number, new);
    LIST_INSERT_HEAD(&listener->connections, new, link);
    listener->silent_connections++;
    return new;
}

static void on_accepted(pskv_listener *listener, int number)
{
    connection seen = look_at(listener, number), *new = meet(listener, &seen);
    new->is_early = false;
    if (new->has_ended)
        end_connection(listener, new);
}

static void on_disconnected(pskv_listener *listener, int number)
{
    connection *gone = find_connection(listener, number);
    if (gone && !gone->is_early) {
        end_connection(listener, gone);
        return;
    }
    connection seen = look_at(listener, number);
    (gone ? gone : meet(listener, &seen))->has_ended = true;
}

static void on_accept_failed(pskv_listener *listener, int failure)
{
    if ((failure != EMFILE && failure != ENFILE) || listener->warned_of_descriptors)
        return;
    listener->warned_of_descriptors = true;
    pskv_log_write(&listener->transport->config.log, PSKV_LOG_ERROR,
                   "cannot accept connections at port %u: %s; raise the limit with `ulimit -n`",
                   listener->port, strerror(failure));
}

static bool read_event(void *owner)
{
    pskv_listener *listener = owner;
    int event, value;
    if (!pskv_socket_next_event(&listener->monitor, &event, &value))
        return false;
    if (event == ZMQ_EVENT_ACCEPTED)
        on_accepted(listener, value);
    else if (event == ZMQ_EVENT_DISCONNECTED)
        on_disconnected(listener, value);
    else if (event == ZMQ_EVENT_ACCEPT_FAILED)
        on_accept_failed(listener, value);
    else if (listener->accounted_for <= listener->silent_connections)
        listener->accounted_for++;
    return true;
}

/* NULL if the route's connection has ended. */
static guest *add_guest(pskv_listener *listener, zmq_msg_t *route, zmq_msg_t *first)
{
    while (read_event(listener))
        continue;
    int number = zmq_msg_get(first, ZMQ_SRCFD);
    connection *from = find_connection(listener, number);
    if (!from || from->is_early) {
        connection seen = look_at(listener, number);
        from = seen.descriptor.inode ? meet(listener, &seen) : NULL;
    }
    size_t route_size = zmq_msg_size(route);
    if (!from || route_size == 0 || route_size > PSKV_MAX_ROUTE_BYTES)
        return NULL;
    if (!from->greeted)
        end_silence(listener);
    from->greeted = true;

    guest *new = pskv_memory_new(1, sizeof *new);
    new->connection = from;
    new->deadline_us = pskv_transport_handshake_deadline(listener->transport);
    pskv_transport_schedule(listener->transport, new->deadline_us);
    pskv_session *session = &new->session;
    *session = (pskv_session){.transport = listener->transport,
                              .polled = &listener->router,
                              .peer = ++listener->last_peer,
                              .connection = from->descriptor,
                              .route_size = route_size};
    memcpy(session->route, zmq_msg_data(route), route_size);
    pskv_text_copy(session->info.address, PSKV_ADDRESS_BYTES, from->remote.address);
    pskv_text_copy(session->info.local_address, PSKV_ADDRESS_BYTES, from->local.address);
    pskv_session_start(session, NULL);
    pskv_map_put(&listener->by_route, session->route, route_size, new);
    pskv_map_put(&listener->by_peer, &session->peer, sizeof session->peer, new);
    LIST_INSERT_HEAD(&listener->present, new, link);
    return new;
}

void pskv_listener_fail(pskv_listener *listener, pskv_session *session, const pskv_error *error)
{
    guest *from = (guest *)session;
    if (error->status == PSKV_ERR_DATA || error->status == PSKV_ERR_REFUSED) {
        refuse(listener, session->info.address,
               pskv_session_is_up(session) ? "a message" : "a connection", error->message);
        if (from->connection)
            from->connection->refused = true;
    } else {
        pskv_log_write(&listener->transport->config.log, PSKV_LOG_INFO, "dropped %s: %s",
                       session->info.address, error->message);
    }
    /* A refused peer must first read the reason. Then it hangs up, or its deadline comes. */
    if (error->status != PSKV_ERR_REFUSED)
        pskv_descriptor_sever(&session->connection);
    pskv_session_end(session);
}

static void hear(pskv_listener *listener, guest *from, zmq_msg_t *frames, size_t count)
{
    pskv_session *session = &from->session;
    from->heard_turn = listener->turns;
    if (session->expected == PSKV_FRAME_NONE)
        return;
    pskv_error error;
    if (pskv_session_receive(session, frames, count, &error) != PSKV_OK)
        pskv_listener_fail(listener, session, &error);
    else if (pskv_session_is_up(session) && from->connection)
        from->deadline_us = from->connection->deadline_us = PSKV_NEVER;
}

/* Removes the disconnected guests whose messages have all been reported. An empty socket shows that
 * all were read. Under load it may never be empty, but it serves its routes in turn, so a route
 * that has missed two turns has no message left either. */
static void remove_departed(pskv_listener *listener, bool socket_is_empty)
{
    uint64_t two_rounds = 2 * (listener->by_route.count + listener->silent_connections) + 64;
    for (guest *each = LIST_FIRST(&listener->leaving), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if ((socket_is_empty || listener->turns - each->heard_turn > two_rounds) &&
            !pskv_session_has_incoming(&each->session))
            remove_guest(listener, each);
    }
}

static bool read_message(void *owner)
{
    pskv_listener *listener = owner;
    pskv_frames frames;
    bool received = pskv_socket_receive(&listener->router, &frames);
    if (frames.count >= 2) {
        listener->turns++;
        zmq_msg_t *route = &frames.frame[0], *first = &frames.frame[1];
        guest *from = pskv_map_get(&listener->by_route, zmq_msg_data(route), zmq_msg_size(route));
        if (from || (from = add_guest(listener, route, first)))
            hear(listener, from, first, frames.count - 1);
    }
    pskv_frames_close(&frames);
    remove_departed(listener, !received);
    return received;
}

void pskv_listener_run_timers(pskv_listener *listener, uint64_t now_us)
{
    while (read_event(listener))
        continue;
    connection *each;
    LIST_FOREACH (each, &listener->connections, link) {
        if (each->deadline_us <= now_us) {
            /* One that is still early had ended before we met it, and was about to be closed. */
            if (!each->refused && !each->is_early)
                refuse(listener, each->remote.address, "a connection",
                       "it did not finish the handshake in time");
            each->refused = true;
            each->deadline_us = PSKV_NEVER;
            pskv_descriptor_sever(&each->descriptor);
        }
        pskv_transport_schedule(listener->transport, each->deadline_us);
    }
    /* A guest that outstays its connection's deadline was joined to the wrong one. */
    for (guest *late = LIST_FIRST(&listener->present), *next; late; late = next) {
        next = LIST_NEXT(late, link);
        if (late->deadline_us <= now_us)
            remove_guest(listener, late);
        else
            pskv_transport_schedule(listener->transport, late->deadline_us);
    }
}

static bool open_sockets(pskv_listener *listener)
{
    pskv_transport *transport = listener->transport;
    pskv_polled *router = &listener->router;
    return pskv_polled_open(router, &transport->poller, ZMQ_ROUTER, read_message, listener) &&
           pskv_socket_limit(router) && pskv_socket_set(router, ZMQ_ROUTER_MANDATORY, 1) &&
           pskv_zap_guard(&listener->zap, transport, router) &&
           pskv_socket_monitor(router, EVENTS, ++transport->monitors, &listener->monitor,
                               read_event);
}

/* ZeroMQ closes the descriptor from now on, and ignores the endpoint's address. */
static bool hand_over(pskv_listener *listener, int number, pskv_descriptor *descriptor)
{
    *descriptor = pskv_descriptor_identify(number);
    pskv_descriptor_register(descriptor);
    return pskv_socket_set(&listener->router, ZMQ_USE_FD, number) &&
           pskv_socket_bind(&listener->router, "tcp://127.0.0.1:*");
}

pskv_status pskv_listener_open(pskv_transport *transport, const char *host, uint16_t first_port,
                               uint16_t last_port, pskv_listener **listener, pskv_error *error)
{
    pskv_port port;
    pskv_addresses addresses;
    pskv_status status = pskv_port_find_addresses(host, &addresses, error);
    if (status == PSKV_OK)
        status = pskv_port_open(host, &addresses, first_port, last_port, &port, error);
    if (status != PSKV_OK)
        return status;
    pskv_listener *new = pskv_memory_new(1, sizeof *new);
    new->transport = transport;
    new->port = port.number;
    new->last_peer = PSKV_ACCEPTED_PEERS;
    size_t handed = 0;
    if (open_sockets(new))
        while (handed < port.count &&
               hand_over(new, port.descriptors[handed], &new->listening[handed]))
            handed++;
    if (handed == port.count) {
        *listener = new;
        return PSKV_OK;
    }
    status = pskv_fail(error, PSKV_ERR_SYSTEM, "cannot listen on port %u: %s", port.number,
                       zmq_strerror(errno));
    while (handed < port.count)
        close(port.descriptors[handed++]);
    pskv_listener_close(new);
    return status;
}

static void remove_guests(pskv_listener *listener, guests *list)
{
    for (guest *each = LIST_FIRST(list), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        remove_guest(listener, each);
    }
}

void pskv_listener_close(pskv_listener *listener)
{
    if (!listener)
        return;
    remove_guests(listener, &listener->present);
    remove_guests(listener, &listener->leaving);
    for (connection *each = LIST_FIRST(&listener->connections), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        pskv_descriptor_sever(&each->descriptor);
        remove_connection(listener, each);
    }
    pskv_socket_close(&listener->router, &listener->monitor);
    pskv_polled_close(&listener->zap.handler);
    for (size_t i = 0; i < PSKV_COUNT(listener->listening); i++)
        pskv_descriptor_forget(&listener->listening[i]);
    pskv_map_clear(&listener->by_descriptor);
    pskv_map_clear(&listener->by_route);
    pskv_map_clear(&listener->by_peer);
    free(listener);
}

uint16_t pskv_listener_port(const pskv_listener *listener)
{
    return listener->port;
}

pskv_session *pskv_listener_find(const pskv_listener *listener, uint64_t peer)
{
    guest *found = pskv_map_get(&listener->by_peer, &peer, sizeof peer);
    return found && pskv_session_is_up(&found->session) ? &found->session : NULL;
}

bool pskv_listener_flush(pskv_listener *listener)
{
    bool flushed = true;
    guest *each;
    LIST_FOREACH (each, &listener->present, link)
        flushed &= pskv_session_flush(&each->session);
    return flushed;
}
