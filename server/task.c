#include "server/task.h"

#include <math.h>

#include "common/tensor/dtype.h"
#include "server/image.h"
#include "server/table/sparse.h"

static bool is_finite(const pskv_sum *sum)
{
    double largest = 0;
    if (sum->partial)
        largest = pskv_kernels_max_abs(sum->kernels, pskv_dtype_wide(sum->dtype), sum->partial,
                                       sum->count);
    for (size_t i = 0; i < sum->num_terms && isfinite(largest); i++) {
        const void *data = sum->terms[i].data;
        if (!sum->coding.kind)
            largest = pskv_kernels_max_abs(sum->kernels, sum->dtype, data, sum->count);
        else if (!pskv_coding_is_finite(sum->kernels, sum->coding, data, sum->count))
            return false;
    }
    return isfinite(largest);
}

/* Only now have the messages that brought the pushes been freed, or been kept by somebody. */
static void strike_shared_echoes(const pskv_task *task)
{
    for (size_t i = 0; task->echoing && i < task->sum.num_terms; i++)
        if (task->echoing[i].echo && pskv_buffer_is_shared(task->echoing[i].echo))
            task->echoing[i].echo = NULL;
}

static pskv_task_result update(const pskv_task *task)
{
    strike_shared_echoes(task);
    if (task->vet && !is_finite(&task->sum))
        return PSKV_TASK_NONFINITE;
    return pskv_update_apply(&task->sum, task->total_weight, task->optimizer, task->state,
                             task->value, task->output)
               ? PSKV_TASK_DONE
               : PSKV_TASK_NO_MEMORY;
}

void pskv_task_run(pskv_task *task)
{
    task->result = PSKV_TASK_DONE;
    switch (task->kind) {
    case PSKV_TASK_FOLD:
        pskv_update_fold(&task->sum, task->output);
        break;
    case PSKV_TASK_UPDATE:
        task->result = update(task);
        break;
    case PSKV_TASK_UPDATE_ROWS:
        if (!pskv_sparse_update(task->rows, &task->sum, task->total_weight, task->optimizer,
                                task->vet))
            task->result = PSKV_TASK_NONFINITE;
        break;
    case PSKV_TASK_READ_ROWS:
    case PSKV_TASK_PEEK_ROWS:
        pskv_sparse_read(task->rows, task->ids.data, task->ids.size / sizeof(uint64_t),
                         task->kind == PSKV_TASK_READ_ROWS, task->output);
        break;
    case PSKV_TASK_WRITE_IMAGE:
        pskv_image_write(task->job->image, task->job->draft.text, &task->job->digest,
                         &task->job->outcome);
        break;
    }
}

pskv_task *pskv_tasks_pop(pskv_tasks *tasks)
{
    pskv_task *task = STAILQ_FIRST(tasks);
    if (task)
        STAILQ_REMOVE_HEAD(tasks, link);
    return task;
}
