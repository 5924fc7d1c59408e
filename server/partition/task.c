#include "server/partition/task.h"

#include "common/tensor/dtype.h"
#include "server/snapshot/checkpoint_part.h"
#include "server/table/sparse.h"

/* Whether the terms are finite, and their sum is sure to be. */
static bool is_finite(const pskv_sum *sum)
{
    pskv_dtype wide = pskv_dtype_wide(sum->dtype);
    double bound = 0;
    if (sum->partial)
        bound = pskv_kernels_max_abs(sum->kernels, wide, sum->partial, sum->count);
    for (const pskv_term *term = sum->terms; term < sum->terms + sum->num_terms; term++) {
        if (!sum->coding.kind)
            bound += pskv_kernels_max_abs(sum->kernels, sum->dtype, term->data, sum->count) *
                     (sum->weighted ? term->weight : 1);
        else if (!pskv_coding_is_finite(sum->kernels, sum->coding, term->data, sum->count))
            return false;
    }
    return bound <= pskv_dtype_largest(wide) * PSKV_SUM_MARGIN;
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
    if (!pskv_update_apply(&task->sum, task->total_weight, task->optimizer, task->state,
                           task->value, task->output))
        return PSKV_TASK_NO_MEMORY;
    return task->state->overflowed ? PSKV_TASK_OVERFLOWED : PSKV_TASK_DONE;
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
        else if (task->rows->overflowed)
            task->result = PSKV_TASK_OVERFLOWED;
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
