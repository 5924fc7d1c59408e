#include "server/answers.h"

#include <stdlib.h>

#include "common/base/memory.h"

typedef struct pskv_given_answer {
    uint64_t order;
    pskv_message *message;
} given_answer;

void pskv_answers_init(pskv_answers *answers, uint64_t job_id, uint32_t num_workers)
{
    *answers = (pskv_answers){0};
    pskv_outbox_init(&answers->outbox, job_id, num_workers);
}

void pskv_answers_clear(pskv_answers *answers)
{
    for (size_t i = 0; i < answers->count; i++)
        pskv_message_free(answers->given[i].message);
    free(answers->given);
    pskv_outbox_clear(&answers->outbox);
}

void pskv_answers_add(pskv_answers *answers, uint32_t partition, pskv_message *message)
{
    answers->given = pskv_memory_grow(answers->given, &answers->capacity, answers->count + 1,
                                      sizeof *answers->given);
    answers->given[answers->count] =
        (given_answer){(uint64_t)partition << 32 | answers->count, message};
    answers->count++;
    answers->is_mixed |= answers->given[0].order >> 32 != partition;
}

static int compare(const void *a, const void *b)
{
    uint64_t x = ((const given_answer *)a)->order, y = ((const given_answer *)b)->order;
    return (x > y) - (x < y);
}

/* A worker asks for rows partition by partition. In that order they are neighbours in their room.
 */
void pskv_answers_flush(pskv_answers *answers, pskv_messages *messages)
{
    if (answers->is_mixed)
        qsort(answers->given, answers->count, sizeof *answers->given, compare);
    for (size_t i = 0; answers->is_mixed && i < answers->count; i++)
        pskv_outbox_add(&answers->outbox, answers->given[i].message);
    pskv_outbox_flush(&answers->outbox, messages);
    for (size_t i = 0; !answers->is_mixed && i < answers->count; i++)
        STAILQ_INSERT_TAIL(messages, answers->given[i].message, link);
    answers->count = 0;
    answers->is_mixed = false;
}
