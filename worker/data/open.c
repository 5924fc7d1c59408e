#include "worker/data/open.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/map.h"
#include "common/base/memory.h"
#include "worker/data/formats/format.h"
#include "worker/data/io/paths.h"

enum {
    SNIFF_BYTES = 16 << 10,
    BINARY_SNIFF_BYTES = 512
};

static const pskv_file_format *const formats[] = {
    [PSKV_FORMAT_LINES] = &pskv_format_lines, [PSKV_FORMAT_LIBSVM] = &pskv_format_libsvm,
    [PSKV_FORMAT_CSV] = &pskv_format_csv,     [PSKV_FORMAT_RECORDIO] = &pskv_format_recordio,
    [PSKV_FORMAT_IDX] = &pskv_format_idx,
};

static const struct {
    const char *suffix;
    pskv_format format;
} suffixes[] = {
    {".csv", PSKV_FORMAT_CSV},    {".tsv", PSKV_FORMAT_CSV},       {".tab", PSKV_FORMAT_CSV},
    {".svm", PSKV_FORMAT_LIBSVM}, {".libsvm", PSKV_FORMAT_LIBSVM}, {".rec", PSKV_FORMAT_RECORDIO},
    {"-ubyte", PSKV_FORMAT_IDX},
};

/* Read as text, these would give nonsense or a puzzling error. */
static const struct {
    size_t offset;
    const char *magic, *what;
} foreign[] = {
    {0, "PK\3\4", "a zip archive or a workbook: unpack it, or save it as CSV"},
    {4, "1AY&SY", "compressed with bzip2: unpack it, or use gzip"},
    {0, "\3757zXZ", "compressed with xz: unpack it, or use gzip"},
    {0, "\x28\xb5\x2f\xfd", "compressed with zstd: unpack it, or use gzip"},
    {0, "PAR1\x15", "a Parquet file: read it with pskv.torch.ShardDataset, or convert it to CSV"},
    {0, "\x93NUMPY", "a NumPy file: convert it to CSV or IDX"},
    {257, "ustar  ", "a tar archive: unpack it"},
    {0, "version https://git-lfs", "a Git LFS pointer, not the data: run git lfs pull"},
};

static pskv_status refuse_foreign(const pskv_source *source, pskv_error *error)
{
    for (size_t i = 0; i < PSKV_COUNT(foreign); i++) {
        size_t offset = foreign[i].offset, length = strlen(foreign[i].magic);
        if (pskv_source_available(source) >= offset + length &&
            memcmp(source->at + offset, foreign[i].magic, length) == 0)
            return pskv_fail(error, PSKV_ERR_DATA, "%s is %s", source->stored->path,
                             foreign[i].what);
    }
    return PSKV_OK;
}

/* Leaves PSKV_FORMAT_AUTO for text that could be anything. */
static pskv_status sniff(pskv_source *source, pskv_format *format, pskv_error *error)
{
    source->horizon = SNIFF_BYTES;
    pskv_status status = pskv_source_need(source, SNIFF_BYTES, error);
    if (status == PSKV_OK)
        status = refuse_foreign(source, error);
    size_t size = PSKV_MIN(pskv_source_available(source), (size_t)SNIFF_BYTES);
    if (status != PSKV_OK || size == 0)
        return status;
    for (size_t i = 0; i < PSKV_COUNT(suffixes); i++)
        if (pskv_path_has_suffix(source->stored->path, suffixes[i].suffix))
            *format = suffixes[i].format;
    if (pskv_recordio_recognise(source->at, size))
        *format = PSKV_FORMAT_RECORDIO;
    else if (pskv_idx_recognise(source->at, size))
        *format = PSKV_FORMAT_IDX;
    else if (!*format && memchr(source->at, 0, PSKV_MIN(size, (size_t)BINARY_SNIFF_BYTES)))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s has zero bytes but is neither RecordIO nor IDX: if it is text, name "
                         "its format (--format)",
                         source->stored->path);
    else if (!*format && pskv_libsvm_recognise(source->at, size))
        *format = PSKV_FORMAT_LIBSVM;
    return PSKV_OK;
}

/* The flag of some option that only CSV has, or NULL. */
static const char *find_csv_option(const pskv_reader_options *o)
{
    const struct {
        bool given;
        const char *flag;
    } all[] = {
        {o->delimiter, "delimiter"},
        {o->decimal, "decimal"},
        {o->header, "header"},
        {o->multiline, "multiline"},
        {o->no_quotes, "no-quotes"},
        {o->no_comments, "no-comments"},
        {o->label_column, "label-column"},
        {o->weight_column, "weight-column"},
        {o->columns, "columns"},
        {o->ignore_columns, "ignore-columns"},
        {o->numeric_columns, "numeric-columns"},
        {o->id_columns, "id-columns"},
    };
    for (size_t i = 0; i < PSKV_COUNT(all); i++)
        if (all[i].given)
            return all[i].flag;
    return NULL;
}

/* `found` is what the options, the names or the content have shown, if anything. */
static pskv_status set_format(pskv_dataset *dataset, pskv_format found, pskv_error *error)
{
    const char *flag = find_csv_option(&dataset->options);
    if (!found && dataset->like && dataset->like->format->is_text)
        found = dataset->like->format->id;
    if (!flag && dataset->options.hash_columns && (!found || found == PSKV_FORMAT_LINES))
        flag = "hash-columns";
    dataset->format = formats[found ? found : flag ? PSKV_FORMAT_CSV : PSKV_FORMAT_LINES];
    if (!flag || dataset->format == &pskv_format_csv)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_ARGUMENT,
                     "%s is %s, which has no columns to name or describe: leave out the option "
                     "for CSV (--%s)",
                     dataset->files[0].stored.path, dataset->format->name, flag);
}

static pskv_status choose_format(pskv_dataset *dataset, pskv_error *error)
{
    pskv_format chosen = dataset->options.format;
    const char *witness = NULL;
    pskv_source source = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < dataset->num_files && !dataset->options.format && !status; i++) {
        const pskv_stored *stored = &dataset->files[i].stored;
        pskv_format format = PSKV_FORMAT_AUTO;
        status = pskv_source_open(&source, stored, error);
        if (status == PSKV_OK)
            status = sniff(&source, &format, error);
        if (status == PSKV_OK && format && chosen && format != chosen)
            status = pskv_fail(error, PSKV_ERR_DATA,
                               "%s is %s, but %s is %s: choose files of one format, with a glob",
                               witness, formats[chosen]->name, stored->path, formats[format]->name);
        if (format) {
            chosen = format;
            witness = stored->path;
        }
    }
    pskv_source_close(&source);
    return status == PSKV_OK ? set_format(dataset, chosen, error) : status;
}

static bool find_companion(const pskv_reader_options *options, const char *of, char path[PATH_MAX])
{
    bool is_text = options->format && formats[options->format]->is_text;
    if (!is_text && pskv_recordio_index_path(of, path))
        return access(path, F_OK) == 0;
    return !is_text && pskv_idx_labels_path(of, path);
}

/* Takes the listed files, except those that only accompany another. */
static pskv_status adopt_files(pskv_dataset *dataset, pskv_listing *listing, pskv_error *error)
{
    pskv_stored *companions = pskv_memory_new(listing->count, sizeof *companions);
    pskv_map accompanying = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < listing->count && status == PSKV_OK; i++) {
        char path[PATH_MAX];
        if (!find_companion(&dataset->options, listing->files[i].stored.path, path))
            continue;
        status = pskv_stored_find(path, &companions[i], error);
        if (status == PSKV_OK && !pskv_map_get(&accompanying, path, strlen(path)))
            pskv_map_put(&accompanying, companions[i].path, strlen(path), &companions[i]);
    }
    dataset->files = pskv_memory_new(listing->count, sizeof *dataset->files);
    for (size_t i = 0; i < listing->count; i++) {
        pskv_stored *stored = &listing->files[i].stored;
        if (!companions[i].path && pskv_map_get(&accompanying, stored->path, strlen(stored->path)))
            continue;
        dataset->files[dataset->num_files++] = (pskv_data_file){
            .stored = *stored, .companion = companions[i], .number = dataset->info.num_files};
        dataset->info.num_files += !listing->files[i].is_marker;
        dataset->file_bytes += stored->size;
        stored->path = NULL;
    }
    pskv_map_clear(&accompanying);
    free(companions);
    return status;
}

static pskv_status list_files(pskv_dataset *dataset, const char *const *paths, uint64_t num_paths,
                              pskv_error *error)
{
    pskv_listing listing = {0};
    pskv_status status = PSKV_OK;
    for (uint64_t i = 0; i < num_paths && status == PSKV_OK; i++)
        status = paths[i] && paths[i][0]
                     ? pskv_listing_add(&listing, paths[i], error)
                     : pskv_fail(error, PSKV_ERR_ARGUMENT, "path %" PRIu64 " is empty", i);
    for (size_t i = 0; i < listing.num_passed_over; i++)
        if (!pskv_listing_has(&listing, listing.passed_over[i]))
            pskv_dataset_note(dataset, &(pskv_data_file){.stored.path = listing.passed_over[i]},
                              "left out, like every name that begins with _: if it is data, "
                              "rename it, or write the _ in the path");
    if (status == PSKV_OK)
        status = adopt_files(dataset, &listing, error);
    pskv_listing_free(&listing);
    return status;
}

static bool is_counted(pskv_dataset *dataset)
{
    if (dataset->format != &pskv_format_recordio || dataset->options.ignore_index)
        return dataset->format == &pskv_format_idx;
    const pskv_data_file *with = NULL, *without = NULL;
    for (const pskv_data_file *f = dataset->files; f < dataset->files + dataset->num_files; f++)
        if (f->stored.size)
            *(f->companion.path ? &with : &without) = f;
    if (with && without)
        pskv_dataset_note(dataset, without, "it has no .idx file, so no file's index is used");
    return !without;
}

static pskv_status inspect_files(pskv_dataset *dataset, pskv_error *error)
{
    pskv_source source = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < dataset->num_files && status == PSKV_OK; i++) {
        pskv_data_file *file = &dataset->files[i];
        status = pskv_source_open(&source, &file->stored, error);
        source.horizon = 1;
        if (status == PSKV_OK)
            status = pskv_source_need(&source, 1, error);
        if (status != PSKV_OK || !pskv_source_available(&source))
            continue;
        file->sequential = pskv_source_is_encoded(&source);
        file->extent = file->stored.size;
        status = dataset->format->inspect(dataset, file, &source, error);
        dataset->extent += file->extent;
        if (!dataset->first && file->layout)
            dataset->first = file;
    }
    pskv_source_close(&source);
    return status;
}

pskv_status pskv_dataset_open(const char *const *paths, uint64_t num_paths,
                              const pskv_reader_options *options, const pskv_dataset *like,
                              pskv_dataset *dataset, pskv_error *error)
{
    *dataset = (pskv_dataset){.options = *options, .like = like, .info = PSKV_READER_INFO_INIT};
    pskv_status status = list_files(dataset, paths, num_paths, error);
    if (status == PSKV_OK)
        status = choose_format(dataset, error);
    if (status != PSKV_OK)
        return status;
    dataset->counted = is_counted(dataset);
    status = inspect_files(dataset, error);
    dataset->options.label_column = dataset->options.weight_column = NULL;
    dataset->options.columns = dataset->options.ignore_columns = NULL;
    dataset->options.numeric_columns = dataset->options.id_columns = NULL;
    dataset->options.long_delimiter = NULL;
    dataset->options.like = NULL;
    dataset->like = NULL;
    dataset->info.format = dataset->format->id;
    dataset->info.file_bytes = dataset->file_bytes;
    dataset->info.notes = dataset->notes;
    return status;
}
