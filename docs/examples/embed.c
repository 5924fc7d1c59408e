/* libpskv inside a C program: the workers fit the line y = 3x - 1, each on points of its own.
 *
 *     cc embed.c $(pkg-config --cflags --libs pskv) -o embed
 *     pskv-launch -n 3 -s 1 ./embed
 */
#include <stdio.h>
#include <stdlib.h>

#include <pskv.h>

enum {
    NUM_POINTS = 100,
    NUM_STEPS = 200
};

/* Of the mean squared error on this worker's points, whose number it returns. */
static int compute_gradient(const pskv_store *kv, const float line[2], float gradient[2])
{
    float sums[2] = {0, 0};
    int count = 0;
    for (uint32_t point = pskv_rank(kv); point < NUM_POINTS; point += pskv_num_workers(kv)) {
        float x = (float)point / NUM_POINTS;
        float residual = line[0] * x + line[1] - (3 * x - 1);
        sums[0] += residual * x;
        sums[1] += residual;
        count++;
    }
    for (int i = 0; i < 2; i++)
        gradient[i] = count ? sums[i] / (float)count : 0;
    return count;
}

static pskv_status create_key(pskv_store *kv, const float line[2], pskv_error *error)
{
    pskv_optimizer sgd = PSKV_OPTIMIZER_INIT;
    pskv_status status = pskv_optimizer_defaults(PSKV_RULE_SGD, &sgd, error);
    if (status != PSKV_OK)
        return status;
    sgd.lr = 0.5;
    sgd.momentum = 0.8;

    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.reduce = PSKV_MEAN;
    options.optimizer = &sgd;
    const uint64_t shape[] = {2};
    pskv_tensor tensor = {
        .key = "line", .dtype = PSKV_FLOAT32, .ndim = 1, .shape = shape, .value = line};
    return pskv_init(kv, &tensor, 1, &options, error);
}

static pskv_status train(pskv_store *kv, float line[2], pskv_error *error)
{
    pskv_status status = create_key(kv, line, error);
    for (int step = 0; step < NUM_STEPS && status == PSKV_OK; step++) {
        float gradient[2];
        pskv_call_options options = PSKV_CALL_OPTIONS_INIT;
        options.weighted = 1;
        options.weight = compute_gradient(kv, line, gradient);
        pskv_item item = {
            .key = "line", .dtype = PSKV_FLOAT32, .count = 2, .value = gradient, .out = line};
        status = pskv_pushpull(kv, &item, 1, &options, error);
    }
    return status;
}

int main(void)
{
    pskv_store *kv = NULL;
    pskv_error error;
    float line[2] = {0, 0};

    pskv_status status = pskv_open(NULL, &kv, &error);
    if (status == PSKV_OK)
        status = train(kv, line, &error);
    if (status == PSKV_OK)
        status = pskv_close(kv, &error);

    if (status != PSKV_OK) {
        fprintf(stderr, "%s\n", error.message);
        if (kv)
            pskv_abort(kv, error.message);
    } else if (pskv_rank(kv) == 0) {
        printf("y = %.3fx %+.3f\n", line[0], line[1]);
    }
    pskv_free(kv);
    return status == PSKV_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
