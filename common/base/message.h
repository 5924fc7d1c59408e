/* A message as cores and drivers pass it: an encoded header and raw tensor bytes. */
#pragma once

#include <sys/queue.h>

#include "common/base/buffer.h"

/* Changes whenever two builds could misunderstand each other. */
#define PSKV_PROTOCOL 4
#define PSKV_MAX_HEADER_BYTES ((size_t)1 << 20)
#define PSKV_MAX_PAYLOAD_BYTES ((size_t)16 << 20)

/* The sender lists the payload in parts, and the receiver gets them joined: a received message
 * has one part, or none if the payload is empty. The message holds a reference to each slice. */
typedef struct pskv_message {
    STAILQ_ENTRY(pskv_message) link;
    uint64_t peer; /* where it goes, as the core that made it numbers its peers */
    pskv_slice header;
    /* Its one part stays as it is until it is answered, so the receiver may read it in place, and
     * has `reply` as its reply buffer, unless that is NULL. */
    bool lendable;
    uint8_t *reply;
    /* Memory of the sender's that the receiver may write answers to, or NULL. It is received only
     * where the two share it. The message holds a reference. */
    pskv_buffer *room;
    size_t payload_bytes;
    size_t num_parts;
    pskv_slice parts[];
} pskv_message;

typedef STAILQ_HEAD(pskv_messages, pskv_message) pskv_messages;

/* Takes over the reference of `header`. */
pskv_message *pskv_message_new(uint64_t peer, pskv_slice header, size_t max_parts);
/* Takes over the reference of `part`. Empty parts are left out. */
void pskv_message_add(pskv_message *message, pskv_slice part);
/* The payload of a received message, borrowed from it. */
pskv_slice pskv_message_payload(const pskv_message *message);
/* A new message as its receiver would get it, for links within one process. A payload of one part
 * is shared, not copied. NULL when memory is refused. */
pskv_message *pskv_message_joined(const pskv_message *message);
/* Accepts NULL. */
void pskv_message_free(pskv_message *message);

/* The first message, now the caller's, or NULL. */
pskv_message *pskv_messages_pop(pskv_messages *queue);
void pskv_messages_clear(pskv_messages *queue);
