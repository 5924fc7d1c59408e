/* All that a row store has, as bytes to compare, with what has expired but is still there. */
#pragma once

#include "common/base/memory.h"
#include "server/table/candidate_shard.h"
#include "server/table/record.h"

/* Its rows and its candidates in the order in which they lie, and then what it has dropped. The
 * caller frees the result. */
static inline uint8_t *store_bytes(const pskv_row_store *store, size_t *size)
{
    const pskv_candidates *candidates = &store->candidates;
    const moment time = moment_at(candidates, store->version);
    size_t record_bytes = pskv_record_bytes(store);
    *size = store->count * record_bytes + candidates->count * sizeof(pskv_saved_candidate) +
            sizeof store->dropped;
    uint8_t *bytes = pskv_memory_new(*size, 1), *to = bytes;
    for (uint32_t row = 0; row < store->count; row++, to += record_bytes)
        pskv_record_read(store, row, to);
    for (uint32_t number = 0; candidates->count > 0 && number < PSKV_CANDIDATE_SHARDS; number++) {
        const pskv_candidate_shard *shard = &candidates->shards[number];
        for (uint32_t slot = 0, left = shard->count; left > 0; slot++) {
            uint32_t mark = mark_in(shard, slot);
            if (!mark)
                continue;
            pskv_saved_candidate saved = {
                whole_id(&shard->groups[slot / GROUP_SLOTS], slot % GROUP_SLOTS, number),
                count_of(time, mark), shifted_age(time, mark) >> candidates->count_bits};
            to = mempcpy(to, &saved, sizeof saved);
            left--;
        }
    }
    memcpy(to, &store->dropped, sizeof store->dropped);
    return bytes;
}
