/* The caller's own tensors in a save or a read, which the coordinator fetches or
 * fills block by block. The caller waits in the collective meanwhile, so they do not change. */
#pragma once

#include "worker/lib/core/call.h"

/* Does a fetch or a fill on the tensors of `call`, which is the current collective or NULL. After a
 * fetch, the caller drops `bytes`. */
pskv_status pskv_spans_serve(const pskv_call *call, const pskv_checkpoint_op *checkpoint_op,
                             pskv_slice payload, pskv_slice *bytes);
