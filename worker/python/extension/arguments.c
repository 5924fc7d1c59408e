#include "arguments.h"

const char **pskv_py_strings(PyObject *tuple)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return NULL;
    const char **strings = (const char **)PyMem_Calloc((size_t)count + 1, sizeof *strings);
    if (!strings) {
        PyErr_NoMemory();
        return NULL;
    }
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *item = PyTuple_GET_ITEM(tuple, index);
        if (!PyArg_Parse(item, PyBytes_Check(item) ? "y" : "s", &strings[index])) {
            PyMem_Free((void *)strings);
            return NULL;
        }
    }
    return strings;
}

static int read_hyperparameters(PyObject *fields, pskv_optimizer *to)
{
    static char *names[] = {
        "nesterov", "amsgrad",   "centered", "lr",    "weight_decay",
        "momentum", "dampening", "beta1",    "beta2", "eps",
        "alpha",    "lr_decay",  "l1",       "beta",  "initial_accumulator_value",
        "rescale",  "clip",      NULL,
    };
    PyObject *nothing = PyTuple_New(0);
    if (!nothing)
        return 0;
    int ok = PyArg_ParseTupleAndKeywords(
        nothing, fields, "|$pppdddddddddddddd", names, &to->nesterov, &to->amsgrad, &to->centered,
        &to->lr, &to->weight_decay, &to->momentum, &to->dampening, &to->beta1, &to->beta2, &to->eps,
        &to->alpha, &to->lr_decay, &to->l1, &to->beta, &to->initial_accumulator_value, &to->rescale,
        &to->clip);
    Py_DECREF(nothing);
    return ok;
}

int pskv_py_optimizer(PyObject *object, void *optimizer)
{
    pskv_optimizer *result = optimizer;
    *result = PSKV_OPTIMIZER_INIT;
    if (object == Py_None)
        return 1;
    int rule;
    PyObject *fields;
    if (!PyArg_ParseTuple(object, "iO!", &rule, &PyDict_Type, &fields))
        return 0;
    pskv_error error;
    pskv_status status = pskv_optimizer_defaults((pskv_rule)rule, result, &error);
    return pskv_py_call_succeeded(status, &error) && read_hyperparameters(fields, result);
}

int pskv_py_uint64(PyObject *object, void *number)
{
    *(uint64_t *)number = PyLong_AsUnsignedLongLong(object);
    return !PyErr_Occurred();
}

PyObject *pskv_py_integers(const int64_t *numbers, int64_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t index = 0; tuple && index < count; index++) {
        PyObject *number = PyLong_FromLongLong(numbers[index]);
        if (number)
            PyTuple_SET_ITEM(tuple, index, number);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}
