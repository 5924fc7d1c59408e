#include "worker/data/reader.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/sized.h"
#include "worker/data/formats/csv/syntax.h"
#include "worker/data/open.h"

#define DEFAULT_SHUFFLE_BYTES (UINT64_C(64) << 20)

/* Leaves the delimiter's first byte in `delimiter`, and `long_delimiter` only if there are more. */
static pskv_status check_delimiter(pskv_reader_options *o, pskv_error *error)
{
    char one[] = {o->delimiter, '\0'};
    const char *text = o->long_delimiter && *o->long_delimiter ? o->long_delimiter : one;
    size_t size = strlen(text);
    if (strpbrk(text, "\r\n\"#"))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "the delimiter cannot hold a line end, a quote or #");
    if (size > PSKV_CSV_MAX_DELIMITER_BYTES || (size > 1 && strpbrk(text, " \t")))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a delimiter is one character, or up to %d bytes without blanks: not %s",
                         PSKV_CSV_MAX_DELIMITER_BYTES, pskv_quote(text).text);
    o->delimiter = *text;
    o->long_delimiter = size > 1 ? o->long_delimiter : NULL;
    return PSKV_OK;
}

static pskv_status check_options(const pskv_reader_options *given, pskv_reader_options *o,
                                 pskv_error *error)
{
    *o = PSKV_READER_OPTIONS_INIT;
    pskv_status status =
        given ? pskv_sized_read(given, o, sizeof *o, "pskv_reader_options", error) : PSKV_OK;
    if (status != PSKV_OK)
        return status;
    if ((unsigned)o->format > PSKV_FORMAT_IDX || (unsigned)o->labels > PSKV_LABELS_NAMES ||
        (unsigned)o->header > PSKV_HEADER_IGNORE)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "format, labels or header is out of range");
    if (o->decimal && o->decimal != '.' && o->decimal != ',')
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the decimal mark must be a point or a comma");
    if ((status = check_delimiter(o, error)) != PSKV_OK)
        return status;
    if (o->hash_columns && o->labels == PSKV_LABELS_NAMES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "with hashed columns, labels must be numbers");
    if (o->numeric_columns && !o->hash_columns)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "numeric columns are chosen only among hashed ones (--hash-columns)");
    if (!o->format && (o->delimiter || o->decimal || o->header || o->multiline || o->no_quotes))
        o->format = PSKV_FORMAT_CSV;
    if (!o->shuffle_bytes)
        o->shuffle_bytes = DEFAULT_SHUFFLE_BYTES;
    return PSKV_OK;
}

pskv_status pskv_reader_open(const char *const *paths, uint64_t num_paths,
                             const pskv_shard_options *shard, const pskv_reader_options *options,
                             pskv_reader **reader, pskv_error *error)
{
    if (!reader || !paths || !num_paths)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         reader ? "no paths were given" : "reader is NULL");
    pskv_reader *made = pskv_memory_new(1, sizeof *made);
    made->kernels = pskv_kernels_select("auto");
    made->cursor.scan.dataset = &made->dataset;
    pskv_reader_options checked;
    pskv_status status = pskv_reader_restart(made, shard, error);
    if (status == PSKV_OK)
        status = check_options(options, &checked, error);
    if (status == PSKV_OK)
        status =
            pskv_dataset_open(paths, num_paths, &checked,
                              checked.like ? &checked.like->dataset : NULL, &made->dataset, error);
    if (status == PSKV_OK)
        *reader = made;
    else
        pskv_reader_free(made);
    return status;
}

void pskv_reader_free(pskv_reader *reader)
{
    if (!reader)
        return;
    pskv_rows_free(&reader->rows);
    pskv_shuffle_free(&reader->shuffle);
    pskv_record_cursor_close(&reader->cursor);
    pskv_dataset_close(&reader->dataset);
    free(reader);
}

pskv_reader_place pskv_reader_tell(const pskv_reader *reader)
{
    if (reader->shard.shuffle)
        return (pskv_reader_place){reader->shuffle.first_block, reader->shuffle.taken};
    return reader->in_file
               ? (pskv_reader_place){reader->place.major, pskv_record_cursor_place(&reader->cursor)}
               : reader->place;
}

void pskv_reader_seek(pskv_reader *reader, pskv_reader_place place)
{
    pskv_shuffle_free(&reader->shuffle);
    pskv_record_cursor_close(&reader->cursor);
    reader->shuffle = pskv_shuffle_start(&reader->cursor, &reader->shard, place.major, place.minor);
    reader->place = place;
    reader->in_file = false;
    reader->file_start = 0;
    for (size_t i = 0; i < PSKV_MIN(place.major, reader->dataset.num_files); i++)
        reader->file_start += reader->dataset.files[i].extent;
    reader->failure.status = PSKV_OK;
    reader->records_hash = 0;
    reader->lacks_history = false;
}

pskv_status pskv_reader_restart(pskv_reader *reader, const pskv_shard_options *shard,
                                pskv_error *error)
{
    if (!reader)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "reader is NULL");
    pskv_status status = pskv_shard_check(shard, &reader->shard, error);
    if (status == PSKV_OK)
        pskv_reader_seek(reader, (pskv_reader_place){0});
    return status;
}

pskv_status pskv_reader_describe(const pskv_reader *reader, pskv_reader_info *info,
                                 pskv_error *error)
{
    if (!reader)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "reader is NULL");
    pskv_status status = pskv_sized_check(info, "pskv_reader_info", error);
    if (status == PSKV_OK)
        pskv_sized_write(info, &reader->dataset.info, sizeof *info);
    return status;
}

static pskv_status next_in_order(pskv_reader *reader, pskv_record_entry *entry, const char **data,
                                 pskv_error *error)
{
    const pskv_dataset *dataset = &reader->dataset;
    for (pskv_reader_place *place = &reader->place; place->major < dataset->num_files;) {
        uint64_t extent = dataset->files[place->major].extent;
        pskv_status status = PSKV_OK;
        if (!reader->in_file) {
            pskv_range wanted = pskv_shard_range(&reader->shard, dataset->extent);
            pskv_file_segment segment = {.file = place->major,
                                         .range =
                                             pskv_range_within(wanted, reader->file_start, extent)};
            reader->in_file = segment.range.begin < segment.range.end;
            if (reader->in_file)
                status = pskv_record_cursor_start(&reader->cursor, segment, place->minor, error);
        }
        if (status == PSKV_OK && reader->in_file)
            status = pskv_record_cursor_next(&reader->cursor, entry, data, error);
        if (status != PSKV_OK || *data)
            return status;
        *place = (pskv_reader_place){place->major + 1, 0};
        reader->file_start += extent;
        reader->in_file = false;
    }
    return PSKV_OK;
}

void pskv_reader_read(pskv_reader *reader, pskv_record_entry *entry, const char **data)
{
    pskv_error *failure = &reader->failure;
    *data = NULL;
    if (failure->status == PSKV_OK)
        failure->status = reader->shard.shuffle
                              ? pskv_shuffle_next(&reader->shuffle, entry, data, failure)
                              : next_in_order(reader, entry, data, failure);
    if (failure->status != PSKV_OK)
        *data = NULL;
    if (*data)
        reader->records_hash = pskv_mix(reader->records_hash + entry->size + 1) +
                               pskv_kernels_digest(reader->kernels, *data, entry->size);
}

pskv_status pskv_reader_result(const pskv_reader *reader, pskv_error *error)
{
    if (reader->failure.status != PSKV_OK && error)
        *error = reader->failure;
    return reader->failure.status;
}

pskv_status pskv_reader_next(pskv_reader *reader, pskv_record *record, pskv_error *error)
{
    if (!reader)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "reader is NULL");
    pskv_status status = pskv_sized_check(record, "pskv_record", error);
    if (status != PSKV_OK)
        return status;
    const pskv_dataset *dataset = &reader->dataset;
    pskv_record_entry entry;
    const char *data;
    pskv_reader_read(reader, &entry, &data);
    const pskv_data_file *file = data ? &dataset->files[entry.file] : NULL;
    if (file && dataset->format->check)
        status = dataset->format->check(dataset, &entry, data, &reader->failure);
    if (status != PSKV_OK)
        pskv_dataset_blame(dataset, file, entry.offset, status, &reader->failure);
    if (reader->failure.status != PSKV_OK)
        return pskv_reader_result(reader, error);
    /* Copying fields that were just written would stall, so only an older struct gets a copy. */
    pskv_record whole = PSKV_RECORD_INIT, *found = record->size < sizeof whole ? &whole : record;
    *found = file ? (pskv_record){.size = found->size,
                                  .data = data,
                                  .length = entry.size,
                                  .path = file->stored.path,
                                  .offset = entry.offset,
                                  .has_key = dataset->counted,
                                  .key = entry.key}
                  : (pskv_record){.size = found->size};
    if (found == &whole)
        pskv_sized_write(record, &whole, sizeof whole);
    return PSKV_OK;
}

pskv_status pskv_reader_blame(const pskv_reader *reader, pskv_origin origin, pskv_error *error)
{
    const pskv_dataset *dataset = &reader->dataset;
    const pskv_data_file *file = &dataset->files[dataset->num_files - 1];
    while (file->number > origin.file) /* a marker has the number of the file after it */
        file--;
    return pskv_dataset_blame(dataset, file, origin.offset, PSKV_ERR_DATA, error);
}
