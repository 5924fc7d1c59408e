/* What the driver tells and asks the core about the links to the servers. */
#include "common/base/error.h"
#include "worker/lib/core/modules.h"

static bool is_routed(const pskv_links *links)
{
    return links->all && links->num_routed == links->num_partitions;
}

const pskv_route *pskv_client_route(const pskv_client *client, uint32_t server)
{
    return is_routed(&client->links) ? &client->links.all[server].route : NULL;
}

static void resend(pskv_client *client, uint32_t partition)
{
    pskv_sit_outs_resend(&client->sit_outs, partition);
    pskv_traffic_resend(&client->traffic, partition);
    pskv_checkpoint_ops_resend(&client->checkpoint_ops, partition);
}

static void move_partition(pskv_client *client, uint32_t partition, pskv_link *link)
{
    pskv_link *former = client->links.of_partition[partition];
    client->links.of_partition[partition] = link;
    client->links.num_routed += !former;
    link->num_partitions++;
    if (!former)
        return;
    if (--former->num_partitions == 0)
        pskv_health_route(&client->health, &(pskv_route){.server = former->server});
    if (former != link)
        pskv_traffic_move(&client->traffic, partition, former);
    if (link->up)
        resend(client, partition);
}

void pskv_client_take_route(pskv_client *client, const pskv_route *route, pskv_slice partitions)
{
    if (route->server >= client->links.num_links || client->context.failed)
        return;
    /* No link is dialled before the last route has come, however late that is. */
    for (uint32_t server = 0; !is_routed(&client->links) && server < client->links.num_links;
         server++)
        client->health.servers[server].quiet_since_us = client->context.now_us;
    pskv_health_route(&client->health, route);
    for (size_t i = 0; i < partitions.size / sizeof(uint32_t); i++) {
        uint32_t partition;
        memcpy(&partition, partitions.data + i * sizeof partition, sizeof partition);
        if (partition < client->links.num_partitions)
            move_partition(client, partition, &client->links.all[route->server]);
    }
    if (!client->health.ready) /* this may have become the last link that it waited for */
        pskv_health_ping(&client->health, route->server);
}

void pskv_client_link_up(pskv_client *client, uint32_t server, pskv_reach reach, uint64_t now_us)
{
    if (client->context.failed)
        return;
    client->context.now_us = now_us;
    pskv_health_link_up(&client->health, server, reach);
    for (uint32_t partition = 0; partition < client->links.num_partitions; partition++)
        if (client->links.of_partition[partition] == &client->links.all[server])
            resend(client, partition);
    pskv_health_ping(&client->health, server);
}

void pskv_client_link_down(pskv_client *client, uint32_t server)
{
    client->links.all[server].up = false;
    client->context.due.data = true; /* others may have waited for its window */
}

void pskv_client_link_trouble(pskv_client *client, uint32_t server, const char *trouble, bool final,
                              uint64_t now_us)
{
    client->context.now_us = now_us;
    pskv_health_note_trouble(&client->health, server, trouble, final);
    pskv_client_end_event(client);
}

bool pskv_client_link_is_stale(pskv_client *client, uint32_t server)
{
    bool stale = client->health.servers[server].stale;
    client->health.servers[server].stale = false;
    return stale;
}

void pskv_client_receive(pskv_client *client, uint32_t server, const pskv_message *message,
                         uint64_t now_us)
{
    if (client->context.failed)
        return;
    pskv_link *link = &client->links.all[server];
    client->context.now_us = client->health.servers[server].quiet_since_us = now_us;
    client->health.servers[server].was_stale = false;
    pskv_data data;
    bool understood = pskv_data_decode(message, &data);
    bool is_of_checkpoint = data.type == PSKV_CHECKPOINT_OP || data.type == PSKV_CHECKPOINT_DONE;
    /* What is for a predecessor, or from a partition's former primary, is ignored. */
    if (data.sender.incarnation != link->requests.sender.incarnation ||
        (is_of_checkpoint && (data.partition >= client->links.num_partitions ||
                              client->links.of_partition[data.partition] != link)))
        data.type = PSKV_PING;
    if (data.type == PSKV_ANSWERS)
        understood = pskv_traffic_take_answers(&client->traffic, link, &data);
    else if (data.type == PSKV_CHECKPOINT_DONE)
        pskv_checkpoint_ops_take_answer(&client->checkpoint_ops, data.partition, &data);
    else if (data.type == PSKV_CHECKPOINT_OP)
        pskv_checkpoint_ops_serve(&client->checkpoint_ops, data.partition, &data);
    else if (data.type == PSKV_PONG)
        pskv_health_take_pong(&client->health, server, &data);
    pskv_data_clear(&data);
    if (understood) {
        pskv_collectives_try_arrive(&client->collectives);
        return;
    }
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_REFUSED,
              "and %s do not understand each other: check that both run the same build of pskv",
              pskv_link_describe(link).text);
    pskv_client_fail(client, &cause, now_us);
}

void pskv_client_flush(pskv_client *client, pskv_messages *messages, uint64_t now_us)
{
    client->context.now_us = now_us;
    if (!client->context.failed) {
        pskv_sit_outs_flush(&client->sit_outs);
        pskv_traffic_flush(&client->traffic);
    }
    STAILQ_CONCAT(messages, &client->links.outbox);
    client->context.due.data = false;
}

bool pskv_client_has_unanswered(const pskv_client *client, uint32_t server)
{
    if (pskv_sit_outs_are_all_told(&client->sit_outs) && client->checkpoint_ops.num_unanswered == 0)
        return false;
    for (uint32_t partition = 0; partition < client->links.num_partitions; partition++)
        if (client->links.of_partition[partition]->server == server &&
            (!pskv_sit_outs_are_told(&client->sit_outs, partition) ||
             client->checkpoint_ops.partitions[partition].unanswered))
            return true;
    return false;
}

/* The coordinator of a checkpoint may ask for this worker's tensors on any link. */
static bool lends_tensors(const pskv_client *client)
{
    const pskv_collectives *all = &client->collectives;
    const pskv_call *call = all->saving ? all->saving : STAILQ_FIRST(&all->waiting);
    return call && call->num_spans > 0;
}

bool pskv_client_is_idle(const pskv_client *client)
{
    const pskv_links *links = &client->links;
    if (!TAILQ_EMPTY(&client->calls.unfinished) || !STAILQ_EMPTY(&links->outbox) ||
        client->context.failed || !is_routed(links))
        return false;
    for (uint32_t server = 0; server < links->num_links; server++) {
        const pskv_link_health *own = &client->health.servers[server];
        if (own->stale || (links->all[server].num_partitions > 0 &&
                           (!links->all[server].up || own->pings_to_time > 0 ||
                            pskv_health_is_expecting(&client->health, server))))
            return false;
    }
    return pskv_sit_outs_are_all_told(&client->sit_outs);
}

void pskv_client_data_tick(pskv_client *client, uint64_t now_us)
{
    client->context.now_us = now_us;
    if (!is_routed(&client->links) || client->context.failed)
        return;
    for (uint32_t partition = 0; partition < client->links.num_partitions; partition++)
        pskv_checkpoint_ops_tick(&client->checkpoint_ops, partition);
    pskv_traffic_tick(&client->traffic);
    if (client->collectives.closing && pskv_context_is_observer(&client->context))
        pskv_key_queues_end_watches(&client->queues);
    for (uint32_t server = 0; server < client->links.num_links; server++)
        pskv_health_watch(&client->health, server,
                          lends_tensors(client) || pskv_client_has_unanswered(client, server));
    pskv_client_end_event(client);
}
