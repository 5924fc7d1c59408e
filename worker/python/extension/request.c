#include "request.h"

#include "lookup.h"

/* A call adds at most one dropped request, so sweeps of two reach the whole list in time. */
#define MAX_PENDING_PER_SWEEP 2

typedef struct request_object {
    PyObject ob_base;
    pskv_py_store *store;
    pskv_py_batch *batch; /* NULL once the outcome is known */
    pskv_error outcome;
    bool is_save; /* a failure that `wait` has not raised is left for the next collective */
} request_object;

/* ---- Dropped requests ---- */

static void append_dropped(pskv_py_store *store, pskv_py_batch *batch)
{
    batch->next = NULL;
    if (store->dropped)
        store->dropped_last->next = batch;
    else
        store->dropped = batch;
    store->dropped_last = batch;
}

static pskv_py_batch *take_dropped(pskv_py_store *store)
{
    pskv_py_batch *batch = store->dropped;
    store->dropped = batch->next;
    return batch;
}

bool pskv_py_request_sweep(pskv_py_store *store)
{
    int num_pending = 0;
    while (store->dropped && num_pending < MAX_PENDING_PER_SWEEP) {
        pskv_py_batch *batch = take_dropped(store);
        pskv_error error;
        pskv_status status = pskv_test(store->store, batch->ticket, &error);
        if (status == PSKV_ERR_PENDING) {
            append_dropped(store, batch);
            num_pending++;
            continue;
        }
        pskv_py_batch_free(batch);
        if (status == PSKV_OK)
            continue;
        PyObject *result = pskv_py_call_report("warn_of_dropped_ticket", &error);
        if (!result)
            return false;
        Py_DECREF(result);
    }
    return true;
}

void pskv_py_request_free_dropped(pskv_py_store *store)
{
    while (store->dropped)
        pskv_py_batch_free(take_dropped(store));
}

/* ---- Making a request ---- */

typedef struct exchange {
    bool pushes;
    bool pulls;
    pskv_call_options options;
    pskv_py_batch *batch;
} exchange;

static bool read_exchange(PyObject *args, exchange *to)
{
    PyObject *layouts;
    PyObject *values;
    PyObject *outs;
    PyObject *ids;
    PyObject *weight;
    to->options = PSKV_CALL_OPTIONS_INIT;
    if (!PyArg_ParseTuple(args, "OOOOiOp", &layouts, &values, &outs, &ids, &to->options.priority,
                          &weight, &to->options.no_create))
        return false;
    to->pushes = values != Py_None;
    to->pulls = outs != Py_None;
    to->options.weighted = weight != Py_None;
    if (to->options.weighted && !PyArg_Parse(weight, "d", &to->options.weight))
        return false;
    to->batch = pskv_py_batch_new(layouts, values, outs);
    if (to->batch && ids != Py_None && !pskv_py_batch_add_ids(to->batch, ids)) {
        pskv_py_batch_free(to->batch);
        return false;
    }
    return to->batch != NULL;
}

static pskv_status run(pskv_store *store, const exchange *what, pskv_error *error)
{
    const pskv_py_batch *batch = what->batch;
    if (batch->tables && what->pulls)
        return pskv_pull_rows(store, batch->tables, batch->num_items, &what->options, error);
    if (batch->tables)
        return pskv_push_rows(store, batch->tables, batch->num_items, &what->options, error);
    if (!what->pulls)
        return pskv_push(store, batch->items, batch->num_items, &what->options, error);
    if (!what->pushes)
        return pskv_pull(store, batch->items, batch->num_items, &what->options, error);
    return pskv_pushpull(store, batch->items, batch->num_items, &what->options, error);
}

static pskv_status start(pskv_store *store, const exchange *what, pskv_error *error)
{
    pskv_py_batch *batch = what->batch;
    const pskv_call_options *options = &what->options;
    pskv_ticket *ticket = &batch->ticket;
    if (batch->tables && what->pulls)
        return pskv_pull_rows_async(store, batch->tables, batch->num_items, options, ticket, error);
    if (batch->tables)
        return pskv_push_rows_async(store, batch->tables, batch->num_items, options, ticket, error);
    if (!what->pulls)
        return pskv_push_async(store, batch->items, batch->num_items, options, ticket, error);
    if (!what->pushes)
        return pskv_pull_async(store, batch->items, batch->num_items, options, ticket, error);
    return pskv_pushpull_async(store, batch->items, batch->num_items, options, ticket, error);
}

PyObject *pskv_py_request_run(PyObject *store, PyObject *args)
{
    pskv_py_store *owner = (pskv_py_store *)store;
    exchange what;
    if (!pskv_py_request_sweep(owner) || !read_exchange(args, &what))
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, owner->main_thread_id);
    pskv_status status = run(owner->store, &what, &error);
    pskv_py_call_end(&call);
    pskv_py_batch_free(what.batch);
    if (!pskv_py_store_succeeded(owner, status, &error))
        return NULL;
    Py_RETURN_NONE;
}

/* One that has no batch yet. If it fails, it frees the batch that was meant for it. */
static request_object *new_request(pskv_py_store *store, pskv_py_batch *batch)
{
    request_object *self = (request_object *)PyType_GenericAlloc(&pskv_py_request_type, 0);
    if (!self) {
        pskv_py_batch_free(batch);
        return NULL;
    }
    Py_INCREF(store);
    self->store = store;
    return self;
}

PyObject *pskv_py_request_start(PyObject *store, PyObject *args)
{
    pskv_py_store *owner = (pskv_py_store *)store;
    exchange what;
    if (!pskv_py_request_sweep(owner) || !read_exchange(args, &what))
        return NULL;
    request_object *self = new_request(owner, what.batch);
    if (!self)
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, owner->main_thread_id);
    pskv_status status = start(owner->store, &what, &error);
    pskv_py_call_end(&call);
    if (what.batch->tables && !what.pulls) /* its ids and rows have been copied */
        pskv_py_batch_release_buffers(what.batch);
    if (status == PSKV_OK)
        self->batch = what.batch;
    else
        pskv_py_batch_free(what.batch);
    if (!pskv_py_store_succeeded(owner, status, &error))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* For a request of which libpskv keeps all that it needs: it has only the ticket. */
static pskv_py_batch *new_empty_batch(void)
{
    PyObject *nothing = PyTuple_New(0);
    pskv_py_batch *batch = nothing ? pskv_py_batch_new(nothing, Py_None, Py_None) : NULL;
    Py_XDECREF(nothing);
    return batch;
}

PyObject *pskv_py_request_of_save(pskv_py_store *store, pskv_ticket ticket)
{
    pskv_py_batch *batch = new_empty_batch();
    request_object *self = batch ? new_request(store, batch) : NULL;
    if (!self)
        return NULL;
    batch->ticket = ticket;
    self->batch = batch;
    self->is_save = true;
    return (PyObject *)self;
}

PyObject *pskv_py_request_start_rows(PyObject *store, PyObject *args)
{
    pskv_py_store *owner = (pskv_py_store *)store;
    pskv_py_batch *batch = pskv_py_request_sweep(owner) ? new_empty_batch() : NULL;
    request_object *self = batch ? new_request(owner, batch) : NULL;
    if (!self)
        return NULL;
    bool succeeded = pskv_py_exchange_rows(owner, args, &batch->ticket);
    if (batch->ticket)
        self->batch = batch;
    else
        pskv_py_batch_free(batch);
    if (!succeeded)
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* ---- The Request object ---- */

static void await_outcome(request_object *self, int64_t timeout_ms)
{
    pskv_py_batch *batch = self->batch;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->store->main_thread_id);
    pskv_status status = pskv_wait(self->store->store, batch->ticket, timeout_ms, &self->outcome);
    pskv_py_call_end(&call);
    self->outcome.status = status;
    /* PSKV_ERR_INTERRUPTED is the store's own failure, unless a signal interrupted this wait. */
    if (status == PSKV_ERR_PENDING || (status == PSKV_ERR_INTERRUPTED && call.interrupted))
        return;
    self->batch = NULL;
    pskv_py_batch_free(batch);
}

/* One thread at a time: pskv.Ticket holds a lock. */
static PyObject *request_wait(PyObject *object, PyObject *args)
{
    request_object *self = (request_object *)object;
    long long timeout_ms;
    if (!PyArg_ParseTuple(args, "L", &timeout_ms))
        return NULL;
    if (self->batch)
        await_outcome(self, timeout_ms);
    if (PyErr_Occurred() ||
        !pskv_py_store_succeeded(self->store, self->outcome.status, &self->outcome))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *request_done(PyObject *object, PyObject *unused)
{
    (void)unused;
    request_object *self = (request_object *)object;
    if (self->batch && self->is_save)
        return PyBool_FromLong(!pskv_is_pending(self->store->store, self->batch->ticket));
    if (self->batch)
        await_outcome(self, 0);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(!self->batch);
}

static void request_dealloc(PyObject *object)
{
    request_object *self = (request_object *)object;
    if (self->batch)
        append_dropped(self->store, self->batch);
    Py_DECREF(self->store);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef request_methods[] = {
    {"wait", request_wait, METH_VARARGS, NULL},
    {"done", request_done, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject pskv_py_request_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Request",
    .tp_basicsize = sizeof(request_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = request_dealloc,
    .tp_methods = request_methods,
};
