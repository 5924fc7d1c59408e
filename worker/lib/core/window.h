/* How many bytes a link may have on their way. A small window keeps them in the processor's cache,
 * and a long link needs a large one, so it is twice what the link carries in its shortest round
 * trip, within bounds. Set the bounds and zero the rest. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct pskv_window {
    size_t least_bytes, most_bytes;
    size_t pipe_bytes;        /* the most that a round trip has carried, fading */
    uint64_t trip_us;         /* the shortest seen; 0 before any */
    uint64_t sent, delivered; /* bytes, ever */
    uint64_t mark;            /* a trip is timed until `delivered` reaches this; 0 if none is */
    uint64_t mark_us, mark_delivered; /* at that trip's start */
} pskv_window;

size_t pskv_window_bytes(const pskv_window *window);
/* The bytes that were sent and not delivered. */
static inline uint64_t pskv_window_used(const pskv_window *window)
{
    return window->sent - window->delivered;
}

void pskv_window_send(pskv_window *window, size_t bytes, uint64_t now_us);
void pskv_window_deliver(pskv_window *window, size_t bytes, uint64_t now_us);
/* The round trip of a ping. That of a piece includes the time to make and to sum those around it.
 */
void pskv_window_note_trip(pskv_window *window, uint64_t trip_us);
/* Forgets what was measured, as the path may have changed. */
void pskv_window_restart(pskv_window *window);
