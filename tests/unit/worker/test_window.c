/* The window against a model of a link: a queue that drains at a fixed rate, then a delay. */
#include "common/base/memory.h"
#include "tests/unit/support/unit.h"
#include "worker/lib/core/window.h"

#define MIB ((size_t)1 << 20)
#define PIECE_BYTES (MIB >> 1)
#define PIECES 600

typedef struct outcome {
    double share; /* of the link's rate, over the last five sixths */
    size_t window_bytes;
} outcome;

static outcome transfer(pskv_window *window, uint64_t *now_us, double bytes_per_us,
                        uint64_t delay_us)
{
    uint64_t arrivals_us[PIECES], free_us = 0, piece_us = (uint64_t)(PIECE_BYTES / bytes_per_us);
    for (size_t sent = 0, delivered = 0; delivered < PIECES; delivered++) {
        while (sent < PIECES && pskv_window_used(window) < pskv_window_bytes(window)) {
            pskv_window_send(window, PIECE_BYTES, *now_us);
            free_us = PSKV_MAX(free_us, *now_us) + piece_us;
            arrivals_us[sent++] = free_us + delay_us;
        }
        *now_us = arrivals_us[delivered];
        pskv_window_deliver(window, PIECE_BYTES, *now_us);
    }
    size_t first = PIECES / 6;
    return (outcome){(double)((PIECES - 1 - first) * piece_us) /
                         (double)(arrivals_us[PIECES - 1] - arrivals_us[first]),
                     pskv_window_bytes(window)};
}

static void it_fills_a_link_and_queues_no_more_than_as_much_again(void)
{
    const double rates[] = {12.5, 62.5, 125, 312.5}; /* 0.1 to 2.5 Gbit/s */
    const uint64_t delays_us[] = {50, 2000, 50000};
    for (size_t r = 0; r < PSKV_COUNT(rates); r++) {
        for (size_t d = 0; d < PSKV_COUNT(delays_us); d++) {
            pskv_window window = {.least_bytes = MIB, .most_bytes = 24 * MIB};
            uint64_t now_us = 0;
            outcome result = transfer(&window, &now_us, rates[r], delays_us[d]);
            CU_ASSERT(result.share > 0.99);
            CU_ASSERT(result.window_bytes <=
                      2.01 * (rates[r] * (double)delays_us[d] + PIECE_BYTES));
        }
    }
}

static void it_keeps_its_bounds_and_shrinks_with_the_link(void)
{
    pskv_window window = {.least_bytes = 2 * MIB, .most_bytes = 8 * MIB};
    uint64_t now_us = 0;
    CU_ASSERT_EQUAL(transfer(&window, &now_us, 1250, 50000).window_bytes, 8 * MIB);
    transfer(&window, &now_us, 5, 50000);
    CU_ASSERT_EQUAL(transfer(&window, &now_us, 5, 50000).window_bytes, 2 * MIB);
}

static void time_that_is_spent_working_is_not_taken_for_distance(void)
{
    pskv_window window = {.least_bytes = MIB, .most_bytes = 24 * MIB};
    pskv_window_note_trip(&window, 100);
    /* One core makes a window of pieces, sums them, and only then reads the answers. */
    for (uint64_t now_us = 0; now_us < 1000000;) {
        size_t count = 0;
        for (; pskv_window_used(&window) < pskv_window_bytes(&window); count++)
            pskv_window_send(&window, PIECE_BYTES, now_us);
        now_us += 2000;
        for (; count > 0; count--)
            pskv_window_deliver(&window, PIECE_BYTES, now_us);
    }
    CU_ASSERT_EQUAL(pskv_window_bytes(&window), MIB);
}

static void a_longer_path_is_learnt_after_a_restart(void)
{
    pskv_window window = {.least_bytes = MIB, .most_bytes = 24 * MIB};
    uint64_t now_us = 0;
    transfer(&window, &now_us, 125, 50);
    pskv_window_restart(&window);
    CU_ASSERT(transfer(&window, &now_us, 125, 50000).share > 0.99);
}

UNIT_CASES(UNIT_CASE(it_fills_a_link_and_queues_no_more_than_as_much_again),
           UNIT_CASE(it_keeps_its_bounds_and_shrinks_with_the_link),
           UNIT_CASE(time_that_is_spent_working_is_not_taken_for_distance),
           UNIT_CASE(a_longer_path_is_learnt_after_a_restart))
