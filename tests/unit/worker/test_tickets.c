/* The limit on unspent tickets, in a one-process store. */
#include <string.h>

#include "pskv.h"
#include "tests/unit/support/unit.h"

static void past_the_limit_a_call_is_refused_until_a_ticket_is_spent(void)
{
    pskv_options options = PSKV_OPTIONS_INIT;
    options.local = 1;
    pskv_store *store;
    pskv_error error;
    float value = 1;
    CU_ASSERT_FATAL(pskv_open(&options, &store, &error) == PSKV_OK);
    pskv_tensor tensor = {.key = "w", .dtype = PSKV_FLOAT32, .value = &value};
    CU_ASSERT_FATAL(pskv_init(store, &tensor, 1, NULL, &error) == PSKV_OK);

    const uint64_t most = (1 << 20) + 4;
    pskv_ticket first, ticket;
    uint64_t count = pskv_push_async(store, NULL, 0, NULL, &first, &error) == PSKV_OK;
    while (count < most && pskv_push_async(store, NULL, 0, NULL, &ticket, &error) == PSKV_OK)
        count++;
    CU_ASSERT(count == most);

    float pushed = 2;
    pskv_item item = {
        .key = "w", .dtype = PSKV_FLOAT32, .count = 1, .value = &pushed, .out = &value};
    CU_ASSERT_FATAL(pskv_push_async(store, &item, 1, NULL, &ticket, &error) == PSKV_ERR_MEMORY);
    CU_ASSERT(strstr(error.message, "1048580 tickets are open") &&
              strstr(error.message, "wait for each"));
    CU_ASSERT(pskv_pull(store, &item, 1, NULL, &error) == PSKV_OK && value == 1);

    CU_ASSERT(pskv_test(store, first, &error) == PSKV_OK);
    CU_ASSERT(pskv_test(store, first, &error) == PSKV_ERR_ARGUMENT);
    CU_ASSERT_FATAL(pskv_pushpull_async(store, &item, 1, NULL, &ticket, &error) == PSKV_OK);
    CU_ASSERT(pskv_wait(store, ticket, -1, &error) == PSKV_OK && value == 2);
    CU_ASSERT(pskv_close(store, &error) == PSKV_OK);
    pskv_free(store);
}

UNIT_CASES(UNIT_CASE(past_the_limit_a_call_is_refused_until_a_ticket_is_spent))
