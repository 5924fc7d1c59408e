/* Lookups for pskv.torch, which gives its tensors by their addresses and answers for their sizes.
 */
#include "lookup.h"

#include "call.h"

typedef struct lookup_object {
    PyObject ob_base;
    pskv_py_store *store;
    pskv_lookup *lookup;
    Py_ssize_t count;
} lookup_object;

typedef struct gradient_object {
    PyObject ob_base;
    pskv_py_store *store; /* which has the gradient's key */
    pskv_gradient *gradient;
} gradient_object;

static bool refuse(const char *what)
{
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_TypeError, "expected %s", what);
    return false;
}

/* For PyArg_ParseTuple's "O&". */
static int read_address(PyObject *number, void *address)
{
    *(void **)address = PyLong_AsVoidPtr(number);
    return *(void **)address || !PyErr_Occurred();
}

static bool read_feature(PyObject *item, void *entry)
{
    pskv_feature *own = entry;
    return PyArg_ParseTuple(item, "sO&KiKp", &own->key, read_address, &own->ids, &own->count,
                            &own->padding, &own->padding_id, &own->no_create);
}

static bool read_bags(PyObject *item, void *entry)
{
    pskv_bags *own = entry;
    return PyArg_ParseTuple(item, "iKO&O&O&K", &own->pooling, &own->count, read_address,
                            &own->offsets, read_address, &own->weights, read_address, &own->out,
                            &own->stride);
}

static bool read_gradients(PyObject *item, void *entry)
{
    pskv_bag_gradients *own = entry;
    return PyArg_ParseTuple(item, "O&KO&", read_address, &own->values, &own->stride, read_address,
                            &own->weights_out);
}

/* An entry for each of the tuple's `count` items, which are tuples of its fields; or NULL. Release
 * it with PyMem_Free. */
static void *read_entries(PyObject *tuple, Py_ssize_t count, size_t entry_bytes,
                          bool (*read)(PyObject *item, void *entry))
{
    if (PyTuple_Size(tuple) != count || count < 0) {
        refuse("a tuple with an item for each feature");
        return NULL;
    }
    char *entries = PyMem_Calloc((size_t)count + 1, entry_bytes);
    for (Py_ssize_t i = 0; entries && i < count; i++) {
        if (!read(PyTuple_GET_ITEM(tuple, i), entries + (size_t)i * entry_bytes)) {
            PyMem_Free(entries);
            return NULL;
        }
    }
    return entries ? entries : (void *)PyErr_NoMemory();
}

PyObject *pskv_py_look_up(PyObject *object, PyObject *tuple)
{
    pskv_py_store *store = (pskv_py_store *)object;
    Py_ssize_t count = PyTuple_Size(tuple);
    pskv_feature *features = read_entries(tuple, count, sizeof *features, read_feature);
    lookup_object *self =
        features ? (lookup_object *)PyType_GenericAlloc(&pskv_py_lookup_type, 0) : NULL;
    if (self) {
        Py_INCREF(store);
        self->store = store;
        self->count = count;
        pskv_error error;
        pskv_py_call call;
        pskv_py_call_begin(&call, store->main_thread_id);
        pskv_status status =
            pskv_lookup_create(store->store, features, (uint64_t)count, &self->lookup, &error);
        pskv_py_call_end(&call);
        if (!pskv_py_store_succeeded(store, status, &error))
            Py_CLEAR(self);
    }
    PyMem_Free(features);
    return (PyObject *)self;
}

static void lookup_dealloc(PyObject *object)
{
    lookup_object *self = (lookup_object *)object;
    pskv_lookup_free(self->lookup);
    Py_DECREF(self->store);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *lookup_matches(PyObject *object, PyObject *tuple)
{
    const lookup_object *self = (lookup_object *)object;
    Py_ssize_t count = PyTuple_Size(tuple);
    pskv_feature *features = read_entries(tuple, count, sizeof *features, read_feature);
    if (!features)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int matches = pskv_lookup_matches(self->lookup, features, (uint64_t)count);
    PyEval_RestoreThread(thread);
    PyMem_Free(features);
    return PyBool_FromLong(matches);
}

static PyObject *lookup_pool(PyObject *object, PyObject *tuple)
{
    const lookup_object *self = (lookup_object *)object;
    pskv_bags *bags = read_entries(tuple, self->count, sizeof *bags, read_bags);
    if (!bags)
        return NULL;
    pskv_error error;
    PyThreadState *thread = PyEval_SaveThread();
    pskv_status status = pskv_lookup_pool(self->lookup, bags, &error);
    PyEval_RestoreThread(thread);
    PyMem_Free(bags);
    return pskv_py_call_succeeded(status, &error) ? Py_BuildValue("") : NULL;
}

/* Takes over the gradients. */
static PyObject *wrap_gradients(const lookup_object *self, pskv_gradient **gradients)
{
    PyObject *list = PyList_New(0);
    for (Py_ssize_t i = 0; i < self->count; i++) {
        PyObject *each =
            list && gradients[i] ? PyType_GenericAlloc(&pskv_py_gradient_type, 0) : NULL;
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
    pskv_bag_gradients *given = read_entries(tuple, self->count, sizeof *given, read_gradients);
    pskv_gradient **gradients =
        (pskv_gradient **)PyMem_Calloc((size_t)self->count + 1, sizeof(pskv_gradient *));
    PyObject *result = NULL;
    if (given && (gradients || PyErr_NoMemory())) {
        pskv_error error;
        PyThreadState *thread = PyEval_SaveThread();
        pskv_status status = pskv_lookup_differentiate(self->lookup, given, gradients, &error);
        PyEval_RestoreThread(thread);
        result = pskv_py_call_succeeded(status, &error) ? wrap_gradients(self, gradients) : NULL;
    }
    PyMem_Free((void *)gradients);
    PyMem_Free(given);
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
    size_t num_pushes = (size_t)PyTuple_GET_SIZE(pushes),
           num_pulls = (size_t)PyTuple_GET_SIZE(pulls);
    pskv_gradient_item *items = PyMem_Calloc(num_pushes + 1, sizeof *items);
    pskv_lookup **lookups = (pskv_lookup **)PyMem_Calloc(num_pulls + 1, sizeof(pskv_lookup *));
    bool ok =
        ((items && lookups) || PyErr_NoMemory()) && read_exchange(pushes, pulls, items, lookups);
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
