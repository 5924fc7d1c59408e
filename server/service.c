#include "server/service.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "common/node/program.h"

/* Handing over a smaller task costs more than doing it. */
#define POOLED_TASK_BYTES ((size_t)64 << 10)

struct pskv_service {
    pskv_net *net, *watcher;
    pskv_server *core;
    pskv_thread_pool *partitions; /* or NULL */
    pskv_thread_pool *disk;
    size_t num_pooled, num_threads;
    uint64_t started_us, idle_us;
    pskv_log log;
    uint32_t num_servers;
    uint64_t *dialled; /* for each server, the net's peer for the link to it; or 0 */
    uint64_t num_refusals;

    pthread_t thread;
    atomic_bool stopping, asked, must_retell, ordered;
    pthread_mutex_t lock; /* guards all below */
    pskv_error failure;
    pskv_stats stats;
    bool has_stats;
    pskv_messages orders, reports;
};

/* The server that a peer is the link to; past the last for one that was accepted. */
static uint32_t server_at(const pskv_service *service, uint64_t peer)
{
    uint32_t rank = 0;
    while (rank < service->num_servers && service->dialled[rank] != peer)
        rank++;
    return rank;
}

static void take_event(pskv_service *service, const pskv_net_event *event, uint64_t now_us)
{
    static const pskv_error stranger = {PSKV_ERR_REFUSED,
                                        "refused a message that is not from a worker of this job"};
    if (event->type == PSKV_NET_REFUSED) {
        pskv_program_log_refusal(&service->log, event->error, ++service->num_refusals);
    } else if (event->type != PSKV_NET_MESSAGE) {
        uint32_t rank = server_at(service, event->peer);
        if (rank < service->num_servers)
            pskv_server_link(service->core, rank, event->type == PSKV_NET_UP);
    } else if (!pskv_server_receive(service->core, event->peer, event->message, now_us)) {
        pskv_program_log_refusal(&service->log, &stranger, ++service->num_refusals);
        pskv_net_reset(service->net, event->peer);
    }
    if (event->type == PSKV_NET_MESSAGE)
        pskv_message_free(event->message);
}

static void take_orders(pskv_service *service)
{
    pskv_messages orders = STAILQ_HEAD_INITIALIZER(orders);
    pthread_mutex_lock(&service->lock);
    STAILQ_CONCAT(&orders, &service->orders);
    pthread_mutex_unlock(&service->lock);
    for (pskv_message *order; (order = pskv_messages_pop(&orders));) {
        pskv_control control;
        PSKV_ASSERT(pskv_control_decode(order, &control));
        pskv_server_obey(service->core, &control);
        pskv_control_clear(&control);
        pskv_message_free(order);
    }
}

static void dial_backups(pskv_service *service)
{
    for (pskv_route backup; pskv_server_next_dial(service->core, &backup);) {
        uint64_t *peer = &service->dialled[backup.server];
        if (*peer)
            pskv_net_redial(service->net, *peer, backup.port ? backup.address : NULL, backup.port);
        else if (backup.port)
            *peer = pskv_net_dial(service->net, backup.address, backup.port);
    }
}

static void collect(pskv_service *service, pskv_thread_pool *pool, uint64_t now_us)
{
    for (pskv_work *work; pool && (work = pskv_thread_pool_collect(pool)); service->num_pooled--)
        pskv_server_finish(service->core, (pskv_task *)work, now_us);
}

static void run_tasks(pskv_service *service, uint64_t now_us)
{
    collect(service, service->partitions, now_us);
    collect(service, service->disk, now_us);
    for (pskv_task *task; (task = pskv_server_next_task(service->core, now_us));) {
        pskv_thread_pool *pool = task->waits_for_disk               ? service->disk
                                 : task->bytes >= POOLED_TASK_BYTES ? service->partitions
                                                                    : NULL;
        if (pool) {
            pskv_thread_pool_submit(pool, task->thread, &task->work);
            service->num_pooled++;
        } else {
            task->work.run(&task->work);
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
                      message->peer - 1 < service->num_servers ? service->dialled[message->peer - 1]
                                                               : message->peer,
                      message);
    for (pskv_control news; pskv_server_next_report(service->core, &news);) {
        news.number = 1; /* to be decoded, it needs one */
        pskv_message *report = pskv_control_encode(&news, 0);
        pthread_mutex_lock(&service->lock);
        STAILQ_INSERT_TAIL(&service->reports, report, link);
        pthread_mutex_unlock(&service->lock);
        pskv_net_wake(service->watcher);
    }
}

static void publish_stats(pskv_service *service)
{
    pskv_stats stats;
    if (!pskv_server_take_stats(service->core, &stats))
        return;
    stats.net = pskv_net_count(service->net);
    stats.up_us = pskv_clock_us() - service->started_us;
    stats.busy_us = stats.up_us - service->idle_us;
    pthread_mutex_lock(&service->lock);
    if (service->has_stats) /* nobody took them, so their keys go untold */
        pskv_server_retell(service->core);
    pskv_stats_clear(&service->stats);
    service->stats = stats;
    service->has_stats = true;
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
            take_orders(service);
        pskv_net_event event;
        bool active = pskv_net_next(service->net, &event);
        if (active)
            take_event(service, &event, now_us);
        run_tasks(service, now_us);
        dial_backups(service);
        send_answers(service);
        if (service->must_retell && atomic_exchange(&service->must_retell, false))
            pskv_server_retell(service->core);
        if (service->asked && atomic_exchange(&service->asked, false))
            pskv_server_ask_for_stats(service->core, now_us);
        publish_stats(service);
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
    pskv_thread_pool_destroy(service->partitions);
    pskv_thread_pool_destroy(service->disk);
    pskv_server_free(service->core);
    pthread_mutex_destroy(&service->lock);
    pskv_stats_clear(&service->stats);
    pskv_messages_clear(&service->orders);
    pskv_messages_clear(&service->reports);
    free(service->dialled);
    free(service);
}

static void wake(void *net)
{
    pskv_net_wake(net);
}

pskv_status pskv_service_start(const pskv_server_config *config, pskv_net *net, size_t num_threads,
                               pskv_net *watcher, pskv_service **service, pskv_error *error)
{
    pskv_service *made = pskv_memory_new(1, sizeof *made);
    made->net = net;
    made->num_threads = num_threads;
    made->started_us = pskv_clock_us();
    made->watcher = watcher;
    made->log = config->log;
    made->core = pskv_server_new(config);
    made->num_servers = config->num_servers;
    made->dialled = pskv_memory_new(config->num_servers, sizeof *made->dialled);
    STAILQ_INIT(&made->orders);
    STAILQ_INIT(&made->reports);
    pthread_mutex_init(&made->lock, NULL);
    if ((num_threads > 0 && pskv_thread_pool_create("pskv-partition", num_threads, wake, net,
                                                    &made->partitions, error) != PSKV_OK) ||
        pskv_thread_pool_create("pskv-disk", PSKV_MAX(num_threads, 1), wake, net, &made->disk,
                                error) != PSKV_OK ||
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

void pskv_service_retell(pskv_service *service)
{
    service->must_retell = true;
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
