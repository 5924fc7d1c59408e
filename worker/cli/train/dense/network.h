/* The dense models: fully connected layers with ReLU between them and softmax at the end. This is
 * arithmetic only; the trainer moves weights and gradients between the steps of a pass. */
#pragma once

#include "pskv.h"
#include "worker/cli/common/score.h"
#include "worker/cli/train/model_limits.h"

typedef struct pskv_parameter {
    char key[24];
    uint32_t ndim;
    uint64_t shape[2], count;
    float *value, *gradient;
} pskv_parameter;

typedef struct pskv_layer {
    size_t inputs, outputs;
    pskv_parameter weight; /* outputs x inputs */
    pskv_parameter bias;
    float *output; /* rows x outputs */
    float *delta;  /* the loss's gradient with respect to `output`, before any ReLU */
} pskv_layer;

/* The network owns all its arrays. */
typedef struct pskv_network {
    size_t num_layers, max_rows;
    pskv_layer layers[PSKV_NETWORK_MAX_LAYERS];
    float *input;     /* rows x inputs, for the caller to fill */
    uint32_t *labels; /* one for each row, for the caller to fill */
} pskv_network;

/* `widths` has num_layers + 1 entries, from the inputs to the classes. Free the network whether
 * or not this succeeds. */
pskv_status pskv_network_create(const size_t *widths, size_t num_layers, size_t max_rows,
                                uint64_t seed, pskv_network *network, pskv_error *error);
void pskv_network_free(pskv_network *network);

/* Call for each layer, first to last. */
void pskv_network_forward(pskv_network *network, size_t layer, size_t rows);

/* After the forward pass: adds the rows to `score`, and prepares the backward pass. */
void pskv_network_score(pskv_network *network, size_t rows, pskv_score *score);

/* Call for each layer, last to first. Gives its gradients of the mean loss, after which the pass
 * no longer reads that layer's parameters. */
void pskv_network_backward(pskv_network *network, size_t layer, size_t rows);

/* A hash of the bits of all parameters. */
uint64_t pskv_network_checksum(const pskv_network *network);

/* `threads` 0 means one, unless the environment tells OpenBLAS otherwise. */
void pskv_network_use_threads(int threads);
