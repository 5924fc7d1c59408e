#include "worker/lib/driver/store.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define INTERRUPT_POLL_US (50 * PSKV_MS)
/* ZeroMQ lets go of a buffer a moment after its bytes have left, and nobody is told. */
#define BORROW_POLL_US 100
/* Reading more than this under the lock would hold up the other threads. */
#define LOCKED_LOAD_BYTES ((uint64_t)64 << 10)

static void forget_ended_threads(pskv_store *store)
{
    for (size_t i = store->num_users; i-- > 0;)
        if (!store->users[i].waits && tgkill(store->process, store->users[i].thread, 0) != 0 &&
            errno == ESRCH) {
            pskv_client_let_go_checkpoint(store->client, store->users[i].snapshot);
            store->users[i] = store->users[--store->num_users];
        }
}

static pskv_user *this_user(pskv_store *store, pid_t thread)
{
    for (size_t i = 0; i < store->num_users; i++)
        if (store->users[i].thread == thread)
            return &store->users[i];
    forget_ended_threads(store);
    store->users = pskv_memory_grow(store->users, &store->users_capacity, store->num_users + 1,
                                    sizeof *store->users);
    store->users[store->num_users] = (pskv_user){.thread = thread};
    return &store->users[store->num_users++];
}

pskv_user *pskv_store_user(pskv_store *store)
{
    return this_user(store, gettid());
}

bool pskv_store_all_threads_wait(pskv_store *store)
{
    forget_ended_threads(store);
    for (size_t i = 0; i < store->num_users; i++)
        if (!store->users[i].waits)
            return false;
    return true;
}

pskv_status pskv_store_enter(pskv_store *store, pskv_error *error)
{
    if (!store)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the store is NULL");
    /* Before the lock, which a thread that the child does not have may be holding. */
    if (getpid() != store->process)
        return pskv_fail(error, PSKV_ERR_FORKED,
                         "this process is a forked child of worker %u, and cannot use its store: "
                         "make the call in the parent",
                         store->rank);
    pid_t thread = gettid();
    pthread_mutex_lock(&store->lock);
    this_user(store, thread);
    return PSKV_OK;
}

pskv_status pskv_store_enter_open(pskv_store *store, pskv_error *error)
{
    pskv_status status = pskv_store_enter(store, error);
    if (status != PSKV_OK)
        return status;
    status = pskv_client_check(store->client, error);
    return status == PSKV_OK ? PSKV_OK : pskv_store_leave(store, status, error);
}

pskv_status pskv_store_leave(pskv_store *store, pskv_status status, pskv_error *error)
{
    pskv_store_notify(store);
    pskv_status state = pskv_client_check(store->client, NULL);
    if (state != PSKV_OK && store->joined) {
        pskv_joined_end(store->joined, state == PSKV_ERR_CLOSED);
        store->joined = NULL;
    }
    if (status != PSKV_OK)
        pskv_member_sign(pskv_client_member(store->client), error);
    pthread_mutex_unlock(&store->lock);
    return status;
}

void pskv_store_notify(pskv_store *store)
{
    pskv_due due = pskv_client_take_due(store->client);
    if (store->driven)
        store->driver->kick(store, due);
    if (due.calls)
        pthread_cond_broadcast(&store->changed);
}

void pskv_store_sleep(pskv_store *store, pthread_cond_t *condition, uint64_t when_us)
{
    struct timespec when = {(time_t)(when_us / PSKV_SECOND), (long)(when_us % PSKV_SECOND) * 1000};
    pthread_cond_clockwait(condition, &store->lock, CLOCK_MONOTONIC, &when);
}

static bool has_threads(const pskv_store *store)
{
    return store->driven && store->driver->carry;
}

static void pass_time(pskv_store *store, const pskv_call *call, uint64_t until_us)
{
    if (!pskv_call_is_over(call) && has_threads(store) &&
        store->driver->carry(store, call, until_us))
        return;
    pskv_store_notify(store);
    pskv_store_sleep(store, &store->changed, until_us);
}

bool pskv_store_is_interrupted(pskv_store *store)
{
    if (!store->options.interrupted)
        return false;
    pthread_mutex_unlock(&store->lock);
    bool interrupted = store->options.interrupted(store->options.interrupted_context);
    pthread_mutex_lock(&store->lock);
    return interrupted;
}

static pskv_status wait_until(pskv_store *store, const pskv_call *call, uint64_t deadline_us,
                              bool interruptible)
{
    uint64_t now_us = pskv_clock_us(), poll_us = now_us + INTERRUPT_POLL_US;
    while (!pskv_call_is_over(call) || pskv_call_is_borrowing(call)) {
        if (now_us >= deadline_us)
            return PSKV_ERR_PENDING;
        if (now_us >= poll_us) {
            if (interruptible && pskv_store_is_interrupted(store))
                return PSKV_ERR_INTERRUPTED;
            poll_us = now_us + INTERRUPT_POLL_US;
            continue;
        }
        uint64_t wake_us = pskv_call_is_over(call) ? now_us + BORROW_POLL_US : poll_us;
        pass_time(store, call, PSKV_MIN(wake_us, deadline_us));
        now_us = pskv_clock_us();
    }
    return PSKV_OK;
}

static pskv_status wait_without_limit(pskv_store *store, pskv_call *call)
{
    pid_t thread = gettid();
    this_user(store, thread)->waits++;
    pskv_client_await(store->client, call, true, pskv_clock_read(&store->clock));
    pskv_status status = wait_until(store, call, PSKV_NEVER, true);
    pskv_client_await(store->client, call, false, pskv_clock_read(&store->clock));
    this_user(store, thread)->waits--;
    return status;
}

/* It is no part of the program, so it is not interrupted, and its time is not training's. */
static void wait_in_background(pskv_store *store, const pskv_call *call)
{
    for (pskv_store_notify(store); !pskv_call_is_over(call);)
        pthread_cond_wait(&store->changed, &store->lock);
}

pskv_status pskv_store_wait(pskv_store *store, pskv_call *call, int64_t timeout_ms)
{
    if (store->saver_thread && store->saver_thread == gettid())
        wait_in_background(store, call);
    /* A driver's thread is not woken for what this one may carry itself. */
    if (!has_threads(store))
        pskv_store_notify(store);
    if (pskv_call_is_over(call) && !pskv_call_is_borrowing(call))
        return PSKV_OK;
    uint64_t limit_us = (uint64_t)PSKV_MIN(PSKV_MAX(timeout_ms, 0), INT64_MAX / 2000) * PSKV_MS;
    pskv_client_time_wait(store->client, true, pskv_clock_read(&store->clock));
    pskv_status status = timeout_ms < 0 ? wait_without_limit(store, call)
                                        : wait_until(store, call, pskv_clock_us() + limit_us, true);
    pskv_client_time_wait(store->client, false, pskv_clock_read(&store->clock));
    return status;
}

pskv_status pskv_store_complete(pskv_store *store, pskv_call *call, pskv_error *error)
{
    pskv_status status = pskv_store_wait(store, call, -1);
    if (status == PSKV_OK && pskv_call_must_copy(call)) {
        pthread_mutex_unlock(&store->lock);
        pskv_buffer *copy = pskv_call_copy_values(call);
        pthread_mutex_lock(&store->lock);
        pskv_client_take_copy(store->client, call, copy);
        status = pskv_store_wait(store, call, -1);
    }
    if (status == PSKV_OK)
        return pskv_call_outcome(call, error);
    /* The caller wants its buffers back, and half a push cannot be taken back. */
    pskv_error cause = {PSKV_ERR_INTERRUPTED, "was interrupted while it waited"};
    pskv_client_fail(store->client, &cause, pskv_clock_read(&store->clock));
    pskv_store_notify(store);
    wait_until(store, call, PSKV_NEVER, false);
    return pskv_fail(error, cause.status, "%s", cause.message);
}

void pskv_store_load(pskv_store *store, pskv_call *call)
{
    bool slow = pskv_call_load_bytes(call) > LOCKED_LOAD_BYTES;
    if (slow)
        pthread_mutex_unlock(&store->lock);
    pskv_call_load(call);
    if (slow)
        pthread_mutex_lock(&store->lock);
}

pskv_status pskv_store_run(pskv_store *store, pskv_call *call, pskv_error *error)
{
    if (!call)
        return PSKV_OK;
    pskv_status status = pskv_store_complete(store, call, error);
    pskv_client_release(store->client, call);
    return status;
}

pskv_status pskv_store_find(pskv_store *store, const char *const *names, size_t count,
                            size_t stride, pskv_error *error)
{
    if (count > 0 && !names)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the list of keys is NULL");
    pskv_call *call;
    pskv_status status = pskv_client_find(store->client, names, count, stride, &call, error);
    return status != PSKV_OK ? status : pskv_store_run(store, call, error);
}
