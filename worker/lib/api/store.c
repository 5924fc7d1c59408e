/* The public calls that open and end a store. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/sized.h"
#include "worker/lib/api/collective.h"
#include "worker/lib/api/tickets.h"
#include "worker/lib/checkpoint/background.h"

#define COPY_BUDGET_BYTES ((size_t)16 << 20)

static pskv_status read_options(const pskv_options *given, pskv_options *options, pskv_error *error)
{
    *options = PSKV_OPTIONS_INIT;
    if (pskv_sized_read(given, options, sizeof *options, "pskv_options", error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if (options->mode == PSKV_MODE_DEFAULT)
        options->mode = options->staleness > 0 ? PSKV_MODE_STALE : PSKV_MODE_SYNC;
    if ((unsigned)options->mode > PSKV_MODE_ASYNC)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%u is not a mode", (unsigned)options->mode);
    if (options->staleness > 0 && options->mode != PSKV_MODE_STALE)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a staleness needs PSKV_MODE_STALE");
    if (options->checkpoint && (!options->attach || !*options->checkpoint ||
                                strlen(options->checkpoint) > PSKV_MAX_DIRECTORY_BYTES))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a checkpoint to read from needs `attach`, and a path of 1 to %d bytes",
                         PSKV_MAX_DIRECTORY_BYTES);
    if (options->attach && options->local)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a local store has no job to attach to");
    return PSKV_OK;
}

static pskv_status read_settings(const pskv_options *options, pskv_settings *settings, bool *local,
                                 pskv_error *error)
{
    if (pskv_settings_load(options->settings, settings, error) != PSKV_OK ||
        pskv_settings_finish(settings, PSKV_WORKER, error) != PSKV_OK)
        return PSKV_ERR_CONFIG;
    if (options->attach && !options->checkpoint)
        return pskv_settings_finish_job(settings, PSKV_OBSERVER, error);
    *local = options->local || options->checkpoint || !pskv_settings_name_a_job(settings);
    if (!*local)
        return pskv_settings_finish_job(settings, PSKV_WORKER, error);
    if (settings->num_workers > 1 && !options->checkpoint)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "a \"local\" store was asked for in a job of %d workers, each of which "
                         "would train alone: use dist_sync or dist_async",
                         (int)settings->num_workers);
    if (!options->local && !options->checkpoint)
        pskv_log_write(&settings->log, PSKV_LOG_WARNING,
                       "no job is described in the environment, so this is a one-process store; "
                       "pskv-launch starts a job with several workers");
    settings->num_workers = settings->num_servers = settings->partitions_per_server = 1;
    settings->worker_rank = settings->server_rank = 0;
    settings->replicas = settings->min_workers = 1;
    settings->state_file = NULL;
    settings->serves = false;
    return PSKV_OK;
}

static uint32_t snapshot_of_caller(void *store)
{
    return pskv_store_user(store)->snapshot;
}

static pskv_store *new_store(const pskv_options *options, const pskv_settings *settings, bool local)
{
    pskv_store *store = pskv_memory_new(1, sizeof *store);
    store->process = getpid();
    store->options = *options;
    store->options.settings = NULL;
    store->log = settings->log;
    store->tickets = pskv_tickets_new();
    store->region = pskv_region_new(!local && !settings->tcp_only);
    store->pool = pskv_pool_new(store->region);
    pthread_mutex_init(&store->stop_lock, NULL);
    pthread_mutex_init(&store->lock, NULL);
    pthread_cond_init(&store->changed, NULL);
    pskv_client_config config = {
        .observer = options->attach && !local,
        .mode = options->mode,
        .staleness = options->staleness,
        .nonce = local ? 1 : pskv_random_nonce(),
        .copy_bytes = local ? 0 : COPY_BUDGET_BYTES,
        .pool = store->pool,
        .snapshot_of_caller = snapshot_of_caller,
        .driver = store,
    };
    store->client = pskv_client_new(settings, &config, pskv_clock_read(&store->clock));
    return store;
}

static pskv_status join(pskv_store *store, const pskv_settings *settings, bool local,
                        pskv_error *error)
{
    pskv_store_enter(store, NULL);
    pskv_call *opening = pskv_client_open(store->client);
    pskv_error cause;
    if (local)
        pskv_local_start(store, settings);
    else if (pskv_remote_start(store, settings, &cause) != PSKV_OK)
        pskv_client_fail(store->client, &cause, 0);
    pskv_status status = pskv_store_run(store, opening, error);
    const pskv_welcome *welcome = &pskv_client_member(store->client)->welcome;
    store->job_id = welcome->job_id;
    store->rank = welcome->rank;
    store->num_workers = welcome->num_workers;
    store->num_servers = welcome->num_servers;
    store->num_partitions = welcome->num_partitions;
    store->is_served = store->options.attach && welcome->serves;
    store->restarted = welcome->incarnation > 1 && !store->options.attach;
    if (status == PSKV_OK && !local && !store->options.attach)
        store->joined = pskv_joined_add(settings, store->rank);
    return pskv_store_leave(store, status, error);
}

static pskv_status load_checkpoint(pskv_store *store, pskv_error *error)
{
    pskv_meeting what = {PSKV_RESTORE, .directory = store->options.checkpoint,
                         .reading = &(pskv_reading_only){0}};
    pskv_status status = pskv_meet(store, &what, error);
    free(what.all);
    store->options.checkpoint = ""; /* the path was only borrowed */
    pskv_client_make_read_only(store->client);
    return status;
}

pskv_status pskv_open(const pskv_options *options, pskv_store **store, pskv_error *error)
{
    if (!store)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "pskv_open needs a place for the store");
    pskv_options known;
    pskv_settings settings;
    bool local = false;
    pskv_status status = read_options(options, &known, error);
    if (status == PSKV_OK)
        status = read_settings(&known, &settings, &local, error);
    if (status == PSKV_OK && !local && !known.attach)
        status = pskv_joined_check(&settings, error);
    if (status != PSKV_OK)
        return status;
    pskv_store *made = new_store(&known, &settings, local);
    status = join(made, &settings, local, error);
    if (status == PSKV_OK && known.checkpoint)
        status = load_checkpoint(made, error);
    if (status == PSKV_OK)
        *store = made;
    else
        pskv_free(made);
    return status;
}

static void stop_driver(pskv_store *store)
{
    pskv_background_join(store);
    pthread_mutex_lock(&store->stop_lock);
    if (store->driver_state)
        store->driver->stop(store);
    store->driver_state = NULL;
    pskv_claims_release(&store->claims);
    pthread_mutex_unlock(&store->stop_lock);
}

static pskv_status await_closing(pskv_store *store, pskv_error *error)
{
    store->num_closers++;
    pskv_status status = pskv_store_complete(store, store->closing, error);
    if (--store->num_closers == 0) {
        pskv_client_release(store->client, store->closing);
        store->closing = NULL;
    }
    return status;
}

pskv_status pskv_close(pskv_store *store, pskv_error *error)
{
    pskv_status status = pskv_store_enter(store, error);
    if (status != PSKV_OK)
        return status;
    status = pskv_client_check(store->client, error);
    if (status == PSKV_OK)
        store->closing = pskv_client_collective(store->client, PSKV_CLOSE, NULL);
    if (store->closing)
        status = await_closing(store, error);
    else if (status == PSKV_ERR_CLOSED || store->closed)
        status = PSKV_OK;
    store->closed = true;
    pskv_store_leave(store, status, error);
    stop_driver(store);
    return status;
}

void pskv_abort(pskv_store *store, const char *reason)
{
    if (pskv_store_enter(store, NULL) != PSKV_OK)
        return;
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_JOB_FAILED, "aborted: %s", reason ? reason : "no reason given");
    pskv_client_fail(store->client, &cause, pskv_clock_read(&store->clock));
    pskv_store_leave(store, PSKV_OK, NULL);
    stop_driver(store);
}

void pskv_free(pskv_store *store)
{
    if (!store || getpid() != store->process)
        return;
    pskv_abort(store, "its store was freed without being closed");
    pskv_tickets_free(store);
    pskv_client_free(store->client);
    pskv_pool_close(store->pool);
    pskv_region_close(store->region);
    pthread_cond_destroy(&store->changed);
    pthread_mutex_destroy(&store->lock);
    pthread_mutex_destroy(&store->stop_lock);
    free(store->users);
    free(store->follower);
    free(store);
}

uint32_t pskv_rank(const pskv_store *store)
{
    return store->rank;
}

uint32_t pskv_num_workers(const pskv_store *store)
{
    return store->is_served ? 0 : store->num_workers;
}

uint32_t pskv_num_servers(const pskv_store *store)
{
    return store->num_servers;
}

int pskv_restarted(const pskv_store *store)
{
    return store->restarted;
}

int pskv_admitted(pskv_store *store)
{
    if (pskv_store_enter(store, NULL) != PSKV_OK)
        return false;
    bool admitted = !pskv_client_is_returning(store->client);
    pskv_store_leave(store, PSKV_OK, NULL);
    return admitted;
}

pskv_status pskv_report(pskv_store *store, const pskv_number *numbers, uint64_t num_numbers,
                        pskv_error *error)
{
    if (num_numbers > 0 && !numbers)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the list of numbers is NULL");
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    status = pskv_client_report(store->client, numbers, num_numbers, error);
    return pskv_store_leave(store, status, error);
}
