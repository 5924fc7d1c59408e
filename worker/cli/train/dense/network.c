#include "worker/cli/train/dense/network.h"

#include <cblas.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"

/* Uniform within 1/sqrt(inputs), as PyTorch starts a linear layer. */
static bool fill_parameter(pskv_parameter *parameter, size_t inputs, uint64_t *random)
{
    parameter->value = calloc(parameter->count, sizeof(float));
    parameter->gradient = calloc(parameter->count, sizeof(float));
    if (!parameter->value || !parameter->gradient)
        return false;
    double bound = 1 / sqrt((double)inputs);
    for (uint64_t i = 0; i < parameter->count; i++)
        parameter->value[i] = (float)(bound * (2 * pskv_random_unit(random) - 1));
    return true;
}

static bool create_layer(pskv_layer *layer, size_t number, size_t max_rows, uint64_t *random)
{
    size_t inputs = layer->inputs, outputs = layer->outputs;
    layer->weight =
        (pskv_parameter){.ndim = 2, .shape = {outputs, inputs}, .count = outputs * inputs};
    layer->bias = (pskv_parameter){.ndim = 1, .shape = {outputs}, .count = outputs};
    snprintf(layer->weight.key, sizeof layer->weight.key, "fc%zu.weight", number);
    snprintf(layer->bias.key, sizeof layer->bias.key, "fc%zu.bias", number);
    layer->output = calloc(max_rows * outputs, sizeof(float));
    layer->delta = calloc(max_rows * outputs, sizeof(float));
    return layer->output && layer->delta && fill_parameter(&layer->weight, inputs, random) &&
           fill_parameter(&layer->bias, inputs, random);
}

pskv_status pskv_network_create(const size_t *widths, size_t num_layers, size_t max_rows,
                                uint64_t seed, pskv_network *network, pskv_error *error)
{
    PSKV_ASSERT(num_layers >= 1 && num_layers <= PSKV_NETWORK_MAX_LAYERS);
    *network = (pskv_network){.num_layers = num_layers, .max_rows = max_rows};
    network->input = calloc(max_rows * widths[0], sizeof(float));
    network->labels = calloc(max_rows, sizeof(uint32_t));
    bool made = network->input && network->labels;
    uint64_t random = pskv_mix(seed);
    for (size_t i = 0; i < num_layers && made; i++) {
        network->layers[i] = (pskv_layer){.inputs = widths[i], .outputs = widths[i + 1]};
        made = create_layer(&network->layers[i], i + 1, max_rows, &random);
    }
    if (!made)
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no memory for the model: lower --hidden or --batch-size");
    return PSKV_OK;
}

void pskv_network_free(pskv_network *network)
{
    for (size_t i = 0; i < network->num_layers; i++) {
        pskv_layer *layer = &network->layers[i];
        free(layer->bias.gradient);
        free(layer->bias.value);
        free(layer->weight.gradient);
        free(layer->weight.value);
        free(layer->delta);
        free(layer->output);
    }
    free(network->labels);
    free(network->input);
}

static const float *input_of(const pskv_network *network, size_t layer)
{
    return layer ? network->layers[layer - 1].output : network->input;
}

void pskv_network_forward(pskv_network *network, size_t layer, size_t rows)
{
    pskv_layer *l = &network->layers[layer];
    int inputs = (int)l->inputs, outputs = (int)l->outputs;
    for (size_t row = 0; row < rows; row++)
        memcpy(l->output + row * l->outputs, l->bias.value, l->outputs * sizeof(float));
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)rows, outputs, inputs, 1,
                input_of(network, layer), inputs, l->weight.value, inputs, 1, l->output, outputs);
    if (layer + 1 < network->num_layers)
        for (size_t i = 0; i < rows * l->outputs; i++)
            l->output[i] = l->output[i] < 0 ? 0 : l->output[i];
}

void pskv_network_score(pskv_network *network, size_t rows, pskv_score *score)
{
    pskv_layer *last = &network->layers[network->num_layers - 1];
    size_t classes = last->outputs;
    for (size_t row = 0; row < rows; row++) {
        const float *logits = last->output + row * classes;
        float *delta = last->delta + row * classes;
        size_t best = 0, label = network->labels[row];
        for (size_t c = 1; c < classes; c++)
            best = logits[c] > logits[best] ? c : best;
        float total = 0;
        for (size_t c = 0; c < classes; c++) {
            /* Cut off where later products would be subnormal, which is many times slower. */
            float gap = logits[c] - logits[best];
            total += delta[c] = gap < -40 ? 0 : expf(gap);
        }
        for (size_t c = 0; c < classes; c++)
            delta[c] = (delta[c] / total - (float)(c == label)) / (float)rows;
        score->loss += log((double)total) + logits[best] - logits[label];
        score->correct += best == label;
    }
    score->weight += (double)rows;
    score->rows += (double)rows;
}

void pskv_network_backward(pskv_network *network, size_t layer, size_t rows)
{
    pskv_layer *l = &network->layers[layer];
    int inputs = (int)l->inputs, outputs = (int)l->outputs;
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, outputs, inputs, (int)rows, 1, l->delta,
                outputs, input_of(network, layer), inputs, 0, l->weight.gradient, inputs);
    memset(l->bias.gradient, 0, l->outputs * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < l->outputs; i++)
            l->bias.gradient[i] += l->delta[row * l->outputs + i];
    if (layer == 0)
        return;
    pskv_layer *below = l - 1;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)rows, inputs, outputs, 1, l->delta,
                outputs, l->weight.value, inputs, 0, below->delta, inputs);
    for (size_t i = 0; i < rows * l->inputs; i++)
        below->delta[i] = below->output[i] > 0 ? below->delta[i] : 0;
}

uint64_t pskv_network_checksum(const pskv_network *network)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < network->num_layers; i++) {
        const pskv_layer *l = &network->layers[i];
        sum = pskv_mix(sum ^ pskv_hash(l->weight.value, l->weight.count * sizeof(float)));
        sum = pskv_mix(sum ^ pskv_hash(l->bias.value, l->bias.count * sizeof(float)));
    }
    return sum;
}

void pskv_network_use_threads(int threads)
{
    /* OpenBLAS would take every core, and workers and servers on one host would fight for them. */
    if (threads || !(getenv("OPENBLAS_NUM_THREADS") || getenv("OMP_NUM_THREADS")))
        openblas_set_num_threads(threads ? threads : 1);
}
