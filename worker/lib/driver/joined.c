#include "worker/lib/driver/joined.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"

struct pskv_joined {
    LIST_ENTRY(pskv_joined) link;
    uint64_t job;
    uint32_t rank;
    pid_t process;
    bool is_launched, is_closed;
    char closed_file[PATH_MAX];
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

/* The file by which a worker tells later processes of its command that it has closed. Empty if
 * there is no folder for it. */
static void name_closed_file(const pskv_settings *settings, char path[PATH_MAX])
{
    path[0] = '\0';
    if (settings->scratch)
        snprintf(path, PATH_MAX, "%s/closed-%" PRIx64 "-%" PRId64, settings->scratch,
                 job_of(settings), settings->worker_rank);
}

static pskv_status refuse_closed(const char *who, uint32_t rank, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_REFUSED,
                     "%s was worker %u of the job, and has already closed its store, which is "
                     "final: keep one store open, with other keys for each part of the work, or "
                     "launch a job for each",
                     who, rank);
}

static pskv_status refuse(const pskv_joined *joined, pskv_error *error)
{
    const char *who = joined->process == getpid() ? "this process" : "this process's parent";
    if (joined->is_closed)
        return refuse_closed(who, joined->rank, error);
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
    char closed_file[PATH_MAX];
    name_closed_file(settings, closed_file);
    if (status == PSKV_OK && access(closed_file, F_OK) == 0)
        return refuse_closed("an earlier process", (uint32_t)settings->worker_rank, error);
    return status;
}

pskv_joined *pskv_joined_add(const pskv_settings *settings, uint32_t rank)
{
    pskv_joined *joined = pskv_memory_new(1, sizeof *joined);
    *joined = (pskv_joined){.job = job_of(settings),
                            .rank = rank,
                            .process = getpid(),
                            .is_launched = settings->local_rank >= 0};
    name_closed_file(settings, joined->closed_file);
    lock();
    LIST_INSERT_HEAD(&all, joined, link);
    unlock();
    return joined;
}

void pskv_joined_end(pskv_joined *joined, bool closed)
{
    /* Without the file, a later process only waits longer for its error. */
    int descriptor = closed ? open(joined->closed_file, O_WRONLY | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (descriptor >= 0)
        close(descriptor);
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
