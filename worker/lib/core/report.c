/* What a heartbeat says of this worker: what it waits for, and whether it is stuck. */
#include "common/base/text.h"
#include "worker/lib/core/state.h"

static void describe_op(const pskv_op *op, pskv_pulse *report)
{
    pskv_text_copy(report->key, sizeof report->key, op->key ? op->key->spec.name : op->name);
    if (!op->key) {
        report->waits_for = PSKV_WAIT_INIT;
        return;
    }
    /* It may be queued behind the op that really waits. */
    const pskv_op *first = STAILQ_FIRST(&op->key->ops);
    if (first->unreceived > 0 || op->key->spec.mode == PSKV_MODE_ASYNC)
        report->waits_for = PSKV_WAIT_TRANSFER;
    else if (op->key->spec.mode == PSKV_MODE_STALE)
        report->waits_for = PSKV_WAIT_STALENESS;
    else
        report->waits_for = PSKV_WAIT_ROUND;
}

static void describe_call(const pskv_client *client, const pskv_call *call, pskv_pulse *report)
{
    report->waited_us = client->now_us - call->awaited_since_us;
    if (call->is_collective) {
        report->waits_for = PSKV_WAIT_COLLECTIVE;
        report->collective = call->collective;
    }
    for (size_t i = 0; i < call->num_ops; i++) {
        if (!call->ops[i].done) {
            describe_op(&call->ops[i], report);
            return;
        }
    }
}

static bool is_quiet(const pskv_link *link)
{
    return link->up && link->num_sent == 0 && link->queue.count == 0 && !link->sit_out &&
           !link->checkpoint_op && link->num_listed_keys == 0;
}

static pskv_pulse make_report(const pskv_client *client, bool all_threads_wait)
{
    pskv_pulse report = {
        .progress = client->progress,
        .blocked = all_threads_wait && !client->opening && !TAILQ_EMPTY(&client->awaited),
    };
    const pskv_call *call;
    TAILQ_FOREACH (call, &client->awaited, awaited_link) {
        if (pskv_call_is_over(call) || call->is_relayed)
            report.blocked = false;
        else if (report.waits_for == PSKV_WAIT_NONE)
            describe_call(client, call, &report);
    }
    for (uint32_t partition = 0; partition < client->num_links; partition++)
        report.blocked &= is_quiet(&client->links[partition]);
    return report;
}

static void answer_probe(pskv_client *client, pskv_pulse report)
{
    for (uint32_t partition = 0; partition < client->num_links && report.blocked; partition++) {
        const pskv_link *link = &client->links[partition];
        if (link->ponged_probe != client->probe)
            return;
        report.blocked = link->all_parked;
    }
    pskv_channel_send(
        &client->member.channel,
        &(pskv_control){.type = PSKV_PROBED, .probe = client->probe, .report = report});
    client->probe = 0;
}

void pskv_client_beat(pskv_client *client, bool all_threads_wait, uint64_t now_us)
{
    client->now_us = now_us;
    pskv_pulse report = make_report(client, all_threads_wait);
    if (client->probe)
        answer_probe(client, report);
    pskv_member_beat(&client->member, &report, now_us);
    if (!client->arrived || !client->closing)
        pskv_wait_time_send(client);
}
