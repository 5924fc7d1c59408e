/* The trainer's checkpoints: what a worker saves beside the keys, so as to go on where it was. */
#pragma once

#include "worker/cli/train/train_loop.h"

/* Once the keys exist: checks the directory and, with --resume, restores its newest
 * checkpoint and moves the loop to where that was saved. */
pskv_status pskv_resume_state_open(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error);
/* A collective that waits for the save before, and begins another. Only for the run's last does it
 * also wait until the checkpoint is durable. */
pskv_status pskv_resume_state_save(pskv_train_loop *loop, const pskv_model_ops *model, bool is_last,
                                   pskv_error *error);
/* Returns the failure of the save in the background, if that is over or this `waits` for it. One
 * that was lost with a node that the job outlives is none: the scheduler warns of it. */
pskv_status pskv_resume_state_check_save(pskv_train_loop *loop, bool waits, pskv_error *error);

/* Reads the checkpoint that pskv_resume_state_open will restore, without restoring it. `*found`
 * says whether the trainer saved one there. Its packed features, if any, are added to
 * `features`. */
pskv_status pskv_resume_state_peek(const char *directory, bool *found, pskv_byte_vector *features,
                                   pskv_error *error);
