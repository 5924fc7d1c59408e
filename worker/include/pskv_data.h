/* pskv: dataset shards. Include pskv.h, which includes this file and states the conventions.
 *
 * Nothing here needs a store. Every record of a dataset is in exactly one shard, with no padding,
 * and shards are the same on every host.
 */
#ifndef PSKV_DATA_H
#define PSKV_DATA_H

#ifndef PSKV_H
#error "include pskv.h rather than pskv_data.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Shards of 0, 1, ..., n-1 ---- */

/* All who share a dataset must give the same num_parts, shuffle, seed and epoch. */
typedef struct pskv_shard_options {
    size_t size;
    uint32_t num_parts, part_index;
    /* Splits the part again, among the processes that load it. 0 loaders means 1. */
    uint32_t num_loaders, loader_index;
    int shuffle; /* by seed and epoch: both the order and who gets which record */
    uint64_t seed, epoch;
} pskv_shard_options;
#define PSKV_SHARD_OPTIONS_INIT ((pskv_shard_options){.size = sizeof(pskv_shard_options)})

/* Indices are dealt to the parts in turn, so that their counts differ by at most one. */
PSKV_API pskv_status pskv_shard_count(uint64_t n, const pskv_shard_options *shard, uint64_t *count,
                                      pskv_error *error);
/* Writes `count` of the shard's indices, starting with its `first`. Needs no other memory. */
PSKV_API pskv_status pskv_shard_indices(uint64_t n, const pskv_shard_options *shard, uint64_t first,
                                        uint64_t count, uint64_t *indices, pskv_error *error);

/* ---- Ids of strings ---- */

/* Writes a table id for each of `count` strings, the same on every host and in every release.
 * String i is bytes [offsets[i], offsets[i+1]). No id is 0, which is left for a missing value. */
PSKV_API pskv_status pskv_hash_ids(const char *bytes, const uint64_t *offsets, uint64_t count,
                                   uint64_t *ids, pskv_error *error);

/* ---- Readers ---- */

/* A reader is for one thread at a time. After a failed read it repeats that failure, until
 * pskv_reader_restart or pskv_reader_restore. A forked child may go on using its copy. */
typedef struct pskv_reader pskv_reader;

typedef enum pskv_format {
    PSKV_FORMAT_AUTO = 0, /* by content and file name */
    PSKV_FORMAT_LINES = 1,
    PSKV_FORMAT_LIBSVM = 2,
    PSKV_FORMAT_CSV = 3, /* with any delimiter, so TSV too */
    PSKV_FORMAT_RECORDIO = 4,
    PSKV_FORMAT_IDX = 5
} pskv_format;

typedef enum pskv_header {
    PSKV_HEADER_AUTO = 0,
    PSKV_HEADER_YES = 1,
    PSKV_HEADER_NO = 2,
    PSKV_HEADER_IGNORE = 3 /* one that AUTO finds is left out, and columns go by position */
} pskv_header;

typedef enum pskv_labels {
    PSKV_LABELS_NUMBERS = 0, /* as written */
    PSKV_LABELS_BINARY = 1,  /* -1 becomes 0, and anything but 0, 1 and -1 is an error */
    PSKV_LABELS_NAMES = 2    /* CSV labels may be words or long ids, for which the number is NaN */
} pskv_labels;

/* Zeroes and NULL choose the defaults. Strings are copied. An option for CSV makes text of no known
 * format CSV, and is an error with any other format; hash_columns is one only with lines. */
typedef struct pskv_reader_options {
    size_t size;
    pskv_format format;
    pskv_labels labels;
    int refuse_infinity;    /* as a feature of CSV or IDX; elsewhere it is always refused */
    uint64_t shuffle_bytes; /* how much is mixed in memory at a time; 64 MiB */
    uint64_t skip_lines;    /* at the top of each text file */

    /* CSV. A column is a name, in any letter case, or a number counted from 0. */
    pskv_header header;
    char delimiter;  /* found from the file by default */
    char decimal;    /* '.' or ','; found from the file by default */
    int no_quotes;   /* a double quote is an ordinary character */
    int no_comments; /* so is # at the start of a line */
    int multiline;   /* quoted fields may hold line breaks, even if the first rows have none */
    /* By default the column named label, target, class or y (but not y beside x and a third);
     * without a header, column 0, or the last if it alone holds words. An empty string means that
     * there is none. */
    const char *label_column;
    const char *weight_column;
    const char *const *columns;        /* NULL-terminated; by default all the others */
    const char *const *ignore_columns; /* NULL-terminated */

    int ignore_index; /* RecordIO: do not use NAME.idx beside NAME.rec */

    /* CSV: batches are sparse rows, with one index for each feature column. A category's index is
     * a hash of its text and its place among the features, and its value is 1. A number's index is
     * a hash of its place alone. */
    int hash_columns;
    /* NULL-terminated; by default those whose first rows hold numbers, some with a fraction. A
     * later fraction in a column whose first rows are whole or missing is then an error. */
    const char *const *numeric_columns;
    /* CSV: read the same columns as this reader of CSV does, matched by name where both have a
     * header; a header that only this one has is an error. The label may be absent. It overrides
     * the other choices of columns, and is used only while opening. */
    const pskv_reader *like;

    /* Without it, a whole number that float32 would change, such as 16777217, is an error. */
    int allow_rounding;
    /* CSV, NULL-terminated: whole numbers that go exactly into a batch's ids, and are no features.
     * A negative one has the bits of an int64_t. */
    const char *const *id_columns;
    /* CSV: a delimiter of up to 8 bytes, such as "::". It overrides `delimiter`. */
    const char *long_delimiter;
} pskv_reader_options;
#define PSKV_READER_OPTIONS_INIT ((pskv_reader_options){.size = sizeof(pskv_reader_options)})

/* `paths` are files, directories or globs; any file may be gzipped. A NULL `shard` is the whole
 * dataset, in order. */
PSKV_API pskv_status pskv_reader_open(const char *const *paths, uint64_t num_paths,
                                      const pskv_shard_options *shard,
                                      const pskv_reader_options *options, pskv_reader **reader,
                                      pskv_error *error);
/* Accepts NULL. */
PSKV_API void pskv_reader_free(pskv_reader *reader);
/* Starts again from the beginning of `shard`: another epoch, for instance, or one loader's share.
 * The files are not listed or inspected again. */
PSKV_API pskv_status pskv_reader_restart(pskv_reader *reader, const pskv_shard_options *shard,
                                         pskv_error *error);

/* Its pointers last as long as the reader. */
typedef struct pskv_reader_info {
    size_t size;
    pskv_format format;
    uint64_t num_files;
    uint64_t file_bytes;        /* of all files, as stored */
    uint64_t width;             /* CSV and IDX: values per row of a batch */
    const char *const *columns; /* CSV with a header: the names of those values; else NULL */
    const char *label_column;   /* CSV with a header and a label: that column's name; else NULL */
    const char *header;         /* CSV: the header as written, or NULL */
    uint32_t idx_type;          /* IDX: the third byte of the file, such as 8 for bytes */
    uint32_t ndim;              /* IDX: the shape of one record */
    uint64_t shape[PSKV_MAX_DIMS];
    /* Lines to show the user about what is left out, such as a title; empty if there are none. */
    const char *notes;
    /* CSV, for each value of a row: its column in the first file, counted from 0, and whether it is
     * a number and not a hashed category. */
    const uint32_t *column_numbers;
    const uint8_t *numeric;
    int has_label;         /* CSV: some column is the label */
    uint32_t label_number; /* that column in the first file, counted from 0 */
} pskv_reader_info;
#define PSKV_READER_INFO_INIT ((pskv_reader_info){.size = sizeof(pskv_reader_info)})

PSKV_API pskv_status pskv_reader_describe(const pskv_reader *reader, pskv_reader_info *info,
                                          pskv_error *error);

/* A record as stored: text without its line end, a RecordIO payload with its parts joined, or an
 * IDX item in big-endian order. Its pointers last until the reader's next read. */
typedef struct pskv_record {
    size_t size;
    const void *data; /* NULL at the end of the shard; not terminated */
    uint64_t length;
    const char *path;
    uint64_t offset; /* in the file, after decompression */
    int has_key;
    uint64_t key; /* from a RecordIO index, or an IDX item's number in its file */
} pskv_record;
#define PSKV_RECORD_INIT ((pskv_record){.size = sizeof(pskv_record)})

PSKV_API pskv_status pskv_reader_next(pskv_reader *reader, pskv_record *record, pskv_error *error);

/* Where a record lies. In the dataset's order, files and then offsets rise. */
typedef struct pskv_origin {
    uint64_t file;   /* counted from 0 */
    uint64_t offset; /* as in pskv_record */
} pskv_origin;

/* Parsed records. What a format lacks is NULL. Its pointers last until the reader's next read.
 *
 *   libsvm    labels, weights, ids (qid); row r is indices and values [offsets[r], offsets[r+1])
 *   CSV       labels, weights, ids; values is count x width; with PSKV_LABELS_NAMES, row r's label
 *             is also bytes [offsets[r], offsets[r+1])
 *   hashed    labels, weights, ids; offsets, indices and values as for libsvm, `width` to a row
 *   IDX       labels, from the labels file beside the images; values is count x width
 *   RecordIO  labels and ids from MXNet's record header; the content is in bytes, by offsets
 *   lines     bytes, by offsets
 */
typedef struct pskv_batch {
    size_t size;
    uint64_t count;      /* 0 at the end of the shard */
    uint64_t num_labels; /* per row; above 1 only in RecordIO */
    uint64_t width;
    const float *labels;
    const float *weights; /* 1 where a row gives none */
    const uint64_t *ids;  /* 0 where a row gives none */
    const uint64_t *offsets;
    const uint64_t *indices; /* as written */
    const float *values;     /* NaN where missing */
    const char *bytes;
    const pskv_origin *origins;
    uint64_t minus_ones; /* labels that PSKV_LABELS_BINARY turned from -1 to 0 */
    uint64_t num_ids;    /* per row; above 1 only in CSV */
} pskv_batch;
#define PSKV_BATCH_INIT ((pskv_batch){.size = sizeof(pskv_batch)})

/* Gives `max_rows` rows, or fewer at the end of the shard. */
PSKV_API pskv_status pskv_reader_next_batch(pskv_reader *reader, uint64_t max_rows,
                                            pskv_batch *batch, pskv_error *error);

/* Plain bytes, valid on any host and wherever the files have been moved. */
typedef struct pskv_reader_position {
    uint8_t bytes[128];
} pskv_reader_position;

/* The place after the last record that was read. */
PSKV_API pskv_status pskv_reader_save(pskv_reader *reader, pskv_reader_position *position,
                                      pskv_error *error);
/* Goes on from there, in the saved epoch, which `epoch` receives unless it is NULL. Another shard,
 * seed, way of reading or set of files is refused with PSKV_ERR_MISMATCH. If the files have been
 * copied or edited since, it reads the shard again up to there, to see that it is the same. */
PSKV_API pskv_status pskv_reader_restore(pskv_reader *reader, const pskv_reader_position *position,
                                         uint64_t *epoch, pskv_error *error);

#ifdef __cplusplus
}
#endif
#endif
