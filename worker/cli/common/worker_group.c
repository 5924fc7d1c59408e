#include "worker/cli/common/worker_group.h"

#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/common/job.h"

/* A key that counts the workers that have finished. Unlike the start-up log, it outlasts them. */
#define FINISHED_KEY "finished"

void pskv_worker_group_free(pskv_worker_group *group)
{
    pskv_byte_vector_free(&group->startup_log);
}

pskv_status pskv_worker_group_end_startup(pskv_worker_group *group, pskv_error *error)
{
    group->startup_ended = true;
    return pskv_job_init_counter(group->store, FINISHED_KEY, PSKV_MODE_ASYNC, error);
}

bool pskv_worker_group_is_chief(const pskv_worker_group *group)
{
    return group->position == 0;
}

bool pskv_worker_group_is_catching_up(const pskv_worker_group *group)
{
    return !group->startup_ended && group->has_peers_log;
}

bool pskv_worker_group_prints(const pskv_worker_group *group)
{
    return pskv_worker_group_is_chief(group) && !pskv_worker_group_is_catching_up(group);
}

static pskv_status out_of_step(uint32_t rank, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "worker %u is out of step: give every worker the same flags", rank);
}

/* An allgather that also counts the live workers, unless `size` is 0: a rank that gives no bytes is
 * dead. The caller frees `*all`, which may be NULL. */
static pskv_status gather(pskv_worker_group *group, const void *bytes, size_t size,
                          pskv_bytes **all, pskv_error *error)
{
    *all = NULL;
    pskv_status status = pskv_allgather(group->store, bytes, size, all, error);
    if (status != PSKV_OK || size == 0)
        return status;
    group->present = 0;
    for (uint32_t rank = 0; rank < pskv_num_workers(group->store); rank++) {
        if (rank == pskv_rank(group->store))
            group->position = group->present;
        group->present += (*all)[rank].size > 0;
    }
    return PSKV_OK;
}

pskv_status pskv_worker_group_count(pskv_worker_group *group, pskv_error *error)
{
    pskv_bytes *all;
    pskv_status status = gather(group, "", 1, &all, error);
    pskv_bytes_free(all);
    return status;
}

/* For a restarted worker that finds all the others gone. */
static pskv_status learn_outcome(pskv_worker_group *group, pskv_error *error)
{
    uint64_t finished = 0;
    pskv_status status = pskv_version(group->store, FINISHED_KEY, &finished, error);
    if (status == PSKV_ERR_NO_KEY) { /* the others died in the start-up */
        group->waits = false;
        return PSKV_OK;
    }
    if (status != PSKV_OK)
        return status;
    if (finished)
        return pskv_fail(error, PSKV_ERR_CLOSED,
                         "this worker was restarted after the last epoch, and has nothing to do");
    return pskv_fail(error, PSKV_ERR_JOB_FAILED,
                     "this worker was restarted, but no other is left to tell it where training "
                     "stands: run the job again, with --resume if it has a --checkpoint");
}

static pskv_status take_log(pskv_worker_group *group, const pskv_bytes *all, pskv_error *error)
{
    size_t head = sizeof group->train_position;
    for (uint32_t rank = 0; rank < pskv_num_workers(group->store); rank++) {
        if (all[rank].size < head)
            continue;
        group->waits = false;
        group->has_peers_log = true;
        memcpy(&group->train_position, all[rank].data, head);
        return pskv_byte_vector_add(&group->startup_log, (const char *)all[rank].data + head,
                                    all[rank].size - head, error);
    }
    return learn_outcome(group, error);
}

/* A barrier that admits restarted workers, and gives them the others' training position and log. A
 * restarted worker has neither, and sends one byte to be counted. */
static pskv_status exchange_logs(pskv_worker_group *group, pskv_error *error)
{
    pskv_byte_vector offer = {0};
    pskv_bytes *all = NULL;
    pskv_status status = pskv_byte_vector_add(
        &offer, &group->train_position, group->waits ? 1 : sizeof group->train_position, error);
    if (status == PSKV_OK && !group->waits)
        status =
            pskv_byte_vector_add(&offer, group->startup_log.data, group->startup_log.size, error);
    if (status == PSKV_OK)
        status = pskv_barrier(group->store, error);
    if (status == PSKV_OK)
        status = gather(group, offer.data, offer.size, &all, error);
    if (status == PSKV_OK && group->waits)
        status = take_log(group, all, error);
    pskv_bytes_free(all);
    pskv_byte_vector_free(&offer);
    return status;
}

pskv_status pskv_worker_group_start(pskv_store *store, pskv_worker_group *group, pskv_error *error)
{
    *group = (pskv_worker_group){.store = store,
                                 .present = pskv_num_workers(store),
                                 .position = pskv_rank(store),
                                 .waits = pskv_restarted(store)};
    return group->waits ? exchange_logs(group, error) : PSKV_OK;
}

pskv_status pskv_worker_group_readmit(pskv_worker_group *group, pskv_error *error)
{
    return group->present < pskv_num_workers(group->store) ? exchange_logs(group, error) : PSKV_OK;
}

static pskv_status replay(pskv_worker_group *group, void *bytes, size_t size, pskv_error *error)
{
    if (size > group->startup_log.size - group->replayed)
        return out_of_step(pskv_rank(group->store), error);
    memcpy(bytes, (const char *)group->startup_log.data + group->replayed, size);
    group->replayed += size;
    return PSKV_OK;
}

typedef double combiner(double, double);

static void combine(double *values, pskv_bytes more, combiner *with)
{
    for (size_t i = 0; i < more.size / sizeof *values; i++) {
        double value;
        memcpy(&value, (const char *)more.data + i * sizeof value, sizeof value);
        values[i] = with(values[i], value);
    }
}

/* `bytes` become the chief's, combined with the others' in order of rank unless `with` is NULL. */
static pskv_status agree(pskv_worker_group *group, void *bytes, size_t size, combiner *with,
                         pskv_error *error)
{
    if (pskv_worker_group_is_catching_up(group))
        return replay(group, bytes, size, error);
    pskv_bytes *all;
    pskv_status status = gather(group, bytes, size, &all, error);
    uint32_t heard = 0;
    for (uint32_t rank = 0; status == PSKV_OK && rank < pskv_num_workers(group->store); rank++) {
        if (!all[rank].data)
            continue;
        if (all[rank].size != size)
            status = out_of_step(rank, error);
        else if (heard++ == 0)
            memcpy(bytes, all[rank].data, size);
        else if (with)
            combine(bytes, all[rank], with);
    }
    pskv_bytes_free(all);
    if (status == PSKV_OK && !group->startup_ended)
        status = pskv_byte_vector_add(&group->startup_log, bytes, size, error);
    return status;
}

pskv_status pskv_worker_group_broadcast(pskv_worker_group *group, void *bytes, size_t size,
                                        pskv_error *error)
{
    return agree(group, bytes, size, NULL, error);
}

static pskv_status replay_vector(pskv_worker_group *group, pskv_byte_vector *vector,
                                 pskv_error *error)
{
    size_t size = 0;
    pskv_status status = replay(group, &size, sizeof size, error);
    if (status != PSKV_OK)
        return status;
    vector->size = 0;
    void *room = pskv_byte_vector_extend(vector, size, error);
    return room ? replay(group, room, size, error) : PSKV_ERR_MEMORY;
}

pskv_status pskv_worker_group_broadcast_vector(pskv_worker_group *group, pskv_byte_vector *vector,
                                               pskv_error *error)
{
    if (pskv_worker_group_is_catching_up(group))
        return replay_vector(group, vector, error);
    pskv_bytes *all;
    pskv_status status = gather(group, vector->data, vector->size, &all, error);
    if (status == PSKV_OK) {
        const pskv_bytes *chief = all;
        while (!chief->size)
            chief++;
        vector->size = 0;
        status = pskv_byte_vector_add(vector, chief->data, chief->size, error);
    }
    pskv_bytes_free(all);
    if (status != PSKV_OK || group->startup_ended)
        return status;
    status = pskv_byte_vector_add(&group->startup_log, &vector->size, sizeof vector->size, error);
    return status == PSKV_OK
               ? pskv_byte_vector_add(&group->startup_log, vector->data, vector->size, error)
               : status;
}

static double add(double a, double b)
{
    return a + b;
}

pskv_status pskv_worker_group_sum(pskv_worker_group *group, double *values, size_t count,
                                  pskv_error *error)
{
    return agree(group, values, count * sizeof *values, add, error);
}

pskv_status pskv_worker_group_max(pskv_worker_group *group, double *values, size_t count,
                                  pskv_error *error)
{
    return agree(group, values, count * sizeof *values, fmax, error);
}

pskv_status pskv_worker_group_sum_score(pskv_worker_group *group, pskv_score *score,
                                        pskv_error *error)
{
    double sums[] = {score->loss, score->correct, score->weight, score->rows};
    pskv_status status = pskv_worker_group_sum(group, sums, PSKV_COUNT(sums), error);
    if (status == PSKV_OK)
        *score = (pskv_score){sums[0], sums[1], sums[2], sums[3]};
    return status;
}

pskv_status pskv_worker_group_conclude(pskv_worker_group *group,
                                       pskv_status (*work)(void *, pskv_error *), void *context,
                                       pskv_error *error)
{
    for (;;) {
        uint32_t before = group->present;
        pskv_status status = work(context, error);
        if (status == PSKV_OK)
            status = pskv_worker_group_count(group, error);
        if (status == PSKV_OK && group->present == before)
            break;
        if (status != PSKV_OK || (status = pskv_worker_group_readmit(group, error)) != PSKV_OK)
            return status;
    }
    pskv_item one = {FINISHED_KEY, PSKV_INT32, 1, .value = &(int32_t){1}};
    return pskv_push(group->store, &one, 1, NULL, error);
}
