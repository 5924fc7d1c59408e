#include "keys.h"

#include "arguments.h"

static PyObject *init_batch(pskv_py_store *self, const pskv_py_batch *batch,
                            const pskv_key_options *options)
{
    pskv_tensor *tensors = pskv_py_batch_tensors(batch);
    if (!tensors)
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_init(self->store, tensors, batch->num_items, options, &error);
    PyObject *result = pskv_py_store_finish(self, &call, status, &error);
    PyMem_Free(tensors);
    return result;
}

PyObject *pskv_py_init(PyObject *object, PyObject *args)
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

PyObject *pskv_py_key_name(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    uint32_t number;
    if (!PyArg_ParseTuple(args, "I", &number))
        return NULL;
    const char *name;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_key_name(self->store, number, &name, &error);
    pskv_py_call_end(&call);
    return pskv_py_store_succeeded(self, status, &error) ? Py_BuildValue("z", name) : NULL;
}

PyObject *pskv_py_describe(PyObject *object, PyObject *args)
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
    return Py_BuildValue("iNiiIiKidKIKi", (int)info.dtype, shape, (int)info.reduce, (int)info.mode,
                         info.staleness, info.table, (unsigned long long)info.rows,
                         (int)info.compression, info.threshold, (unsigned long long)info.max_bytes,
                         info.min_count, (unsigned long long)info.ttl, (int)info.missing);
}

PyObject *pskv_py_version(PyObject *object, PyObject *args)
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

PyObject *pskv_py_wait_version(PyObject *object, PyObject *args)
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

PyObject *pskv_py_set_optimizer(PyObject *object, PyObject *args)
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
    PyObject *result = pskv_py_store_finish(self, &call, status, &error);
    PyMem_Free((void *)keys);
    return result;
}

PyObject *pskv_py_set_lr(PyObject *object, PyObject *args)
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
    PyObject *result = pskv_py_store_finish(self, &call, status, &error);
    PyMem_Free((void *)keys);
    return result;
}
