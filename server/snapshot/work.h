/* A checkpoint operation that takes a while. It goes in short steps, which the partition's turn and
 * a thread that may wait for the disk take in turn. */
#pragma once

#include "common/wire/data.h"

typedef struct pskv_op_answer {
    pskv_error outcome;
    pskv_checkpoint_op result;
    pskv_slice bytes; /* with a reference */
} pskv_op_answer;

/* The start of each kind's own struct. */
typedef struct pskv_op_work {
    /* In the partition's turn, first of all. Returns whether there is more to do, and otherwise has
     * set `answer`. */
    bool (*go_on)(struct pskv_op_work *self);
    /* On any thread, while the partition has other turns. It touches only the work. */
    void (*use_disk)(struct pskv_op_work *self);
    /* It must not touch the partition. May be NULL. */
    void (*clear)(struct pskv_op_work *self);
    pskv_op_answer answer;
    pskv_slice loads; /* that the disk has given, for the partition to take before it goes on */
} pskv_op_work;
