/* The trainer's checkpoints: what a worker saves beside the keys, so as to go on where it was. */
#pragma once

#include "worker/cli/train/train_loop.h"

/* Once the keys exist: checks the directory and, with --resume, restores its newest
 * checkpoint and moves the loop to where that was saved. */
pskv_status pskv_resume_state_open(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error);
/* A collective. */
pskv_status pskv_resume_state_save(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error);

/* Looks ahead at what pskv_resume_state_open will resume from: `*found` says whether the trainer
 * has a checkpoint there, and its record of the features, if it has one, is added to `features`. */
pskv_status pskv_resume_state_peek(const char *directory, bool *found, pskv_byte_vector *features,
                                   pskv_error *error);
