#include "worker/cli/train/sparse/train.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/cli/common/job.h"
#include "worker/cli/train/model_writer.h"
#include "worker/cli/train/output.h"
#include "worker/cli/train/sparse/evaluation.h"
#include "worker/cli/train/sparse/learner.h"
#include "worker/cli/train/sparse/model_file.h"
#include "worker/cli/train/sparse/rehearsal.h"

#define MAX_COLUMNS_SHOWN 20

/* All that the store may borrow is here, so that it outlasts the job. */
typedef struct sparse_run {
    pskv_train_flags *flags;
    pskv_worker_group group;
    bool is_chief; /* only the chief prints and writes the files */
    pskv_train_loop loop;
    pskv_input train, test;
    pskv_shard_options test_shard;
    pskv_feed feed;
    pskv_learner learner;
    pskv_evaluation evaluation;
    pskv_table_counts table; /* on the chief, at the end */
} sparse_run;

static pskv_status open_data(sparse_run *t, pskv_error *error)
{
    const pskv_train_flags *flags = t->flags;
    pskv_status status =
        pskv_input_open_training(&t->train, &t->group, flags, &t->loop.shard, error);
    t->test_shard = t->loop.shard;
    t->test_shard.shuffle = 0;
    if (status != PSKV_OK || !flags->test)
        return status;
    t->test_shard.num_parts = pskv_num_workers(t->loop.store);
    t->test_shard.part_index = pskv_rank(t->loop.store);
    return pskv_input_open_test(&t->test, &t->group, flags, &t->test_shard, &t->train, error);
}

/* Whether a column holds numbers is a guess, which only a reader of these lines can check. */
static void list_columns(const pskv_reader_info *info, bool numeric)
{
    size_t count = 0;
    for (size_t i = 0; i < info->width; i++) {
        if (info->numeric[i] != numeric || count++ >= MAX_COLUMNS_SHOWN)
            continue;
        if (count == 1)
            fputs(numeric ? "numeric features" : "categorical features", stdout);
        printf(" %s", pskv_reader_phrase_column(info, i).text);
    }
    if (count)
        puts(count > MAX_COLUMNS_SHOWN ? " ..." : "");
}

static void introduce(const sparse_run *t)
{
    if (t->flags->factors)
        printf("fm of %" PRId64 " factors", t->flags->factors);
    else
        fputs("logistic", stdout);
    printf(" on %" PRIu64 " examples", t->train.stats.rows);
    pskv_train_loop_print_job(t->loop.store);
    pskv_reader_label_print(&t->train.info);
    list_columns(&t->train.info, false);
    list_columns(&t->train.info, true);
    printf("learning rate %.3g\n", t->flags->optimizer.lr);
    fflush(stdout);
}

/* The chief's part of the end, while the other workers wait. */
static pskv_status keep_results(sparse_run *t, pskv_error *error)
{
    const pskv_train_flags *flags = t->flags;
    t->table = PSKV_TABLE_COUNTS_INIT;
    pskv_status status = pskv_table_stats(t->loop.store, PSKV_FEATURES_KEY, &t->table, error);
    if (status == PSKV_OK && flags->output)
        status = pskv_sparse_model_file_write(flags->output, &t->learner, error);
    if (status == PSKV_OK && flags->predictions)
        status = pskv_evaluation_write(&t->evaluation, flags->predictions, error);
    return status;
}

/* Evaluates the model. The live workers share the examples, unless the flags chose their shards. */
static pskv_status conclude(void *context, pskv_error *error)
{
    sparse_run *t = context;
    const pskv_train_flags *flags = t->flags;
    uint32_t present = t->group.present;
    t->is_chief = pskv_worker_group_is_chief(&t->group);
    if (flags->test || (flags->num_parts < 0 && flags->part_index < 0)) {
        t->test_shard.num_parts = present;
        t->test_shard.part_index = t->group.position;
    }
    pskv_status status =
        pskv_evaluation_run(&t->evaluation, &t->group, &t->feed, flags->test ? &t->test : &t->train,
                            &t->test_shard, t->learner.bias, flags->test != NULL, error);
    if (status == PSKV_OK && t->is_chief && t->group.present == present)
        status = keep_results(t, error);
    return status;
}

/* Data is opened after joining, so that a bad file on one host ends the job with its reason. */
static pskv_status work(pskv_store *store, void *context, pskv_error *error)
{
    sparse_run *t = context;
    const pskv_train_flags *flags = t->flags;
    pskv_status status = pskv_worker_group_start(store, &t->group, error);
    if (status != PSKV_OK)
        return status;
    t->is_chief = pskv_worker_group_prints(&t->group);
    t->loop = pskv_train_loop_start(&t->group, flags);
    t->feed = (pskv_feed){.store = store,
                          .dim = 1 + (uint32_t)flags->factors,
                          .batch_rows = (uint64_t)flags->batch_size};
    t->learner = (pskv_learner){.loop = &t->loop, .feed = &t->feed, .input = &t->train};
    if (t->is_chief && flags->predictions)
        status = pskv_output_check(flags->predictions, flags, error);
    if (status == PSKV_OK && t->is_chief && flags->output)
        status = pskv_model_writer_check(flags, error);
    if (status == PSKV_OK)
        status = open_data(t, error);
    if (status == PSKV_OK)
        status = pskv_train_loop_plan(&t->loop, t->train.stats.own_rows, error);
    if (status == PSKV_OK)
        status = pskv_rehearsal_choose(&t->loop, &t->train, &t->flags->optimizer.lr, error);
    if (status != PSKV_OK)
        return status;
    if (t->is_chief)
        introduce(t);
    status = pskv_learner_start(&t->learner, error);
    if (status == PSKV_OK)
        status = pskv_learner_run(&t->learner, error);
    return status == PSKV_OK ? pskv_worker_group_conclude(&t->group, conclude, t, error) : status;
}

static void print_table(const pskv_table_counts *table)
{
    printf("table of %s: rows %" PRIu64 ", candidates %" PRIu64 ", expired %" PRIu64
           ", evicted %" PRIu64 "\n",
           pskv_phrase_bytes(table->bytes).text, table->rows, table->candidates, table->expired,
           table->evicted);
}

static void report(sparse_run *t)
{
    const char *name = t->flags->test ? "test" : "training";
    const pskv_score *score = &t->evaluation.score;
    const pskv_data_stats *test = &t->test.stats;
    print_table(&t->table);
    if (test->unlabelled_rows)
        printf("%" PRIu64 " of %" PRIu64 " test examples have no label, and are only predicted\n",
               test->unlabelled_rows, test->rows);
    if (score->weight == 0)
        return;
    printf("%s log loss %.4f\n", name, score->loss / score->weight);
    double auc = t->flags->test ? pskv_evaluation_auc(&t->evaluation) : NAN;
    if (!isnan(auc))
        printf("test AUC %.4f\n", auc);
    else if (t->flags->test)
        puts("test AUC undefined: all test examples have the same label");
    printf("%s accuracy %.4f\n", name, score->correct / score->weight);
}

pskv_status pskv_sparse_train(pskv_train_flags *flags, pskv_error *error)
{
    sparse_run t = {.flags = flags};
    pskv_status status = pskv_job_run(&flags->store, work, &t, error);
    if (status == PSKV_OK && t.is_chief)
        report(&t);
    pskv_worker_group_free(&t.group);
    pskv_evaluation_free(&t.evaluation);
    pskv_learner_free(&t.learner);
    pskv_feed_free(&t.feed);
    pskv_input_free(&t.test);
    pskv_input_free(&t.train);
    return status;
}
