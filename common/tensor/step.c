#include "common/tensor/step.h"

#include <math.h>
#include <string.h>

#include "common/tensor/dtype.h"

/* By squaring, because the last bit of pow() depends on the C library and the processor. */
static double power(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1)
            result *= base;
        base *= base;
    }
    return result;
}

static bool is_adagrad(const pskv_optimizer *optimizer)
{
    return optimizer->rule == PSKV_RULE_ADAGRAD || optimizer->rule == PSKV_RULE_ROWWISE_ADAGRAD;
}

pskv_step pskv_step_plan(const pskv_optimizer *optimizer, pskv_dtype dtype, uint64_t number,
                         bool starts_momentum)
{
    pskv_step step = {.optimizer = *optimizer,
                      .rate = optimizer->lr,
                      .largest = pskv_dtype_largest(dtype),
                      .starts_momentum = starts_momentum};
    if (optimizer->rule == PSKV_RULE_ADAM || optimizer->rule == PSKV_RULE_ADAMW) {
        step.rate /= 1 - power(optimizer->beta1, number);
        step.root_c2 = sqrt(1 - power(optimizer->beta2, number));
    } else if (is_adagrad(optimizer)) {
        step.rate /= 1 + (double)(number - 1) * optimizer->lr_decay;
    }
    return step;
}

bool pskv_step_uses_slot(const pskv_optimizer *optimizer, size_t slot)
{
    switch (optimizer->rule) {
    case PSKV_RULE_SGD:
        return slot == 0 && optimizer->momentum != 0;
    case PSKV_RULE_ADAM:
    case PSKV_RULE_ADAMW:
        return slot < 2 || optimizer->amsgrad;
    case PSKV_RULE_ADAGRAD:
    case PSKV_RULE_ROWWISE_ADAGRAD:
        return slot == 0;
    case PSKV_RULE_RMSPROP:
        return slot == 0 || (slot == 1 ? optimizer->momentum != 0 : optimizer->centered != 0);
    case PSKV_RULE_FTRL:
        return slot < 2;
    default:
        return false;
    }
}

bool pskv_step_squares(pskv_rule rule)
{
    return rule > PSKV_RULE_SGD;
}

void pskv_step_start_slot(const pskv_optimizer *optimizer, pskv_dtype wide, void *slot,
                          size_t count)
{
    double start = is_adagrad(optimizer) ? optimizer->initial_accumulator_value : 0;
    float single = (float)start;
    char *bytes = slot;
    if (start == 0)
        memset(slot, 0, count * pskv_dtype_size(wide));
    else if (wide == PSKV_FLOAT64)
        for (size_t i = 0; i < count; i++)
            memcpy(bytes + i * sizeof start, &start, sizeof start);
    else
        for (size_t i = 0; i < count; i++)
            memcpy(bytes + i * sizeof single, &single, sizeof single);
}
