/* A message as ZeroMQ frames: a prefix and the sealed header, with the payload in the same frame,
 * in a second one, or in shared memory. One tag covers all that is sealed. */
#pragma once

#include <endian.h>
#include <string.h>

#include "common/net/session/session.h"

/* `message` stays the caller's. False if the connection is gone or memory is refused, after which
 * the session can send nothing more. */
bool pskv_record_send(pskv_session *session, pskv_frame_type type, const pskv_message *message);
/* The new message is the caller's, and may have taken over the second frame. */
pskv_status pskv_record_open(pskv_session *session, zmq_msg_t *frames, size_t count,
                             pskv_message **message, pskv_error *error);
/* Names the peer, where the socket has many. Call it before a message's first frame. */
bool pskv_record_route(pskv_session *session);

static inline void pskv_put_u32(uint8_t *to, uint32_t value)
{
    value = htole32(value);
    memcpy(to, &value, sizeof value);
}

static inline uint32_t pskv_get_u32(const uint8_t *from)
{
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return le32toh(value);
}
