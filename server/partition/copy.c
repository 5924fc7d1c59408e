#include "server/partition/copy.h"

#include <math.h>

#include "common/model/optimizer.h"
#include "server/partition/round.h"

void pskv_partition_code_workers(pskv_codec *codec, pskv_partition *partition)
{
    pskv_codec_u32(codec, &partition->attendance.roster.first_generation);
    pskv_codec_u64(codec, &partition->attendance.roster.number);
    pskv_codec_u32(codec, &partition->restored_in);
    pskv_codec_bool(codec, &partition->account.restoring);
    pskv_codec_u32(codec, &partition->served_as);
    for (uint32_t rank = 0; rank < partition->config->num_workers; rank++) {
        pskv_worker_state *worker = &partition->attendance.workers[rank];
        pskv_codec_u32(codec, &worker->standing.incarnation);
        pskv_codec_u32(codec, &worker->standing.first_generation);
        pskv_codec_u64(codec, &worker->last_sit_out);
        pskv_codec_u64(codec, &worker->last_checkpoint_op);
        pskv_codec_u32(codec, &worker->sat_out);
        pskv_codec_bool(codec, &worker->is_closing);
    }
}

/* A slice that holds an optimizer, or is empty. */
static void code_optimizer(pskv_codec *codec, const pskv_key_spec *spec, pskv_slice *shared)
{
    bool present = shared->size > 0;
    pskv_optimizer optimizer =
        present ? *(const pskv_optimizer *)shared->data : (pskv_optimizer){0};
    pskv_codec_bool(codec, &present);
    if (present)
        pskv_store_code_optimizer(codec, spec, &optimizer);
    if (codec->reading)
        pskv_slice_drop(shared);
    if (codec->reading && present)
        *shared = pskv_slice_of(pskv_optimizer_share(&optimizer));
}

static void code_held(pskv_codec *codec, pskv_partition *partition, pskv_slice *held)
{
    pskv_codec_slice(codec, held);
    if (codec->reading)
        partition->account.held_bytes += held->size;
}

/* Whether the request has the bytes that its store would read. */
static bool is_sound(const pskv_round *round, const pskv_request *request)
{
    const pskv_chunk_store *store = round->chunk->store;
    size_t size = request->bytes.size;
    if (!isfinite(request->weight) || request->weight < 0)
        return false;
    if (request->staged.size > 0 &&
        !(pskv_request_is_coming(request) && store->kind->has_parts &&
          store->kind->accepts(store, PSKV_PIECE_PUSH, request->staged.size)))
        return false;
    if (!store->kind->accepts(store, PSKV_PIECE_PULL, request->query.size))
        return false;
    if (request->state == PSKV_REQUEST_HELD || request->state == PSKV_REQUEST_STAGING)
        return store->kind->accepts(store, PSKV_PIECE_PUSH, size) &&
               (request->state == PSKV_REQUEST_HELD ? size > 0 : store->kind->has_parts);
    bool had_bytes = request->state == PSKV_REQUEST_SUMMED && request->weight > 0 &&
                     !(request->flags & PSKV_PIECE_NONFINITE) &&
                     !store->kind->accepts(store, PSKV_PIECE_PUSH, 0);
    return size == 0 && (!had_bytes || round->partial.owner);
}

static void code_request(pskv_codec *codec, pskv_partition *partition, pskv_round *round,
                         uint32_t rank)
{
    pskv_request *request = &round->requests[rank];
    pskv_request_state state = request->state;
    pskv_codec_enum(codec, &state, PSKV_REQUEST_SUMMED);
    pskv_round_set_state(round, request, state);
    if (state == PSKV_REQUEST_NONE)
        return;
    pskv_codec_u16(codec, &request->flags);
    pskv_codec_bool(codec, &request->is_repeat);
    pskv_codec_u32(codec, &request->serial);
    pskv_codec_u32(codec, &request->deferred_bytes);
    pskv_codec_u64(codec, &request->pushes);
    pskv_codec_double(codec, &request->weight);
    code_held(codec, partition, &request->bytes);
    code_held(codec, partition, &request->query);
    if (state != PSKV_REQUEST_READING)
        code_held(codec, partition, &request->staged);
    if (pskv_request_has_pushed(request))
        code_optimizer(codec, &round->key->spec, &request->optimizer);
    if (!codec->reading)
        return;
    codec->failed |= !is_sound(round, request);
    request->arrived_us = partition->now_us;
    request->reply = NULL;
    round->num_ordered += state == PSKV_REQUEST_HELD && rank < round->next_rank;
}

static void code_round(pskv_codec *codec, pskv_partition *partition, pskv_round *round)
{
    const pskv_chunk_store *store = round->chunk->store;
    pskv_codec_enum(codec, &round->next_rank, partition->config->num_workers);
    code_held(codec, partition, &round->partial);
    codec->failed |= round->partial.owner && !store->kind->accepts_sum(store, round->partial.size);
    for (uint32_t rank = 0; rank < partition->config->num_workers; rank++)
        code_request(codec, partition, round, rank);
    codec->failed |=
        round->key->spec.mode != PSKV_MODE_SYNC && (round->next_rank > 0 || round->partial.owner);
}

static void code_order(pskv_codec *codec, pskv_partition *partition, pskv_stored_key *key,
                       pskv_chunk *chunk)
{
    uint32_t num_workers = partition->config->num_workers;
    key->busy_in = pskv_store_code_array(codec, key->busy_in, num_workers * sizeof *key->busy_in);
    pskv_codec_enum(codec, &key->rule, PSKV_LAST_RULE);
    pskv_codec_double(codec, &key->lr);
    pskv_codec_dropped_rows(codec, &key->inherited);
    code_optimizer(codec, &key->spec, &chunk->optimizer);
    pskv_codec_u64(codec, &chunk->version);
    pskv_codec_u32(codec, &chunk->generation);
    pskv_codec_u32(codec, &chunk->skipped_for);
    pskv_codec_bool(codec, &chunk->was_full);
    pskv_codec_u64(codec, &chunk->rounds);
    chunk->applied = pskv_store_code_array(codec, chunk->applied, num_workers * sizeof(uint64_t));
    chunk->latest =
        pskv_store_code_array(codec, chunk->latest, num_workers * sizeof *chunk->latest);
    bool is_open = chunk->open;
    pskv_codec_bool(codec, &is_open);
    codec->failed |= is_open && !chunk->store->is_ready;
    if (is_open && !codec->failed)
        code_round(codec, partition, pskv_round_open(partition, key, chunk));
}

pskv_chunk *pskv_partition_code_chunk(pskv_codec *codec, pskv_partition *partition,
                                      pskv_stored_key *key, pskv_chunk *chunk, bool *has_more)
{
    pskv_key_spec read = {0};
    uint32_t number = chunk ? chunk->store->chunk : 0;
    bool is_ready = chunk && chunk->store->is_ready;
    pskv_codec_key(codec, key ? &key->spec : &read);
    pskv_codec_u32(codec, &number);
    pskv_codec_bool(codec, &is_ready);
    if (codec->reading) {
        key = codec->failed ? NULL : pskv_keys_add(&partition->keys, &read);
        chunk = pskv_key_chunk(key, number);
        pskv_key_clear(&read);
        codec->failed |= !chunk || !pskv_partition_lacks(partition, chunk);
    }
    if (!chunk)
        return NULL;
    if (is_ready && codec->reading && !codec->failed)
        chunk->store->kind->take_copy(chunk->store, codec);
    *has_more =
        is_ready && !codec->reading && pskv_copying_step(&partition->copying, chunk->store, codec);
    pskv_codec_bool(codec, has_more);
    if (!*has_more && !codec->failed)
        code_order(codec, partition, key, chunk);
    return codec->failed ? NULL : chunk;
}
