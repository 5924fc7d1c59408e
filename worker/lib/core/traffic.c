#include "worker/lib/core/traffic.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/core/feedback.h"
#include "worker/lib/core/link_health.h"
#include "worker/lib/core/row_batch.h"

/* Above this, the kernels' copy is worth its call. */
#define LARGE_COPY_BYTES 4096
/* A call that pulls this much would push its first bytes out of the cache with its last. */
#define UNCACHED_CALL_BYTES ((uint64_t)2 << 20)
/* Of rows in a message. A server starts on one while the next is on its way, unless it is lent. */
#define RUN_BYTES ((size_t)1 << 20)
#define LENT_RUN_BYTES ((size_t)4 << 20)

static inline const pskv_row_part *part_of(const pskv_op *op, uint32_t chunk)
{
    return &op->row_batch->parts[chunk];
}

static inline uint16_t flags_of(const pskv_op *op, uint32_t chunk)
{
    return op->row_batch ? part_of(op, chunk)->flags : op->flags;
}

/* The tensor bytes that a piece of the op moves, in the direction that has more. */
static size_t chunk_tensor_bytes(const pskv_op *op, uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    if (op->row_batch)
        return PSKV_MAX(part_of(op, chunk)->num_records, part_of(op, chunk)->num_places) *
               pskv_key_row_bytes(spec);
    if (op->flags & PSKV_PIECE_PULL)
        return pskv_key_pull_bytes(spec, chunk);
    if (op->flags & PSKV_PIECE_PUSH)
        return pskv_key_push_bytes(spec, chunk);
    return op->flags ? pskv_key_chunk_bytes(spec, chunk) : 0;
}

static inline size_t tensor_bytes(const pskv_op *op, uint32_t chunk)
{
    return op->is_whole ? op->bytes : chunk_tensor_bytes(op, chunk);
}

/* Pulls count too: their answers share the link, and only what is queued here can be overtaken by
 * a higher priority. */
static size_t window_cost(const pskv_op *op, uint32_t chunk)
{
    return sizeof(pskv_piece) + tensor_bytes(op, chunk);
}

/* What a piece of the op carries to its partition. */
static inline pskv_slice request_bytes(const pskv_op *op, uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    if (op->row_batch)
        return part_of(op, chunk)->records;
    if (!(op->flags & (PSKV_PIECE_INIT | PSKV_PIECE_PUSH)) || (op->flags & PSKV_PIECE_NONFINITE) ||
        op->call->weight == 0 || spec->count == 0)
        return (pskv_slice){0};
    if (op->is_whole)
        return (pskv_slice){op->call->values, op->value, op->bytes};
    if (op->codes)
        return pskv_feedback_codes(op, chunk);
    return (pskv_slice){op->call->values, op->value + pskv_key_chunk_offset(spec, chunk),
                        pskv_key_chunk_bytes(spec, chunk)};
}

static uint32_t serial_of(const pskv_op *op, uint32_t chunk)
{
    return op->serial + (op->row_batch ? part_of(op, chunk)->number : 0);
}

static bool is_last_part(const pskv_op *op, uint32_t chunk)
{
    return !op->row_batch || part_of(op, chunk)->is_last;
}

/* Whether the caller leaves the values alone until the answer, and the partition keeps none. */
static bool may_lend(const pskv_traffic *traffic, const pskv_op *op)
{
    return traffic->lends && (op->flags & PSKV_PIECE_PUSH) && !op->codes &&
           (op->row_batch || !op->call->returns_early);
}

/* A partition reads and writes block by block, so `out` must not be the values shifted. */
static uint8_t *reply_buffer(const pskv_op *op, uint32_t chunk)
{
    uintptr_t from = (uintptr_t)op->value, to = (uintptr_t)op->out;
    if (!(op->flags & PSKV_PIECE_PULL) ||
        (from != to && from < to + op->bytes && to < from + op->bytes))
        return NULL;
    return (uint8_t *)op->out + pskv_key_chunk_offset(&op->key->spec, chunk);
}

/* Counts a chunk on its link, as its state says. */
static inline void count_in(const pskv_traffic *traffic, pskv_link *link, pskv_op *op,
                            uint32_t chunk, pskv_chunk_state state)
{
    op->chunks[chunk] = state;
    if (state == PSKV_CHUNK_SENT) {
        pskv_window_send(&link->window, window_cost(op, chunk), traffic->context->now_us);
        link->num_sent++;
        return;
    }
    link->num_parked++;
    if (state == PSKV_CHUNK_PARKED)
        return;
    pskv_call *call = op->call;
    link->num_deferred++;
    call->num_deferred++;
    call->deferred_since_us = traffic->context->now_us;
    if (traffic->has_copied_late && pskv_call_may_be_copied_late(call))
        traffic->context->due.calls = call->must_copy = true;
}

static inline void count_out(const pskv_traffic *traffic, pskv_link *link, pskv_op *op,
                             uint32_t chunk)
{
    if (op->chunks[chunk] == PSKV_CHUNK_SENT) {
        pskv_window_deliver(&link->window, window_cost(op, chunk), traffic->context->now_us);
        link->num_sent--;
        traffic->context->due.data |= link->queue.count > 0 || traffic->links->has_unequal_shares;
        return;
    }
    link->num_parked--;
    if (op->chunks[chunk] == PSKV_CHUNK_PARKED)
        return;
    link->num_deferred--;
    op->call->num_deferred--;
    op->call->deferred_since_us = traffic->context->now_us;
}

/* Whether its partition has, or has been sent, a request for it. */
static bool is_open(pskv_chunk_state state)
{
    return state == PSKV_CHUNK_SENT || state == PSKV_CHUNK_PARKED || state == PSKV_CHUNK_DEFERRED;
}

/* Whether it is an observer's, and asks its chunks to wait for a version. */
static inline bool is_aimed(const pskv_traffic *traffic, const pskv_op *op)
{
    return pskv_context_is_observer(traffic->context) && op->key->reading.aim.wait_us > 0;
}

/* A piece that is sent `again` has no room. The first may yet be answered, after which the room is
 * no longer the request's. */
static void send_piece(const pskv_traffic *traffic, pskv_link *link, const pskv_op *op,
                       uint32_t chunk, bool again)
{
    const pskv_key_spec *spec = &op->key->spec;
    bool push = flags_of(op, chunk) & PSKV_PIECE_PUSH;
    pskv_piece piece = {
        .key = spec->id,
        .chunk = chunk,
        .serial = serial_of(op, chunk),
        .generation = pskv_context_is_served(traffic->context) ? op->call->served : op->generation,
        .round = op->round + (!push && (op->flags & PSKV_PIECE_PUSH)),
        .weight = op->call->weight,
        .flags = flags_of(op, chunk),
        .detail = op->flags == PSKV_PIECE_COMMAND ? op->row_batch->command : 0,
    };
    if (is_aimed(traffic, op)) {
        piece.version = op->key->reading.aim.version;
        piece.wait_us = op->key->reading.aim.wait_us;
        piece.detail = (uint16_t)op->key->reading.aim.restore;
    }
    pskv_slice bytes = {0};
    if (push && op->chunks[chunk] == PSKV_CHUNK_PARKED) {
        piece.flags |= PSKV_PIECE_AGAIN;
    } else if (op->chunks[chunk] == PSKV_CHUNK_DEFERRED) {
        piece.flags |= PSKV_PIECE_DEFERRED;
        piece.deferred_bytes = request_bytes(op, chunk).size;
    } else {
        bytes = request_bytes(op, chunk);
    }
    pskv_request_extras extras = {
        .partition = pskv_key_partition(spec, chunk, traffic->links->num_partitions),
        .optimizer = push ? pskv_optimizer_in(op->optimizer) : NULL,
        .spec = op->flags & PSKV_PIECE_INIT ? spec : NULL,
        .lendable = may_lend(traffic, op),
    };
    if (op->row_batch) {
        const pskv_row_part *part = part_of(op, chunk);
        bool is_shared = link->reach == PSKV_REACH_SHARED_MEMORY;
        extras.full_run_bytes = is_shared ? LENT_RUN_BYTES : RUN_BYTES;
        extras.query = pskv_row_batch_query(op->row_batch, part);
        if (!is_shared)
            extras.room.size = part->num_places * pskv_key_row_bytes(spec);
        else if (traffic->lends && !again)
            extras.room = pskv_row_batch_room(op, part);
    }
    if (!op->row_batch && extras.lendable)
        extras.reply = reply_buffer(op, chunk);
    pskv_builder_add_request(&link->requests, piece, bytes, &extras);
}

/* While a server has no room for some pushes, the next ones are only announced to it. */
static bool is_only_announced(const pskv_link *link, const pskv_op *op, uint32_t chunk)
{
    return link->num_deferred > 0 && op->chunks[chunk] == PSKV_CHUNK_QUEUED &&
           (op->flags & PSKV_PIECE_PUSH) && op->key->spec.mode == PSKV_MODE_SYNC &&
           serial_of(op, chunk) == op->serial && request_bytes(op, chunk).size > 0;
}

static bool has_room(const pskv_link *link)
{
    return pskv_window_used(&link->window) < pskv_window_bytes(&link->window);
}

static inline void send_first(const pskv_traffic *traffic, pskv_link *link)
{
    pskv_queued first = link->queue.heap[0];
    pskv_op *op = first.op;
    if (link->queue.count > 2) /* next but one, unless priorities differ */
        pskv_known_key_prefetch(link->queue.heap[2].op->key);
    if (link->queue.count > 1 && link->queue.heap[1].op->codes)
        pskv_feedback_prefetch(link->queue.heap[1].op);
    pskv_send_queue_pop(&link->queue);
    pskv_wait_time_request(traffic->wait_time, link, op);
    /* Aimed pieces take no window, as all must arrive before the key reaches their version. */
    pskv_chunk_state state = is_aimed(traffic, op) ? PSKV_CHUNK_PARKED : PSKV_CHUNK_SENT;
    count_in(traffic, link, op, first.chunk,
             is_only_announced(link, op, first.chunk) ? PSKV_CHUNK_DEFERRED : state);
    send_piece(traffic, link, op, first.chunk, false);
    first.chunk += op->key->spec.spread;
    if (first.chunk < op->num_chunks && !first.alone)
        pskv_send_queue_push(&link->queue, first);
}

/* The link whose first entry goes before those of all others; or NULL. */
static pskv_link *next_in_order(const pskv_links *links)
{
    pskv_link *next = NULL;
    for (pskv_link *link = links->all; link < links->all + links->num_links; link++)
        if (link->up && link->queue.count > 0 &&
            (!next || pskv_queued_goes_before(link->queue.heap, next->queue.heap)))
            next = link;
    return next;
}

/* TCP shares a host's link equally among its connections. So where the servers' shares differ,
 * those with less would be served first, and the links of the others left part idle meanwhile.
 * There all links send in one order, and wait for each other's windows. */
void pskv_traffic_flush(const pskv_traffic *traffic)
{
    const pskv_links *links = traffic->links;
    pskv_link *link;
    while (links->has_unequal_shares && (link = next_in_order(links)) && has_room(link))
        send_first(traffic, link);
    for (uint32_t server = 0; server < links->num_links; server++) {
        link = &links->all[server];
        while (!links->has_unequal_shares && link->up && link->queue.count > 0 && has_room(link))
            send_first(traffic, link);
        if (link->up)
            pskv_builder_flush(&link->requests);
    }
}

/* Counts the partition's open chunks on its link in place of `former`, or with none sends them. */
static void visit_open_chunks(const pskv_traffic *traffic, uint32_t partition, pskv_link *former)
{
    pskv_link *link = traffic->links->of_partition[partition];
    const pskv_known_key *key;
    TAILQ_FOREACH (key, &traffic->queues->busy_keys, busy_link) {
        uint32_t first =
            pskv_key_first_chunk(&key->spec, partition, traffic->links->num_partitions);
        for (pskv_op *op = STAILQ_FIRST(&key->ops); op && op->chunks; op = STAILQ_NEXT(op, link)) {
            for (uint32_t chunk = first; chunk < op->num_chunks; chunk += key->spec.spread) {
                if (is_open(op->chunks[chunk]) && former) {
                    count_out(traffic, former, op, chunk);
                    pskv_wait_time_request(traffic->wait_time, link, op);
                    count_in(traffic, link, op, chunk, op->chunks[chunk]);
                } else if (is_open(op->chunks[chunk])) {
                    send_piece(traffic, link, op, chunk, true);
                }
            }
        }
    }
}

void pskv_traffic_resend(const pskv_traffic *traffic, uint32_t partition)
{
    visit_open_chunks(traffic, partition, NULL);
    pskv_builder_flush(&traffic->links->of_partition[partition]->requests);
}

void pskv_traffic_move(const pskv_traffic *traffic, uint32_t partition, pskv_link *former)
{
    visit_open_chunks(traffic, partition, former);
    pskv_send_queue queue = former->queue;
    former->queue = (pskv_send_queue){0};
    for (const pskv_queued *each = queue.heap; queue.count > 0; each++, queue.count--)
        pskv_send_queue_push(
            &pskv_links_of_chunk(traffic->links, &each->op->key->spec, each->chunk)->queue, *each);
    free(queue.storage);
}

/* Waiting spares the worker's memory. But the others may be waiting for what this one does next. */
void pskv_traffic_tick(pskv_traffic *traffic)
{
    pskv_context *context = traffic->context;
    uint64_t wait_us = PSKV_MIN(PSKV_SECOND, context->member.patience.silence_us / 10);
    pskv_call *call;
    TAILQ_FOREACH (call, &traffic->queues->calls->awaited, awaited_link)
        if (pskv_call_may_be_copied_late(call) &&
            context->now_us >= call->deferred_since_us + wait_us)
            traffic->has_copied_late = context->due.calls = call->must_copy = true;
}

/* The op that waits for this answer; NULL if it is a repeat, or comes from a former primary. */
static pskv_op *find_op(const pskv_traffic *traffic, const pskv_link *link,
                        const pskv_piece *answer)
{
    const pskv_known_key *key =
        answer->key < traffic->keys->capacity ? traffic->keys->by_id[answer->key] : NULL;
    pskv_op *op = key ? STAILQ_FIRST(&key->ops) : NULL;
    if (op && answer->chunk < op->num_chunks && op->chunks[answer->chunk] == PSKV_CHUNK_ANSWERED)
        op = STAILQ_NEXT(op, link);
    if (!op || answer->chunk >= op->num_chunks || serial_of(op, answer->chunk) != answer->serial ||
        pskv_links_of_chunk(traffic->links, &key->spec, answer->chunk) != link)
        return NULL;
    return is_open(op->chunks[answer->chunk]) ? op : NULL;
}

static void take_receipt(const pskv_traffic *traffic, pskv_link *link, pskv_op *op, uint32_t chunk)
{
    count_out(traffic, link, op, chunk);
    count_in(traffic, link, op, chunk, PSKV_CHUNK_PARKED);
    traffic->context->progress++;
    if (is_last_part(op, chunk) && --op->unreceived == 0 && --op->call->unreceived_ops == 0 &&
        op->call->returns_early)
        traffic->context->due.calls = true;
}

/* An invitation may overtake the word that the chunk was deferred. */
static void take_deferral(const pskv_traffic *traffic, pskv_link *link, pskv_op *op,
                          const pskv_piece *answer)
{
    traffic->context->progress++;
    count_out(traffic, link, op, answer->chunk);
    if (answer->flags & PSKV_PIECE_DEFERRED) {
        count_in(traffic, link, op, answer->chunk, PSKV_CHUNK_DEFERRED);
        return;
    }
    pskv_key_queues_send_alone(traffic->queues, op, answer->chunk, PSKV_FIRST_IN_ORDER);
    op->chunks[answer->chunk] = PSKV_CHUNK_INVITED;
}

static void copy_out(const pskv_traffic *traffic, const pskv_op *op, const pskv_piece *answer,
                     const uint8_t *bytes)
{
    uint8_t *to = (uint8_t *)op->out + pskv_key_chunk_offset(&op->key->spec, answer->chunk);
    pskv_dtype pulled = pskv_coding_pull_dtype(op->key->spec.coding, op->key->spec.dtype);
    if (to == bytes) /* it was the request's reply buffer */
        return;
    if (pulled != op->key->spec.dtype) {
        pskv_kernels_widen(traffic->context->kernels, pulled, to, bytes,
                           answer->bytes / pskv_dtype_size(pulled));
    } else if (op->call->bytes < UNCACHED_CALL_BYTES) {
        pskv_kernels_copy(traffic->context->kernels, to, bytes, answer->bytes);
    } else {
        pskv_kernels_stream(traffic->context->kernels, to, bytes, answer->bytes);
        pskv_kernels_settle();
    }
}

static void note_answer(const pskv_traffic *traffic, const pskv_link *link, pskv_op *op,
                        const pskv_piece *answer)
{
    if (pskv_context_is_observer(traffic->context)) {
        pskv_reading_note(&op->key->reading, answer);
        op->call->first_restore = PSKV_MIN(op->call->first_restore, answer->generation);
        op->call->last_restore = PSKV_MAX(op->call->last_restore, answer->generation);
    } else if (answer->chunk == 0) {
        op->has_version = true;
        op->key->version = answer->version;
        op->key->optimized = answer->flags & PSKV_PIECE_OPTIMIZED;
    }
    if (answer->flags & PSKV_PIECE_NONFINITE)
        op->deferred_error = (pskv_deferred_error){PSKV_ERR_NONFINITE, answer->detail};
    else if (answer->flags & PSKV_PIECE_FULL)
        op->deferred_error = (pskv_deferred_error){PSKV_ERR_FULL, link->server};
    traffic->context->progress++;
    if (op->flags & PSKV_PIECE_PUSH)
        traffic->context->stats.pushed_bytes +=
            op->codes ? pskv_key_push_bytes(&op->key->spec, answer->chunk)
                      : request_bytes(op, answer->chunk).size;
}

static size_t bytes_pulled(const pskv_op *op, uint32_t chunk)
{
    if (op->row_batch)
        return part_of(op, chunk)->num_places * pskv_key_row_bytes(&op->key->spec);
    return op->flags & PSKV_PIECE_PULL ? tensor_bytes(op, chunk) : 0;
}

static bool take_answer(const pskv_traffic *traffic, pskv_link *link, pskv_op *op,
                        const pskv_piece *answer, pskv_slice bytes)
{
    size_t pulled_bytes = bytes_pulled(op, answer->chunk), room_bytes = 0;
    if (op->row_batch) {
        room_bytes = pskv_row_batch_room(op, part_of(op, answer->chunk)).size;
        pulled_bytes += op->row_batch->answers ? answer->bytes : 0;
        op->row_batch->restored_in = answer->generation;
    }
    if (answer->placed_bytes ? answer->placed_bytes != room_bytes || answer->bytes > 0
                             : answer->bytes != pulled_bytes)
        return false;
    traffic->context->stats.pulled_bytes += pulled_bytes;
    note_answer(traffic, link, op, answer);
    link->num_parked--;
    if (op->row_batch && !pskv_row_batch_take_answer(op, answer->chunk, bytes)) {
        pskv_key_queues_send_alone(traffic->queues, op, answer->chunk,
                                   ++traffic->queues->next_order);
        return true;
    }
    if (op->is_whole && answer->bytes > 0 && answer->bytes < LARGE_COPY_BYTES)
        memmove(op->out, bytes.data, answer->bytes); /* GCC makes a memcpy here a slow `rep movs` */
    else if (!op->row_batch && answer->bytes > 0)
        copy_out(traffic, op, answer, bytes.data);
    op->chunks[answer->chunk] = PSKV_CHUNK_ANSWERED;
    pskv_op *follower = STAILQ_NEXT(op, link);
    if (follower && follower->chunks && follower->chunks[answer->chunk] != PSKV_CHUNK_ANSWERED)
        pskv_key_queues_send_alone(traffic->queues, follower, answer->chunk, PSKV_FIRST_IN_ORDER);
    op->unanswered--;
    /* A follower that leaves out chunks may have all its answers before the push does. */
    const pskv_known_key *key = op->key;
    while ((op = STAILQ_FIRST(&key->ops)) && op->chunks && op->unanswered == 0)
        pskv_key_queues_complete(traffic->queues, op);
    return true;
}

/* A serving partition lacks what the call reads. The call fails, and runs its course on zeroes. */
static bool take_absence(const pskv_traffic *traffic, pskv_link *link, pskv_op *op,
                         pskv_piece answer)
{
    pskv_error failure;
    if (op->call->served == 0)
        pskv_fail(&failure, PSKV_ERR_NO_KEY,
                  "key %s cannot be read, as the job serves no checkpoint yet: wait_version waits "
                  "for one, and the job's status says why it has none",
                  pskv_quote(op->key->spec.name).text);
    else if (answer.detail == PSKV_NOT_IN_CHECKPOINT)
        pskv_fail(&failure, PSKV_ERR_NO_KEY, "key %s is not in the checkpoint that is served",
                  pskv_quote(op->key->spec.name).text);
    else
        pskv_fail(&failure, PSKV_ERR_SKIPPED,
                  "%s does not have this snapshot's checkpoint any more: take another snapshot",
                  pskv_link_describe(link).text);
    pskv_call_set_failure(op->call, &failure);
    answer.bytes = (uint32_t)bytes_pulled(op, answer.chunk);
    pskv_buffer *zeroes = pskv_buffer_small(answer.bytes);
    memset(zeroes->data, 0, zeroes->size);
    bool understood = take_answer(traffic, link, op, &answer, pskv_slice_of(zeroes));
    pskv_buffer_unref(zeroes);
    return understood;
}

static inline const pskv_known_key *key_of_answer(const pskv_traffic *traffic,
                                                  const pskv_data *data, size_t index)
{
    uint32_t id = index < data->num_pieces ? pskv_data_piece(data, index).key : UINT32_MAX;
    return id < traffic->keys->capacity ? traffic->keys->by_id[id] : NULL;
}

/* With many small answers, the time goes in waiting for memory. */
static void look_ahead(const pskv_traffic *traffic, const pskv_data *data, size_t index,
                       size_t offset)
{
    pskv_known_key_prefetch(key_of_answer(traffic, data, index + 4));
    const pskv_known_key *key = key_of_answer(traffic, data, index + 2);
    if (key && !STAILQ_EMPTY(&key->ops))
        pskv_memory_prefetch(STAILQ_FIRST(&key->ops), sizeof(pskv_op));
    key = key_of_answer(traffic, data, index + 1);
    const pskv_op *op = key ? STAILQ_FIRST(&key->ops) : NULL;
    if (!op || op->row_batch || !(op->flags & PSKV_PIECE_PULL) || op->bytes >= LARGE_COPY_BYTES)
        return;
    pskv_memory_prefetch(op->out, op->bytes);
    if (offset + LARGE_COPY_BYTES + op->bytes <= data->payload.size)
        pskv_memory_prefetch(data->payload.data + offset + LARGE_COPY_BYTES, op->bytes);
}

bool pskv_traffic_take_answers(const pskv_traffic *traffic, pskv_link *link, const pskv_data *data)
{
    pskv_slice rest = data->payload;
    size_t offset = 0;
    for (size_t i = 0; i < data->num_pieces; i++) {
        pskv_piece answer = pskv_data_piece(data, i);
        look_ahead(traffic, data, i, offset);
        pskv_slice bytes = pskv_data_take(&rest, answer.bytes);
        offset += answer.bytes;
        if (answer.flags & PSKV_PIECE_SIT_OUT) {
            pskv_sit_outs_take_answer(traffic->queues->sit_outs, link, answer.chunk,
                                      answer.version);
            continue;
        }
        pskv_op *op = find_op(traffic, link, &answer);
        if (!op)
            continue;
        if ((answer.flags & PSKV_PIECE_REFUSED) &&
            !(answer.detail && pskv_context_is_served(traffic->context)))
            return false;
        pskv_wait_time_reply(traffic->wait_time, link, op, &answer);
        bool defers = answer.flags & (PSKV_PIECE_DEFERRED | PSKV_PIECE_INVITED);
        if (op->chunks[answer.chunk] != PSKV_CHUNK_PARKED && defers)
            take_deferral(traffic, link, op, &answer);
        else if (op->chunks[answer.chunk] != PSKV_CHUNK_PARKED)
            take_receipt(traffic, link, op, answer.chunk);
        if (answer.flags & PSKV_PIECE_REFUSED ? !take_absence(traffic, link, op, answer)
                                              : !(answer.flags & PSKV_PIECE_INTERIM) &&
                                                    !take_answer(traffic, link, op, &answer, bytes))
            return false;
    }
    return true;
}
