/* The thread on which a coordinator finishes a save. Call these without the store's lock. */
#pragma once

#include "worker/lib/checkpoint/coordinator.h"

/* Takes over the run, and tells the scheduler how it ends. With no thread to be had, it finishes
 * the run before it returns. */
void pskv_background_start(pskv_store *store, struct pskv_save_run *run);
/* Waits for the thread, if there is one. */
void pskv_background_join(pskv_store *store);
