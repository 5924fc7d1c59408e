/* What the listener, the diallers and the sessions of one net have in common, and the queue
 * through which they report to its caller. */
#pragma once

#include "common/base/thread_pool.h"
#include "common/net/session/tls.h"
#include "common/net/session/types.h"
#include "common/net/zmq/heap.h"
#include "common/net/zmq/poller.h"
#include "common/tensor/kernels.h"

typedef struct pskv_transport {
    pskv_net_config config; /* with defaults filled in, and without the secret */
    char log_name[64];
    pskv_credentials credentials;
    pskv_poller poller;
    pskv_heap heap;
    const pskv_kernels *kernels;
    pskv_net_counters counters;
    int dialers;          /* made so far, to deal them to ZeroMQ's threads */
    uint64_t monitors;    /* ZeroMQ's socket monitors made so far, to name each */
    uint64_t deadline_us; /* no timer is due before it */
    pskv_net_event *events;
    size_t first_event, num_events, event_capacity;

    /* For pipeline.h. */
    pskv_thread_pool *pool; /* NULL until a record needs it */
    size_t num_submitted, num_collected;
    size_t read_ahead_bytes; /* of received records that have not been reported */
} pskv_transport;

/* Clear the node whether or not this succeeds. */
pskv_status pskv_transport_init(pskv_transport *transport, const pskv_net_config *config,
                                pskv_error *error);
/* Call it after every socket is closed. */
void pskv_transport_clear(pskv_transport *transport);

static inline bool pskv_transport_has_secret(const pskv_transport *transport)
{
    return transport->credentials.context != NULL;
}

/* As PSKV_SECURITY spells it. */
const char *pskv_security_word(pskv_security security);

/* Has the timers run at that time, or sooner. */
void pskv_transport_schedule(pskv_transport *transport, uint64_t time_us);
uint64_t pskv_transport_handshake_deadline(const pskv_transport *transport);

/* Takes over `message`, which may be NULL. */
void pskv_transport_notify(pskv_transport *transport, pskv_net_event_type type, uint64_t peer,
                           pskv_message *message);
/* Counts a refusal, and reports it with a copy of `error`. */
void pskv_transport_refuse(pskv_transport *transport, uint64_t peer, const pskv_error *error);
/* The oldest event, whose message and error are now the caller's; false if there is none. */
bool pskv_transport_take_event(pskv_transport *transport, pskv_net_event *event);
void pskv_transport_drop_events(pskv_transport *transport);
