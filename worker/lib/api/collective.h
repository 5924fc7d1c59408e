/* Taking part in a collective, for the public calls. */
#pragma once

#include "worker/lib/checkpoint/coordinator.h"
#include "worker/lib/checkpoint/tensors.h"

typedef struct pskv_meeting {
    pskv_collective kind;
    pskv_bytes own; /* for an allgather or a save */
    const char *directory;
    pskv_save_options save;
    bool is_async;
    pskv_call *background; /* the result of a save that goes on, which is the caller's */
    pskv_restore_options restore;
    pskv_reading_only *reading; /* or NULL */
    pskv_tensor_list tensors;   /* that a save gives, or a read wants */
    bool inspects;              /* a read that wants no tensors, but what the checkpoint holds */
    bool wants_states;          /* of a restore */
    pskv_bytes *all;            /* the result of an allgather, a read or a restore */
    size_t count;
} pskv_meeting;

/* Call it without the store's lock. */
pskv_status pskv_meet(pskv_store *store, pskv_meeting *what, pskv_error *error);
