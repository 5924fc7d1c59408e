#include <stdlib.h>

#include "common/base/memory.h"
#include "server/partition/spare_rounds.h"
#include "tests/unit/support/unit.h"

enum {
    PARTITIONS = 24,
    ROUNDS = 1000
};

static size_t take_all(pskv_spare_rounds *spares)
{
    size_t count = 0;
    for (void *round; (round = pskv_spare_rounds_take(spares, 1)); count++)
        free(round);
    pskv_spare_rounds_free(spares);
    return count;
}

static void turns_that_overlap_leave_one_full_stack(void)
{
    pskv_spare_rounds *own[PARTITIONS] = {NULL}, *_Atomic shared = NULL;
    for (size_t i = 0; i < PARTITIONS; i++)
        pskv_spare_rounds_borrow(&own[i], &shared);
    for (size_t i = 0; i < PARTITIONS; i++) {
        for (size_t each = 0; each < ROUNDS; each++)
            pskv_spare_rounds_add(&own[i], pskv_memory_new(1, 1), 4);
        pskv_spare_rounds_pass_on(&own[i], &shared);
    }
    size_t kept = 0;
    for (size_t i = 0; i < PARTITIONS; i++)
        kept += take_all(own[i]);
    CU_ASSERT(take_all(shared) == ROUNDS && kept < ROUNDS / 2);
}

UNIT_CASES(UNIT_CASE(turns_that_overlap_leave_one_full_stack))
