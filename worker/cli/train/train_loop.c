#include "worker/cli/train/train_loop.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/train/resume_state.h"

pskv_course pskv_course_start(pskv_team *team, const pskv_train_flags *flags)
{
    pskv_store *store = team->store;
    pskv_shard_options shard = PSKV_SHARD_OPTIONS_INIT;
    shard.num_parts = flags->num_parts >= 0 ? (uint32_t)flags->num_parts : pskv_num_workers(store);
    shard.part_index = flags->part_index >= 0 ? (uint32_t)flags->part_index : pskv_rank(store);
    shard.shuffle = !flags->no_shuffle;
    shard.seed = (uint64_t)flags->seed;
    return (pskv_course){.team = team, .store = store, .flags = flags, .shard = shard};
}

/* A round is one update however many workers are in it; otherwise every push is one. */
pskv_status pskv_course_plan(pskv_course *course, uint64_t shard_rows, pskv_error *error)
{
    const pskv_train_flags *flags = course->flags;
    double per_epoch = ceil((double)shard_rows / (double)flags->batch_size);
    bool in_rounds = flags->store.mode == PSKV_MODE_SYNC;
    pskv_status status =
        (in_rounds ? pskv_team_max : pskv_team_sum)(course->team, &per_epoch, 1, error);
    if (status != PSKV_OK)
        return status;
    if (per_epoch == 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "every worker's shard is empty: check --num-parts and --part-index");
    double enough = fmax(flags->least_epochs, ceil(flags->least_updates / per_epoch));
    course->shard_rows = shard_rows;
    course->epochs = flags->epochs >= 0 ? (uint64_t)flags->epochs : (uint64_t)enough;
    course->updates_per_epoch = per_epoch;
    return PSKV_OK;
}

pskv_status pskv_course_may_step(pskv_course *course, pskv_error *error)
{
    if (!course->flags->checkpoint)
        return PSKV_OK;
    pskv_status status = pskv_ballot_count(&course->ballot, error);
    course->paused =
        status != PSKV_OK || course->ballot.total > 0 || course->steps == course->pause_at;
    if (course->paused)
        return status;
    course->steps++;
    return pskv_ballot_cast(&course->ballot, error);
}

pskv_phrase pskv_course_phrase_place(const pskv_course *course)
{
    pskv_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "after step %" PRIu64 ", %s epoch %" PRIu64,
             course->steps, course->midway ? "in" : "before", course->shard.epoch + 1);
    return phrase;
}

/* A barrier. `*stop` is a signal that some worker has had, or 0. */
static pskv_status confer(pskv_course *course, int *stop, pskv_error *error)
{
    pskv_status status = pskv_ballot_count(&course->ballot, error);
    double highest[] = {course->paused, (double)course->steps, pskv_stop_signal()};
    if (status == PSKV_OK)
        status = pskv_team_max(course->team, highest, PSKV_COUNT(highest), error);
    course->midway = highest[0] > 0;
    course->steps = (uint64_t)highest[1];
    *stop = (int)highest[2];
    return status;
}

static pskv_status end_epoch(pskv_course *course, pskv_error *error)
{
    pskv_status status = pskv_team_sum_score(course->team, &course->score, error);
    course->progress.silent = !pskv_team_leads(course->team);
    if (status == PSKV_OK)
        pskv_progress_end_epoch(&course->progress, &course->score);
    course->score = (pskv_score){0};
    pskv_progress_begin_epoch(&course->progress, ++course->shard.epoch);
    return status;
}

/* Between epochs, restarted workers come in. */
static pskv_status muster(pskv_course *course, pskv_error *error)
{
    course->team->milestone = (pskv_milestone){course->shard.epoch, course->steps, course->skew};
    pskv_status status = pskv_team_muster(course->team, error);
    course->progress.silent = !pskv_team_leads(course->team);
    return status;
}

/* Trains until the epoch ends or the workers pause. One with a shorter shard sits out the others'
 * last rounds in the barrier that follows. */
static pskv_status run_stretch(pskv_course *course, const pskv_pupil *pupil, pskv_error *error)
{
    const pskv_train_flags *flags = course->flags;
    uint64_t every = (uint64_t)flags->checkpoint_every;
    course->pause_at = every ? (course->steps / every + 1) * every : UINT64_MAX;
    course->paused = false;
    int stop = 0;
    pskv_status status = pupil->train(pupil->context, error);
    if (status == PSKV_OK && flags->checkpoint)
        status = confer(course, &stop, error);
    if (status == PSKV_OK && !course->midway)
        status = end_epoch(course, error);
    bool due = !every || course->steps == course->pause_at || course->shard.epoch == course->epochs;
    if (status == PSKV_OK && flags->checkpoint && (due || stop))
        status = pskv_bookmark_save(course, pupil, error);
    if (status == PSKV_OK && !stop && !course->midway)
        status = muster(course, error);
    if (status != PSKV_OK || !stop)
        return status;
    pskv_stop_adopt(stop);
    return pskv_fail(error, PSKV_ERR_INTERRUPTED,
                     "stopped by %s %s, and saved in %s: --resume goes on",
                     stop == SIGINT ? "SIGINT" : "SIGTERM", pskv_course_phrase_place(course).text,
                     flags->checkpoint);
}

/* Moves the course to where the other workers are, or to the checkpoint that it resumes from. */
static pskv_status find_place(pskv_course *course, const pskv_pupil *pupil, pskv_error *error)
{
    pskv_team *team = course->team;
    pskv_status status = PSKV_OK;
    if (pskv_team_is_catching_up(team)) {
        course->shard.epoch = team->milestone.epoch;
        course->steps = team->milestone.steps;
        course->skew = team->milestone.skew;
    } else if (course->flags->checkpoint) {
        status = pskv_bookmark_open(course, pupil, error);
    }
    team->milestone = (pskv_milestone){course->shard.epoch, course->steps, course->skew};
    return status == PSKV_OK ? pskv_team_get_under_way(team, error) : status;
}

pskv_status pskv_course_run(pskv_course *course, const pskv_pupil *pupil, pskv_error *error)
{
    const pskv_train_flags *flags = course->flags;
    course->progress = pskv_progress_start(course->epochs, !pskv_team_leads(course->team));
    pskv_status status = find_place(course, pupil, error);
    if (status == PSKV_OK && flags->checkpoint)
        status = pskv_ballot_open(course->store, flags->store.mode == PSKV_MODE_SYNC,
                                  &course->ballot, error);
    pskv_progress_begin_epoch(&course->progress, course->shard.epoch);
    while (status == PSKV_OK && course->shard.epoch < course->epochs)
        status = run_stretch(course, pupil, error);
    pskv_progress_clear(&course->progress);
    if (status == PSKV_OK && flags->checkpoint)
        pskv_stop_release();
    if (status == PSKV_ERR_NONFINITE)
        pskv_error_prefix(error, "training diverged (try a lower --lr)");
    return status;
}

static double schedule_factor(const pskv_course *course, double updates)
{
    double warmup = (double)course->flags->warmup;
    if (updates < warmup)
        return (updates + 1) / warmup;
    double total = course->updates_per_epoch * (double)course->epochs;
    double done = fmin((updates - warmup) / fmax(total - warmup, 1), 1);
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
    double lr =
        course->flags->optimizer.lr * schedule_factor(course, (double)version + course->skew);
    return pskv_set_lr(course->store, NULL, 0, lr, error);
}

void pskv_course_note_step(pskv_course *course)
{
    const pskv_score *so_far = &course->score;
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
