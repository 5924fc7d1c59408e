/* Training progress on standard output: a line for each epoch and, on a terminal, a moving bar. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "worker/cli/common/score.h"

typedef struct pskv_progress {
    bool silent, on_terminal, bar_is_shown;
    uint64_t epoch, epochs; /* `epoch` counts from 1 */
    uint64_t epoch_start_us, drawn_us;
    double rows_before; /* of this epoch, trained before a resume */
} pskv_progress;

pskv_progress pskv_progress_start(uint64_t epochs, bool silent);
/* `epoch` counts from 0. */
void pskv_progress_begin_epoch(pskv_progress *progress, uint64_t epoch);
void pskv_progress_step(pskv_progress *progress, double fraction, const pskv_score *so_far);
void pskv_progress_end_epoch(pskv_progress *progress, const pskv_score *score);
/* Takes the bar away, so that whatever is printed next has the line to itself. */
void pskv_progress_clear(pskv_progress *progress);
