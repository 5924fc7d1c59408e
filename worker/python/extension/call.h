/* Crossing between Python and libpskv: releasing the GIL, noticing signals, raising failures. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

#include "pskv.h"

/* One call into libpskv that may wait. It lives on the caller's stack. */
typedef struct pskv_py_call {
    PyThreadState *thread;
    bool handles_signals; /* only Python's main thread does */
    bool interrupted;     /* a signal handler raised, and its exception is set */
    struct pskv_py_call *outer;
} pskv_py_call;

/* `begin` releases the GIL, and `end` takes it again. */
void pskv_py_call_begin(pskv_py_call *call, unsigned long main_thread_id);
void pskv_py_call_end(pskv_py_call *call);

/* For pskv_options.interrupted: runs Python's signal handlers, and says whether one raised. */
int pskv_py_call_interrupted(void *context);

/* Whether the calling thread has ever begun a call. */
bool pskv_py_call_thread_has_called(void);

/* Calls the function of pskv._errors with this name on the status and message of `error`. */
PyObject *pskv_py_call_report(const char *function, const pskv_error *error);

/* True for success. Otherwise an exception is set: a signal handler's, or else `error`'s. */
bool pskv_py_call_succeeded(pskv_status status, const pskv_error *error);
