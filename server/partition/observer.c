/* The requests of observers. They take no seat and start no task, so a backup need not hear of
 * them. They wait for a task that is changing the chunk, and for the end of a restore. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "server/partition/state.h"
#include "server/table/sparse.h"

static bool is_sound(const pskv_stored_key *key, const pskv_chunk *chunk, const pskv_piece *piece)
{
    if (!chunk || (piece->flags & ~(PSKV_PIECE_PULL | PSKV_PIECE_PEEK)))
        return false;
    if (!chunk->table)
        return chunk->value;
    return piece->bytes % sizeof(uint64_t) == 0 &&
           piece->bytes / sizeof(uint64_t) <= key->spec.chunk_elements;
}

static pskv_buffer *read_chunk(pskv_partition *partition, const pskv_stored_key *key,
                               pskv_chunk *chunk, pskv_slice ids)
{
    pskv_dtype pulled = pskv_coding_pull_dtype(key->spec.coding, key->spec.dtype);
    if (pulled != key->spec.dtype)
        return pskv_chunk_narrow(partition, key, chunk, pulled);
    if (!chunk->table)
        return pskv_buffer_ref(chunk->value);
    size_t count = ids.size / sizeof(uint64_t);
    pskv_buffer *rows = pskv_buffer_new(count * chunk->table->rows->row_bytes);
    if (rows)
        pskv_sparse_read(chunk->table->rows, ids.data, count, false, rows->data);
    return rows;
}

/* With no chunk, it refuses. */
static void answer(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                   const pskv_visit *visit)
{
    pskv_message_builder *builder = &partition->visit_answers;
    if (builder->ends.rank != visit->ends.rank ||
        builder->ends.incarnation != visit->ends.incarnation)
        pskv_builder_flush(builder);
    builder->ends = visit->ends;
    builder->peer = visit->ends.rank;
    pskv_piece piece = {
        .key = visit->piece.key,
        .chunk = visit->piece.chunk,
        .serial = visit->piece.serial,
        .generation = partition->restored_in,
        .version = chunk ? chunk->version : 0,
        .flags = chunk ? 0 : PSKV_PIECE_REFUSED,
    };
    pskv_buffer *bytes = NULL;
    if (chunk && (visit->piece.flags & PSKV_PIECE_PULL) &&
        !(bytes = read_chunk(partition, key, chunk, visit->ids))) {
        pskv_partition_out_of_memory(partition, key);
        return;
    }
    pskv_builder_add(builder, piece, bytes ? pskv_slice_of(bytes) : (pskv_slice){0}, NULL, NULL);
    pskv_buffer_unref(bytes);
}

/* Borrows the visit. */
static void answer_or_keep(pskv_partition *partition, const pskv_visit *visit)
{
    pskv_stored_key *key = pskv_partition_key(partition, visit->piece.key);
    pskv_chunk *chunk = pskv_partition_chunk(partition, key, visit->piece.chunk);
    if (!is_sound(key, chunk, &visit->piece))
        chunk = NULL;
    bool busy = chunk && chunk->open && chunk->open->busy;
    if (!busy && !partition->restoring) {
        answer(partition, key, chunk, visit);
        return;
    }
    pskv_visit **list = busy ? &chunk->open->visits : &partition->visits;
    pskv_visit *kept = pskv_memory_new(1, sizeof *kept);
    *kept = (pskv_visit){*list, visit->ends, visit->piece, pskv_slice_ref(visit->ids)};
    *list = kept;
}

void pskv_visit_take(pskv_partition *partition, const pskv_data *data)
{
    if (data->type == PSKV_PING) {
        pskv_data pong = {.type = PSKV_PONG, .ends = data->ends, .number = data->number};
        pskv_message *message = pskv_data_encode(&pong, data->ends.rank, 0);
        STAILQ_INSERT_TAIL(&partition->outbox, message, link);
    }
    for (size_t i = 0, offset = 0; i < data->num_pieces && data->type == PSKV_REQUESTS; i++) {
        pskv_visit visit = {.ends = data->ends, .piece = pskv_data_piece(data, i)};
        if (visit.piece.bytes > 0)
            visit.ids =
                (pskv_slice){data->payload.owner, data->payload.data + offset, visit.piece.bytes};
        offset += visit.piece.bytes;
        answer_or_keep(partition, &visit);
    }
}

void pskv_visit_resume_all(pskv_partition *partition, pskv_visit **visits)
{
    pskv_visit *resumed = *visits;
    *visits = NULL;
    for (const pskv_visit *visit = resumed; visit; visit = visit->next)
        answer_or_keep(partition, visit);
    pskv_visit_drop_all(&resumed);
}

void pskv_visit_drop_all(pskv_visit **visits)
{
    for (pskv_visit *visit; (visit = *visits);) {
        *visits = visit->next;
        pskv_slice_drop(&visit->ids);
        free(visit);
    }
}
