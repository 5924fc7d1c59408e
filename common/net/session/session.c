#include "common/net/session/session.h"

#include <openssl/ssl.h>
#include <string.h>

#include "common/base/error.h"
#include "common/net/session/handshake.h"
#include "common/net/session/pipeline.h"

/* ZeroMQ releases a frame when it has copied the last of it into its batch of 8 KiB. Once it has
 * released one of twice that size, whatever came before is with the kernel. */
#define PADDING_BYTES ((size_t)16 << 10)

pskv_status pskv_session_start(pskv_session *session, pskv_error *error)
{
    STAILQ_INIT(&session->outgoing);
    STAILQ_INIT(&session->incoming);
    session->expected = PSKV_FRAME_HELLO;
    return pskv_session_is_dialled(session) ? pskv_handshake_greet(session, error) : PSKV_OK;
}

pskv_status pskv_session_receive(pskv_session *session, zmq_msg_t *frames, size_t count,
                                 pskv_error *error)
{
    const uint8_t *first = zmq_msg_data(&frames[0]);
    pskv_frame_type type = zmq_msg_size(&frames[0]) ? first[0] : PSKV_FRAME_NONE;
    bool padding = type == PSKV_FRAME_PADDING && pskv_session_is_up(session);
    if (type != session->expected && !padding)
        return pskv_fail(error, PSKV_ERR_DATA, "a frame is not of the type that was due");
    return pskv_session_is_up(session) ? pskv_pipeline_receive(session, frames, count, error)
                                       : pskv_handshake_receive(session, frames, count, error);
}

void pskv_session_send(pskv_session *session, pskv_message *message)
{
    if (!session || !session->writable) {
        pskv_message_free(message);
        return;
    }
    session->transport->counters.sent_bytes += message->header.size + message->payload_bytes;
    pskv_pipeline_send(session, PSKV_FRAME_DATA, message);
}

static void send_padding(pskv_session *session)
{
    pskv_buffer *padding = pskv_buffer_new(PADDING_BYTES);
    if (!padding)
        return;
    memset(padding->data, 0, padding->size);
    pskv_message *message = pskv_message_new(session->peer, (pskv_slice){0}, 1);
    pskv_message_add(message, pskv_slice_of(padding));
    session->padding = pskv_buffer_ref(padding);
    pskv_pipeline_send(session, PSKV_FRAME_PADDING, message);
}

bool pskv_session_flush(pskv_session *session)
{
    if (session->writable)
        send_padding(session);
    session->writable = false;
    return !session->padding || (!pskv_buffer_is_shared(session->padding) &&
                                 !pskv_descriptor_has_unsent(&session->connection));
}

void pskv_session_end(pskv_session *session)
{
    if (pskv_session_is_up(session))
        pskv_transport_notify(session->transport, PSKV_NET_DOWN, session->peer, NULL);
    session->expected = PSKV_FRAME_NONE;
    session->writable = false;
    pskv_pipeline_cancel(session);
    pskv_buffer_unref(session->padding);
    session->padding = NULL;
    pskv_arena_close(session->arena);
    session->arena = NULL;
    pskv_loans_close(session->loans);
    session->loans = NULL;
    session->lends = false;
    pskv_seal_clear(&session->sending);
    pskv_seal_clear(&session->receiving);
    pskv_rendezvous_close(&session->rendezvous);
    SSL_free(session->tls);
    session->tls = NULL;
}
