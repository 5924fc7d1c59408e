/* What a worker that calls save gives to the coordinator, which may be in a barrier and
 * so know nothing of the call. */
#pragma once

#include "common/base/file.h"
#include "worker/lib/driver/store.h"

/* Called without the store's lock. NULL when memory is refused. */
pskv_buffer *pskv_save_request_pack(pskv_store *store, const char *directory,
                                    const pskv_save_options *options, bool is_async,
                                    pskv_slice tensors);

typedef struct pskv_save_request {
    pskv_path directory;
    uint32_t keep;
    bool is_full, is_async;
    pskv_bytes unsent_rules;               /* as pskv_rules_unsent writes them */
    pskv_bytes tensors;                    /* as tensors.h encodes their list */
    char required[PSKV_MAX_KEY_BYTES + 1]; /* empty if no tensor is */
    pskv_bytes state;
} pskv_save_request;

/* The result borrows from `packed`. False if that is malformed. */
bool pskv_save_request_unpack(pskv_bytes packed, pskv_save_request *request);
