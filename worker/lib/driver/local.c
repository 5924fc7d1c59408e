/* The driver of the one-process store: the scheduler's and a server's cores, run in the caller's
 * thread until nothing is left to do. Their time stands still, so nothing ever times out. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "scheduler/scheduler.h"
#include "server/server.h"
#include "worker/lib/driver/store.h"

enum {
    WORKER_PEER = 1,
    SERVER_PEER
};

typedef struct local {
    pskv_scheduler *scheduler;
    pskv_member server;
    pskv_server *core;
    bool linked;
} local;

static void tell_scheduler(local *self, pskv_member *from, uint64_t peer)
{
    for (pskv_message *message; (message = pskv_messages_pop(&from->outbox));) {
        pskv_scheduler_receive(self->scheduler, peer, message, NULL, 0);
        pskv_message_free(message);
    }
}

static bool carry_control(local *self, pskv_client *client)
{
    tell_scheduler(self, pskv_client_member(client), WORKER_PEER);
    tell_scheduler(self, &self->server, SERVER_PEER);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_scheduler_flush(self->scheduler, &messages);
    bool carried = !STAILQ_EMPTY(&messages);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));) {
        pskv_control control;
        if (message->peer == WORKER_PEER)
            pskv_client_control(client, message, 0);
        else if (pskv_member_receive(&self->server, message, 0, &control) && self->core)
            pskv_server_obey(self->core, &control);
        pskv_message_free(message);
    }
    return carried;
}

/* Takes the first message off the queue, as its receiver would get it. */
static pskv_message *next_joined(pskv_messages *messages, pskv_client *client)
{
    pskv_message *sent = pskv_messages_pop(messages);
    pskv_message *joined = sent ? pskv_message_joined(sent) : NULL;
    if (sent && !joined) {
        pskv_client_fail(client, &(pskv_error){PSKV_ERR_MEMORY, "ran out of memory"}, 0);
        pskv_messages_clear(messages);
    }
    pskv_message_free(sent);
    return joined;
}

static bool carry_data(local *self, pskv_client *client)
{
    pskv_server_run_all(self->core, 0);
    for (pskv_control report; pskv_server_next_report(self->core, &report);)
        pskv_channel_send(&self->server.channel, &report);
    if (!self->linked && pskv_client_route(client, 0)) {
        self->linked = true;
        pskv_client_link_up(client, 0, PSKV_REACH_SHARED_MEMORY, 0);
    }
    pskv_messages requests = STAILQ_HEAD_INITIALIZER(requests);
    pskv_messages answers = STAILQ_HEAD_INITIALIZER(answers);
    pskv_client_flush(client, &requests, 0);
    bool carried = !STAILQ_EMPTY(&requests);
    for (pskv_message *request; (request = next_joined(&requests, client));) {
        pskv_server_receive(self->core, WORKER_PEER, request, 0);
        pskv_message_free(request);
        pskv_server_run_all(self->core, 0);
        pskv_server_flush(self->core, &answers);
        for (pskv_message *answer; (answer = next_joined(&answers, client));) {
            pskv_client_receive(client, 0, answer, 0);
            pskv_message_free(answer);
        }
    }
    return carried;
}

static void kick(pskv_store *store, pskv_due due)
{
    (void)due;
    local *self = store->driver_state;
    for (bool carried = true; carried && self->core;) {
        carried = carry_data(self, store->client);
        const pskv_error *failure = pskv_server_failure(self->core);
        if (failure) { /* it may still hold the caller's buffers */
            pskv_client_fail(store->client, failure, 0);
            pskv_server_free(self->core);
            self->core = NULL;
        }
        carried |= carry_control(self, store->client);
    }
}

static void stop(pskv_store *store)
{
    local *self = store->driver_state;
    pthread_mutex_lock(&store->lock);
    store->driven = false;
    pthread_mutex_unlock(&store->lock);
    pskv_server_free(self->core);
    pskv_member_clear(&self->server);
    pskv_scheduler_free(self->scheduler);
    free(self);
}

void pskv_local_start(pskv_store *store, const pskv_settings *settings)
{
    static const pskv_driver driver = {kick, stop, NULL};
    local *self = pskv_memory_new(1, sizeof *self);
    uint64_t job_id = pskv_random_nonce();
    self->scheduler = pskv_scheduler_new(settings, job_id, (pskv_witness){0}, 0);
    self->core = pskv_server_new(&(pskv_server_config){
        .job_id = job_id,
        .num_workers = 1,
        .num_servers = 1,
        .num_partitions = 1,
        .memory_bytes = pskv_settings_server_memory_bytes(settings),
        .hold_bytes = -1,
        .spare_bytes = settings->server_memory_bytes < 0 ? pskv_host_spare_bytes : NULL,
        .kernels = settings->kernels,
        .log = settings->log,
    });
    pskv_member_init(&self->server, settings, PSKV_SERVER, 1, 0);
    self->server.join.port = 1;
    self->server.join.memory_bytes = pskv_settings_server_memory_bytes(settings);
    pskv_member_up(&self->server, 0);
    pskv_member_up(pskv_client_member(store->client), 0);
    store->driver = &driver;
    store->driver_state = self;
    store->driven = true;
}
