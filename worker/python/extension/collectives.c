#include "collectives.h"

#include "request.h"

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

PyObject *pskv_py_barrier(PyObject *object, PyObject *unused)
{
    (void)unused;
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_barrier(self->store, &error);
    pskv_py_call_end(&call);
    return end_collective(self, status, &error, NULL, 0, NULL);
}

PyObject *pskv_py_allgather(PyObject *object, PyObject *args)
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

PyObject *pskv_py_save(PyObject *object, PyObject *args)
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

PyObject *pskv_py_restore(PyObject *object, PyObject *args)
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
