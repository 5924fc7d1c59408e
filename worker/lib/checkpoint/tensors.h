/* The tensors that a worker gives to a save, or wants from a checkpoint. Their list goes by way of
 * the scheduler to the coordinator. Their bytes, taken as one run, stay in the
 * caller's memory, and travel a few blocks at a time by way of the servers. */
#pragma once

#include "common/base/file.h"
#include "common/wire/codec.h"
#include "worker/lib/driver/store.h"

/* ---- In the worker that has them ---- */

/* Start from zeroes, and clear it also after a failure. The spans borrow the caller's memory. */
typedef struct pskv_tensor_list {
    pskv_slice encoded;
    pskv_span *spans;
    size_t count;
    pskv_buffer *copy; /* or NULL */
} pskv_tensor_list;

pskv_status pskv_tensor_list_given(const pskv_store *store, const pskv_save_options *options,
                                   pskv_tensor_list *list, pskv_error *error);
pskv_status pskv_tensor_list_wanted(const pskv_item *items, size_t count, pskv_tensor_list *list,
                                    pskv_error *error);
/* Makes the spans, and their bytes, those of `copy`. */
pskv_status pskv_tensor_list_copy(pskv_tensor_list *list, pskv_error *error);
void pskv_tensor_list_clear(pskv_tensor_list *list);

/* ---- In the coordinator ---- */

/* Reads the next tensor of an encoded list, as the key that it is in a checkpoint. Clear the key's
 * spec afterwards, also on failure. */
pskv_status pskv_tensor_list_next(pskv_codec *codec, pskv_saved_key *key, pskv_error *error);

#define PSKV_STREAM_BLOCK_BYTES ((size_t)2 << 20)
#define PSKV_STREAM_WINDOW 8

/* The blocks on their way to or from one worker, each through another server. Start from zeroes,
 * but for the first two fields. */
typedef struct pskv_stream {
    pskv_store *store;
    uint32_t rank;
    pskv_call *calls[PSKV_STREAM_WINDOW];
    uint64_t num_turns, offset;
} pskv_stream;

/* Each of these fails with PSKV_ERR_NO_KEY if the worker has died. */
/* Appends all `size` bytes of the worker's tensors to `file`. */
pskv_status pskv_stream_fetch(pskv_stream *stream, uint64_t size, pskv_file *file,
                              pskv_error *error);
/* Sends the next block, which it borrows for the call. */
pskv_status pskv_stream_deliver(pskv_stream *stream, pskv_slice block, pskv_error *error);
/* Ends a delivery. Returns `status`, or else its own failure. */
pskv_status pskv_stream_finish(pskv_stream *stream, pskv_status status, pskv_error *error);
