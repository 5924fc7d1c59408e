/* One update of an optimizer, reduced to the scalars that its loop needs. The caller owns the
 * state and counts the updates, so state may be kept for a whole chunk or for a single row. */
#pragma once

#include <stdbool.h>

#include "pskv.h"

#define PSKV_STEP_SLOTS 3

typedef struct pskv_step {
    pskv_optimizer optimizer;
    double rate;          /* the learning rate after bias correction or decay */
    double root_c2;       /* Adam's bias correction of the denominator */
    double largest;       /* that a weight may be, in magnitude */
    bool starts_momentum; /* SGD's buffer is new, and takes the gradient undamped */
} pskv_step;

/* All borrowed, and in the wide dtype. */
typedef struct pskv_step_arrays {
    const void *gradient; /* already rescaled and clipped */
    const void *weights;
    void *new_weights;            /* may be `weights` */
    void *slots[PSKV_STEP_SLOTS]; /* the state; only those in use are touched */
    void *scratch;                /* as long as the weights */
} pskv_step_arrays;

/* `number` counts updates from 1. `starts_momentum` says that no update has used slot 0 yet. */
pskv_step pskv_step_plan(const pskv_optimizer *optimizer, pskv_dtype dtype, uint64_t number,
                         bool starts_momentum);

/* A slot keeps its meaning when hyperparameters change:
 *
 *   rule         0                1                 2
 *   SGD          momentum
 *   Adam, AdamW  mean             mean square       largest mean square
 *   Adagrad      sum of squares
 *   RMSprop      mean square      momentum          mean
 *   FTRL         z                sum of squares
 */
bool pskv_step_uses_slot(const pskv_optimizer *optimizer, size_t slot);
/* Whether the rule takes the square of the gradient. */
bool pskv_step_squares(pskv_rule rule);
/* Writes the `count` starting values of any slot. */
void pskv_step_start_slot(const pskv_optimizer *optimizer, pskv_dtype wide, void *slot,
                          size_t count);
