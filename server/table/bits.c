#include "server/table/bits.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

void pskv_bits_set(pskv_bits *bits, size_t number)
{
    bits->words =
        pskv_memory_grow(bits->words, &bits->num_words, number / 64 + 1, sizeof *bits->words);
    bits->words[number / 64] |= UINT64_C(1) << number % 64;
}

void pskv_bits_fill(pskv_bits *bits, size_t count)
{
    bits->num_words = count / 64 + 1;
    bits->words =
        pskv_memory_must_have(reallocarray(bits->words, bits->num_words, sizeof *bits->words));
    memset(bits->words, 0xff, count / 64 * sizeof *bits->words);
    bits->words[count / 64] = (UINT64_C(1) << count % 64) - 1;
}

void pskv_bits_clear(pskv_bits *bits)
{
    free(bits->words);
    *bits = (pskv_bits){0};
}

void pskv_bits_keep(pskv_bits bits, pskv_bits other, bool wanted)
{
    for (size_t i = 0; i < bits.num_words; i++) {
        uint64_t word = i < other.num_words ? other.words[i] : 0;
        bits.words[i] &= wanted ? word : ~word;
    }
}

size_t pskv_bits_count(pskv_bits bits)
{
    size_t count = 0;
    for (size_t i = 0; i < bits.num_words; i++)
        count += (size_t)__builtin_popcountll(bits.words[i]);
    return count;
}

size_t pskv_bits_next(pskv_bits bits, size_t number)
{
    size_t i = number / 64;
    uint64_t word = bits.words[i] & UINT64_MAX << number % 64;
    while (word == 0)
        word = bits.words[++i];
    return i * 64 + (size_t)__builtin_ctzll(word);
}
