#include "store_type.h"

#include <unistd.h>

#include "arguments.h"
#include "collectives.h"
#include "exit.h"
#include "keys.h"
#include "lookup.h"
#include "request.h"
#include "tables.h"

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    pskv_options options = PSKV_OPTIONS_INIT;
    options.interrupted = pskv_py_call_interrupted;
    int mode;
    PyObject *settings;
    unsigned long main_thread_id;
    if (!PyArg_ParseTuple(args, "iIppOk|y", &mode, &options.staleness, &options.local,
                          &options.attach, &settings, &main_thread_id, &options.checkpoint))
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
    for (pskv_py_batch *batch; (batch = self->before_abort); pskv_py_batch_free(batch))
        self->before_abort = batch->next;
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
    pskv_py_store_mark_ended(self);
    if (!pskv_py_call_succeeded(status, &error) || !pskv_py_request_sweep(self))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *store_push_before_abort(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    PyObject *layouts, *values, *outs;
    if (!PyArg_ParseTuple(args, "OOO", &layouts, &values, &outs))
        return NULL;
    pskv_py_batch *batch = pskv_py_batch_new(layouts, values, outs);
    if (!batch)
        return NULL;
    batch->next = self->before_abort;
    self->before_abort = batch;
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
    pskv_py_store_abort(self, reason);
    pskv_py_call_end(&call);
    pskv_py_store_mark_ended(self);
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

static PyObject *store_admitted(PyObject *object, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(pskv_admitted(((pskv_py_store *)object)->store));
}

static PyObject *store_begin_snapshot(PyObject *object, PyObject *unused)
{
    (void)unused;
    pskv_py_store *self = (pskv_py_store *)object;
    uint64_t number;
    pskv_error error;
    if (!pskv_py_store_succeeded(self, pskv_snapshot_begin(self->store, &number, &error), &error))
        return NULL;
    return PyLong_FromUnsignedLongLong(number);
}

static PyObject *store_end_snapshot(PyObject *object, PyObject *unused)
{
    (void)unused;
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_error error;
    if (!pskv_py_store_succeeded(self, pskv_snapshot_end(self->store, &error), &error))
        return NULL;
    Py_RETURN_NONE;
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
        result = pskv_py_store_finish(self, &call, status, &error);
    }
    PyMem_Free(numbers);
    return result;
}

static PyMethodDef store_methods[] = {
    {"keep_until_exit", store_keep_until_exit, METH_NOARGS, NULL},
    {"close", store_close, METH_NOARGS, NULL},
    {"push_before_abort", store_push_before_abort, METH_VARARGS, NULL},
    {"abort", store_abort, METH_VARARGS, NULL},
    {"admitted", store_admitted, METH_NOARGS, NULL},
    {"membership", store_membership, METH_NOARGS, NULL},
    {"init", pskv_py_init, METH_VARARGS, NULL},
    {"init_table", pskv_py_init_table, METH_VARARGS, NULL},
    {"set_rows", pskv_py_set_rows, METH_VARARGS, NULL},
    {"delete_rows", pskv_py_delete_rows, METH_VARARGS, NULL},
    {"scan_rows", pskv_py_scan_rows, METH_VARARGS, NULL},
    {"table_stats", pskv_py_table_stats, METH_VARARGS, NULL},
    {"key_name", pskv_py_key_name, METH_VARARGS, NULL},
    {"describe", pskv_py_describe, METH_VARARGS, NULL},
    {"version", pskv_py_version, METH_VARARGS, NULL},
    {"wait_version", pskv_py_wait_version, METH_VARARGS, NULL},
    {"set_optimizer", pskv_py_set_optimizer, METH_VARARGS, NULL},
    {"set_lr", pskv_py_set_lr, METH_VARARGS, NULL},
    {"exchange", pskv_py_request_run, METH_VARARGS, NULL},
    {"exchange_async", pskv_py_request_start, METH_VARARGS, NULL},
    {"look_up", pskv_py_look_up, METH_O, NULL},
    {"exchange_rows", pskv_py_request_start_rows, METH_VARARGS, NULL},
    {"barrier", pskv_py_barrier, METH_NOARGS, NULL},
    {"allgather", pskv_py_allgather, METH_VARARGS, NULL},
    {"report", store_report, METH_VARARGS, NULL},
    {"save", pskv_py_save, METH_VARARGS, NULL},
    {"save_async", pskv_py_save_async, METH_VARARGS, NULL},
    {"begin_snapshot", store_begin_snapshot, METH_NOARGS, NULL},
    {"end_snapshot", store_end_snapshot, METH_NOARGS, NULL},
    {"restore", pskv_py_restore, METH_VARARGS, NULL},
    {"inspect", pskv_py_inspect, METH_VARARGS, NULL},
    {"read", pskv_py_read, METH_VARARGS, NULL},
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
