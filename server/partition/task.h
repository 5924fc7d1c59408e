/* Arithmetic that a partition hands to its driver. A task borrows all that it points to, and no
 * other task touches the same chunk until it is given back, so any thread may run it. */
#pragma once

#include <sys/queue.h>

#include "common/base/buffer.h"
#include "server/dense/update.h"
#include "server/table/rows.h"

typedef enum pskv_task_kind {
    PSKV_TASK_FOLD,        /* `sum` into `output` */
    PSKV_TASK_UPDATE,      /* applies `sum` to `value`, into `output` */
    PSKV_TASK_UPDATE_ROWS, /* applies `sum` to `rows` */
    PSKV_TASK_READ_ROWS,   /* those of `ids`, into `output` */
    PSKV_TASK_PEEK_ROWS,   /* the same, creating none */
    PSKV_TASK_WRITE_IMAGE  /* `job`; it waits for a disk, so it needs a thread of its own */
} pskv_task_kind;

typedef enum pskv_task_result {
    PSKV_TASK_DONE,
    PSKV_TASK_OVERFLOWED, /* done, but for elements that would not have stayed finite */
    PSKV_TASK_NONFINITE,
    PSKV_TASK_NO_MEMORY
} pskv_task_result;

typedef struct pskv_task {
    STAILQ_ENTRY(pskv_task) link; /* for whoever holds the task */
    pskv_task_kind kind;
    size_t bytes; /* that it reads: a measure of its cost */
    pskv_sum sum;

    const pskv_optimizer *optimizer;
    bool vet; /* look for NaN and infinity first */
    double total_weight;
    pskv_update_state *state;
    const void *value;
    void *output;
    pskv_term *echoing; /* the sum's terms, if any has an echo; the task strikes out unused ones */
    pskv_row_store *rows;
    pskv_slice ids;
    struct pskv_image_job *job;

    pskv_task_result result;
    struct pskv_replica *owner; /* set by the server that hands it out */
    bool is_back;               /* in a backup, where it waits for the primary's to have ended */
} pskv_task;

typedef STAILQ_HEAD(pskv_tasks, pskv_task) pskv_tasks;

void pskv_task_run(pskv_task *task);
/* The first task of a queue, or NULL. */
pskv_task *pskv_tasks_pop(pskv_tasks *tasks);
