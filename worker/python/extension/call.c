#include "call.h"

/* Calls nest when a signal handler uses the store. */
static _Thread_local pskv_py_call *current_call;
static _Thread_local bool thread_has_called;

void pskv_py_call_begin(pskv_py_call *call, unsigned long main_thread_id)
{
    *call = (pskv_py_call){
        .handles_signals = PyThread_get_thread_ident() == main_thread_id,
        .outer = current_call,
    };
    thread_has_called = true;
    call->thread = PyEval_SaveThread();
    current_call = call;
}

void pskv_py_call_end(pskv_py_call *call)
{
    current_call = call->outer;
    PyEval_RestoreThread(call->thread);
}

int pskv_py_call_interrupted(void *context)
{
    (void)context;
    pskv_py_call *call = current_call;
    /* Other threads must not take the GIL here: during shutdown, that would end them in the
     * middle of libpskv. */
    if (!call || !call->handles_signals)
        return 0;
    if (!call->interrupted) {
        current_call = NULL;
        PyEval_RestoreThread(call->thread);
        call->interrupted = PyErr_CheckSignals() < 0;
        call->thread = PyEval_SaveThread();
        current_call = call;
    }
    return call->interrupted;
}

bool pskv_py_call_thread_has_called(void)
{
    return thread_has_called;
}

PyObject *pskv_py_call_report(const char *function, const pskv_error *error)
{
    PyObject *errors = PyImport_ImportModule("pskv._errors");
    if (!errors)
        return NULL;
    PyObject *result =
        PyObject_CallMethod(errors, function, "iy", (int)error->status, error->message);
    Py_DECREF(errors);
    return result;
}

bool pskv_py_call_succeeded(pskv_status status, const pskv_error *error)
{
    if (PyErr_Occurred())
        return false;
    if (status == PSKV_OK)
        return true;
    PyObject *exception = pskv_py_call_report("from_status", error);
    if (exception) {
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
        Py_DECREF(exception);
    }
    return false;
}
