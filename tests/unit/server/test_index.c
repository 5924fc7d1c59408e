#include "common/base/random.h"
#include "server/table/index.h"
#include "tests/unit/support/unit.h"

enum {
    ROWS = 6000 /* enough for many shards */
};

static size_t times_offered(const pskv_index *index, uint64_t hash, uint32_t wanted)
{
    pskv_index_cursor cursor = pskv_index_search(index, hash);
    size_t times = 0;
    for (uint32_t row; (row = pskv_index_next(&cursor)) != PSKV_NO_ROW;)
        times += row == wanted;
    return times;
}

static uint32_t capacity_of(const pskv_index *index, size_t shard)
{
    return index->shards ? index->shards[shard].capacity : 0;
}

static uint64_t total_slots(const pskv_index *index)
{
    uint64_t slots = index->only.capacity;
    for (size_t i = 0; i < PSKV_INDEX_SHARDS; i++)
        slots += capacity_of(index, i);
    return slots;
}

/* Row r has hashes[r], and the model is a flag for each row. */
static void compare_with_flags(const uint64_t *hashes, uint32_t rows, int steps)
{
    bool present[ROWS] = {false};
    pskv_index index = {0};
    uint64_t seed = 1, firsts = 0;
    for (int step = 0; step < steps; step++) {
        uint32_t row = (uint32_t)pskv_random_below(&seed, rows);
        bool filling = step / (steps / 4) % 2 == 0;
        if (present[row] && (!filling || step % 8 == 0)) {
            pskv_index_remove(&index, hashes[row], row);
            present[row] = false;
        } else if (!present[row] && (filling || step % 8 == 0)) {
            pskv_index_cursor cursor = pskv_index_search(&index, hashes[row]);
            bool is_first = pskv_index_next(&cursor) == PSKV_NO_ROW;
            bool is_added = step % 2 && pskv_index_add_first(&index, hashes[row], row);
            CU_ASSERT_FATAL(is_added ? is_first : pskv_index_add(&index, hashes[row], row));
            firsts += is_added;
            present[row] = true;
        }
        if (step % 3 == 0)
            pskv_index_trim(&index, hashes[row]);
        for (uint32_t each = 0; each < rows && step % 1000 == 0; each++)
            CU_ASSERT_FATAL(times_offered(&index, hashes[each], each) == present[each]);
    }
    CU_ASSERT((index.shards != NULL) == (rows == ROWS) && firsts > 0);
    pskv_index_clear(&index);
}

static void agrees_with_flags_under_random_changes(void)
{
    uint64_t hashes[ROWS];
    for (size_t row = 0; row < ROWS; row++)
        hashes[row] = pskv_mix(row);
    compare_with_flags(hashes, ROWS, 100000);
}

/* One shard and few tags, at both of its ends: long runs that wrap around. */
static void agrees_with_flags_when_hashes_collide(void)
{
    uint64_t hashes[ROWS];
    for (uint32_t row = 0; row < ROWS; row++)
        hashes[row] = (uint32_t)((row % 41 - 30) << 24);
    compare_with_flags(hashes, 2000, 16000);
}

static void grows_a_little_at_a_time_and_stays_small(void)
{
    pskv_index index = {0};
    uint32_t row = 0;
    while (row < 1000000) {
        uint32_t before[PSKV_INDEX_SHARDS];
        for (size_t i = 0; i < PSKV_INDEX_SHARDS; i++)
            before[i] = capacity_of(&index, i);
        for (uint32_t end = row + 2000; row < end; row++)
            CU_ASSERT_FATAL(pskv_index_add(&index, pskv_mix(row), row));
        size_t grown = 0;
        for (size_t i = 0; i < PSKV_INDEX_SHARDS; i++)
            grown += capacity_of(&index, i) != before[i];
        if (row > 500000)
            CU_ASSERT_FATAL(grown <= 5);
        CU_ASSERT_FATAL(total_slots(&index) * sizeof(pskv_index_slot) < 16 * (uint64_t)row);
    }
    while (row > 100000) {
        row--;
        pskv_index_remove(&index, pskv_mix(row), row);
        pskv_index_trim(&index, pskv_mix(row));
    }
    CU_ASSERT(total_slots(&index) * sizeof(pskv_index_slot) < 16 * (uint64_t)row);
    pskv_index_clear(&index);
}

UNIT_CASES(UNIT_CASE(agrees_with_flags_under_random_changes),
           UNIT_CASE(agrees_with_flags_when_hashes_collide),
           UNIT_CASE(grows_a_little_at_a_time_and_stays_small))
