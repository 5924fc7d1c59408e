/* pskv-scheduler: one thread drives the core, and another writes the state file. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/random.h"
#include "common/base/thread_pool.h"
#include "common/node/program.h"
#include "scheduler/events.h"
#include "scheduler/http/http.h"
#include "scheduler/journal/state_file.h"
#include "scheduler/monitor/diagnosis.h"
#include "scheduler/port_command.h"
#include "scheduler/scheduler.h"
#include "scheduler/status_command.h"

#define ABOUT                                                                                      \
    "Knows who is in a job and which keys exist, runs its barriers, and ends it when a node\n"     \
    "dies. It exits when the job ends. pskv-launch starts it for you.\n\n"                         \
    "`pskv-scheduler status URL` prints the state of a running job."
#define LAST_WORDS_MS 200
/* Nodes come first, but a flood of their messages must not make the endpoint look dead. */
#define LONGEST_HTTP_WAIT_US (20 * PSKV_MS)
/* Messages that come close together share one write to the state file. */
#define LONGEST_BATCH_US (5 * PSKV_MS)

typedef struct driver {
    pskv_work write; /* of one entry to the state file */
    pskv_error write_outcome;
    pskv_settings settings;
    pskv_net *net;
    pskv_scheduler *core;
    pskv_http *http;             /* or NULL */
    pskv_state_file *state_file; /* or NULL, and then so is `writer` */
    pskv_thread_pool *writer;
    int watched;
    uint64_t num_refusals, served_us, sent_us;
} driver;

static void write_entry(pskv_work *work)
{
    driver *self = (driver *)work;
    pskv_state_file_write(self->state_file, &self->write_outcome);
}

static void wake(void *net)
{
    pskv_net_wake(net);
}

static pskv_status open_state_file(driver *self, pskv_error *error)
{
    if (pskv_state_file_open(self->settings.state_file, pskv_scheduler_journal(self->core),
                             &self->state_file, error) != PSKV_OK)
        return error->status;
    return pskv_thread_pool_create("pskv-state", 1, wake, self->net, &self->writer, error);
}

static pskv_status open_ports(driver *self, pskv_error *error)
{
    const pskv_settings *settings = &self->settings;
    pskv_net_config config = pskv_settings_net(settings);
    const char *bind = settings->bind;
    if (!bind && pskv_settings_loopback_job(settings))
        bind = settings->scheduler_host;
    uint16_t port = (uint16_t)settings->scheduler_port;
    if (pskv_net_create(&config, &self->net, error) != PSKV_OK ||
        pskv_net_listen(self->net, bind, port, port, &port, error) != PSKV_OK ||
        pskv_http_open(settings, pskv_scheduler_monitor(self->core), &self->http, error) !=
            PSKV_OK ||
        (settings->state_file && open_state_file(self, error) != PSKV_OK)) {
        pskv_error_prefix(error, "the scheduler on %s", settings->host);
        return error->status;
    }
    const char *url = self->http ? pskv_http_url(self->http) : NULL;
    if (settings->events)
        pskv_events_listening(port, url);
    else if (settings->scheduler_port == 0)
        printf("listening on port %u\n", port);
    if (url && !settings->events)
        printf("the job's status is at %s\n", url);
    fflush(stdout);
    return PSKV_OK;
}

static void take_event(driver *self, const pskv_net_event *event, uint64_t now_us)
{
    if (event->type == PSKV_NET_MESSAGE) {
        pskv_net_peer_info info;
        bool known = pskv_net_peer(self->net, event->peer, &info);
        pskv_scheduler_receive(self->core, event->peer, event->message,
                               known ? info.local_address : NULL, now_us);
        pskv_message_free(event->message);
    } else if (event->type == PSKV_NET_DOWN) {
        pskv_scheduler_down(self->core, event->peer, now_us);
    } else if (event->type == PSKV_NET_REFUSED) {
        pskv_scheduler_note_refusal(self->core, event->error);
        pskv_program_log_refusal(&self->settings.log, event->error, ++self->num_refusals);
    }
}

static void wait_for_work(driver *self, uint64_t now_us)
{
    int timeout_ms = pskv_clock_timeout_ms(now_us, pskv_scheduler_deadline(self->core));
    if (self->http) {
        int descriptor = pskv_http_descriptor(self->http);
        if (descriptor != self->watched)
            pskv_net_watch(self->net, descriptor);
        self->watched = descriptor;
        timeout_ms = pskv_http_timeout_ms(self->http, timeout_ms);
    }
    pskv_net_wait(self->net, timeout_ms);
}

static void collect_write(driver *self, uint64_t now_us)
{
    if (!self->writer || !pskv_thread_pool_collect(self->writer))
        return;
    pskv_journal_end_write(pskv_scheduler_journal(self->core),
                           self->write_outcome.status == PSKV_OK);
    if (self->write_outcome.status != PSKV_OK)
        pskv_scheduler_abort(self->core, &self->write_outcome, now_us);
}

static void send_all(driver *self, uint64_t now_us)
{
    if (pskv_journal_begin_write(pskv_scheduler_journal(self->core))) {
        pskv_state_file_take_entry(self->state_file);
        pskv_thread_pool_submit(self->writer, 0, &self->write);
    }
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_scheduler_flush(self->core, &messages);
    for (pskv_message *message; (message = pskv_messages_pop(&messages));)
        pskv_net_send(self->net, message->peer, message);
    self->sent_us = now_us;
}

static void run(driver *self)
{
    pskv_clock clock = {0};
    while (!pskv_scheduler_outcome(self->core)) {
        uint64_t now_us = pskv_clock_read(&clock);
        pskv_error cause;
        if (pskv_program_must_stop(&self->settings, pskv_scheduler_has_started(self->core), now_us,
                                   &cause))
            pskv_scheduler_abort(self->core, &cause, now_us);
        pskv_net_event event;
        bool active = pskv_net_next(self->net, &event);
        if (active)
            take_event(self, &event, now_us);
        collect_write(self, now_us);
        pskv_scheduler_tick(self->core, now_us);
        if (!self->state_file || !active || now_us - self->sent_us >= LONGEST_BATCH_US ||
            pskv_scheduler_outcome(self->core))
            send_all(self, now_us);
        if (self->http && (!active || now_us - self->served_us >= LONGEST_HTTP_WAIT_US)) {
            pskv_http_serve(self->http);
            self->served_us = now_us;
        }
        if (!active && !pskv_scheduler_outcome(self->core))
            wait_for_work(self, now_us);
    }
}

static void print_summary(const driver *self)
{
    char text[4096];
    pskv_view *view = pskv_view_new(pskv_scheduler_monitor(self->core));
    pskv_summary_write(view, text, sizeof text);
    pskv_view_free(view);
    if (text[0] && self->settings.events)
        pskv_events_summary(text);
    else if (text[0] && pskv_scheduler_outcome(self->core)->status == PSKV_OK)
        puts(text);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "status") == 0)
        return pskv_status_command(argc - 2, argv + 2);
    if (argc == 2 && strcmp(argv[1], "master-port") == 0)
        return pskv_port_command();
    static driver self = {.write.run = write_entry, .watched = -1};
    pskv_program_start(PSKV_SCHEDULER, ABOUT, argc, argv, &self.settings);
    pskv_witness witness = {.notice = self.settings.events ? pskv_events_notice : NULL};
    self.core = pskv_scheduler_new(&self.settings, pskv_random_nonce(), witness, 0);
    pskv_error outcome;
    if (open_ports(&self, &outcome) == PSKV_OK) {
        run(&self);
        outcome = *pskv_scheduler_outcome(self.core);
        print_summary(&self);
        pskv_thread_pool_destroy(self.writer);
        pskv_state_file_close(self.state_file);
    }
    uint64_t refused = self.net ? pskv_net_count(self.net).refused : 0;
    pskv_net_destroy(self.net, LAST_WORDS_MS);
    int exit_status = pskv_program_end(&self.settings.log, refused, &outcome);
    if (self.http)
        pskv_http_linger(self.http);
    pskv_http_close(self.http);
    pskv_scheduler_free(self.core);
    return exit_status;
}
