/* The public calls that push and pull, and their tickets. */
#pragma once

#include "worker/lib/driver/store.h"

/* Frees the tickets of a store that has stopped. */
void pskv_tickets_clear(pskv_store *store);
