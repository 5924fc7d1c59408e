/* pskv._core: pskv.h for the package's Python code. pskv/_core.pyi describes it. */
#include "block.h"
#include "dlpack.h"
#include "exit.h"
#include "lookup.h"
#include "reader.h"
#include "request.h"
#include "store_type.h"

static PyObject *fail_exit(PyObject *module, PyObject *args)
{
    (void)module;
    const char *reason;
    if (!PyArg_ParseTuple(args, "s", &reason))
        return NULL;
    pskv_py_exit_fail(reason);
    Py_RETURN_NONE;
}

static PyObject *set_exit_reason(PyObject *module, PyObject *args)
{
    (void)module;
    const char *reason;
    if (!PyArg_ParseTuple(args, "s", &reason))
        return NULL;
    pskv_py_exit_set_reason(reason);
    Py_RETURN_NONE;
}

static PyObject *thread_has_called(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    return PyBool_FromLong(pskv_py_call_thread_has_called());
}

static PyMethodDef functions[] = {
    {"fail_exit", fail_exit, METH_VARARGS, NULL},
    {"hash_ids", pskv_py_hash_ids, METH_VARARGS, NULL},
    {"set_exit_reason", set_exit_reason, METH_VARARGS, NULL},
    {"shard", pskv_py_shard, METH_VARARGS, NULL},
    {"thread_has_called", thread_has_called, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "pskv._core",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &pskv_py_store_type) < 0 ||
                   PyModule_AddType(module, &pskv_py_request_type) < 0 ||
                   PyModule_AddType(module, &pskv_py_block_type) < 0 ||
                   PyModule_AddType(module, &pskv_py_lookup_type) < 0 ||
                   PyModule_AddType(module, &pskv_py_gradient_type) < 0 ||
                   PyModule_AddType(module, &pskv_py_reader_type) < 0 ||
                   PyModule_AddType(module, &pskv_py_tensor_type) < 0 ||
                   PyModule_AddStringConstant(module, "VERSION", PSKV_VERSION) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_MIN_COUNT", PSKV_MAX_MIN_COUNT) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_TTL", PSKV_MAX_TTL) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_DIMS", PSKV_MAX_DIMS) < 0))
        Py_CLEAR(module);
    return module;
}
