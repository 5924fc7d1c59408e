/* How the row ids of a list lie in memory. They need not be aligned. */
#pragma once

#include <stdint.h>
#include <string.h>

typedef struct pskv_id_layout {
    size_t id_bytes; /* 4 or 8 */
    size_t stride;
} pskv_id_layout;

#define PSKV_ARRAY_OF_IDS ((pskv_id_layout){sizeof(uint64_t), sizeof(uint64_t)})

static inline uint64_t pskv_id_at(const void *ids, pskv_id_layout layout, size_t index)
{
    const uint8_t *at = (const uint8_t *)ids + index * layout.stride;
    uint64_t id = 0; /* little-endian */
    if (layout.id_bytes == sizeof id)
        memcpy(&id, at, sizeof id);
    else
        memcpy(&id, at, sizeof(uint32_t));
    return id;
}

static inline void pskv_id_put(void *ids, pskv_id_layout layout, size_t index, uint64_t id)
{
    uint8_t *at = (uint8_t *)ids + index * layout.stride;
    if (layout.id_bytes == sizeof id)
        memcpy(at, &id, sizeof id);
    else
        memcpy(at, &id, sizeof(uint32_t));
}
