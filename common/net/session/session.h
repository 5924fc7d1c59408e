/* What passes over one connection, at either end: a handshake (handshake.c), then messages as
 * sealed records (record.c). docs/transport.md gives the bytes. */
#pragma once

#include "common/net/session/transport.h"
#include "common/net/shm/arena.h"
#include "common/net/shm/loans.h"
#include "common/net/shm/rendezvous.h"
#include "common/net/zmq/socket.h"

#define PSKV_MAX_ROUTE_BYTES 255

/* The first byte of every message. */
typedef enum pskv_frame_type {
    PSKV_FRAME_NONE,
    PSKV_FRAME_HELLO,
    PSKV_FRAME_FINISH,
    PSKV_FRAME_OFFER,
    PSKV_FRAME_ANSWER,
    PSKV_FRAME_CONFIRM,
    PSKV_FRAME_DATA,
    PSKV_FRAME_PADDING
} pskv_frame_type;

#define PSKV_BUNDLE_ID_BYTES 16

/* A session's place in a bundle (bundle.h), as it is sent. With a count below 2, it is alone. */
typedef struct pskv_stripe {
    uint8_t bundle[PSKV_BUNDLE_ID_BYTES];
    uint8_t index, count;
} pskv_stripe;

typedef STAILQ_HEAD(pskv_record_queue, pskv_queued_record) pskv_record_queue;

/* Its owner fills in the first group of fields, zeroes the rest, and calls pskv_session_start. */
typedef struct pskv_session {
    pskv_transport *transport;
    pskv_polled *polled;
    uint64_t peer;
    pskv_descriptor connection; /* the dialer or the listener owns it */
    pskv_net_peer_info info;
    uint8_t route[PSKV_MAX_ROUTE_BYTES]; /* a listener's name for the peer; a dialler has none */
    size_t route_size;
    pskv_stripe stripe; /* for a dialler that is not the first of its bundle */

    /* DATA once the session is up, and NONE when it is over. */
    pskv_frame_type expected;
    bool writable; /* the caller has seen its UP, and no send has failed */
    bool visited;  /* the listener has reached the dialler's Unix socket */
    pskv_security peer_security;
    SSL *tls;
    pskv_rendezvous rendezvous;
    pskv_seal sending, receiving;
    pskv_record_queue outgoing, incoming; /* see pipeline.h */
    pskv_arena *arena;
    bool lends;        /* a dialler has passed its region */
    pskv_loans *loans; /* the region that a listener was passed, or NULL */
    pskv_buffer *padding;
} pskv_session;

static inline bool pskv_session_is_dialled(const pskv_session *session)
{
    return session->route_size == 0;
}

static inline bool pskv_session_is_up(const pskv_session *session)
{
    return session->expected == PSKV_FRAME_DATA;
}

/* Whether records have been read and not yet reported. Ending the session would drop them. */
static inline bool pskv_session_has_incoming(const pskv_session *session)
{
    return !STAILQ_EMPTY(&session->incoming);
}

pskv_status pskv_session_start(pskv_session *session, pskv_error *error);
/* Takes in one message, whose frames the caller still closes, and reports the events that follow.
 * End the session after any failure. PSKV_ERR_REFUSED means that versions or settings differ, and
 * that the peer is being told so; PSKV_ERR_DATA, that the message was malformed or forged. */
pskv_status pskv_session_receive(pskv_session *session, zmq_msg_t *frames, size_t count,
                                 pskv_error *error);
/* Takes over `message`. `session` may be NULL. A failure severs the connection. */
void pskv_session_send(pskv_session *session, pskv_message *message);
/* Stops sending, and says whether all that was sent has left this host. Call it until it has. */
bool pskv_session_flush(pskv_session *session);
/* Notifies DOWN if it was up, and frees all but the connection. It may be repeated. */
void pskv_session_end(pskv_session *session);
