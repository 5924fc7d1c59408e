/* Where this worker's time goes, and the numbers that its program reports.
 *
 * An answer says how long its request sat at the server waiting for other workers. That span is
 * laid from the start of its op, so spans of ops that ran side by side overlap, and those of ops
 * that followed each other add up. What no span covers of a wait was transfer. */
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/core/state.h"

static void book(pskv_wait_split *waited, uint64_t *total_us, uint64_t until_us)
{
    if (until_us <= waited->booked_us)
        return;
    *total_us += until_us - waited->booked_us;
    waited->booked_us = until_us;
}

static void book_held(pskv_wait_split *waited, uint64_t from_us, uint64_t until_us)
{
    book(waited, &waited->own_us, from_us);
    book(waited, &waited->others_us, until_us);
}

/* A long wait cannot be left until it ends. Its last part is, as an answer may yet explain it. */
static void book_so_far(const pskv_client *client, pskv_wait_split *waited, bool unconfirmed)
{
    uint64_t until_us = client->now_us - PSKV_MIN(client->now_us, client->member.patience.beat_us);
    book_held(waited, unconfirmed ? until_us : PSKV_MIN(waited->heard_us, until_us), until_us);
}

void pskv_client_time_wait(pskv_client *client, bool waiting, uint64_t now_us)
{
    pskv_wait_time *wait_time = &client->wait_time;
    pskv_wait_split *waited = &wait_time->waited;
    client->now_us = now_us;
    if (!client->opening && waiting && wait_time->num_waiting == 0)
        book(waited, &client->stats.compute_us, now_us);
    else if (!client->opening && !waiting && wait_time->num_waiting == 1)
        book(waited, &waited->own_us, now_us);
    wait_time->num_waiting = waiting ? wait_time->num_waiting + 1 : wait_time->num_waiting - 1;
}

static uint64_t count_open(const pskv_link *link)
{
    return link->num_sent + link->num_parked;
}

void pskv_wait_time_request(const pskv_client *client, pskv_link *link, pskv_op *op)
{
    if (op->started_us == 0)
        op->started_us = client->now_us;
    if (count_open(link) == 0)
        link->waited.booked_us = client->now_us;
}

void pskv_wait_time_reply(pskv_client *client, pskv_link *link, const pskv_op *op,
                          const pskv_piece *reply)
{
    link->waited.heard_us = client->wait_time.waited.heard_us = client->now_us;
    if (reply->flags & PSKV_PIECE_RECEIPT)
        return;
    if (reply->held_up_us > 0) {
        uint64_t started_us = op->started_us;
        uint64_t until_us = started_us + PSKV_MIN(reply->held_up_us, client->now_us - started_us);
        book_held(&link->waited, started_us, until_us);
        if (client->wait_time.num_waiting > 0)
            book_held(&client->wait_time.waited, started_us, until_us);
    }
    if (count_open(link) == 1)
        book(&link->waited, &link->waited.own_us, client->now_us);
}

void pskv_wait_time_released(pskv_client *client)
{
    pskv_wait_split *waited = &client->wait_time.waited;
    if (client->opening)
        waited->booked_us = client->now_us;
    else if (client->wait_time.num_waiting > 0)
        book_held(waited, waited->heard_us, client->now_us);
}

void pskv_client_note_usage(pskv_client *client, uint64_t resident_bytes, pskv_net_counters net)
{
    client->stats.resident_bytes = resident_bytes;
    client->stats.net = net;
}

static void survey_links(pskv_client *client)
{
    pskv_stats *stats = &client->stats;
    stats->awaited_links.count = 0;
    for (uint32_t partition = 0; partition < client->num_links; partition++) {
        pskv_link *link = &client->links[partition];
        if (link->num_sent > 0)
            pskv_ranks_add(&stats->awaited_links, partition);
        if (count_open(link) > 0)
            book_so_far(client, &link->waited, link->num_sent > 0);
        stats->link_busy_us[partition] = link->waited.own_us;
    }
}

void pskv_wait_time_send(pskv_client *client)
{
    pskv_stats *stats = &client->stats;
    pskv_wait_split *waited = &client->wait_time.waited;
    survey_links(client);
    if (client->opening)
        waited->booked_us = client->now_us;
    else if (client->wait_time.num_waiting == 0)
        book(waited, &stats->compute_us, client->now_us);
    else
        book_so_far(client, waited, stats->awaited_links.count > 0);
    stats->others_us = waited->others_us;
    stats->transfer_us = waited->own_us;
    pskv_channel_send(&client->member.channel,
                      &(pskv_control){.type = PSKV_STATS, .stats = *stats});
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
    pskv_stats *stats = &client->stats;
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
