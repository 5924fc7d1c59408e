#include "worker/cli/train/sparse/fm.h"

#include <math.h>
#include <string.h>

double pskv_fm_probability(double logit)
{
    return 1 / (1 + exp(-logit));
}

/* Leaves the sum of v[i] x[i] in `sums`. Pairing each feature with the sum of those before it
 * takes linear time, and unlike the usual difference of squares it cancels nothing. */
static float forward(const pskv_fm *fm, const pskv_batch *batch, uint64_t example,
                     float *restrict sums)
{
    size_t factors = fm->num_factors;
    float pairs[PSKV_MAX_FACTORS];
    memset(sums, 0, factors * sizeof *sums);
    memset(pairs, 0, factors * sizeof *pairs);
    double logit = fm->bias;
    for (uint64_t i = batch->offsets[example]; i < batch->offsets[example + 1]; i++) {
        const float *row = fm->rows + i * (1 + factors), x = batch->values[i];
        logit += (double)row[0] * x;
        for (size_t f = 0; f < factors; f++) {
            float term = row[1 + f] * x;
            pairs[f] += sums[f] * term;
            sums[f] += term;
        }
    }
    for (size_t f = 0; f < factors; f++)
        logit += pairs[f];
    return (float)logit;
}

static void add_to_score(const pskv_batch *batch, uint64_t example, double logit, pskv_score *score)
{
    double weight = batch->weights[example], margin = batch->labels[example] ? logit : -logit;
    score->loss += weight * (fmax(-margin, 0) + log1p(exp(-fabs(margin))));
    score->correct += weight * ((logit > 0) == (batch->labels[example] != 0));
    score->weight += weight;
    score->rows++;
    /* An infinite logit of the right sign costs nothing, but the model has diverged as well. */
    if (!isfinite(logit))
        score->loss = NAN;
}

float pskv_fm_predict(const pskv_fm *fm, const pskv_batch *batch, uint64_t example,
                      pskv_score *score)
{
    float sums[PSKV_MAX_FACTORS];
    float logit = forward(fm, batch, example, sums);
    add_to_score(batch, example, logit, score);
    return logit;
}

float pskv_fm_differentiate(const pskv_fm *fm, const pskv_batch *batch, float *gradients,
                            pskv_score *score)
{
    size_t factors = fm->num_factors;
    double bias_gradient = 0;
    for (uint64_t example = 0; example < batch->count; example++) {
        float sums[PSKV_MAX_FACTORS];
        float logit = forward(fm, batch, example, sums);
        add_to_score(batch, example, logit, score);
        float slope =
            batch->weights[example] * (float)(pskv_fm_probability(logit) - batch->labels[example]);
        bias_gradient += slope;
        for (uint64_t i = batch->offsets[example]; i < batch->offsets[example + 1]; i++) {
            const float *row = fm->rows + i * (1 + factors), x = batch->values[i];
            float *restrict gradient = gradients + i * (1 + factors);
            gradient[0] = slope * x;
            for (size_t f = 0; f < factors; f++)
                gradient[1 + f] = slope * x * (sums[f] - row[1 + f] * x);
        }
    }
    return (float)bias_gradient;
}
