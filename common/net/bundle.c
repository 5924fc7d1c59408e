#include "common/net/bundle.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

/* A stripe keeps its turn until it has carried this much, so that small messages stay together. */
#define TURN_BYTES ((size_t)256 << 10)

typedef struct turn {
    size_t stripe, bytes;
} turn;

typedef struct stripe {
    uint64_t peer; /* 0 before it is up */
    pskv_messages inbox;
} stripe;

struct pskv_bundle {
    uint8_t id[PSKV_BUNDLE_ID_BYTES];
    size_t count, num_present;
    bool whole;  /* the caller has had its UP, and not its DOWN */
    bool broken; /* a stripe has ended, and the bundle only waits for the others' DOWN */
    turn sending, receiving;
    stripe stripes[];
};

static size_t take_turn(const pskv_bundle *bundle, turn *now, const pskv_message *message)
{
    size_t own = now->stripe;
    now->bytes += message->header.size + message->payload_bytes;
    if (now->bytes >= TURN_BYTES)
        *now = (turn){(own + 1) % bundle->count, 0};
    return own;
}

static pskv_bundle *open_bundle(pskv_bundles *bundles, const pskv_stripe *place)
{
    pskv_bundle *bundle = pskv_map_get(&bundles->by_id, place->bundle, sizeof place->bundle);
    if (bundle)
        return bundle;
    bundle = pskv_memory_new(1, sizeof *bundle + place->count * sizeof(stripe));
    memcpy(bundle->id, place->bundle, sizeof bundle->id);
    bundle->count = place->count;
    for (size_t i = 0; i < bundle->count; i++)
        STAILQ_INIT(&bundle->stripes[i].inbox);
    pskv_map_put(&bundles->by_id, bundle->id, sizeof bundle->id, bundle);
    return bundle;
}

static void free_bundle(pskv_bundle *bundle)
{
    for (size_t i = 0; i < bundle->count; i++)
        pskv_messages_clear(&bundle->stripes[i].inbox);
    free(bundle);
}

static void let_write(const pskv_bundles *bundles, uint64_t peer)
{
    pskv_session *session = bundles->find(bundles->net, peer);
    if (session)
        session->writable = pskv_session_is_up(session);
}

/* No socket is read while events wait, so a session that is up now is the one that the event tells
 * of, and not a later one. */
static bool take_up(pskv_bundles *bundles, pskv_net_event *event)
{
    const pskv_session *session = bundles->find(bundles->net, event->peer);
    if (!session || session->stripe.count <= 1) {
        let_write(bundles, event->peer);
        return true;
    }
    pskv_bundle *bundle = open_bundle(bundles, &session->stripe);
    if (bundle->broken || bundle->count != session->stripe.count ||
        bundle->stripes[session->stripe.index].peer) {
        bundles->end(bundles->net, event->peer);
        return true; /* the stray stripe is reported as a peer by itself, whose DOWN is next */
    }
    stripe *own = &bundle->stripes[session->stripe.index];
    own->peer = event->peer;
    pskv_map_put(&bundles->by_peer, &own->peer, sizeof own->peer, bundle);
    bundle->whole = ++bundle->num_present == bundle->count;
    for (size_t i = 0; bundle->whole && i < bundle->count; i++)
        let_write(bundles, bundle->stripes[i].peer);
    event->peer = bundle->stripes[0].peer;
    bundles->latest = bundle;
    return bundle->whole;
}

static bool take_down(pskv_bundles *bundles, pskv_bundle *bundle, pskv_net_event *event)
{
    bool was_whole = bundle->whole;
    for (size_t i = 0; !bundle->broken && i < bundle->count; i++)
        if (bundle->stripes[i].peer && bundle->stripes[i].peer != event->peer)
            bundles->end(bundles->net, bundle->stripes[i].peer);
    bundle->whole = false;
    bundle->broken = true;
    pskv_map_remove(&bundles->by_peer, &event->peer, sizeof event->peer);
    event->peer = bundle->stripes[0].peer;
    if (--bundle->num_present == 0) {
        pskv_map_remove(&bundles->by_id, bundle->id, sizeof bundle->id);
        free_bundle(bundle);
    }
    return was_whole;
}

bool pskv_bundles_take(pskv_bundles *bundles, pskv_net_event *event)
{
    if (event->type == PSKV_NET_UP)
        return take_up(bundles, event);
    pskv_bundle *bundle = pskv_map_get(&bundles->by_peer, &event->peer, sizeof event->peer);
    if (!bundle || event->type == PSKV_NET_REFUSED)
        return true;
    if (event->type == PSKV_NET_DOWN)
        return take_down(bundles, bundle, event);
    stripe *own = bundle->stripes;
    while (own->peer != event->peer)
        own++;
    STAILQ_INSERT_TAIL(&own->inbox, event->message, link);
    bundles->latest = bundle;
    return false;
}

bool pskv_bundles_next(pskv_bundles *bundles, pskv_net_event *event)
{
    pskv_bundle *bundle = bundles->latest;
    pskv_message *message = NULL;
    if (bundle && bundle->whole)
        message = pskv_messages_pop(&bundle->stripes[bundle->receiving.stripe].inbox);
    if (!message) {
        bundles->latest = NULL;
        return false;
    }
    take_turn(bundle, &bundle->receiving, message);
    message->peer = bundle->stripes[0].peer;
    *event = (pskv_net_event){PSKV_NET_MESSAGE, message->peer, message, NULL};
    return true;
}

pskv_session *pskv_bundles_route(pskv_bundles *bundles, uint64_t peer, const pskv_message *message)
{
    pskv_bundle *bundle = pskv_map_get(&bundles->by_peer, &peer, sizeof peer);
    if (bundle && !bundle->whole)
        return NULL;
    if (bundle)
        peer = bundle->stripes[take_turn(bundle, &bundle->sending, message)].peer;
    return bundles->find(bundles->net, peer);
}

void pskv_bundles_clear(pskv_bundles *bundles)
{
    size_t cursor = 0;
    for (pskv_bundle *bundle; (bundle = pskv_map_next(&bundles->by_id, &cursor));)
        free_bundle(bundle);
    pskv_map_clear(&bundles->by_id);
    pskv_map_clear(&bundles->by_peer);
}
