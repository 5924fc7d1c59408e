/* Batches of a shard together with their rows of the table. The next batch's rows are on their way
 * while the caller works on this one's. Requests on a key run in order, so those rows include the
 * pushes made before this batch was taken, and never the push for this batch. */
#pragma once

#include "worker/cli/train/sparse/input.h"

#define PSKV_FEATURES_KEY "features"
#define PSKV_BIAS_KEY "bias"

typedef struct pskv_feed_batch {
    pskv_held_batch held;
    pskv_lookup *lookup;   /* of its indices */
    pskv_byte_vector rows; /* one for each of them */
    pskv_ticket ticket;
    bool in_flight;
} pskv_feed_batch;

/* Set the first three fields, and leave the others zero. The feed owns only its batches. */
typedef struct pskv_feed {
    pskv_store *store;
    uint32_t dim;
    uint64_t batch_rows;
    pskv_input *input;
    bool creates_rows;
    pskv_feed_batch batches[2];
    size_t next;
    bool keeps_place;           /* set it for pskv_feed_pack */
    pskv_reader_position place; /* the reader's, before the next batch */
} pskv_feed;

/* Begins a pass, which must be taken to its end before another. */
pskv_status pskv_feed_start(pskv_feed *feed, pskv_input *input, const pskv_shard_options *shard,
                            bool creates_rows, pskv_error *error);
/* `*fed` lasts until the next call, and is NULL at the end of the shard. */
pskv_status pskv_feed_take(pskv_feed *feed, const pskv_feed_batch **fed, pskv_error *error);
static inline bool pskv_feed_has_more(const pskv_feed *feed)
{
    return feed->batches[feed->next].held.batch.count > 0;
}
/* Waits for the next batch's rows, so that no request is in flight. */
pskv_status pskv_feed_wait(pskv_feed *feed, pskv_error *error);
/* After pskv_feed_wait: appends the reader's place and the next batch's rows. A resume cannot pull
 * those rows again, since later pushes have changed them. */
pskv_status pskv_feed_pack(const pskv_feed *feed, pskv_byte_vector *state, pskv_error *error);
/* Goes on with the training pass that was packed. */
pskv_status pskv_feed_unpack(pskv_feed *feed, pskv_input *input, const pskv_shard_options *shard,
                             pskv_bytes state, pskv_error *error);
void pskv_feed_free(pskv_feed *feed);
