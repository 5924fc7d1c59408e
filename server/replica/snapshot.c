#include "server/replica/snapshot.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"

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

void pskv_snapshot_optimizer(pskv_codec *codec, const pskv_key_spec *spec,
                             pskv_optimizer *optimizer)
{
    pskv_codec_optimizer(codec, optimizer);
    if (codec->reading)
        codec->failed |= pskv_optimizer_import(optimizer, optimizer, NULL) != PSKV_OK ||
                         pskv_key_check_rule(spec, optimizer, NULL) != PSKV_OK;
}

/* A slice that holds an optimizer, or is empty. */
static void code_shared_optimizer(pskv_codec *codec, const pskv_key_spec *spec, pskv_slice *shared)
{
    bool present = shared->size > 0;
    pskv_optimizer optimizer =
        present ? *(const pskv_optimizer *)shared->data : (pskv_optimizer){0};
    pskv_codec_bool(codec, &present);
    if (present)
        pskv_snapshot_optimizer(codec, spec, &optimizer);
    if (codec->reading)
        pskv_slice_drop(shared);
    if (codec->reading && present)
        *shared = pskv_slice_of(pskv_optimizer_share(&optimizer));
}

void pskv_snapshot_workers(pskv_codec *codec, pskv_partition *partition)
{
    pskv_codec_u32(codec, &partition->first_generation);
    pskv_codec_u64(codec, &partition->roster);
    pskv_codec_u32(codec, &partition->restored_in);
    pskv_codec_bool(codec, &partition->restoring);
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
        pskv_worker_state *worker = &partition->workers[rank];
        pskv_codec_u32(codec, &worker->standing.incarnation);
        pskv_codec_u32(codec, &worker->standing.first_generation);
        pskv_codec_u64(codec, &worker->last_sit_out);
        pskv_codec_u32(codec, &worker->sat_out);
        pskv_codec_bool(codec, &worker->closing);
        pskv_codec_u64(codec, &worker->last_checkpoint_op);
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
    chunk->value = code_buffer(codec, chunk->value, count * pskv_dtype_size(spec->dtype));
    pskv_codec_enum(codec, &state->rule, PSKV_LAST_RULE);
    pskv_codec_u64(codec, &state->steps);
    state->master = code_optional(codec, state->master, wide_bytes);
    size_t arrays = state->master != NULL;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        state->slots[slot] = code_optional(codec, state->slots[slot], wide_bytes);
        arrays += state->slots[slot] != NULL;
    }
    if (!codec->reading)
        return;
    codec->failed |= state->master && pskv_dtype_wide(spec->dtype) == spec->dtype;
    state->bytes = arrays * wide_bytes;
    if (chunk->value)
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
        codec->failed |=
            codec->reading &&
            table->staged[rank].bytes.size % pskv_key_record_bytes(table->rows->spec) != 0;
    }
}

/* Whether the seat has the bytes that a task on it would read. */
static bool is_sound_seat(const pskv_round *round, const pskv_seat *seat)
{
    const pskv_key_spec *spec = &round->key->spec;
    size_t size = seat->bytes.size;
    if (!isfinite(seat->weight) || seat->weight < 0)
        return false;
    if (seat->state == PSKV_SEAT_READING)
        return size == 0 || (spec->table && size % sizeof(uint64_t) == 0);
    if (seat->state == PSKV_SEAT_HELD)
        return size > 0 && (spec->table ? size % pskv_key_record_bytes(spec) == 0
                                        : size == pskv_key_push_bytes(spec, round->chunk_number));
    bool had_bytes = seat->weight > 0 && !(seat->flags & PSKV_PIECE_NONFINITE) && spec->count > 0;
    return seat->state == PSKV_SEAT_SUMMED && size == 0 &&
           (spec->table || !had_bytes || round->partial);
}

static void code_seat(pskv_codec *codec, pskv_partition *partition, pskv_round *round,
                      uint32_t rank)
{
    pskv_seat *seat = &round->seats[rank];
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
    if (seat->state != PSKV_SEAT_READING)
        code_shared_optimizer(codec, &round->key->spec, &seat->optimizer);
    if (!codec->reading)
        return;
    codec->failed |= !is_sound_seat(round, seat);
    seat->receipted = true; /* a worker that lacks its receipt asks again */
    partition->counters.held_bytes += seat->bytes.size;
    bool held = seat->state == PSKV_SEAT_HELD;
    round->num_pushes += seat->state != PSKV_SEAT_READING;
    round->num_readers += seat->state == PSKV_SEAT_READING;
    round->num_held += held;
    round->num_ordered +=
        held && rank < round->next_rank && round->key->spec.mode == PSKV_MODE_SYNC;
}

static void code_round(pskv_codec *codec, pskv_partition *partition, pskv_round *round)
{
    const pskv_key_spec *spec = &round->key->spec;
    pskv_codec_enum(codec, &round->next_rank, partition->config.num_workers);
    if (!spec->table && spec->mode == PSKV_MODE_SYNC)
        round->partial = code_buffer(codec, round->partial,
                                     pskv_key_chunk_elements(spec, round->chunk_number) *
                                         pskv_dtype_size(pskv_dtype_wide(spec->dtype)));
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++)
        code_seat(codec, partition, round, rank);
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
    code_shared_optimizer(codec, &key->spec, &chunk->optimizer);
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
    codec->failed |= open && !chunk->value && !chunk->table;
    if (open && !codec->failed)
        code_round(codec, partition,
                   chunk->open ? chunk->open : pskv_round_open(partition, key, number));
}
