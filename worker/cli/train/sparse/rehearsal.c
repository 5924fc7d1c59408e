#include "worker/cli/train/sparse/rehearsal.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "worker/cli/train/sparse/evaluation.h"
#include "worker/cli/train/sparse/learner.h"

/* These bound a rehearsal's time and memory, whatever the batch size and the model. */
#define MOST_ROWS (1 << 18)
#define MOST_TABLE_BYTES (INT64_C(256) << 20)

/* With fewer held-out examples the loss is noisy, so further folds are held out in turn. */
#define ENOUGH_HELD_OUT_ROWS 2000
#define CAREFUL_MOVE 0.25 /* of a logit, in one step */

enum {
    MOST_RATES = 2
};

typedef struct rehearsal {
    pskv_train_flags flags;
    pskv_worker_group group;
    pskv_train_loop loop;
    pskv_feed feed;
    pskv_learner learner;
    pskv_evaluation evaluation;
} rehearsal;

/* Returns how many rates are worth trying; the first is for a run without a rehearsal.
 *
 * Adagrad's and FTRL's first step moves each parameter by up to the rate, and so a logit by up to
 * rate * row_size through the weights, and by factors / 2 times the square of that through the
 * pairs. The bold rate keeps the pairs' move to 1. Weights recover from larger steps, which shrink
 * with the root of their number, so the bold rate keeps the weights' move to 1 only by the first
 * epoch's end. The careful rate is for noisy data so small that the model would still be swinging
 * when training stops. */
static size_t find_rates(const pskv_train_loop *loop, const pskv_data_stats *stats, double *rates)
{
    const pskv_train_flags *flags = loop->flags;
    pskv_rule rule = flags->optimizer.rule;
    rates[0] = flags->optimizer.lr;
    if (flags->lr >= 0 || (rule != PSKV_RULE_ADAGRAD && rule != PSKV_RULE_FTRL))
        return 1;
    double bold = flags->factors ? 1 / sqrt(fmax((double)flags->factors / 2, 1))
                                 : sqrt(loop->updates_per_epoch);
    rates[0] = fmin(rates[0], bold / stats->row_size);
    rates[1] = CAREFUL_MOVE / stats->row_size;
    return rates[1] < rates[0] ? 2 : 1;
}

/* The rows of all the files that this worker can read. */
static uint64_t count_visible_rows(const pskv_train_loop *loop, const pskv_data_stats *stats)
{
    return loop->flags->num_parts < 0 ? stats->rows : loop->shard_rows * loop->shard.num_parts;
}

/* One worker stands in for all that share its files, since a shard alone may be too small to learn
 * from. Large files are thinned out, and the batches with them, so that an epoch keeps its updates.
 * The sample stays the same in every epoch, or the model would meet each example less often. */
static void set_up(rehearsal *r, const pskv_train_loop *real, pskv_input *input, double lr)
{
    uint64_t rows = count_visible_rows(real, &input->stats), thinning = rows / MOST_ROWS + 1;
    uint64_t batch_rows = (uint64_t)real->flags->batch_size * real->shard.num_parts;
    r->flags = *real->flags;
    r->flags.checkpoint = NULL;
    r->flags.optimizer.lr = lr;
    r->flags.table_bytes = MOST_TABLE_BYTES;
    r->loop = pskv_train_loop_start(&r->group, &r->flags);
    r->loop.shard.num_parts = (uint32_t)thinning;
    r->loop.shard.part_index = 0;
    r->loop.shard_rows = rows / thinning + 1;
    r->loop.epochs = real->epochs;
    r->feed = (pskv_feed){.store = r->group.store,
                          .dim = 1 + (uint32_t)r->flags.factors,
                          .batch_rows = PSKV_MAX(batch_rows / thinning, 1)};
    r->loop.updates_per_epoch = ceil((double)r->loop.shard_rows / (double)r->feed.batch_rows);
    /* Where each push is an update, the real run has more. A row must last as many epochs. */
    double share = fmin(r->loop.updates_per_epoch / real->updates_per_epoch, 1);
    r->flags.ttl = (int64_t)ceil((double)r->flags.ttl * share);
    r->learner = (pskv_learner){.loop = &r->loop, .feed = &r->feed, .input = input};
}

static pskv_status run_epoch(rehearsal *r, pskv_input *input, double *loss, pskv_error *error)
{
    input->selection = PSKV_SELECT_THE_REST;
    pskv_status status = pskv_learner_run_epoch(&r->learner, error);
    input->selection = PSKV_SELECT_FOLD;
    if (status == PSKV_OK)
        status = pskv_evaluation_run(&r->evaluation, &r->group, &r->feed, input, &r->loop.shard,
                                     r->learner.bias, false, error);
    input->selection = PSKV_SELECT_ALL;
    *loss = status == PSKV_OK ? r->evaluation.score.loss : INFINITY;
    return status;
}

/* Adds the summed loss of the held-out examples after each epoch. Once the model has diverged, or
 * is long past its best and clearly worse, the last loss stands for the remaining epochs. */
static pskv_status run_epochs(rehearsal *r, pskv_input *input, double *losses, pskv_error *error)
{
    pskv_status status = pskv_learner_start(&r->learner, error);
    double loss = 0, least = INFINITY;
    for (uint64_t epoch = 0, best = 0; epoch < r->loop.epochs; epoch++) {
        if (status == PSKV_OK && (loss <= 1.02 * least || epoch <= 2 * best + 3))
            status = run_epoch(r, input, &loss, error);
        best = loss < least ? epoch : best;
        least = fmin(least, loss);
        losses[epoch] += loss;
    }
    return status == PSKV_ERR_NONFINITE ? PSKV_OK : status;
}

static pskv_status rehearse(const pskv_train_loop *real, pskv_input *input, double lr,
                            double *losses, pskv_error *error)
{
    /* The job's own settings must not change the outcome. */
    static const char *const alone[] = {"DMLC_NUM_WORKER=1", "DMLC_WORKER_ID=0",
                                        "PSKV_SERVER_MEMORY=1G", NULL};
    pskv_options options = PSKV_OPTIONS_INIT;
    options.local = 1;
    options.settings = alone;
    pskv_store *store;
    pskv_status status = pskv_open(&options, &store, error);
    if (status != PSKV_OK)
        return status;
    rehearsal r = {0};
    if ((status = pskv_worker_group_start(store, &r.group, error)) == PSKV_OK) {
        set_up(&r, real, input, lr);
        status = run_epochs(&r, input, losses, error);
    }
    pskv_close(store, NULL);
    pskv_free(store);
    pskv_evaluation_free(&r.evaluation);
    pskv_learner_free(&r.learner);
    pskv_feed_free(&r.feed);
    pskv_worker_group_free(&r.group);
    return status;
}

/* The lowest loss on a few examples is partly luck. So an epoch's loss counts as no lower than the
 * next epoch's, and the fewer the examples, the more an epoch must gain. With no examples at all,
 * the first rate and the most epochs stay. */
static size_t find_best(double *losses, size_t num_rates, size_t epochs, double held_out_rows)
{
    for (size_t i = 0; i < num_rates * epochs; i++) {
        size_t epoch = i % epochs + 1;
        losses[i] = epoch < epochs ? fmax(losses[i], losses[i + 1]) : losses[i];
        losses[i] *= 1 + 2 * log((double)epoch) / held_out_rows;
    }
    size_t best = epochs - 1;
    for (size_t i = 0; i < num_rates * epochs; i++)
        best = losses[i] < losses[best] ? i : best;
    return best;
}

/* Workers that share their files deal out the folds, and each takes at least one. */
static pskv_status rehearse_folds(const pskv_train_loop *loop, pskv_input *input, uint32_t folds,
                                  const double *rates, size_t num_rates, double *losses,
                                  pskv_error *error)
{
    uint32_t first = loop->shard.part_index % PSKV_NUM_FOLDS, step = loop->shard.num_parts;
    pskv_status status = PSKV_OK;
    for (input->fold = first; input->fold == first || input->fold < folds; input->fold += step)
        for (size_t i = 0; i < num_rates && status == PSKV_OK; i++)
            status = rehearse(loop, input, rates[i], losses + i * loop->epochs, error);
    return status;
}

/* Pairs of features may show only in all the data together. After a rehearsal on a part of it, the
 * factors get at least the epochs that, at one step an epoch, could move a logit by 2. */
static double find_least_epochs(const pskv_train_loop *loop, const pskv_data_stats *stats,
                                double lr)
{
    bool saw_all = stats->rows < MOST_ROWS &&
                   (loop->flags->num_parts != 1 || pskv_num_workers(loop->store) == 1);
    return saw_all || !loop->flags->factors ? 1 : ceil(2 / (lr * stats->row_size));
}

pskv_status pskv_rehearsal_choose(pskv_train_loop *loop, pskv_input *input, double *lr,
                                  pskv_error *error)
{
    double rates[MOST_RATES];
    size_t num_rates = find_rates(loop, &input->stats, rates), epochs = loop->epochs;
    *lr = rates[0];
    if (loop->flags->epochs >= 0 || epochs == 1)
        return PSKV_OK;
    double *losses = pskv_memory_new(num_rates * epochs, sizeof *losses);
    double fold_rows = (double)input->stats.rows / PSKV_NUM_FOLDS;
    uint32_t folds = (uint32_t)fmin(ceil(ENOUGH_HELD_OUT_ROWS / fold_rows), PSKV_NUM_FOLDS);
    pskv_status status = pskv_worker_group_is_catching_up(loop->group)
                             ? PSKV_OK
                             : rehearse_folds(loop, input, folds, rates, num_rates, losses, error);
    if (status == PSKV_OK)
        status = pskv_worker_group_sum(loop->group, losses, num_rates * epochs, error);
    size_t best = find_best(losses, num_rates, epochs, fold_rows * folds);
    free(losses);
    *lr = rates[best / epochs];
    double least = fmin(find_least_epochs(loop, &input->stats, *lr), (double)epochs);
    loop->epochs = PSKV_MAX(best % epochs + 1, (uint64_t)least);
    return status;
}
