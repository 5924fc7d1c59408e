#include "server/service.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "common/node/program.h"
#include "common/wire/data.h"
#include "server/pool.h"

/* Handing over a smaller task costs more than doing it. */
#define POOLED_TASK_BYTES ((size_t)64 << 10)

struct pskv_service {
    pskv_net *net, *watcher;
    pskv_server *core;
    pskv_pool *pool;  /* for arithmetic; may be NULL */
    pskv_pool *clerk; /* for files */
    size_t num_pooled, num_threads;
    uint64_t started_us, idle_us;
    pskv_log log;
    uint32_t num_partitions;
    uint64_t *dialled; /* for each partition, the net's peer for its backup; or 0 */
    uint64_t num_refusals;

    pthread_t thread;
    atomic_bool stopping, asked, ordered;
    pthread_mutex_t lock; /* guards all below */
    pskv_error failure;
    pskv_stats stats;
    bool has_stats;
    pskv_messages orders, reports;
};

/* The partition whose backup a peer is; past the last for one that was accepted. */
static uint32_t backed_by(const pskv_service *service, uint64_t peer)
{
    uint32_t partition = 0;
    while (partition < service->num_partitions && service->dialled[partition] != peer)
        partition++;
    return partition;
}

static void take_event(pskv_service *service, const pskv_net_event *event, uint64_t now_us)
{
    static const pskv_error stranger = {PSKV_ERR_REFUSED,
                                        "refused a message that is not from a worker of this job"};
    if (event->type == PSKV_NET_REFUSED) {
        pskv_program_log_refusal(&service->log, event->error, ++service->num_refusals);
    } else if (event->type != PSKV_NET_MESSAGE) {
        uint32_t partition = backed_by(service, event->peer);
        if (partition < service->num_partitions)
            pskv_server_link(service->core, partition, event->type == PSKV_NET_UP);
    } else if (!pskv_server_receive(service->core, event->peer, event->message, now_us)) {
        pskv_program_log_refusal(&service->log, &stranger, ++service->num_refusals);
        pskv_net_reset(service->net, event->peer);
    }
    if (event->type == PSKV_NET_MESSAGE)
        pskv_message_free(event->message);
}

static void take_orders(pskv_service *service, uint64_t now_us)
{
    pskv_messages orders = STAILQ_HEAD_INITIALIZER(orders);
    pthread_mutex_lock(&service->lock);
    STAILQ_CONCAT(&orders, &service->orders);
    pthread_mutex_unlock(&service->lock);
    for (pskv_message *order; (order = pskv_messages_pop(&orders));) {
        pskv_control control;
        PSKV_ASSERT(pskv_control_decode(order, &control));
        pskv_server_obey(service->core, &control, now_us);
        pskv_control_clear(&control);
        pskv_message_free(order);
    }
}

static void dial_backups(pskv_service *service)
{
    for (pskv_route backup; pskv_server_next_dial(service->core, &backup);) {
        uint64_t *peer = &service->dialled[backup.partition];
        if (*peer)
            pskv_net_redial(service->net, *peer, backup.port ? backup.address : NULL, backup.port);
        else if (backup.port)
            *peer = pskv_net_dial(service->net, backup.address, backup.port);
    }
}

static void run_tasks(pskv_service *service, uint64_t now_us)
{
    pskv_task *task;
    if (service->num_pooled > 0) {
        pskv_tasks done = STAILQ_HEAD_INITIALIZER(done);
        if (service->pool)
            pskv_pool_collect(service->pool, &done);
        pskv_pool_collect(service->clerk, &done);
        for (; (task = pskv_tasks_pop(&done)); service->num_pooled--)
            pskv_server_finish(service->core, task, now_us);
    }
    while ((task = pskv_server_next_task(service->core))) {
        pskv_pool *pool = task->kind == PSKV_TASK_WRITE_IMAGE ? service->clerk
                          : task->bytes >= POOLED_TASK_BYTES  ? service->pool
                                                              : NULL;
        if (pool && pskv_pool_helps(pool, task)) {
            pskv_pool_submit(pool, task);
            service->num_pooled++;
        } else {
            pskv_task_run(task);
            pskv_server_finish(service->core, task, now_us);
        }
    }
}

static void send_answers(pskv_service *service)
{
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_server_flush(service->core, &messages);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));)
        pskv_net_send(service->net,
                      message->peer - 1 < service->num_partitions
                          ? service->dialled[message->peer - 1]
                          : message->peer,
                      message);
    for (pskv_control news = {PSKV_SERVING, .number = 1};
         pskv_server_next_report(service->core, &news.serving);) {
        pskv_message *report = pskv_control_encode(&news, 0);
        pthread_mutex_lock(&service->lock);
        STAILQ_INSERT_TAIL(&service->reports, report, link);
        pthread_mutex_unlock(&service->lock);
        pskv_net_wake(service->watcher);
    }
}

static void publish(pskv_service *service, uint64_t now_us)
{
    pthread_mutex_lock(&service->lock);
    if (!service->has_stats) {
        pskv_server_survey(service->core, now_us, &service->stats);
        service->stats.net = pskv_net_count(service->net);
        service->stats.up_us = pskv_clock_us() - service->started_us;
        service->stats.busy_us = service->stats.up_us - service->idle_us;
        service->has_stats = true;
    }
    pthread_mutex_unlock(&service->lock);
    pskv_net_wake(service->watcher);
}

static void rest(pskv_service *service, uint64_t now_us)
{
    uint64_t since_us = pskv_clock_us();
    pskv_net_wait(service->net, pskv_clock_timeout_ms(now_us, pskv_server_deadline(service->core)));
    if (service->num_pooled <= service->num_threads)
        service->idle_us += pskv_clock_us() - since_us;
}

static void *serve(void *argument)
{
    pskv_service *service = argument;
    pskv_clock clock = {0};
    while (!service->stopping && !pskv_server_failure(service->core)) {
        uint64_t now_us = pskv_clock_read(&clock);
        if (service->ordered && atomic_exchange(&service->ordered, false))
            take_orders(service, now_us);
        dial_backups(service);
        pskv_net_event event;
        bool active = pskv_net_next(service->net, &event);
        if (active)
            take_event(service, &event, now_us);
        run_tasks(service, now_us);
        active |= pskv_server_tick(service->core, now_us);
        send_answers(service);
        if (service->asked && atomic_exchange(&service->asked, false))
            publish(service, now_us);
        if (!active)
            rest(service, now_us);
    }
    pthread_mutex_lock(&service->lock);
    if (pskv_server_failure(service->core))
        service->failure = *pskv_server_failure(service->core);
    pthread_mutex_unlock(&service->lock);
    pskv_net_wake(service->watcher);
    return NULL;
}

static void destroy(pskv_service *service)
{
    pskv_pool_destroy(service->pool);
    pskv_pool_destroy(service->clerk);
    pskv_server_free(service->core);
    pthread_mutex_destroy(&service->lock);
    pskv_stats_clear(&service->stats);
    pskv_messages_clear(&service->orders);
    pskv_messages_clear(&service->reports);
    free(service->dialled);
    free(service);
}

pskv_status pskv_service_start(const pskv_partition_config *config, uint64_t patience_us,
                               pskv_net *net, size_t extra_threads, pskv_net *watcher,
                               pskv_service **service, pskv_error *error)
{
    pskv_service *made = pskv_memory_new(1, sizeof *made);
    made->net = net;
    made->num_threads = extra_threads;
    made->started_us = pskv_clock_us();
    made->watcher = watcher;
    made->log = config->log;
    made->core = pskv_server_new(config, patience_us);
    made->num_partitions = config->num_partitions;
    made->dialled = pskv_memory_new(config->num_partitions, sizeof *made->dialled);
    STAILQ_INIT(&made->orders);
    STAILQ_INIT(&made->reports);
    pthread_mutex_init(&made->lock, NULL);
    if ((extra_threads > 0 &&
         pskv_pool_create(extra_threads, net, &made->pool, error) != PSKV_OK) ||
        pskv_pool_create(1, net, &made->clerk, error) != PSKV_OK ||
        pskv_thread_start("pskv-serve", serve, made, &made->thread, error) != PSKV_OK) {
        destroy(made);
        return PSKV_ERR_SYSTEM;
    }
    *service = made;
    return PSKV_OK;
}

void pskv_service_stop(pskv_service *service)
{
    if (!service)
        return;
    service->stopping = true;
    pskv_net_wake(service->net);
    pthread_join(service->thread, NULL);
    destroy(service);
}

void pskv_service_obey(pskv_service *service, pskv_control *control)
{
    pskv_message *order = pskv_control_encode(control, 0);
    pthread_mutex_lock(&service->lock);
    STAILQ_INSERT_TAIL(&service->orders, order, link);
    pthread_mutex_unlock(&service->lock);
    service->ordered = true;
    pskv_net_wake(service->net);
}

void pskv_service_report(pskv_service *service, pskv_channel *channel)
{
    pthread_mutex_lock(&service->lock);
    for (pskv_message *report; (report = pskv_messages_pop(&service->reports));) {
        pskv_control control;
        PSKV_ASSERT(pskv_control_decode(report, &control));
        pskv_channel_send(channel, &control);
        pskv_message_free(report);
    }
    pthread_mutex_unlock(&service->lock);
}

pskv_error pskv_service_failure(pskv_service *service)
{
    pthread_mutex_lock(&service->lock);
    pskv_error failure = service->failure;
    pthread_mutex_unlock(&service->lock);
    return failure;
}

void pskv_service_ask(pskv_service *service)
{
    service->asked = true;
    pskv_net_wake(service->net);
}

bool pskv_service_take_stats(pskv_service *service, pskv_stats *stats)
{
    pthread_mutex_lock(&service->lock);
    bool ready = service->has_stats;
    *stats = service->stats;
    service->stats = (pskv_stats){0};
    service->has_stats = false;
    pthread_mutex_unlock(&service->lock);
    return ready;
}
