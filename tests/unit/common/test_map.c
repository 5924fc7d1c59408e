#include <stdbool.h>

#include "common/base/map.h"
#include "common/base/random.h"
#include "tests/unit/support/unit.h"

static void agrees_with_an_array_under_random_changes(void)
{
    enum {
        KEYS = 300
    };
    uint64_t keys[KEYS], seed = 1;
    bool present[KEYS] = {false};
    for (size_t i = 0; i < KEYS; i++)
        keys[i] = i;
    pskv_map map = {0};
    size_t count = 0;
    for (int step = 0; step < 50000; step++) {
        uint64_t *key = &keys[pskv_random_below(&seed, KEYS)];
        CU_ASSERT_FATAL(pskv_map_get(&map, key, sizeof *key) == (present[*key] ? key : NULL));
        if (present[*key])
            CU_ASSERT_FATAL(pskv_map_remove(&map, key, sizeof *key) == key)
        else
            pskv_map_put(&map, key, sizeof *key, key);
        present[*key] = !present[*key];
        count = present[*key] ? count + 1 : count - 1;
    }
    size_t visited = 0;
    for (size_t cursor = 0; pskv_map_next(&map, &cursor);)
        visited++;
    CU_ASSERT_EQUAL(visited, count);
    pskv_map_clear(&map);
}

UNIT_CASES(UNIT_CASE(agrees_with_an_array_under_random_changes))
