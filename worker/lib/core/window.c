#include "worker/lib/core/window.h"

#include "common/base/memory.h"

/* Each trip that carries less takes this part off the estimate, so that short calls and waits for
 * other workers between long transfers do not undo it. */
#define FADING 32

size_t pskv_window_bytes(const pskv_window *window)
{
    return PSKV_MIN(PSKV_MAX(2 * window->pipe_bytes, window->least_bytes), window->most_bytes);
}

void pskv_window_send(pskv_window *window, size_t bytes, uint64_t now_us)
{
    window->sent += bytes;
    if (window->mark)
        return;
    window->mark = window->sent;
    window->mark_us = now_us;
    window->mark_delivered = window->delivered;
}

void pskv_window_note_trip(pskv_window *window, uint64_t trip_us)
{
    if (window->trip_us == 0 || trip_us < window->trip_us)
        window->trip_us = PSKV_MAX(trip_us, 1);
}

void pskv_window_deliver(pskv_window *window, size_t bytes, uint64_t now_us)
{
    window->delivered += bytes;
    if (!window->mark || window->delivered < window->mark)
        return;
    window->mark = 0;
    uint64_t took_us = PSKV_MAX(now_us - window->mark_us, 1);
    pskv_window_note_trip(window, took_us);
    size_t carried = (window->delivered - window->mark_delivered) * window->trip_us / took_us;
    window->pipe_bytes = PSKV_MAX(carried, window->pipe_bytes - window->pipe_bytes / FADING);
}

void pskv_window_restart(pskv_window *window)
{
    window->pipe_bytes = 0;
    window->trip_us = window->mark = 0;
}
