#include "worker/lib/core/wait_time.h"

#include "common/base/memory.h"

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

/* Books a wait that is still going on, except for its last heartbeat, which an answer may yet
 * explain. */
static void book_so_far(const pskv_wait_time *self, pskv_wait_split *waited, bool unconfirmed)
{
    uint64_t until_us = self->context->now_us -
                        PSKV_MIN(self->context->now_us, self->context->member.patience.beat_us);
    book_held(waited, unconfirmed ? until_us : PSKV_MIN(waited->heard_us, until_us), until_us);
}

void pskv_wait_time_thread(pskv_wait_time *self, bool waiting)
{
    pskv_wait_split *waited = &self->waited;
    uint64_t now_us = self->context->now_us;
    if (!self->context->opening && waiting && self->num_waiting == 0)
        book(waited, &self->context->stats.compute_us, now_us);
    else if (!self->context->opening && !waiting && self->num_waiting == 1)
        book(waited, &waited->own_us, now_us);
    self->num_waiting = waiting ? self->num_waiting + 1 : self->num_waiting - 1;
}

static uint64_t count_open(const pskv_link *link)
{
    return link->num_sent + link->num_parked;
}

void pskv_wait_time_request(const pskv_wait_time *self, pskv_link *link, pskv_op *op)
{
    if (op->started_us == 0)
        op->started_us = self->context->now_us;
    if (count_open(link) == 0)
        link->waited.booked_us = self->context->now_us;
}

void pskv_wait_time_reply(pskv_wait_time *self, pskv_link *link, const pskv_op *op,
                          const pskv_piece *reply)
{
    link->waited.heard_us = self->waited.heard_us = self->context->now_us;
    if (reply->flags & PSKV_PIECE_INTERIM)
        return;
    if (reply->held_up_us > 0) {
        uint64_t started_us = op->started_us;
        uint64_t until_us =
            started_us + PSKV_MIN(reply->held_up_us, self->context->now_us - started_us);
        book_held(&link->waited, started_us, until_us);
        if (self->num_waiting > 0)
            book_held(&self->waited, started_us, until_us);
    }
    if (count_open(link) == 1)
        book(&link->waited, &link->waited.own_us, self->context->now_us);
}

void pskv_wait_time_released(pskv_wait_time *self)
{
    pskv_wait_split *waited = &self->waited;
    if (self->context->opening)
        waited->booked_us = self->context->now_us;
    else if (self->num_waiting > 0)
        book_held(waited, waited->heard_us, self->context->now_us);
}

static void note_links(pskv_wait_time *self)
{
    pskv_stats *stats = &self->context->stats;
    stats->awaited_links.count = 0;
    for (uint32_t server = 0; server < self->links->num_links; server++) {
        pskv_link *link = &self->links->all[server];
        if (link->num_sent > 0)
            pskv_ranks_add(&stats->awaited_links, server);
        if (count_open(link) > 0)
            book_so_far(self, &link->waited, link->num_sent > 0);
        stats->link_busy_us[server] = link->waited.own_us;
    }
}

void pskv_wait_time_send(pskv_wait_time *self)
{
    pskv_stats *stats = &self->context->stats;
    pskv_wait_split *waited = &self->waited;
    note_links(self);
    if (self->context->opening)
        waited->booked_us = self->context->now_us;
    else if (self->num_waiting == 0)
        book(waited, &stats->compute_us, self->context->now_us);
    else
        book_so_far(self, waited, stats->awaited_links.count > 0);
    stats->others_us = waited->others_us;
    stats->transfer_us = waited->own_us;
    pskv_context_send(self->context, &(pskv_control){.type = PSKV_STATS, .stats = *stats});
}
