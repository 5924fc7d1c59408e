#include "reader.h"

#include <string.h>

#include "arguments.h"

typedef struct reader {
    PyObject ob_base;
    pskv_reader *reader;
    bool busy;    /* a thread is in it, without the GIL */
    bool started; /* a record has been read since the last restart or restore */
} reader;

/* An "O&" converter from pskv._shards.Shard. */
static int read_shard(PyObject *object, void *shard)
{
    pskv_shard_options *to = shard;
    *to = PSKV_SHARD_OPTIONS_INIT;
    return PyArg_ParseTuple(object, "IIIIpO&O&", &to->num_parts, &to->part_index, &to->num_loaders,
                            &to->loader_index, &to->shuffle, pskv_py_uint64, &to->seed,
                            pskv_py_uint64, &to->epoch);
}

PyObject *pskv_py_shard(PyObject *module, PyObject *args)
{
    (void)module;
    uint64_t n;
    uint64_t count;
    pskv_shard_options shard;
    pskv_error error;
    if (!PyArg_ParseTuple(args, "O&O&", pskv_py_uint64, &n, read_shard, &shard) ||
        !pskv_py_call_succeeded(pskv_shard_count(n, &shard, &count, &error), &error))
        return NULL;
    if (count > PY_SSIZE_T_MAX / sizeof(uint64_t))
        return PyErr_NoMemory();
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, 0);
    if (!bytes || PyByteArray_Resize(bytes, (Py_ssize_t)(count * sizeof(uint64_t))) < 0) {
        Py_XDECREF(bytes);
        return NULL;
    }
    void *indices = PyByteArray_AS_STRING(bytes);
    PyThreadState *thread = PyEval_SaveThread();
    pskv_status status = pskv_shard_indices(n, &shard, 0, count, indices, &error);
    PyEval_RestoreThread(thread);
    if (!pskv_py_call_succeeded(status, &error))
        Py_CLEAR(bytes);
    return bytes;
}

PyObject *pskv_py_hash_ids(PyObject *module, PyObject *args)
{
    (void)module;
    Py_buffer bytes;
    Py_buffer offsets;
    Py_buffer ids;
    if (!PyArg_ParseTuple(args, "y*y*w*", &bytes, &offsets, &ids))
        return NULL;
    uint64_t count = (uint64_t)ids.len / sizeof(uint64_t);
    const uint64_t *bounds = offsets.buf;
    pskv_error error = {PSKV_ERR_ARGUMENT, "the strings' offsets do not fit their bytes"};
    pskv_status status = error.status;
    if ((uint64_t)offsets.len / sizeof *bounds > count && bounds[count] <= (uint64_t)bytes.len) {
        PyThreadState *thread = PyEval_SaveThread();
        status = pskv_hash_ids(bytes.buf, bounds, count, ids.buf, &error);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&ids);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&bytes);
    return pskv_py_call_succeeded(status, &error) ? Py_BuildValue("") : NULL;
}

/* ---- Opening ---- */

/* Tuples of names, or None. */
typedef struct column_lists {
    PyObject *features, *ignored, *numeric, *ids;
} column_lists;

static bool read_options(PyObject *fields, pskv_reader_options *to, column_lists *lists)
{
    int format;
    int labels;
    int header;
    Py_ssize_t ignored;
    lists->ids = Py_None; /* a pickled reader need not have the last two fields */
    if (!PyArg_ParseTuple(fields, "iipO&O&iy#cpppzzOOppO|pO", &format, &labels,
                          &to->refuse_infinity, pskv_py_uint64, &to->shuffle_bytes, pskv_py_uint64,
                          &to->skip_lines, &header, &to->long_delimiter, &ignored, &to->decimal,
                          &to->no_quotes, &to->no_comments, &to->multiline, &to->label_column,
                          &to->weight_column, &lists->features, &lists->ignored, &to->ignore_index,
                          &to->hash_columns, &lists->numeric, &to->allow_rounding, &lists->ids))
        return false;
    to->format = (pskv_format)format;
    to->labels = (pskv_labels)labels;
    to->header = (pskv_header)header;
    return true;
}

static const char **optional_strings(PyObject *tuple)
{
    return tuple == Py_None || PyErr_Occurred() ? NULL : pskv_py_strings(tuple);
}

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    pskv_shard_options shard;
    pskv_reader_options options = PSKV_READER_OPTIONS_INIT;
    PyObject *names;
    PyObject *fields;
    PyObject *like = NULL;
    column_lists lists;
    if (!PyArg_ParseTuple(args, "O!O&O|O!", &PyTuple_Type, &names, read_shard, &shard, &fields,
                          type, &like) ||
        !read_options(fields, &options, &lists))
        return NULL;
    /* Only the columns of `like` are read, and they never change, so another thread may use it. */
    options.like = like ? ((reader *)like)->reader : NULL;
    const char **paths = pskv_py_strings(names);
    options.columns = optional_strings(lists.features);
    options.ignore_columns = optional_strings(lists.ignored);
    options.numeric_columns = optional_strings(lists.numeric);
    options.id_columns = optional_strings(lists.ids);
    reader *self = PyErr_Occurred() ? NULL : (reader *)type->tp_alloc(type, 0);
    if (self) {
        uint64_t num_paths = (uint64_t)PyTuple_GET_SIZE(names);
        pskv_error error;
        PyThreadState *thread = PyEval_SaveThread();
        pskv_status status =
            pskv_reader_open(paths, num_paths, &shard, &options, &self->reader, &error);
        PyEval_RestoreThread(thread);
        if (!pskv_py_call_succeeded(status, &error))
            Py_CLEAR(self);
    }
    PyMem_Free((void *)options.id_columns);
    PyMem_Free((void *)options.numeric_columns);
    PyMem_Free((void *)options.ignore_columns);
    PyMem_Free((void *)options.columns);
    PyMem_Free((void *)paths);
    return (PyObject *)self;
}

static void reader_dealloc(PyObject *object)
{
    pskv_reader_free(((reader *)object)->reader);
    Py_TYPE(object)->tp_free(object);
}

/* ---- One thread at a time ---- */

/* Admits one thread at a time. It uses a flag, because a lock held at a fork would hang the
 * child. */
static bool enter(reader *self)
{
    static const pskv_error busy = {
        PSKV_ERR_ARGUMENT, "another thread is using this reader: give each thread its own"};
    if (self->busy)
        return pskv_py_call_succeeded(busy.status, &busy);
    self->busy = true;
    return true;
}

/* Lets other threads in, and returns `result`, which the caller has already built from the reader's
 * memory. */
static PyObject *leave(reader *self, PyObject *result)
{
    self->busy = false;
    return result;
}

/* ---- Reading ---- */

static PyObject *names_of(const char *const *names, uint64_t count)
{
    PyObject *tuple = names ? PyTuple_New((Py_ssize_t)count) : Py_BuildValue("");
    for (uint64_t i = 0; names && tuple && i < count; i++) {
        PyObject *name = PyBytes_FromString(names[i]);
        if (name)
            PyTuple_SET_ITEM(tuple, (Py_ssize_t)i, name);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *reader_describe(PyObject *object, PyObject *unused)
{
    (void)unused;
    pskv_reader_info info = PSKV_READER_INFO_INIT;
    pskv_error error;
    pskv_status status = pskv_reader_describe(((reader *)object)->reader, &info, &error);
    if (!pskv_py_call_succeeded(status, &error))
        return NULL;
    PyObject *columns = names_of(info.columns, info.width);
    PyObject *shape = pskv_py_integers((const int64_t *)info.shape, info.ndim);
    return Py_BuildValue("iKKKNyyINyy#", (int)info.format, (unsigned long long)info.num_files,
                         (unsigned long long)info.file_bytes, (unsigned long long)info.width,
                         columns, info.label_column, info.header, info.idx_type, shape, info.notes,
                         (const char *)info.numeric, (Py_ssize_t)info.width);
}

static PyObject *build_record(const pskv_record *record, bool with_origin)
{
    if (!record->data)
        Py_RETURN_NONE;
    PyObject *data = PyBytes_FromStringAndSize(record->data, (Py_ssize_t)record->length);
    if (!data || !with_origin)
        return data;
    PyObject *key = record->has_key ? PyLong_FromUnsignedLongLong(record->key) : Py_BuildValue("");
    return Py_BuildValue("NO&KN", data, PyUnicode_DecodeFSDefault, record->path,
                         (unsigned long long)record->offset, key);
}

static PyObject *reader_next(PyObject *object, PyObject *with_origin)
{
    reader *self = (reader *)object;
    if (!enter(self))
        return NULL;
    pskv_record record = PSKV_RECORD_INIT;
    pskv_error error;
    /* The first record can take long. For the others, winning the GIL back from a busy thread
     * would take thousands of times longer than reading them. */
    PyThreadState *thread = self->started ? NULL : PyEval_SaveThread();
    pskv_status status = pskv_reader_next(self->reader, &record, &error);
    if (thread)
        PyEval_RestoreThread(thread);
    self->started = true;
    bool ok = pskv_py_call_succeeded(status, &error);
    return leave(self, ok ? build_record(&record, with_origin == Py_True) : NULL);
}

static PyObject *copy_of(const void *data, uint64_t count, size_t element_bytes)
{
    if (!data)
        Py_RETURN_NONE;
    return PyByteArray_FromStringAndSize(data, (Py_ssize_t)(count * element_bytes));
}

static PyObject *build_batch(const pskv_batch *batch)
{
    uint64_t count = batch->count;
    if (count == 0)
        Py_RETURN_NONE;
    uint64_t ragged = batch->offsets ? batch->offsets[count] : 0;
    uint64_t num_values = batch->indices ? ragged : count * batch->width;
    return Py_BuildValue("KNNNNNNy#", (unsigned long long)count,
                         copy_of(batch->labels, count * batch->num_labels, sizeof(float)),
                         copy_of(batch->weights, count, sizeof(float)),
                         copy_of(batch->ids, count * batch->num_ids, sizeof(uint64_t)),
                         copy_of(batch->offsets, count + 1, sizeof(uint64_t)),
                         copy_of(batch->indices, ragged, sizeof(uint64_t)),
                         copy_of(batch->values, num_values, sizeof(float)), batch->bytes,
                         (Py_ssize_t)ragged);
}

static PyObject *reader_next_batch(PyObject *object, PyObject *size)
{
    reader *self = (reader *)object;
    uint64_t max_rows;
    if (!pskv_py_uint64(size, &max_rows) || !enter(self))
        return NULL;
    pskv_batch batch = PSKV_BATCH_INIT;
    pskv_error error;
    PyThreadState *thread = PyEval_SaveThread();
    pskv_status status = pskv_reader_next_batch(self->reader, max_rows, &batch, &error);
    PyEval_RestoreThread(thread);
    return leave(self, pskv_py_call_succeeded(status, &error) ? build_batch(&batch) : NULL);
}

/* ---- Positions ---- */

static PyObject *reader_restart(PyObject *object, PyObject *part)
{
    reader *self = (reader *)object;
    pskv_shard_options shard;
    if (!read_shard(part, &shard) || !enter(self))
        return NULL;
    pskv_error error;
    PyThreadState *thread = PyEval_SaveThread();
    pskv_status status = pskv_reader_restart(self->reader, &shard, &error);
    PyEval_RestoreThread(thread);
    self->started = false;
    return leave(self, pskv_py_call_succeeded(status, &error) ? Py_BuildValue("") : NULL);
}

static PyObject *reader_save(PyObject *object, PyObject *unused)
{
    (void)unused;
    reader *self = (reader *)object;
    if (!enter(self))
        return NULL;
    pskv_reader_position position;
    pskv_error error;
    PyThreadState *thread = PyEval_SaveThread();
    pskv_status status = pskv_reader_save(self->reader, &position, &error);
    PyEval_RestoreThread(thread);
    if (!pskv_py_call_succeeded(status, &error))
        return leave(self, NULL);
    return leave(self, PyBytes_FromStringAndSize((char *)position.bytes, sizeof position.bytes));
}

static PyObject *reader_restore(PyObject *object, PyObject *args)
{
    static const pskv_error wrong_size = {PSKV_ERR_ARGUMENT,
                                          "a position is the 128 bytes that Reader.save returned"};
    reader *self = (reader *)object;
    pskv_reader_position position;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &bytes, &size))
        return NULL;
    if (size != sizeof position.bytes) {
        pskv_py_call_succeeded(wrong_size.status, &wrong_size);
        return NULL;
    }
    if (!enter(self))
        return NULL;
    memcpy(position.bytes, bytes, sizeof position.bytes);
    uint64_t epoch;
    pskv_error error;
    PyThreadState *thread = PyEval_SaveThread();
    pskv_status status = pskv_reader_restore(self->reader, &position, &epoch, &error);
    PyEval_RestoreThread(thread);
    self->started = false;
    bool ok = pskv_py_call_succeeded(status, &error);
    return leave(self, ok ? PyLong_FromUnsignedLongLong(epoch) : NULL);
}

static PyMethodDef reader_methods[] = {
    {"describe", reader_describe, METH_NOARGS, NULL},
    {"next", reader_next, METH_O, NULL},
    {"next_batch", reader_next_batch, METH_O, NULL},
    {"restart", reader_restart, METH_O, NULL},
    {"save", reader_save, METH_NOARGS, NULL},
    {"restore", reader_restore, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject pskv_py_reader_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Reader",
    .tp_basicsize = sizeof(reader),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = reader_new,
    .tp_dealloc = reader_dealloc,
    .tp_methods = reader_methods,
};
