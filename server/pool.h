/* Threads that run tasks. Only the thread that made the pool calls it. */
#pragma once

#include "common/net/net.h"
#include "server/partition/task.h"

typedef struct pskv_pool pskv_pool;

/* Wakes `net`, which must outlive the pool, when tasks are done. */
pskv_status pskv_pool_create(size_t num_threads, pskv_net *net, pskv_pool **pool,
                             pskv_error *error);
/* Waits for the tasks that are running, and forgets the others. Accepts NULL. */
void pskv_pool_destroy(pskv_pool *pool);

/* Whether the task is better run there than by the caller. */
bool pskv_pool_helps(const pskv_pool *pool, const pskv_task *task);
void pskv_pool_submit(pskv_pool *pool, pskv_task *task);
/* Appends the tasks that are done. */
void pskv_pool_collect(pskv_pool *pool, pskv_tasks *done);
