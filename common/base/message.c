#include "common/base/message.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

pskv_message *pskv_message_new(uint64_t peer, pskv_slice header, size_t max_parts)
{
    /* Unlike calloc, malloc uses the thread's cache. */
    pskv_message *message =
        pskv_memory_must_have(malloc(sizeof *message + max_parts * sizeof(pskv_slice)));
    *message = (pskv_message){.peer = peer, .header = header};
    return message;
}

void pskv_message_add(pskv_message *message, pskv_slice part)
{
    if (part.size == 0) {
        pskv_slice_drop(&part);
        return;
    }
    message->parts[message->num_parts++] = part;
    message->payload_bytes += part.size;
}

pskv_slice pskv_message_payload(const pskv_message *message)
{
    return message->num_parts ? message->parts[0] : (pskv_slice){0};
}

pskv_message *pskv_message_joined(const pskv_message *message)
{
    pskv_slice payload;
    if (message->num_parts <= 1) {
        payload = pskv_slice_ref(pskv_message_payload(message));
    } else {
        pskv_buffer *buffer = pskv_buffer_new(message->payload_bytes);
        if (!buffer)
            return NULL;
        uint8_t *to = buffer->data;
        for (size_t i = 0; i < message->num_parts; i++)
            to = mempcpy(to, message->parts[i].data, message->parts[i].size);
        payload = pskv_slice_of(buffer);
    }
    pskv_message *joined = pskv_message_new(message->peer, pskv_slice_ref(message->header), 1);
    pskv_message_add(joined, payload);
    joined->room = pskv_buffer_ref(message->room);
    return joined;
}

void pskv_message_free(pskv_message *message)
{
    if (!message)
        return;
    pskv_slice_drop(&message->header);
    pskv_buffer_unref(message->room);
    for (size_t i = 0; i < message->num_parts; i++)
        pskv_slice_drop(&message->parts[i]);
    free(message);
}

pskv_message *pskv_messages_pop(pskv_messages *queue)
{
    pskv_message *message = STAILQ_FIRST(queue);
    if (message)
        STAILQ_REMOVE_HEAD(queue, link);
    return message;
}

void pskv_messages_clear(pskv_messages *queue)
{
    while (!STAILQ_EMPTY(queue))
        pskv_message_free(pskv_messages_pop(queue));
}
