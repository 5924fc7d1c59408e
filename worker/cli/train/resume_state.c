#include "worker/cli/train/resume_state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/claim.h"

/* "pskvrun" and a version. */
#define SIGNATURE UINT64_C(0x026e7572766b7370)
#define SIGNATURE_WITHOUT_FEATURES UINT64_C(0x016e7572766b7370)

/* The terms that must be as they were at the save, for a resume in mid-epoch. */
enum {
    WORKERS,
    NUM_PARTS,
    PART_INDEX,
    BATCH_SIZE,
    NO_SHUFFLE,
    SEED,
    SHARD_ROWS,
    DATA_HASH,
    NUM_TERMS
};
static const char *const term_names[] = {
    "a worker count of", "--num-parts", "--part-index",    "--batch-size",
    "--no-shuffle",      "--seed",      "a shard of size",
};

/* The start of a worker's saved bytes. The size of the packed features follows, then those, and
 * then the model's own bytes. */
typedef struct resume_header {
    uint64_t signature, epoch, midway, steps;
    uint64_t terms[NUM_TERMS];
    double schedule_offset;
    pskv_score score;
} resume_header;

static resume_header make_header(const pskv_train_loop *loop, const pskv_model_ops *model)
{
    const pskv_shard_options *shard = &loop->shard;
    return (resume_header){SIGNATURE,
                           shard->epoch,
                           loop->midway,
                           loop->steps,
                           {pskv_num_workers(loop->store), shard->num_parts, shard->part_index,
                            (uint64_t)loop->flags->batch_size, !shard->shuffle, shard->seed,
                            loop->shard_rows, model->data_hash ^ model->records_hash},
                           loop->schedule_offset,
                           loop->score};
}

pskv_status pskv_resume_state_check_save(pskv_train_loop *loop, bool waits, pskv_error *error)
{
    if (!loop->is_saving || (!waits && pskv_is_pending(loop->store, loop->save_ticket)))
        return PSKV_OK;
    loop->is_saving = false;
    pskv_status status = pskv_wait(loop->store, loop->save_ticket, -1, error);
    return status == PSKV_ERR_SKIPPED ? PSKV_OK : status;
}

pskv_status pskv_resume_state_save(pskv_train_loop *loop, const pskv_model_ops *model, bool is_last,
                                   pskv_error *error)
{
    resume_header own = make_header(loop, model);
    pskv_byte_vector state = {0};
    uint64_t size = model->features.size;
    pskv_status status = pskv_resume_state_check_save(loop, true, error);
    if (status == PSKV_OK)
        status = pskv_byte_vector_add(&state, &own, sizeof own, error);
    if (status == PSKV_OK)
        status = pskv_byte_vector_add(&state, &size, sizeof size, error);
    if (status == PSKV_OK)
        status = pskv_byte_vector_add(&state, model->features.data, size, error);
    if (status == PSKV_OK && loop->midway && model->pack)
        status = model->pack(model->context, &state, error);
    pskv_save_options options = PSKV_SAVE_OPTIONS_INIT;
    options.state = (pskv_bytes){state.data, state.size};
    const char *directory = loop->flags->checkpoint;
    if (status == PSKV_OK)
        status = is_last
                     ? pskv_save(loop->store, directory, &options, error)
                     : pskv_save_async(loop->store, directory, &options, &loop->save_ticket, error);
    loop->is_saving = status == PSKV_OK && !is_last;
    pskv_byte_vector_free(&state);
    return status;
}

/* A worker's bytes in a checkpoint, taken apart. */
typedef struct saved_state {
    resume_header header;
    pskv_bytes features, model;
} saved_state;

/* Moves `size` bytes from the front of `state` to `front`, if there are so many. */
static bool take(pskv_bytes *state, size_t size, pskv_bytes *front)
{
    if (state->size < size)
        return false;
    *front = (pskv_bytes){state->data, size};
    *state = (pskv_bytes){(const char *)state->data + size, state->size - size};
    return true;
}

static bool read_state(pskv_bytes state, saved_state *saved)
{
    *saved = (saved_state){.model = state};
    pskv_bytes part;
    if (!take(&saved->model, sizeof saved->header, &part))
        return false;
    memcpy(&saved->header, part.data, part.size);
    if (saved->header.signature != SIGNATURE)
        return saved->header.signature == SIGNATURE_WITHOUT_FEATURES;
    uint64_t size;
    if (!take(&saved->model, sizeof size, &part))
        return false;
    memcpy(&size, part.data, part.size);
    return take(&saved->model, size, &saved->features);
}

/* Reads the state of the lowest rank that was alive at the save. */
static bool read_first_state(const pskv_bytes *states, uint32_t count, saved_state *saved)
{
    uint32_t rank = 0;
    while (rank + 1 < count && !states[rank].data)
        rank++;
    return count > 0 && read_state(states[rank], saved);
}

pskv_status pskv_resume_state_peek(const char *directory, bool *found, pskv_byte_vector *features,
                                   pskv_error *error)
{
    pskv_path path;
    pskv_status status = pskv_directory_newest(directory, &path, found, error);
    if (status != PSKV_OK || !*found)
        return status;
    pskv_checkpoint checkpoint;
    pskv_bytes *states = NULL;
    saved_state first;
    if ((status = pskv_checkpoint_open(&path, false, &checkpoint, error)) != PSKV_OK)
        pskv_directory_suggest_older(&path, error);
    else
        status = pskv_checkpoint_states(&checkpoint, &states, error);
    *found = status == PSKV_OK && read_first_state(states, checkpoint.num_workers, &first);
    if (*found)
        status = pskv_byte_vector_add(features, first.features.data, first.features.size, error);
    free(states);
    pskv_checkpoint_close(&checkpoint);
    return status;
}

static pskv_status compare(const resume_header *saved, const resume_header *own, pskv_error *error)
{
    for (size_t i = 0; i < PSKV_COUNT(term_names); i++)
        if (saved->terms[i] != own->terms[i])
            return pskv_fail(error, PSKV_ERR_MISMATCH, "it had %s %" PRIu64 ", not %" PRIu64,
                             term_names[i], saved->terms[i], own->terms[i]);
    if (saved->terms[DATA_HASH] != own->terms[DATA_HASH])
        return pskv_fail(error, PSKV_ERR_MISMATCH, "it had other data");
    return PSKV_OK;
}

static pskv_status resume_midway(pskv_train_loop *loop, const pskv_model_ops *model,
                                 const pskv_bytes *states, uint32_t count, pskv_error *error)
{
    pskv_bytes state = states[count == pskv_num_workers(loop->store) ? pskv_rank(loop->store) : 0];
    resume_header own = make_header(loop, model);
    saved_state saved, other;
    bool found = read_state(state, &saved);
    if (saved.header.signature == SIGNATURE_WITHOUT_FEATURES)
        own.terms[DATA_HASH] = model->data_hash;
    pskv_status status = found ? compare(&saved.header, &own, error)
                               : pskv_fail(error, PSKV_ERR_MISMATCH, "it had lost a worker");
    if (status == PSKV_OK && model->unpack)
        status = model->unpack(model->context, saved.model, error);
    if (status == PSKV_ERR_MISMATCH)
        pskv_error_prefix(error,
                          "only with --restart-epoch can this run go on from the one that %s saved "
                          "in the middle of epoch %" PRIu64,
                          loop->flags->checkpoint, loop->shard.epoch + 1);
    loop->midway = true;
    loop->schedule_offset = saved.header.schedule_offset;
    loop->score = saved.header.score;
    for (uint32_t rank = 0; rank < count; rank++)
        loop->progress.rows_before +=
            read_state(states[rank], &other) ? other.header.score.rows : 0;
    return status;
}

/* An epoch may now have more or fewer updates, and the schedule must not jump for that. */
static pskv_status resume_at_start(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error)
{
    uint64_t version = 0;
    pskv_status status = pskv_version(loop->store, model->key, &version, error);
    loop->schedule_offset = (double)loop->shard.epoch * loop->updates_per_epoch - (double)version;
    /* Where pushes are applied on arrival, none must come before all have read the version. */
    return status != PSKV_OK ? status : pskv_worker_group_count(loop->group, error);
}

static pskv_status resume(pskv_train_loop *loop, const pskv_model_ops *model,
                          const pskv_bytes *states, uint32_t count, pskv_error *error)
{
    saved_state first;
    if (!read_first_state(states, count, &first))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "the newest checkpoint in %s was not saved by pskv-worker train: name "
                         "another directory",
                         loop->flags->checkpoint);
    loop->shard.epoch = first.header.epoch;
    loop->steps = first.header.steps;
    pskv_status status = first.header.midway && !loop->flags->restart_epoch
                             ? resume_midway(loop, model, states, count, error)
                             : resume_at_start(loop, model, error);
    if (status == PSKV_OK && pskv_worker_group_is_chief(loop->group))
        printf("resumed %s\n", pskv_train_loop_phrase_place(loop).text);
    return status != PSKV_OK ? status : model->set_rules(model->context, error);
}

/* Refuses to start afresh in a directory with checkpoints, which later saves would remove. */
static pskv_status check_directory(const pskv_train_flags *flags, pskv_error *error)
{
    pskv_path path;
    bool found;
    pskv_status status = pskv_directory_newest(flags->checkpoint, &path, &found, error);
    if (status == PSKV_OK && found && !flags->resume)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s already has a checkpoint: add --resume, or name another directory",
                         flags->checkpoint);
    return status;
}

/* Tries the directory, so that a mistake shows before the training and not at the first save. */
static pskv_status check_writable(const char *directory, pskv_error *error)
{
    pskv_path path;
    pskv_status status = pskv_draft_begin(directory, &path, error);
    if (status == PSKV_OK)
        pskv_draft_abandon(&path);
    return status;
}

pskv_status pskv_resume_state_open(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error)
{
    const pskv_train_flags *flags = loop->flags;
    bool is_chief = pskv_worker_group_is_chief(loop->group);
    pskv_status status = is_chief ? check_directory(flags, error) : PSKV_OK;
    /* A restarted worker would find the claim of its own job. */
    if (status == PSKV_OK && is_chief && !pskv_restarted(loop->store))
        status = pskv_claim_check_free(flags->checkpoint, error);
    if (status != PSKV_OK)
        return status;
    /* Without --resume this finds nothing, and lets a save notice another job's checkpoints. */
    pskv_restore_options options = PSKV_RESTORE_OPTIONS_INIT;
    options.missing_ok = 1;
    pskv_bytes *states = NULL;
    uint32_t count = 0;
    status = pskv_restore(loop->store, flags->checkpoint, &options, &states, &count, error);
    if (status == PSKV_OK && count > 0)
        status = resume(loop, model, states, count, error);
    else if (status == PSKV_OK && is_chief && flags->resume)
        printf("%s has no checkpoint yet: starting afresh\n", flags->checkpoint);
    fflush(stdout);
    pskv_bytes_free(states);
    if (status == PSKV_OK && is_chief && loop->shard.epoch < loop->epochs)
        status = check_writable(flags->checkpoint, error);
    /* The group tells a restarted worker where the job is. */
    return status == PSKV_ERR_SKIPPED ? PSKV_OK : status;
}
