/* Loops over the scattered rows of a table, in one floating-point type: a part of real.h.
 *
 * Rows are short, so these name their vectors. The compiler's own would be set up and reduced anew
 * for each row. */

#if defined(__AVX512F__)
#define WIDEST_BYTES 64
#elif defined(__AVX2__)
#define WIDEST_BYTES 32
#else
#define WIDEST_BYTES 16
#endif

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
#define CHOOSE(mask, a, b) (((mask) & (a)) | (~(mask) & (b)))
#define SQUARED_ROWS 4

static inline truth bits_of(real x)
{
    truth bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

/* Goes on from element `i` of a term, for as long as whole vectors of this size are left. A sum
 * starts from -0, which alone changes nothing that is added to it. */
#define ADD_VECTORS(bytes, peaks)                                                                  \
    for (; i + (bytes) / sizeof(real) <= dim; i += (bytes) / sizeof(real)) {                       \
        typedef VECTOR(real, bytes) reals;                                                         \
        typedef VECTOR(truth, bytes) words;                                                        \
        words held;                                                                                \
        reals added;                                                                               \
        memcpy(&held, to + i, bytes);                                                              \
        memcpy(&added, row + i, bytes);                                                            \
        words sum = (words)((reals)CHOOSE(adds, held, sign) + weight * added);                     \
        words size = sum & ~sign;                                                                  \
        sum = CHOOSE(size > bits_of(INFINITY), bits_of(NAN), sum);                                 \
        memcpy(to + i, &sum, bytes);                                                               \
        (peaks) = CHOOSE(size > (peaks), size, peaks);                                             \
    }

/* The bits of the largest magnitudes so far, for each size of vector. */
typedef struct row_peaks {
    VECTOR(truth, WIDEST_BYTES) wide;
    VECTOR(truth, 16) narrow;
    VECTOR(truth, sizeof(real)) last;
} row_peaks;

SPECIALISED void add_row(element *to, const element *row, real weight, bool has_begun, size_t dim,
                         row_peaks *peaks)
{
    const truth sign = bits_of(-(real)0), adds = -(truth)has_begun;
    size_t i = 0;
    ADD_VECTORS(WIDEST_BYTES, peaks->wide)
    ADD_VECTORS(16, peaks->narrow)
    ADD_VECTORS(sizeof(real), peaks->last)
}

SPECIALISED double largest_of(const row_peaks *given)
{
    const row_peaks peaks = *given;
    truth peak = peaks.last[0];
    for (size_t lane = 0; lane < WIDEST_BYTES / sizeof(real); lane++)
        peak = PSKV_MAX(peak, peaks.wide[lane]);
    for (size_t lane = 0; lane < 16 / sizeof(real); lane++)
        peak = PSKV_MAX(peak, peaks.narrow[lane]);
    real largest;
    memcpy(&largest, &peak, sizeof largest);
    return isnan(largest) ? INFINITY : largest;
}

static double add_rows(const pskv_row_term *terms, size_t count, size_t dim)
{
    row_peaks peaks = {0};
    for (const pskv_row_term *term = terms, *ahead = terms; term < terms + count; term++) {
        for (; ahead < terms + count && ahead < term + 2 * ROWS_AHEAD; ahead++) {
            prefetch_row(ahead->row, dim);
            prefetch_row(ahead->to, dim);
        }
        add_row(term->to, term->row, (real)term->weight, term->adds, dim, &peaks);
    }
    return largest_of(&peaks);
}

SPECIALISED void copy_row(element *to, const element *row, size_t dim)
{
    size_t i = 0;
    for (; i + WIDEST_BYTES / sizeof(real) <= dim; i += WIDEST_BYTES / sizeof(real))
        memcpy(to + i, row + i, WIDEST_BYTES);
    for (; i + 16 / sizeof(real) <= dim; i += 16 / sizeof(real))
        memcpy(to + i, row + i, 16);
    for (; i < dim; i++)
        memcpy(to + i, row + i, sizeof(real));
}

static void copy_rows(const pskv_row_term *terms, size_t count, size_t dim)
{
    for (size_t i = 0, ahead = 0; i < count; i++) {
        for (; ahead < PSKV_MIN(count, i + ROWS_AHEAD); ahead++)
            prefetch_row(terms[ahead].row, dim);
        copy_row(terms[i].to, terms[i].row, dim);
    }
}

/* Each row's squares are added in order, which the bits of the release depend on. So the lanes are
 * rows, of which the last is repeated if they are too few. */
SPECIALISED void sum_squares(const pskv_step_arrays *rows, size_t count, size_t dim, double *sums)
{
    const element *gradients[SQUARED_ROWS];
    double own[SQUARED_ROWS] = {0};
    for (size_t lane = 0; lane < SQUARED_ROWS; lane++)
        gradients[lane] = rows[PSKV_MIN(lane, count - 1)].gradient;
    for (size_t i = 0; i < dim; i++)
#pragma GCC unroll 4
        for (size_t lane = 0; lane < SQUARED_ROWS; lane++)
            own[lane] += (double)gradients[lane][i] * gradients[lane][i];
    memcpy(sums, own, sizeof own);
}

/* One accumulator for the whole row: the mean of its gradient's squares. */
SPECIALISED bool rowwise_adagrad(const pskv_step *step, const pskv_step_arrays *arrays,
                                 double squares, size_t dim)
{
    const pskv_optimizer *o = &step->optimizer;
    element *accumulator = arrays->slots[0];
    real total = *accumulator + (real)(squares / (double)dim);
    *accumulator = isfinite(total) ? total : 0;
    double denominator = sqrt((double)total) + o->eps;
    if (!isfinite(total) || denominator == 0)
        return !isfinite(total);
    pskv_step descent = {.rate = step->rate / denominator, .largest = step->largest};
    if (!sgd(&descent, arrays, dim, false, false))
        return false;
    return mend(&(pskv_step){.largest = step->largest}, arrays, dim);
}

static bool step_rows(const pskv_step *given, const pskv_step_arrays *rows, size_t count,
                      size_t dim)
{
    const pskv_step step = *given;
    bool overflowed = false;
    if (step.optimizer.rule != PSKV_RULE_ROWWISE_ADAGRAD)
        return take_steps(given, rows, count, dim);
    const double decay = step.optimizer.weight_decay;
    for (size_t i = 0; decay != 0 && i < count; i++) {
        element *gradient = (element *)rows[i].gradient;
        combine(gradient, 1, gradient, decay, rows[i].weights, dim);
    }
    double squares[SQUARED_ROWS];
    for (size_t i = 0, ahead = 0; i < count; i++) {
        for (; ahead < PSKV_MIN(count, i + ROWS_AHEAD); ahead++) {
            prefetch_row(rows[ahead].weights, dim);
            prefetch_row(rows[ahead].slots[0], 1);
        }
        if (i % SQUARED_ROWS == 0)
            sum_squares(rows + i, count - i, dim, squares);
        overflowed |= rowwise_adagrad(&step, &rows[i], squares[i % SQUARED_ROWS], dim);
    }
    return overflowed;
}
