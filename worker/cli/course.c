#include "worker/cli/course.h"

#include <math.h>

#include "common/error.h"
#include "common/memory.h"
#include "worker/cli/job.h"

pskv_course pskv_course_start(pskv_store *store, const pskv_train_flags *flags)
{
    pskv_shard_options shard = PSKV_SHARD_OPTIONS_INIT;
    shard.num_parts = flags->num_parts >= 0 ? (uint32_t)flags->num_parts : pskv_num_workers(store);
    shard.part_index = flags->part_index >= 0 ? (uint32_t)flags->part_index : pskv_rank(store);
    shard.shuffle = !flags->no_shuffle;
    shard.seed = (uint64_t)flags->seed;
    return (pskv_course){.store = store, .flags = flags, .shard = shard};
}

/* A round is one update however many workers are in it; otherwise every push is one. */
pskv_status pskv_course_plan(pskv_course *course, uint64_t shard_rows, pskv_error *error)
{
    const pskv_train_flags *flags = course->flags;
    double per_epoch = ceil((double)shard_rows / (double)flags->batch_size);
    bool in_rounds = flags->store.mode == PSKV_MODE_SYNC;
    pskv_status status =
        (in_rounds ? pskv_job_max : pskv_job_sum)(course->store, &per_epoch, 1, error);
    if (status != PSKV_OK)
        return status;
    if (per_epoch == 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "every worker's shard is empty: check --num-parts and --part-index");
    double enough = fmax(flags->least_epochs, ceil(flags->least_updates / per_epoch));
    course->shard_rows = shard_rows;
    course->epochs = flags->epochs >= 0 ? (uint64_t)flags->epochs : (uint64_t)enough;
    course->total_updates = per_epoch * (double)course->epochs;
    return PSKV_OK;
}

static pskv_status run_epoch(pskv_course *course, pskv_course_epoch *epoch, void *context,
                             pskv_error *error)
{
    pskv_score score = {0};
    pskv_progress_begin_epoch(&course->progress);
    pskv_status status = epoch(context, &score, error);
    /* A worker with a shorter shard sits out the others' last rounds here. */
    if (status == PSKV_OK)
        status = pskv_job_sum_score(course->store, &score, error);
    if (status == PSKV_OK)
        pskv_progress_end_epoch(&course->progress, &score);
    return status;
}

pskv_status pskv_course_run(pskv_course *course, pskv_course_epoch *epoch, void *context,
                            pskv_error *error)
{
    pskv_status status = PSKV_OK;
    course->progress = pskv_progress_start(course->epochs, pskv_rank(course->store) != 0);
    for (; status == PSKV_OK && course->shard.epoch < course->epochs; course->shard.epoch++)
        status = run_epoch(course, epoch, context, error);
    pskv_progress_clear(&course->progress);
    if (status == PSKV_ERR_NONFINITE)
        pskv_error_prefix(error, "training diverged (try a lower --lr)");
    return status;
}

static double schedule_factor(const pskv_course *course, double updates)
{
    double warmup = (double)course->flags->warmup;
    if (updates < warmup)
        return (updates + 1) / warmup;
    double done = fmin((updates - warmup) / fmax(course->total_updates - warmup, 1), 1);
    if (course->flags->schedule == PSKV_SCHEDULE_COSINE)
        return (1 + cos(M_PI * done)) / 2;
    return course->flags->schedule == PSKV_SCHEDULE_LINEAR ? 1 - done : 1;
}

/* Workers with uneven shards take different numbers of steps, but see the same version. */
pskv_status pskv_course_follow_schedule(pskv_course *course, const char *key, pskv_error *error)
{
    if (course->flags->schedule == PSKV_SCHEDULE_CONSTANT && !course->flags->warmup)
        return PSKV_OK;
    uint64_t version;
    pskv_status status = pskv_version(course->store, key, &version, error);
    if (status != PSKV_OK)
        return status;
    double lr = course->flags->optimizer.lr * schedule_factor(course, (double)version);
    return pskv_set_lr(course->store, NULL, 0, lr, error);
}

void pskv_course_note_step(pskv_course *course, const pskv_score *so_far)
{
    if (so_far->weight == 0)
        return;
    double fraction = fmin(so_far->rows / (double)course->shard_rows, 1);
    pskv_progress_step(&course->progress, fraction, so_far);
    pskv_number numbers[] = {{"epoch", (double)course->shard.epoch + fraction},
                             {"loss", so_far->loss / so_far->weight},
                             {"accuracy", so_far->correct / so_far->weight}};
    /* If the store has failed, the next request says so. */
    pskv_report(course->store, numbers, PSKV_COUNT(numbers), NULL);
}

void pskv_course_print_job(const pskv_store *store)
{
    uint32_t workers = pskv_num_workers(store), servers = pskv_num_servers(store);
    printf(", with %u worker%s and %u server%s\n", workers, workers == 1 ? "" : "s", servers,
           servers == 1 ? "" : "s");
}
