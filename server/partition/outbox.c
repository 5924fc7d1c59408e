#include "server/partition/outbox.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/role.h"

/* So many builders keep their arrays from one flush to the next, and the others only small ones. */
#define KEPT_BUILDERS 8
#define KEPT_PIECES 16
/* Above this, a message of several parts is not worth the copy that it may take to join it to
 * another. */
#define MOST_JOINED_BYTES ((size_t)64 << 10)

void pskv_outbox_init(pskv_outbox *outbox, uint64_t job_id, uint32_t num_workers)
{
    *outbox = (pskv_outbox){job_id, .builder_of = pskv_memory_new(num_workers + PSKV_MAX_OBSERVERS,
                                                                  sizeof *outbox->builder_of)};
    STAILQ_INIT(&outbox->messages);
}

void pskv_outbox_clear(pskv_outbox *outbox)
{
    pskv_messages unsent = STAILQ_HEAD_INITIALIZER(unsent);
    pskv_outbox_flush(outbox, &unsent);
    pskv_messages_clear(&unsent);
    for (size_t i = 0; i < outbox->capacity; i++)
        pskv_builder_clear(&outbox->builders[i]);
    free(outbox->builders);
    free(outbox->builder_of);
}

pskv_message_builder *pskv_outbox_open(pskv_outbox *outbox, uint32_t rank, uint32_t incarnation)
{
    if (!outbox->builder_of[rank]) {
        outbox->builders = pskv_memory_grow(outbox->builders, &outbox->capacity,
                                            outbox->num_builders + 1, sizeof *outbox->builders);
        outbox->builder_of[rank] = (uint16_t)++outbox->num_builders;
    }
    pskv_message_builder *builder = &outbox->builders[outbox->builder_of[rank] - 1];
    if (builder->num_pieces > 0 && builder->sender.incarnation == incarnation)
        return builder;
    pskv_builder_flush(builder);
    builder->type = PSKV_ANSWERS;
    builder->sender = (pskv_sender){outbox->job_id, rank, incarnation};
    builder->peer = rank;
    builder->outbox = &outbox->messages;
    return builder;
}

void pskv_outbox_add(pskv_outbox *outbox, pskv_message *message)
{
    pskv_data data = {.type = PSKV_PING};
    if (!outbox->is_muted &&
        (message->payload_bytes <= MOST_JOINED_BYTES || message->num_parts == 1))
        pskv_data_decode(message, &data);
    if (data.type == PSKV_ANSWERS)
        pskv_builder_add_answers(
            pskv_outbox_open(outbox, data.sender.rank, data.sender.incarnation), message, &data);
    if (outbox->is_muted || data.type == PSKV_ANSWERS)
        pskv_message_free(message);
    else
        STAILQ_INSERT_TAIL(&outbox->messages, message, link);
    pskv_data_clear(&data);
}

void pskv_outbox_flush(pskv_outbox *outbox, pskv_messages *messages)
{
    for (size_t i = 0; i < outbox->num_builders; i++) {
        pskv_message_builder *builder = &outbox->builders[i];
        pskv_builder_flush(builder);
        outbox->builder_of[builder->peer] = 0;
        if (i >= KEPT_BUILDERS && builder->pieces_capacity > KEPT_PIECES) {
            pskv_builder_clear(builder);
            *builder = (pskv_message_builder){0};
        }
    }
    outbox->num_builders = 0;
    STAILQ_CONCAT(messages, &outbox->messages);
}
