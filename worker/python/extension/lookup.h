/* pskv._core.Lookup and pskv._core.Gradient, which own the objects of pskv_lookup.h. */
#pragma once

#include "store.h"

extern PyTypeObject pskv_py_lookup_type, pskv_py_gradient_type;

/* The store's method `look_up`: pskv_lookup_create. */
PyObject *pskv_py_look_up(PyObject *store, PyObject *features);
/* pskv_exchange_rows_async on the arguments of the store's method `exchange_rows`. False comes with
 * an exception. */
bool pskv_py_exchange_rows(pskv_py_store *store, PyObject *args, pskv_ticket *ticket);
