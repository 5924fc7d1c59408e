/* Loops over a feature's bags, in one floating-point type: a part of real.h, after rows.h. */

SPECIALISED bool is_skipped(const pskv_bag_list *bags, uint32_t place)
{
    return place == PSKV_NO_PLACE || place == bags->frozen_place;
}

SPECIALISED uint32_t bag_end(const pskv_bag_list *bags, uint32_t bag, uint32_t length)
{
    return bags->starts ? bags->starts[bag + 1] : (bag + 1) * length;
}

/* Of each bag, if they have no starts. */
SPECIALISED uint32_t bag_length(const pskv_bag_list *bags)
{
    return bags->num_bags ? bags->count / bags->num_bags : 0;
}

SPECIALISED uint32_t count_read(const pskv_bag_list *bags, uint32_t start, uint32_t end)
{
    uint32_t count = end - start;
    for (uint32_t i = start; bags->has_padding && i < end; i++)
        count -= bags->places[i] == PSKV_NO_PLACE;
    return count;
}

/* Goes on from element `at` of a bag's result, for as long as whole vectors of this size are left.
 * A sum starts from -0, which alone changes nothing that is added to it. */
#define POOL_VECTORS(bytes)                                                                        \
    for (; at + (bytes) / sizeof(real) <= dim; at += (bytes) / sizeof(real)) {                     \
        VECTOR(real, bytes) sum = {0}, row;                                                        \
        sum = count > 0 ? -sum : sum;                                                              \
        for (uint32_t i = start; i < end; i++) {                                                   \
            if (!is_plain && bags.places[i] == PSKV_NO_PLACE)                                      \
                continue;                                                                          \
            memcpy(&row, (const element *)rows[bags.places[i]] + at, bytes);                       \
            sum += !is_plain && weights ? weights[i] * row : row;                                  \
        }                                                                                          \
        if (bags.pooling == PSKV_POOL_MEAN && count > 1)                                           \
            sum /= (real)count;                                                                    \
        memcpy(out + at, &sum, bytes);                                                             \
    }

SPECIALISED void add_bags(const pskv_bag_list *given, const void *const *rows, element *out,
                          size_t stride, bool is_plain, size_t dim)
{
    const pskv_bag_list bags = *given;
    const element *weights = bags.weights;
    uint32_t length = bag_length(&bags);
    for (uint32_t bag = 0, start = 0, ahead = 0; bag < bags.num_bags; bag++, out += stride) {
        uint32_t end = bag_end(&bags, bag, length), count = count_read(&bags, start, end);
        for (; ahead < PSKV_MIN(bags.count, end + 2 * ROWS_AHEAD); ahead++)
            if (is_plain || bags.places[ahead] != PSKV_NO_PLACE)
                prefetch_row(rows[bags.places[ahead]], dim);
        if (bag + ROWS_AHEAD < bags.num_bags)
            prefetch_row(out + ROWS_AHEAD * stride, dim);
        size_t at = 0;
        POOL_VECTORS(WIDEST_BYTES)
        POOL_VECTORS(16)
        POOL_VECTORS(sizeof(real))
        start = end;
    }
}

/* The earliest id wins a tie. */
static void take_largest(const pskv_bag_list *bags, const void *const *rows, element *out,
                         size_t stride, size_t dim)
{
    uint32_t length = bag_length(bags), *winners = bags->winners;
    for (uint32_t bag = 0, i = 0; bag < bags->num_bags; bag++, out += stride, winners += dim) {
        bool is_first = true;
        memset(out, 0, dim * sizeof(real));
        for (uint32_t end = bag_end(bags, bag, length); i < end; i++) {
            if (bags->places[i] == PSKV_NO_PLACE)
                continue;
            const element *row = rows[bags->places[i]];
            PSKV_INDEPENDENT
            for (size_t at = 0; at < dim; at++) {
                bool wins = is_first | (row[at] > out[at]);
                out[at] = wins ? row[at] : out[at];
                winners[at] = wins ? i : winners[at];
            }
            is_first = false;
        }
    }
}

static void pool(const pskv_bag_list *bags, const void *const *rows, void *out, size_t stride,
                 size_t dim)
{
    if (bags->pooling == PSKV_POOL_MAX)
        take_largest(bags, rows, out, stride, dim);
    else if (bags->has_padding || bags->weights)
        add_bags(bags, rows, out, stride, false, dim);
    else
        BY_DIM(add_bags, bags, rows, out, stride, true);
}

SPECIALISED double scatter_bags(const pskv_bag_list *given, const pskv_bag_sums *sums,
                                const pskv_bag_source *source, bool is_plain, size_t dim)
{
    const pskv_bag_list bags = *given;
    const element *weights = bags.weights;
    const uint8_t *values = source->values;
    const size_t stride = source->stride_bytes;
    uint8_t *const *rows_of = sums->rows, *begun = sums->begun;
    element *masked = is_plain || !bags.winners ? NULL : sums->scratch;
    row_peaks peaks = {0};
    uint32_t length = bag_length(&bags);
    for (uint32_t bag = 0, i = 0; bag < bags.num_bags; bag++, values += stride) {
        uint32_t end = bag_end(&bags, bag, length);
        double scale = source->scale;
        if (bags.pooling == PSKV_POOL_MEAN)
            scale /= PSKV_MAX(1, count_read(&bags, i, end));
        if (bag + ROWS_AHEAD < bags.num_bags)
            prefetch_row(values + ROWS_AHEAD * stride, dim);
        for (; i < end; i++) {
            uint32_t place = bags.places[i];
            uint32_t later = bags.places[PSKV_MIN(i + 2 * ROWS_AHEAD, bags.count - 1)];
            if (is_plain || !is_skipped(&bags, later))
                prefetch_row(rows_of[later], dim);
            if (!is_plain && is_skipped(&bags, place))
                continue;
            const element *row = (const element *)values;
            for (size_t at = 0; masked && at < dim; at++)
                masked[at] = bags.winners[bag * dim + at] == i ? row[at] : 0;
            real weight = (real)(!is_plain && weights ? scale * weights[i] : scale);
            add_row((element *)rows_of[place], masked ? masked : row, weight, begun[place], dim,
                    &peaks);
            begun[place] = true;
        }
    }
    return largest_of(&peaks);
}

static double scatter(const pskv_bag_list *bags, const pskv_bag_sums *sums,
                      const pskv_bag_source *source, size_t dim)
{
    return bags->has_padding || bags->weights || bags->winners
               ? scatter_bags(bags, sums, source, false, dim)
               : BY_DIM(scatter_bags, bags, sums, source, true);
}

#define DOT_LANES 8 /* in every instruction set, so that all give the same bits */

SPECIALISED double dot(const element *x, const element *y, size_t dim)
{
    typedef VECTOR(double, DOT_LANES * sizeof(double)) doubles;
    doubles sums = {0};
    size_t i = 0;
    for (; i + DOT_LANES <= dim; i += DOT_LANES) {
        VECTOR(real, DOT_LANES * sizeof(real)) xs, ys;
        memcpy(&xs, x + i, sizeof xs);
        memcpy(&ys, y + i, sizeof ys);
        sums += __builtin_convertvector(xs, doubles) * __builtin_convertvector(ys, doubles);
    }
    double sum =
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
    for (; i < dim; i++)
        sum += (double)x[i] * y[i];
    return sum;
}

static void dot_bags(const pskv_bag_list *bags, const void *const *rows,
                     const pskv_bag_source *source, void *out, size_t dim)
{
    memset(out, 0, bags->count * sizeof(real));
    for (uint32_t bag = 0, i = 0, length = bag_length(bags); bag < bags->num_bags; bag++) {
        const element *values = (const element *)(source->values + bag * source->stride_bytes);
        for (uint32_t end = bag_end(bags, bag, length); i < end; i++)
            if (bags->places[i] != PSKV_NO_PLACE)
                ((element *)out)[i] = (real)dot(rows[bags->places[i]], values, dim);
    }
}
