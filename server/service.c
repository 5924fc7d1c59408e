#include "server/service.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/memory.h"
#include "common/program.h"
#include "common/thread.h"
#include "common/wire/data.h"
#include "server/pool.h"

/* Handing over a smaller task costs more than doing it. */
#define POOLED_TASK_BYTES ((size_t)64 << 10)

struct pskv_service {
    pskv_net *net, *watcher;
    pskv_partition *partition;
    pskv_pool *pool;  /* for arithmetic; may be NULL */
    pskv_pool *clerk; /* for files */
    size_t num_pooled, num_threads;
    uint64_t started_us, idle_us;
    pskv_log log;
    uint64_t *peers; /* each rank's latest session */
    uint64_t num_refusals;

    pthread_t thread;
    atomic_bool stopping, asked;
    pthread_mutex_t lock; /* guards all below */
    pskv_error failure;
    pskv_stats stats;
    bool has_stats;
};

static void receive(pskv_service *service, const pskv_net_event *event, uint64_t now_us)
{
    pskv_ends ends;
    if (pskv_data_peek(event->message, &ends) &&
        pskv_partition_receive(service->partition, event->message, now_us)) {
        service->peers[ends.rank] = PSKV_MAX(service->peers[ends.rank], event->peer);
        return;
    }
    pskv_error why = {PSKV_ERR_REFUSED, "refused a message that is not from a worker of this job"};
    pskv_program_log_refusal(&service->log, &why, ++service->num_refusals);
    pskv_net_reset(service->net, event->peer);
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
            pskv_partition_finish(service->partition, task, now_us);
    }
    while ((task = pskv_partition_next_task(service->partition))) {
        pskv_pool *pool = task->kind == PSKV_TASK_WRITE_IMAGE ? service->clerk
                          : task->bytes >= POOLED_TASK_BYTES  ? service->pool
                                                              : NULL;
        if (pool && pskv_pool_helps(pool, task)) {
            pskv_pool_submit(pool, task);
            service->num_pooled++;
        } else {
            pskv_task_run(task);
            pskv_partition_finish(service->partition, task, now_us);
        }
    }
}

static void send_answers(pskv_service *service)
{
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_partition_flush(service->partition, &messages);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));)
        pskv_net_send(service->net, service->peers[message->peer], message);
}

static void publish(pskv_service *service, uint64_t now_us)
{
    pthread_mutex_lock(&service->lock);
    if (!service->has_stats) {
        pskv_partition_survey(service->partition, now_us, &service->stats);
        service->stats.net = pskv_net_count(service->net);
        service->stats.up_us = now_us - service->started_us;
        service->stats.busy_us = service->stats.up_us - service->idle_us;
        service->has_stats = true;
    }
    pthread_mutex_unlock(&service->lock);
    pskv_net_wake(service->watcher);
}

static void rest(pskv_service *service)
{
    uint64_t now_us = pskv_clock_us();
    pskv_net_wait(service->net,
                  pskv_clock_timeout_ms(now_us, pskv_partition_deadline(service->partition)));
    if (service->num_pooled <= service->num_threads)
        service->idle_us += pskv_clock_us() - now_us;
}

static void *serve(void *argument)
{
    pskv_service *service = argument;
    while (!service->stopping && !pskv_partition_failure(service->partition)) {
        uint64_t now_us = pskv_clock_us();
        pskv_net_event event;
        bool active = pskv_net_next(service->net, &event);
        if (active && event.type == PSKV_NET_MESSAGE) {
            receive(service, &event, now_us);
            pskv_message_free(event.message);
        } else if (active && event.type == PSKV_NET_REFUSED) {
            pskv_program_log_refusal(&service->log, event.error, ++service->num_refusals);
        }
        run_tasks(service, now_us);
        pskv_partition_tick(service->partition, now_us);
        send_answers(service);
        if (service->asked && atomic_exchange(&service->asked, false))
            publish(service, now_us);
        if (!active)
            rest(service);
    }
    pthread_mutex_lock(&service->lock);
    if (pskv_partition_failure(service->partition))
        service->failure = *pskv_partition_failure(service->partition);
    pthread_mutex_unlock(&service->lock);
    pskv_net_wake(service->watcher);
    return NULL;
}

static void destroy(pskv_service *service)
{
    pskv_pool_destroy(service->pool);
    pskv_pool_destroy(service->clerk);
    pskv_partition_free(service->partition);
    pthread_mutex_destroy(&service->lock);
    pskv_stats_clear(&service->stats);
    free(service->peers);
    free(service);
}

pskv_status pskv_service_start(const pskv_partition_config *config, pskv_net *net,
                               size_t extra_threads, pskv_net *watcher, pskv_service **service,
                               pskv_error *error)
{
    pskv_service *made = pskv_memory_new(1, sizeof *made);
    made->net = net;
    made->num_threads = extra_threads;
    made->started_us = pskv_clock_us();
    made->watcher = watcher;
    made->log = config->log;
    made->partition = pskv_partition_new(config);
    made->peers = pskv_memory_new(config->num_workers, sizeof *made->peers);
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
