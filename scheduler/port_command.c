#include "scheduler/port_command.h"

#include <signal.h>

#include "common/base/clock.h"
#include "common/node/scheduler_link.h"
#include "scheduler/events.h"

static void take_event(pskv_member *member, const pskv_net_event *event, uint64_t now_us)
{
    if (event->type != PSKV_NET_MESSAGE) {
        pskv_scheduler_link_event(member, event, now_us);
        return;
    }
    pskv_control control;
    if (pskv_member_receive(member, event->message, now_us, &control))
        pskv_control_clear(&control);
    pskv_message_free(event->message);
}

static void wait_for_answer(pskv_net *net, pskv_member *member)
{
    pskv_clock clock = {0};
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    while (member->state == PSKV_MEMBER_JOINING) {
        uint64_t now_us = pskv_clock_read(&clock);
        pskv_net_event event;
        bool active = pskv_net_next(net, &event);
        if (active)
            take_event(member, &event, now_us);
        pskv_member_tick(member, now_us);
        pskv_scheduler_link_collect(net, member, &messages);
        pskv_scheduler_link_send(net, &messages);
        if (!active && member->state == PSKV_MEMBER_JOINING)
            pskv_net_wait(net, pskv_clock_timeout_ms(now_us, pskv_member_deadline(member)));
    }
}

static pskv_status ask(const pskv_settings *settings, pskv_error *error)
{
    pskv_net *net;
    if (pskv_scheduler_link_dial(settings, &net, error) != PSKV_OK)
        return error->status;
    pskv_member member;
    pskv_member_init(&member, settings, PSKV_WORKER, pskv_random_nonce(), 0);
    member.join.only_asks = true;
    wait_for_answer(net, &member);
    pskv_scheduler_link_hang_up(net);
    *error = member.outcome;
    if (error->status == PSKV_OK)
        pskv_events_master_port(member.welcome.master_port);
    pskv_member_clear(&member);
    return error->status;
}

int pskv_port_command(void)
{
    pskv_settings settings;
    pskv_error error;
    signal(SIGPIPE, SIG_IGN);
    if (pskv_settings_load(NULL, &settings, &error) == PSKV_OK &&
        pskv_settings_finish(&settings, PSKV_WORKER, &error) == PSKV_OK &&
        pskv_settings_finish_job(&settings, PSKV_WORKER, &error) == PSKV_OK &&
        ask(&settings, &error) == PSKV_OK)
        return 0;
    fprintf(stderr, "pskv: error: cannot learn MASTER_PORT from task 0: %s\n", error.message);
    return 1;
}
