/* The learning rate and the number of epochs of a sparse model, where the flags leave them open.
 *
 * Every feature of an example takes a step of its own, so the rate must fall as examples have more.
 * Small data needs several epochs if its labels are clean, and is memorised by them if they are
 * not, which only examples that were held out can show. So each worker first trains a throwaway
 * model on four fifths of the data, in a store of its own, and tests it on the rest. */
#pragma once

#include "worker/cli/train/sparse/input.h"
#include "worker/cli/train/train_loop.h"

/* A barrier, after pskv_train_loop_plan. Sets the loop's epochs, and `*lr`. */
pskv_status pskv_rehearsal_choose(pskv_train_loop *loop, pskv_input *input, double *lr,
                                  pskv_error *error);
