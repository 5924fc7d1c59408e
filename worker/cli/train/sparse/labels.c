#include "worker/cli/train/sparse/labels.h"

#include "common/base/error.h"
#include "worker/data/formats/lines.h"
#include "worker/data/io/number.h"
#include "worker/data/reader.h"

/* How a row of libsvm begins. "0:x" and "1:x" may be a feature, or a label and its weight. */
enum {
    ZERO_AND_VALUE,
    ONE_AND_VALUE,
    FEATURE,
    LABEL,
    NUM_BEGINNINGS
};

static size_t classify(pskv_text_span row)
{
    const char *end = row.text + row.size;
    if (row.size > 4 && memcmp(row.text, "qid:", 4) == 0)
        return FEATURE;
    uint64_t number;
    const char *colon = pskv_number_scan_whole(row.text, end, &number);
    if (!colon || end - colon < 2 || *colon != ':')
        return LABEL;
    return number > 1 || colon[1] == '-' ? FEATURE : number ? ONE_AND_VALUE : ZERO_AND_VALUE;
}

/* Stops at the first row with a plain label, so little of labelled data is read. */
static pskv_status count_beginnings(pskv_reader *reader, const pskv_shard_options *shard,
                                    double *counts, pskv_error *error)
{
    pskv_status status = pskv_reader_restart(reader, shard, error);
    while (status == PSKV_OK && !counts[LABEL]) {
        pskv_record_entry entry;
        const char *data;
        pskv_reader_read(reader, &entry, &data);
        if (!data)
            return pskv_reader_result(reader, error);
        counts[classify(pskv_text_span_trim((pskv_text_span){data, entry.size}))]++;
    }
    return status;
}

pskv_status pskv_labels_allow_missing(pskv_input *input, pskv_worker_group *group,
                                      const pskv_shard_options *shard, pskv_error *error)
{
    pskv_dataset *dataset = &input->reader->dataset;
    dataset->may_miss_labels = true;
    if (input->info.format != PSKV_FORMAT_LIBSVM)
        return PSKV_OK;
    double counts[NUM_BEGINNINGS] = {0};
    pskv_status status = count_beginnings(input->reader, shard, counts, error);
    if (status == PSKV_OK)
        status = pskv_worker_group_sum(group, counts, NUM_BEGINNINGS, error);
    if (status != PSKV_OK || counts[LABEL] ||
        !(counts[FEATURE] + counts[ZERO_AND_VALUE] + counts[ONE_AND_VALUE]))
        return status;
    /* Where either reading is possible, labels with weights would have both classes, and the
     * training data would have weights too. */
    bool has_both = counts[ZERO_AND_VALUE] && counts[ONE_AND_VALUE];
    if (!counts[FEATURE] && has_both != input->training->stats.has_weights)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: cannot tell whether its rows begin with label:weight or with a "
                         "feature: write the labels as -1 and +1, or put a 0 before each row",
                         input->path);
    dataset->lacks_labels = counts[FEATURE] || !has_both;
    return PSKV_OK;
}
