/* Several sessions, called stripes, that serve as one peer: one TCP connection is bound by one core
 * and by one socket's buffers. Both ends work out from the messages' sizes which stripe carries
 * each, so their order is kept without numbering them. The peer is up while all its stripes are,
 * and has the number of the first. */
#pragma once

#include "common/base/map.h"
#include "common/net/session/session.h"

typedef struct pskv_bundle pskv_bundle;

/* Set the first three fields, and zero the rest. */
typedef struct pskv_bundles {
    void *net;
    pskv_session *(*find)(const void *net, uint64_t peer);
    /* Ends the session if it is up. */
    void (*end)(void *net, uint64_t peer);
    pskv_map by_id, by_peer;
    pskv_bundle *latest; /* the bundle that took the last event, while it may have messages */
} pskv_bundles;

void pskv_bundles_clear(pskv_bundles *bundles);
/* Takes in a session's event. True if the net's caller is to get it, as rewritten. */
bool pskv_bundles_take(pskv_bundles *bundles, pskv_net_event *event);
/* The next message whose turn has come. Call it until it fails before taking another event. */
bool pskv_bundles_next(pskv_bundles *bundles, pskv_net_event *event);
/* The session that is to carry `message`, which must be the next sent to the peer; or NULL. */
pskv_session *pskv_bundles_route(pskv_bundles *bundles, uint64_t peer, const pskv_message *message);
