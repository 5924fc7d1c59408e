/* The requests of observers. They join no round and change nothing, so a backup need not hear of
 * them. */
#include "server/partition/command.h"
#include "server/partition/parked.h"
#include "server/partition/round.h"
#include "server/partition/served.h"

#define SHORT_QUERY_BYTES 64
#define MOST_PREFETCHED 64

/* False if there is no answer to give yet. */
static bool read_live(pskv_partition *partition, const pskv_sender *sender, const pskv_piece *piece,
                      pskv_slice given, const pskv_query *query, pskv_piece *answer,
                      pskv_slice *read)
{
    pskv_stored_key *key = pskv_keys_find(&partition->keys, piece->key);
    pskv_chunk *chunk = pskv_key_chunk(key, piece->chunk);
    if (chunk && !pskv_parked_supersede(chunk, sender, piece))
        return false;
    pskv_chunk_store *store = chunk && chunk->store->is_ready ? chunk->store : NULL;
    *answer = (pskv_piece){piece->key, piece->chunk, piece->serial, partition->restored_in,
                           .version = store ? chunk->version : 0};
    if (store && piece->flags == PSKV_PIECE_COMMAND && !pskv_command_writes(piece->detail))
        answer->flags = pskv_command_run(partition, key, store, piece, given, read);
    else if (!store || (piece->flags & ~(PSKV_PIECE_PULL | PSKV_PIECE_PEEK)) || piece->bytes > 0 ||
             !store->kind->accepts(store, PSKV_PIECE_PULL, piece->query_bytes))
        answer->flags = PSKV_PIECE_REFUSED;
    else if (piece->query_bytes == 0 && pskv_parked_keep(partition, key, chunk, sender, piece))
        return false;
    else if ((piece->flags & PSKV_PIECE_PULL) && store->kind->read(store, query, read))
        pskv_partition_out_of_memory(partition, key);
    return true;
}

/* A request for one sample has an id or two for each of many chunks, which would wait for memory in
 * turn. */
static void prefetch_short_queries(const pskv_partition *partition, const pskv_data *batch)
{
    struct {
        const pskv_chunk_store *store;
        pskv_slice ids;
    } listed[MOST_PREFETCHED];
    size_t count = 0;
    pskv_slice queries = batch->queries;
    for (size_t i = 0; i < PSKV_MIN(batch->num_pieces, MOST_PREFETCHED); i++) {
        pskv_piece piece = pskv_data_piece(batch, i);
        const pskv_chunk *chunk =
            pskv_key_chunk(pskv_keys_find(&partition->keys, piece.key), piece.chunk);
        listed[count].ids = pskv_data_take(&queries, piece.query_bytes);
        if (chunk && chunk->store->is_ready && chunk->store->kind->prefetch_query &&
            piece.query_bytes <= SHORT_QUERY_BYTES)
            listed[count++].store = chunk->store;
    }
    for (unsigned step = 0; count > 1 && step < PSKV_PREFETCH_STEPS; step++)
        for (size_t i = 0; i < count; i++)
            listed[i].store->kind->prefetch_query(listed[i].store, listed[i].ids, step);
}

void pskv_partition_observe(pskv_partition *partition, const pskv_data *batch)
{
    pskv_slice queries = batch->queries, payload = batch->payload;
    prefetch_short_queries(partition, batch);
    for (size_t i = 0; i < batch->num_pieces; i++) {
        pskv_piece piece = pskv_data_piece(batch, i), answer;
        pskv_query query = {.ids = pskv_data_take(&queries, piece.query_bytes)};
        pskv_slice given = pskv_data_take(&payload, piece.bytes), read = {0};
        if (batch->room_bytes > 0)
            query.room = pskv_request_room(batch, &piece);
        if (partition->config->serves)
            answer = pskv_served_answer(partition, &piece, given, &query, &read);
        else if (!read_live(partition, &batch->sender, &piece, given, &query, &answer, &read))
            continue;
        pskv_stored_key *key = pskv_keys_find(&partition->keys, piece.key);
        if (read.size > 0 && key->spec.table && (piece.flags & PSKV_PIECE_PULL)) {
            key->pulled_bytes += read.size;
            pskv_keys_note_change(&partition->keys, key, key->chunks->store);
        }
        pskv_outbox_answer(&partition->outbox, batch->sender.rank, batch->sender.incarnation,
                           answer, read);
        pskv_slice_drop(&read);
    }
}
