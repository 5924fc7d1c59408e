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

SPECIALISED double add_each(const pskv_row_term *terms, size_t count, size_t dim)
{
    row_peaks peaks = {0};
    for (const pskv_row_term *term = terms; term < terms + count; term++) {
        if (term + 2 * ROWS_AHEAD < terms + count) {
            prefetch_row(term[2 * ROWS_AHEAD].row, dim);
            prefetch_row(term[2 * ROWS_AHEAD].to, dim);
        }
        add_row(term->to, term->row, (real)term->weight, term->adds, dim, &peaks);
    }
    return largest_of(&peaks);
}

static double add_rows(const pskv_row_term *terms, size_t count, size_t dim)
{
    return BY_DIM(add_each, terms, count);
}

#define COPY_VECTORS(bytes)                                                                        \
    for (; i + (bytes) / sizeof(real) <= dim; i += (bytes) / sizeof(real)) {                       \
        VECTOR(truth, bytes) words;                                                                \
        memcpy(&words, row + i, bytes);                                                            \
        memcpy(to + i, &words, bytes);                                                             \
    }

SPECIALISED void copy_row(element *to, const element *row, size_t dim)
{
    size_t i = 0;
    COPY_VECTORS(WIDEST_BYTES)
    COPY_VECTORS(16)
    COPY_VECTORS(sizeof(real))
}

SPECIALISED void copy_each(const pskv_row_term *terms, size_t count, size_t dim)
{
    for (size_t i = 0; i < PSKV_MIN(count, ROWS_AHEAD); i++)
        prefetch_row(terms[i].row, dim);
    for (size_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count)
            prefetch_row(terms[i + ROWS_AHEAD].row, dim);
        copy_row(terms[i].to, terms[i].row, dim);
    }
}

static void copy_rows(const pskv_row_term *terms, size_t count, size_t dim)
{
    BY_DIM(copy_each, terms, count);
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

/* A row whose step is too small to take any weight past the largest needs no check for that. */
SPECIALISED bool descend(const pskv_step *plain, const pskv_step_arrays *row, double rate,
                         double squares, size_t dim)
{
    if (rate * (1 + squares) < plain->largest * 0x1p-60) {
        add_row(row->new_weights, row->gradient, -(real)rate, true, dim, &(row_peaks){0});
        return false;
    }
    return take_steps(&(pskv_step){plain->optimizer, rate, .largest = plain->largest}, row, 1, dim);
}

/* One accumulator for the whole row: the mean of its gradient's squares. */
SPECIALISED bool rowwise_adagrad(const pskv_step *step, const pskv_step_arrays *rows, size_t count,
                                 size_t dim)
{
    const double rate = step->rate, eps = step->optimizer.eps, decay = step->optimizer.weight_decay;
    const pskv_step plain = {.optimizer.rule = PSKV_RULE_SGD, .largest = step->largest};
    double squares[PSKV_ROWS_AT_ONCE], roots[PSKV_ROWS_AT_ONCE], rates[PSKV_ROWS_AT_ONCE];
    for (size_t i = 0; decay != 0 && i < count; i++) {
        element *gradient = (element *)rows[i].gradient;
        combine(gradient, 1, gradient, decay, rows[i].weights, dim);
    }
    for (size_t i = 0; i < count; i += SQUARED_ROWS)
        sum_squares(rows + i, count - i, dim, squares + i);
    for (size_t i = 0; i < count; i++) {
        element *accumulator = rows[i].slots[0];
        real total = *accumulator + (real)(squares[i] / (double)dim);
        *accumulator = isfinite(total) ? total : 0;
        roots[i] = total;
    }
    for (size_t i = 0; i < count; i++) {
        roots[i] = sqrt(roots[i]);
        rates[i] = rate / (roots[i] + eps);
    }
    bool overflowed = false;
    for (size_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count)
            prefetch_row(rows[i + ROWS_AHEAD].weights, dim);
        if (!isfinite(roots[i]))
            overflowed = true;
        else if (roots[i] + eps != 0)
            overflowed |= descend(&plain, &rows[i], rates[i], squares[i], dim);
    }
    return overflowed;
}

static bool step_rows(const pskv_step *step, const pskv_step_arrays *rows, size_t count, size_t dim)
{
    return step->optimizer.rule == PSKV_RULE_ROWWISE_ADAGRAD
               ? BY_DIM(rowwise_adagrad, step, rows, count)
               : take_steps(step, rows, count, dim);
}
