#include "common/base/thread_pool.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

typedef struct runner {
    pskv_thread_pool *pool;
    pthread_t thread;
    pthread_cond_t has_work;
    pskv_work_list waiting;
    bool is_idle; /* and nobody has woken it */
} runner;

struct pskv_thread_pool {
    void (*wake)(void *context);
    void *context;
    atomic_bool has_done; /* spares an idle caller the lock */
    pthread_mutex_t lock; /* guards the lists and the flags */
    pskv_work_list done;
    pthread_cond_t finished;
    bool stopping, has_woken;
    size_t num_threads;
    runner runners[];
};

static pskv_work *pop(pskv_work_list *list)
{
    pskv_work *work = STAILQ_FIRST(list);
    if (work)
        STAILQ_REMOVE_HEAD(list, link);
    return work;
}

static runner *after(const runner *self, size_t distance)
{
    pskv_thread_pool *pool = self->pool;
    return &pool->runners[((size_t)(self - pool->runners) + distance) % pool->num_threads];
}

/* The thread's own list, or else another that has work. */
static pskv_work_list *next_list(runner *self)
{
    for (size_t i = 0; i < self->pool->num_threads; i++)
        if (!STAILQ_EMPTY(&after(self, i)->waiting))
            return &after(self, i)->waiting;
    return &self->waiting;
}

static void *run(void *argument)
{
    runner *self = argument;
    pskv_thread_pool *pool = self->pool;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        pskv_work *work = pop(next_list(self));
        self->is_idle = !work;
        if (!work) {
            pthread_cond_wait(&self->has_work, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        work->run(work);
        pthread_mutex_lock(&pool->lock);
        STAILQ_INSERT_TAIL(&pool->done, work, link);
        pool->has_done = true;
        if (pool->has_woken || (work->can_linger && !STAILQ_EMPTY(next_list(self))))
            continue;
        pool->has_woken = true;
        /* Without the lock, which the woken thread takes first of all. */
        pthread_mutex_unlock(&pool->lock);
        pthread_cond_signal(&pool->finished);
        pool->wake(pool->context);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

pskv_status pskv_thread_pool_create(const char *name, size_t num_threads,
                                    void (*wake)(void *context), void *context,
                                    pskv_thread_pool **pool, pskv_error *error)
{
    pskv_thread_pool *made = pskv_memory_new(1, sizeof *made + num_threads * sizeof(runner));
    made->wake = wake;
    made->context = context;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->finished, NULL);
    STAILQ_INIT(&made->done);
    pthread_mutex_lock(&made->lock);
    for (; made->num_threads < num_threads; made->num_threads++) {
        runner *each = &made->runners[made->num_threads];
        each->pool = made;
        pthread_cond_init(&each->has_work, NULL);
        STAILQ_INIT(&each->waiting);
        if (pskv_thread_start(name, run, each, &each->thread, error) != PSKV_OK) {
            pthread_mutex_unlock(&made->lock);
            pskv_thread_pool_destroy(made);
            return PSKV_ERR_SYSTEM;
        }
    }
    pthread_mutex_unlock(&made->lock);
    *pool = made;
    return PSKV_OK;
}

void pskv_thread_pool_destroy(pskv_thread_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_mutex_unlock(&pool->lock);
    for (runner *each = pool->runners; each < pool->runners + pool->num_threads; each++) {
        pthread_cond_signal(&each->has_work);
        pthread_join(each->thread, NULL);
        pthread_cond_destroy(&each->has_work);
    }
    pthread_cond_destroy(&pool->finished);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void pskv_thread_pool_submit(pskv_thread_pool *pool, size_t thread, pskv_work *work)
{
    runner *own = &pool->runners[thread % pool->num_threads];
    pthread_mutex_lock(&pool->lock);
    STAILQ_INSERT_TAIL(&own->waiting, work, link);
    runner *idle = NULL;
    for (size_t i = 0; !idle && i < pool->num_threads; i++)
        idle = after(own, i)->is_idle ? after(own, i) : NULL;
    if (idle)
        idle->is_idle = false;
    pthread_mutex_unlock(&pool->lock);
    if (idle)
        pthread_cond_signal(&idle->has_work);
}

pskv_work *pskv_thread_pool_collect(pskv_thread_pool *pool)
{
    if (!pool->has_done)
        return NULL;
    pthread_mutex_lock(&pool->lock);
    pskv_work *work = pop(&pool->done);
    pool->has_done = !STAILQ_EMPTY(&pool->done);
    pool->has_woken &= pool->has_done;
    pthread_mutex_unlock(&pool->lock);
    return work;
}

void pskv_thread_pool_wait(pskv_thread_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    while (STAILQ_EMPTY(&pool->done))
        pthread_cond_wait(&pool->finished, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}
