/* A message as ZeroMQ frames: a prefix and the sealed header, with the payload in the same frame,
 * in a second one, or in shared memory. One tag covers all that is sealed. */
#pragma once

#include <endian.h>
#include <string.h>

#include "common/net/session/session.h"

/* Where a message's room is in the sender's region. */
typedef struct pskv_room_place {
    uint64_t offset, size;
} pskv_room_place;

typedef struct pskv_net_record {
    /* The prefix. */
    uint8_t type, payload_mode;
    uint8_t renews;     /* this is the last record under its key */
    bool has_room;      /* then the header ends with `room` */
    bool shares_header; /* then `shared_header` stands for the message's */
    uint32_t header_bytes, payload_bytes, block;

    bool seals_payload;
    pskv_loan place; /* the sender's, for a payload that is lent or in a reply buffer */
    pskv_room_place room;
    struct {
        uint32_t block, size;
    } shared_header;
    pskv_buffer *copy; /* the receiver's, of the first frame: owned from parse until finish */
    bool genuine;      /* the receiver has found its tag right */
} pskv_net_record;

/* Each direction has three steps. The middle one does not use the session, so with a seal from
 * pskv_seal_split it may run on any thread. Messages and frames stay the caller's. */

/* Chooses where the payload goes. The record must be sealed, or split off, before the next is
 * planned. */
pskv_net_record pskv_record_plan(pskv_session *session, pskv_frame_type type,
                                 const pskv_message *message);
/* Initialises the frames, on failure too. After a failure of this or of the write, for want of
 * memory or of a connection, the session can send nothing more. */
bool pskv_record_seal(const pskv_net_record *record, pskv_transport *transport, pskv_seal *seal,
                      const pskv_message *message, zmq_msg_t frames[2]);
bool pskv_record_write(const pskv_net_record *record, pskv_session *session, zmq_msg_t frames[2]);
/* Seals and writes. */
bool pskv_record_send(const pskv_net_record *record, pskv_session *session,
                      const pskv_message *message);

pskv_status pskv_record_parse(const pskv_session *session, zmq_msg_t *frames, size_t count,
                              pskv_net_record *record, pskv_error *error);
void pskv_record_unseal(pskv_net_record *record, pskv_seal *seal, zmq_msg_t *frames);
/* The new message is the caller's, and may have taken over the second frame. */
pskv_status pskv_record_finish(pskv_net_record *record, pskv_session *session, zmq_msg_t *frames,
                               pskv_message **message, pskv_error *error);
/* Parses, unseals and finishes. */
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
