/* A link's queue against a plain array that is searched. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "tests/unit/support/unit.h"
#include "worker/lib/core/send_queue.h"

static void the_highest_priority_comes_first_and_then_the_oldest(void)
{
    uint64_t seed = 1, order = 0;
    pskv_send_queue queue = {0};
    pskv_queued model[2000];
    size_t count = 0;
    for (size_t phase = 0; phase < 300; phase++) {
        uint64_t priorities = phase % 3 ? 1 : 4, pushes_in_ten = 2 + pskv_random_below(&seed, 6);
        for (size_t step = 0; step < 200; step++) {
            if (count < PSKV_COUNT(model) && pskv_random_below(&seed, 10) < pushes_in_ten) {
                model[count] = (pskv_queued){
                    .order = order++, .priority = (int32_t)pskv_random_below(&seed, priorities)};
                pskv_send_queue_push(&queue, model[count++]);
            } else if (count > 0) {
                size_t first = 0;
                for (size_t i = 1; i < count; i++)
                    if (model[i].priority > model[first].priority)
                        first = i;
                CU_ASSERT_FATAL(queue.count == count && queue.heap[0].order == model[first].order);
                memmove(&model[first], &model[first + 1], (--count - first) * sizeof *model);
                pskv_send_queue_pop(&queue);
            }
        }
    }
    CU_ASSERT(queue.capacity <= 4 * PSKV_COUNT(model));
    free(queue.storage);
}

UNIT_CASES(UNIT_CASE(the_highest_priority_comes_first_and_then_the_oldest))
