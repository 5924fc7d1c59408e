/* The readers of data files. If a file reads well as a whole, then its shards must hold each of its
 * records once, and a saved position must go on with the same ones.
 *
 * The input is three bytes of options, the file and, for IDX or RecordIO, the one beside it. */
#include <unistd.h>

#include "common/base/stable_hash.h"
#include "tests/fuzz/fuzz.h"

#define MOST_RECORDS 20000

static const struct {
    const char *name, *companion;
    pskv_format format;
} kinds[] = {
    {"data", NULL, PSKV_FORMAT_AUTO},
    {"data.txt", NULL, PSKV_FORMAT_LINES},
    {"data.svm", NULL, PSKV_FORMAT_LIBSVM},
    {"data.csv", NULL, PSKV_FORMAT_CSV},
    {"data.rec", "data.idx", PSKV_FORMAT_RECORDIO},
    {"a-images-idx3-ubyte", "a-labels-idx1-ubyte", PSKV_FORMAT_IDX},
};

typedef struct tally {
    uint64_t count, sum;
} tally;

/* False after a failure, which must have a message. */
static bool read_records(pskv_reader *reader, uint64_t most, tally *total)
{
    pskv_record record = PSKV_RECORD_INIT;
    pskv_error error = {0};
    for (uint64_t i = 0; i < most; i++) {
        if (pskv_reader_next(reader, &record, &error) != PSKV_OK) {
            PSKV_ASSERT(error.message[0]);
            return false;
        }
        if (!record.data)
            break;
        total->count++;
        total->sum += pskv_hash(record.data, record.length);
    }
    return true;
}

static void touch(const void *array, size_t size)
{
    if (array)
        pskv_buffer_unref(pskv_buffer_copy(array, size));
}

static void read_batches(pskv_reader *reader)
{
    pskv_batch b = PSKV_BATCH_INIT;
    for (size_t rows = 0; rows < MOST_RECORDS; rows += b.count) {
        if (pskv_reader_next_batch(reader, 7, &b, NULL) != PSKV_OK || !b.count)
            return;
        size_t end = b.offsets ? b.offsets[b.count] : 0;
        touch(b.labels, b.count * b.num_labels * sizeof *b.labels);
        touch(b.weights, b.count * sizeof *b.weights);
        touch(b.ids, b.count * b.num_ids * sizeof *b.ids);
        touch(b.indices, end * sizeof *b.indices);
        touch(b.values, (b.indices ? end : b.count * b.width) * sizeof *b.values);
        touch(b.bytes, end);
    }
}

static void check_shards(pskv_reader *reader, pskv_shard_options shard, tally whole)
{
    tally parts = {0};
    for (; shard.part_index < shard.num_parts; shard.part_index++) {
        pskv_reader_position position;
        /* A shard may refuse what a pass from the start could read, but never in silence. */
        if (pskv_reader_restart(reader, &shard, NULL) != PSKV_OK ||
            !read_records(reader, 2, &parts))
            return;
        PSKV_ASSERT(pskv_reader_save(reader, &position, NULL) == PSKV_OK);
        read_records(reader, 3, &(tally){0});
        PSKV_ASSERT(pskv_reader_restore(reader, &position, NULL, NULL) == PSKV_OK);
        if (!read_records(reader, MOST_RECORDS, &parts))
            return;
    }
    PSKV_ASSERT(parts.count == whole.count && parts.sum == whole.sum);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_input input = {data, size};
    size_t kind = fuzz_byte(&input) % PSKV_COUNT(kinds);
    uint8_t text = fuzz_byte(&input), sharding = fuzz_byte(&input);
    pskv_reader_options options = {sizeof options,
                                   kinds[kind].format,
                                   .labels = (text & 3) % 3,
                                   .header = text >> 2 & 3,
                                   .multiline = text >> 4 & 1,
                                   .no_quotes = text >> 5 & 1,
                                   .hash_columns = text >> 6 & 1,
                                   .skip_lines = text >> 7,
                                   .shuffle_bytes = sharding & 8 ? 64 : 0,
                                   .allow_rounding = sharding >> 4 & 1,
                                   .id_columns = sharding & 32 ? (const char *[]){"1", NULL} : NULL,
                                   .long_delimiter = sharding & 64 ? "::" : NULL};
    /* Options for CSV would only get the other formats refused. */
    if (options.format && options.format != PSKV_FORMAT_CSV)
        options = (pskv_reader_options){sizeof options,
                                        options.format,
                                        options.labels,
                                        .shuffle_bytes = options.shuffle_bytes,
                                        .skip_lines = options.skip_lines,
                                        .allow_rounding = options.allow_rounding};
    const char *companion = kinds[kind].companion;
    fuzz_input content = companion ? fuzz_section(&input) : input;
    fuzz_write(kinds[kind].name, content.data, content.size);
    if (companion && input.size > 0)
        fuzz_write(companion, input.data, input.size);

    pskv_path path = fuzz_path(kinds[kind].name);
    pskv_reader *reader = NULL;
    if (pskv_reader_open(&(const char *){path.text}, 1, NULL, &options, &reader, NULL) == PSKV_OK) {
        pskv_shard_options shard = {sizeof shard, 1 + (sharding & 3), .shuffle = sharding >> 2 & 1};
        tally whole = {0};
        if (read_records(reader, MOST_RECORDS, &whole) && whole.count < MOST_RECORDS)
            check_shards(reader, shard, whole);
        if (pskv_reader_restart(reader, &shard, NULL) == PSKV_OK)
            read_batches(reader);
    }
    pskv_reader_free(reader);
    if (companion)
        unlink(fuzz_path(companion).text);
    return 0;
}
