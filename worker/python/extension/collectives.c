#include "collectives.h"

#include "arguments.h"
#include "batch.h"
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

/* Fills the caller's list, since some errors come with an answer. Takes over `all`. */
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

/* `ticket` is NULL for a save that blocks. */
static PyObject *save(pskv_py_store *self, const char *directory, const pskv_save_options *options,
                      pskv_ticket *ticket)
{
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = ticket ? pskv_save_async(self->store, directory, options, ticket, &error)
                                : pskv_save(self->store, directory, options, &error);
    pskv_py_call_end(&call);
    return end_collective(self, status, &error, NULL, 0, NULL);
}

static PyObject *parse_and_save(pskv_py_store *self, PyObject *args, pskv_ticket *ticket)
{
    pskv_save_options options = PSKV_SAVE_OPTIONS_INIT;
    const char *directory, *state;
    Py_ssize_t size, num_private = 0;
    PyObject *layouts = NULL, *values = Py_None;
    if (!PyArg_ParseTuple(args, "yy#Ip|OOnz", &directory, &state, &size, &options.keep,
                          &options.full, &layouts, &values, &num_private, &options.required))
        return NULL;
    options.state = (pskv_bytes){state, (uint64_t)size};
    if (!layouts)
        return save(self, directory, &options, ticket);
    pskv_py_batch *batch = pskv_py_batch_new(layouts, values, Py_None);
    pskv_tensor *tensors = batch ? pskv_py_batch_tensors(batch) : NULL;
    options.tensors = tensors;
    options.num_tensors = batch ? batch->num_items : 0;
    options.num_private = (uint64_t)num_private;
    PyObject *result = tensors ? save(self, directory, &options, ticket) : NULL;
    PyMem_Free(tensors);
    pskv_py_batch_free(batch);
    return result;
}

PyObject *pskv_py_save(PyObject *object, PyObject *args)
{
    return parse_and_save((pskv_py_store *)object, args, NULL);
}

PyObject *pskv_py_save_async(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_ticket ticket = 0;
    PyObject *result = parse_and_save(self, args, &ticket);
    Py_XDECREF(result);
    return result ? pskv_py_request_of_save(self, ticket) : NULL;
}

/* Converts a tuple of (saved, key, may_grow), whose strings the result borrows. NULL comes with an
 * exception. */
static pskv_key_choice *parse_choices(PyObject *tuple, uint64_t count)
{
    pskv_key_choice *choices = PyMem_Calloc(count, sizeof *choices);
    if (!choices)
        PyErr_NoMemory();
    for (uint64_t i = 0; choices && i < count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(tuple, (Py_ssize_t)i), "zzp", &choices[i].saved,
                              &choices[i].key, &choices[i].may_grow)) {
            PyMem_Free(choices);
            return NULL;
        }
    }
    return choices;
}

PyObject *pskv_py_restore(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_restore_options options = PSKV_RESTORE_OPTIONS_INIT;
    const char *directory;
    PyObject *list, *chosen = NULL, *names = Py_None;
    if (!PyArg_ParseTuple(args, "yppO!|O!O", &directory, &options.missing_ok, &options.partial,
                          &PyList_Type, &list, &PyTuple_Type, &chosen, &names))
        return NULL;
    const char **keys = names == Py_None ? NULL : pskv_py_strings(names);
    if (names != Py_None && !keys)
        return NULL;
    options.keys = keys;
    options.num_keys = keys ? (uint64_t)PyTuple_GET_SIZE(names) : 0;
    options.num_choices = chosen ? (uint64_t)PyTuple_GET_SIZE(chosen) : 0;
    pskv_key_choice *choices = parse_choices(chosen, options.num_choices);
    if (!choices) {
        PyMem_Free((void *)keys);
        return NULL;
    }
    options.choices = choices;
    pskv_bytes *states = NULL;
    uint32_t count = 0;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_restore(self->store, directory, &options, &states, &count, &error);
    pskv_py_call_end(&call);
    PyMem_Free(choices);
    PyMem_Free((void *)keys);
    return end_collective(self, status, &error, states, count, list);
}

PyObject *pskv_py_inspect(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *directory;
    int missing_ok;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "ypO!", &directory, &missing_ok, &PyList_Type, &list))
        return NULL;
    pskv_bytes *entries = NULL;
    uint32_t count = 0;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_inspect(self->store, directory, missing_ok, &entries, &count, &error);
    pskv_py_call_end(&call);
    return end_collective(self, status, &error, entries, count, list);
}

PyObject *pskv_py_read(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *checkpoint;
    PyObject *layouts, *outs;
    if (!PyArg_ParseTuple(args, "yOO", &checkpoint, &layouts, &outs))
        return NULL;
    pskv_py_batch *batch = pskv_py_batch_new(layouts, Py_None, outs);
    if (!batch)
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_read(self->store, checkpoint, batch->items, batch->num_items, &error);
    pskv_py_call_end(&call);
    pskv_py_batch_free(batch);
    return end_collective(self, status, &error, NULL, 0, NULL);
}
