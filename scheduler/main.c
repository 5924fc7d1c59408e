/* pskv-scheduler: one thread that drives the scheduler's core. */
#include <string.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/member.h"
#include "common/program.h"
#include "scheduler/events.h"

#define ABOUT                                                                                      \
    "Knows who is in a job and which keys exist, runs its barriers, and ends it when a node\n"     \
    "dies. It exits when the job ends. pskv-launch starts it for you."
#define LAST_WORDS_MS 200

typedef struct driver {
    pskv_settings settings;
    pskv_net *net;
    pskv_scheduler *core;
    uint64_t num_refusals;
} driver;

static pskv_status open_port(driver *self, pskv_error *error)
{
    const pskv_settings *settings = &self->settings;
    pskv_net_config config = pskv_settings_net(settings);
    const char *bind = settings->bind;
    if (!bind && pskv_settings_loopback_job(settings))
        bind = settings->scheduler_host;
    uint16_t port = (uint16_t)settings->scheduler_port;
    if (pskv_net_create(&config, &self->net, error) != PSKV_OK ||
        pskv_net_listen(self->net, bind, port, port, &port, error) != PSKV_OK) {
        pskv_error_prefix(error, "the scheduler on %s", settings->host);
        return error->status;
    }
    if (settings->events)
        pskv_events_listening(port);
    else if (settings->scheduler_port == 0)
        printf("listening on port %u\n", port);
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

static void run(driver *self)
{
    pskv_clock clock = {0};
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    while (!pskv_scheduler_outcome(self->core)) {
        uint64_t now_us = pskv_clock_read(&clock);
        if (pskv_program_stop_signal()) {
            pskv_error cause;
            pskv_fail(&cause, PSKV_ERR_JOB_FAILED, "was stopped by a signal (%s)",
                      strsignal(pskv_program_stop_signal()));
            pskv_scheduler_abort(self->core, &cause, now_us);
        }
        pskv_net_event event;
        bool active = pskv_net_next(self->net, &event);
        if (active)
            take_event(self, &event, now_us);
        pskv_scheduler_tick(self->core, now_us);
        pskv_scheduler_flush(self->core, &messages);
        for (pskv_message *message; (message = pskv_messages_pop(&messages));)
            pskv_net_send(self->net, message->peer, message);
        if (!active && !pskv_scheduler_outcome(self->core))
            pskv_net_wait(self->net,
                          pskv_clock_timeout_ms(now_us, pskv_scheduler_deadline(self->core)));
    }
}

int main(int argc, char **argv)
{
    static driver self;
    pskv_program_start(PSKV_SCHEDULER, ABOUT, argc, argv, &self.settings);
    pskv_error outcome;
    if (open_port(&self, &outcome) == PSKV_OK) {
        pskv_observer observer = {.notice = self.settings.events ? pskv_events_notice : NULL};
        self.core = pskv_scheduler_new(&self.settings, pskv_member_nonce(), observer, 0);
        run(&self);
        outcome = *pskv_scheduler_outcome(self.core);
    }
    uint64_t refused = self.net ? pskv_net_count(self.net).refused : 0;
    pskv_net_destroy(self.net, LAST_WORDS_MS);
    pskv_scheduler_free(self.core);
    return pskv_program_end(&self.settings.log, refused, &outcome);
}
