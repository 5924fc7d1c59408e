/* The driver of a store in a job. One thread keeps the link to the scheduler and another carries
 * tensors, each on a net of its own, so that neither a busy caller nor bulk traffic delays a
 * heartbeat. Each thread destroys its net when it ends.
 *
 * With nothing in flight the data thread parks. The next caller that waits may then run the data
 * net itself, which spares a short call two hand-offs between threads. */
#include <stdlib.h>

#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "common/node/scheduler_link.h"
#include "worker/lib/driver/store.h"

#define LINK_TICK_US (50 * PSKV_MS)
#define PARKED_US (100 * PSKV_MS)
#define DIAL_TURNS 4
#define DIAL_TURN_US (10 * PSKV_MS)

typedef struct net_thread {
    pskv_net *net; /* under the store's lock; NULL once its thread has let go of it */
    pthread_t thread;
    bool started;
    bool asleep; /* under the lock: it must be woken to see anything new */
} net_thread;

typedef struct remote {
    net_thread control, data;
    pskv_net_counters counters; /* of the data net, under the lock */
    bool dialled;
    uint64_t next_tick_us;

    /* Under the lock. */
    bool parked; /* the data thread has let go of its net, and waits for `unparked` */
    bool lent;   /* a caller runs that net */
    pthread_cond_t unparked;
} remote;

static void wake(net_thread *sleeper)
{
    if (sleeper->net && sleeper->asleep)
        pskv_net_wake(sleeper->net);
    sleeper->asleep = false;
}

static bool has_ended(pskv_store *store)
{
    return pskv_client_member(store->client)->state >= PSKV_MEMBER_FAILING;
}

static void unpark(remote *self)
{
    self->parked = false;
    pthread_cond_signal(&self->unparked);
}

static void kick(pskv_store *store, pskv_due due)
{
    remote *self = store->driver_state;
    /* Before any caller has its buffers back, which a server may not be done with. */
    if (pskv_client_member(store->client)->outcome.status != PSKV_OK)
        pskv_region_recall(store->region);
    bool has_work = due.data || has_ended(store);
    if (has_work && self->parked && !self->lent)
        unpark(self);
    else if (has_work || (due.calls && self->lent))
        wake(&self->data);
    if (!STAILQ_EMPTY(&pskv_client_member(store->client)->outbox) || has_ended(store))
        wake(&self->control);
}

/* Takes the net from the calling thread, which holds the lock, and drops the lock. */
static pskv_net *let_go(pskv_store *store, net_thread *own)
{
    pskv_net *net = own->net;
    own->net = NULL;
    pthread_mutex_unlock(&store->lock);
    return net;
}

static void *keep_control(void *argument)
{
    pskv_store *store = argument;
    pthread_mutex_lock(&store->lock);
    remote *self = store->driver_state;
    net_thread *own = &self->control;
    pskv_net *net = own->net;
    pskv_member *member = pskv_client_member(store->client);
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_net_event event;
    for (bool active = false;;) {
        uint64_t now_us = pskv_clock_read(&store->clock);
        own->asleep = false;
        if (active && event.type == PSKV_NET_MESSAGE) {
            pskv_client_control(store->client, event.message, now_us);
            pskv_message_free(event.message);
        } else if (active) {
            pskv_scheduler_link_event(member, &event, now_us);
        }
        if (pskv_client_control_tick(store->client, now_us)) {
            pskv_client_note_usage(store->client, pskv_host_resident_bytes(), self->counters);
            pskv_client_beat(store->client, pskv_store_all_threads_wait(store), now_us);
        }
        pskv_scheduler_link_collect(net, member, &messages);
        pskv_store_notify(store);
        if (member->state == PSKV_MEMBER_ENDED)
            break;
        int timeout_ms = pskv_clock_timeout_ms(now_us, pskv_member_deadline(member));
        own->asleep = true;
        pthread_mutex_unlock(&store->lock);

        pskv_scheduler_link_send(net, &messages);
        active = pskv_net_next(net, &event);
        if (!active) {
            pskv_net_wait(net, timeout_ms);
            active = pskv_net_next(net, &event);
        }
        pthread_mutex_lock(&store->lock);
    }
    let_go(store, own);
    pskv_scheduler_link_send(net, &messages);
    pskv_scheduler_link_hang_up(net);
    return NULL;
}

/* A server's ZeroMQ gives a connection to the thread that has the fewest, but counts it only a
 * moment later. Those that come at once would all get the same thread. */
static void wait_for_turn_to_dial(pskv_store *store)
{
    uint32_t turn = pskv_client_member(store->client)->join.rank % DIAL_TURNS;
    for (uint64_t until_us = pskv_clock_us() + turn * DIAL_TURN_US; pskv_clock_us() < until_us;)
        pskv_store_sleep(store, &store->changed, until_us);
}

/* Servers are dialled in order, so that each is the peer of its number plus one. */
static void tend_links(pskv_store *store, remote *self, uint64_t now_us)
{
    pskv_net *net = self->data.net;
    if (!pskv_client_route(store->client, 0) || (self->dialled && now_us < self->next_tick_us))
        return;
    for (uint32_t server = 0; server < pskv_client_member(store->client)->join.num_servers;
         server++) {
        const pskv_route *route = pskv_client_route(store->client, server);
        pskv_net_peer_info info;
        if (!self->dialled)
            pskv_net_dial(net, NULL, 0);
        if (pskv_client_link_is_stale(store->client, server))
            pskv_net_redial(net, server + 1, route->port ? route->address : NULL, route->port);
        else if (pskv_net_peer(net, server + 1, &info) && info.trouble[0])
            pskv_client_link_trouble(store->client, server, info.trouble, false, now_us);
    }
    if (pskv_client_member(store->client)->welcome.serves && store->options.attach)
        pskv_net_stay_awake(net);
    self->dialled = true;
    self->next_tick_us = now_us + LINK_TICK_US;
    pskv_client_data_tick(store->client, now_us);
}

static pskv_reach reach_of(const pskv_net *net, uint64_t peer)
{
    pskv_net_peer_info info = {0};
    pskv_net_peer(net, peer, &info);
    if (info.shared_memory)
        return PSKV_REACH_SHARED_MEMORY;
    return info.same_host ? PSKV_REACH_SAME_HOST : PSKV_REACH_OTHER_HOST;
}

static void take_data_event(pskv_client *client, const pskv_net *net, const pskv_net_event *event,
                            uint64_t now_us)
{
    uint32_t server = (uint32_t)event->peer - 1;
    if (event->type == PSKV_NET_MESSAGE)
        pskv_client_receive(client, server, event->message, now_us);
    else if (event->type == PSKV_NET_UP)
        pskv_client_link_up(client, server, reach_of(net, event->peer), now_us);
    else if (event->type == PSKV_NET_DOWN)
        pskv_client_link_down(client, server);
    else if (event->peer > 0)
        pskv_client_link_trouble(client, server, event->error->message, true, now_us);
}

/* Sends what may be sent, and takes in one event if any comes by the deadline. It drops the lock
 * meanwhile. */
static void exchange(pskv_store *store, remote *self, uint64_t deadline_us)
{
    pskv_net *net = self->data.net;
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    /* Before the clock is read: the control thread tells the client later times meanwhile. */
    if (!self->dialled && pskv_client_route(store->client, 0))
        wait_for_turn_to_dial(store);
    uint64_t now_us = pskv_clock_read(&store->clock);
    tend_links(store, self, now_us);
    pskv_client_flush(store->client, &messages, now_us);
    if (has_ended(store)) {
        pskv_messages_clear(&messages);
        return;
    }
    pskv_store_notify(store);
    int timeout_ms = pskv_clock_timeout_ms(store->clock.read_us, deadline_us);
    self->data.asleep = true;
    pthread_mutex_unlock(&store->lock);

    for (pskv_message *message; (message = pskv_messages_pop(&messages));)
        pskv_net_send(net, message->peer + 1, message);
    pskv_net_event event;
    bool active = pskv_net_next(net, &event);
    if (!active) {
        pskv_net_wait(net, timeout_ms);
        active = pskv_net_next(net, &event);
    }

    pthread_mutex_lock(&store->lock);
    self->data.asleep = false;
    if (active)
        take_data_event(store->client, net, &event, pskv_clock_read(&store->clock));
    if (active && event.type == PSKV_NET_MESSAGE)
        pskv_message_free(event.message);
    self->counters = pskv_net_count(net);
}

/* It looks up now and then, to see whether a connection has been lost. */
static void park(pskv_store *store, remote *self)
{
    pskv_region_settle(store->region);
    self->parked = true;
    pskv_store_notify(store);
    for (bool due = false; self->lent || (self->parked && !due); due = true)
        pskv_store_sleep(store, &self->unparked, pskv_clock_us() + PARKED_US);
    self->parked = false;
}

static void *carry_data(void *argument)
{
    pskv_store *store = argument;
    pthread_mutex_lock(&store->lock);
    remote *self = store->driver_state;
    while (!has_ended(store)) {
        if (pskv_client_is_idle(store->client))
            park(store, self);
        exchange(store, self, pskv_client_is_idle(store->client) ? 0 : PSKV_NEVER);
    }
    pskv_store_notify(store);
    pskv_net_destroy(let_go(store, &self->data), 0);
    return NULL;
}

static bool carry(pskv_store *store, const pskv_call *call, uint64_t deadline_us)
{
    remote *self = store->driver_state;
    if (!self->parked || self->lent)
        return false;
    self->lent = true;
    do
        exchange(store, self, deadline_us);
    while (!pskv_call_is_over(call) && !has_ended(store) && pskv_clock_us() < deadline_us);
    self->lent = false;
    if (pskv_client_is_idle(store->client))
        pskv_region_settle(store->region);
    else
        unpark(self);
    pskv_store_notify(store);
    return true;
}

static void stop_thread(net_thread *each)
{
    if (each->started)
        pthread_join(each->thread, NULL);
    else
        pskv_net_destroy(each->net, 0);
}

static void stop(pskv_store *store)
{
    remote *self = store->driver_state;
    stop_thread(&self->data);
    stop_thread(&self->control);
    pthread_mutex_lock(&store->lock);
    store->driven = false;
    pthread_mutex_unlock(&store->lock);
    pthread_cond_destroy(&self->unparked);
    free(self);
}

static pskv_status start_thread(pskv_store *store, net_thread *each, const char *name,
                                void *(*run)(void *), pskv_error *error)
{
    pskv_status status = pskv_thread_start(name, run, store, &each->thread, error);
    each->started = status == PSKV_OK;
    return status;
}

pskv_status pskv_remote_start(pskv_store *store, const pskv_settings *settings, pskv_error *error)
{
    static const pskv_driver driver = {kick, stop, carry};
    remote *self = pskv_memory_new(1, sizeof *self);
    pthread_cond_init(&self->unparked, NULL);
    store->driver = &driver;
    store->driver_state = self;
    store->driven = true;
    pskv_net_config config = pskv_settings_data_net(settings, PSKV_WORKER);
    config.region = store->region;
    if (pskv_net_create(&config, &self->data.net, error) != PSKV_OK ||
        pskv_scheduler_link_dial(settings, &self->control.net, error) != PSKV_OK ||
        start_thread(store, &self->data, "pskv-data", carry_data, error) != PSKV_OK)
        return error->status;
    return start_thread(store, &self->control, "pskv-control", keep_control, error);
}
