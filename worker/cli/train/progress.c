#include "worker/cli/train/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define REDRAW_US (100 * PSKV_MS)

pskv_progress pskv_progress_start(uint64_t epochs, bool silent)
{
    const char *terminal = getenv("TERM");
    bool dumb = terminal && strcmp(terminal, "dumb") == 0;
    return (pskv_progress){
        .silent = silent, .on_terminal = isatty(STDOUT_FILENO) && !dumb, .epochs = epochs};
}

void pskv_progress_begin_epoch(pskv_progress *progress, uint64_t epoch)
{
    progress->epoch = epoch + 1;
    progress->epoch_start_us = pskv_clock_us();
}

static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

void pskv_progress_step(pskv_progress *progress, double fraction, const pskv_score *so_far)
{
    uint64_t now_us = pskv_clock_us();
    if (progress->silent || !progress->on_terminal || now_us - progress->drawn_us < REDRAW_US)
        return;
    char bar[31] = {0}, line[160];
    for (size_t i = 0; i + 1 < sizeof bar; i++)
        bar[i] = (double)i < fraction * (sizeof bar - 1) ? '#' : '.';
    snprintf(line, sizeof line, "epoch %" PRIu64 "/%" PRIu64 "  [%s] %3.0f%%  loss %.4f",
             progress->epoch, progress->epochs, bar, 100 * fraction, so_far->loss / so_far->weight);
    /* A line that wrapped could not be overwritten. */
    printf("\r%.*s\033[K", terminal_columns() - 1, line);
    fflush(stdout);
    progress->drawn_us = now_us;
    progress->bar_is_shown = true;
}

void pskv_progress_clear(pskv_progress *progress)
{
    if (progress->bar_is_shown)
        fputs("\r\033[K", stdout);
    progress->bar_is_shown = false;
}

void pskv_progress_end_epoch(pskv_progress *progress, const pskv_score *score)
{
    if (progress->silent)
        return;
    pskv_progress_clear(progress);
    uint64_t elapsed_us = PSKV_MAX(pskv_clock_us() - progress->epoch_start_us, 1);
    double seconds = (double)elapsed_us / PSKV_SECOND;
    printf("epoch %" PRIu64 "/%" PRIu64 "  loss %.4f  accuracy %.4f  %.1f s  %.0f examples/s\n",
           progress->epoch, progress->epochs, score->loss / score->weight,
           score->correct / score->weight, seconds,
           (score->rows - progress->rows_before) / seconds);
    progress->rows_before = 0;
    fflush(stdout);
}
