/* What a server's partitions have for workers and observers, until it is sent. */
#pragma once

#include "server/partition/outbox.h"

typedef struct pskv_answers {
    pskv_outbox outbox; /* where they are joined */
    struct pskv_given_answer *given;
    size_t count, capacity;
    bool is_mixed; /* they are of several partitions */
} pskv_answers;

void pskv_answers_init(pskv_answers *answers, uint64_t job_id, uint32_t num_workers);
void pskv_answers_clear(pskv_answers *answers);
/* Takes over a message whose peer is a rank. Those of one partition keep their order. */
void pskv_answers_add(pskv_answers *answers, uint32_t partition, pskv_message *message);
/* Appends them all, in as few messages as is worth while. */
void pskv_answers_flush(pskv_answers *answers, pskv_messages *messages);
