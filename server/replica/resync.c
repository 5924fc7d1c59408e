#include "server/replica/resync.h"

#include "server/replica/snapshot.h"

#define BURST_BYTES ((size_t)2 << 20)
#define BURST_CHUNKS 512
/* Where rows change as fast as they are copied, the chunk stays paused after so many laps. */
#define MOST_LAPS 3

static void resume(pskv_partition *partition, pskv_chunk *chunk)
{
    chunk->paused = false;
    if (chunk->open)
        pskv_round_advance(partition, chunk->open);
}

/* Moves on to a chunk that is not copied. NULL at the end of a pass. */
static pskv_stored_key *find_next(pskv_fill_state *fill, pskv_partition *partition, uint32_t epoch)
{
    for (; fill->id < partition->keys_capacity; fill->id++, fill->index = 0) {
        pskv_stored_key *key = partition->keys[fill->id];
        for (; key && fill->index < key->num_chunks; fill->index++)
            if (key->chunks[fill->index].copied_in != epoch)
                return key;
    }
    return NULL;
}

/* Takes over what the codec has written. Returns its size. */
static size_t log_snapshot(pskv_leader *leader, pskv_entry event, pskv_codec *codec)
{
    pskv_slice snapshot = pskv_codec_output(codec);
    pskv_leader_log(leader, event, snapshot, (pskv_slice){0});
    pskv_buffer_unref(snapshot.owner);
    return snapshot.size;
}

static size_t copy_rows(pskv_fill_state *fill, pskv_partition *partition, pskv_leader *leader,
                        pskv_stored_key *key, uint32_t number, bool *more)
{
    pskv_chunk *chunk = &key->chunks[fill->index];
    pskv_row_store *rows = chunk->table->rows;
    if (fill->rows_sent == 0) /* an earlier backup may have had some */
        pskv_row_store_forget_copy(rows);
    pskv_entry event = {PSKV_ENTRY_ROWS, .chunk = number, .value = !rows->copied};
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    pskv_snapshot_key(&codec, partition, key);
    /* As much as a piece of a request, which keeps the pause as short as a task. */
    size_t piece_bytes = key->spec.chunk_elements * pskv_key_record_bytes(&key->spec);
    fill->rows_sent += pskv_snapshot_write_rows(&codec, rows, &fill->row, piece_bytes, more);
    if (*more && fill->rows_sent < MOST_LAPS * (uint64_t)rows->count)
        resume(partition, chunk);
    if (!*more)
        pskv_row_store_forget_copy(rows);
    return log_snapshot(leader, event, &codec);
}

static size_t copy_chunk(pskv_partition *partition, pskv_leader *leader, pskv_stored_key *key,
                         uint32_t number)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 256);
    pskv_snapshot_key(&codec, partition, key);
    pskv_snapshot_chunk(&codec, partition, key, number);
    resume(partition, pskv_partition_chunk(partition, key, number));
    return log_snapshot(leader, (pskv_entry){PSKV_ENTRY_CHUNK, .chunk = number}, &codec);
}

/* Until the checkpoint operation that ends a restore. A backup that has missed its beginning stops
 * loading at the first part of a key that it lacks, and would leave out those of chunks that it
 * has. */
static bool is_in_checkpoint_op(const pskv_partition *partition)
{
    return partition->restoring || partition->checkpoint_ops.is_waiting ||
           partition->checkpoint_ops.writing;
}

pskv_fill_result pskv_fill_step(pskv_fill_state *fill, pskv_partition *partition,
                                pskv_leader *leader, uint32_t epoch)
{
    const pskv_partition_config *config = &partition->config;
    size_t bytes = 0;
    if (is_in_checkpoint_op(partition))
        return PSKV_FILL_WAITS;
    for (size_t chunks = 0; bytes < BURST_BYTES && chunks < BURST_CHUNKS; chunks++) {
        pskv_stored_key *key = find_next(fill, partition, epoch);
        if (!key && fill->found_any) {
            *fill = (pskv_fill_state){0};
            key = find_next(fill, partition, epoch);
        }
        if (!key)
            return PSKV_FILL_DONE;
        pskv_chunk *chunk = &key->chunks[fill->index];
        fill->found_any = chunk->paused = true;
        if (chunk->open && chunk->open->busy)
            break;
        uint32_t number = pskv_key_first_chunk(&key->spec, config->index, config->num_partitions) +
                          fill->index * config->num_partitions;
        bool more = false;
        if (chunk->table)
            bytes += copy_rows(fill, partition, leader, key, number, &more);
        if (more)
            break;
        fill->rows_sent = 0;
        chunk->copied_in = epoch;
        bytes += copy_chunk(partition, leader, key, number);
    }
    return bytes > 0 ? PSKV_FILL_WENT_ON : PSKV_FILL_WAITS;
}

void pskv_fill_abandon(const pskv_fill_state *fill, pskv_partition *partition)
{
    pskv_stored_key *key = pskv_partition_key(partition, (uint32_t)fill->id);
    if (!key || fill->index >= key->num_chunks)
        return;
    resume(partition, &key->chunks[fill->index]);
}
