#include "common/net/session/handshake.h"

#include <inttypes.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/net/session/record.h"

/* The type and the protocol number, which no later protocol may move. */
#define GREETING_BYTES 5
#define MAX_FLIGHT_BYTES 2048
/* A security setting and a number of blocks. */
#define TERMS_BYTES 5
#define OFFER_BYTES (TERMS_BYTES + sizeof(pskv_invitation))
#define CONFIRM_BYTES 2

/* What TLS has to send. */
typedef struct flight {
    size_t size;
    uint8_t bytes[MAX_FLIGHT_BYTES];
} flight;

static pskv_status sent(bool success, pskv_error *error)
{
    return success ? PSKV_OK
                   : pskv_fail(error, PSKV_ERR_NETWORK, "the connection ended in the handshake");
}

static pskv_status malformed(pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA, "a frame of the handshake is malformed");
}

static pskv_status unproved(pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA, "the peer did not prove that it has the job's secret");
}

static pskv_status send_flight(pskv_session *session, pskv_frame_type type, const flight *tls,
                               pskv_error *error)
{
    uint8_t frame[GREETING_BYTES + MAX_FLIGHT_BYTES] = {type};
    size_t start = type == PSKV_FRAME_HELLO ? GREETING_BYTES : 1;
    pskv_put_u32(frame + 1, session->transport->config.protocol);
    memcpy(frame + start, tls->bytes, tls->size);
    return sent(pskv_record_route(session) &&
                    pskv_socket_send_copy(session->polled, frame, start + tls->size, false),
                error);
}

static pskv_status send_record(pskv_session *session, pskv_frame_type type, const uint8_t *bytes,
                               size_t size, pskv_error *error)
{
    pskv_message message = {.header = {NULL, bytes, size}};
    pskv_net_record record = pskv_record_plan(session, type, &message);
    return sent(pskv_record_send(&record, session, &message), error);
}

/* Without a secret there is no TLS, and every flight is empty. */
static pskv_status step_tls(pskv_session *session, const uint8_t *input, size_t size, flight *reply,
                            pskv_error *error)
{
    reply->size = 0;
    if (size > MAX_FLIGHT_BYTES)
        return malformed(error);
    if (!pskv_transport_has_secret(session->transport))
        return size ? malformed(error) : PSKV_OK;
    if (!session->tls)
        session->tls =
            pskv_tls_new(&session->transport->credentials, pskv_session_is_dialled(session));
    if (!session->tls)
        return pskv_fail(error, PSKV_ERR_MEMORY, "there is no memory for a handshake");
    reply->size = sizeof reply->bytes;
    return pskv_tls_step(session->tls, input, size, reply->bytes, &reply->size) ? PSKV_OK
                                                                                : unproved(error);
}

static pskv_status take_keys(pskv_session *session, pskv_error *error)
{
    if (!pskv_transport_has_secret(session->transport))
        return PSKV_OK;
    bool keyed = pskv_tls_export(session->tls, session->transport->config.protocol,
                                 &session->sending, &session->receiving);
    SSL_free(session->tls);
    session->tls = NULL;
    return keyed ? PSKV_OK : unproved(error);
}

static uint32_t wanted_blocks(const pskv_session *session)
{
    size_t blocks = session->transport->config.shared_bytes / PSKV_BLOCK_BYTES;
    return session->stripe.index > 0 ? 0 : (uint32_t)PSKV_MIN(blocks, PSKV_MAX_BLOCKS);
}

static void write_terms(const pskv_session *session, uint32_t blocks, uint8_t *to)
{
    to[0] = (uint8_t)session->transport->config.security;
    pskv_put_u32(to + 1, blocks);
}

/* `auto` follows a peer's explicit setting, except that it never goes unsealed. */
static pskv_status agree_on_security(pskv_session *session, uint8_t setting, pskv_error *error)
{
    if (setting > PSKV_SECURITY_NONE)
        return malformed(error);
    pskv_security own = session->transport->config.security, other = setting;
    session->peer_security = other;
    bool has_auto = own == PSKV_SECURITY_AUTO || other == PSKV_SECURITY_AUTO;
    bool has_none = own == PSKV_SECURITY_NONE || other == PSKV_SECURITY_NONE;
    if (own == other || (has_auto && !has_none))
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_REFUSED,
                     "it has PSKV_SECURITY=%s and this node has PSKV_SECURITY=%s: give every node "
                     "the same setting",
                     pskv_security_word(other), pskv_security_word(own));
}

static void come_up(pskv_session *session, bool same_host)
{
    pskv_transport *transport = session->transport;
    pskv_security security = transport->config.security;
    if (security == PSKV_SECURITY_AUTO)
        security = session->peer_security;
    /* Even within a host: a forwarder may take the connection anywhere on its way. */
    if (security == PSKV_SECURITY_AUTO)
        security = PSKV_SECURITY_ENCRYPT;
    if (security == PSKV_SECURITY_NONE) {
        pskv_seal_clear(&session->sending);
        pskv_seal_clear(&session->receiving);
    }
    session->info.encrypted = security == PSKV_SECURITY_ENCRYPT;
    session->info.same_host = same_host;
    session->info.shared_memory = session->arena != NULL;
    if (same_host)
        pskv_descriptor_stop_pacing(&session->connection);
    if (session->arena)
        session->stripe.count = 1;
    session->expected = PSKV_FRAME_DATA;
    pskv_log_write(&transport->config.log, PSKV_LOG_DEBUG, "connected with %s: security %s, %s",
                   session->info.address, pskv_security_word(security),
                   session->arena ? "shared memory" : "TCP");
    pskv_transport_notify(transport, PSKV_NET_UP, session->peer, NULL);
}

pskv_status pskv_handshake_greet(pskv_session *session, pskv_error *error)
{
    flight hello;
    pskv_status status = step_tls(session, NULL, 0, &hello, error);
    return status == PSKV_OK ? send_flight(session, PSKV_FRAME_HELLO, &hello, error) : status;
}

static pskv_status finish_and_offer(pskv_session *session, const flight *finish, pskv_error *error)
{
    pskv_status status = take_keys(session, error);
    if (status == PSKV_OK)
        status = send_flight(session, PSKV_FRAME_FINISH, finish, error);
    if (status != PSKV_OK)
        return status;
    pskv_rendezvous_open(&session->rendezvous);
    pskv_stripe *stripe = &session->stripe;
    if (stripe->index == 0) {
        bool named = RAND_bytes(stripe->bundle, sizeof stripe->bundle) == 1;
        stripe->count = named ? (uint8_t)session->transport->config.connections : 1;
    }
    uint8_t offer[OFFER_BYTES + sizeof *stripe];
    memcpy(offer + OFFER_BYTES, stripe, sizeof *stripe);
    write_terms(session, wanted_blocks(session), offer);
    memcpy(offer + TERMS_BYTES, &session->rendezvous.invitation, sizeof(pskv_invitation));
    session->expected = PSKV_FRAME_ANSWER;
    return send_record(session, PSKV_FRAME_OFFER, offer,
                       stripe->count > 1 ? sizeof offer : OFFER_BYTES, error);
}

static pskv_status on_hello(pskv_session *session, const uint8_t *frame, size_t size,
                            pskv_error *error)
{
    if (size < GREETING_BYTES)
        return malformed(error);
    flight reply = {0};
    uint32_t own = session->transport->config.protocol, other = pskv_get_u32(frame + 1);
    if (own != other) {
        if (!pskv_session_is_dialled(session))
            send_flight(session, PSKV_FRAME_HELLO, &reply, NULL);
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it speaks protocol %" PRIu32 " and this node speaks protocol %" PRIu32
                         ": install the same version of pskv on every host",
                         other, own);
    }
    pskv_status status =
        step_tls(session, frame + GREETING_BYTES, size - GREETING_BYTES, &reply, error);
    if (status != PSKV_OK)
        return status;
    if (pskv_session_is_dialled(session))
        return finish_and_offer(session, &reply, error);
    session->expected = PSKV_FRAME_FINISH;
    return send_flight(session, PSKV_FRAME_HELLO, &reply, error);
}

static pskv_status on_finish(pskv_session *session, const uint8_t *frame, size_t size,
                             pskv_error *error)
{
    flight nothing;
    session->expected = PSKV_FRAME_OFFER;
    pskv_status status = step_tls(session, frame + 1, size - 1, &nothing, error);
    return status == PSKV_OK ? take_keys(session, error) : status;
}

/* Goes to the dialler's rendezvous, with memory if both want it. Returns the blocks passed. */
static uint32_t visit(pskv_session *session, const pskv_invitation *invitation, uint32_t blocks)
{
    int file = blocks ? pskv_arena_create_file(blocks) : -1;
    pskv_arena *arena = file >= 0 ? pskv_arena_map(file, blocks, false) : NULL;
    session->visited = pskv_rendezvous_visit(invitation, arena ? file : -1, &session->rendezvous);
    if (file >= 0)
        close(file);
    if (session->visited)
        session->arena = arena;
    else
        pskv_arena_close(arena);
    return session->arena ? blocks : 0;
}

static pskv_status on_offer(pskv_session *session, pskv_slice offer, pskv_error *error)
{
    pskv_stripe *stripe = &session->stripe;
    if (offer.size == OFFER_BYTES + sizeof *stripe)
        memcpy(stripe, offer.data + OFFER_BYTES, sizeof *stripe);
    if (offer.size != OFFER_BYTES &&
        (stripe->index >= stripe->count || stripe->count > PSKV_MAX_CONNECTIONS))
        return malformed(error);
    uint8_t answer[TERMS_BYTES];
    pskv_status status = agree_on_security(session, offer.data[0], error);
    if (status != PSKV_OK) {
        write_terms(session, 0, answer);
        send_record(session, PSKV_FRAME_ANSWER, answer, sizeof answer, NULL);
        return status;
    }
    pskv_invitation invitation;
    memcpy(&invitation, offer.data + TERMS_BYTES, sizeof invitation);
    uint32_t blocks = PSKV_MIN(wanted_blocks(session), pskv_get_u32(offer.data + 1));
    write_terms(session, visit(session, &invitation, blocks), answer);
    session->expected = PSKV_FRAME_CONFIRM;
    return send_record(session, PSKV_FRAME_ANSWER, answer, sizeof answer, error);
}

static pskv_status on_answer(pskv_session *session, pskv_slice answer, pskv_error *error)
{
    if (answer.size != TERMS_BYTES || pskv_get_u32(answer.data + 1) > wanted_blocks(session))
        return malformed(error);
    pskv_status status = agree_on_security(session, answer.data[0], error);
    if (status != PSKV_OK)
        return status;
    const pskv_region *region = session->transport->config.region;
    int file = -1, region_file = region ? pskv_region_file(region) : -1;
    bool same_host = pskv_rendezvous_collect(&session->rendezvous, &file, &region_file);
    session->lends = region_file >= 0;
    pskv_rendezvous_close(&session->rendezvous);
    if (file >= 0) {
        session->arena = pskv_arena_map(file, pskv_get_u32(answer.data + 1), true);
        close(file);
    }
    uint8_t confirm[CONFIRM_BYTES] = {same_host, session->arena != NULL};
    status = send_record(session, PSKV_FRAME_CONFIRM, confirm, sizeof confirm, error);
    if (status == PSKV_OK)
        come_up(session, same_host);
    return status;
}

static pskv_status on_confirm(pskv_session *session, pskv_slice confirm, pskv_error *error)
{
    if (confirm.size != CONFIRM_BYTES || confirm.data[0] > session->visited ||
        confirm.data[1] > (session->arena != NULL))
        return malformed(error);
    if (!confirm.data[1]) {
        pskv_arena_close(session->arena);
        session->arena = NULL;
    }
    int region_file = pskv_rendezvous_take_gift(&session->rendezvous);
    pskv_rendezvous_close(&session->rendezvous);
    if (region_file >= 0)
        session->loans = pskv_loans_open(region_file);
    come_up(session, confirm.data[0]);
    return PSKV_OK;
}

static pskv_status on_record(pskv_session *session, zmq_msg_t *frame, pskv_error *error)
{
    pskv_message *message;
    pskv_status status = pskv_record_open(session, frame, 1, &message, error);
    if (status != PSKV_OK)
        return status;
    if (message->payload_bytes)
        status = malformed(error);
    else if (session->expected == PSKV_FRAME_OFFER)
        status = on_offer(session, message->header, error);
    else if (session->expected == PSKV_FRAME_ANSWER)
        status = on_answer(session, message->header, error);
    else
        status = on_confirm(session, message->header, error);
    pskv_message_free(message);
    return status;
}

pskv_status pskv_handshake_receive(pskv_session *session, zmq_msg_t *frames, size_t count,
                                   pskv_error *error)
{
    if (count != 1)
        return malformed(error);
    if (session->expected == PSKV_FRAME_HELLO)
        return on_hello(session, zmq_msg_data(frames), zmq_msg_size(frames), error);
    if (session->expected == PSKV_FRAME_FINISH)
        return on_finish(session, zmq_msg_data(frames), zmq_msg_size(frames), error);
    return on_record(session, frames, error);
}
