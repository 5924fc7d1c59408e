/* The core's life, and its conversation with the scheduler. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/feedback.h"
#include "worker/lib/core/modules.h"

static void connect_modules(pskv_client *client, const pskv_settings *settings)
{
    pskv_context *context = &client->context;
    pskv_known_keys *keys = &client->keys;
    pskv_calls *calls = &client->calls;
    pskv_links *links = &client->links;
    pskv_calls_init(calls, context);
    pskv_links_init(links, context, settings);
    client->health = (pskv_health){context, links, .has_bundles = settings->connections > 1};
    client->wait_time = (pskv_wait_time){context, .links = links};
    client->sit_outs = (pskv_sit_outs){context, .links = links};
    client->queues = (pskv_key_queues){context, keys, calls, links, .sit_outs = &client->sit_outs};
    TAILQ_INIT(&client->queues.busy_keys);
    client->traffic =
        (pskv_traffic){context, keys, links, &client->queues, .wait_time = &client->wait_time};
    client->collectives = (pskv_collectives){
        context, keys, calls, &client->sit_outs, &client->queues, .wait_time = &client->wait_time};
    STAILQ_INIT(&client->collectives.waiting);
    client->checkpoint_ops =
        (pskv_checkpoint_ops){context, calls, links, .collectives = &client->collectives};
}

pskv_client *pskv_client_new(const pskv_settings *settings, const pskv_client_config *config,
                             uint64_t now_us)
{
    pskv_client *client = pskv_memory_new(1, sizeof *client);
    pskv_member_init(&client->context.member, settings,
                     config->observer ? PSKV_OBSERVER : PSKV_WORKER, config->nonce, now_us);
    client->config = *config;
    client->context.kernels = settings->kernels;
    client->context.snapshot_of_caller = config->snapshot_of_caller;
    client->context.driver = config->driver;
    client->check_finite = settings->check_finite;
    client->context.now_us = now_us;
    client->context.stats.numbers = pskv_memory_new(PSKV_MAX_NUMBERS, sizeof(pskv_named_number));
    connect_modules(client, settings);
    return client;
}

/* Forgets all work, so that nothing touches the callers' memory again. */
static void abandon(pskv_client *client)
{
    client->context.failed = client->context.due.data = true;
    client->context.opening = NULL;
    pskv_links_abandon(&client->links);
    pskv_key_queues_abandon(&client->queues);
    STAILQ_INIT(&client->collectives.waiting);
    client->collectives.saving = NULL;
    pskv_calls_abandon(&client->calls);
}

void pskv_client_free(pskv_client *client)
{
    if (!client)
        return;
    abandon(client);
    pskv_checkpoint_ops_clear(&client->checkpoint_ops);
    pskv_sit_outs_clear(&client->sit_outs);
    free(client->health.servers);
    pskv_links_clear(&client->links);
    pskv_known_keys_clear(&client->keys);
    free(client->context.served.uses);
    pskv_slice_drop(&client->still_read.older);
    pskv_stats_clear(&client->context.stats);
    pskv_member_clear(&client->context.member);
    free(client);
}

pskv_known_keys *pskv_client_keys(pskv_client *client)
{
    return &client->keys;
}

pskv_member *pskv_client_member(pskv_client *client)
{
    return &client->context.member;
}

static void take_welcome(pskv_client *client)
{
    const pskv_welcome *welcome = &client->context.member.welcome;
    client->context.returning =
        !pskv_context_is_observer(&client->context) && welcome->incarnation > 1;
    /* Values that were summed in place cannot be sent again, and those of a worker that has failed
     * are its program's again. */
    client->traffic.lends = !welcome->outlives;
    pskv_links_make(&client->links);
    uint32_t num_links = client->links.num_links, num_partitions = client->links.num_partitions;
    client->context.stats.num_links = num_links;
    client->context.stats.link_busy_us = pskv_memory_new(num_links, sizeof(uint64_t));
    client->health.servers = pskv_memory_new(num_links, sizeof(pskv_link_health));
    client->sit_outs.partitions = pskv_memory_new(num_partitions, sizeof(pskv_sit_out));
    client->checkpoint_ops.partitions = pskv_memory_new(num_partitions, sizeof(pskv_sent_op));
}

void pskv_client_end_event(pskv_client *client)
{
    pskv_member *member = &client->context.member;
    pskv_collectives *collectives = &client->collectives;
    if (client->context.failed)
        return;
    if (member->outcome.status != PSKV_OK) {
        abandon(client);
    } else if (member->state == PSKV_MEMBER_ENDED && collectives->arrived) {
        pskv_collectives_take(collectives,
                              &(pskv_control){PSKV_RELEASE, .outcome = member->outcome,
                                              .generation = client->context.generation + 1});
    } else if (member->state == PSKV_MEMBER_ENDED && pskv_context_is_observer(&client->context) &&
               (!collectives->closing || client->context.num_collectives > 0)) {
        pskv_fail(&member->outcome, PSKV_ERR_CLOSED, "the job has finished");
        abandon(client);
    }
    pskv_collectives_try_arrive(collectives);
}

void pskv_client_fail(pskv_client *client, const pskv_error *cause, uint64_t now_us)
{
    pskv_member_fail(&client->context.member, cause, now_us);
    pskv_client_end_event(client);
}

pskv_status pskv_client_check(const pskv_client *client, pskv_error *error)
{
    if (client->context.failed)
        return pskv_fail(error, client->context.member.outcome.status, "%s",
                         client->context.member.outcome.message);
    if (client->collectives.closing)
        return pskv_fail(error, PSKV_ERR_CLOSED, "the store is closed");
    return PSKV_OK;
}

static void take_residual(pskv_client *client, const pskv_control *answer)
{
    pskv_op *op = pskv_calls_take_answer(&client->calls, answer);
    if (!op)
        return;
    op->call->checkpoint_bytes = pskv_slice_ref(answer->payload);
    pskv_call_finish_op(&client->calls, op);
}

static void take_control(pskv_client *client, pskv_control *control)
{
    client->context.progress += control->type != PSKV_PROBE;
    if (control->type == PSKV_START || control->type == PSKV_RELEASE ||
        control->type == PSKV_KEY_FOUND)
        pskv_wait_time_released(&client->wait_time);
    switch (control->type) {
    case PSKV_ROUTE:
        pskv_client_take_route(client, &control->route, control->payload);
        break;
    case PSKV_START:
        client->context.generation = control->generation;
        client->links.slow_rate = control->slow_rate;
        client->links.has_unequal_shares = control->has_unequal_shares;
        for (uint32_t server = 0; server < client->links.num_links; server++)
            pskv_links_size_window(&client->links, &client->links.all[server]);
        if (client->context.opening)
            pskv_call_finish(&client->calls, client->context.opening);
        client->context.opening = NULL;
        break;
    case PSKV_KEY_FOUND:
    case PSKV_KEY_UPLOAD:
    case PSKV_KEY_DENIED:
    case PSKV_KEY_RESERVED:
        pskv_client_take_key(client, control);
        break;
    case PSKV_GATHER:
    case PSKV_RELEASE:
    case PSKV_PERFORM:
    case PSKV_REENTER:
    case PSKV_SKIP:
    case PSKV_SAVED:
        pskv_collectives_take(&client->collectives, control);
        break;
    case PSKV_RESIDUAL_READ:
    case PSKV_RESIDUAL_ADD:
        pskv_feedback_serve(&client->keys, &client->context, client->links.num_partitions, control);
        break;
    case PSKV_RESIDUAL_DONE:
        take_residual(client, control);
        break;
    case PSKV_SERVED:
        pskv_checkpoints_read_move_on(&client->context.served, &client->context.member.channel,
                                      control->served.number);
        pskv_calls_end_key_watches(&client->calls);
        break;
    case PSKV_READING:
        pskv_slice_drop(&client->still_read.older);
        client->still_read =
            (pskv_still_read){control->served.number, pskv_slice_ref(control->payload)};
        break;
    case PSKV_PROBE:
        client->health.probe = control->probe;
        for (uint32_t server = 0; server < client->links.num_links; server++)
            pskv_health_ping(&client->health, server);
        break;
    default:
        break;
    }
}

void pskv_client_control(pskv_client *client, const pskv_message *message, uint64_t now_us)
{
    client->context.now_us = now_us;
    pskv_control control;
    if (pskv_member_receive(&client->context.member, message, now_us, &control)) {
        take_control(client, &control);
        pskv_control_clear(&control);
    }
    if (!client->links.all && client->context.member.welcome.num_servers > 0)
        take_welcome(client);
    pskv_client_end_event(client);
}

bool pskv_client_control_tick(pskv_client *client, uint64_t now_us)
{
    client->context.now_us = now_us;
    bool beat_due = pskv_member_tick(&client->context.member, now_us);
    pskv_client_end_event(client);
    return beat_due;
}

pskv_due pskv_client_take_due(pskv_client *client)
{
    pskv_due due = client->context.due;
    client->context.due = (pskv_due){0};
    return due;
}
