#include "worker/cli/train/train_loop.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/train/resume_state.h"

pskv_train_loop pskv_train_loop_start(pskv_worker_group *group, const pskv_train_flags *flags)
{
    pskv_store *store = group->store;
    pskv_shard_options shard = PSKV_SHARD_OPTIONS_INIT;
    shard.num_parts = flags->num_parts >= 0 ? (uint32_t)flags->num_parts : pskv_num_workers(store);
    shard.part_index = flags->part_index >= 0 ? (uint32_t)flags->part_index : pskv_rank(store);
    shard.shuffle = !flags->no_shuffle;
    shard.seed = (uint64_t)flags->seed;
    return (pskv_train_loop){.group = group, .store = store, .flags = flags, .shard = shard};
}

/* A round is one update however many workers are in it; otherwise every push is one. */
pskv_status pskv_train_loop_plan(pskv_train_loop *loop, uint64_t shard_rows, pskv_error *error)
{
    const pskv_train_flags *flags = loop->flags;
    double per_epoch = ceil((double)shard_rows / (double)flags->batch_size);
    bool in_rounds = flags->store.mode == PSKV_MODE_SYNC;
    pskv_status status = (in_rounds ? pskv_worker_group_max
                                    : pskv_worker_group_sum)(loop->group, &per_epoch, 1, error);
    if (status != PSKV_OK)
        return status;
    if (per_epoch == 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "every worker's shard is empty: check --num-parts and --part-index");
    double enough = fmax(flags->least_epochs, ceil(flags->least_updates / per_epoch));
    loop->shard_rows = shard_rows;
    loop->epochs = flags->epochs >= 0 ? (uint64_t)flags->epochs : (uint64_t)enough;
    loop->updates_per_epoch = per_epoch;
    return PSKV_OK;
}

pskv_status pskv_train_loop_may_step(pskv_train_loop *loop, pskv_error *error)
{
    if (!loop->flags->checkpoint)
        return PSKV_OK;
    pskv_status status = pskv_ballot_count(&loop->ballot, error);
    if (status == PSKV_OK)
        status = pskv_resume_state_check_save(loop, false, error);
    loop->paused = status != PSKV_OK || loop->ballot.total > 0 || loop->steps == loop->pause_at;
    if (loop->paused)
        return status;
    loop->steps++;
    return pskv_ballot_cast(&loop->ballot, error);
}

pskv_phrase pskv_train_loop_phrase_place(const pskv_train_loop *loop)
{
    pskv_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "after step %" PRIu64 ", %s epoch %" PRIu64,
             loop->steps, loop->midway ? "in" : "before", loop->shard.epoch + 1);
    return phrase;
}

/* A barrier in which the workers agree on whether the epoch is unfinished, and on the step count.
 * `*stop` becomes a signal that some worker has caught, or 0. */
static pskv_status agree_on_pause(pskv_train_loop *loop, int *stop, pskv_error *error)
{
    pskv_status status = pskv_ballot_count(&loop->ballot, error);
    double highest[] = {loop->paused, (double)loop->steps, pskv_stop_signal()};
    if (status == PSKV_OK)
        status = pskv_worker_group_max(loop->group, highest, PSKV_COUNT(highest), error);
    loop->midway = highest[0] > 0;
    loop->steps = (uint64_t)highest[1];
    *stop = (int)highest[2];
    return status;
}

static pskv_status end_epoch(pskv_train_loop *loop, pskv_error *error)
{
    pskv_status status = pskv_worker_group_sum_score(loop->group, &loop->score, error);
    loop->progress.silent = !pskv_worker_group_is_chief(loop->group);
    if (status == PSKV_OK)
        pskv_progress_end_epoch(&loop->progress, &loop->score);
    loop->score = (pskv_score){0};
    pskv_progress_begin_epoch(&loop->progress, ++loop->shard.epoch);
    return status;
}

/* Between epochs, restarted workers come in. */
static pskv_status readmit(pskv_train_loop *loop, pskv_error *error)
{
    loop->group->train_position =
        (pskv_train_position){loop->shard.epoch, loop->steps, loop->schedule_offset};
    pskv_status status = pskv_worker_group_readmit(loop->group, error);
    loop->progress.silent = !pskv_worker_group_is_chief(loop->group);
    return status;
}

/* Trains until the epoch ends or the workers pause. A worker with a shorter shard sits out the
 * others' last rounds in the barrier that follows. */
static pskv_status run_until_pause(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error)
{
    const pskv_train_flags *flags = loop->flags;
    uint64_t every = (uint64_t)flags->checkpoint_every;
    loop->pause_at = every ? (loop->steps / every + 1) * every : UINT64_MAX;
    loop->paused = false;
    int stop = 0;
    pskv_status status = model->train(model->context, error);
    if (status == PSKV_OK && flags->checkpoint)
        status = agree_on_pause(loop, &stop, error);
    if (status == PSKV_OK && !loop->midway)
        status = end_epoch(loop, error);
    bool due = !every || loop->steps == loop->pause_at;
    bool is_last = stop || loop->shard.epoch == loop->epochs;
    if (status == PSKV_OK && flags->checkpoint && (due || is_last))
        status = pskv_resume_state_save(loop, model, is_last, error);
    if (status == PSKV_OK && !stop && !loop->midway)
        status = readmit(loop, error);
    if (status != PSKV_OK || !stop)
        return status;
    pskv_stop_adopt(stop);
    return pskv_fail(error, PSKV_ERR_INTERRUPTED,
                     "stopped by %s %s, and saved in %s: --resume goes on",
                     stop == SIGINT ? "SIGINT" : "SIGTERM", pskv_train_loop_phrase_place(loop).text,
                     flags->checkpoint);
}

/* Moves the loop to where the other workers are, or to the checkpoint that it resumes from. */
static pskv_status find_place(pskv_train_loop *loop, const pskv_model_ops *model, pskv_error *error)
{
    pskv_worker_group *group = loop->group;
    pskv_status status = PSKV_OK;
    if (pskv_worker_group_is_catching_up(group)) {
        loop->shard.epoch = group->train_position.epoch;
        loop->steps = group->train_position.steps;
        loop->schedule_offset = group->train_position.schedule_offset;
    } else if (loop->flags->checkpoint) {
        status = pskv_resume_state_open(loop, model, error);
    }
    group->train_position =
        (pskv_train_position){loop->shard.epoch, loop->steps, loop->schedule_offset};
    return status == PSKV_OK ? pskv_worker_group_end_startup(group, error) : status;
}

pskv_status pskv_train_loop_run(pskv_train_loop *loop, const pskv_model_ops *model,
                                pskv_error *error)
{
    const pskv_train_flags *flags = loop->flags;
    loop->progress = pskv_progress_start(loop->epochs, !pskv_worker_group_is_chief(loop->group));
    pskv_status status = find_place(loop, model, error);
    if (status == PSKV_OK && flags->checkpoint)
        status = pskv_ballot_open(loop->store, flags->store.mode == PSKV_MODE_SYNC, &loop->ballot,
                                  error);
    pskv_progress_begin_epoch(&loop->progress, loop->shard.epoch);
    while (status == PSKV_OK && loop->shard.epoch < loop->epochs)
        status = run_until_pause(loop, model, error);
    pskv_progress_clear(&loop->progress);
    if (status == PSKV_OK && flags->checkpoint)
        pskv_stop_release();
    if (status == PSKV_ERR_NONFINITE)
        pskv_error_prefix(error, "training diverged (try a lower --lr)");
    return status;
}

static double schedule_factor(const pskv_train_loop *loop, double updates)
{
    double warmup = (double)loop->flags->warmup;
    if (updates < warmup)
        return (updates + 1) / warmup;
    double total = loop->updates_per_epoch * (double)loop->epochs;
    double done = fmin((updates - warmup) / fmax(total - warmup, 1), 1);
    if (loop->flags->schedule == PSKV_SCHEDULE_COSINE)
        return (1 + cos(M_PI * done)) / 2;
    return loop->flags->schedule == PSKV_SCHEDULE_LINEAR ? 1 - done : 1;
}

/* Workers with uneven shards take different numbers of steps, but see the same version. */
pskv_status pskv_train_loop_follow_schedule(pskv_train_loop *loop, const char *key,
                                            pskv_error *error)
{
    if (loop->flags->schedule == PSKV_SCHEDULE_CONSTANT && !loop->flags->warmup)
        return PSKV_OK;
    uint64_t version;
    pskv_status status = pskv_version(loop->store, key, &version, error);
    if (status != PSKV_OK)
        return status;
    double lr =
        loop->flags->optimizer.lr * schedule_factor(loop, (double)version + loop->schedule_offset);
    return pskv_set_lr(loop->store, NULL, 0, lr, error);
}

void pskv_train_loop_note_step(pskv_train_loop *loop)
{
    const pskv_score *so_far = &loop->score;
    if (so_far->weight == 0)
        return;
    double fraction = fmin(so_far->rows / (double)loop->shard_rows, 1);
    pskv_progress_step(&loop->progress, fraction, so_far);
    pskv_number numbers[] = {{"epoch", (double)loop->shard.epoch + fraction},
                             {"loss", so_far->loss / so_far->weight},
                             {"accuracy", so_far->correct / so_far->weight}};
    /* If the store has failed, the next request says so. */
    pskv_report(loop->store, numbers, PSKV_COUNT(numbers), NULL);
}

void pskv_train_loop_print_job(const pskv_store *store)
{
    uint32_t workers = pskv_num_workers(store), servers = pskv_num_servers(store);
    printf(", with %u worker%s and %u server%s\n", workers, workers == 1 ? "" : "s", servers,
           servers == 1 ? "" : "s");
}
