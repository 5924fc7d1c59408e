#include "worker/lib/core/link.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

/* What all windows together hold of a slow link's time. More would wait in its queues, ahead of the
 * acknowledgements that keep the other direction going. */
#define SLOW_QUEUE_US (6 * PSKV_MS)

void pskv_links_init(pskv_links *links, pskv_context *context, const pskv_settings *settings)
{
    links->context = context;
    links->first_window = (pskv_window){.least_bytes = pskv_settings_least_window_bytes(settings),
                                        .most_bytes = pskv_settings_most_window_bytes(settings)};
    links->shared_window_bytes = pskv_settings_shared_window_bytes(settings);
    links->window_is_set = settings->window_bytes >= 0;
    STAILQ_INIT(&links->outbox);
}

void pskv_links_make(pskv_links *links)
{
    const pskv_welcome *welcome = &links->context->member.welcome;
    /* To a server, observers are the ranks after the workers'. */
    uint32_t rank =
        welcome->rank + (pskv_context_is_observer(links->context) ? welcome->num_workers : 0);
    links->num_links = welcome->num_servers;
    links->num_partitions = welcome->num_partitions;
    links->all = pskv_memory_new(links->num_links, sizeof *links->all);
    links->of_partition = pskv_memory_new(links->num_partitions, sizeof(pskv_link *));
    for (uint32_t server = 0; server < links->num_links; server++) {
        pskv_link *link = &links->all[server];
        link->server = server;
        link->window = links->first_window;
        link->requests = (pskv_message_builder){
            .type = PSKV_REQUESTS,
            .sender = {welcome->job_id, rank, welcome->incarnation},
            .peer = server,
            .outbox = &links->outbox,
        };
    }
}

void pskv_links_abandon(pskv_links *links)
{
    for (uint32_t server = 0; server < links->num_links; server++) {
        pskv_builder_flush(&links->all[server].requests);
        links->all[server].queue.count = 0;
    }
    pskv_messages_clear(&links->outbox);
}

void pskv_links_clear(pskv_links *links)
{
    for (uint32_t server = 0; server < links->num_links; server++) {
        pskv_builder_clear(&links->all[server].requests);
        free(links->all[server].queue.storage);
    }
    free(links->all);
    free(links->of_partition);
}

void pskv_links_size_window(const pskv_links *links, pskv_link *link)
{
    pskv_window *window = &link->window;
    window->least_bytes = links->first_window.least_bytes;
    if (link->reach == PSKV_REACH_SHARED_MEMORY) {
        window->least_bytes = links->shared_window_bytes;
        pskv_window_note_trip(window, 0); /* so it never outgrows the shared memory */
    } else if (link->reach == PSKV_REACH_OTHER_HOST && links->slow_rate && !links->window_is_set) {
        uint64_t share = links->slow_rate / (PSKV_SECOND / SLOW_QUEUE_US) / links->num_links;
        window->least_bytes = PSKV_MAX(1, PSKV_MIN(window->least_bytes, share));
    }
}

pskv_message *pskv_links_encode(const pskv_links *links, uint32_t partition, pskv_data *data)
{
    const pskv_link *link = links->of_partition[partition];
    data->sender = link->requests.sender;
    data->partition = partition;
    return pskv_data_encode(data, link->server, 0);
}

void pskv_links_send(pskv_links *links, pskv_message *message)
{
    if (!links->all[message->peer].up) {
        pskv_message_free(message);
        return;
    }
    STAILQ_INSERT_TAIL(&links->outbox, message, link);
    links->context->due.data = true;
}
