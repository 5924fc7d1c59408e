/* One end of a link to or from the scheduler. It makes numbered control messages take effect once
 * and in order, however many sessions the link goes through. */
#pragma once

#include "common/wire/control.h"

typedef struct pskv_channel {
    pskv_messages *outbox; /* borrowed */
    uint64_t peer;         /* of the session; 0 while there is none */
    uint64_t sent, acknowledged, received;
    pskv_messages unacknowledged;
} pskv_channel;

void pskv_channel_init(pskv_channel *channel, pskv_messages *outbox);
void pskv_channel_clear(pskv_channel *channel);

/* Sends again, in the session that `peer` now names, what may have been lost. */
void pskv_channel_resend(pskv_channel *channel);
void pskv_channel_send(pskv_channel *channel, pskv_control *control);
/* Sends `bytes` as GATHER messages; at least one. */
void pskv_channel_send_gather(pskv_channel *channel, pskv_slice bytes);
/* Whether the caller should act on a message that arrived. */
bool pskv_channel_accept(pskv_channel *channel, const pskv_control *control);
