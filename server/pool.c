#include "server/pool.h"

#include <stdlib.h>

#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/thread.h"

struct pskv_pool {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    pskv_tasks waiting, done;
    bool stopping;
    bool crowded; /* its threads share two cores with the service and with ZeroMQ */
    pskv_net *net;
    size_t num_threads;
    pthread_t threads[];
};

static void *work(void *argument)
{
    pskv_pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        pskv_task *task = pskv_tasks_pop(&pool->waiting);
        if (!task) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        pskv_task_run(task);
        pthread_mutex_lock(&pool->lock);
        if (STAILQ_EMPTY(&pool->done))
            pskv_net_wake(pool->net);
        STAILQ_INSERT_TAIL(&pool->done, task, link);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

pskv_status pskv_pool_create(size_t num_threads, pskv_net *net, pskv_pool **pool, pskv_error *error)
{
    pskv_pool *made = pskv_memory_new(1, sizeof *made + num_threads * sizeof(pthread_t));
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->has_work, NULL);
    STAILQ_INIT(&made->waiting);
    STAILQ_INIT(&made->done);
    made->net = net;
    made->crowded = pskv_host_cores() == 2 && num_threads <= 2;
    for (; made->num_threads < num_threads; made->num_threads++) {
        pthread_t *thread = &made->threads[made->num_threads];
        if (pskv_thread_start("pskv-sum", work, made, thread, error) != PSKV_OK) {
            pskv_pool_destroy(made);
            return PSKV_ERR_SYSTEM;
        }
    }
    *pool = made;
    return PSKV_OK;
}

void pskv_pool_destroy(pskv_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    for (size_t i = 0; i < pool->num_threads; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

bool pskv_pool_helps(const pskv_pool *pool, const pskv_task *task)
{
    /* Bytes that have just been received are in the cache, and keep the other core busy. */
    bool dense = task->kind == PSKV_TASK_UPDATE || task->kind == PSKV_TASK_FOLD;
    return !pool->crowded || !dense || task->sum.lent;
}

void pskv_pool_submit(pskv_pool *pool, pskv_task *task)
{
    pthread_mutex_lock(&pool->lock);
    STAILQ_INSERT_TAIL(&pool->waiting, task, link);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->has_work);
}

void pskv_pool_collect(pskv_pool *pool, pskv_tasks *done)
{
    pthread_mutex_lock(&pool->lock);
    STAILQ_CONCAT(done, &pool->done);
    pthread_mutex_unlock(&pool->lock);
}
