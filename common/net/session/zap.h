/* The filter in ZeroMQ's own handshake (ZAP, with PLAIN): only a peer that shows the job's token
 * may send messages. The token travels in clear, so it keeps out strangers and proves nothing. */
#pragma once

#include "common/net/session/transport.h"

typedef struct pskv_zap {
    pskv_transport *transport;
    pskv_polled handler; /* the owner closes it, after the guarded socket */
} pskv_zap;

/* Starts answering for `guarded`, which must not listen yet. False, with errno, on failure. */
bool pskv_zap_guard(pskv_zap *zap, pskv_transport *transport, pskv_polled *guarded);
/* Has a dialler's socket show the token. False, with errno, on failure. */
bool pskv_zap_present(const pskv_transport *transport, pskv_polled *polled);

/* Why a listener turned this node away with `code`. */
const char *pskv_zap_explain(const pskv_transport *transport, int code);
