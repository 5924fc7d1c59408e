#include "worker/cli/job.h"

#include <math.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"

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

static pskv_status out_of_step(uint32_t rank, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "worker %u is out of step: give every worker the same flags", rank);
}

pskv_status pskv_job_broadcast(pskv_store *store, void *bytes, size_t size, pskv_error *error)
{
    pskv_bytes *all = NULL;
    pskv_status status = pskv_allgather(store, bytes, pskv_rank(store) ? 0 : size, &all, error);
    if (status == PSKV_OK && all[0].size != size)
        status = out_of_step(0, error);
    else if (status == PSKV_OK)
        memcpy(bytes, all[0].data, size);
    if (all)
        pskv_bytes_free(all);
    return status;
}

static double add(double a, double b)
{
    return a + b;
}

static pskv_status combine(pskv_store *store, double *values, size_t count,
                           double (*with)(double, double), pskv_error *error)
{
    pskv_bytes *all = NULL;
    pskv_status status = pskv_allgather(store, values, count * sizeof *values, &all, error);
    for (uint32_t rank = 0; status == PSKV_OK && rank < pskv_num_workers(store); rank++) {
        if (all[rank].size != count * sizeof *values) {
            status = out_of_step(rank, error);
            break;
        }
        for (size_t i = 0; i < count; i++) {
            double value;
            memcpy(&value, (const char *)all[rank].data + i * sizeof value, sizeof value);
            values[i] = rank ? with(values[i], value) : value;
        }
    }
    if (all)
        pskv_bytes_free(all);
    return status;
}

pskv_status pskv_job_sum(pskv_store *store, double *values, size_t count, pskv_error *error)
{
    return combine(store, values, count, add, error);
}

pskv_status pskv_job_max(pskv_store *store, double *values, size_t count, pskv_error *error)
{
    return combine(store, values, count, fmax, error);
}

pskv_status pskv_job_sum_score(pskv_store *store, pskv_score *score, pskv_error *error)
{
    double sums[] = {score->loss, score->correct, score->weight, score->rows};
    pskv_status status = pskv_job_sum(store, sums, PSKV_COUNT(sums), error);
    if (status == PSKV_OK)
        *score = (pskv_score){sums[0], sums[1], sums[2], sums[3]};
    return status;
}
