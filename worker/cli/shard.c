/* pskv-worker shard: writes one shard of a dataset to standard output. It joins no job. */
#include <endian.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "worker/cli/commands.h"
#include "worker/cli/common/reader_flags.h"
#include "worker/data/formats/csv/layout.h"
#include "worker/data/reader.h"

enum {
    RECORDS,
    PARSED,
    COUNT,
    CHECK
};
enum {
    BATCH_ROWS = 256
};

typedef struct sharding {
    int64_t num_parts, part_index, num_loaders, loader_index, seed, epoch, shuffle_bytes;
    int print;
    bool with_header, ignore_index, hash_columns, allow_rounding;
    const char *id_columns;
    char **id_list;
    pskv_reader_flags flags;
    pskv_shard_options shard;
    pskv_reader *reader;
    pskv_reader_info info;
} sharding;

#define FIELD(name) .offset = offsetof(sharding, name)

static const pskv_option table[] = {
    {"num-parts", .type = PSKV_OPTION_INTEGER, FIELD(num_parts),
     .help = "How many shards there are (default: 1)", .min = 1, .max = 1e9},
    {"part-index", .type = PSKV_OPTION_INTEGER, FIELD(part_index),
     .help = "Which of them to write, from 0", .max = 1e9},
    {"num-loaders", .type = PSKV_OPTION_INTEGER, FIELD(num_loaders),
     .help = "Split the shard again, into this many", .min = 1, .max = 1e9},
    {"loader-index", .type = PSKV_OPTION_INTEGER, FIELD(loader_index),
     .help = "Which of those to write, from 0", .max = 1e9},
    {"seed", .type = PSKV_OPTION_INTEGER, FIELD(seed),
     .help = "Shuffle, with this seed (default: keep the order)", .max = 1e18},
    {"epoch", .type = PSKV_OPTION_INTEGER, FIELD(epoch), .fallback = "0",
     .help = "Each epoch has its own shuffle", .max = 1e18},
    {"shuffle-bytes", .type = PSKV_OPTION_BYTES, FIELD(shuffle_bytes), .fallback = "64M",
     .help = "How much is mixed in memory at a time", .min = 1, .max = 1e15},
    {"print", .type = PSKV_OPTION_CHOICE, FIELD(print), .fallback = "records",
     .help = "Records in their own format; labels and values as they are understood; the number "
             "of records; or that number after parsing them all",
     .choices = "records|parsed|count|check"},
    {"with-header", .type = PSKV_OPTION_SWITCH, FIELD(with_header), .fallback = "yes",
     .help = "CSV: begin with the header, if there is one; --with-header=no leaves it out"},
    {"id-columns", FIELD(id_columns),
     .help = "CSV: columns of whole numbers to parse exactly, with commas between"},
    {"allow-rounding", .type = PSKV_OPTION_SWITCH, FIELD(allow_rounding),
     .help = "Parse whole numbers that float32 changes, such as 16777217, and round them"},
    {"hash-columns", .type = PSKV_OPTION_SWITCH, FIELD(hash_columns),
     .help = "CSV: parse rows into ids and values, as the sparse models do"},
    {"ignore-index", .type = PSKV_OPTION_SWITCH, FIELD(ignore_index),
     .help = "RecordIO: do not use NAME.idx beside NAME.rec"},
    {0},
};

static const char usage[] =
    "usage: pskv-worker shard PATH... --num-parts N --part-index I [FLAG...]\n\n"
    "Writes one shard of the files, directories or globs to standard output.\n";

static void write_recordio_part(uint32_t flag, const char *bytes, size_t size)
{
    uint32_t header[] = {htole32(0xced7230a), htole32(flag << 29 | (uint32_t)size)};
    fwrite(header, sizeof header, 1, stdout);
    fwrite(bytes, 1, size, stdout);
    fwrite("\0\0\0", 1, -size % 4, stdout);
}

/* Cuts out the magic number wherever it is aligned. Flags: 0 whole, 1 first, 2 middle, 3 last. */
static void write_recordio(const char *bytes, size_t size)
{
    size_t from = 0;
    for (size_t at = 0; at + 4 <= size; at += 4) {
        if (memcmp(bytes + at, "\x0a\x23\xd7\xce", 4) != 0)
            continue;
        write_recordio_part(from ? 2 : 1, bytes + from, at - from);
        from = at + 4;
    }
    write_recordio_part(from ? 3 : 0, bytes + from, size - from);
}

static void write_record(pskv_format format, const pskv_record *record)
{
    if (format == PSKV_FORMAT_RECORDIO) {
        write_recordio(record->data, record->length);
        return;
    }
    fwrite_unlocked(record->data, 1, record->length, stdout);
    if (format != PSKV_FORMAT_IDX)
        putchar_unlocked('\n');
}

/* Stops early if the output fails, which the caller of the command reports. */
static pskv_status read_records(sharding *s, bool write, uint64_t *count, pskv_error *error)
{
    pskv_record record = PSKV_RECORD_INIT;
    for (*count = 0; !ferror_unlocked(stdout); ++*count) {
        pskv_status status = pskv_reader_next(s->reader, &record, error);
        if (status != PSKV_OK || !record.data)
            return status;
        if (write)
            write_record(s->info.format, &record);
    }
    return PSKV_OK;
}

static pskv_status write_idx_header(sharding *s, pskv_error *error)
{
    uint64_t count;
    pskv_status status = read_records(s, false, &count, error);
    if (status != PSKV_OK)
        return status;
    if (count > UINT32_MAX)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the shard has more items than an IDX file can hold: raise --num-parts");
    uint32_t header[2 + PSKV_MAX_DIMS] = {htobe32(s->info.idx_type << 8 | (s->info.ndim + 1)),
                                          htobe32((uint32_t)count)};
    for (uint32_t i = 0; i < s->info.ndim; i++)
        header[2 + i] = htobe32((uint32_t)s->info.shape[i]);
    fwrite(header, sizeof *header, 2 + s->info.ndim, stdout);
    return pskv_reader_restart(s->reader, &s->shard, error);
}

/* Records are written as they are stored, so one header must fit those of every file. */
static pskv_status write_csv_header(const sharding *s, pskv_error *error)
{
    pskv_status status = pskv_csv_check_alike(&s->reader->dataset, error);
    if (status != PSKV_OK)
        pskv_error_prefix(error, "the rows cannot go into one file, so shard their files apart");
    else if (s->info.header)
        puts(s->info.header);
    return status;
}

static pskv_status write_records(sharding *s, pskv_error *error)
{
    pskv_format format = s->info.format;
    if ((format == PSKV_FORMAT_IDX || format == PSKV_FORMAT_RECORDIO) && isatty(STDOUT_FILENO))
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "the records are binary: redirect them to a file, or use --print parsed");
    pskv_status status = s->info.idx_type ? write_idx_header(s, error) : PSKV_OK;
    if (format == PSKV_FORMAT_CSV && s->with_header)
        status = write_csv_header(s, error);
    uint64_t count;
    return status == PSKV_OK ? read_records(s, true, &count, error) : status;
}

/* With as few digits as give the same float back. */
static void print_number(const char *before, float value)
{
    char text[32];
    for (int digits = 6; digits <= 9; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == value)
            break;
    }
    printf("%s%s", before, text);
}

static void print_row(pskv_format format, const pskv_batch *b, uint64_t row)
{
    uint64_t begin = b->offsets ? b->offsets[row] : 0, end = b->offsets ? b->offsets[row + 1] : 0;
    bool named = format == PSKV_FORMAT_CSV && b->num_labels > 0 && isnan(b->labels[row]);
    if (named || format == PSKV_FORMAT_LINES)
        fwrite(b->bytes + begin, 1, end - begin, stdout);
    for (uint64_t i = 0; i < b->num_labels && !named; i++)
        print_number(i ? "," : "", b->labels[row * b->num_labels + i]);
    if (b->weights && b->weights[row] != 1)
        print_number(":", b->weights[row]);
    if (format == PSKV_FORMAT_RECORDIO)
        printf(" id:%" PRIu64 " bytes:%" PRIu64, b->ids[row], end - begin);
    if (format == PSKV_FORMAT_LIBSVM && b->ids[row])
        printf(" qid:%" PRIu64, b->ids[row]);
    for (uint64_t i = 0; format == PSKV_FORMAT_CSV && i < b->num_ids; i++)
        printf("%sid:%" PRIu64, i || b->labels ? " " : "", b->ids[row * b->num_ids + i]);
    for (uint64_t i = begin; b->indices && i < end; i++) {
        printf(" %" PRIu64, b->indices[i]);
        print_number(":", b->values[i]);
    }
    for (uint64_t i = 0; !b->indices && i < b->width; i++)
        print_number(i || b->labels || b->ids ? " " : "", b->values[row * b->width + i]);
    putchar('\n');
}

static pskv_status read_batches(sharding *s, bool print, uint64_t *count, pskv_error *error)
{
    pskv_batch batch = PSKV_BATCH_INIT;
    /* RecordIO's records may differ in their number of labels, which those of a batch may not. */
    uint64_t rows = s->info.format == PSKV_FORMAT_RECORDIO ? 1 : BATCH_ROWS;
    for (*count = 0; !ferror(stdout); *count += batch.count) {
        pskv_status status = pskv_reader_next_batch(s->reader, rows, &batch, error);
        if (status != PSKV_OK || !batch.count)
            return status;
        for (uint64_t row = 0; print && row < batch.count; row++)
            print_row(s->info.format, &batch, row);
    }
    return PSKV_OK;
}

static pskv_status choose_shard(sharding *s, pskv_error *error)
{
    if (s->num_parts > 1 && s->part_index < 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--num-parts needs --part-index");
    if (s->num_loaders > 1 && s->loader_index < 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--num-loaders needs --loader-index");
    if (s->epoch && s->seed < 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--epoch needs --seed: only shuffles differ");
    s->shard =
        (pskv_shard_options){.size = sizeof s->shard,
                             .num_parts = (uint32_t)s->num_parts,
                             .part_index = s->part_index < 0 ? 0 : (uint32_t)s->part_index,
                             .num_loaders = (uint32_t)s->num_loaders,
                             .loader_index = s->loader_index < 0 ? 0 : (uint32_t)s->loader_index,
                             .shuffle = s->seed >= 0,
                             .seed = (uint64_t)s->seed,
                             .epoch = (uint64_t)s->epoch};
    return PSKV_OK;
}

static pskv_status run(sharding *s, const pskv_arguments *paths, pskv_error *error)
{
    if (!paths->count)
        return pskv_fail(error, PSKV_ERR_CONFIG, "name at least one file, directory or glob");
    pskv_reader_options *options = &s->flags.options;
    options->labels = s->hash_columns ? PSKV_LABELS_NUMBERS : PSKV_LABELS_NAMES;
    options->hash_columns = s->hash_columns;
    options->shuffle_bytes = (uint64_t)s->shuffle_bytes;
    options->ignore_index = s->ignore_index;
    options->allow_rounding = s->allow_rounding;
    s->id_list = pskv_reader_flags_split(s->id_columns);
    options->id_columns = (const char *const *)s->id_list;
    pskv_status status = choose_shard(s, error);
    if (status == PSKV_OK)
        status = pskv_reader_open((const char *const *)paths->words, (uint64_t)paths->count,
                                  &s->shard, options, &s->reader, error);
    if (status != PSKV_OK || (status = pskv_reader_describe(s->reader, &s->info, error)) != PSKV_OK)
        return status;
    pskv_reader_notes_print(&s->info);
    if (s->print == CHECK && s->info.format == PSKV_FORMAT_LINES && !options->format)
        fputs("pskv-worker: note: the files are taken as plain lines, in which there is nothing "
              "to check: if they have a format, name it (--format)\n",
              stderr);
    if (s->print == RECORDS)
        return write_records(s, error);
    uint64_t count;
    status = s->print == COUNT ? read_records(s, false, &count, error)
                               : read_batches(s, s->print == PARSED, &count, error);
    if (status == PSKV_OK && s->print != PARSED)
        printf("%" PRIu64 "\n", count);
    return status;
}

pskv_status pskv_command_shard(pskv_arguments *arguments, pskv_error *error)
{
    sharding s = {.num_parts = 1, .part_index = -1, .loader_index = -1, .seed = -1};
    s.info = PSKV_READER_INFO_INIT;
    pskv_status status = pskv_reader_flags_parse(table, usage, arguments, &s, &s.flags, error);
    if (status == PSKV_OK && !arguments->help)
        status = run(&s, arguments, error);
    pskv_reader_free(s.reader);
    free(s.id_list);
    pskv_reader_flags_free(&s.flags);
    return status;
}
