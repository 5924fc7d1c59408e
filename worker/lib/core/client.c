/* The core's life, and its conversation with the scheduler. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/state.h"

pskv_client *pskv_client_new(const pskv_settings *settings, const pskv_client_config *config,
                             uint64_t now_us)
{
    pskv_client *client = pskv_memory_new(1, sizeof *client);
    pskv_member_init(&client->member, settings, config->observer ? PSKV_OBSERVER : PSKV_WORKER,
                     config->nonce, now_us);
    client->config = *config;
    client->kernels = settings->kernels;
    client->check_finite = settings->check_finite;
    client->now_us = now_us;
    client->first_window = (pskv_window){.least_bytes = pskv_settings_least_window_bytes(settings),
                                         .most_bytes = pskv_settings_most_window_bytes(settings)};
    client->has_bundles = settings->connections > 1;
    client->window_is_set = settings->window_bytes >= 0;
    client->stats.numbers = pskv_memory_new(PSKV_MAX_NUMBERS, sizeof(pskv_named_number));
    STAILQ_INIT(&client->outbox);
    STAILQ_INIT(&client->collectives);
    TAILQ_INIT(&client->busy_keys);
    TAILQ_INIT(&client->calls);
    TAILQ_INIT(&client->awaited);
    return client;
}

/* Forgets all work, so that nothing touches the callers' memory again. */
static void abandon(pskv_client *client)
{
    client->failed = true;
    for (uint32_t partition = 0; partition < client->num_links; partition++) {
        pskv_link *link = &client->links[partition];
        pskv_builder_flush(&link->requests);
        link->queue.count = 0;
        pskv_message_free(link->sit_out);
        pskv_message_free(link->checkpoint_op);
        link->sit_out = link->checkpoint_op = NULL;
    }
    pskv_messages_clear(&client->outbox);
    pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link)
        STAILQ_INIT(&key->ops);
    TAILQ_INIT(&client->busy_keys);
    STAILQ_INIT(&client->collectives);
    pskv_map_clear(&client->queries);
    client->opening = NULL;
    for (pskv_call *call = TAILQ_FIRST(&client->calls), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        pskv_call_set_failure(call, &client->member.outcome);
        pskv_call_finish(client, call);
    }
    client->news.data = true;
}

void pskv_client_free(pskv_client *client)
{
    if (!client)
        return;
    abandon(client);
    for (uint32_t partition = 0; partition < client->num_links; partition++) {
        pskv_link *link = &client->links[partition];
        pskv_builder_clear(&link->requests);
        free(link->queue.room);
        free(link->listed_keys);
    }
    pskv_keys_clear(client);
    pskv_stats_clear(&client->stats);
    pskv_member_clear(&client->member);
    free(client->links);
    free(client);
}

pskv_member *pskv_client_member(pskv_client *client)
{
    return &client->member;
}

static void end_observer(pskv_client *client)
{
    pskv_fail(&client->member.outcome, PSKV_ERR_CLOSED, "the job has finished");
    abandon(client);
}

/* The scheduler's welcome says how many there are. */
static void make_links(pskv_client *client)
{
    const pskv_welcome *welcome = &client->member.welcome;
    client->returning = !pskv_client_is_observer(client) && welcome->incarnation > 1;
    /* Values that were summed in place cannot be sent again, and those of a worker that has failed
     * are its program's again. */
    client->lends = !welcome->outlives;
    client->stats.num_links = client->num_links = welcome->num_servers;
    client->stats.link_busy_us = pskv_memory_new(client->num_links, sizeof(uint64_t));
    client->links = pskv_memory_new(client->num_links, sizeof *client->links);
    for (uint32_t partition = 0; partition < client->num_links; partition++)
        client->links[partition].window = client->first_window;
}

/* Follows the member, if it has failed or been dismissed. */
static void follow_member(pskv_client *client)
{
    const pskv_member *member = &client->member;
    if (client->failed)
        return;
    if (member->outcome.status != PSKV_OK)
        abandon(client);
    else if (member->state == PSKV_MEMBER_ENDED && client->arrived)
        pskv_collective_release(client, &(pskv_control){.outcome = member->outcome,
                                                        .generation = client->generation + 1});
    else if (member->state == PSKV_MEMBER_ENDED && pskv_client_is_observer(client) &&
             (!client->closing || client->num_collectives > 0))
        end_observer(client);
}

void pskv_client_fail(pskv_client *client, const pskv_error *cause, uint64_t now_us)
{
    pskv_member_fail(&client->member, cause, now_us);
    follow_member(client);
}

pskv_status pskv_client_check(const pskv_client *client, pskv_error *error)
{
    if (client->failed)
        return pskv_fail(error, client->member.outcome.status, "%s",
                         client->member.outcome.message);
    if (client->closing)
        return pskv_fail(error, PSKV_ERR_CLOSED, "the store is closed");
    return PSKV_OK;
}

pskv_status pskv_client_check_worker(const pskv_client *client, const char *call, pskv_error *error)
{
    return pskv_client_is_observer(client)
               ? pskv_fail(error, PSKV_ERR_ARGUMENT,
                           "%s is for workers: a store that is attached to a job can only read",
                           call)
               : PSKV_OK;
}

bool pskv_client_is_returning(const pskv_client *client)
{
    return client->returning && client->num_collectives == 0;
}

pskv_call *pskv_client_open(pskv_client *client)
{
    client->opening = pskv_call_new(client, 0);
    pskv_call_start(client, client->opening);
    return client->opening;
}

static void take_control(pskv_client *client, pskv_control *control)
{
    client->progress += control->type != PSKV_PROBE;
    if (control->type == PSKV_START || control->type == PSKV_RELEASE ||
        control->type == PSKV_KEY_FOUND)
        pskv_wait_time_released(client);
    switch (control->type) {
    case PSKV_ROUTE:
        pskv_link_route(client, &control->route);
        break;
    case PSKV_START:
        client->generation = control->generation;
        client->slow_rate = control->slow_rate;
        for (uint32_t partition = 0; partition < client->num_links; partition++)
            pskv_link_size_window(client, &client->links[partition]);
        if (client->opening)
            pskv_call_finish(client, client->opening);
        client->opening = NULL;
        break;
    case PSKV_KEY_FOUND:
    case PSKV_KEY_UPLOAD:
    case PSKV_KEY_DENIED:
        pskv_keys_answer(client, control);
        break;
    case PSKV_GATHER:
        pskv_collective_take_gathered(client, control);
        break;
    case PSKV_RELEASE:
        pskv_collective_release(client, control);
        break;
    case PSKV_PERFORM:
        pskv_collective_perform(client);
        break;
    case PSKV_REENTER:
        pskv_collective_reenter(client, control->generation);
        break;
    case PSKV_SKIP:
        pskv_collective_skip(client);
        break;
    case PSKV_RESIDUAL_READ:
    case PSKV_RESIDUAL_ADD:
    case PSKV_RESIDUAL_DONE:
        pskv_feedback_take_control(client, control);
        break;
    case PSKV_PROBE:
        client->probe = control->probe;
        for (uint32_t partition = 0; partition < client->num_links; partition++)
            pskv_link_ping(client, partition);
        break;
    default:
        break;
    }
}

void pskv_client_control(pskv_client *client, const pskv_message *message, uint64_t now_us)
{
    client->now_us = now_us;
    pskv_control control;
    if (pskv_member_receive(&client->member, message, now_us, &control)) {
        take_control(client, &control);
        pskv_control_clear(&control);
    }
    if (!client->links && client->member.welcome.num_servers > 0)
        make_links(client);
    follow_member(client);
}

bool pskv_client_control_tick(pskv_client *client, uint64_t now_us)
{
    client->now_us = now_us;
    bool beat_due = pskv_member_tick(&client->member, now_us);
    follow_member(client);
    return beat_due;
}

pskv_client_news pskv_client_take_news(pskv_client *client)
{
    pskv_client_news news = client->news;
    client->news = (pskv_client_news){0};
    return news;
}
