#include "worker/cli/train/dense/train.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "worker/cli/common/job.h"
#include "worker/cli/train/dense/model_file.h"
#include "worker/cli/train/dense/trainer.h"
#include "worker/cli/train/model_writer.h"
#include "worker/cli/train/train_loop.h"

#define MAX_CLASSES_SHOWN 20

typedef struct dense_run {
    const pskv_train_flags *flags;
    char train_path[PATH_MAX], test_path[PATH_MAX];
    pskv_worker_group group;
    bool is_chief; /* only the chief prints, tests and writes the model */
    pskv_schema schema;
    pskv_examples train, test;
    pskv_network network;
} dense_run;

static bool is_unpacked_from(const char *plain, const char *packed)
{
    size_t length = strlen(plain);
    return strncmp(plain, packed, length) == 0 && strcmp(packed + length, ".gz") == 0;
}

/* Sets `path` if one file in `directory` matches, or one and its gzipped copy. */
static pskv_status find_file(const char *directory, const char *pattern, char path[PATH_MAX],
                             pskv_error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(directory, &entries, NULL, versionsort);
    const char *found = NULL;
    pskv_status status = PSKV_OK;
    for (int i = 0; i < count && status == PSKV_OK; i++) {
        const char *name = entries[i]->d_name;
        if (*name == '_' || fnmatch(pattern, name, FNM_PERIOD) != 0 ||
            (found && is_unpacked_from(found, name)))
            continue;
        if (found)
            status = pskv_fail(error, PSKV_ERR_DATA,
                               "%s holds both %s and %s: name the files with --data and --test",
                               directory, found, name);
        found = name;
    }
    if (found)
        snprintf(path, PATH_MAX, "%s/%s", directory, found);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status;
}

/* A directory laid out like MNIST holds both sets. Any other path is all training data. */
static pskv_status find_data(dense_run *t, pskv_error *error)
{
    const char *data = t->flags->data;
    pskv_status status = find_file(data, "*train*images*", t->train_path, error);
    bool like_mnist = t->train_path[0];
    if (!like_mnist)
        snprintf(t->train_path, PATH_MAX, "%s", data);
    if (t->flags->test)
        snprintf(t->test_path, PATH_MAX, "%s", t->flags->test);
    if (status != PSKV_OK || t->flags->test || !like_mnist)
        return status;
    status = find_file(data, "*t10k*images*", t->test_path, error);
    if (status == PSKV_OK && !t->test_path[0])
        status = find_file(data, "*test*images*", t->test_path, error);
    if (status == PSKV_OK && !t->test_path[0])
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s has no test images such as t10k-images-idx3-ubyte: name some with "
                         "--test",
                         data);
    return status;
}

static pskv_status load(dense_run *t, pskv_error *error)
{
    const pskv_reader_options *options = &t->flags->reader.options;
    pskv_status status = find_data(t, error);
    if (status == PSKV_OK && t->is_chief && t->flags->output)
        status = pskv_model_writer_check(t->flags, error);
    if (status == PSKV_OK)
        status = pskv_examples_load_training(&t->group, t->flags, t->train_path, &t->schema,
                                             &t->train, error);
    if (status == PSKV_OK && t->is_chief && t->test_path[0])
        status = pskv_examples_load_test(t->test_path, options, &t->schema, &t->test, error);
    uint64_t missing = t->train.missing_values + t->test.missing_values;
    if (status == PSKV_OK && t->is_chief && missing)
        fprintf(stderr, "pskv-worker: note: missing values (%" PRIu64 ") take the training mean\n",
                missing);
    return status;
}

typedef struct data_summary {
    uint64_t classes_hash, records_hash, shuffle;
} data_summary;

static data_summary summarise(const dense_run *t)
{
    data_summary summary = {.records_hash = t->schema.records_hash,
                            .shuffle =
                                t->flags->no_shuffle ? UINT64_MAX : (uint64_t)t->flags->seed};
    for (size_t i = 0; i < t->schema.classes.count; i++) {
        const char *name = t->schema.sorted_classes[i]->name;
        summary.classes_hash = pskv_mix(summary.classes_hash ^ pskv_hash(name, strlen(name)));
    }
    return summary;
}

/* With --num-parts 1 each worker may have a file of its own. */
static pskv_status agree_on_data(dense_run *t, pskv_error *error)
{
    data_summary own = summarise(t), first = own;
    pskv_status status = pskv_worker_group_broadcast(&t->group, &first, sizeof first, error);
    if (status != PSKV_OK)
        return status;
    if (own.classes_hash != first.classes_hash)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s has other classes or features than worker 0's data: every worker's "
                         "must have them all",
                         t->train_path);
    if (t->flags->num_parts != 1 &&
        (own.records_hash != first.records_hash || own.shuffle != first.shuffle))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "this worker's --data or --seed is not worker 0's, so their shards would "
                         "overlap: if each has its own data, use --num-parts 1 --part-index 0");
    return PSKV_OK;
}

static pskv_status create_network(dense_run *t, pskv_error *error)
{
    const pskv_train_flags *flags = t->flags;
    size_t widths[PSKV_NETWORK_MAX_LAYERS + 1] = {t->schema.features.width};
    memcpy(widths + 1, flags->hidden_widths, flags->num_hidden * sizeof *widths);
    widths[flags->num_hidden + 1] = t->schema.classes.count;
    size_t max_rows = PSKV_MIN((uint64_t)flags->batch_size, t->train.count);
    return pskv_network_create(widths, flags->num_hidden + 1, max_rows, (uint64_t)flags->seed,
                               &t->network, error);
}

static void introduce(const dense_run *t, const pskv_store *store)
{
    printf("%s %zu", t->flags->model == PSKV_MODEL_MLP ? "mlp" : "softmax",
           t->schema.features.width);
    for (size_t i = 0; i < t->network.num_layers; i++)
        printf("-%zu", t->network.layers[i].outputs);
    printf(" on %" PRIu64 " examples", t->train.count);
    pskv_train_loop_print_job(store);
    pskv_reader_label_print(&t->schema.info);
    /* A misspelt label is a class of its own, which only a reader of this line can notice. */
    size_t count = t->schema.classes.count;
    for (size_t i = 0; i < PSKV_MIN(count, (size_t)MAX_CLASSES_SHOWN); i++)
        printf("%s %s", i ? "" : "classes", pskv_quote(t->schema.sorted_classes[i]->name).text);
    puts(count > MAX_CLASSES_SHOWN ? " ..." : "");
    fflush(stdout);
}

/* Writes the model. A worker that became the chief after a death has yet to load the test data. */
static pskv_status conclude(void *context, pskv_error *error)
{
    dense_run *t = context;
    t->is_chief = pskv_worker_group_is_chief(&t->group);
    pskv_status status = PSKV_OK;
    if (t->is_chief && t->test_path[0] && !t->test.count)
        status = pskv_examples_load_test(t->test_path, &t->flags->reader.options, &t->schema,
                                         &t->test, error);
    if (status == PSKV_OK && t->is_chief && t->flags->output)
        status = pskv_model_file_write(t->flags->output, &t->network, &t->schema, error);
    return status;
}

/* Data is loaded after joining, so that a bad file on one host ends the job with its reason. */
static pskv_status work(pskv_store *store, void *context, pskv_error *error)
{
    dense_run *t = context;
    pskv_status status = pskv_worker_group_start(store, &t->group, error);
    if (status != PSKV_OK)
        return status;
    t->is_chief = pskv_worker_group_prints(&t->group);
    status = load(t, error);
    if (status == PSKV_OK)
        status = agree_on_data(t, error);
    if (status == PSKV_OK)
        status = create_network(t, error);
    if (status != PSKV_OK)
        return status;
    if (t->is_chief)
        introduce(t, store);
    status = pskv_trainer_run(&t->group, t->flags, &t->train, &t->schema, &t->network, error);
    return status == PSKV_OK ? pskv_worker_group_conclude(&t->group, conclude, t, error) : status;
}

static void report(dense_run *t)
{
    const char *name = t->test.count ? "test" : "training";
    pskv_score score =
        pskv_trainer_evaluate(t->test.count ? &t->test : &t->train, &t->schema, &t->network);
    printf("%s loss %.4f\n", name, score.loss / score.rows);
    printf("%s accuracy %.4f\n", name, score.correct / score.rows);
    printf("weights checksum %016" PRIx64 "\n", pskv_network_checksum(&t->network));
}

pskv_status pskv_dense_train(const pskv_train_flags *flags, pskv_error *error)
{
    dense_run t = {.flags = flags};
    pskv_network_use_threads((int)flags->threads);
    pskv_status status = pskv_job_run(&flags->store, work, &t, error);
    if (status == PSKV_OK && t.is_chief)
        report(&t);
    pskv_worker_group_free(&t.group);
    pskv_network_free(&t.network);
    pskv_examples_free(&t.test);
    pskv_examples_free(&t.train);
    pskv_schema_free(&t.schema);
    return status;
}
