/* The trainer's checkpoints: what a worker saves beside the keys, so as to go on where it was. */
#pragma once

#include "worker/cli/train/train_loop.h"

/* Once the keys exist: checks the directory and, with --resume, restores its newest
 * checkpoint and moves the loop to where that was saved. */
pskv_status pskv_resume_state_open(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error);
/* A collective that adds a checkpoint. */
pskv_status pskv_resume_state_save(pskv_train_loop *loop, const pskv_model_ops *model,
                                   pskv_error *error);

/* Reads the checkpoint that pskv_resume_state_open will restore, without restoring it. `*found`
 * says whether the trainer saved one there. Its packed features, if any, are added to
 * `features`. */
pskv_status pskv_resume_state_peek(const char *directory, bool *found, pskv_byte_vector *features,
                                   pskv_error *error);
