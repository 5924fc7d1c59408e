/* The methods of pskv._core.Store in which all workers meet. */
#pragma once

#include "store.h"

PyObject *pskv_py_barrier(PyObject *object, PyObject *unused);
PyObject *pskv_py_allgather(PyObject *object, PyObject *args);
PyObject *pskv_py_save(PyObject *object, PyObject *args);
PyObject *pskv_py_save_async(PyObject *object, PyObject *args);
PyObject *pskv_py_restore(PyObject *object, PyObject *args);
PyObject *pskv_py_inspect(PyObject *object, PyObject *args);
PyObject *pskv_py_read(PyObject *object, PyObject *args);
