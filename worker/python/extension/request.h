/* Pushes and pulls, and pskv._core.Request, which holds the buffers of one that is in flight.
 *
 * Ownership passes in C alone: between two lines of Python, a KeyboardInterrupt could free memory
 * that libpskv is still using. A request that is dropped hands its buffers to the store. */
#pragma once

#include "store.h"

extern PyTypeObject pskv_py_request_type;

/* The store's methods `exchange`, `exchange_async` and `exchange_rows`. */
PyObject *pskv_py_request_run(PyObject *store, PyObject *args);
PyObject *pskv_py_request_start(PyObject *store, PyObject *args);
PyObject *pskv_py_request_start_rows(PyObject *store, PyObject *args);

/* Frees dropped requests that have finished, at a cost that does not grow with the number of
 * those that have not. False comes with an exception. */
bool pskv_py_request_sweep(pskv_py_store *store);

/* Frees all dropped requests, after pskv_free. */
void pskv_py_request_free_dropped(pskv_py_store *store);
/* Takes over the ticket of a save. */
PyObject *pskv_py_request_of_save(pskv_py_store *store, pskv_ticket ticket);
