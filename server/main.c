/* pskv-server. Its main thread keeps the link to the scheduler; the service does the rest. */
#include <malloc.h>
#include <signal.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/address.h"
#include "common/node/program.h"
#include "common/node/scheduler_link.h"
#include "server/preemption.h"
#include "server/service.h"

#define ABOUT                                                                                      \
    "Holds its share of a job's keys, and applies the workers' updates to it. It exits when\n"     \
    "the job ends. pskv-launch starts it for you."

/* From the launcher of an engine's task: the task's worker has exited. The scheduler ends a job
 * that no worker has joined once it hears that from every server. The signal is ignored by default,
 * so it does no harm before main; from then on it is blocked, so it interrupts nothing. */
#define WORKER_EXITED SIGURG

typedef struct server {
    pskv_settings settings;
    char interface_address[PSKV_ADDRESS_BYTES];
    pskv_member member;
    pskv_net *control, *data;
    pskv_service *service;
    pskv_preemption preemption;
} server;

/* Listens and chooses what to advertise, which needs the first connection to the scheduler. */
static pskv_status open_port(server *self, uint64_t scheduler, pskv_error *error)
{
    const pskv_settings *settings = &self->settings;
    pskv_net_peer_info link = {0};
    pskv_net_peer(self->control, scheduler, &link);
    const char *advertised = settings->advertise_host, *bind = settings->bind;
    if (settings->interface) {
        advertised = advertised ? advertised : self->interface_address;
        bind = bind ? bind : self->interface_address;
    }
    if (!advertised && bind && strcmp(bind, "0.0.0.0") != 0 && strcmp(bind, "::") != 0)
        advertised = bind;
    if (!advertised && !bind && pskv_settings_loopback_job(settings))
        bind = link.local_address;

    pskv_join *join = &self->member.join;
    pskv_status status = pskv_net_listen(self->data, bind, settings->first_server_port,
                                         settings->last_server_port, &join->port, error);
    if (settings->advertise_port > 0)
        join->port = (uint16_t)settings->advertise_port;
    pskv_text_copy(join->address, sizeof join->address,
                   advertised ? advertised : link.local_address);
    join->beside_scheduler = !advertised && pskv_address_is_loopback(link.local_address);
    return status;
}

static pskv_status start_service(server *self, pskv_error *error)
{
    const pskv_settings *settings = &self->settings;
    const pskv_join *join = &self->member.join;
    pskv_server_config config = {
        .job_id = join->job_id,
        .num_workers = join->num_workers,
        .num_servers = join->num_servers,
        .num_partitions = self->member.welcome.num_partitions,
        .memory_bytes = join->memory_bytes,
        .hold_bytes = settings->hold_bytes,
        .spare_bytes = settings->server_memory_bytes < 0 ? pskv_host_spare_bytes : NULL,
        .patience_us = settings->patience.silence_us / 2,
        .kernels = settings->kernels,
        .log = settings->log,
        .serves = self->member.welcome.serves,
        .uses_files = true,
    };
    if (config.serves)
        pskv_net_stay_awake(self->data);
    int64_t threads = settings->server_threads;
    int cores = pskv_host_cores();
    if (threads < 0)
        threads = cores == 1 ? 0 : PSKV_MIN(cores, PSKV_PARTITIONS_PER_SERVER);
    pskv_log_write(&settings->log, PSKV_LOG_INFO, "server %u is at %s port %u, with %s kernels",
                   join->rank, join->address, join->port, pskv_kernels_name(settings->kernels));
    return pskv_service_start(&config, self->data, (size_t)threads, self->control, &self->service,
                              error);
}

static pskv_status take_event(server *self, const pskv_net_event *event, uint64_t now_us,
                              pskv_error *error)
{
    pskv_member *member = &self->member;
    if (event->type == PSKV_NET_UP && member->join.port == 0 &&
        open_port(self, event->peer, error) != PSKV_OK)
        return error->status;
    if (event->type == PSKV_NET_UP && self->service) /* this may be a new scheduler */
        pskv_service_retell(self->service);
    if (event->type != PSKV_NET_MESSAGE) {
        pskv_scheduler_link_event(member, event, now_us);
        return PSKV_OK;
    }
    pskv_control control;
    if (pskv_member_receive(member, event->message, now_us, &control)) {
        if (control.type == PSKV_ASSIGN)
            pskv_member_complete_route(member, &control.assignment.backup);
        pskv_service_obey(self->service, &control);
        pskv_control_clear(&control);
    }
    pskv_message_free(event->message);
    if (member->state == PSKV_MEMBER_JOINED && !self->service)
        return start_service(self, error);
    return PSKV_OK;
}

static void block_signal(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
}

static bool is_pending(int number)
{
    sigset_t set;
    return sigpending(&set) == 0 && sigismember(&set, number) == 1;
}

/* Statistics follow the heartbeat, which must not wait for a busy service. */
static void keep_in_touch(server *self, uint64_t now_us)
{
    if (pskv_member_tick(&self->member, now_us)) {
        pskv_member_beat(&self->member, &(pskv_pulse){.blocked = is_pending(WORKER_EXITED)},
                         now_us);
        if (pskv_member_may_report(&self->member))
            pskv_service_ask(self->service);
        pskv_preemption_review(&self->preemption);
    }
    if (self->service)
        pskv_service_report(self->service, &self->member.channel);
    pskv_control control = {.type = PSKV_STATS};
    if (self->service && pskv_service_take_stats(self->service, &control.stats)) {
        control.stats.resident_bytes = pskv_host_resident_bytes();
        pskv_channel_send(&self->member.channel, &control);
        pskv_control_clear(&control);
    }
}

static void run(server *self)
{
    pskv_member *member = &self->member;
    pskv_clock clock = {0};
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    while (member->state != PSKV_MEMBER_ENDED) {
        uint64_t now_us = pskv_clock_read(&clock);
        pskv_error failure = self->service ? pskv_service_failure(self->service) : (pskv_error){0};
        pskv_program_must_stop(&self->settings, self->service != NULL, now_us, &failure);
        pskv_net_event event;
        bool active = pskv_net_next(self->control, &event);
        if (active)
            take_event(self, &event, now_us, &failure);
        if (failure.status != PSKV_OK)
            pskv_member_fail(member, &failure, now_us);
        keep_in_touch(self, now_us);
        pskv_scheduler_link_collect(self->control, member, &messages);
        pskv_scheduler_link_send(self->control, &messages);
        if (!active && member->state != PSKV_MEMBER_ENDED)
            pskv_net_wait(self->control,
                          pskv_clock_timeout_ms(now_us, pskv_member_deadline(member)));
    }
}

static pskv_status prepare(server *self, pskv_error *error)
{
    const pskv_settings *settings = &self->settings;
    self->member.join.memory_bytes = pskv_settings_server_memory_bytes(settings);
    if (settings->server_memory_bytes < 0)
        self->member.join.pools = pskv_host_memory_pools();
    pskv_net_config config = pskv_settings_data_net(settings, PSKV_SERVER);
    if ((settings->interface &&
         pskv_address_of_interface(settings->interface, self->interface_address, error) !=
             PSKV_OK) ||
        pskv_net_create(&config, &self->data, error) != PSKV_OK)
        return error->status;
    return pskv_scheduler_link_dial(settings, &self->control, error);
}

int main(int argc, char **argv)
{
    static server self;
    pskv_program_start(PSKV_SERVER, ABOUT, argc, argv, &self.settings);
    block_signal(WORKER_EXITED);
    /* Chunks come and go all the time. Given back to the system, each would fault in anew. What is
     * larger is rare, and would leave holes. */
    mallopt(M_MMAP_THRESHOLD, (int)PSKV_MAX(3 << 20, 2 * self.settings.chunk_bytes));
    mallopt(M_TRIM_THRESHOLD, 16 << 20);
    mallopt(M_TOP_PAD, 8 << 20);
    /* With an arena for each thread, each would keep spare memory that no budget counts. */
    mallopt(M_ARENA_MAX, 1);
    self.preemption = pskv_preemption_start();
    pskv_member_init(&self.member, &self.settings, PSKV_SERVER, pskv_random_nonce(), 0);
    pskv_error *outcome = &self.member.outcome;
    if (prepare(&self, outcome) == PSKV_OK)
        run(&self);

    pskv_service_stop(self.service);
    uint64_t refused = self.data ? pskv_net_count(self.data).refused : 0;
    pskv_scheduler_link_hang_up(self.control);
    pskv_net_destroy(self.data, 0);
    pskv_member_clear(&self.member);
    pskv_member_sign(&self.member, outcome);
    return pskv_program_end(&self.settings.log, refused, outcome);
}
