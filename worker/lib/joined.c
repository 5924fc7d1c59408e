#include "worker/lib/joined.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/error.h"
#include "common/map.h"
#include "common/memory.h"
#include "common/random.h"

struct pskv_joined {
    LIST_ENTRY(pskv_joined) link;
    uint64_t job;
    uint32_t rank;
    pid_t process;
    bool is_launched, is_closed;
};

/* A forked child keeps the list, as its parent's place in a job is not free for it either. */
static LIST_HEAD(, pskv_joined) all;
static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock(void)
{
    pthread_mutex_lock(&all_lock);
}

static void unlock(void)
{
    pthread_mutex_unlock(&all_lock);
}

static void guard_forks(void)
{
    pthread_atfork(lock, unlock, unlock);
}

static uint64_t job_of(const pskv_settings *settings)
{
    const char *host = settings->scheduler_host, *name = settings->job ? settings->job : "";
    return pskv_mix(pskv_hash(host, strlen(host)) + (uint64_t)settings->scheduler_port) ^
           pskv_hash(name, strlen(name));
}

static pskv_status refuse(const pskv_joined *joined, pskv_error *error)
{
    const char *who = joined->process == getpid() ? "this process" : "this process's parent";
    if (joined->is_closed)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "%s was worker %u of the job, and has already closed its store, which "
                         "is final: keep one store open, with other keys for each part of the "
                         "work, or launch a job for each",
                         who, joined->rank);
    return pskv_fail(error, PSKV_ERR_REFUSED,
                     "%s already has a store open, as worker %u of the job: use that one, in "
                     "which each key can have a mode of its own",
                     who, joined->rank);
}

pskv_status pskv_joined_check(const pskv_settings *settings, pskv_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    pskv_status status = PSKV_OK;
    lock();
    const pskv_joined *joined;
    LIST_FOREACH (joined, &all, link)
        if (joined->job == job_of(settings) &&
            (settings->worker_rank < 0 || settings->worker_rank == joined->rank))
            status = refuse(joined, error);
    unlock();
    return status;
}

pskv_joined *pskv_joined_add(const pskv_settings *settings, uint32_t rank)
{
    pskv_joined *joined = pskv_memory_new(1, sizeof *joined);
    *joined = (pskv_joined){.job = job_of(settings),
                            .rank = rank,
                            .process = getpid(),
                            .is_launched = settings->local_rank >= 0};
    lock();
    LIST_INSERT_HEAD(&all, joined, link);
    unlock();
    return joined;
}

void pskv_joined_end(pskv_joined *joined, bool closed)
{
    lock();
    /* A worker that failed may come back as a restarted one. By hand, a new job may have the same
     * address as the last, but the launcher starts only one. */
    joined->is_closed = closed;
    if (!closed || !joined->is_launched) {
        LIST_REMOVE(joined, link);
        free(joined);
    }
    unlock();
}
