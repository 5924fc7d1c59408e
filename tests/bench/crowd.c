/* A job of very many workers in one process: the real cores, on a perfect network and a fake clock.
 * It counts what each phase of the job costs the scheduler, and times the servers. */
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <time.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/config/options.h"
#include "scheduler/scheduler.h"
#include "server/server.h"
#include "worker/lib/core/client.h"

enum {
    JOB_ID = 1,
    KEY_FLOATS = 16,
    STEPS = 3,
    IDLE_S = 10
};

#define FIRST_PEER ((UINT64_C(1) << 32) + 1) /* of a server's workers */

typedef struct worker {
    pskv_client *client;
    pskv_call *call;
    bool linked;
    float *sums;
} worker;

typedef struct server {
    pskv_member member;
    pskv_server *core;
} server;

/* Of the phase so far. */
typedef struct costs {
    uint64_t messages, bytes, scheduler_ns, server_ns;
    int64_t peak_bytes;
} costs;

typedef struct crowd {
    int64_t num_workers, num_servers, num_keys;
    pskv_scheduler *scheduler;
    worker *workers;
    server *servers;
    char (*names)[24];
    uint64_t now_us;
    costs costs;
    int64_t scheduler_bytes;
} crowd;

#define COUNT(flag, field, fallback, help, most)                                                   \
    {                                                                                              \
        flag, NULL, PSKV_OPTION_INTEGER, offsetof(crowd, field), fallback, help, .min = 1,         \
                                                                                 .max = (most)     \
    }
static const pskv_option flags[] = {
    COUNT("workers", num_workers, "1024", "Workers", PSKV_MAX_WORKERS),
    COUNT("servers", num_servers, "8", "Servers", PSKV_MAX_SERVERS),
    COUNT("keys", num_keys, "100", "Keys, of 64 bytes each", 1e6),
    {0},
};

static uint64_t cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static int64_t heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

static pskv_member *member_of(crowd *c, int64_t node)
{
    return node < c->num_workers ? pskv_client_member(c->workers[node].client)
                                 : &c->servers[node - c->num_workers].member;
}

/* As its receiver would get it: sharing no memory with the sender. */
static void transmit(const pskv_message *sent, uint64_t peer, pskv_messages *to, costs *counted)
{
    pskv_message *joined = pskv_memory_must_have(pskv_message_joined(sent));
    pskv_slice payload = pskv_message_payload(joined);
    pskv_message *copy = pskv_message_new(
        peer, pskv_slice_of(pskv_buffer_copy(sent->header.data, sent->header.size)), 1);
    if (payload.size)
        pskv_message_add(copy, pskv_slice_of(pskv_buffer_copy(payload.data, payload.size)));
    STAILQ_INSERT_TAIL(to, copy, link);
    counted->messages++;
    counted->bytes += sent->header.size + payload.size;
    pskv_message_free(joined);
}

/* What the heap gains while the scheduler runs, and loses with its messages, is its memory. */
static void run_scheduler(crowd *c, const pskv_messages *incoming, pskv_messages *outgoing)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    const pskv_message *message;
    int64_t before = heap_bytes();
    uint64_t start_ns = cpu_ns();
    STAILQ_FOREACH (message, incoming, link)
        pskv_scheduler_receive(c->scheduler, message->peer, message, NULL, c->now_us);
    pskv_scheduler_tick(c->scheduler, c->now_us);
    pskv_scheduler_flush(c->scheduler, &sent);
    c->costs.scheduler_ns += cpu_ns() - start_ns;
    c->scheduler_bytes += heap_bytes() - before;
    c->costs.peak_bytes = PSKV_MAX(c->costs.peak_bytes, c->scheduler_bytes);
    STAILQ_FOREACH (message, &sent, link)
        transmit(message, message->peer, outgoing, &c->costs);
    before = heap_bytes();
    pskv_messages_clear(&sent);
    c->scheduler_bytes += heap_bytes() - before;
}

static void obey(server *s, const pskv_message *message, uint64_t now_us)
{
    pskv_control control;
    if (!pskv_member_receive(&s->member, message, now_us, &control))
        return;
    pskv_server_obey(s->core, &control);
    pskv_control_clear(&control);
    pskv_server_run_all(s->core, now_us);
    for (pskv_control report; pskv_server_next_report(s->core, &report);)
        pskv_channel_send(&s->member.channel, &report);
}

static bool carry_control(crowd *c)
{
    pskv_messages incoming = STAILQ_HEAD_INITIALIZER(incoming);
    pskv_messages outgoing = STAILQ_HEAD_INITIALIZER(outgoing);
    /* Rank 0 comes last, so that the others wait for it. */
    for (int64_t node = c->num_workers + c->num_servers; node-- > 0;) {
        pskv_member *member = member_of(c, node);
        if (node < c->num_workers && pskv_client_control_tick(c->workers[node].client, c->now_us))
            pskv_client_beat(c->workers[node].client, false, c->now_us);
        else if (node >= c->num_workers && pskv_member_tick(member, c->now_us))
            pskv_member_beat(member, &(pskv_pulse){0}, c->now_us);
        for (pskv_message *m; (m = pskv_messages_pop(&member->outbox)); pskv_message_free(m))
            transmit(m, (uint64_t)node + 1, &incoming, &c->costs);
    }
    run_scheduler(c, &incoming, &outgoing);
    bool carried = !STAILQ_EMPTY(&incoming) || !STAILQ_EMPTY(&outgoing);
    pskv_messages_clear(&incoming);
    for (pskv_message *m; (m = pskv_messages_pop(&outgoing)); pskv_message_free(m)) {
        int64_t node = (int64_t)m->peer - 1;
        if (node < c->num_workers)
            pskv_client_control(c->workers[node].client, m, c->now_us);
        else
            obey(&c->servers[node - c->num_workers], m, c->now_us);
    }
    return carried;
}

static void serve(crowd *c, uint32_t index, uint64_t rank, const pskv_message *request)
{
    pskv_server *core = c->servers[index].core;
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent), answers = STAILQ_HEAD_INITIALIZER(answers);
    uint64_t start_ns = cpu_ns();
    PSKV_ASSERT(pskv_server_receive(core, FIRST_PEER + rank, request, c->now_us));
    pskv_server_run_all(core, c->now_us);
    pskv_server_flush(core, &sent);
    c->costs.server_ns += cpu_ns() - start_ns;
    for (pskv_message *m; (m = pskv_messages_pop(&sent)); pskv_message_free(m))
        transmit(m, m->peer, &answers, &(costs){0});
    for (pskv_message *m; (m = pskv_messages_pop(&answers)); pskv_message_free(m))
        pskv_client_receive(c->workers[m->peer - FIRST_PEER].client, index, m, c->now_us);
}

static bool carry_data(crowd *c)
{
    pskv_messages requests = STAILQ_HEAD_INITIALIZER(requests);
    for (worker *w = c->workers; w < c->workers + c->num_workers; w++) {
        for (uint32_t i = 0; !w->linked && i < c->num_servers && pskv_client_route(w->client, i);
             i++)
            pskv_client_link_up(w->client, i, PSKV_REACH_SAME_HOST, c->now_us);
        w->linked = pskv_client_route(w->client, 0);
        pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
        pskv_client_flush(w->client, &sent, c->now_us);
        for (pskv_message *m; (m = pskv_messages_pop(&sent)); pskv_message_free(m))
            transmit(m, (uint64_t)(w - c->workers) * PSKV_MAX_SERVERS + m->peer, &requests,
                     &(costs){0});
    }
    bool carried = !STAILQ_EMPTY(&requests);
    for (pskv_message *m; (m = pskv_messages_pop(&requests)); pskv_message_free(m))
        serve(c, m->peer % PSKV_MAX_SERVERS, m->peer / PSKV_MAX_SERVERS, m);
    return carried;
}

/* Runs until nothing moves, by when every call must have succeeded. */
static void settle(crowd *c)
{
    for (bool carried = true; carried;) {
        carried = carry_control(c);
        carried |= carry_data(c);
    }
    for (worker *w = c->workers; w < c->workers + c->num_workers && w->call; w++) {
        PSKV_ASSERT(pskv_call_is_over(w->call) && pskv_call_outcome(w->call, NULL) == PSKV_OK);
        pskv_client_release(w->client, w->call);
        w->call = NULL;
    }
}

static void end_phase(crowd *c, const char *name)
{
    settle(c);
    const costs *k = &c->costs;
    printf("{\"phase\": \"%s\", \"messages\": %" PRIu64 ", \"bytes\": %" PRIu64
           ", \"peak_bytes\": %" PRId64 ", \"scheduler_ms\": %g, \"servers_ms\": %g}\n",
           name, k->messages, k->bytes, k->peak_bytes, (double)k->scheduler_ns / 1e6,
           (double)k->server_ns / 1e6);
    c->costs = (costs){0};
}

static void join(crowd *c)
{
    static const char *const given[] = {"PSKV_HOST_NAME=crowd", "DMLC_PS_ROOT_URI=crowd", NULL};
    pskv_settings settings;
    PSKV_ASSERT(pskv_settings_load(given, &settings, NULL) == PSKV_OK &&
                pskv_settings_finish(&settings, PSKV_WORKER, NULL) == PSKV_OK);
    settings.num_workers = c->num_workers;
    settings.num_servers = c->num_servers;
    int64_t before = heap_bytes();
    c->scheduler = pskv_scheduler_new(&settings, JOB_ID, (pskv_witness){0}, 0);
    c->scheduler_bytes = heap_bytes() - before;
    for (uint32_t rank = 0; rank < c->num_servers; rank++) {
        server *s = &c->servers[settings.server_rank = rank];
        pskv_member_init(&s->member, &settings, PSKV_SERVER, PSKV_MAX_WORKERS + 1 + rank, 0);
        s->member.join.port = 1;
        s->member.join.memory_bytes = UINT32_MAX;
        s->core = pskv_server_new(&(pskv_server_config){
            JOB_ID, (uint32_t)c->num_workers, (uint32_t)c->num_servers,
            (uint32_t)(c->num_servers * settings.partitions_per_server), .memory_bytes = UINT32_MAX,
            .hold_bytes = UINT32_MAX, .kernels = settings.kernels});
        pskv_member_up(&s->member, 0);
    }
    for (uint32_t rank = 0; rank < c->num_workers; rank++) {
        worker *w = &c->workers[settings.worker_rank = rank];
        w->client = pskv_client_new(
            &settings, &(pskv_client_config){.mode = PSKV_MODE_SYNC, .nonce = 1 + rank}, 0);
        w->sums = pskv_memory_new((size_t)c->num_keys, KEY_FLOATS * sizeof(float));
        w->call = pskv_client_open(w->client);
        pskv_member_up(pskv_client_member(w->client), 0);
    }
}

static void init_keys(crowd *c, const float *value)
{
    static const uint64_t shape = KEY_FLOATS;
    pskv_tensor *tensors = pskv_memory_new((size_t)c->num_keys, sizeof *tensors);
    for (int64_t key = 0; key < c->num_keys; key++) {
        snprintf(c->names[key], sizeof c->names[key], "%" PRId64, key);
        tensors[key] = (pskv_tensor){c->names[key], PSKV_FLOAT32, 1, &shape, value};
    }
    for (worker *w = c->workers; w < c->workers + c->num_workers; w++)
        PSKV_ASSERT(pskv_client_init(w->client, tensors, (size_t)c->num_keys,
                                     &PSKV_KEY_OPTIONS_INIT, &w->call, NULL) == PSKV_OK);
    settle(c);
    free(tensors);
}

static void take_step(crowd *c, const float *value)
{
    pskv_item *items = pskv_memory_new((size_t)c->num_keys, sizeof *items);
    pskv_transfer transfer = {PSKV_PIECE_PUSH | PSKV_PIECE_PULL, .items = items,
                              .count = (size_t)c->num_keys};
    for (worker *w = c->workers; w < c->workers + c->num_workers; w++) {
        for (int64_t key = 0; key < c->num_keys; key++)
            items[key] = (pskv_item){c->names[key], PSKV_FLOAT32, KEY_FLOATS, value,
                                     w->sums + key * KEY_FLOATS};
        PSKV_ASSERT(pskv_client_prepare(w->client, &transfer, &w->call, NULL) == PSKV_OK);
        pskv_call_load(w->call);
        pskv_client_submit(w->client, w->call);
    }
    free(items);
    settle(c);
    for (const worker *w = c->workers; w < c->workers + c->num_workers; w++)
        for (int64_t key = 0; key < c->num_keys; key++)
            PSKV_ASSERT(w->sums[key * KEY_FLOATS] == value[0] * (float)c->num_workers);
}

static void meet(crowd *c, pskv_collective kind)
{
    for (worker *w = c->workers; w < c->workers + c->num_workers; w++)
        w->call = pskv_client_collective(
            w->client, kind, kind == PSKV_ALLGATHER ? pskv_buffer_copy("8 bytes", 8) : NULL);
}

static void live(crowd *c)
{
    float value[KEY_FLOATS] = {0};
    join(c);
    end_phase(c, "joining");
    init_keys(c, value);
    end_phase(c, "init");
    for (int step = 1; step <= STEPS; step++) {
        value[0] = (float)step;
        take_step(c, value);
    }
    end_phase(c, "3 steps");
    meet(c, PSKV_BARRIER);
    end_phase(c, "barrier");
    meet(c, PSKV_ALLGATHER);
    end_phase(c, "allgather");
    for (uint64_t end_us = c->now_us + IDLE_S * PSKV_SECOND; c->now_us < end_us;) {
        c->now_us += 100 * PSKV_MS;
        settle(c);
    }
    end_phase(c, "10 s of heartbeats");
    meet(c, PSKV_CLOSE);
    end_phase(c, "closing");
}

int main(int argc, char **argv)
{
    static crowd c;
    pskv_error error = {.message = "it takes only flags"};
    pskv_arguments arguments = {.count = argc - 1, .words = argv + 1};
    pskv_options_default(flags, &c);
    if (pskv_options_parse(flags, 0, &arguments, &c, &error) != PSKV_OK || arguments.count ||
        arguments.help) {
        fprintf(stderr, "crowd: %s\n", error.message);
        pskv_options_help(flags, 0, stderr);
        return 2;
    }
    c.workers = pskv_memory_new((size_t)c.num_workers, sizeof *c.workers);
    c.servers = pskv_memory_new((size_t)c.num_servers, sizeof *c.servers);
    c.names = pskv_memory_new((size_t)c.num_keys, sizeof *c.names);
    live(&c);
    return 0;
}
