#include "lookup.h"

#include "store_type.h"

/* The rows that a feature's table has, against which its arrays are checked. */
typedef struct row_shape {
    Py_ssize_t dim, element_bytes, num_ids, num_bags;
} row_shape;

typedef struct lookup_object {
    PyObject ob_base;
    pskv_py_store *store;
    pskv_lookup *lookup;
    Py_ssize_t count;
    row_shape *shapes;
} lookup_object;

typedef struct gradient_object {
    PyObject ob_base;
    pskv_py_store *store; /* which has the gradient's key */
    pskv_gradient *gradient;
} gradient_object;

/* An entry of libpskv's for each item of a tuple, and the buffers that they point into. */
typedef struct borrowed {
    void *entries;
    Py_buffer *views;
    Py_ssize_t count, num_views;
} borrowed;

#define VIEWS_PER_ENTRY 3

static bool refuse(const char *what)
{
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_TypeError, "expected %s", what);
    return false;
}

/* Call give_back even if it fails. `count` is what the tuple must have, unless it is negative. */
static bool begin(borrowed *self, PyObject *tuple, Py_ssize_t count, size_t entry_bytes)
{
    *self = (borrowed){.count = PyTuple_Size(tuple)};
    if (self->count < 0 || (count >= 0 && self->count != count))
        return refuse("a tuple with an item for each feature");
    self->entries = PyMem_Calloc((size_t)self->count + 1, entry_bytes);
    self->views = PyMem_Malloc(((size_t)self->count + 1) * VIEWS_PER_ENTRY * sizeof(Py_buffer));
    return (self->entries && self->views) || PyErr_NoMemory();
}

static void give_back(borrowed *self)
{
    while (self->num_views > 0)
        PyBuffer_Release(&self->views[--self->num_views]);
    PyMem_Free(self->views);
    PyMem_Free(self->entries);
}

static const Py_buffer *borrow(borrowed *self, PyObject *array, int flags, Py_ssize_t element_bytes)
{
    Py_buffer *view = &self->views[self->num_views];
    if (PyObject_GetBuffer(array, view, flags) < 0)
        return NULL;
    self->num_views++;
    bool fits = view->itemsize == element_bytes && (uintptr_t)view->buf % (size_t)element_bytes == 0;
    return fits || refuse("an aligned array of another dtype") ? view : NULL;
}

/* A contiguous array of `count` elements; or None, which gives NULL. */
static bool borrow_list(borrowed *self, PyObject *array, int flags, Py_ssize_t element_bytes,
                        Py_ssize_t count, void **data)
{
    const Py_buffer *view =
        array == Py_None ? NULL : borrow(self, array, flags | PyBUF_ND, element_bytes);
    *data = view ? view->buf : NULL;
    return array == Py_None || (view && view->len == count * element_bytes) ||
           refuse("an array of another length");
}

/* A matrix with a contiguous row for each bag. */
static const Py_buffer *borrow_rows(borrowed *self, PyObject *array, int flags,
                                    const row_shape *shape, uint64_t *stride)
{
    const Py_buffer *view = borrow(self, array, flags | PyBUF_STRIDES, shape->element_bytes);
    if (!view || view->ndim != 2 || view->shape[1] != shape->dim ||
        (view->shape[0] > 0 && shape->dim > 1 && view->strides[1] != view->itemsize) ||
        (view->shape[0] > 1 && (view->strides[0] < shape->dim * view->itemsize ||
                                view->strides[0] % view->itemsize != 0))) {
        refuse("a matrix of contiguous rows");
        return NULL;
    }
    *stride = view->shape[0] > 1 ? (uint64_t)(view->strides[0] / view->itemsize) : 0;
    return view;
}

/* Each item is (key, ids, padding, padding_id, no_create). */
static bool read_features(borrowed *self, PyObject *tuple)
{
    if (!begin(self, tuple, -1, sizeof(pskv_feature)))
        return false;
    for (Py_ssize_t i = 0; i < self->count; i++) {
        pskv_feature *feature = (pskv_feature *)self->entries + i;
        PyObject *ids;
        int padding;
        unsigned long long padding_id;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(tuple, i), "sOiKp", &feature->key, &ids, &padding,
                              &padding_id, &feature->no_create))
            return false;
        const Py_buffer *view = borrow(self, ids, PyBUF_ND, sizeof(uint64_t));
        if (!view)
            return false;
        feature->ids = view->buf;
        feature->count = (uint64_t)view->len / sizeof(uint64_t);
        feature->padding = (pskv_padding)padding;
        feature->padding_id = padding_id;
    }
    return true;
}

static pskv_status create(lookup_object *self, const pskv_feature *features, pskv_error *error)
{
    pskv_store *store = self->store->store;
    pskv_status status =
        pskv_lookup_create(store, features, (uint64_t)self->count, &self->lookup, error);
    for (Py_ssize_t i = 0; i < self->count && status == PSKV_OK; i++) {
        pskv_dtype dtype;
        Py_ssize_t count = (Py_ssize_t)features[i].count;
        uint32_t dim = pskv_lookup_dim(self->lookup, (uint64_t)i, &dtype);
        self->shapes[i] = (row_shape){dim, dtype == PSKV_FLOAT32 ? 4 : 8, count, count};
    }
    return status;
}

static PyObject *lookup_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    pskv_py_store *store;
    PyObject *tuple;
    if (!PyArg_ParseTuple(args, "O!O", &pskv_py_store_type, &store, &tuple))
        return NULL;
    borrowed features;
    lookup_object *self =
        read_features(&features, tuple) ? (lookup_object *)type->tp_alloc(type, 0) : NULL;
    if (self) {
        Py_INCREF(store);
        self->store = store;
        self->count = features.count;
        self->shapes = PyMem_Calloc((size_t)self->count + 1, sizeof *self->shapes);
        pskv_error error = {PSKV_ERR_MEMORY, "no memory for a lookup"};
        pskv_py_call call;
        pskv_py_call_begin(&call, store->main_thread_id);
        pskv_status status = self->shapes ? create(self, features.entries, &error) : error.status;
        pskv_py_call_end(&call);
        if (!pskv_py_store_succeeded(store, status, &error))
            Py_CLEAR(self);
    }
    give_back(&features);
    return (PyObject *)self;
}

static void lookup_dealloc(PyObject *object)
{
    lookup_object *self = (lookup_object *)object;
    pskv_lookup_free(self->lookup);
    PyMem_Free(self->shapes);
    Py_DECREF(self->store);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *lookup_matches(PyObject *object, PyObject *tuple)
{
    const lookup_object *self = (lookup_object *)object;
    borrowed features;
    PyObject *result = NULL;
    if (read_features(&features, tuple)) {
        PyThreadState *thread = PyEval_SaveThread();
        int matches = pskv_lookup_matches(self->lookup, features.entries, (uint64_t)features.count);
        PyEval_RestoreThread(thread);
        result = PyBool_FromLong(matches);
    }
    give_back(&features);
    return result;
}

/* Each item is (pooling, offsets, weights, out). */
static bool read_bags(borrowed *self, PyObject *item, const row_shape *shape, pskv_bags *bags)
{
    PyObject *offsets, *weights, *out;
    int pooling;
    if (!PyArg_ParseTuple(item, "iOOO", &pooling, &offsets, &weights, &out))
        return false;
    const Py_buffer *view = borrow_rows(self, out, PyBUF_WRITABLE, shape, &bags->stride);
    void *offsets_data, *weights_data;
    if (!view || !borrow_list(self, offsets, 0, sizeof(int64_t), view->shape[0], &offsets_data) ||
        !borrow_list(self, weights, 0, shape->element_bytes, shape->num_ids, &weights_data))
        return false;
    *bags = (pskv_bags){(pskv_pooling)pooling, (uint64_t)view->shape[0], offsets_data,
                        weights_data,          view->buf,                bags->stride};
    return true;
}

static PyObject *lookup_pool(PyObject *object, PyObject *tuple)
{
    lookup_object *self = (lookup_object *)object;
    borrowed all;
    bool ok = begin(&all, tuple, self->count, sizeof(pskv_bags));
    pskv_bags *bags = all.entries;
    for (Py_ssize_t i = 0; ok && i < self->count; i++)
        ok = read_bags(&all, PyTuple_GET_ITEM(tuple, i), &self->shapes[i], &bags[i]);
    if (ok) {
        pskv_error error;
        PyThreadState *thread = PyEval_SaveThread();
        pskv_status status = pskv_lookup_pool(self->lookup, bags, &error);
        PyEval_RestoreThread(thread);
        ok = pskv_py_call_succeeded(status, &error);
    }
    for (Py_ssize_t i = 0; ok && i < self->count; i++)
        self->shapes[i].num_bags = (Py_ssize_t)bags[i].count;
    give_back(&all);
    return ok ? Py_BuildValue("") : NULL;
}

/* Each item is None or (values, weights_out). */
static bool read_gradients(borrowed *self, PyObject *item, const row_shape *shape,
                           pskv_bag_gradients *given)
{
    PyObject *values, *weights_out;
    if (item == Py_None)
        return true;
    if (!PyArg_ParseTuple(item, "OO", &values, &weights_out))
        return false;
    const Py_buffer *view = borrow_rows(self, values, 0, shape, &given->stride);
    if (!view || view->shape[0] != shape->num_bags)
        return refuse("a row for each bag");
    given->values = view->buf ? view->buf : ""; /* a gradient of no rows is not none */
    return borrow_list(self, weights_out, PyBUF_WRITABLE, shape->element_bytes, shape->num_ids,
                       &given->weights_out);
}

/* Takes over the gradients. */
static PyObject *wrap_gradients(const lookup_object *self, pskv_gradient **gradients)
{
    PyObject *list = PyList_New(0);
    for (Py_ssize_t i = 0; i < self->count; i++) {
        PyObject *each = list && gradients[i] ? PyType_GenericAlloc(&pskv_py_gradient_type, 0) : NULL;
        if (each) {
            Py_INCREF(self->store);
            ((gradient_object *)each)->store = self->store;
            ((gradient_object *)each)->gradient = gradients[i];
        } else {
            pskv_gradient_free(gradients[i]);
        }
        if (list && ((gradients[i] && !each) || PyList_Append(list, each ? each : Py_None) < 0))
            Py_CLEAR(list);
        Py_XDECREF(each);
    }
    return list;
}

static PyObject *lookup_differentiate(PyObject *object, PyObject *tuple)
{
    const lookup_object *self = (lookup_object *)object;
    borrowed all;
    bool ok = begin(&all, tuple, self->count, sizeof(pskv_bag_gradients) + sizeof(void *));
    pskv_bag_gradients *given = all.entries;
    for (Py_ssize_t i = 0; ok && i < self->count; i++)
        ok = read_gradients(&all, PyTuple_GET_ITEM(tuple, i), &self->shapes[i], &given[i]);
    PyObject *result = NULL;
    if (ok) {
        pskv_gradient **gradients = (pskv_gradient **)(given + self->count);
        pskv_error error;
        PyThreadState *thread = PyEval_SaveThread();
        pskv_status status = pskv_lookup_differentiate(self->lookup, given, gradients, &error);
        PyEval_RestoreThread(thread);
        result = pskv_py_call_succeeded(status, &error) ? wrap_gradients(self, gradients) : NULL;
    }
    give_back(&all);
    return result;
}

static PyMethodDef lookup_methods[] = {
    {"matches", lookup_matches, METH_O, NULL},
    {"pool", lookup_pool, METH_O, NULL},
    {"differentiate", lookup_differentiate, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject pskv_py_lookup_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Lookup",
    .tp_basicsize = sizeof(lookup_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = lookup_new,
    .tp_dealloc = lookup_dealloc,
    .tp_methods = lookup_methods,
};

static void gradient_dealloc(PyObject *object)
{
    gradient_object *self = (gradient_object *)object;
    pskv_gradient_free(self->gradient);
    Py_DECREF(self->store);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *gradient_is_finite(PyObject *object, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(pskv_gradient_is_finite(((gradient_object *)object)->gradient));
}

static PyMethodDef gradient_methods[] = {
    {"is_finite", gradient_is_finite, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject pskv_py_gradient_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Gradient",
    .tp_basicsize = sizeof(gradient_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = gradient_dealloc,
    .tp_methods = gradient_methods,
};

/* Each push is (key, gradient or None, scale). */
static bool read_exchange(PyObject *pushes, PyObject *pulls, pskv_gradient_item *items,
                          pskv_lookup **lookups)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pushes); i++) {
        PyObject *gradient;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(pushes, i), "sOd", &items[i].key, &gradient,
                              &items[i].scale))
            return false;
        if (Py_TYPE(gradient) == &pskv_py_gradient_type)
            items[i].gradient = ((gradient_object *)gradient)->gradient;
        else if (gradient != Py_None)
            return refuse("a Gradient");
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pulls); i++) {
        if (Py_TYPE(PyTuple_GET_ITEM(pulls, i)) != &pskv_py_lookup_type)
            return refuse("a Lookup");
        lookups[i] = ((lookup_object *)PyTuple_GET_ITEM(pulls, i))->lookup;
    }
    return true;
}

bool pskv_py_exchange_rows(pskv_py_store *store, PyObject *args, pskv_ticket *ticket)
{
    pskv_call_options options = PSKV_CALL_OPTIONS_INIT;
    PyObject *pushes, *pulls;
    if (!PyArg_ParseTuple(args, "O!O!i", &PyTuple_Type, &pushes, &PyTuple_Type, &pulls,
                          &options.priority))
        return false;
    size_t num_pushes = (size_t)PyTuple_GET_SIZE(pushes), num_pulls = (size_t)PyTuple_GET_SIZE(pulls);
    pskv_gradient_item *items = PyMem_Calloc(num_pushes + 1, sizeof *items);
    pskv_lookup **lookups = (pskv_lookup **)PyMem_Calloc(num_pulls + 1, sizeof(pskv_lookup *));
    bool ok = ((items && lookups) || PyErr_NoMemory()) && read_exchange(pushes, pulls, items, lookups);
    if (ok) {
        pskv_error error;
        pskv_py_call call;
        pskv_py_call_begin(&call, store->main_thread_id);
        pskv_status status = pskv_exchange_rows_async(store->store, items, num_pushes, lookups,
                                                      num_pulls, &options, ticket, &error);
        pskv_py_call_end(&call);
        ok = pskv_py_store_succeeded(store, status, &error);
    }
    PyMem_Free((void *)lookups);
    PyMem_Free(items);
    return ok;
}
