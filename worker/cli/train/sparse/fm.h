/* The sparse models' arithmetic. A feature's row holds its weight w and then its factors v, and
 *
 *     logit = bias + sum of w[i] x[i] + sum over i < j of <v[i], v[j]> x[i] x[j]
 *
 * This is a factorisation machine; with no factors it is logistic regression. */
#pragma once

#include "pskv.h"
#include "worker/cli/common/score.h"
#include "worker/cli/train/model_limits.h"

/* `rows` has a row of 1 + num_factors values for each index of the batch, in the batch's order. */
typedef struct pskv_fm {
    uint32_t num_factors;
    float bias;
    const float *rows;
} pskv_fm;

/* Adds one example of the batch to `score`, and returns its logit. */
float pskv_fm_predict(const pskv_fm *fm, const pskv_batch *batch, uint64_t example,
                      pskv_score *score);

/* Adds the batch to `score`, and gives the gradients of its summed, weighted log loss: those of
 * the rows in `gradients`, laid out like them, and that of the bias as the result. */
float pskv_fm_differentiate(const pskv_fm *fm, const pskv_batch *batch, float *gradients,
                            pskv_score *score);

double pskv_fm_probability(double logit);
