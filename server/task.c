#include "server/task.h"

#include <math.h>

#include "common/tensor/dtype.h"

static bool is_finite(const pskv_sum *sum)
{
    double largest = 0;
    if (sum->partial)
        largest = pskv_kernels_max_abs(sum->kernels, pskv_dtype_wide(sum->dtype), sum->partial,
                                       sum->count);
    for (size_t i = 0; i < sum->num_terms && isfinite(largest); i++)
        largest = pskv_kernels_max_abs(sum->kernels, sum->dtype, sum->terms[i].data, sum->count);
    return isfinite(largest);
}

void pskv_task_run(pskv_task *task)
{
    task->result = PSKV_TASK_DONE;
    if (!task->optimizer)
        pskv_update_fold(&task->sum, task->output);
    else if (task->vet && !is_finite(&task->sum))
        task->result = PSKV_TASK_NONFINITE;
    else if (!pskv_update_apply(&task->sum, task->total_weight, task->optimizer, task->state,
                                task->value, task->output))
        task->result = PSKV_TASK_NO_MEMORY;
}

pskv_task *pskv_tasks_pop(pskv_tasks *tasks)
{
    pskv_task *task = STAILQ_FIRST(tasks);
    if (task)
        STAILQ_REMOVE_HEAD(tasks, link);
    return task;
}
