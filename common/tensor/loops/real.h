/* Sums and optimizers in one floating-point type: the body of float32.c and float64.c.
 *
 * An optimizer's options are constant arguments of an inlined function, so each combination gets
 * a loop without branches. Those loops store what they compute, put the old weights in the scratch
 * space, and return whether any result is unsound. Only then does `mend` look at each element. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tensor/loops.h"

#define ROWS_AHEAD 16
#define ROWS_TOGETHER 32
#define PREFETCHED_ROW_BYTES 512

typedef REAL real;
typedef REAL element PSKV_ANYWHERE;
/* A truth value as wide as an element, which lets a loop gather them without packing. */
typedef REAL_WORD truth;

/* Which NaN an operation yields depends on the processor, and on the order in which the compiler
 * put the operands. Every NaN that is stored passes through here. */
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

static bool replace_large(void *x, double limit, const void *instead, size_t count)
{
    element *xs = x;
    const element *others = instead;
    bool replaced = false;
    for (size_t i = 0; i < count; i++) {
        if (isfinite(xs[i]) && REAL_ABS(xs[i]) > limit) {
            xs[i] = others ? others[i] : 0;
            replaced = true;
        }
    }
    return replaced;
}

/* A loop adds 0 times any state that could be infinite without its weight being so, which is NaN
 * exactly if that state is not finite. */
static inline truth is_unsound(real weight, real largest)
{
    return REAL_ABS(weight) <= largest ? 0 : -1;
}

SPECIALISED bool add(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *old = arrays->scratch;
    const real largest = (real)step->largest;
    truth unsound = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], next = w + gradient[i];
        old[i] = w;
        new_weights[i] = next;
        unsound |= is_unsound(next, largest);
    }
    return unsound;
}

/* Without decay, an infinite weight must not turn the gradient into NaN. */
static inline real decayed(real gradient, real weight, real decay)
{
    real sum = gradient + decay * weight;
    return decay != 0 ? sum : gradient;
}

SPECIALISED bool sgd(const pskv_step *step, const pskv_step_arrays *arrays, size_t count,
                     bool has_momentum, bool starts_momentum)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, decay = (real)o->weight_decay;
    const real momentum = (real)o->momentum, undamped = (real)(1 - o->dampening);
    const real nesterov = (real)o->nesterov;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *buffer = arrays->slots[0];
    element *old = arrays->scratch;
    const real largest = (real)step->largest;
    truth unsound = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        if (has_momentum) {
            real b = starts_momentum ? g : momentum * buffer[i] + undamped * g;
            real ahead = g + momentum * b;
            buffer[i] = b;
            g = nesterov != 0 ? ahead : b;
        }
        real next = w - rate * g;
        old[i] = w;
        new_weights[i] = next;
        unsound |= is_unsound(next, largest);
    }
    return unsound;
}

SPECIALISED bool adam(const pskv_step *step, const pskv_step_arrays *arrays, size_t count,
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
    element *square = arrays->slots[1], *peak = arrays->slots[2];
    element *old = arrays->scratch;
    const real largest = (real)step->largest;
    truth unsound = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        real m = beta1 * mean[i] + gain1 * g;
        real v = beta2 * square[i] + gain2 * g * g;
        mean[i] = m;
        square[i] = v;
        if (amsgrad) {
            real before = peak[i];
            v = before > v ? before : v;
            peak[i] = v;
        }
        real next = w * kept - rate * (m / (REAL_SQRT(v) / root_c2 + eps));
        old[i] = w;
        new_weights[i] = next;
        unsound |= is_unsound(next + 0 * v, largest);
    }
    return unsound;
}

SPECIALISED bool adagrad(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, decay = (real)o->weight_decay, eps = (real)o->eps;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *squares = arrays->slots[0];
    element *old = arrays->scratch;
    const real largest = (real)step->largest;
    truth unsound = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        real s = squares[i] + g * g;
        squares[i] = s;
        real next = w - rate * (g / (REAL_SQRT(s) + eps));
        old[i] = w;
        new_weights[i] = next;
        unsound |= is_unsound(next + 0 * s, largest);
    }
    return unsound;
}

SPECIALISED bool rmsprop(const pskv_step *step, const pskv_step_arrays *arrays, size_t count,
                         bool has_momentum, bool centered)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, decay = (real)o->weight_decay, eps = (real)o->eps;
    const real alpha = (real)o->alpha, gain = (real)(1 - o->alpha), momentum = (real)o->momentum;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *square = arrays->slots[0];
    element *buffer = arrays->slots[1], *mean = arrays->slots[2];
    element *old = arrays->scratch;
    const real largest = (real)step->largest;
    truth unsound = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = decayed(gradient[i], w, decay);
        real v = alpha * square[i] + gain * g * g, probe = 0 * v;
        square[i] = v;
        if (centered) {
            real m = alpha * mean[i] + gain * g;
            mean[i] = m;
            probe *= m;
            /* Under a steady gradient, rounding can make this variance negative. */
            v -= m * m;
            v = v < 0 ? 0 : v;
        }
        real change = g / (REAL_SQRT(v) + eps);
        if (has_momentum) {
            change = momentum * buffer[i] + change;
            buffer[i] = change;
        }
        real next = w - rate * change;
        old[i] = w;
        new_weights[i] = next;
        unsound |= is_unsound(next + probe, largest);
    }
    return unsound;
}

SPECIALISED bool ftrl(const pskv_step *step, const pskv_step_arrays *arrays, size_t count)
{
    const pskv_optimizer *o = &step->optimizer;
    const real rate = (real)step->rate, l1 = (real)o->l1, l2 = (real)o->weight_decay;
    const real beta = (real)o->beta;
    const element *gradient = arrays->gradient, *weights = arrays->weights;
    element *new_weights = arrays->new_weights, *zs = arrays->slots[0], *squares = arrays->slots[1];
    element *old = arrays->scratch;
    const real largest = (real)step->largest;
    truth unsound = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        real w = weights[i], g = gradient[i];
        real before = squares[i], n = before + g * g, root = REAL_SQRT(n);
        real z = zs[i] + (g - w * (root - REAL_SQRT(before)) / rate);
        zs[i] = z;
        squares[i] = n;
        real divisor = (beta + root) / rate + l2;
        real solved = (clamped(z, l1) - z) / divisor;
        /* With neither beta nor L2, an element that has had no gradient would be 0/0. */
        real next = divisor == 0 ? 0 : solved;
        old[i] = w;
        new_weights[i] = next;
        unsound |= is_unsound(next + 0 * z * n, largest);
    }
    return unsound;
}

/* Takes back each element that has overflowed, and returns whether there was one. Keeping its state
 * could make every later update overflow too. What was not finite before is left to the formulas.
 */
static __attribute__((cold)) bool mend(const pskv_step *step, const pskv_step_arrays *arrays,
                                       size_t count)
{
    const real largest = (real)step->largest;
    const element *gradient = arrays->gradient, *old = arrays->scratch;
    element *weights = arrays->new_weights, *slots[PSKV_STEP_SLOTS];
    size_t num_slots = 0;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        if (pskv_step_uses_slot(&step->optimizer, slot))
            slots[num_slots++] = arrays->slots[slot];
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        bool unsound = is_unsound(weights[i], largest);
        for (size_t slot = 0; slot < num_slots; slot++)
            unsound |= !isfinite(slots[slot][i]);
        bool overflowed = unsound && isfinite(gradient[i]) && !is_unsound(old[i], largest);
        weights[i] = overflowed ? old[i] : canonical(weights[i]);
        for (size_t slot = 0; slot < num_slots; slot++)
            slots[slot][i] = overflowed ? 0 : canonical(slots[slot][i]);
        any |= overflowed;
    }
    return any;
}

/* The processor sees no pattern in rows that are scattered, unless they are long. */
SPECIALISED void prefetch_row(const void *row, size_t dim)
{
    pskv_memory_prefetch(row, PSKV_MIN(dim * sizeof(real), PREFETCHED_ROW_BYTES));
}

SPECIALISED void prefetch_arrays(const pskv_step_arrays *rows, size_t count, size_t dim)
{
    for (const pskv_step_arrays *row = rows; row < rows + count; row++) {
        prefetch_row(row->weights, dim);
#pragma GCC unroll 4
        for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
            if (row->slots[slot])
                prefetch_row(row->slots[slot], dim);
    }
}

/* A prefetch holds up what follows it until its page is found. With no other work between them,
 * the processor looks for many pages at once. */
static __attribute__((noinline)) void prefetch_together(const pskv_step_arrays *rows, size_t count,
                                                        size_t dim)
{
    BY_DIM(prefetch_arrays, rows, count);
}

/* Returns from take_steps, after a loop over the rows with `rule` inlined. */
#define RETURN_EACH(rule)                                                                          \
    do {                                                                                           \
        bool overflowed = false;                                                                   \
        for (size_t i = 0; i < count; i++) {                                                       \
            const pskv_step_arrays *row = &rows[i];                                                \
            if (i % ROWS_TOGETHER == 0 && count > 1)                                               \
                prefetch_together(row, PSKV_MIN(count - i, ROWS_TOGETHER), dim);                   \
            if (i + ROWS_AHEAD < count)                                                            \
                prefetch_row(row[ROWS_AHEAD].gradient, dim);                                       \
            overflowed |= (rule) && mend(given, row, dim);                                         \
        }                                                                                          \
        return overflowed;                                                                         \
    } while (0)

/* A chunk of a dense key is one long row. */
static bool take_steps(const pskv_step *given, const pskv_step_arrays *rows, size_t count,
                       size_t dim)
{
    const pskv_step step = *given; /* which no store can change, so its fields are read once */
    const pskv_optimizer *o = &step.optimizer;
    if (o->rule == PSKV_RULE_ADD)
        RETURN_EACH(add(&step, row, dim));
    if (o->rule == PSKV_RULE_SGD && o->momentum == 0)
        RETURN_EACH(sgd(&step, row, dim, false, false));
    if (o->rule == PSKV_RULE_SGD)
        RETURN_EACH(step.starts_momentum ? sgd(&step, row, dim, true, true)
                                         : sgd(&step, row, dim, true, false));
    if (o->rule == PSKV_RULE_ADAM || o->rule == PSKV_RULE_ADAMW)
        RETURN_EACH(o->amsgrad ? adam(&step, row, dim, true) : adam(&step, row, dim, false));
    if (o->rule == PSKV_RULE_ADAGRAD)
        RETURN_EACH(adagrad(&step, row, dim));
    if (o->rule == PSKV_RULE_RMSPROP && o->momentum != 0)
        RETURN_EACH(o->centered ? rmsprop(&step, row, dim, true, true)
                                : rmsprop(&step, row, dim, true, false));
    if (o->rule == PSKV_RULE_RMSPROP)
        RETURN_EACH(o->centered ? rmsprop(&step, row, dim, false, true)
                                : rmsprop(&step, row, dim, false, false));
    PSKV_ASSERT(o->rule == PSKV_RULE_FTRL);
    if (step.rate >= REAL_MIN)
        RETURN_EACH(ftrl(&step, row, dim));
    /* FTRL divides by the learning rate, so a rate of 0 leaves weights and state alone. */
    for (size_t i = 0; i < count; i++)
        scale(rows[i].new_weights, 1, rows[i].weights, dim);
    return false;
}

#include "common/tensor/loops/rows.h"

#include "common/tensor/loops/bags.h"

const pskv_real_loops PSKV_IN_SET(REAL_LOOPS) = {
    .scale = scale,
    .combine = combine,
    .divide = divide,
    .clamp = clamp,
    .replace_large = replace_large,
    .step = step_rows,
    .add_rows = add_rows,
    .copy_rows = copy_rows,
    .pool = pool,
    .scatter = scatter,
    .dot_bags = dot_bags,
};
