#include "common/base/thread.h"

#include <signal.h>
#include <string.h>

#include "common/base/error.h"

pskv_status pskv_thread_start(const char *name, void *(*run)(void *), void *argument,
                              pthread_t *thread, pskv_error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result != 0)
        return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot start a thread: %s", strerror(result));
    pthread_setname_np(*thread, name);
    return PSKV_OK;
}
