#include "server/replica/snapshot.h"

#include <stdlib.h>

#include "common/memory.h"

/* An array that may be NULL. Returns it, or what was read. */
static void *code_optional(pskv_codec *codec, void *array, size_t size)
{
    bool present = array;
    pskv_codec_bool(codec, &present);
    if (codec->reading) {
        free(array);
        array = present ? malloc(size + 1) : NULL;
        codec->failed |= present && !array;
    }
    if (array)
        pskv_codec_array(codec, array, size);
    return array;
}

static pskv_buffer *code_buffer(pskv_codec *codec, pskv_buffer *buffer, size_t size)
{
    bool present = buffer;
    pskv_codec_bool(codec, &present);
    if (codec->reading && present && !(buffer = pskv_buffer_new(size)))
        codec->failed = true;
    if (buffer)
        pskv_codec_array(codec, buffer->data, size);
    return buffer;
}

void pskv_snapshot_workers(pskv_codec *codec, pskv_partition *partition)
{
    pskv_codec_u32(codec, &partition->first_generation);
    pskv_codec_u64(codec, &partition->roster);
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
        pskv_worker_state *worker = &partition->workers[rank];
        pskv_codec_u32(codec, &worker->standing.incarnation);
        pskv_codec_u32(codec, &worker->standing.first_generation);
        pskv_codec_u64(codec, &worker->last_sit_out);
        pskv_codec_u32(codec, &worker->sat_out);
        pskv_codec_bool(codec, &worker->closing);
        pskv_codec_u64(codec, &worker->last_errand);
        worker->answers.ends.incarnation = worker->standing.incarnation;
    }
}

pskv_stored_key *pskv_snapshot_key(pskv_codec *codec, pskv_partition *partition,
                                   pskv_stored_key *key)
{
    pskv_key_spec read = {0};
    pskv_codec_key(codec, codec->reading ? &read : &key->spec);
    if (codec->reading)
        key = codec->failed ? NULL : pskv_partition_add_key(partition, &read);
    pskv_key_clear(&read);
    if (!key)
        return NULL;
    key->busy_in =
        code_optional(codec, key->busy_in, partition->config.num_workers * sizeof *key->busy_in);
    pskv_codec_enum(codec, &key->news.rule, PSKV_LAST_RULE);
    return key;
}

static void code_dense(pskv_codec *codec, pskv_partition *partition, const pskv_key_spec *spec,
                       pskv_chunk *chunk, size_t count)
{
    pskv_update_state *state = &chunk->state;
    size_t wide_bytes = count * pskv_dtype_size(pskv_dtype_wide(spec->dtype));
    uint64_t state_bytes = state->bytes;
    chunk->value = code_buffer(codec, chunk->value, count * pskv_dtype_size(spec->dtype));
    pskv_codec_enum(codec, &state->rule, PSKV_LAST_RULE);
    pskv_codec_u64(codec, &state->steps);
    pskv_codec_u64(codec, &state_bytes);
    state->bytes = state_bytes;
    state->master = code_optional(codec, state->master, wide_bytes);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        state->slots[slot] = code_optional(codec, state->slots[slot], wide_bytes);
    if (codec->reading && chunk->value)
        partition->counters.stored_bytes += chunk->value->size + state->bytes;
}

static void code_table(pskv_codec *codec, uint32_t num_workers, pskv_table_chunk *table)
{
    bool staging = table->staged;
    pskv_codec_u32(codec, &table->init_serial);
    pskv_codec_u16(codec, &table->init_flags);
    pskv_codec_bool(codec, &staging);
    if (staging && !table->staged)
        table->staged = pskv_memory_new(num_workers, sizeof *table->staged);
    for (uint32_t rank = 0; staging && rank < num_workers; rank++) {
        pskv_codec_slice(codec, &table->staged[rank].bytes);
        pskv_codec_u32(codec, &table->staged[rank].serial);
    }
}

static void code_seat(pskv_codec *codec, pskv_partition *partition, pskv_seat *seat)
{
    pskv_codec_enum(codec, &seat->state, PSKV_SEAT_READING);
    if (seat->state == PSKV_SEAT_EMPTY)
        return;
    pskv_codec_bool(codec, &seat->repeat);
    pskv_codec_u16(codec, &seat->flags);
    pskv_codec_u32(codec, &seat->serial);
    pskv_codec_u64(codec, &seat->pushes);
    pskv_codec_u64(codec, &seat->arrived_us);
    pskv_codec_double(codec, &seat->weight);
    pskv_codec_slice(codec, &seat->bytes);
    pskv_codec_slice(codec, &seat->optimizer);
    if (codec->reading) {
        seat->receipted = true; /* a worker that lacks its receipt asks again */
        partition->counters.held_bytes += seat->bytes.size;
    }
}

static void code_round(pskv_codec *codec, pskv_partition *partition, pskv_round *round)
{
    const pskv_key_spec *spec = &round->key->spec;
    size_t count = spec->table ? 0 : pskv_key_chunk_elements(spec, round->chunk_number);
    pskv_codec_u32(codec, &round->num_pushes);
    pskv_codec_u32(codec, &round->num_readers);
    pskv_codec_u32(codec, &round->num_held);
    pskv_codec_u32(codec, &round->next_rank);
    pskv_codec_u32(codec, &round->num_ordered);
    round->partial =
        code_buffer(codec, round->partial, count * pskv_dtype_size(pskv_dtype_wide(spec->dtype)));
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++)
        code_seat(codec, partition, &round->seats[rank]);
}

void pskv_snapshot_chunk(pskv_codec *codec, pskv_partition *partition, pskv_stored_key *key,
                         uint32_t number)
{
    uint32_t num_workers = partition->config.num_workers;
    pskv_chunk *chunk = pskv_partition_chunk(partition, key, number);
    /* A restore may have given the backup a value, ahead of the copy. */
    if (codec->reading && chunk->value) {
        partition->counters.stored_bytes -= chunk->value->size + chunk->state.bytes;
        pskv_partition_clear_chunk(partition, chunk);
    }
    if (codec->reading)
        pskv_slice_drop(&chunk->optimizer);
    pskv_codec_slice(codec, &chunk->optimizer);
    pskv_codec_u64(codec, &chunk->version);
    pskv_codec_u32(codec, &chunk->generation);
    pskv_codec_u32(codec, &chunk->skipped_for);
    pskv_codec_bool(codec, &chunk->was_full);
    pskv_codec_u64(codec, &chunk->rounds);
    chunk->applied = code_optional(codec, chunk->applied, num_workers * sizeof *chunk->applied);
    if (!key->spec.table)
        code_dense(codec, partition, &key->spec, chunk,
                   pskv_key_chunk_elements(&key->spec, number));
    else if (chunk->table)
        code_table(codec, num_workers, chunk->table);
    bool open = chunk->open;
    pskv_codec_bool(codec, &open);
    if (open)
        code_round(codec, partition,
                   chunk->open ? chunk->open : pskv_round_open(partition, key, number));
}
