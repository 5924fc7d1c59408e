#include "server/partition/command.h"

#include "common/model/optimizer.h"
#include "server/partition/round.h"

uint16_t pskv_command_run(pskv_partition *partition, pskv_stored_key *key, pskv_chunk_store *store,
                          const pskv_piece *piece, pskv_slice bytes, pskv_slice *answer)
{
    if (!store->kind->run_command || piece->flags != PSKV_PIECE_COMMAND || piece->query_bytes > 0)
        return PSKV_PIECE_REFUSED;
    pskv_buffer *made = NULL;
    pskv_store_result result = store->kind->run_command(store, piece->detail, bytes, &made);
    if (made)
        *answer = pskv_slice_of(made);
    if (result & PSKV_STORE_NO_MEMORY)
        pskv_partition_out_of_memory(partition, key);
    if (pskv_command_writes(piece->detail))
        pskv_keys_note_change(&partition->keys, key, store);
    return result & PSKV_STORE_REFUSED ? PSKV_PIECE_REFUSED
           : result & PSKV_STORE_FULL  ? PSKV_PIECE_FULL
                                       : 0;
}

bool pskv_command_take(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                       const pskv_arrival *arrival, bool is_repeat)
{
    const pskv_piece *piece = &arrival->piece;
    if (!key->spec.table)
        return false;
    uint16_t *flags = &chunk->latest[arrival->rank].flags;
    pskv_slice bytes = {0};
    if (!is_repeat || !pskv_command_writes(piece->detail))
        *flags = pskv_command_run(partition, key, chunk->store, piece, arrival->bytes, &bytes);
    pskv_piece answer = {piece->key,
                         piece->chunk,
                         piece->serial,
                         partition->restored_in,
                         .version = chunk->version,
                         .flags = *flags};
    if (pskv_rule_is_optimizer(key->rule))
        answer.flags |= PSKV_PIECE_OPTIMIZED;
    pskv_outbox_answer(&partition->outbox, arrival->rank,
                       partition->attendance.workers[arrival->rank].standing.incarnation, answer,
                       bytes);
    pskv_slice_drop(&bytes);
    return true;
}
