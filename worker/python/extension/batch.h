/* The keys and buffers of one call, in the form that libpskv takes. All functions need the GIL. */
#pragma once

#include "call.h"

typedef struct pskv_py_batch {
    PyObject *layouts; /* a tuple of pskv._arrays.Layout, which owns the items' names */
    pskv_item *items;
    pskv_row_item *tables; /* the same items, once they have ids; else NULL */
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

/* Makes the items rows of tables, whose last axis is a row. `ids` is a tuple with a contiguous
 * uint64 array for each, or None for 0, 1, 2 and so on. False comes with an exception. */
bool pskv_py_batch_add_ids(pskv_py_batch *batch, PyObject *ids);

/* Releases the buffers, which libpskv must have handed back. */
void pskv_py_batch_release_buffers(pskv_py_batch *batch);
/* Also releases any buffers that are left. Does nothing for NULL. */
void pskv_py_batch_free(pskv_py_batch *batch);

/* The sizes of item `index`, of which `shape` has room for PSKV_MAX_DIMS. */
uint32_t pskv_py_batch_shape(const pskv_py_batch *batch, uint64_t index, uint64_t *shape);
/* The items with their shapes, to release with PyMem_Free. NULL comes with an exception. */
pskv_tensor *pskv_py_batch_tensors(const pskv_py_batch *batch);
