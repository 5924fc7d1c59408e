#include "common/model/optimizer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tensor/dtype.h"
#include "common/tensor/step.h"

/* Sets of rules. */
enum {
    SGD = 1 << PSKV_RULE_SGD,
    ADAMS = 1 << PSKV_RULE_ADAM | 1 << PSKV_RULE_ADAMW,
    ADAGRAD = 1 << PSKV_RULE_ADAGRAD | 1 << PSKV_RULE_ROWWISE_ADAGRAD,
    RMSPROP = 1 << PSKV_RULE_RMSPROP,
    FTRL = 1 << PSKV_RULE_FTRL,
    OPTIMIZERS = SGD | ADAMS | ADAGRAD | RMSPROP | FTRL,
    EXPLICIT = OPTIMIZERS | 1 << PSKV_RULE_ASSIGN | 1 << PSKV_RULE_ADD,
};

/* No version of the struct will be larger, so a larger size was never set. */
#define MAX_STRUCT_BYTES 4096

typedef enum field_range {
    FLAG, /* an int; all others are doubles */
    NOT_NEGATIVE,
    BELOW_ONE,
    UP_TO_ONE,
    NOT_ZERO,
} field_range;

typedef struct field {
    const char *name;
    size_t offset;
    field_range range;
    unsigned rules;
} field;

#define FIELD(name) #name, offsetof(pskv_optimizer, name)
static const field fields[] = {
    {FIELD(lr), NOT_NEGATIVE, OPTIMIZERS},
    {FIELD(momentum), NOT_NEGATIVE, SGD | RMSPROP},
    {FIELD(dampening), UP_TO_ONE, SGD},
    {FIELD(beta1), BELOW_ONE, ADAMS},
    {FIELD(beta2), BELOW_ONE, ADAMS},
    {FIELD(alpha), UP_TO_ONE, RMSPROP},
    {FIELD(eps), NOT_NEGATIVE, ADAMS | ADAGRAD | RMSPROP},
    {FIELD(lr_decay), NOT_NEGATIVE, ADAGRAD},
    {FIELD(initial_accumulator_value), NOT_NEGATIVE, ADAGRAD},
    {FIELD(l1), NOT_NEGATIVE, FTRL},
    {FIELD(beta), NOT_NEGATIVE, FTRL},
    {FIELD(weight_decay), NOT_NEGATIVE, OPTIMIZERS},
    {FIELD(nesterov), FLAG, SGD},
    {FIELD(amsgrad), FLAG, ADAMS},
    {FIELD(centered), FLAG, RMSPROP},
    {FIELD(rescale), NOT_ZERO, EXPLICIT},
    {FIELD(clip), NOT_NEGATIVE, EXPLICIT},
};

static const struct {
    const char *name;
    pskv_optimizer defaults;
} rules[] = {
    [PSKV_RULE_NONE] = {"none", {0}},
    [PSKV_RULE_ASSIGN] = {"Assign", {.rescale = 1}},
    [PSKV_RULE_ADD] = {"Add", {.rescale = 1}},
    [PSKV_RULE_SGD] = {"SGD", {.lr = 1e-3, .rescale = 1}},
    [PSKV_RULE_ADAM] = {"Adam",
                        {.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .rescale = 1}},
    [PSKV_RULE_ADAMW] = {"AdamW",
                         {.lr = 1e-3,
                          .weight_decay = 0.01,
                          .beta1 = 0.9,
                          .beta2 = 0.999,
                          .eps = 1e-8,
                          .rescale = 1}},
    [PSKV_RULE_ADAGRAD] = {"Adagrad", {.lr = 0.01, .eps = 1e-10, .rescale = 1}},
    [PSKV_RULE_RMSPROP] = {"RMSprop", {.lr = 0.01, .eps = 1e-8, .alpha = 0.99, .rescale = 1}},
    [PSKV_RULE_FTRL] = {"FTRL", {.lr = 0.1, .l1 = 0.01, .beta = 1, .rescale = 1}},
    [PSKV_RULE_ROWWISE_ADAGRAD] = {"RowwiseAdagrad", {.lr = 0.01, .eps = 1e-10, .rescale = 1}},
};

static bool is_rule(pskv_rule rule)
{
    return (unsigned)rule < PSKV_COUNT(rules);
}

const char *pskv_rule_name(pskv_rule rule)
{
    return is_rule(rule) ? rules[rule].name : "an unknown rule";
}

static pskv_optimizer defaults_of(pskv_rule rule)
{
    pskv_optimizer optimizer = rules[rule].defaults;
    optimizer.size = sizeof optimizer;
    optimizer.rule = rule;
    return optimizer;
}

static bool field_is_used(const field *f, pskv_rule rule)
{
    return f->rules >> rule & 1;
}

static size_t field_end(const field *f)
{
    return f->offset + (f->range == FLAG ? sizeof(int) : sizeof(double));
}

static double field_get(const field *f, const pskv_optimizer *optimizer)
{
    const void *at = (const char *)optimizer + f->offset;
    return f->range == FLAG ? *(const int *)at != 0 : *(const double *)at;
}

static void field_set(const field *f, pskv_optimizer *optimizer, double value)
{
    void *at = (char *)optimizer + f->offset;
    if (f->range == FLAG)
        *(int *)at = (int)value;
    else
        *(double *)at = value == 0 ? 0 : value; /* -0 is equal to 0, so must act the same */
}

bool pskv_optimizer_next_field(const pskv_optimizer *optimizer, size_t *cursor, const char **name,
                               double *value)
{
    while (*cursor < PSKV_COUNT(fields)) {
        const field *f = &fields[(*cursor)++];
        if (field_is_used(f, optimizer->rule)) {
            *name = f->name;
            *value = field_get(f, optimizer);
            return true;
        }
    }
    return false;
}

void pskv_optimizer_set_field(pskv_optimizer *optimizer, size_t cursor, double value)
{
    const field *f = &fields[cursor - 1];
    field_set(f, optimizer, f->range == FLAG ? value != 0 : value);
}

/* The shortest text that reads back exactly, so that values which differ look different. */
static pskv_phrase phrase_number(double value)
{
    pskv_phrase phrase;
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(phrase.text, sizeof phrase.text, "%.*g", digits, value);
        if (strtod(phrase.text, NULL) == value)
            break;
    }
    return phrase;
}

/* What the value should have been, or NULL if it is good. */
static const char *range_complaint(field_range range, double value)
{
    if (!isfinite(value))
        return "a finite number";
    switch (range) {
    case NOT_NEGATIVE:
        return value >= 0 ? NULL : "0 or more";
    case BELOW_ONE:
        return value >= 0 && value < 1 ? NULL : "at least 0 and below 1";
    case UP_TO_ONE:
        return value >= 0 && value <= 1 ? NULL : "from 0 to 1";
    case NOT_ZERO:
        return value != 0 ? NULL : "a factor such as 1 (its default)";
    default:
        return NULL;
    }
}

static pskv_status check_size(size_t size, pskv_error *error)
{
    if (size >= offsetof(pskv_optimizer, rule) + sizeof(pskv_rule) && size <= MAX_STRUCT_BYTES)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_ARGUMENT,
                     "the optimizer's size field is %zu: start from PSKV_OPTIMIZER_INIT", size);
}

static pskv_status check_rule(pskv_rule rule, pskv_error *error)
{
    if (is_rule(rule))
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_ARGUMENT, "pskv %s has no update rule number %d", PSKV_VERSION,
                     (int)rule);
}

pskv_status pskv_optimizer_defaults(pskv_rule rule, pskv_optimizer *optimizer, pskv_error *error)
{
    if (!optimizer)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the optimizer to fill in is NULL");
    size_t size = optimizer->size;
    if (check_size(size, error) != PSKV_OK || check_rule(rule, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_optimizer defaults = defaults_of(rule);
    defaults.size = size;
    memset(optimizer, 0, size);
    memcpy(optimizer, &defaults, PSKV_MIN(size, sizeof defaults));
    return PSKV_OK;
}

static pskv_status check_layout(const pskv_optimizer *given, pskv_error *error)
{
    if (check_size(given->size, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    for (size_t i = sizeof *given; i < given->size; i++)
        if (((const char *)given)[i])
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "the optimizer sets a field that is newer than pskv %s", PSKV_VERSION);
    return check_rule(given->rule, error);
}

pskv_status pskv_optimizer_import(const pskv_optimizer *given, pskv_optimizer *checked,
                                  pskv_error *error)
{
    if (!given) {
        *checked = defaults_of(PSKV_RULE_NONE);
        return PSKV_OK;
    }
    if (check_layout(given, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_optimizer result = defaults_of(given->rule);
    for (const field *f = fields; f < fields + PSKV_COUNT(fields); f++) {
        if (!field_is_used(f, result.rule) || field_end(f) > given->size)
            continue;
        double value = field_get(f, given);
        const char *expected = range_complaint(f->range, value);
        if (expected)
            return pskv_fail(error, PSKV_ERR_ARGUMENT, "%s: %s must be %s, not %s",
                             pskv_rule_name(result.rule), f->name, expected,
                             phrase_number(value).text);
        field_set(f, &result, value);
    }
    if (result.nesterov && (result.momentum == 0 || result.dampening != 0))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "SGD: nesterov needs a momentum above 0 and no dampening");
    *checked = result;
    return PSKV_OK;
}

pskv_status pskv_optimizer_check_dtype(const pskv_optimizer *optimizer, pskv_dtype dtype,
                                       pskv_error *error)
{
    if (pskv_dtype_is_float(dtype) || optimizer->rule == PSKV_RULE_NONE)
        return PSKV_OK;
    if (pskv_rule_is_optimizer(optimizer->rule))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%s cannot update %s values: use a floating-point dtype, or Add or Assign",
                         pskv_rule_name(optimizer->rule), pskv_dtype_name(dtype));
    if (optimizer->rescale != 1 || optimizer->clip != 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%s cannot rescale or clip %s values: use a floating-point dtype",
                         pskv_rule_name(optimizer->rule), pskv_dtype_name(dtype));
    return PSKV_OK;
}

bool pskv_optimizer_equal(const pskv_optimizer *a, const pskv_optimizer *b)
{
    if (a->rule != b->rule)
        return false;
    if (memcmp((const char *)a, (const char *)b, sizeof *a) == 0)
        return true;
    for (const field *f = fields; f < fields + PSKV_COUNT(fields); f++)
        if (field_get(f, a) != field_get(f, b))
            return false;
    return true;
}

bool pskv_optimizer_alike(const pskv_optimizer *a, const pskv_optimizer *b)
{
    pskv_optimizer at_that_rate = *a;
    at_that_rate.lr = b->lr;
    return pskv_optimizer_equal(&at_that_rate, b);
}

pskv_phrase pskv_optimizer_describe(const pskv_optimizer *optimizer)
{
    pskv_phrase phrase;
    pskv_text_copy(phrase.text, sizeof phrase.text, pskv_rule_name(optimizer->rule));
    if (!is_rule(optimizer->rule))
        return phrase;
    size_t shown = 0;
    for (const field *f = fields; f < fields + PSKV_COUNT(fields); f++) {
        double value = field_get(f, optimizer);
        bool is_default = value == field_get(f, &rules[optimizer->rule].defaults);
        if (!field_is_used(f, optimizer->rule) ||
            (is_default && f->offset != offsetof(pskv_optimizer, lr)))
            continue;
        pskv_text_append(phrase.text, sizeof phrase.text, "%s%s=%s", shown++ ? ", " : "(", f->name,
                         f->range == FLAG ? "true" : phrase_number(value).text);
    }
    if (shown)
        pskv_text_append(phrase.text, sizeof phrase.text, ")");
    return phrase;
}

bool pskv_optimizer_keeps_master(const pskv_optimizer *optimizer, pskv_dtype dtype)
{
    return pskv_dtype_wide(dtype) != dtype &&
           (optimizer->rule == PSKV_RULE_ADD || pskv_rule_is_optimizer(optimizer->rule));
}

size_t pskv_optimizer_state_bytes(const pskv_optimizer *optimizer, pskv_dtype dtype)
{
    size_t arrays = pskv_optimizer_keeps_master(optimizer, dtype);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        arrays += pskv_step_uses_slot(optimizer, slot);
    return arrays * pskv_dtype_size(pskv_dtype_wide(dtype));
}

pskv_buffer *pskv_optimizer_share(const pskv_optimizer *optimizer)
{
    pskv_buffer *buffer = pskv_buffer_small(sizeof *optimizer);
    *(pskv_optimizer *)buffer->data = *optimizer;
    return buffer;
}
