/* Random numbers. The seeded ones (SplitMix64) are the same on every host, and not for secrets. */
#pragma once

#include <stdint.h>

/* From the system's random source; never 0. */
uint64_t pskv_random_nonce(void);

/* A bijection that spreads every input bit over the output. */
static inline uint64_t pskv_mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

/* `state` starts as the seed. */
static inline uint64_t pskv_random_next(uint64_t *state)
{
    return pskv_mix(*state += UINT64_C(0x9e3779b97f4a7c15));
}

/* In [0, bound). */
static inline uint64_t pskv_random_below(uint64_t *state, uint64_t bound)
{
    return (uint64_t)(((__uint128_t)pskv_random_next(state) * bound) >> 64);
}

/* In [0, 1). */
static inline double pskv_random_unit(uint64_t *state)
{
    return (double)(pskv_random_next(state) >> 11) * 0x1p-53;
}
