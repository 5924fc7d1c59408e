/* Where this worker's time goes, and the numbers that its program reports.
 *
 * A wait is split when it ends. Each answer says how long its request sat at the server waiting
 * for other workers, and the last one says it of the wait as a whole; the rest was transfer. */
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/text.h"
#include "worker/lib/core/state.h"

/* Books the time since the last booking; `others_us` of it if threads were waiting. */
static void book(pskv_client *client, uint64_t others_us)
{
    pskv_account *account = &client->account;
    uint64_t span_us = client->opening ? 0 : client->now_us - account->booked_us;
    account->booked_us = client->now_us;
    if (account->num_waiting == 0) {
        client->stats.compute_us += span_us;
        return;
    }
    others_us = PSKV_MIN(others_us, span_us);
    client->stats.others_us += others_us;
    client->stats.transfer_us += span_us - others_us;
}

void pskv_client_time_wait(pskv_client *client, bool waiting, uint64_t now_us)
{
    pskv_account *account = &client->account;
    client->now_us = now_us;
    book(client, account->held_up_us);
    account->held_up_us = 0;
    account->num_waiting = waiting ? account->num_waiting + 1 : account->num_waiting - 1;
}

void pskv_client_note_usage(pskv_client *client, uint64_t resident_bytes, pskv_net_counters net)
{
    client->stats.resident_bytes = resident_bytes;
    client->stats.net = net;
}

void pskv_account_send(pskv_client *client)
{
    pskv_account *account = &client->account;
    /* A wait that outlasts a heartbeat cannot be left until it ends. */
    if (account->num_waiting == 0 ||
        client->now_us - account->booked_us >= client->member.patience.beat_us / 2) {
        bool sending = false;
        for (uint32_t partition = 0; partition < client->num_links; partition++)
            sending |= client->links[partition].num_sent > 0;
        book(client, sending ? account->held_up_us : UINT64_MAX);
    }
    pskv_stats *stats = &client->stats;
    stats->awaited_links.count = 0;
    for (uint32_t partition = 0; partition < client->num_links; partition++) {
        const pskv_link *link = &client->links[partition];
        if (link->num_sent > 0)
            pskv_ranks_add(&stats->awaited_links, partition);
        stats->link_busy_us[partition] =
            link->busy_us + (link->num_sent ? client->now_us - link->busy_since_us : 0);
    }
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
