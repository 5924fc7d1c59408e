/* A store's tickets. Call these with its lock held, or once nothing else uses it. */
#pragma once

#include "worker/lib/driver/store.h"

struct pskv_tickets *pskv_tickets_new(void);
/* Releases their calls, once the store has stopped. */
void pskv_tickets_free(pskv_store *store);
/* Refuses another ticket if too many are unspent. */
pskv_status pskv_tickets_check_room(pskv_store *store, pskv_error *error);
/* Takes over a call that has been submitted. With NULL, the ticket is done. */
pskv_ticket pskv_tickets_add(pskv_store *store, pskv_call *call);
