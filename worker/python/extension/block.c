#include "block.h"

#include "arguments.h"
#include "store_type.h"

typedef struct shared_block {
    PyObject ob_base;
    void *memory;
    uint64_t size;
} shared_block;

static PyObject *block_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    pskv_py_store *store;
    uint64_t size;
    if (!PyArg_ParseTuple(args, "O!O&", &pskv_py_store_type, &store, pskv_py_uint64, &size))
        return NULL;
    shared_block *self = (shared_block *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->size = size;
    pskv_error error;
    pskv_py_call call;
    pskv_py_call_begin(&call, store->main_thread_id);
    pskv_status status = pskv_shared_alloc(store->store, size, &self->memory, &error);
    pskv_py_call_end(&call);
    if (!pskv_py_store_succeeded(store, status, &error))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void block_dealloc(PyObject *object)
{
    pskv_shared_free(((shared_block *)object)->memory);
    Py_TYPE(object)->tp_free(object);
}

static int block_view(PyObject *object, Py_buffer *view, int flags)
{
    const shared_block *self = (shared_block *)object;
    return PyBuffer_FillInfo(view, object, self->memory, (Py_ssize_t)self->size, 0, flags);
}

static PyBufferProcs block_buffer = {.bf_getbuffer = block_view};

PyTypeObject pskv_py_block_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Block",
    .tp_basicsize = sizeof(shared_block),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = block_new,
    .tp_dealloc = block_dealloc,
    .tp_as_buffer = &block_buffer,
};
