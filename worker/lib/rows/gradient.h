/* A table's gradient, as it is pushed: for each chunk, a record for each distinct id. */
#pragma once

#include "worker/lib/rows/lookup.h"

typedef struct pskv_chunk_records {
    uint8_t *data;
    uint32_t count;
} pskv_chunk_records;

struct pskv_gradient {
    const pskv_key_spec *spec;
    pskv_row_context context;
    /* The gradients of one lookup share it. Their records lie in the order in which they are sent,
     * by partition and then by table, so that a message is one run of it. NULL once it is spent. */
    pskv_buffer *buffer;
    size_t record_bytes;
    double largest; /* no element has a greater magnitude; infinity if one is not finite */
    pskv_chunk_records chunks[];
};

/* With no records yet. */
pskv_gradient *pskv_gradient_new(const pskv_key_spec *spec, const pskv_row_context *context,
                                 size_t record_bytes);
/* pskv_lookup_differentiate, for a source of each feature, in the wide dtype. Unless they
 * `are_gradients`, the rows are values to store, and so are not scaled for float16. */
pskv_status pskv_gradients_new(const pskv_lookup *lookup, const pskv_bag_source *sources,
                               bool are_gradients, pskv_gradient **gradients, pskv_error *error);
/* The scaled sum of the items' gradients, which are of one table and are spent by this. `*sum` is
 * NULL if there are none. */
pskv_status pskv_gradients_take_sum(const pskv_gradient_item *items, size_t count,
                                    pskv_gradient **sum, pskv_error *error);
/* Of its records. Accepts NULL. */
uint64_t pskv_gradient_bytes(const pskv_gradient *gradient);
