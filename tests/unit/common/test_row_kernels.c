/* The loops over rows and bags, in every instruction set, against one element at a time. */
#include "common/base/memory.h"
#include "common/base/random.h"
#include "tests/unit/support/elements.h"
#include "tests/unit/support/unit.h"

enum {
    ROWS = 37,
    IDS = 120,
    BAGS = 30,
    MOST_DIM = 101
};

static const size_t dims[] = {1, 3, 4, 7, 16, 19, 32, 64, MOST_DIM};

typedef struct trial {
    const pskv_kernels *set;
    pskv_dtype dtype;
    size_t dim, size; /* of an element */
    uint64_t random;
} trial;

/* Each operation of a float32 loop is one on doubles, rounded. */
static double rounded(const trial *t, double value)
{
    return t->dtype == PSKV_FLOAT32 ? (float)value : value;
}

static double get(const trial *t, const void *array, size_t index)
{
    return element_get(t->dtype, array, index);
}

static void put(const trial *t, void *array, size_t index, double value)
{
    element_set(t->dtype, array, index, value);
}

static uint8_t *drawn(trial *t, size_t count)
{
    uint8_t *array = pskv_memory_new(count, t->size);
    for (size_t i = 0; i < count; i++)
        put(t, array, i, 4 * pskv_random_unit(&t->random) - 2);
    return array;
}

static void for_each_trial(void (*run)(trial *t))
{
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));)
        for (size_t i = 0; i < 2 * PSKV_COUNT(dims); i++)
            run(&(trial){set, i % 2 ? PSKV_FLOAT64 : PSKV_FLOAT32, dims[i / 2], i % 2 ? 8 : 4, i});
}

static uint32_t start_of(const pskv_bag_list *bags, uint32_t bag)
{
    return bags->starts ? bags->starts[bag] : bag * (IDS / bags->num_bags);
}

static uint32_t count_in(const pskv_bag_list *bags, uint32_t bag)
{
    uint32_t count = 0;
    for (uint32_t i = start_of(bags, bag); i < start_of(bags, bag + 1); i++)
        count += bags->places[i] != PSKV_NO_PLACE;
    return count;
}

static double weight_of(const trial *t, const pskv_bag_list *bags, uint32_t i)
{
    return bags->weights ? get(t, bags->weights, i) : 1;
}

static double pooled(const trial *t, const pskv_bag_list *bags, const void *rows, uint32_t bag,
                     size_t at, uint32_t *winner)
{
    double sum = 0, largest = -INFINITY;
    for (uint32_t i = start_of(bags, bag); i < start_of(bags, bag + 1); i++) {
        if (bags->places[i] == PSKV_NO_PLACE)
            continue;
        double value = get(t, rows, bags->places[i] * t->dim + at);
        sum = rounded(t, sum + rounded(t, weight_of(t, bags, i) * value));
        *winner = value > largest ? i : *winner;
        largest = fmax(largest, value);
    }
    if (count_in(bags, bag) == 0 || bags->pooling <= PSKV_POOL_SUM)
        return sum;
    return bags->pooling == PSKV_POOL_MAX ? largest : rounded(t, sum / count_in(bags, bag));
}

/* Adds one element of a bag's gradient to the sums of its ids. */
static void spread(const trial *t, const pskv_bag_list *bags, uint32_t bag, uint32_t winner,
                   double gradient, double sums[ROWS])
{
    for (uint32_t i = start_of(bags, bag); i < start_of(bags, bag + 1); i++) {
        uint32_t place = bags->places[i];
        if (place == PSKV_NO_PLACE || place == bags->frozen_place ||
            (bags->pooling == PSKV_POOL_MAX && i != winner))
            continue;
        double scale = 0.3 / (bags->pooling == PSKV_POOL_MEAN ? count_in(bags, bag) : 1);
        double weight = rounded(t, scale * weight_of(t, bags, i));
        sums[place] = rounded(t, sums[place] + rounded(t, weight * gradient));
    }
}

static void list_rows(const trial *t, const uint8_t *rows, const void **each)
{
    for (size_t place = 0; place < ROWS; place++)
        each[place] = rows + place * t->dim * t->size;
}

static void check_dots(trial *t, const pskv_bag_list *bags, const void *rows,
                       const pskv_bag_source *source)
{
    void *dots = drawn(t, IDS);
    const void *each[ROWS];
    list_rows(t, rows, each);
    pskv_kernels_dot_bags(t->set, t->dtype, bags, each, source, dots, t->dim);
    for (uint32_t bag = 0; bag < bags->num_bags; bag++) {
        for (uint32_t i = start_of(bags, bag); i < start_of(bags, bag + 1); i++) {
            double sum = 0;
            for (size_t at = 0; at < t->dim && bags->places[i] != PSKV_NO_PLACE; at++)
                sum += get(t, rows, bags->places[i] * t->dim + at) *
                       get(t, source->values + bag * source->stride_bytes, at);
            CU_ASSERT_DOUBLE_EQUAL_FATAL(get(t, dots, i), sum, t->size == 4 ? 1e-5 : 1e-12);
        }
    }
    free(dots);
}

static void check_bags(trial *t, const pskv_bag_list *bags)
{
    size_t dim = t->dim, stride = dim + 3;
    uint8_t *rows = drawn(t, ROWS * dim), *out = drawn(t, IDS * stride), *scratch = drawn(t, dim);
    uint8_t *given = drawn(t, IDS * stride), *sums = drawn(t, ROWS * dim);
    uint8_t *rows_of[ROWS], begun[ROWS] = {0};
    for (size_t place = 0; place < ROWS; place++)
        rows_of[place] = sums + place * dim * t->size;
    double between = get(t, out, dim), largest = 0;
    const void *each[ROWS];
    list_rows(t, rows, each);
    pskv_kernels_pool(t->set, t->dtype, bags, each, out, stride, dim);
    CU_ASSERT(get(t, out, dim) == between);
    pskv_bag_source source = {given, stride * t->size, 0.3};
    double bound = pskv_kernels_scatter(t->set, t->dtype, bags,
                                        &(pskv_bag_sums){rows_of, begun, scratch}, &source, dim);
    for (size_t at = 0; at < dim; at++) {
        double expected[ROWS] = {0};
        for (uint32_t bag = 0, winner = 0; bag < bags->num_bags; bag++) {
            CU_ASSERT_FATAL(get(t, out, bag * stride + at) ==
                            pooled(t, bags, rows, bag, at, &winner));
            spread(t, bags, bag, winner, get(t, given, bag * stride + at), expected);
        }
        for (size_t place = 0; place < ROWS; place++) {
            CU_ASSERT_FATAL((begun[place] ? get(t, rows_of[place], at) : 0) == expected[place]);
            largest = fmax(largest, fabs(expected[place]));
        }
    }
    CU_ASSERT(largest <= bound && bound < 100);
    check_dots(t, bags, rows, &source);
    void *all[] = {rows, out, scratch, given, sums};
    for (size_t i = 0; i < PSKV_COUNT(all); i++)
        free(all[i]);
}

static void try_bags(trial *t)
{
    static uint32_t places[IDS], starts[BAGS + 1], winners[BAGS * MOST_DIM];
    void *weights = drawn(t, IDS);
    for (unsigned kind = 0; kind < 5 * 3 * 2; kind++) {
        pskv_pooling pooling = kind % 5 == 4 ? PSKV_POOL_SUM : kind % 5;
        pskv_padding padding = kind / 5 % 3;
        for (size_t i = 0; i < IDS; i++) {
            places[i] = (uint32_t)pskv_random_below(&t->random, ROWS);
            places[i] =
                padding == PSKV_PADDING_SKIPPED && places[i] < 12 ? PSKV_NO_PLACE : places[i];
        }
        for (size_t bag = 1; bag < BAGS; bag++)
            starts[bag] = starts[bag - 1] + (uint32_t)pskv_random_below(&t->random, 5);
        starts[BAGS] = IDS;
        check_bags(t, &(pskv_bag_list){
                          IDS, places, padding == PSKV_PADDING_FROZEN ? places[0] : PSKV_NO_PLACE,
                          padding != PSKV_PADDING_NONE, pooling, pooling ? BAGS : IDS,
                          pooling && kind >= 15 ? starts : NULL, kind % 5 == 4 ? weights : NULL,
                          pooling == PSKV_POOL_MAX ? winners : NULL});
    }
    free(weights);
}

static void bags_are_pooled_and_their_gradients_scattered(void)
{
    for_each_trial(try_bags);
}

static void try_sums(trial *t)
{
    uint8_t *rows = drawn(t, 2 * t->dim), *sum = drawn(t, t->dim);
    pskv_row_term terms[] = {{sum, rows, 1, false}, {sum, rows + t->dim * t->size, 2, true}};
    for (size_t at = 0; at < t->dim; at++) {
        double before = get(t, rows, at), wild[] = {NAN, -INFINITY, -1000};
        for (size_t i = 0; i < PSKV_COUNT(wild); i++) {
            put(t, rows, at, wild[i]);
            double largest = pskv_kernels_add_rows(t->set, t->dtype, terms, 2, t->dim);
            CU_ASSERT(i < 2 ? largest == INFINITY : largest >= 1000 && largest <= 1004);
        }
        put(t, rows, at, before);
    }
    pskv_kernels_add_rows(t->set, t->dtype, terms, 2, t->dim);
    for (size_t at = 0; at < t->dim; at++)
        CU_ASSERT(get(t, sum, at) == rounded(t, get(t, rows, at) + 2 * get(t, rows, t->dim + at)));
    free(rows);
    free(sum);
}

static void a_sum_tells_of_a_wild_element_in_any_lane(void)
{
    for_each_trial(try_sums);
}

/* Returns whether an element overflowed, and was left as it was. */
static bool expect_rowwise(const trial *t, const pskv_step *step, const pskv_step_arrays *row)
{
    double gradient[MOST_DIM], squares = 0, decay = rounded(t, step->optimizer.weight_decay);
    for (size_t at = 0; at < t->dim; at++) {
        gradient[at] =
            rounded(t, get(t, row->gradient, at) + rounded(t, decay * get(t, row->weights, at)));
        squares += gradient[at] * gradient[at];
    }
    double total = rounded(t, get(t, row->slots[0], 0) + rounded(t, squares / (double)t->dim));
    put(t, row->slots[0], 0, isfinite(total) ? total : 0);
    double rate = rounded(t, step->rate / (sqrt(total) + step->optimizer.eps));
    bool overflowed = !isfinite(total);
    for (size_t at = 0; at < t->dim && isfinite(total); at++) {
        double next = rounded(t, get(t, row->weights, at) - rounded(t, rate * gradient[at]));
        overflowed |= !isfinite(next);
        if (isfinite(next))
            put(t, row->new_weights, at, next);
    }
    return overflowed;
}

static pskv_step_arrays row_in(const trial *t, uint8_t *all, size_t number)
{
    uint8_t *own = all + number * (3 * t->dim + 1) * t->size;
    size_t bytes = t->dim * t->size;
    return (pskv_step_arrays){own, own + bytes, own + bytes, {own + 3 * bytes}, own + 2 * bytes};
}

/* Plainly, with decay, with a gradient whose square overflows, and with a step that does. */
static void try_rowwise(trial *t)
{
    size_t count = ROWS * (3 * t->dim + 1);
    double largest = pskv_dtype_largest(t->dtype);
    for (int kind = 0; kind < 4; kind++) {
        pskv_optimizer rule = {.rule = PSKV_RULE_ROWWISE_ADAGRAD, .eps = 1e-8};
        rule.lr = kind == 3 ? largest / 64 : 0.1;
        rule.weight_decay = kind == 1 ? 0.3 : 0;
        pskv_step step = pskv_step_plan(&rule, t->dtype, 1, false);
        uint8_t *got = drawn(t, count), *wanted = drawn(t, count);
        pskv_step_arrays rows[ROWS];
        for (size_t i = 0; i < ROWS; i++) {
            rows[i] = row_in(t, got, i);
            put(t, rows[i].slots[0], 0, 0.5);
        }
        put(t, (void *)rows[5].gradient, t->dim - 1, kind == 2 ? largest / 2 : -1);
        put(t, rows[5].new_weights, t->dim - 1, kind == 3 ? largest : 1);
        memcpy(wanted, got, count * t->size);
        CU_ASSERT_EQUAL(pskv_kernels_step_rows(t->set, t->dtype, &step, rows, ROWS, t->dim),
                        kind >= 2);
        for (size_t i = 0; i < ROWS; i++) {
            pskv_step_arrays own = row_in(t, wanted, i);
            CU_ASSERT_EQUAL(expect_rowwise(t, &step, &own), kind >= 2 && i == 5);
            CU_ASSERT_FATAL(memcmp(own.weights, rows[i].weights, t->dim * t->size) == 0);
            CU_ASSERT_FATAL(memcmp(own.slots[0], rows[i].slots[0], t->size) == 0);
        }
        free(got);
        free(wanted);
    }
}

static void rowwise_adagrad_has_the_bits_of_its_formula(void)
{
    for_each_trial(try_rowwise);
}

UNIT_CASES(UNIT_CASE(bags_are_pooled_and_their_gradients_scattered),
           UNIT_CASE(a_sum_tells_of_a_wild_element_in_any_lane),
           UNIT_CASE(rowwise_adagrad_has_the_bits_of_its_formula))
