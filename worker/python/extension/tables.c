#include "tables.h"

#include "arguments.h"

/* The rows of one table. NULL comes with an exception. */
static pskv_py_batch *new_rows(PyObject *layouts, PyObject *values, PyObject *outs, PyObject *ids)
{
    pskv_py_batch *batch = pskv_py_batch_new(layouts, values, outs);
    if (batch && batch->num_items != 1)
        PyErr_SetString(PyExc_TypeError, "expected one table");
    else if (batch && pskv_py_batch_add_ids(batch, ids))
        return batch;
    pskv_py_batch_free(batch);
    return NULL;
}

PyObject *pskv_py_init_table(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_table_options options = PSKV_TABLE_OPTIONS_INIT;
    PyObject *layouts, *values, *ids;
    int dtype, init, missing, reduce, mode;
    pskv_optimizer optimizer;
    if (!PyArg_ParseTuple(args, "OOOiidO&O&O&IO&iiiIO&", &layouts, &values, &ids, &dtype, &init,
                          &options.std, pskv_py_uint64, &options.seed, pskv_py_uint64,
                          &options.rows, pskv_py_uint64, &options.max_bytes, &options.min_count,
                          pskv_py_uint64, &options.ttl, &missing, &reduce, &mode,
                          &options.staleness, pskv_py_optimizer, &optimizer))
        return NULL;
    pskv_py_batch *batch = new_rows(layouts, values, Py_None, ids);
    if (!batch)
        return NULL;
    const pskv_row_item *first_rows = batch->tables;
    options.dtype = (pskv_dtype)dtype;
    options.init = (pskv_initializer)init;
    options.missing = (pskv_missing)missing;
    options.reduce = (pskv_reduce)reduce;
    options.mode = (pskv_mode)mode;
    options.optimizer = optimizer.rule == PSKV_RULE_NONE ? NULL : &optimizer;
    options.dim = first_rows->dim;
    options.values_dtype = first_rows->dtype;
    options.num_values = first_rows->count;
    options.ids = first_rows->ids;
    options.values = first_rows->values;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_init_table(self->store, first_rows->key, &options, &error);
    PyObject *result = pskv_py_store_finish(self, &call, status, &error);
    pskv_py_batch_free(batch);
    return result;
}

PyObject *pskv_py_set_rows(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    PyObject *layouts, *values, *ids;
    if (!PyArg_ParseTuple(args, "OOO", &layouts, &values, &ids))
        return NULL;
    pskv_py_batch *batch = new_rows(layouts, values, Py_None, ids);
    if (!batch)
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_set_rows(self->store, batch->tables, &error);
    PyObject *result = pskv_py_store_finish(self, &call, status, &error);
    pskv_py_batch_free(batch);
    return result;
}

PyObject *pskv_py_delete_rows(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *key;
    Py_buffer ids;
    if (!PyArg_ParseTuple(args, "sy*", &key, &ids))
        return NULL;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status =
        pskv_delete_rows(self->store, key, ids.buf, (uint64_t)ids.len / sizeof(uint64_t), &error);
    PyObject *result = pskv_py_store_finish(self, &call, status, &error);
    PyBuffer_Release(&ids);
    return result;
}

/* Takes rows to fill, with ids that may be written, and a position. Returns how many it filled, and
 * the next position. */
PyObject *pskv_py_scan_rows(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    pskv_row_scan scan = PSKV_ROW_SCAN_INIT;
    PyObject *layouts, *outs, *ids;
    const char *position;
    Py_ssize_t position_bytes;
    if (!PyArg_ParseTuple(args, "OOOy#", &layouts, &outs, &ids, &position, &position_bytes))
        return NULL;
    pskv_py_batch *batch = new_rows(layouts, Py_None, outs, ids);
    if (!batch)
        return NULL;
    const pskv_row_item *rows = batch->tables;
    memcpy(scan.position, position, Py_MIN((size_t)position_bytes, sizeof scan.position));
    scan.key = rows->key;
    scan.dtype = rows->dtype;
    scan.dim = rows->dim;
    scan.capacity = rows->count;
    scan.ids = (uint64_t *)rows->ids;
    scan.out = rows->out;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_scan_rows(self->store, &scan, &error);
    pskv_py_call_end(&call);
    pskv_py_batch_free(batch);
    if (!pskv_py_store_succeeded(self, status, &error))
        return NULL;
    return Py_BuildValue("Ky#", (unsigned long long)scan.count, (const char *)scan.position,
                         (Py_ssize_t)sizeof scan.position);
}

PyObject *pskv_py_table_stats(PyObject *object, PyObject *args)
{
    pskv_py_store *self = (pskv_py_store *)object;
    const char *key;
    if (!PyArg_ParseTuple(args, "s", &key))
        return NULL;
    pskv_table_counts counts = PSKV_TABLE_COUNTS_INIT;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, self->main_thread_id);
    pskv_status status = pskv_table_stats(self->store, key, &counts, &error);
    pskv_py_call_end(&call);
    if (!pskv_py_store_succeeded(self, status, &error))
        return NULL;
    uint64_t all[] = {counts.rows,    counts.candidates, counts.bytes,
                      counts.evicted, counts.expired,    counts.deleted};
    return pskv_py_integers((const int64_t *)all, sizeof all / sizeof *all);
}
