/* Pushes to compressed keys. A key's residual holds what earlier codes did not carry. A chunk is
 * coded when it first leaves, so coding overlaps sending and follows the order of the key's ops. */
#pragma once

#include "worker/lib/core/call.h"

pskv_status pskv_feedback_prepare(pskv_op *op, pskv_error *error);
/* Borrowed. Only the first call for a chunk codes it, and changes the residual. */
pskv_slice pskv_feedback_codes(const pskv_op *op, uint32_t chunk);
/* Starts to bring what a small op's codes are made of into the cache. */
void pskv_feedback_prefetch(const pskv_op *op);
void pskv_feedback_adopt_restored(pskv_known_key *key);
/* Reads or adds to a block of a residual, for the coordinator of a checkpoint, whose request comes
 * through the scheduler. All workers have arrived by then, so no push changes a residual. */
void pskv_feedback_serve(pskv_known_keys *keys, pskv_context *context, uint32_t num_partitions,
                         pskv_control *request);
/* From the first to the second, that reads the residuals as they were, for a save that goes on. */
void pskv_feedback_pin(pskv_known_keys *keys, pskv_context *context);
void pskv_feedback_unpin(pskv_known_keys *keys);
