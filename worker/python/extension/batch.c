#include "batch.h"

#include <string.h>

#define VIEWS_PER_ITEM 3 /* the value, out and the ids */

/* The fields of pskv._arrays.Layout. */
enum {
    LAYOUT_NAME,
    LAYOUT_DTYPE_CODE,
    LAYOUT_SHAPE,
    LAYOUT_DTYPE,
    LAYOUT_IS_TABLE,
    NUM_LAYOUT_FIELDS
};

static const size_t element_bytes[] = {
    [PSKV_FLOAT32] = 4,  [PSKV_FLOAT64] = 8, [PSKV_FLOAT16] = 2,
    [PSKV_BFLOAT16] = 2, [PSKV_INT32] = 4,   [PSKV_INT64] = 8,
};

static bool refuse_layout(void)
{
    PyErr_SetString(PyExc_TypeError, "expected a Layout");
    return false;
}

static bool read_layout(PyObject *layout, pskv_item *item)
{
    if (!PyTuple_Check(layout) || PyTuple_GET_SIZE(layout) != NUM_LAYOUT_FIELDS)
        return refuse_layout();
    PyObject *shape = PyTuple_GET_ITEM(layout, LAYOUT_SHAPE);
    long dtype = PyLong_AsLong(PyTuple_GET_ITEM(layout, LAYOUT_DTYPE_CODE));
    if (dtype < PSKV_FLOAT32 || dtype > PSKV_INT64 || !PyTuple_Check(shape) ||
        PyTuple_GET_SIZE(shape) > PSKV_MAX_DIMS)
        return refuse_layout();
    item->key = PyUnicode_AsUTF8(PyTuple_GET_ITEM(layout, LAYOUT_NAME));
    item->dtype = (pskv_dtype)dtype;
    item->count = 1;
    for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(shape); axis++)
        item->count *= PyLong_AsSize_t(PyTuple_GET_ITEM(shape, axis));
    return !PyErr_Occurred();
}

/* Compares dtypes, because the buffer protocol's format is slower to get and cannot say
 * bfloat16. */
static bool is_ndarray_of(PyObject *array, PyObject *dtype)
{
    static PyObject *attribute;
    /* A subclass can mean something other than its bytes, as a masked array does. */
    if (dtype == Py_None || strcmp(Py_TYPE(array)->tp_name, "numpy.ndarray") != 0)
        return false;
    if (!attribute)
        attribute = PyUnicode_InternFromString("dtype");
    PyObject *actual = attribute ? PyObject_GetAttr(array, attribute) : NULL;
    bool equal = actual && PyObject_RichCompareBool(actual, dtype, Py_EQ) == 1;
    Py_XDECREF(actual);
    return equal;
}

static bool has_shape(const Py_buffer *view, PyObject *shape)
{
    if (view->ndim != PyTuple_GET_SIZE(shape))
        return false;
    for (int axis = 0; axis < view->ndim; axis++)
        if (view->shape[axis] != PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)))
            return false;
    return true;
}

/* Borrows an array that needs no conversion. This usual case is in C so that a call with a thousand
 * keys is cheap. */
static bool borrow_as_is(PyObject *array, PyObject *layout, const pskv_item *item, bool writes,
                         Py_buffer *view)
{
    if (!is_ndarray_of(array, PyTuple_GET_ITEM(layout, LAYOUT_DTYPE)) ||
        PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | (writes ? PyBUF_WRITABLE : 0)) < 0) {
        PyErr_Clear();
        return false;
    }
    bool aligned = ((uintptr_t)view->buf & (element_bytes[item->dtype] - 1)) == 0;
    if (aligned && has_shape(view, PyTuple_GET_ITEM(layout, LAYOUT_SHAPE)))
        return true;
    PyBuffer_Release(view);
    return false;
}

static bool borrow_converted(PyObject *array, PyObject *layout, const pskv_item *item, bool writes,
                             Py_buffer *view)
{
    PyObject *bytes = PyObject_CallMethod(layout, writes ? "target" : "source", "(O)", array);
    if (!bytes)
        return false;
    int result = PyObject_GetBuffer(bytes, view, writes ? PyBUF_WRITABLE : PyBUF_SIMPLE);
    Py_DECREF(bytes);
    if (result < 0)
        return false;
    if ((uint64_t)view->len == item->count * element_bytes[item->dtype])
        return true;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "a converted array has the wrong size");
    return false;
}

static Py_buffer *borrow(pskv_py_batch *batch, PyObject *arrays, Py_ssize_t index, bool writes)
{
    PyObject *array = PyTuple_GET_ITEM(arrays, index);
    PyObject *layout = PyTuple_GET_ITEM(batch->layouts, index);
    const pskv_item *item = &batch->items[index];
    Py_buffer *view = &batch->views[batch->num_views];
    if (!borrow_as_is(array, layout, item, writes, view) &&
        !borrow_converted(array, layout, item, writes, view))
        return NULL;
    batch->num_views++;
    return view;
}

/* Refuses an `out` that partly overlaps the value. Chunks come back in any order, so they would
 * overwrite values that are not yet sent. */
static bool check_overlap(const pskv_item *item, size_t bytes)
{
    uintptr_t value = (uintptr_t)item->value;
    uintptr_t out = (uintptr_t)item->out;
    if (!value || value == out || value + bytes <= out || out + bytes <= value)
        return true;
    pskv_error error = {.status = PSKV_ERR_ARGUMENT};
    snprintf(error.message, sizeof error.message,
             "key \"%s\": out overlaps part of the value: pass the same array, or a separate one",
             item->key);
    return pskv_py_call_succeeded(error.status, &error);
}

static bool fill_item(pskv_py_batch *batch, Py_ssize_t index, PyObject *values, PyObject *outs)
{
    pskv_item *item = &batch->items[index];
    if (!read_layout(PyTuple_GET_ITEM(batch->layouts, index), item))
        return false;
    if (values != Py_None) {
        Py_buffer *view = borrow(batch, values, index, false);
        if (!view)
            return false;
        item->value = view->buf;
    }
    if (outs == Py_None)
        return true;
    Py_buffer *view = borrow(batch, outs, index, true);
    if (!view)
        return false;
    item->out = view->buf;
    return check_overlap(item, (size_t)view->len);
}

static bool is_none_or_tuple_of(PyObject *object, Py_ssize_t count)
{
    return object == Py_None || (PyTuple_Check(object) && PyTuple_GET_SIZE(object) == count);
}

pskv_py_batch *pskv_py_batch_new(PyObject *layouts, PyObject *values, PyObject *outs)
{
    Py_ssize_t count = PyTuple_Size(layouts);
    if (count < 0 || !is_none_or_tuple_of(values, count) || !is_none_or_tuple_of(outs, count)) {
        PyErr_SetString(PyExc_TypeError, "expected tuples of equal length");
        return NULL;
    }
    pskv_py_batch *batch = PyMem_Calloc(1, sizeof *batch);
    if (!batch) {
        PyErr_NoMemory();
        return NULL;
    }
    Py_INCREF(layouts);
    batch->layouts = layouts;
    batch->num_items = (uint64_t)count;
    batch->items = PyMem_Calloc((size_t)count, sizeof *batch->items);
    batch->views = PyMem_Calloc((size_t)count, VIEWS_PER_ITEM * sizeof *batch->views);
    bool ok = batch->items && batch->views;
    if (!ok)
        PyErr_NoMemory();
    for (Py_ssize_t index = 0; ok && index < count; index++)
        ok = fill_item(batch, index, values, outs);
    if (ok)
        return batch;
    pskv_py_batch_free(batch);
    return NULL;
}

static bool fill_table(pskv_py_batch *batch, Py_ssize_t index, PyObject *ids)
{
    const pskv_item *item = &batch->items[index];
    uint64_t shape[PSKV_MAX_DIMS];
    uint32_t ndim = pskv_py_batch_shape(batch, (uint64_t)index, shape);
    uint32_t dim = ndim > 0 ? (uint32_t)shape[ndim - 1] : 0;
    if (dim == 0)
        return refuse_layout();
    pskv_row_item *table = &batch->tables[index];
    *table = (pskv_row_item){.key = item->key,
                             .dtype = item->dtype,
                             .dim = dim,
                             .count = item->count / dim,
                             .values = item->value,
                             .out = item->out};
    if (ids == Py_None)
        return true;
    Py_buffer *view = &batch->views[batch->num_views];
    if (PyObject_GetBuffer(PyTuple_GET_ITEM(ids, index), view, PyBUF_SIMPLE) < 0)
        return false;
    batch->num_views++;
    table->ids = view->buf;
    return (uint64_t)view->len == table->count * sizeof *table->ids || refuse_layout();
}

bool pskv_py_batch_add_ids(pskv_py_batch *batch, PyObject *ids)
{
    Py_ssize_t count = (Py_ssize_t)batch->num_items;
    if (!is_none_or_tuple_of(ids, count))
        return refuse_layout();
    batch->tables = PyMem_Calloc((size_t)count, sizeof *batch->tables);
    bool ok = batch->tables;
    if (!ok)
        PyErr_NoMemory();
    for (Py_ssize_t index = 0; ok && index < count; index++)
        ok = fill_table(batch, index, ids);
    return ok;
}

void pskv_py_batch_release_buffers(pskv_py_batch *batch)
{
    while (batch->num_views > 0)
        PyBuffer_Release(&batch->views[--batch->num_views]);
}

void pskv_py_batch_free(pskv_py_batch *batch)
{
    if (!batch)
        return;
    pskv_py_batch_release_buffers(batch);
    Py_DECREF(batch->layouts);
    PyMem_Free(batch->views);
    PyMem_Free(batch->tables);
    PyMem_Free(batch->items);
    PyMem_Free(batch);
}

uint32_t pskv_py_batch_shape(const pskv_py_batch *batch, uint64_t index, uint64_t *shape)
{
    PyObject *layout = PyTuple_GET_ITEM(batch->layouts, (Py_ssize_t)index);
    PyObject *sizes = PyTuple_GET_ITEM(layout, LAYOUT_SHAPE);
    for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(sizes); axis++)
        shape[axis] = PyLong_AsSize_t(PyTuple_GET_ITEM(sizes, axis));
    return (uint32_t)PyTuple_GET_SIZE(sizes);
}

pskv_tensor *pskv_py_batch_tensors(const pskv_py_batch *batch)
{
    pskv_tensor *tensors =
        PyMem_Calloc(batch->num_items, sizeof *tensors + PSKV_MAX_DIMS * sizeof(uint64_t));
    if (!tensors) {
        PyErr_NoMemory();
        return NULL;
    }
    uint64_t *shapes = (uint64_t *)(tensors + batch->num_items);
    for (uint64_t index = 0; index < batch->num_items; index++) {
        const pskv_item *item = &batch->items[index];
        uint64_t *shape = &shapes[index * PSKV_MAX_DIMS];
        uint32_t ndim = pskv_py_batch_shape(batch, index, shape);
        tensors[index] = (pskv_tensor){item->key, item->dtype, ndim, shape, item->value};
    }
    return tensors;
}
