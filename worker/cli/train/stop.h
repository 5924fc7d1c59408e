/* Stopping by agreement. With each step a worker votes on a key, to stop if it has had SIGTERM or
 * SIGINT. In a round all get the same result, and so stop after the same step. */
#pragma once

#include <stdbool.h>

#include "pskv.h"

/* The store borrows the ballot while a vote is in flight. */
typedef struct pskv_ballot {
    pskv_store *store;
    int32_t vote, total;
    pskv_ticket ticket;
    bool is_out;
} pskv_ballot;

/* Creates the key, and catches the signals from then on. */
pskv_status pskv_ballot_open(pskv_store *store, bool in_rounds, pskv_ballot *ballot,
                             pskv_error *error);
pskv_status pskv_ballot_cast(pskv_ballot *ballot, pskv_error *error);
/* Waits for the last vote, if it is in flight. `total` is then above 0 if any worker wants to
 * stop. */
pskv_status pskv_ballot_count(pskv_ballot *ballot, pskv_error *error);

/* The signal that this process has caught, or 0. */
int pskv_stop_signal(void);
/* Makes pskv_stop_signal give a signal that another worker has caught. */
void pskv_stop_adopt(int number);
/* Lets the signals end the process again, at once if one has come. */
void pskv_stop_release(void);
