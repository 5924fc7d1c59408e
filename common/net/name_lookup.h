/* Looks a host's name up on a thread of its own, which nothing ever waits for. The thread refers to
 * nothing of its caller's, so the caller is not woken: it asks whether the answer has come. */
#pragma once

#include "common/net/address.h"

/* The other fields may be read once `done` is set. */
typedef struct pskv_name_lookup {
    atomic_bool done;
    pskv_error error; /* PSKV_OK if there are addresses */
    pskv_addresses addresses;
} pskv_name_lookup;

/* For a numeric address it is done at once, without a thread. */
pskv_name_lookup *pskv_name_lookup_start(const char *host);
/* At any time. Accepts NULL. */
void pskv_name_lookup_free(pskv_name_lookup *lookup);
