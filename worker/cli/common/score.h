/* How well a model did on some examples. Start from zeroes. */
#pragma once

/* All fields are sums. An example counts in `loss` and `correct` by its weight, which is usually
 * 1. */
typedef struct pskv_score {
    double loss, correct, weight, rows;
} pskv_score;
