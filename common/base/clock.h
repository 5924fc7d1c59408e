/* Time for the drivers. Cores never read a clock: they are told the time, in microseconds. */
#pragma once

#include <stdint.h>

#define PSKV_NEVER UINT64_MAX
#define PSKV_MS UINT64_C(1000)
#define PSKV_SECOND UINT64_C(1000000)

uint64_t pskv_clock_us(void);

/* A clock that leaves out time in which the process did not run, so that a job that was suspended
 * as a whole does not wake to find its peers silent. Start from zeroes, and read it at least as
 * often as pskv_clock_timeout_ms says. */
typedef struct pskv_clock {
    uint64_t read_us, now_us;
} pskv_clock;
uint64_t pskv_clock_read(pskv_clock *clock);

/* How long to sleep for a deadline: rounded up, and at most a quarter of a second. */
int pskv_clock_timeout_ms(uint64_t now_us, uint64_t deadline_us);
