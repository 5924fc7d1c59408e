#include <semaphore.h>
#include <stdatomic.h>

#include "common/base/thread_pool.h"
#include "tests/unit/support/unit.h"

typedef struct task {
    pskv_work work;
    sem_t begun, may_end;
} task;

static atomic_int wakes;

static void wake(void *context)
{
    (void)context;
    wakes++;
}

static void run(pskv_work *work)
{
    sem_post(&((task *)work)->begun);
    sem_wait(&((task *)work)->may_end);
}

static pskv_thread_pool *submit(size_t num_threads, task *tasks, size_t count, bool can_linger)
{
    pskv_thread_pool *pool;
    wakes = 0;
    CU_ASSERT_FATAL(pskv_thread_pool_create("t", num_threads, wake, NULL, &pool, NULL) == PSKV_OK);
    for (task *each = tasks; each < tasks + count; each++) {
        each->work = (pskv_work){.run = run, .can_linger = can_linger};
        sem_init(&each->begun, 0, 0);
        sem_init(&each->may_end, 0, 0);
        pskv_thread_pool_submit(pool, 0, &each->work);
    }
    return pool;
}

static void idle_threads_take_the_work_of_a_busy_one(void)
{
    task tasks[3];
    pskv_thread_pool *pool = submit(3, tasks, 3, false);
    for (size_t i = 0; i < 3; i++)
        sem_wait(&tasks[i].begun);
    for (size_t i = 3; i-- > 0;) {
        sem_post(&tasks[i].may_end);
        pskv_thread_pool_wait(pool);
        CU_ASSERT_PTR_EQUAL(pskv_thread_pool_collect(pool), &tasks[i].work);
    }
    pskv_thread_pool_destroy(pool);
    CU_ASSERT_EQUAL(wakes, 3);
}

static void work_that_can_linger_is_told_of_with_the_last(void)
{
    for (int can_linger = 0; can_linger < 2; can_linger++) {
        task tasks[2];
        pskv_thread_pool *pool = submit(1, tasks, 2, can_linger);
        sem_post(&tasks[0].may_end);
        sem_wait(&tasks[1].begun);
        CU_ASSERT_EQUAL(wakes, !can_linger);
        sem_post(&tasks[1].may_end);
        pskv_thread_pool_destroy(pool);
        CU_ASSERT_EQUAL(wakes, 1);
    }
}

UNIT_CASES(UNIT_CASE(idle_threads_take_the_work_of_a_busy_one),
           UNIT_CASE(work_that_can_linger_is_told_of_with_the_last))
