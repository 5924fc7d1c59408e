#include "worker/cli/job.h"

pskv_status pskv_job_run(const pskv_options *options, pskv_job_work *work, void *context,
                         pskv_error *error)
{
    pskv_store *store;
    pskv_status status = pskv_open(options, &store, error);
    if (status != PSKV_OK)
        return status;
    status = work(store, context, error);
    if (status == PSKV_OK)
        status = pskv_close(store, error);
    else if (status == PSKV_ERR_INTERRUPTED)
        pskv_close(store, NULL);
    else
        pskv_abort(store, error->message);
    pskv_free(store);
    return status;
}
