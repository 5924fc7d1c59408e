#include "common/wire/channel.h"

#include "common/base/memory.h"

void pskv_channel_init(pskv_channel *channel, pskv_messages *outbox)
{
    *channel = (pskv_channel){.outbox = outbox};
    STAILQ_INIT(&channel->unacknowledged);
}

void pskv_channel_clear(pskv_channel *channel)
{
    pskv_messages_clear(&channel->unacknowledged);
}

static void transmit(pskv_channel *channel, const pskv_message *kept)
{
    if (!channel->peer)
        return;
    /* It has at most one part, so this shares, and cannot fail. */
    pskv_message *message = pskv_message_joined(kept);
    message->peer = channel->peer;
    STAILQ_INSERT_TAIL(channel->outbox, message, link);
}

void pskv_channel_resend(pskv_channel *channel)
{
    const pskv_message *kept;
    STAILQ_FOREACH (kept, &channel->unacknowledged, link)
        transmit(channel, kept);
}

void pskv_channel_send(pskv_channel *channel, pskv_control *control)
{
    bool numbered = pskv_control_is_numbered(control->type);
    control->number = numbered ? ++channel->sent : 0;
    control->acknowledged = channel->received;
    pskv_message *message = pskv_control_encode(control, 0);
    transmit(channel, message);
    if (numbered)
        STAILQ_INSERT_TAIL(&channel->unacknowledged, message, link);
    else
        pskv_message_free(message);
}

void pskv_channel_send_gather(pskv_channel *channel, pskv_slice bytes)
{
    size_t offset = 0;
    do {
        size_t size = PSKV_MIN(bytes.size - offset, PSKV_GATHER_PART_BYTES);
        pskv_control part = {
            .type = PSKV_GATHER,
            .gather = {offset, bytes.size},
            .payload = {bytes.owner, bytes.data + offset, size},
        };
        pskv_channel_send(channel, &part);
        offset += size;
    } while (offset < bytes.size);
}

bool pskv_channel_accept(pskv_channel *channel, const pskv_control *control)
{
    for (; channel->acknowledged < PSKV_MIN(control->acknowledged, channel->sent);
         channel->acknowledged++)
        pskv_message_free(pskv_messages_pop(&channel->unacknowledged));
    if (control->number == 0)
        return true;
    if (control->number != channel->received + 1)
        return false;
    channel->received++;
    return true;
}
