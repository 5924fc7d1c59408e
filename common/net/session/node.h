/* What the listener, the diallers and the sessions of one net have in common, and the queue
 * through which they report to its caller. */
#pragma once

#include "common/net/net.h"
#include "common/net/session/tls.h"
#include "common/net/zmq/heap.h"
#include "common/net/zmq/poller.h"
#include "common/tensor/kernels.h"

typedef struct pskv_notice {
    pskv_net_event_type type;
    uint64_t peer;
    pskv_message *message;
    pskv_error *error;
} pskv_notice;

typedef struct pskv_node {
    pskv_net_config config; /* with defaults filled in, and without the secret */
    char log_name[64];
    pskv_credentials credentials;
    pskv_poller poller;
    pskv_heap heap;
    const pskv_kernels *kernels;
    pskv_net_counters counters;
    uint64_t monitors;    /* made so far */
    uint64_t deadline_us; /* no timer is due before it */
    pskv_notice *notices;
    size_t first_notice, num_notices, notice_capacity;
} pskv_node;

/* Clear the node whether or not this succeeds. */
pskv_status pskv_node_init(pskv_node *node, const pskv_net_config *config, pskv_error *error);
/* After every socket is closed. */
void pskv_node_clear(pskv_node *node);

static inline bool pskv_node_has_secret(const pskv_node *node)
{
    return node->credentials.context != NULL;
}

/* As PSKV_SECURITY spells it. */
const char *pskv_security_word(pskv_security security);

/* Has the timers run at that time, or sooner. */
void pskv_node_schedule(pskv_node *node, uint64_t time_us);
uint64_t pskv_node_handshake_deadline(const pskv_node *node);

/* Takes over `message`, which may be NULL. */
void pskv_node_notify(pskv_node *node, pskv_net_event_type type, uint64_t peer,
                      pskv_message *message);
/* Counts a refusal, and reports it with a copy of `error`. */
void pskv_node_refuse(pskv_node *node, uint64_t peer, const pskv_error *error);
/* The oldest notice, whose message and error are now the caller's; false if there is none. */
bool pskv_node_take_notice(pskv_node *node, pskv_notice *notice);
void pskv_node_drop_notices(pskv_node *node);
