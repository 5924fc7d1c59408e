/* pskv_data.h for Python: pskv._core.Reader, and the function `shard`. */
#pragma once

#include "call.h"

extern PyTypeObject pskv_py_reader_type;

PyObject *pskv_py_shard(PyObject *module, PyObject *args);
