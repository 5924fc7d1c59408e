#include "common/net/session/zap.h"

#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/net/zmq/socket.h"

#define SETTINGS_ADVICE "give every node the same setting and the same secret"

/* A status is all that ZeroMQ passes on to the dialler. */
enum {
    ADMITTED = 200,
    WRONG_TOKEN = 400,
    NO_SECRET_HERE = 500
};

/* The frames of a request. */
enum {
    VERSION,
    REQUEST_ID,
    DOMAIN,
    ADDRESS,
    ROUTE,
    MECHANISM,
    USER,
    PASSWORD,
    FRAMES
};

static bool holds(zmq_msg_t *frame, const void *bytes, size_t size)
{
    return zmq_msg_size(frame) == size && CRYPTO_memcmp(zmq_msg_data(frame), bytes, size) == 0;
}

static int judge(const pskv_transport *transport, pskv_frames *request, const char **reason)
{
    zmq_msg_t *password = &request->frame[PASSWORD];
    *reason = "it does not speak pskv's protocol";
    if (request->count != FRAMES ||
        !holds(&request->frame[USER], PSKV_IDENTITY, strlen(PSKV_IDENTITY)))
        return WRONG_TOKEN;
    bool has_none = holds(password, PSKV_NO_TOKEN, strlen(PSKV_NO_TOKEN));
    if (!pskv_transport_has_secret(transport)) {
        *reason = "it has a secret, and this node has none";
        return has_none ? ADMITTED : NO_SECRET_HERE;
    }
    *reason = has_none ? "it has no secret" : "its secret is not this job's";
    return holds(password, transport->credentials.token, PSKV_TOKEN_BYTES) ? ADMITTED : WRONG_TOKEN;
}

static void reply(pskv_polled *handler, zmq_msg_t *request_id, int code)
{
    char status[12];
    snprintf(status, sizeof status, "%d", code);
    pskv_socket_send_copy(handler, "1.0", 3, true);
    pskv_socket_send_copy(handler, zmq_msg_data(request_id), zmq_msg_size(request_id), true);
    pskv_socket_send_copy(handler, status, strlen(status), true);
    /* No text, user or metadata. */
    for (int left = 2; left >= 0; left--)
        pskv_socket_send_copy(handler, "", 0, left > 0);
}

static bool answer_request(void *owner)
{
    pskv_zap *zap = owner;
    pskv_frames request;
    if (!pskv_socket_receive(&zap->handler, &request))
        return false;
    PSKV_ASSERT(request.count > MECHANISM); /* ZeroMQ itself writes these */
    const char *reason;
    int code = judge(zap->transport, &request, &reason);
    reply(&zap->handler, &request.frame[REQUEST_ID], code);
    if (code != ADMITTED) {
        pskv_error error;
        zmq_msg_t *address = &request.frame[ADDRESS];
        pskv_fail(&error, PSKV_ERR_REFUSED, "refused a connection from %.*s: %s",
                  (int)zmq_msg_size(address), (const char *)zmq_msg_data(address), reason);
        pskv_transport_refuse(zap->transport, 0, &error);
    }
    pskv_frames_close(&request);
    return true;
}

bool pskv_zap_guard(pskv_zap *zap, pskv_transport *transport, pskv_polled *guarded)
{
    zap->transport = transport;
    return pskv_polled_open(&zap->handler, &transport->poller, ZMQ_REP, answer_request, zap) &&
           pskv_socket_bind(&zap->handler, "inproc://zeromq.zap.01") &&
           pskv_socket_set(guarded, ZMQ_PLAIN_SERVER, 1) &&
           pskv_socket_set_bytes(guarded, ZMQ_ZAP_DOMAIN, PSKV_IDENTITY, strlen(PSKV_IDENTITY));
}

bool pskv_zap_present(const pskv_transport *transport, pskv_polled *polled)
{
    bool has_secret = pskv_transport_has_secret(transport);
    const void *password = has_secret ? (const void *)transport->credentials.token : PSKV_NO_TOKEN;
    size_t size = has_secret ? PSKV_TOKEN_BYTES : strlen(PSKV_NO_TOKEN);
    return pskv_socket_set_bytes(polled, ZMQ_PLAIN_USERNAME, PSKV_IDENTITY,
                                 strlen(PSKV_IDENTITY)) &&
           pskv_socket_set_bytes(polled, ZMQ_PLAIN_PASSWORD, password, size);
}

const char *pskv_zap_explain(const pskv_transport *transport, int code)
{
    if (!pskv_transport_has_secret(transport))
        return "it needs the job's secret, and this node has none, as it has "
               "PSKV_SECURITY=none: " SETTINGS_ADVICE;
    if (code == NO_SECRET_HERE)
        return "it has no secret, as it has PSKV_SECURITY=none, and this node has "
               "one: " SETTINGS_ADVICE;
    return "its secret is not the same as this node's: give every node the same PSKV_SECRET or "
           "PSKV_SECRET_FILE, or without them the same ~/.pskv/secret, and check that the port is "
           "not another job's";
}
