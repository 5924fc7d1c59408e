/* Optimizers as data: defaults, validation and comparison. The arithmetic is the server's. */
#pragma once

#include <stdbool.h>

#include "common/base/buffer.h"
#include "common/base/text.h"
#include "pskv.h"

/* Such as "SGD"; "none" for PSKV_RULE_NONE. */
const char *pskv_rule_name(pskv_rule rule);

/* Whether the rule treats pushes as gradients, and so has a learning rate and refuses NaN. */
static inline bool pskv_rule_is_optimizer(pskv_rule rule)
{
    return rule >= PSKV_RULE_SGD;
}

/* Checks a struct from a user or a peer, and copies it with the fields that its rule does not use
 * cleared. NULL gives PSKV_RULE_NONE, which uses none. Fields past an older struct's size take
 * their defaults; those of a newer one must be zero. `checked` may be `given`. */
pskv_status pskv_optimizer_import(const pskv_optimizer *given, pskv_optimizer *checked,
                                  pskv_error *error);
/* Refuses a rule that cannot update this dtype. */
pskv_status pskv_optimizer_check_dtype(const pskv_optimizer *optimizer, pskv_dtype dtype,
                                       pskv_error *error);
/* A copy in a buffer, which many can share. */
pskv_buffer *pskv_optimizer_share(const pskv_optimizer *optimizer);
/* For imported optimizers. */
bool pskv_optimizer_equal(const pskv_optimizer *a, const pskv_optimizer *b);
/* The same, but for the learning rate. */
bool pskv_optimizer_alike(const pskv_optimizer *a, const pskv_optimizer *b);
/* Such as "SGD(lr=0.1, momentum=0.9)": the learning rate, and what differs from the defaults. */
pskv_phrase pskv_optimizer_describe(const pskv_optimizer *optimizer);
/* Visits the hyperparameters that the rule uses: start `*cursor` at 0, and stop at false. */
bool pskv_optimizer_next_field(const pskv_optimizer *optimizer, size_t *cursor, const char **name,
                               double *value);
/* Sets the one that was visited last. Import the optimizer afterwards. */
void pskv_optimizer_set_field(pskv_optimizer *optimizer, size_t cursor, double value);
/* Whether a 16-bit key keeps float32 weights, so that small updates are not rounded away. */
bool pskv_optimizer_keeps_master(const pskv_optimizer *optimizer, pskv_dtype dtype);
/* What a server keeps for each element beside the value: master weights and state. */
size_t pskv_optimizer_state_bytes(const pskv_optimizer *optimizer, pskv_dtype dtype);
