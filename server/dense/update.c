#include "server/dense/update.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/tensor/dtype.h"

/* Every stage runs on one block before the next is read, so intermediate results stay in the
 * first-level cache, and each array crosses the memory bus once. */
#define BLOCK_BYTES 2048
/* From this many elements, a chunk is too large to stay in the cache until its next round. */
#define LARGE_COUNT 16384

typedef struct block {
    const pskv_sum *sum;
    pskv_dtype wide;
    size_t first, count; /* elements */
    bool overflowed;     /* in this block or an earlier one */
    _Alignas(64) char total[BLOCK_BYTES];
    _Alignas(64) char widened[BLOCK_BYTES];
} block;

/* What one call of pskv_update_apply does to each block. */
typedef struct update {
    pskv_step step;
    double divisor, rescale, clip;
    const pskv_update_state *state;
    const void *value;
    void *new_value;
    const pskv_term *first_reply; /* the first term that has one, or NULL */
    bool is_large;
} update;

/* Not by an initialiser, which would clear the scratch space on every call. */
static void block_start(block *b, const pskv_sum *sum)
{
    PSKV_ASSERT(sum->partial || sum->num_terms > 0);
    b->sum = sum;
    b->wide = pskv_dtype_wide(sum->dtype);
    b->first = b->count = 0;
    b->overflowed = false;
}

static bool block_next(block *b)
{
    size_t capacity =
        b->wide == PSKV_FLOAT32 || b->wide == PSKV_INT32 ? BLOCK_BYTES / 4 : BLOCK_BYTES / 8;
    b->first += b->count;
    b->count = PSKV_MIN(b->sum->count - b->first, capacity);
    return b->count > 0;
}

/* The block's part of an array. Like strchr, it leaves constness to the caller. */
static void *block_of(const block *b, const void *array, pskv_dtype dtype)
{
    return (char *)array + b->first * pskv_dtype_size(dtype);
}

/* The block's part of a term in the wide dtype: where it lies, or else converted into `scratch`. */
static const void *read_term(const block *b, const pskv_term *term, void *scratch)
{
    if (b->sum->coding.kind) {
        pskv_coding_decode(b->sum->kernels, b->sum->coding, scratch, term->data, b->first,
                           b->count);
        return scratch;
    }
    const void *data = block_of(b, term->data, b->sum->dtype);
    if (b->sum->dtype == b->wide)
        return data;
    pskv_kernels_widen(b->sum->kernels, b->sum->dtype, scratch, data, b->count);
    return scratch;
}

/* Multiplying by 1 is exact, so plain and weighted sums can share their loops. */
static double weight_of(const pskv_sum *sum, const pskv_term *term)
{
    return sum->weighted ? term->weight : 1;
}

/* Only the last addition writes to `out`, which may therefore be any of the inputs. */
static void sum_block(block *b, void *out)
{
    const pskv_sum *sum = b->sum;
    size_t next = sum->partial ? 0 : 1;
    const void *total =
        sum->partial ? block_of(b, sum->partial, b->wide) : read_term(b, sum->terms, b->total);
    double factor = sum->partial ? 1 : weight_of(sum, sum->terms);
    if (next == sum->num_terms)
        pskv_kernels_scale(sum->kernels, b->wide, out, factor, total, b->count);
    for (; next < sum->num_terms; next++) {
        const pskv_term *term = &sum->terms[next];
        void *to = next + 1 == sum->num_terms ? out : b->total;
        pskv_kernels_combine(sum->kernels, b->wide, to, factor, total, weight_of(sum, term),
                             read_term(b, term, b->widened), b->count);
        total = to;
        factor = 1;
    }
}

void pskv_update_fold(const pskv_sum *sum, void *partial)
{
    block b;
    for (block_start(&b, sum); block_next(&b);)
        sum_block(&b, block_of(&b, partial, b.wide));
}

/* Writes to `out` what the rule is given: the sum, divided, rescaled and clipped. */
static void prepare_block(block *b, const update *u, void *out)
{
    const pskv_kernels *kernels = b->sum->kernels;
    sum_block(b, out);
    if (u->divisor != 1)
        pskv_kernels_divide(kernels, b->wide, out, out, u->divisor, b->count);
    if (u->rescale != 1)
        b->overflowed |= pskv_kernels_rescale(kernels, b->wide, out, u->rescale, b->count);
    if (u->clip != 0)
        pskv_kernels_clamp(kernels, b->wide, out, out, u->clip, b->count);
}

/* A reply that overwrites its push is in the cache, as the update has just read that. */
static bool is_cached(const pskv_term *term)
{
    return term->reply == term->data;
}

/* Writes the block's new value to the replies, except where it is already. */
static void reply_block(block *b, const update *u, const void *new_value)
{
    const pskv_sum *sum = b->sum;
    pskv_dtype pulled = pskv_coding_pull_dtype(sum->coding, sum->dtype);
    size_t size = b->count * pskv_dtype_size(pulled);
    if (pulled != sum->dtype) {
        pskv_kernels_narrow(sum->kernels, pulled, b->widened, new_value, b->count);
        new_value = b->widened;
    }
    for (const pskv_term *term = u->first_reply; term < sum->terms + sum->num_terms; term++) {
        void *to = term->reply ? block_of(b, term->reply, pulled) : NULL;
        if (to && u->is_large && !is_cached(term))
            pskv_kernels_stream(sum->kernels, to, new_value, size);
        else if (to && to != new_value)
            memcpy(to, new_value, size);
    }
}

/* Elements of the total that a 16-bit key cannot hold keep their old values. */
static void keep_in_range(block *b, const update *u)
{
    const pskv_kernels *kernels = b->sum->kernels;
    pskv_dtype dtype = b->sum->dtype;
    if (pskv_kernels_max_abs(kernels, b->wide, b->total, b->count) <= u->step.largest)
        return;
    pskv_kernels_widen(kernels, dtype, b->widened, block_of(b, u->value, dtype), b->count);
    b->overflowed |= pskv_kernels_replace_large(kernels, b->wide, b->total, u->step.largest,
                                                b->widened, b->count);
}

/* Where answers come from replies, a large value is only stored, and need not pass the cache. */
static void replace_block(block *b, const update *u)
{
    pskv_dtype dtype = b->sum->dtype;
    void *new_value = block_of(b, u->new_value, dtype), *result = new_value;
    if (u->first_reply && u->is_large && is_cached(u->first_reply) && !b->sum->coding.kind)
        result = block_of(b, u->first_reply->reply, dtype);
    else if (u->first_reply && u->is_large)
        result = dtype == b->wide ? b->total : b->widened;
    prepare_block(b, u, dtype == b->wide ? result : b->total);
    if (dtype != b->wide && u->step.optimizer.rule == PSKV_RULE_ASSIGN)
        keep_in_range(b, u);
    if (dtype != b->wide)
        pskv_kernels_narrow(b->sum->kernels, dtype, result, b->total, b->count);
    if (u->first_reply)
        reply_block(b, u, result);
    if (result != new_value)
        pskv_kernels_stream(b->sum->kernels, new_value, result, b->count * pskv_dtype_size(dtype));
}

static void advance_block(block *b, const update *u)
{
    const pskv_kernels *kernels = b->sum->kernels;
    void *master = u->state->master;
    pskv_step_arrays arrays = {
        .gradient = b->total,
        .weights = block_of(b, master ? master : u->value, b->wide),
        .new_weights = block_of(b, master ? master : u->new_value, b->wide),
        .scratch = b->widened,
    };
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        if (u->state->slots[slot])
            arrays.slots[slot] = block_of(b, u->state->slots[slot], b->wide);
    prepare_block(b, u, b->total);
    if (pskv_dtype_is_float(b->wide))
        b->overflowed |= pskv_kernels_step(kernels, b->wide, &u->step, &arrays, b->count);
    else
        pskv_kernels_combine(kernels, b->wide, arrays.new_weights, 1, arrays.weights, 1, b->total,
                             b->count);
    if (master)
        pskv_kernels_narrow(kernels, b->sum->dtype, block_of(b, u->new_value, b->sum->dtype),
                            arrays.new_weights, b->count);
    if (u->first_reply)
        reply_block(b, u, block_of(b, u->new_value, b->sum->dtype));
}

/* Frees the arrays of `state` that `kept` does not also have. */
static void free_arrays(const pskv_update_state *state, const pskv_update_state *kept)
{
    if (state->master != kept->master)
        free(state->master);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        if (state->slots[slot] != kept->slots[slot])
            free(state->slots[slot]);
}

void pskv_update_state_clear(pskv_update_state *state)
{
    const pskv_update_state empty = {0};
    free_arrays(state, &empty);
    *state = empty;
}

/* Gives `state` the arrays that the optimizer needs and it lacks, with their starting values. */
static bool add_arrays(pskv_update_state *state, const pskv_sum *sum,
                       const pskv_optimizer *optimizer, const void *value)
{
    pskv_dtype wide = pskv_dtype_wide(sum->dtype);
    size_t size = sum->count * pskv_dtype_size(wide);
    if (!state->master && pskv_optimizer_keeps_master(optimizer, sum->dtype)) {
        state->master = malloc(size);
        if (!state->master)
            return false;
        pskv_kernels_widen(sum->kernels, sum->dtype, state->master, value, sum->count);
    }
    state->bytes = state->master ? size : 0;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        if (!state->slots[slot] && pskv_step_uses_slot(optimizer, slot)) {
            state->slots[slot] = malloc(size);
            if (!state->slots[slot])
                return false;
            pskv_step_start_slot(optimizer, wide, state->slots[slot], sum->count);
        }
        state->bytes += state->slots[slot] ? size : 0;
    }
    return true;
}

/* Readies the state for one more update, or leaves it as it was. */
static bool ready_state(pskv_update_state *state, const pskv_sum *sum,
                        const pskv_optimizer *optimizer, const void *value)
{
    pskv_update_state next = *state;
    if (state->rule != optimizer->rule) {
        next = (pskv_update_state){.rule = optimizer->rule};
        if (pskv_optimizer_keeps_master(optimizer, sum->dtype))
            next.master = state->master;
    }
    if (sum->count > 0 && !add_arrays(&next, sum, optimizer, value)) {
        free_arrays(&next, state);
        return false;
    }
    free_arrays(state, &next);
    next.steps++;
    *state = next;
    return true;
}

/* A processor's own prefetching stops at the end of each page. */
static void prefetch_terms(const block *b)
{
    const pskv_sum *sum = b->sum;
    size_t element_bytes = pskv_dtype_size(sum->dtype), ahead = b->first + 2 * b->count;
    for (size_t i = 0; i < sum->num_terms && ahead + b->count <= sum->count; i++)
        pskv_memory_prefetch((const char *)sum->terms[i].data + ahead * element_bytes,
                             b->count * element_bytes);
}

static const pskv_term *first_reply(const pskv_sum *sum)
{
    for (size_t i = 0; i < sum->num_terms && pskv_update_writes_replies(sum); i++)
        if (sum->terms[i].reply)
            return &sum->terms[i];
    return NULL;
}

bool pskv_update_is_finite(const pskv_sum *sum)
{
    pskv_dtype wide = pskv_dtype_wide(sum->dtype);
    double bound = 0;
    if (sum->partial)
        bound = pskv_kernels_max_abs(sum->kernels, wide, sum->partial, sum->count);
    for (const pskv_term *term = sum->terms; term < sum->terms + sum->num_terms; term++) {
        if (!sum->coding.kind)
            bound += pskv_kernels_max_abs(sum->kernels, sum->dtype, term->data, sum->count) *
                     weight_of(sum, term);
        else if (!pskv_coding_is_finite(sum->kernels, sum->coding, term->data, sum->count))
            return false;
    }
    return bound <= pskv_dtype_largest(wide) * PSKV_SUM_MARGIN;
}

bool pskv_update_apply(const pskv_sum *sum, double total_weight, const pskv_optimizer *optimizer,
                       pskv_update_state *state, const void *value, void *new_value)
{
    pskv_rule rule = optimizer->rule;
    bool starts_momentum = state->rule != rule || !state->slots[0];
    if (!ready_state(state, sum, optimizer, value))
        return false;
    const update u = {
        .step = pskv_step_plan(optimizer, sum->dtype, state->steps, starts_momentum),
        .divisor = sum->weighted ? total_weight : 1,
        .rescale = rule == PSKV_RULE_NONE ? 1 : optimizer->rescale,
        .clip = rule == PSKV_RULE_NONE ? 0 : optimizer->clip,
        .state = state,
        .value = value,
        .new_value = new_value,
        .first_reply = first_reply(sum),
        .is_large = sum->count >= LARGE_COUNT,
    };
    block b;
    for (block_start(&b, sum); block_next(&b);) {
        if (u.is_large && !sum->coding.kind)
            prefetch_terms(&b);
        if (rule == PSKV_RULE_NONE || rule == PSKV_RULE_ASSIGN)
            replace_block(&b, &u);
        else
            advance_block(&b, &u);
    }
    if (u.first_reply && u.is_large)
        pskv_kernels_settle();
    state->overflowed = b.overflowed;
    return true;
}
