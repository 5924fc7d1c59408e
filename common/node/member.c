#include "common/node/member.h"

#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/address.h"

#define FAREWELL_US PSKV_SECOND
#define MOST_UNACKNOWLEDGED 16

void pskv_member_init(pskv_member *member, const pskv_settings *settings, pskv_role role,
                      uint64_t nonce, uint64_t now_us)
{
    int64_t rank = role == PSKV_WORKER   ? settings->worker_rank
                   : role == PSKV_SERVER ? settings->server_rank
                                         : -1;
    *member = (pskv_member){
        .join.role = role,
        .join.rank = rank < 0 ? PSKV_NO_RANK : (uint32_t)rank,
        .join.nonce = nonce,
        .join.num_workers = (uint32_t)settings->num_workers,
        .join.num_servers = (uint32_t)settings->num_servers,
        .join.beat_us = settings->patience.beat_us,
        .patience = settings->patience,
        .log = settings->log,
        .give_up_us = now_us + settings->patience.join_us,
        .remind_us = now_us + settings->patience.silence_us,
    };
    pskv_text_copy(member->join.job, sizeof member->join.job, settings->job ? settings->job : "");
    pskv_text_copy(member->join.host, sizeof member->join.host, settings->host);
    if (settings->scheduler_host)
        pskv_text_copy(
            member->scheduler, sizeof member->scheduler,
            pskv_phrase_endpoint(settings->scheduler_host, (uint16_t)settings->scheduler_port)
                .text);
    STAILQ_INIT(&member->outbox);
    pskv_channel_init(&member->channel, &member->outbox);
}

void pskv_member_clear(pskv_member *member)
{
    pskv_channel_clear(&member->channel);
    pskv_messages_clear(&member->outbox);
}

void pskv_member_up(pskv_member *member, uint64_t now_us)
{
    if (member->state == PSKV_MEMBER_ENDED)
        return;
    member->channel.peer = 1;
    member->join.settled = member->channel.acknowledged;
    pskv_channel_send(&member->channel, &(pskv_control){.type = PSKV_JOIN, .join = member->join});
    pskv_channel_resend(&member->channel);
    member->next_beat_us = now_us + member->patience.beat_us;
    if (member->state == PSKV_MEMBER_JOINED)
        member->give_up_us = PSKV_NEVER;
}

/* How long a scheduler that disconnected is waited for. */
static uint64_t comeback_us(const pskv_member *member)
{
    return member->welcome.recovers ? 2 * member->patience.silence_us : member->patience.grace_us;
}

static uint64_t silence_ends_us(const pskv_member *member)
{
    return member->heard_us + member->patience.silence_us * (member->overdue ? 2 : 1);
}

void pskv_member_down(pskv_member *member, uint64_t now_us)
{
    member->channel.peer = 0;
    if (member->state == PSKV_MEMBER_JOINED)
        member->give_up_us =
            (member->welcome.recovers ? member->heard_us : now_us) + comeback_us(member);
}

bool pskv_member_misses_scheduler(const pskv_member *member, uint64_t now_us)
{
    return member->welcome.recovers && now_us > member->heard_us + 4 * member->patience.beat_us;
}

static void end(pskv_member *member, const pskv_error *outcome)
{
    if (member->outcome.status == PSKV_OK)
        member->outcome = *outcome;
    member->state = PSKV_MEMBER_ENDED;
}

static void take_welcome(pskv_member *member, const pskv_welcome *welcome)
{
    member->welcome = *welcome;
    member->join.rank = welcome->rank;
    member->join.job_id = welcome->job_id;
    member->join.num_workers = welcome->num_workers;
    member->join.num_servers = welcome->num_servers;
    /* This node's timeout may differ from the scheduler's: both beat at the rate that the stricter
     * one needs. */
    member->patience.beat_us = PSKV_MIN(member->patience.beat_us, welcome->beat_us);
    member->next_beat_us = 0;
    if (member->state == PSKV_MEMBER_JOINING) {
        member->state = PSKV_MEMBER_JOINED;
        member->give_up_us = PSKV_NEVER;
    }
}

bool pskv_member_receive(pskv_member *member, const pskv_message *message, uint64_t now_us,
                         pskv_control *control)
{
    if (member->state == PSKV_MEMBER_ENDED)
        return false;
    if (!pskv_control_decode(message, control)) {
        pskv_member_fail(member, &(pskv_error){PSKV_ERR_REFUSED, PSKV_OTHER_BUILD}, now_us);
        return false;
    }
    if (pskv_member_misses_scheduler(member, now_us) ||
        (control->type == PSKV_BEAT &&
         (control->deaths > member->deaths || control->report.blocked)))
        member->upheaval_us = now_us;
    if (control->type == PSKV_BEAT)
        member->deaths = PSKV_MAX(member->deaths, control->deaths);
    member->heard_us = now_us;
    member->overdue = false;
    bool fresh = pskv_channel_accept(&member->channel, control);
    if (fresh && control->type == PSKV_WELCOME) {
        take_welcome(member, &control->welcome);
    } else if (fresh && control->type == PSKV_REFUSE) {
        pskv_error_prefix(&control->outcome, "refused by the scheduler at %s", member->scheduler);
        end(member, &control->outcome);
    } else if (fresh && control->type == PSKV_END) {
        if (control->outcome.status != PSKV_OK)
            pskv_error_prefix(&control->outcome, "the job failed");
        pskv_channel_send(&member->channel, &(pskv_control){.type = PSKV_GOODBYE});
        end(member, &control->outcome);
    } else if (fresh && control->type != PSKV_BEAT && member->state == PSKV_MEMBER_JOINED) {
        return true;
    }
    pskv_control_clear(control);
    return false;
}

static void give_up(pskv_member *member)
{
    pskv_error why;
    if (member->state == PSKV_MEMBER_JOINING)
        pskv_fail(&why, PSKV_ERR_NETWORK,
                  "cannot reach the scheduler at %s after %g s%s%s: check that it runs, and that "
                  "the port is open",
                  member->scheduler, pskv_seconds(member->patience.join_us),
                  member->trouble[0] ? ": " : "", member->trouble);
    else
        pskv_fail(&why, PSKV_ERR_JOB_FAILED,
                  "the job failed: the scheduler on %s (%s) disconnected, and was not back in %g s",
                  member->welcome.host, member->scheduler, pskv_seconds(comeback_us(member)));
    end(member, &why);
}

bool pskv_member_tick(pskv_member *member, uint64_t now_us)
{
    if (member->state != PSKV_MEMBER_ENDED && now_us >= member->give_up_us)
        give_up(member);
    if (member->state == PSKV_MEMBER_JOINING && now_us >= member->remind_us) {
        member->remind_us = now_us + member->patience.silence_us;
        pskv_log_write(&member->log, PSKV_LOG_WARNING,
                       "still trying to reach the scheduler at %s%s%s; a job ends for good once "
                       "all its workers have closed their stores",
                       member->scheduler, member->trouble[0] ? ": " : "", member->trouble);
    }
    if (member->state != PSKV_MEMBER_JOINED)
        return false;
    if (now_us >= silence_ends_us(member) && member->welcome.recovers && !member->overdue) {
        member->overdue = true;
        member->redial = member->channel.peer != 0;
    }
    if (now_us >= silence_ends_us(member)) {
        pskv_error why;
        pskv_fail(&why, PSKV_ERR_JOB_FAILED,
                  "the job failed: the scheduler on %s (%s) has been silent for %g s",
                  member->welcome.host, member->scheduler,
                  pskv_seconds(silence_ends_us(member) - member->heard_us));
        end(member, &why);
        return false;
    }
    return now_us >= member->next_beat_us;
}

void pskv_member_beat(pskv_member *member, const pskv_pulse *report, uint64_t now_us)
{
    pskv_channel_send(&member->channel, &(pskv_control){.type = PSKV_BEAT, .report = *report});
    member->next_beat_us = now_us + member->patience.beat_us;
}

bool pskv_member_may_report(const pskv_member *member)
{
    return member->channel.sent - member->channel.acknowledged < MOST_UNACKNOWLEDGED;
}

uint64_t pskv_member_deadline(const pskv_member *member)
{
    if (member->state == PSKV_MEMBER_ENDED)
        return PSKV_NEVER;
    if (member->state == PSKV_MEMBER_JOINING)
        return PSKV_MIN(member->give_up_us, member->remind_us);
    if (member->state != PSKV_MEMBER_JOINED)
        return member->give_up_us;
    return PSKV_MIN(PSKV_MIN(member->next_beat_us, silence_ends_us(member)), member->give_up_us);
}

void pskv_member_fail(pskv_member *member, const pskv_error *cause, uint64_t now_us)
{
    if (member->state >= PSKV_MEMBER_FAILING)
        return;
    if (member->state == PSKV_MEMBER_JOINING && !member->channel.peer) {
        end(member, cause);
        return;
    }
    pskv_channel_send(&member->channel, &(pskv_control){.type = PSKV_FAIL, .outcome = *cause});
    member->outcome = *cause;
    member->state = PSKV_MEMBER_FAILING;
    member->give_up_us = now_us + FAREWELL_US;
}

void pskv_member_complete_route(const pskv_member *member, pskv_route *route)
{
    if (!route->address[0])
        pskv_text_copy(route->address, sizeof route->address, member->scheduler_address);
}

void pskv_member_sign(const pskv_member *member, pskv_error *error)
{
    const pskv_join *join = &member->join;
    char name[sizeof join->host + 32];
    if (join->rank == PSKV_NO_RANK)
        snprintf(name, sizeof name, "%s %s on %s", pskv_role_article(join->role),
                 pskv_role_name(join->role), join->host);
    else
        snprintf(name, sizeof name, "%s %u on %s", pskv_role_name(join->role), join->rank,
                 join->host);
    size_t length = strlen(name);
    if (error && (strncmp(error->message, name, length) != 0 || error->message[length] != ' '))
        pskv_error_prefix(error, "%s", name);
}
