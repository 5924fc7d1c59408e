#include "worker/cli/train/sparse/feed.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static size_t next_rows_bytes(const pskv_feed *feed)
{
    size_t count = pskv_feed_has_more(feed) ? feed->batches[feed->next].held.num_indices : 0;
    return count * feed->dim * sizeof(float);
}

static pskv_status read_next(pskv_feed *feed, pskv_error *error)
{
    pskv_feed_batch *fed = &feed->batches[feed->next];
    pskv_status status =
        feed->keeps_place ? pskv_reader_save(feed->input->reader, &feed->place, error) : PSKV_OK;
    if (status == PSKV_OK)
        status = pskv_input_read(feed->input, feed->batch_rows, &fed->held, error);
    pskv_lookup_free(fed->lookup);
    fed->lookup = NULL;
    if (status != PSKV_OK || !fed->held.batch.count)
        return status;
    pskv_feature feature = {PSKV_FEATURES_KEY, fed->held.num_indices, fed->held.batch.indices,
                            .no_create = !feed->creates_rows};
    status = pskv_lookup_create(feed->store, &feature, 1, &fed->lookup, error);
    return status != PSKV_OK ? status
                             : pskv_byte_vector_reserve(&fed->rows, next_rows_bytes(feed), error);
}

static pskv_status request_next(pskv_feed *feed, pskv_error *error)
{
    pskv_feed_batch *fed = &feed->batches[feed->next];
    pskv_status status = read_next(feed, error);
    if (status != PSKV_OK || !fed->lookup)
        return status;
    status =
        pskv_exchange_rows_async(feed->store, NULL, 0, &fed->lookup, 1, NULL, &fed->ticket, error);
    fed->in_flight = status == PSKV_OK;
    return status;
}

static pskv_status await(const pskv_feed *feed, pskv_feed_batch *fed, pskv_error *error)
{
    if (!fed->in_flight)
        return PSKV_OK;
    fed->in_flight = false;
    pskv_status status = pskv_wait(feed->store, fed->ticket, -1, error);
    pskv_bags each = {.count = fed->held.num_indices, .out = fed->rows.data};
    return status == PSKV_OK ? pskv_lookup_pool(fed->lookup, &each, error) : status;
}

pskv_status pskv_feed_start(pskv_feed *feed, pskv_input *input, const pskv_shard_options *shard,
                            bool creates_rows, pskv_error *error)
{
    feed->input = input;
    feed->creates_rows = creates_rows;
    pskv_status status = pskv_reader_restart(input->reader, shard, error);
    return status == PSKV_OK ? request_next(feed, error) : status;
}

pskv_status pskv_feed_take(pskv_feed *feed, const pskv_feed_batch **fed, pskv_error *error)
{
    pskv_feed_batch *taken = &feed->batches[feed->next];
    *fed = NULL;
    if (!taken->held.batch.count)
        return PSKV_OK;
    feed->next = !feed->next;
    pskv_status status = request_next(feed, error);
    if (status == PSKV_OK)
        status = await(feed, taken, error);
    if (status == PSKV_OK)
        *fed = taken;
    return status;
}

pskv_status pskv_feed_wait(pskv_feed *feed, pskv_error *error)
{
    return await(feed, &feed->batches[feed->next], error);
}

pskv_status pskv_feed_pack(const pskv_feed *feed, pskv_byte_vector *state, pskv_error *error)
{
    pskv_status status = pskv_byte_vector_add(state, &feed->place, sizeof feed->place, error);
    if (status != PSKV_OK || next_rows_bytes(feed) == 0)
        return status;
    return pskv_byte_vector_add(state, feed->batches[feed->next].rows.data, next_rows_bytes(feed),
                                error);
}

pskv_status pskv_feed_unpack(pskv_feed *feed, pskv_input *input, const pskv_shard_options *shard,
                             pskv_bytes state, pskv_error *error)
{
    feed->input = input;
    feed->creates_rows = true;
    memcpy(&feed->place, state.data, PSKV_MIN(state.size, sizeof feed->place));
    pskv_status status = pskv_reader_restart(input->reader, shard, error);
    if (status == PSKV_OK)
        status = pskv_reader_restore(input->reader, &feed->place, NULL, error);
    if (status == PSKV_OK)
        status = read_next(feed, error);
    if (status == PSKV_OK && state.size != sizeof feed->place + next_rows_bytes(feed))
        return pskv_fail(error, PSKV_ERR_MISMATCH, "it read other features from the data");
    if (status == PSKV_OK && next_rows_bytes(feed) > 0)
        memcpy(feed->batches[feed->next].rows.data, (const char *)state.data + sizeof feed->place,
               next_rows_bytes(feed));
    return status;
}

void pskv_feed_free(pskv_feed *feed)
{
    for (size_t i = 0; i < PSKV_COUNT(feed->batches); i++) {
        pskv_held_batch_free(&feed->batches[i].held);
        pskv_lookup_free(feed->batches[i].lookup);
        pskv_byte_vector_free(&feed->batches[i].rows);
    }
}
