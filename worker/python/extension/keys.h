/* The methods of pskv._core.Store that create keys, describe them and set their optimizers. */
#pragma once

#include "store.h"

PyObject *pskv_py_init(PyObject *object, PyObject *args);
PyObject *pskv_py_key_name(PyObject *object, PyObject *args);
PyObject *pskv_py_describe(PyObject *object, PyObject *args);
PyObject *pskv_py_version(PyObject *object, PyObject *args);
PyObject *pskv_py_wait_version(PyObject *object, PyObject *args);
PyObject *pskv_py_set_optimizer(PyObject *object, PyObject *args);
PyObject *pskv_py_set_lr(PyObject *object, PyObject *args);
