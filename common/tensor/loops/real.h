/* Sums and optimizers in one floating-point type: the body of float32.c and float64.c.
 *
 * An optimizer's options are constant arguments of an inlined function, so each combination gets
 * a loop without branches. */
#include <float.h>
#include <math.h>

#include "common/error.h"
#include "common/tensor/loops/loops.h"

#define SPECIALISED static inline __attribute__((always_inline))

typedef REAL real;
typedef REAL element PSKV_ANYWHERE;

/* Which NaN an operation yields depends on the processor, and on the order in which the compiler
 * put the operands. Everything that is stored passes through here. */
static inline real canonical(real x)
{
    return isnan(x) ? (real)NAN : x;
}

static inline real clamped(real x, real limit)
{
    x = x > limit ? limit : x;
    return x < -limit ? -limit : x;
}

static void scale(void *out, double a, const void *x, size_t count)
{
    element *outs = out;
    const element *xs = x;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++)
        outs[i] = canonical((real)a * xs[i]);
}

static void combine(void *out, double a, const void *x, double b, const void *y, size_t count)
{
    element *outs = out;
    const element *xs = x, *ys = y;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++)
        outs[i] = canonical((real)a * xs[i] + (real)b * ys[i]);
}

static void divide(void *out, const void *x, double divisor, size_t count)
{
    element *outs = out;
    const element *xs = x;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++)
        outs[i] = canonical(xs[i] / (real)divisor);
}

static void clamp(void *out, const void *x, double limit, size_t count)
{
    element *outs = out;
    const element *xs = x;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++)
        outs[i] = canonical(clamped(xs[i], (real)limit));
}

/* Without decay, an infinite weight must not turn the gradient into NaN. */
static inline real decayed(real gradient, real weight, real decay)
{
    real sum = gradient + decay * weight;
    return decay != 0 ? sum : gradient;
}

SPECIALISED void sgd(const pskv_step *step, const pskv_step_arrays *arrays, size_t count,
                     bool has_momentum, bool starts_momentum)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, decay = (real)o->weight_decay;
    const real momentum = (real)o->momentum, undamped = (real)(1 - o->dampening);
    const real nesterov = (real)o->nesterov;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *buffer = arrays->slots[0];
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        if (has_momentum) {
            real b = starts_momentum ? g : momentum * buffer[i] + undamped * g;
            real ahead = g + momentum * b;
            buffer[i] = canonical(b);
            g = nesterov != 0 ? ahead : b;
        }
        new_weights[i] = canonical(w - rate * g);
    }
}

SPECIALISED void adam(const pskv_step *step, const pskv_step_arrays *arrays, size_t count,
                      bool amsgrad)
{
    const pskv_optimizer *o = &step->optimizer;
    const bool decoupled = o->rule == PSKV_RULE_ADAMW;
    const real decay = (real)(decoupled ? 0 : o->weight_decay);
    const real kept = (real)(decoupled ? 1 - o->lr * o->weight_decay : 1);
    const real rate = (real)step->rate, root_c2 = (real)step->root_c2, eps = (real)o->eps;
    const real beta1 = (real)o->beta1, gain1 = (real)(1 - o->beta1);
    const real beta2 = (real)o->beta2, gain2 = (real)(1 - o->beta2);
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *mean = arrays->slots[0];
    element *square = arrays->slots[1], *largest = arrays->slots[2];
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        real m = beta1 * mean[i] + gain1 * g;
        real v = beta2 * square[i] + gain2 * g * g;
        mean[i] = canonical(m);
        square[i] = canonical(v);
        if (amsgrad) {
            real before = largest[i];
            v = before > v ? before : v;
            largest[i] = canonical(v);
        }
        new_weights[i] = canonical(w * kept - rate * (m / (REAL_SQRT(v) / root_c2 + eps)));
    }
}

static void adagrad(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, decay = (real)o->weight_decay, eps = (real)o->eps;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *squares = arrays->slots[0];
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        real s = squares[i] + g * g;
        squares[i] = canonical(s);
        new_weights[i] = canonical(w - rate * (g / (REAL_SQRT(s) + eps)));
    }
}

SPECIALISED void rmsprop(const pskv_step *step, const pskv_step_arrays *arrays, size_t count,
                         bool has_momentum, bool centered)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, decay = (real)o->weight_decay, eps = (real)o->eps;
    const real alpha = (real)o->alpha, gain = (real)(1 - o->alpha), momentum = (real)o->momentum;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *square = arrays->slots[0];
    element *buffer = arrays->slots[1], *mean = arrays->slots[2];
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        real v = alpha * square[i] + gain * g * g;
        square[i] = canonical(v);
        if (centered) {
            real m = alpha * mean[i] + gain * g;
            mean[i] = canonical(m);
            /* Under a steady gradient, rounding can make this variance negative. */
            v -= m * m;
            v = v < 0 ? 0 : v;
        }
        real change = g / (REAL_SQRT(v) + eps);
        if (has_momentum) {
            change = momentum * buffer[i] + change;
            buffer[i] = canonical(change);
        }
        new_weights[i] = canonical(w - rate * change);
    }
}

static void ftrl(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, l1 = (real)o->l1, l2 = (real)o->weight_decay;
    const real beta = (real)o->beta;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *zs = arrays->slots[0], *squares = arrays->slots[1];
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real g = gradient[i], before = squares[i], n = before + g * g, root = REAL_SQRT(n);
        real z = zs[i] + (g - weights[i] * (root - REAL_SQRT(before)) / rate);
        zs[i] = canonical(z);
        squares[i] = canonical(n);
        real divisor = (beta + root) / rate + l2;
        real w = (clamped(z, l1) - z) / divisor;
        /* With neither beta nor L2, an element that has had no gradient would be 0/0. */
        new_weights[i] = canonical(divisor == 0 ? 0 : w);
    }
}

static void choose_sgd(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    if (step->optimizer.momentum == 0)
        sgd(step, arrays, count, false, false);
    else if (step->starts_momentum)
        sgd(step, arrays, count, true, true);
    else
        sgd(step, arrays, count, true, false);
}

static void choose_rmsprop(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    bool has_momentum = step->optimizer.momentum != 0, centered = step->optimizer.centered;
    if (has_momentum && centered)
        rmsprop(step, arrays, count, true, true);
    else if (has_momentum)
        rmsprop(step, arrays, count, true, false);
    else if (centered)
        rmsprop(step, arrays, count, false, true);
    else
        rmsprop(step, arrays, count, false, false);
}

static void take_step(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    switch (step->optimizer.rule) {
    case PSKV_RULE_SGD:
        choose_sgd(step, arrays, count);
        break;
    case PSKV_RULE_ADAM:
    case PSKV_RULE_ADAMW:
        if (step->optimizer.amsgrad)
            adam(step, arrays, count, true);
        else
            adam(step, arrays, count, false);
        break;
    case PSKV_RULE_ADAGRAD:
        adagrad(step, arrays, count);
        break;
    case PSKV_RULE_RMSPROP:
        choose_rmsprop(step, arrays, count);
        break;
    default:
        PSKV_ASSERT(step->optimizer.rule == PSKV_RULE_FTRL);
        /* FTRL divides by the learning rate, so a rate of 0 leaves weights and state alone. */
        if (step->rate < REAL_MIN)
            scale(arrays->new_weights, 1, arrays->weights, count);
        else
            ftrl(step, arrays, count);
    }
}

const pskv_real_loops PSKV_IN_SET(REAL_LOOPS) = {
    .scale = scale, .combine = combine, .divide = divide, .clamp = clamp, .step = take_step};
