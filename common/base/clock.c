#include "common/base/clock.h"

#include <time.h>

#include "common/base/memory.h"

#define LONGEST_SLEEP_US (250 * PSKV_MS)

uint64_t pskv_clock_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * PSKV_SECOND + (uint64_t)now.tv_nsec / 1000;
}

uint64_t pskv_clock_read(pskv_clock *clock)
{
    uint64_t read_us = pskv_clock_us();
    if (clock->read_us)
        clock->now_us += PSKV_MIN(read_us - clock->read_us, LONGEST_SLEEP_US + 50 * PSKV_MS);
    clock->read_us = read_us;
    return clock->now_us;
}

int pskv_clock_timeout_ms(uint64_t now_us, uint64_t deadline_us)
{
    if (deadline_us <= now_us)
        return 0;
    return (int)((PSKV_MIN(deadline_us - now_us, LONGEST_SLEEP_US) + PSKV_MS - 1) / PSKV_MS);
}
