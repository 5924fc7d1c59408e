/* What an op on a table pushes and pulls, and how that goes in parts.
 *
 * A chunk with many rows takes them in parts, one after another. The last part of a push carries
 * the first of the op's pull. Every chunk gets a piece of every push, so that its round can end;
 * a pull leaves out those that have none of its rows. */
#pragma once

#include "common/wire/command.h"
#include "worker/lib/core/call.h"
#include "worker/lib/rows/gradient.h"

/* Everything in it is borrowed from the op. */
typedef struct pskv_row_part {
    uint32_t number;
    uint16_t flags; /* of its piece; none if the chunk gets no piece */
    bool is_last;
    uint32_t num_records;
    pskv_slice records;
    uint32_t first_place, num_places; /* that it pulls */
} pskv_row_part;

struct pskv_row_batch {
    /* The caller's, until the op is loaded: ids for its values or its out, or else gradients. */
    const uint64_t *ids; /* NULL stands for 0, 1, 2 and so on */
    size_t num_ids;
    pskv_dtype dtype; /* of those values, or that out */
    const pskv_gradient_item *items;
    size_t num_items;

    /* Both are owned, and either may be NULL. */
    pskv_gradient *gradient;
    pskv_lookup *lookup;
    const pskv_lookup_table *table; /* of the lookup */
    uint32_t *first_use;            /* with `out`: for each place, the first row that has it */

    /* Of a command, whose bytes are the gradient's records. */
    pskv_command command;
    pskv_slice *answers; /* by chunk, if it reads; owned */
    uint32_t restored_in;

    uint32_t num_chunks, num_parts;
    pskv_row_part parts[]; /* each chunk's current one */
};

pskv_row_batch *pskv_row_batch_new(const pskv_key_spec *spec);
/* Accepts NULL. */
void pskv_row_batch_free(pskv_row_batch *row_batch);

/* Makes the lookup and the gradients of a call whose ops have the caller's ids. */
pskv_status pskv_row_batches_load(pskv_call *call, pskv_error *error);
/* Sets every chunk to its first part. Call it once the op's flags are final. */
void pskv_row_batch_rewind(pskv_op *op);

/* The ids that a part pulls. */
pskv_slice pskv_row_batch_query(const pskv_row_batch *row_batch, const pskv_row_part *part);
/* Where in the lookup's rows its answer belongs; empty if the op has an `out`. */
pskv_slice pskv_row_batch_room(const pskv_op *op, const pskv_row_part *part);
/* Borrows a part's rows, which are empty if it has none or they are in their room, and moves on.
 * Returns whether that was the chunk's last. */
bool pskv_row_batch_take_answer(pskv_op *op, uint32_t chunk, pskv_slice rows);
void pskv_row_batch_finish(const pskv_op *op);
