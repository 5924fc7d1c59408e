#include "worker/cli/common/job.h"

#include <stdio.h>

pskv_status pskv_job_run(const pskv_options *options, pskv_job_work *work, void *context,
                         pskv_error *error)
{
    pskv_store *store;
    pskv_status status = pskv_open(options, &store, error);
    if (status != PSKV_OK)
        return status;
    status = work(store, context, error);
    if (status == PSKV_ERR_CLOSED)
        fprintf(stderr, "pskv-worker: note: %s\n", error->message);
    if (status == PSKV_OK || status == PSKV_ERR_CLOSED)
        status = pskv_close(store, error);
    else if (status == PSKV_ERR_INTERRUPTED)
        pskv_close(store, NULL);
    else
        pskv_abort(store, error->message);
    pskv_free(store);
    return status;
}

pskv_status pskv_job_init_counter(pskv_store *store, const char *key, pskv_mode mode,
                                  pskv_error *error)
{
    pskv_optimizer add = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_ADD, &add, NULL);
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.mode = mode;
    options.optimizer = &add;
    options.unsaved = 1;
    pskv_tensor tensor = {key, PSKV_INT32, 0, NULL, &(int32_t){0}};
    return pskv_init(store, &tensor, 1, &options, error);
}
