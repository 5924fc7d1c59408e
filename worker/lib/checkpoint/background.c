#include "worker/lib/checkpoint/background.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/thread.h"

typedef struct task {
    pskv_store *store;
    struct pskv_save_run *run;
} task;

static void *finish(void *argument)
{
    task own = *(task *)argument;
    free(argument);
    pskv_store_enter(own.store, NULL);
    own.store->saver_thread = gettid();
    pskv_store_leave(own.store, PSKV_OK, NULL);
    pskv_error outcome = {0};
    outcome.status = pskv_coordinator_finish_save(own.run, &outcome);
    pskv_store_enter(own.store, NULL);
    own.store->saver_thread = 0;
    pskv_client_saved(own.store->client, &outcome);
    pskv_store_leave(own.store, PSKV_OK, NULL);
    return NULL;
}

void pskv_background_start(pskv_store *store, struct pskv_save_run *run)
{
    task *own = pskv_memory_new(1, sizeof *own);
    *own = (task){store, run};
    pskv_background_join(store);
    pthread_mutex_lock(&store->lock);
    bool has_started = store->has_saver =
        pskv_thread_start("pskv-save", finish, own, &store->saver, NULL) == PSKV_OK;
    pthread_mutex_unlock(&store->lock);
    if (!has_started)
        finish(own);
}

void pskv_background_join(pskv_store *store)
{
    pthread_mutex_lock(&store->lock);
    bool has_saver = store->has_saver;
    pthread_t saver = store->saver;
    store->has_saver = false;
    pthread_mutex_unlock(&store->lock);
    if (has_saver)
        pthread_join(saver, NULL);
}
