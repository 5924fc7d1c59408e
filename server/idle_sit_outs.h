/* In each collective, every worker tells every partition that it sits out. Mostly no round is open
 * then, and a turn for each partition would cost several times what the message does. So an idle
 * server keeps the latest word of each worker, and hands them on when it next has work. */
#pragma once

#include "server/turns.h"

/* Start from zeroes, with room in `by_rank` for every worker. */
typedef struct pskv_idle_sit_outs {
    pskv_piece *by_rank; /* with no flags where there is none */
    bool is_idle;        /* as it was found to be, and nothing has happened since */
    bool has_any;
} pskv_idle_sit_outs;

/* Keeps a living worker's batch for all partitions, if it may. The caller then answers it. */
bool pskv_idle_sit_outs_keep(pskv_idle_sit_outs *self, const pskv_turns *turns,
                             const pskv_data *batch);
/* Call it before queueing any event. */
void pskv_idle_sit_outs_hand_on(pskv_idle_sit_outs *self, const pskv_turns *turns,
                                uint32_t num_workers);
