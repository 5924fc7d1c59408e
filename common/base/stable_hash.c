#include "common/base/stable_hash.h"

#include <string.h>

#include "common/base/random.h"

uint64_t pskv_hash(const void *bytes, size_t size)
{
    const uint8_t *at = bytes;
    uint64_t hash = pskv_mix(size + 1), word;
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = pskv_mix(hash ^ word);
    }
    word = 0;
    for (size_t i = 0; i < size; i++)
        word |= (uint64_t)at[i] << (8 * i);
    return pskv_mix(hash ^ word);
}
