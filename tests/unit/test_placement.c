/* The scheduler's limit on keys, which a real job would need gigabytes to reach. */
#include <string.h>

#include "scheduler/state.h"
#include "tests/unit/unit.h"

static void the_key_after_the_last_is_refused(void)
{
    pskv_node server = {.join.memory_bytes = UINT64_MAX};
    pskv_holding holding = {0};
    pskv_scheduler scheduler = {
        .servers = &server, .holdings = &holding, .num_servers = 1, .chunk_bytes = 1024};
    pskv_key_spec spec = {.name = "w",
                          .dtype = PSKV_FLOAT32,
                          .mode = PSKV_MODE_SYNC,
                          .optimizer = PSKV_OPTIMIZER_INIT};
    pskv_error error;
    CU_ASSERT_FATAL(pskv_key_check(&spec, &error) == PSKV_OK);
    scheduler.num_keys = (1 << 22) - 1;
    CU_ASSERT(pskv_placement_plan(&scheduler, &spec, &error) == PSKV_OK);
    scheduler.num_keys++;
    CU_ASSERT_FATAL(pskv_placement_plan(&scheduler, &spec, &error) == PSKV_ERR_MEMORY);
    CU_ASSERT(strstr(error.message, "at most 2^22 keys") != NULL);
}

UNIT_CASES(UNIT_CASE(the_key_after_the_last_is_refused))
