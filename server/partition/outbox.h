/* What is to be sent to workers and observers, with their ranks as the peers. Answers to one rank
 * share messages. */
#pragma once

#include "common/wire/message_builder.h"

typedef struct pskv_outbox {
    uint64_t job_id;
    bool is_muted; /* it drops all that it is given */
    pskv_messages messages;
    uint16_t *builder_of; /* for each rank, 1 + the index of its builder, or 0 */
    pskv_message_builder *builders;
    size_t num_builders, capacity;
} pskv_outbox;

void pskv_outbox_init(pskv_outbox *outbox, uint64_t job_id, uint32_t num_workers);
void pskv_outbox_clear(pskv_outbox *outbox);

pskv_message_builder *pskv_outbox_open(pskv_outbox *outbox, uint32_t rank, uint32_t incarnation);

/* Borrows `bytes`. */
static inline void pskv_outbox_answer(pskv_outbox *outbox, uint32_t rank, uint32_t incarnation,
                                      pskv_piece answer, pskv_slice bytes)
{
    if (!outbox->is_muted)
        pskv_builder_add_answer(pskv_outbox_open(outbox, rank, incarnation), answer, bytes);
}

/* Takes over a message of any type. If it has answers, they may join the rank's others. */
void pskv_outbox_add(pskv_outbox *outbox, pskv_message *message);
/* Appends all that it has been given. */
void pskv_outbox_flush(pskv_outbox *outbox, pskv_messages *messages);
