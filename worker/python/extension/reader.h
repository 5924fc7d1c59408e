/* pskv_data.h for Python: pskv._core.Reader, and the functions `shard` and `hash_ids`. */
#pragma once

#include "call.h"

extern PyTypeObject pskv_py_reader_type;

PyObject *pskv_py_shard(PyObject *module, PyObject *args);
PyObject *pskv_py_hash_ids(PyObject *module, PyObject *args);
