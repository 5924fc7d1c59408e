/* Checkpoint operations, which the coordinator of a save or restore sends to the partitions, and
 * through them to other workers. A partition is sent one at a time. */
#pragma once

#include "worker/lib/core/collective.h"

typedef struct pskv_sent_op {
    pskv_message *unanswered; /* or NULL */
    pskv_call *call;
    uint64_t number, sent_us;
    uint64_t repeat_after_us; /* 0 unless it is for a worker */
} pskv_sent_op;

typedef struct pskv_checkpoint_ops {
    pskv_context *context;
    pskv_calls *calls;
    pskv_links *links;
    const pskv_collectives *collectives;
    pskv_sent_op *partitions;
    size_t num_unanswered;
} pskv_checkpoint_ops;

/* Finishes `call`, which has started, when the operation is answered. */
void pskv_checkpoint_ops_send(pskv_checkpoint_ops *self, pskv_call *call, uint32_t partition,
                              pskv_checkpoint_op checkpoint_op, pskv_slice payload);
void pskv_checkpoint_ops_resend(pskv_checkpoint_ops *self, uint32_t partition);
void pskv_checkpoint_ops_tick(pskv_checkpoint_ops *self, uint32_t partition);
void pskv_checkpoint_ops_take_answer(pskv_checkpoint_ops *self, uint32_t partition,
                                     const pskv_data *data);
/* Answers an operation that another worker has sent for this one's tensors. */
void pskv_checkpoint_ops_serve(pskv_checkpoint_ops *self, uint32_t partition,
                               const pskv_data *request);
void pskv_checkpoint_ops_clear(pskv_checkpoint_ops *self);
