/* What a heartbeat says of this worker: what it waits for, whether it is stuck, and the numbers
 * that its program reports. */
#include <string.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/lib/core/modules.h"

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
    report->waited_us = client->context.now_us - call->awaited_since_us;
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

static bool is_quiet(const pskv_client *client, uint32_t server)
{
    const pskv_link *link = &client->links.all[server];
    return link->num_partitions == 0 ||
           (link->up && link->num_sent == 0 && link->queue.count == 0 &&
            !pskv_client_has_unanswered(client, server));
}

static pskv_pulse make_report(const pskv_client *client, bool all_threads_wait)
{
    pskv_pulse report = {
        .progress = client->context.progress,
        .blocked =
            all_threads_wait && !client->context.opening && !TAILQ_EMPTY(&client->calls.awaited),
    };
    const pskv_call *call;
    TAILQ_FOREACH (call, &client->calls.awaited, awaited_link) {
        if (pskv_call_is_over(call) || call->is_relayed || pskv_call_may_be_copied_late(call))
            report.blocked = false;
        else if (report.waits_for == PSKV_WAIT_NONE)
            describe_call(client, call, &report);
    }
    for (uint32_t server = 0; server < client->links.num_links; server++)
        report.blocked &= is_quiet(client, server);
    return report;
}

static void answer_probe(pskv_client *client, pskv_pulse report)
{
    for (uint32_t server = 0; server < client->links.num_links && report.blocked; server++) {
        const pskv_link_health *link = &client->health.servers[server];
        if (client->links.all[server].num_partitions == 0)
            continue;
        if (link->ponged_probe != client->health.probe)
            return;
        report.blocked = link->all_parked;
    }
    pskv_context_send(
        &client->context,
        &(pskv_control){.type = PSKV_PROBED, .probe = client->health.probe, .report = report});
    client->health.probe = 0;
}

void pskv_client_beat(pskv_client *client, bool all_threads_wait, uint64_t now_us)
{
    client->context.now_us = now_us;
    pskv_pulse report = make_report(client, all_threads_wait);
    if (client->health.probe)
        answer_probe(client, report);
    pskv_member_beat(&client->context.member, &report, now_us);
    if (pskv_member_may_report(&client->context.member) &&
        (!client->collectives.arrived || !client->collectives.closing))
        pskv_wait_time_send(&client->wait_time);
}

void pskv_client_note_usage(pskv_client *client, uint64_t resident_bytes, pskv_net_counters net)
{
    client->context.stats.resident_bytes = resident_bytes;
    client->context.stats.net = net;
}

static pskv_named_number *find_number(pskv_stats *stats, const char *name)
{
    for (size_t i = 0; i < stats->num_numbers; i++)
        if (strcmp(stats->numbers[i].name, name) == 0)
            return &stats->numbers[i];
    return NULL;
}

static pskv_status add_number(pskv_stats *stats, const char *name, pskv_error *error)
{
    if (!name || !*name || strlen(name) > PSKV_MAX_NUMBER_NAME_BYTES || !pskv_text_is_utf8(name))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a reported number needs a name of 1 to %d bytes of UTF-8, not %s",
                         PSKV_MAX_NUMBER_NAME_BYTES, pskv_quote(name ? name : "").text);
    if (find_number(stats, name))
        return PSKV_OK;
    if (stats->num_numbers == PSKV_MAX_NUMBERS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "cannot report %s: a worker reports at most %d different names",
                         pskv_quote(name).text, PSKV_MAX_NUMBERS);
    pskv_named_number *number = &stats->numbers[stats->num_numbers++];
    *number = (pskv_named_number){0};
    pskv_text_copy(number->name, sizeof number->name, name);
    return PSKV_OK;
}

pskv_status pskv_client_report(pskv_client *client, const pskv_number *numbers, size_t count,
                               pskv_error *error)
{
    pskv_stats *stats = &client->context.stats;
    size_t before = stats->num_numbers;
    for (size_t i = 0; i < count; i++) {
        if (add_number(stats, numbers[i].name, error) != PSKV_OK) {
            stats->num_numbers = before;
            return PSKV_ERR_ARGUMENT;
        }
    }
    for (size_t i = 0; i < count; i++) {
        pskv_named_number *number = find_number(stats, numbers[i].name);
        number->value = numbers[i].value;
        number->count++;
    }
    return PSKV_OK;
}
