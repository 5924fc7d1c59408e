/* A bit for each row, or for each group of candidates. Those past the end are 0. Start from zeroes.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct pskv_bits {
    uint64_t *words;
    size_t num_words;
} pskv_bits;

static inline bool pskv_bits_get(pskv_bits bits, size_t number)
{
    return number / 64 < bits.num_words && bits.words[number / 64] >> number % 64 & 1;
}

static inline void pskv_bits_unset(pskv_bits bits, size_t number)
{
    if (number / 64 < bits.num_words)
        bits.words[number / 64] &= ~(UINT64_C(1) << number % 64);
}

/* Makes room if need be. */
void pskv_bits_set(pskv_bits *bits, size_t number);
/* Sets the first `count`, and no others. Afterwards `words` is not NULL. */
void pskv_bits_fill(pskv_bits *bits, size_t count);
void pskv_bits_clear(pskv_bits *bits);
/* Unsets those that differ from `wanted` in `other`. */
void pskv_bits_keep(pskv_bits bits, pskv_bits other, bool wanted);
size_t pskv_bits_count(pskv_bits bits);
/* The first that is set, from `number` on. There must be one. */
size_t pskv_bits_next(pskv_bits bits, size_t number);
