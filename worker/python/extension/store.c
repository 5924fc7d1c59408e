#include "store.h"

#include <unistd.h>

#include "arguments.h"
#include "exit.h"
#include "request.h"

static bool is_fatal(pskv_status status)
{
    return status == PSKV_ERR_DEADLOCK || status == PSKV_ERR_JOB_FAILED ||
           status == PSKV_ERR_NETWORK || status == PSKV_ERR_REFUSED ||
           status == PSKV_ERR_INTERRUPTED;
}

static void mark_ended(pskv_py_store *self)
{
    self->ended = true;
    pskv_py_exit_forget(self);
}

bool pskv_py_store_succeeded(pskv_py_store *self, pskv_status status, const pskv_error *error)
{
    /* The program is about to learn of the failure, so its exit need not report it again. */
    if (is_fatal(status))
        mark_ended(self);
    return pskv_py_call_succeeded(status, error);
}

/* Takes the GIL back, and gives None or an exception. */
static PyObject *finish(pskv_py_store *self, pskv_py_call *call, pskv_status status,
                        const pskv_error *error)
{
    pskv_py_call_end(call);
    if (!pskv_py_store_succeeded(self, status, error))
        return NULL;
    Py_RETURN_NONE;
}

/* ---- Opening and closing ---- */

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    pskv_options options = PSKV_OPTIONS_INIT;
    options.interrupted = pskv_py_call_interrupted;
    int mode;
    PyObject *settings;
    unsigned long main_thread_id;
    if (!PyArg_ParseTuple(args, "iIppOk", &mode, &options.staleness, &options.local,
                          &options.attach, &settings, &main_thread_id))
        return NULL;
    options.mode = (pskv_mode)mode;
    const char **strings = pskv_py_strings(settings);
    options.settings = strings;
    pskv_py_store *self = strings ? (pskv_py_store *)type->tp_alloc(type, 0) : NULL;
    if (self) {
        self->pid = getpid();
        self->main_thread_id = main_thread_id;
        pskv_error error;
        pskv_py_call call;
        pskv_py_call_begin(&call, main_thread_id);
        pskv_status status = pskv_open(&options, &self->store, &error);
        pskv_py_call_end(&call);
        if (!pskv_py_call_succeeded(status, &error)) {
            self->ended = true;
            Py_CLEAR(self);
        }
    }
    PyMem_Free((void *)strings);
    return (PyObject *)self;
}

static void store_dealloc(PyObject *object)
{
    pskv_py_store *self = (pskv_py_store *)object;
    /* A store that is part of a job is kept until it has ended, so this waits for nobody. */
    if (!self->ended)
        pskv_close(self->store, NULL);
    pskv_free(self->store);
    pskv_py_request_free_dropped(self);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *store_keep_until_exit(PyObject *object, PyObject *unused)
{
    (void)unused;
    if (!pskv_py_exit_keep((pskv_py_store *)object))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *store_close(PyObject *object, PyObject *unused)
{
    (void)unused;
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_close(self->store, &error);
    pskv_py_call_end(&call);
    mark_ended(self);
    if (!pskv_py_call_succeeded(status, &error) || !pskv_py_request_sweep(self))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *store_abort(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *reason;
    if (!PyArg_ParseTuple(args, "s", &reason))
        return NULL;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_abort(self->store, reason);
    pskv_py_call_end(&call);
    mark_ended(self);
    if (PyErr_Occurred() || !pskv_py_request_sweep(self))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *store_membership(PyObject *object, PyObject *unused)
{
    (void)unused;
    const pskv_store *store = ((pskv_py_store *)object)->store;
    return Py_BuildValue("IIIi", pskv_rank(store), pskv_num_workers(store), pskv_num_servers(store),
                         pskv_restarted(store));
}

/* ---- Keys ---- */

static PyObject *init_batch(pskv_py_store *self, const pskv_py_batch *batch,
                            const pskv_key_options *options)
{
    pskv_tensor *tensors = PyMem_Calloc(batch->num_items, sizeof *tensors);
    uint64_t *shapes = PyMem_Calloc(batch->num_items, PSKV_MAX_DIMS * sizeof *shapes);
    PyObject *result;
    if (tensors && shapes) {
        for (uint64_t index = 0; index < batch->num_items; index++) {
            const pskv_item *item = &batch->items[index];
            uint64_t *shape = &shapes[index * PSKV_MAX_DIMS];
            uint32_t ndim = pskv_py_batch_shape(batch, index, shape);
            tensors[index] = (pskv_tensor){item->key, item->dtype, ndim, shape, item->value};
        }
        pskv_error error;
        pskv_py_call call;
        pskv_py_call_begin(&call, self->main_thread_id);
        pskv_status status = pskv_init(self->store, tensors, batch->num_items, options, &error);
        result = finish(self, &call, status, &error);
    } else {
        result = PyErr_NoMemory();
    }
    PyMem_Free(shapes);
    PyMem_Free(tensors);
    return result;
}

static PyObject *store_init(PyObject *object, PyObject *args)
{
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    PyObject *layouts;
    PyObject *values;
    int reduce;
    int mode;
    int compression;
    pskv_optimizer optimizer;
    if (!PyArg_ParseTuple(args, "OOiiIO&pid", &layouts, &values, &reduce, &mode, &options.staleness,
                          pskv_py_optimizer, &optimizer, &options.unsaved, &compression,
                          &options.threshold))
        return NULL;
    options.compression = (pskv_compression)compression;
    options.reduce = (pskv_reduce)reduce;
    options.mode = (pskv_mode)mode;
    options.optimizer = optimizer.rule == PSKV_RULE_NONE ? NULL : &optimizer;
    pskv_py_batch *batch = pskv_py_batch_new(layouts, values, Py_None);
    if (!batch)
        return NULL;
    PyObject *result = init_batch((pskv_py_store *)object, batch, &options);
    pskv_py_batch_free(batch);
    return result;
}

static PyObject *init_table(pskv_py_store *self, const pskv_row_item *first_rows,
                            pskv_table_options options)
{
    options.dim = first_rows->dim;
    options.dtype = first_rows->dtype;
    options.num_values = first_rows->count;
    options.ids = first_rows->ids;
    options.values = first_rows->values;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_init_table(self->store, first_rows->key, &options, &error);
    return finish(self, &call, status, &error);
}

static PyObject *store_init_table(PyObject *object, PyObject *args)
{
    pskv_table_options options = PSKV_TABLE_OPTIONS_INIT;
    PyObject *layouts;
    PyObject *values;
    PyObject *ids;
    int init;
    int reduce;
    int mode;
    pskv_optimizer optimizer;
    if (!PyArg_ParseTuple(args, "OOOidO&O&O&iiIO&", &layouts, &values, &ids, &init, &options.std,
                          pskv_py_uint64, &options.seed, pskv_py_uint64, &options.rows,
                          pskv_py_uint64, &options.max_bytes, &reduce, &mode, &options.staleness,
                          pskv_py_optimizer, &optimizer))
        return NULL;
    options.init = (pskv_initializer)init;
    options.reduce = (pskv_reduce)reduce;
    options.mode = (pskv_mode)mode;
    options.optimizer = optimizer.rule == PSKV_RULE_NONE ? NULL : &optimizer;
    pskv_py_batch *batch = pskv_py_batch_new(layouts, values, Py_None);
    PyObject *result = NULL;
    if (batch && batch->num_items != 1)
        PyErr_SetString(PyExc_TypeError, "expected one table");
    else if (batch && pskv_py_batch_add_ids(batch, ids))
        result = init_table((pskv_py_store *)object, batch->tables, options);
    pskv_py_batch_free(batch);
    return result;
}

static PyObject *store_describe(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *key;
    if (!PyArg_ParseTuple(args, "s", &key))
        return NULL;
    pskv_key_info info = PSKV_KEY_INFO_INIT;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_describe(self->store, key, &info, &error);
    pskv_py_call_end(&call);
    if (!pskv_py_store_succeeded(self, status, &error))
        return NULL;
    PyObject *shape = pskv_py_integers((const int64_t *)info.shape, info.ndim);
    return Py_BuildValue("iNiiIiKid", (int)info.dtype, shape, (int)info.reduce, (int)info.mode,
                         info.staleness, info.table, (unsigned long long)info.rows,
                         (int)info.compression, info.threshold);
}

static PyObject *store_version(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *key;
    if (!PyArg_ParseTuple(args, "s", &key))
        return NULL;
    uint64_t version = 0;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_version(self->store, key, &version, &error);
    pskv_py_call_end(&call);
    if (!pskv_py_store_succeeded(self, status, &error))
        return NULL;
    return PyLong_FromUnsignedLongLong(version);
}

static PyObject *store_wait_version(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *key;
    uint64_t version;
    long long timeout_ms;
    if (!PyArg_ParseTuple(args, "sO&L", &key, pskv_py_uint64, &version, &timeout_ms))
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_wait_version(self->store, key, version, timeout_ms, &version, &error);
    pskv_py_call_end(&call);
    if (!pskv_py_store_succeeded(self, status, &error))
        return NULL;
    return PyLong_FromUnsignedLongLong(version);
}

static PyObject *store_set_optimizer(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    PyObject *names;
    pskv_optimizer optimizer;
    if (!PyArg_ParseTuple(args, "OO&", &names, pskv_py_optimizer, &optimizer))
        return NULL;
    const char **keys = pskv_py_strings(names);
    if (!keys)
        return NULL;
    uint64_t num_keys = (uint64_t)PyTuple_GET_SIZE(names);
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_set_optimizer(self->store, keys, num_keys, &optimizer, &error);
    PyObject *result = finish(self, &call, status, &error);
    PyMem_Free((void *)keys);
    return result;
}

static PyObject *store_set_lr(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    PyObject *names;
    double lr;
    if (!PyArg_ParseTuple(args, "Od", &names, &lr))
        return NULL;
    const char **keys = NULL;
    uint64_t num_keys = 0;
    if (names != Py_None) {
        keys = pskv_py_strings(names);
        if (!keys)
            return NULL;
        num_keys = (uint64_t)PyTuple_GET_SIZE(names);
    }
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_set_lr(self->store, keys, num_keys, lr, &error);
    PyObject *result = finish(self, &call, status, &error);
    PyMem_Free((void *)keys);
    return result;
}

/* ---- Collectives ---- */

static PyObject *store_barrier(PyObject *object, PyObject *unused)
{
    (void)unused;
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_barrier(self->store, &error);
    pskv_py_call_end(&call);
    if (!pskv_py_store_succeeded(self, status, &error) || !pskv_py_request_sweep(self))
        return NULL;
    Py_RETURN_NONE;
}

static void append_gathered(PyObject *list, const pskv_bytes *all, uint32_t count)
{
    for (uint32_t rank = 0; rank < count && !PyErr_Occurred(); rank++) {
        /* NULL, for a closed worker, becomes None. */
        PyObject *entry = Py_BuildValue("y#", all[rank].data, (Py_ssize_t)all[rank].size);
        if (entry)
            PyList_Append(list, entry);
        Py_XDECREF(entry);
    }
}

/* Fills the caller's list, as there is an answer beside some errors too. Takes over `all`. */
static PyObject *end_collective(pskv_py_store *self, pskv_status status, const pskv_error *error,
                                pskv_bytes *all, uint32_t count, PyObject *list)
{
    if (all) {
        append_gathered(list, all, count);
        pskv_bytes_free(all);
    }
    if (!pskv_py_store_succeeded(self, status, error) || !pskv_py_request_sweep(self))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *store_allgather(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *data;
    Py_ssize_t size;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "y#O!", &data, &size, &PyList_Type, &list))
        return NULL;
    pskv_bytes *all = NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_allgather(self->store, data, (uint64_t)size, &all, &error);
    pskv_py_call_end(&call);
    return end_collective(self, status, &error, all, pskv_num_workers(self->store), list);
}

static PyObject *store_save(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_save_options options = PSKV_SAVE_OPTIONS_INIT;
    const char *directory, *state;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "yy#I", &directory, &state, &size, &options.keep))
        return NULL;
    options.state = (pskv_bytes){state, (uint64_t)size};
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_save(self->store, directory, &options, &error);
    pskv_py_call_end(&call);
    return end_collective(self, status, &error, NULL, 0, NULL);
}

static PyObject *store_restore(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_restore_options options = PSKV_RESTORE_OPTIONS_INIT;
    const char *directory;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "yppO!", &directory, &options.missing_ok, &options.partial,
                          &PyList_Type, &list))
        return NULL;
    pskv_bytes *states = NULL;
    uint32_t count = 0;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_restore(self->store, directory, &options, &states, &count, &error);
    pskv_py_call_end(&call);
    return end_collective(self, status, &error, states, count, list);
}

/* Takes a tuple of (name, value). */
static PyObject *store_report(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &pairs))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(pairs), parsed = 0;
    pskv_number *numbers = PyMem_New(pskv_number, (size_t)count);
    if (!numbers)
        return PyErr_NoMemory();
    while (parsed < count && PyArg_ParseTuple(PyTuple_GET_ITEM(pairs, parsed), "sd",
                                              &numbers[parsed].name, &numbers[parsed].value))
        parsed++;
    PyObject *result = NULL;
    if (parsed == count) {
        pskv_error error;
        pskv_py_call call;
        pskv_py_call_begin(&call, self->main_thread_id);
        pskv_status status = pskv_report(self->store, numbers, (uint64_t)count, &error);
        result = finish(self, &call, status, &error);
    }
    PyMem_Free(numbers);
    return result;
}

static PyMethodDef store_methods[] = {
    {"keep_until_exit", store_keep_until_exit, METH_NOARGS, NULL},
    {"close", store_close, METH_NOARGS, NULL},
    {"abort", store_abort, METH_VARARGS, NULL},
    {"membership", store_membership, METH_NOARGS, NULL},
    {"init", store_init, METH_VARARGS, NULL},
    {"init_table", store_init_table, METH_VARARGS, NULL},
    {"describe", store_describe, METH_VARARGS, NULL},
    {"version", store_version, METH_VARARGS, NULL},
    {"wait_version", store_wait_version, METH_VARARGS, NULL},
    {"set_optimizer", store_set_optimizer, METH_VARARGS, NULL},
    {"set_lr", store_set_lr, METH_VARARGS, NULL},
    {"exchange", pskv_py_request_run, METH_VARARGS, NULL},
    {"exchange_async", pskv_py_request_start, METH_VARARGS, NULL},
    {"barrier", store_barrier, METH_NOARGS, NULL},
    {"allgather", store_allgather, METH_VARARGS, NULL},
    {"report", store_report, METH_VARARGS, NULL},
    {"save", store_save, METH_VARARGS, NULL},
    {"restore", store_restore, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject pskv_py_store_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Store",
    .tp_basicsize = sizeof(pskv_py_store),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = store_new,
    .tp_dealloc = store_dealloc,
    .tp_methods = store_methods,
};
