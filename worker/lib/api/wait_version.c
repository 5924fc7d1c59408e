/* An observer's wait for a key to exist, and to have a newer version. */
#include <inttypes.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/driver/store.h"

/* What a question that needs no waiting may take, however little of the timeout is left. */
#define ANSWER_MS 1000

typedef struct waiter {
    pskv_store *store;
    const char *key;
    int64_t timeout_ms;
    uint64_t began_us;
    bool was_interrupted;
} waiter;

/* At least `least_ms`, or negative for no limit. */
static int64_t left_ms(const waiter *self, int64_t least_ms)
{
    int64_t spent_ms = (int64_t)((pskv_clock_us() - self->began_us) / PSKV_MS);
    return self->timeout_ms < 0 ? -1 : PSKV_MAX(self->timeout_ms - spent_ms, least_ms);
}

/* The call's outcome, or PSKV_ERR_PENDING. */
static pskv_status await(waiter *self, pskv_call *call, int64_t least_ms, pskv_error *error)
{
    pskv_status status = pskv_store_wait(self->store, call, left_ms(self, least_ms));
    self->was_interrupted |= status == PSKV_ERR_INTERRUPTED;
    if (status == PSKV_OK)
        return pskv_call_outcome(call, error);
    return pskv_fail(error, PSKV_ERR_PENDING, "the job has not yet answered for key %s",
                     pskv_quote(self->key).text);
}

/* Fails if the wait must end before its next call. Calls that are short never look for an
 * interruption themselves. */
static pskv_status check(waiter *self, pskv_error *error)
{
    pskv_store *store = self->store;
    if (self->was_interrupted || pskv_store_is_interrupted(store)) {
        self->was_interrupted = true;
        return PSKV_ERR_PENDING;
    }
    return pskv_client_check(store->client, error);
}

static pskv_status find(waiter *self, pskv_error *error)
{
    pskv_call *call;
    pskv_status status = pskv_client_find(self->store->client, &self->key, 1, 0, &call, error);
    if (status != PSKV_OK || !call)
        return status;
    status = await(self, call, ANSWER_MS, error);
    pskv_client_withdraw(self->store->client, call);
    return status;
}

static pskv_status await_key(waiter *self, pskv_error *error)
{
    for (;;) {
        /* Before the question, or the news could come while this thread is yet to wake. */
        pskv_call *news = pskv_client_watch_keys(self->store->client);
        pskv_status status = find(self, error);
        bool goes_on = status == PSKV_ERR_NO_KEY && left_ms(self, 0) != 0;
        if (goes_on)
            await(self, news, 0, NULL);
        pskv_client_withdraw(self->store->client, news);
        if (status == PSKV_ERR_NO_KEY && !goes_on) {
            const char *suggestion = strstr(error->message, " (did you mean ");
            return pskv_fail(error, PSKV_ERR_PENDING, "%s key %s yet%s",
                             self->store->is_served ? "the job serves no checkpoint with"
                                                    : "no worker has initialised",
                             pskv_quote(self->key).text, suggestion ? suggestion : "");
        }
        if (!goes_on || (status = check(self, error)) != PSKV_OK)
            return status;
    }
}

static bool is_news(const waiter *self, uint64_t found, uint64_t newer_than)
{
    return found > newer_than ||
           (found < newer_than &&
            pskv_client_highest_version(self->store->client, self->key) >= newer_than);
}

static pskv_status give_up(const waiter *self, uint64_t found, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_PENDING, "key %s is still at version %" PRIu64,
                     pskv_quote(self->key).text, found);
}

/* In a serving job a version changes only with the checkpoint, which the scheduler tells of. */
static pskv_status await_checkpoint(waiter *self, uint64_t newer_than, uint64_t *version,
                                    pskv_error *error)
{
    pskv_client *client = self->store->client;
    for (;;) {
        pskv_call *news = pskv_client_watch_keys(client);
        pskv_call *call = pskv_client_watch(client, self->key, 0, 0);
        pskv_status status = await(self, call, ANSWER_MS, error);
        uint64_t found = pskv_call_version(call, &(uint32_t){0});
        pskv_client_withdraw(client, call);
        bool is_old =
            status == PSKV_ERR_NO_KEY || (status == PSKV_OK && !is_news(self, found, newer_than));
        bool goes_on = is_old && left_ms(self, 0) != 0;
        if (goes_on)
            await(self, news, 0, NULL);
        pskv_client_withdraw(client, news);
        if (status == PSKV_OK && !is_old)
            *version = found;
        if (!goes_on && status == PSKV_ERR_NO_KEY)
            return pskv_fail(error, PSKV_ERR_PENDING,
                             "the job serves no checkpoint with key %s yet",
                             pskv_quote(self->key).text);
        if (!goes_on)
            return is_old ? give_up(self, found, error) : status;
        if ((status = check(self, error)) != PSKV_OK)
            return status;
    }
}

static pskv_status await_version(waiter *self, uint64_t newer_than, uint64_t *version,
                                 pskv_error *error)
{
    pskv_client *client = self->store->client;
    uint32_t restore = 0;
    /* The first question is answered at once, and so is the one after the timeout. */
    for (uint64_t awaited = 0;;) {
        pskv_call *call = pskv_client_watch(client, self->key, awaited, restore);
        pskv_status status = await(self, call, awaited ? 0 : ANSWER_MS, error);
        uint64_t found = pskv_call_version(call, &restore);
        pskv_client_withdraw(client, call);
        if (status != PSKV_OK && (status != PSKV_ERR_PENDING || !awaited))
            return status;
        if (status == PSKV_OK && is_news(self, found, newer_than)) {
            *version = found;
            return PSKV_OK;
        }
        if (status == PSKV_OK && left_ms(self, 0) == 0)
            return give_up(self, found, error);
        awaited = status == PSKV_OK ? newer_than + (newer_than < UINT64_MAX) : 0;
        if ((status = check(self, error)) != PSKV_OK)
            return status;
    }
}

pskv_status pskv_wait_version(pskv_store *store, const char *key, uint64_t newer_than,
                              int64_t timeout_ms, uint64_t *version, pskv_error *error)
{
    if (!store || !version)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "pskv_wait_version needs a store, and a place for the version");
    if (!store->options.attach)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "only an observer waits for a version, as rounds would wait for a "
                         "worker that did: attach to the job, or use pull or barrier");
    waiter self = {store, key, timeout_ms, .began_us = pskv_clock_us()};
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_error why;
    if (store->options.checkpoint || pskv_store_user(store)->snapshot_depth > 0)
        status = pskv_fail(&why, PSKV_ERR_ARGUMENT,
                           "no version changes in a %s, so there is none to wait for",
                           store->options.checkpoint ? "checkpoint" : "snapshot");
    else
        status = await_key(&self, &why);
    if (status == PSKV_OK)
        status =
            (store->is_served ? await_checkpoint : await_version)(&self, newer_than, version, &why);
    if (self.was_interrupted)
        status = pskv_fail(&why, PSKV_ERR_PENDING, "the wait for a version was interrupted");
    if (status != PSKV_OK && error)
        *error = why;
    return pskv_store_leave(store, status, error);
}
