#include "store.h"

#include "exit.h"

static bool is_fatal(pskv_status status)
{
    return status == PSKV_ERR_DEADLOCK || status == PSKV_ERR_JOB_FAILED ||
           status == PSKV_ERR_NETWORK || status == PSKV_ERR_REFUSED ||
           status == PSKV_ERR_INTERRUPTED;
}

void pskv_py_store_mark_ended(pskv_py_store *self)
{
    self->ended = true;
    pskv_py_exit_forget(self);
}

bool pskv_py_store_succeeded(pskv_py_store *self, pskv_status status, const pskv_error *error)
{
    /* The program is about to learn of the failure, so its exit need not report it again. */
    if (is_fatal(status))
        pskv_py_store_mark_ended(self);
    return pskv_py_call_succeeded(status, error);
}

PyObject *pskv_py_store_finish(pskv_py_store *self, pskv_py_call *call, pskv_status status,
                               const pskv_error *error)
{
    pskv_py_call_end(call);
    if (!pskv_py_store_succeeded(self, status, error))
        return NULL;
    Py_RETURN_NONE;
}

void pskv_py_store_abort(const pskv_py_store *self, const char *reason)
{
    /* A plain push might not have arrived by the time of the abort. */
    for (const pskv_py_batch *batch = self->before_abort; batch; batch = batch->next)
        pskv_pushpull(self->store, batch->items, batch->num_items, NULL, NULL);
    pskv_abort(self->store, reason);
}
