/* A pskv_store as a Python object: its fields, and what all its methods share. */
#pragma once

#include <sys/types.h>

#include "batch.h"

typedef struct pskv_py_store {
    PyObject ob_base;
    pskv_store *store;
    pid_t pid; /* of the process that opened it */
    unsigned long main_thread_id;
    bool ended;                            /* closed, aborted, or seen to have failed */
    pskv_py_batch *dropped, *dropped_last; /* owned: requests that nobody will wait for */
    pskv_py_batch *before_abort;           /* owned: a list of what to pushpull before an abort */
    struct pskv_py_store *next_kept;       /* for exit.c */
} pskv_py_store;

/* Sets `ended`, so that the exit leaves the store alone. */
void pskv_py_store_mark_ended(pskv_py_store *self);

/* pskv_py_call_succeeded, which also notes when the store has ended. */
bool pskv_py_store_succeeded(pskv_py_store *self, pskv_status status, const pskv_error *error);
/* pskv_abort, after the pushes that were left for that case. It needs no GIL. */
void pskv_py_store_abort(const pskv_py_store *self, const char *reason);
/* Ends `call`, and gives None or an exception. */
PyObject *pskv_py_store_finish(pskv_py_store *self, pskv_py_call *call, pskv_status status,
                               const pskv_error *error);
