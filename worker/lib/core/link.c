/* The traffic of one link: pieces go out within a window of bytes, and answers come back. */
#include <string.h>

#include "worker/lib/core/state.h"

/* Above this, the kernels' copy is worth its call. */
#define LARGE_COPY_BYTES 4096

void pskv_link_send(pskv_client *client, uint32_t partition, pskv_message *message)
{
    if (!client->links[partition].up) {
        pskv_message_free(message);
        return;
    }
    STAILQ_INSERT_TAIL(&client->outbox, message, link);
    client->news.data = true;
}

/* Pulls count too: their answers share the link, and only what is queued here can be overtaken by
 * a higher priority. */
static size_t window_cost(const pskv_op *op, uint32_t chunk)
{
    return sizeof(pskv_piece) + (op->flags ? pskv_key_chunk_bytes(&op->key->spec, chunk) : 0);
}

static bool carries_bytes(const pskv_op *op)
{
    return (op->flags & (PSKV_PIECE_INIT | PSKV_PIECE_PUSH)) &&
           !(op->flags & PSKV_PIECE_NONFINITE) && op->call->weight > 0 && op->key->spec.count > 0;
}

static void send_piece(pskv_link *link, const pskv_op *op, uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    const pskv_call *call = op->call;
    pskv_piece piece = {
        .key = spec->id,
        .chunk = chunk,
        .serial = op->serial,
        .generation = op->generation,
        .round = op->round,
        .weight = call->weight,
        .flags = op->flags,
    };
    if (op->chunks[chunk] == PSKV_CHUNK_PARKED)
        piece.flags |= PSKV_PIECE_AGAIN;
    pskv_slice bytes = {0};
    if (carries_bytes(op) && !(piece.flags & PSKV_PIECE_AGAIN))
        bytes = (pskv_slice){call->values, op->value + pskv_key_chunk_offset(spec, chunk),
                             pskv_key_chunk_bytes(spec, chunk)};
    pskv_parcel_add(&link->requests, piece, bytes, pskv_optimizer_in(op->optimizer),
                    op->flags & PSKV_PIECE_INIT ? spec : NULL);
}

static void fill_window(const pskv_client *client, pskv_link *link)
{
    while (link->runs.count > 0 && link->sent_bytes < client->window_bytes) {
        pskv_run *run = &link->runs.heap[0];
        pskv_op *op = run->op;
        op->chunks[run->chunk] = PSKV_CHUNK_SENT;
        link->sent_bytes += window_cost(op, run->chunk);
        if (link->num_sent++ == 0)
            link->busy_since_us = client->now_us;
        send_piece(link, op, run->chunk);
        run->chunk += client->num_links;
        if (run->chunk >= op->num_chunks)
            pskv_runs_pop(&link->runs);
    }
}

void pskv_client_flush(pskv_client *client, pskv_messages *messages, uint64_t now_us)
{
    client->now_us = now_us;
    for (uint32_t partition = 0; partition < client->num_links && !client->failed; partition++) {
        pskv_link *link = &client->links[partition];
        if (!link->up)
            continue;
        pskv_sitting_flush(client, partition);
        fill_window(client, link);
        pskv_parcel_flush(&link->requests);
    }
    STAILQ_CONCAT(messages, &client->outbox);
    client->news.data = false;
}

void pskv_link_resend(pskv_client *client, uint32_t partition)
{
    pskv_link *link = &client->links[partition];
    const pskv_known_key *key;
    TAILQ_FOREACH (key, &client->busy_keys, busy_link) {
        const pskv_op *op = STAILQ_FIRST(&key->ops);
        uint32_t chunk = pskv_key_first_chunk(&key->spec, partition, client->num_links);
        for (; chunk < op->num_chunks; chunk += client->num_links)
            if (op->chunks[chunk] == PSKV_CHUNK_SENT || op->chunks[chunk] == PSKV_CHUNK_PARKED)
                send_piece(link, op, chunk);
    }
    pskv_parcel_flush(&link->requests);
    if (link->sit_out)
        pskv_link_send(client, partition, pskv_message_joined(link->sit_out));
}

/* The op that waits for this answer; NULL if it is a repeat. */
static pskv_op *find_op(const pskv_client *client, uint32_t partition, const pskv_piece *answer)
{
    const pskv_known_key *key =
        answer->key < client->keys_capacity ? client->keys[answer->key] : NULL;
    pskv_op *op = key ? STAILQ_FIRST(&key->ops) : NULL;
    if (!op || op->serial != answer->serial || answer->chunk >= op->num_chunks ||
        pskv_key_partition(&key->spec, answer->chunk, client->num_links) != partition)
        return NULL;
    uint8_t state = op->chunks[answer->chunk];
    return state == PSKV_CHUNK_SENT || state == PSKV_CHUNK_PARKED ? op : NULL;
}

static void take_receipt(pskv_client *client, pskv_link *link, pskv_op *op, uint32_t chunk)
{
    op->chunks[chunk] = PSKV_CHUNK_PARKED;
    link->sent_bytes -= window_cost(op, chunk);
    if (--link->num_sent == 0)
        link->busy_us += client->now_us - link->busy_since_us;
    link->num_parked++;
    client->progress++;
    client->news.data |= link->runs.count > 0;
    if (--op->unreceived == 0 && --op->call->unreceived_ops == 0 && op->call->hasty)
        client->news.calls = true;
}

static bool take_answer(pskv_client *client, pskv_link *link, pskv_op *op, const pskv_piece *answer,
                        const uint8_t *bytes)
{
    pskv_known_key *key = op->key;
    bool pull = op->flags & PSKV_PIECE_PULL;
    if (answer->bytes != (pull ? pskv_key_chunk_bytes(&key->spec, answer->chunk) : 0))
        return false;
    if (answer->bytes > 0) {
        uint8_t *to = (uint8_t *)op->out + pskv_key_chunk_offset(&key->spec, answer->chunk);
        if (answer->bytes >= LARGE_COPY_BYTES)
            pskv_kernels_copy(client->kernels, to, bytes, answer->bytes);
        else
            memcpy(to, bytes, answer->bytes);
    }
    if (answer->chunk == 0) {
        key->version = answer->version;
        key->optimized = answer->flags & PSKV_PIECE_OPTIMIZED;
    }
    if (answer->flags & PSKV_PIECE_NONFINITE)
        op->skipped_for = answer->detail + 1u;
    op->chunks[answer->chunk] = PSKV_CHUNK_ANSWERED;
    client->account.held_up_us = answer->held_up_us;
    client->stats.pulled_bytes += answer->bytes;
    if ((op->flags & PSKV_PIECE_PUSH) && carries_bytes(op))
        client->stats.pushed_bytes += pskv_key_chunk_bytes(&key->spec, answer->chunk);
    link->num_parked--;
    client->progress++;
    if (--op->unanswered == 0)
        pskv_op_complete(client, op);
    return true;
}

bool pskv_link_take_answers(pskv_client *client, uint32_t partition, const pskv_data *data)
{
    pskv_link *link = &client->links[partition];
    size_t offset = 0;
    for (size_t i = 0; i < data->num_pieces; i++) {
        pskv_piece answer = pskv_data_piece(data, i);
        const uint8_t *bytes = answer.bytes ? data->payload.data + offset : NULL;
        offset += answer.bytes;
        pskv_op *op = find_op(client, partition, &answer);
        if (!op)
            continue;
        if (answer.flags & PSKV_PIECE_REFUSED)
            return false;
        if (op->chunks[answer.chunk] == PSKV_CHUNK_SENT)
            take_receipt(client, link, op, answer.chunk);
        if (!(answer.flags & PSKV_PIECE_RECEIPT) && !take_answer(client, link, op, &answer, bytes))
            return false;
    }
    return true;
}
