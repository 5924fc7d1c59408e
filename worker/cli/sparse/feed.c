#include "worker/cli/sparse/feed.h"

#include "common/memory.h"

static pskv_status request_next(pskv_feed *feed, pskv_error *error)
{
    pskv_portion *portion = &feed->portions[feed->next];
    const pskv_held_batch *held = &portion->held;
    pskv_status status = pskv_input_read(feed->input, feed->batch_rows, &portion->held, error);
    if (status != PSKV_OK || !held->batch.count)
        return status;
    status =
        pskv_pile_reserve(&portion->rows, held->num_indices * feed->dim * sizeof(float), error);
    if (status != PSKV_OK)
        return status;
    pskv_row_item item = {.key = PSKV_FEATURES_KEY,
                          .dtype = PSKV_FLOAT32,
                          .dim = feed->dim,
                          .count = held->num_indices,
                          .ids = held->batch.indices,
                          .out = portion->rows.data};
    pskv_call_options options = PSKV_CALL_OPTIONS_INIT;
    options.no_create = !feed->creates_rows;
    return pskv_pull_rows_async(feed->store, &item, 1, &options, &portion->ticket, error);
}

pskv_status pskv_feed_start(pskv_feed *feed, pskv_input *input, const pskv_shard_options *shard,
                            bool creates_rows, pskv_error *error)
{
    feed->input = input;
    feed->creates_rows = creates_rows;
    pskv_status status = pskv_reader_restart(input->reader, shard, error);
    return status == PSKV_OK ? request_next(feed, error) : status;
}

pskv_status pskv_feed_take(pskv_feed *feed, const pskv_portion **portion, pskv_error *error)
{
    const pskv_portion *taken = &feed->portions[feed->next];
    *portion = NULL;
    if (!taken->held.batch.count)
        return PSKV_OK;
    feed->next = !feed->next;
    pskv_status status = request_next(feed, error);
    if (status == PSKV_OK)
        status = pskv_wait(feed->store, taken->ticket, -1, error);
    if (status == PSKV_OK)
        *portion = taken;
    return status;
}

void pskv_feed_free(pskv_feed *feed)
{
    for (size_t i = 0; i < PSKV_COUNT(feed->portions); i++) {
        pskv_held_batch_free(&feed->portions[i].held);
        pskv_pile_free(&feed->portions[i].rows);
    }
}
