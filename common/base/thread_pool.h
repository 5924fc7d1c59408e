/* Threads that run the work given to them, and then that which waits for another.
 * One thread at a time calls the pool. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

#include "pskv.h"

/* The first member of whatever the work needs, which stays the caller's. */
typedef struct pskv_work {
    STAILQ_ENTRY(pskv_work) link;
    void (*run)(struct pskv_work *work);
    bool can_linger; /* if `run` sets it, the caller is not woken for it while other work waits */
} pskv_work;
typedef STAILQ_HEAD(pskv_work_list, pskv_work) pskv_work_list;

typedef struct pskv_thread_pool pskv_thread_pool;

/* `wake(context)` is called, on one of the new threads, when there is work to collect. */
pskv_status pskv_thread_pool_create(const char *name, size_t num_threads,
                                    void (*wake)(void *context), void *context,
                                    pskv_thread_pool **pool, pskv_error *error);
/* Waits for the work that is running, and forgets the rest. Accepts NULL. */
void pskv_thread_pool_destroy(pskv_thread_pool *pool);

/* Queues the work for thread number `thread`, modulo their count. */
void pskv_thread_pool_submit(pskv_thread_pool *pool, size_t thread, pskv_work *work);
/* The work that finished first and has not been collected, or NULL. */
pskv_work *pskv_thread_pool_collect(pskv_thread_pool *pool);
/* Waits until there is work to collect. Some must have been submitted, and not collected. */
void pskv_thread_pool_wait(pskv_thread_pool *pool);
