/* The traffic of one link: pieces go out within a window of bytes, and answers come back. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/lib/core/state.h"

/* Above this, the kernels' copy is worth its call. */
#define LARGE_COPY_BYTES 4096
/* A call that pulls this much would push its first bytes out of the cache with its last. */
#define UNCACHED_CALL_BYTES ((uint64_t)2 << 20)
/* What all windows together hold of a slow link's time. More would wait in its queues, ahead of the
 * acknowledgements that keep the other direction going. */
#define SLOW_QUEUE_US (6 * PSKV_MS)

void pskv_link_send(pskv_client *client, uint32_t partition, pskv_message *message)
{
    if (!client->links[partition].up) {
        pskv_message_free(message);
        return;
    }
    STAILQ_INSERT_TAIL(&client->outbox, message, link);
    client->news.data = true;
}

/* The tensor bytes that a piece of the op moves, whichever way. */
static size_t chunk_tensor_bytes(const pskv_op *op, uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    if (op->row_batch)
        return pskv_row_batch_part(op, chunk).count * pskv_key_row_bytes(spec);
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
        return pskv_row_batch_part(op, chunk).bytes;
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
    return op->serial + (op->row_batch ? pskv_row_batch_part(op, chunk).number : 0);
}

static bool is_last_part(const pskv_op *op, uint32_t chunk)
{
    return !op->row_batch || pskv_row_batch_part(op, chunk).is_last;
}

/* Whether the caller leaves the values alone until the answer, and the partition keeps none. */
static bool may_lend(const pskv_client *client, const pskv_op *op)
{
    return client->lends && (op->flags & PSKV_PIECE_PUSH) && !op->row_batch && !op->codes &&
           !op->call->returns_early;
}

/* A partition reads and writes block by block, so `out` must not be the values shifted. */
static uint8_t *room_for_answer(const pskv_op *op, uint32_t chunk)
{
    uintptr_t from = (uintptr_t)op->value, to = (uintptr_t)op->out;
    if (!(op->flags & PSKV_PIECE_PULL) ||
        (from != to && from < to + op->bytes && to < from + op->bytes))
        return NULL;
    return (uint8_t *)op->out + pskv_key_chunk_offset(&op->key->spec, chunk);
}

static void send_piece(const pskv_client *client, pskv_link *link, const pskv_op *op,
                       uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    bool push = op->flags & PSKV_PIECE_PUSH;
    pskv_piece piece = {
        .key = spec->id,
        .chunk = chunk,
        .serial = serial_of(op, chunk),
        .generation = op->generation,
        .round = op->round,
        .weight = op->call->weight,
        .flags = op->flags | (push && !is_last_part(op, chunk) ? PSKV_PIECE_MORE : 0),
    };
    pskv_slice bytes = {0};
    if (push && op->chunks[chunk] == PSKV_CHUNK_PARKED)
        piece.flags |= PSKV_PIECE_AGAIN;
    else
        bytes = request_bytes(op, chunk);
    const pskv_optimizer *optimizer = pskv_optimizer_in(op->optimizer);
    if (bytes.size > 0 && may_lend(client, op))
        pskv_builder_lend(&link->requests, piece, bytes, optimizer, room_for_answer(op, chunk));
    else
        pskv_builder_add(&link->requests, piece, bytes, optimizer,
                         op->flags & PSKV_PIECE_INIT ? spec : NULL);
}

/* Light chunks keep pace with the others. Left to TCP they would go first, and the links of the
 * servers that have most to carry would be part idle meanwhile. They go a heavy chunk's worth at a
 * time, which can share a message. */
static bool is_ahead(const pskv_op *op, uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    if (!pskv_key_chunk_is_light(spec, chunk))
        return false;
    uint32_t lap = chunk / spec->laps.length;
    uint32_t first_lap = lap - lap % (spec->chunk_elements / spec->laps.light_elements);
    return op->heavy_received <
           pskv_key_heavy_chunks_before_lap(spec, first_lap * spec->laps.length);
}

static void fill_window(const pskv_client *client, pskv_link *link)
{
    size_t window_bytes = pskv_window_bytes(&link->window);
    while (link->queue.count > 0 && pskv_window_used(&link->window) < window_bytes) {
        pskv_run *run = &link->queue.heap[0];
        pskv_op *op = run->op;
        if (!run->alone && is_ahead(op, run->chunk))
            break;
        if (link->queue.count > 2) /* next but one, unless priorities differ */
            pskv_known_key_prefetch(run[2].op->key);
        op->chunks[run->chunk] = PSKV_CHUNK_SENT;
        pskv_window_send(&link->window, window_cost(op, run->chunk), client->now_us);
        pskv_wait_time_request(client, link, op);
        link->num_sent++;
        send_piece(client, link, op, run->chunk);
        run->chunk += client->num_links;
        if (run->chunk >= op->num_chunks || run->alone)
            pskv_send_queue_pop(&link->queue);
    }
}

void pskv_link_size_window(const pskv_client *client, pskv_link *link)
{
    pskv_window *window = &link->window;
    window->least_bytes = client->first_window.least_bytes;
    if (link->reach == PSKV_REACH_SHARED_MEMORY) {
        window->least_bytes =
            PSKV_MAX(window->least_bytes, PSKV_MIN(PSKV_SHARED_WINDOW_BYTES, window->most_bytes));
        pskv_window_note_trip(window, 0); /* so it never outgrows the shared memory */
    } else if (link->reach == PSKV_REACH_OTHER_HOST && client->slow_rate &&
               !client->window_is_set) {
        uint64_t share = client->slow_rate / (PSKV_SECOND / SLOW_QUEUE_US) / client->num_links;
        window->least_bytes = PSKV_MAX(1, PSKV_MIN(window->least_bytes, share));
    }
}

void pskv_client_flush(pskv_client *client, pskv_messages *messages, uint64_t now_us)
{
    client->now_us = now_us;
    for (uint32_t partition = 0; partition < client->num_links && !client->failed; partition++) {
        pskv_link *link = &client->links[partition];
        if (!link->up)
            continue;
        pskv_collective_flush(client, partition);
        fill_window(client, link);
        pskv_builder_flush(&link->requests);
    }
    STAILQ_CONCAT(messages, &client->outbox);
    client->news.data = false;
}

void pskv_link_resend(pskv_client *client, uint32_t partition)
{
    pskv_link *link = &client->links[partition];
    const pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link) {
        uint32_t first = pskv_key_first_chunk(&key->spec, partition, client->num_links);
        for (const pskv_op *op = STAILQ_FIRST(&key->ops); op && op->chunks;
             op = STAILQ_NEXT(op, link))
            for (uint32_t chunk = first; chunk < op->num_chunks; chunk += client->num_links)
                if (op->chunks[chunk] == PSKV_CHUNK_SENT || op->chunks[chunk] == PSKV_CHUNK_PARKED)
                    send_piece(client, link, op, chunk);
    }
    pskv_builder_flush(&link->requests);
    if (link->sit_out)
        pskv_link_send(client, partition, pskv_message_joined(link->sit_out));
    if (link->checkpoint_op)
        pskv_link_send(client, partition, pskv_message_joined(link->checkpoint_op));
}

/* The op that waits for this answer; NULL if it is a repeat. */
static pskv_op *find_op(const pskv_client *client, uint32_t partition, const pskv_piece *answer)
{
    const pskv_known_key *key =
        answer->key < client->keys_capacity ? client->keys[answer->key] : NULL;
    pskv_op *op = key ? STAILQ_FIRST(&key->ops) : NULL;
    if (op && answer->chunk < op->num_chunks && op->chunks[answer->chunk] == PSKV_CHUNK_ANSWERED)
        op = STAILQ_NEXT(op, link);
    if (!op || answer->chunk >= op->num_chunks || serial_of(op, answer->chunk) != answer->serial ||
        pskv_key_partition(&key->spec, answer->chunk, client->num_links) != partition)
        return NULL;
    uint8_t state = op->chunks[answer->chunk];
    return state == PSKV_CHUNK_SENT || state == PSKV_CHUNK_PARKED ? op : NULL;
}

static void take_receipt(pskv_client *client, pskv_link *link, pskv_op *op, uint32_t chunk)
{
    op->chunks[chunk] = PSKV_CHUNK_PARKED;
    pskv_window_deliver(&link->window, window_cost(op, chunk), client->now_us);
    link->num_sent--;
    link->num_parked++;
    client->progress++;
    client->news.data |= link->queue.count > 0;
    if (op->key->spec.laps.length && !pskv_key_chunk_is_light(&op->key->spec, chunk)) {
        op->heavy_received++;
        client->news.data = true;
    }
    if (is_last_part(op, chunk) && --op->unreceived == 0 && --op->call->unreceived_ops == 0 &&
        op->call->returns_early)
        client->news.calls = true;
}

static void copy_out(const pskv_client *client, const pskv_op *op, const pskv_piece *answer,
                     const uint8_t *bytes)
{
    uint8_t *to = (uint8_t *)op->out + pskv_key_chunk_offset(&op->key->spec, answer->chunk);
    pskv_dtype pulled = pskv_coding_pull_dtype(op->key->spec.coding, op->key->spec.dtype);
    if (pulled != op->key->spec.dtype) {
        pskv_kernels_widen(client->kernels, pulled, to, bytes,
                           answer->bytes / pskv_dtype_size(pulled));
    } else if (op->call->bytes < UNCACHED_CALL_BYTES) {
        pskv_kernels_copy(client->kernels, to, bytes, answer->bytes);
    } else {
        pskv_kernels_stream(client->kernels, to, bytes, answer->bytes);
        pskv_kernels_settle();
    }
}

static void note_answer(pskv_client *client, const pskv_link *link, pskv_op *op,
                        const pskv_piece *answer)
{
    if (pskv_client_is_observer(client)) {
        bool first = op->unanswered == op->num_chunks;
        op->key->version = first ? answer->version : PSKV_MIN(op->key->version, answer->version);
        op->call->first_restore = PSKV_MIN(op->call->first_restore, answer->generation);
        op->call->last_restore = PSKV_MAX(op->call->last_restore, answer->generation);
    } else if (answer->chunk == 0) {
        op->key->version = answer->version;
        op->key->optimized = answer->flags & PSKV_PIECE_OPTIMIZED;
    }
    if (answer->flags & PSKV_PIECE_NONFINITE)
        op->deferred_error = (pskv_deferred_error){PSKV_ERR_NONFINITE, answer->detail};
    else if (answer->flags & PSKV_PIECE_FULL)
        op->deferred_error = (pskv_deferred_error){PSKV_ERR_FULL, link->route.partition};
    client->progress++;
    if (op->flags & PSKV_PIECE_PUSH)
        client->stats.pushed_bytes += request_bytes(op, answer->chunk).size;
}

static bool take_answer(pskv_client *client, pskv_link *link, pskv_op *op, const pskv_piece *answer,
                        const uint8_t *bytes)
{
    size_t pulled_bytes = op->flags & PSKV_PIECE_PULL ? tensor_bytes(op, answer->chunk) : 0;
    bool placed = (answer->flags & PSKV_PIECE_PLACED) && may_lend(client, op);
    if (answer->bytes != (placed ? 0 : pulled_bytes))
        return false;
    client->stats.pulled_bytes += pulled_bytes;
    note_answer(client, link, op, answer);
    link->num_parked--;
    if (op->row_batch && !pskv_row_batch_take_answer(op, answer->chunk, bytes)) {
        pskv_op_send_alone(client, op, answer->chunk, ++client->next_order);
        return true;
    }
    if (op->is_whole && answer->bytes > 0 && answer->bytes < LARGE_COPY_BYTES)
        memcpy(op->out, bytes, answer->bytes);
    else if (!op->row_batch && answer->bytes > 0)
        copy_out(client, op, answer, bytes);
    op->chunks[answer->chunk] = PSKV_CHUNK_ANSWERED;
    pskv_op *follower = STAILQ_NEXT(op, link);
    if (follower && follower->chunks)
        pskv_op_send_alone(client, follower, answer->chunk, PSKV_FIRST_IN_ORDER);
    if (--op->unanswered == 0)
        pskv_op_complete(client, op);
    return true;
}

static inline const pskv_known_key *key_of_answer(const pskv_client *client, const pskv_data *data,
                                                  size_t index)
{
    uint32_t id = index < data->num_pieces ? pskv_data_piece(data, index).key : UINT32_MAX;
    return id < client->keys_capacity ? client->keys[id] : NULL;
}

/* With many small answers, the time goes in waiting for memory. */
static void look_ahead(const pskv_client *client, const pskv_data *data, size_t index,
                       size_t offset)
{
    pskv_known_key_prefetch(key_of_answer(client, data, index + 4));
    const pskv_known_key *key = key_of_answer(client, data, index + 2);
    if (key && !STAILQ_EMPTY(&key->ops))
        pskv_memory_prefetch(STAILQ_FIRST(&key->ops), sizeof(pskv_op));
    key = key_of_answer(client, data, index + 1);
    const pskv_op *op = key ? STAILQ_FIRST(&key->ops) : NULL;
    if (!op || op->row_batch || !(op->flags & PSKV_PIECE_PULL) || op->bytes >= LARGE_COPY_BYTES)
        return;
    pskv_memory_prefetch(op->out, op->bytes);
    if (offset + LARGE_COPY_BYTES + op->bytes <= data->payload.size)
        pskv_memory_prefetch(data->payload.data + offset + LARGE_COPY_BYTES, op->bytes);
}

bool pskv_link_take_answers(pskv_client *client, uint32_t partition, const pskv_data *data)
{
    pskv_link *link = &client->links[partition];
    size_t offset = 0;
    for (size_t i = 0; i < data->num_pieces; i++) {
        pskv_piece answer = pskv_data_piece(data, i);
        look_ahead(client, data, i, offset);
        const uint8_t *bytes = answer.bytes ? data->payload.data + offset : NULL;
        offset += answer.bytes;
        pskv_op *op = find_op(client, partition, &answer);
        if (!op)
            continue;
        if (answer.flags & PSKV_PIECE_REFUSED)
            return false;
        pskv_wait_time_reply(client, link, op, &answer);
        if (op->chunks[answer.chunk] == PSKV_CHUNK_SENT)
            take_receipt(client, link, op, answer.chunk);
        if (!(answer.flags & PSKV_PIECE_RECEIPT) && !take_answer(client, link, op, &answer, bytes))
            return false;
    }
    return true;
}
