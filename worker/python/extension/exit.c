#include "exit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static pskv_py_store *kept;
static char exit_reason[512];
/* The reason from pskv_py_exit_fail, and the process that gave it: a forked child inherits both. */
static char failure[sizeof exit_reason];
static pid_t failed_process;

static void abort_store(const pskv_py_store *store, int status)
{
    if (!exit_reason[0])
        snprintf(exit_reason, sizeof exit_reason, "the process exited with status %d", status);
    pskv_py_store_abort(store, exit_reason);
}

static bool close_store(pskv_store *store)
{
    pskv_error error;
    pskv_status status = pskv_close(store, &error);
    if (status != PSKV_OK)
        fprintf(stderr, "pskv: closing at exit: %s\n", error.message);
    return status == PSKV_OK || status == PSKV_ERR_NONFINITE || status == PSKV_ERR_FULL;
}

/* The stores are not freed, as a daemon thread may be inside a call. */
static void end_stores(int status, void *unused)
{
    (void)unused;
    bool vetoed = status == 0 && failed_process == getpid(), succeeded = !vetoed;
    if (vetoed)
        fprintf(stderr, "pskv: %s\n", failure);
    for (; kept; kept = kept->next_kept) {
        if (kept->pid != getpid())
            continue;
        if (vetoed)
            pskv_py_store_abort(kept, failure);
        else if (status != 0)
            abort_store(kept, status);
        else if (!close_store(kept->store))
            succeeded = false;
    }
    if (!succeeded) {
        /* The last pushes may be lost, which must not look like success. */
        fflush(NULL);
        _exit(EXIT_FAILURE);
    }
}

bool pskv_py_exit_keep(pskv_py_store *store)
{
    /* Handlers run last first. Adding ours after each pskv_open puts it before those of the
     * libraries that the store needs, such as OpenSSL's. */
    if (on_exit(end_stores, NULL) != 0) {
        PyErr_NoMemory();
        return false;
    }
    Py_INCREF(store);
    store->next_kept = kept;
    kept = store;
    return true;
}

void pskv_py_exit_forget(pskv_py_store *store)
{
    for (pskv_py_store **link = &kept; *link; link = &(*link)->next_kept) {
        if (*link == store) {
            *link = store->next_kept;
            Py_DECREF(store);
            return;
        }
    }
}

void pskv_py_exit_fail(const char *reason)
{
    failed_process = getpid();
    snprintf(failure, sizeof failure, "%s", reason);
}

void pskv_py_exit_set_reason(const char *reason)
{
    snprintf(exit_reason, sizeof exit_reason, "%s", reason);
}
