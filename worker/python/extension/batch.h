/* The keys and buffers of one call, in the form that libpskv takes. All functions need the GIL. */
#pragma once

#include "call.h"

typedef struct pskv_py_batch {
    PyObject *layouts; /* a tuple of pskv._arrays.Layout, which owns the items' names */
    pskv_item *items;
    uint64_t num_items;
    Py_buffer *views; /* keep the items' memory alive and in place */
    size_t num_views;
    pskv_ticket ticket;
    struct pskv_py_batch *next; /* for the owner's list */
} pskv_py_batch;

/* `values` and `outs` are each None, or a tuple as long as `layouts`. An array that is not exactly
 * what its layout describes goes through that layout's `source` or `target` method, which converts
 * or refuses it. The batch is the caller's to free; NULL comes with an exception. */
pskv_py_batch *pskv_py_batch_new(PyObject *layouts, PyObject *values, PyObject *outs);

/* Releases the buffers, which libpskv must have handed back. Does nothing for NULL. */
void pskv_py_batch_free(pskv_py_batch *batch);

/* The sizes of item `index`, of which `shape` has room for PSKV_MAX_DIMS. */
uint32_t pskv_py_batch_shape(const pskv_py_batch *batch, uint64_t index, uint64_t *shape);
