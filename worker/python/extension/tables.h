/* Methods of a store: creating a table, and the calls on its rows that are no push or pull. */
#pragma once

#include "store.h"

PyObject *pskv_py_init_table(PyObject *object, PyObject *args);
PyObject *pskv_py_set_rows(PyObject *object, PyObject *args);
PyObject *pskv_py_delete_rows(PyObject *object, PyObject *args);
PyObject *pskv_py_scan_rows(PyObject *object, PyObject *args);
PyObject *pskv_py_table_stats(PyObject *object, PyObject *args);
