#include "dlpack.h"

#include "arguments.h"

/* These four are DLPack's binary interface, of major version 1 and of the versions before it. */
typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_unversioned {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_unversioned *self);
} dl_unversioned;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

enum {
    DL_READ_ONLY = 1,
    DL_IS_COPY = 2
};

typedef struct tensor {
    PyObject ob_base;
    dl_unversioned *unversioned; /* it owns one of these two */
    dl_versioned *versioned;
} tensor;

/* Renaming a capsule takes over the duty to call its deleter. */
static bool take_capsule(tensor *self, PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        self->unversioned = PyCapsule_GetPointer(capsule, "dltensor");
        return PyCapsule_SetName(capsule, "used_dltensor") == 0;
    }
    dl_versioned *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!versioned)
        return false;
    if (versioned->major != 1) {
        PyErr_Format(PyExc_BufferError, "DLPack version %u is not known", versioned->major);
        return false;
    }
    self->versioned = versioned;
    return PyCapsule_SetName(capsule, "used_dltensor_versioned") == 0;
}

static PyObject *tensor_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "O", &capsule))
        return NULL;
    tensor *self = (tensor *)type->tp_alloc(type, 0);
    if (self && !take_capsule(self, capsule))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void tensor_dealloc(PyObject *object)
{
    tensor *self = (tensor *)object;
    /* A deleter may run Python code, which must not see an exception that is on its way. */
    PyObject *kind;
    PyObject *exception;
    PyObject *trace;
    PyErr_Fetch(&kind, &exception, &trace);
    if (self->unversioned && self->unversioned->deleter)
        self->unversioned->deleter(self->unversioned);
    if (self->versioned && self->versioned->deleter)
        self->versioned->deleter(self->versioned);
    PyErr_Restore(kind, exception, trace);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *tensor_describe(PyObject *object, PyObject *unused)
{
    (void)unused;
    const tensor *self = (tensor *)object;
    const dl_tensor *it = self->versioned ? &self->versioned->tensor : &self->unversioned->tensor;
    bool read_only = self->versioned && (self->versioned->flags & (DL_READ_ONLY | DL_IS_COPY));
    PyObject *shape = pskv_py_integers(it->shape, it->ndim);
    PyObject *strides = it->strides ? pskv_py_integers(it->strides, it->ndim) : Py_BuildValue("");
    unsigned long long address = (uintptr_t)it->data + it->byte_offset;
    return Py_BuildValue("KNi(iii)NN", address, PyBool_FromLong(read_only), it->device_type,
                         it->type_code, it->bits, it->lanes, shape, strides);
}

static PyMethodDef tensor_methods[] = {
    {"describe", tensor_describe, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject pskv_py_tensor_type = {
    .ob_base = {.ob_base = {.ob_refcnt = 1}},
    .tp_name = "pskv._core.Tensor",
    .tp_basicsize = sizeof(tensor),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = tensor_new,
    .tp_dealloc = tensor_dealloc,
    .tp_methods = tensor_methods,
};
