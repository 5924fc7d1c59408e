/* Python arguments as libpskv's types. Failure comes with an exception. */
#pragma once

#include "call.h"

/* A tuple of str or bytes as a NULL-terminated array. The strings stay the tuple's; the array is
 * the caller's to release with PyMem_Free. */
const char **pskv_py_strings(PyObject *tuple);

/* An "O&" converter from None, or (rule, {field: number}), to a pskv_optimizer. */
int pskv_py_optimizer(PyObject *object, void *optimizer);

/* An "O&" converter from an int to a uint64_t. */
int pskv_py_uint64(PyObject *object, void *number);

/* Makes a new tuple of int. */
PyObject *pskv_py_integers(const int64_t *numbers, int64_t count);
