/* IDX, the format of MNIST: two zeroes, a type, a number of dimensions, their sizes, and the data,
 * all big-endian. A record is one item along the first dimension. */
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/data/formats/format.h"

enum {
    UINT8 = 0x08,
    INT8 = 0x09,
    INT16 = 0x0B,
    INT32 = 0x0C,
    FLOAT32 = 0x0D,
    FLOAT64 = 0x0E
};

typedef struct array {
    uint32_t type, ndim; /* `ndim` and `shape` are those of one item */
    uint64_t shape[PSKV_MAX_DIMS];
    uint64_t count, width, item_bytes, data_start;
} array;

typedef struct layout {
    array items, labels;
} layout;

static size_t type_bytes(uint32_t type)
{
    static const uint8_t sizes[] = {
        [UINT8] = 1, [INT8] = 1, [INT16] = 2, [INT32] = 4, [FLOAT32] = 4, [FLOAT64] = 8};
    return type < sizeof sizes ? sizes[type] : 0;
}

static uint64_t big_endian(const char *bytes, size_t size)
{
    uint64_t number = 0;
    for (size_t i = 0; i < size; i++)
        number = number << 8 | (unsigned char)bytes[i];
    return number;
}

static float decode(uint32_t type, const char *bytes)
{
    union {
        uint64_t bits;
        double value;
    } wide = {big_endian(bytes, type_bytes(type))};
    union {
        uint32_t bits;
        float value;
    } narrow = {(uint32_t)wide.bits};
    switch (type) {
    case INT8:
        return (int8_t)wide.bits;
    case INT16:
        return (int16_t)wide.bits;
    case FLOAT32:
        return narrow.value;
    case FLOAT64:
        return (float)wide.value;
    default:
        return (float)(int32_t)wide.bits;
    }
}

static bool was_rounded(uint32_t type, const char *bytes, float value)
{
    return type == INT32 && (double)value != (int32_t)big_endian(bytes, 4);
}

bool pskv_idx_recognise(const char *bytes, size_t size)
{
    return size >= 4 && !bytes[0] && !bytes[1] && type_bytes((unsigned char)bytes[2]) && bytes[3];
}

/* The labels may be gzipped where the images are not, or the other way round. */
bool pskv_idx_labels_path(const char *of, char *path)
{
    const char *slash = strrchr(of, '/'), *name = slash ? slash + 1 : of;
    const char *images = strstr(name, "images");
    if (!images || !(strstr(name, "idx") || strstr(name, "ubyte")) ||
        snprintf(path, PATH_MAX, "%.*slabels%s", (int)(images - of), of, images + 6) >=
            PATH_MAX - 3)
        return false;
    char *dimensions = strstr(path + (images - of), "idx");
    if (dimensions && dimensions[3] >= '2' && dimensions[3] <= '9')
        dimensions[3] = '1';
    if (access(path, F_OK) == 0)
        return true;
    size_t length = strlen(path);
    if (strcmp(path + length - 3, ".gz") == 0)
        path[length - 3] = '\0';
    else
        memcpy(path + length, ".gz", sizeof ".gz");
    return access(path, F_OK) == 0;
}

static pskv_status wrong_size(const pskv_source *source, const array *a, uint64_t found,
                              pskv_error *error)
{
    uint64_t expected = a->data_start + a->count * a->item_bytes;
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s: offset %" PRIu64 ": %s: its header promises %" PRIu64 " items in %" PRIu64
                     " bytes",
                     source->stored->path, PSKV_MIN(found, expected),
                     found < expected ? "the file is cut short" : "the file goes on past its data",
                     a->count, expected);
}

static pskv_status read_header(pskv_source *source, array *a, pskv_error *error)
{
    const char *path = source->stored->path;
    pskv_status status = pskv_source_need(source, 4 + 4 * (PSKV_MAX_DIMS + 1), error);
    if (status != PSKV_OK)
        return status;
    if (!pskv_idx_recognise(source->at, pskv_source_available(source)))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is not an IDX file: it should begin with two zeroes, a type and a "
                         "number of dimensions",
                         path);
    *a = (array){.type = (uint8_t)source->at[2], .ndim = (uint8_t)source->at[3] - 1u, .width = 1};
    a->data_start = 8 + 4 * a->ndim;
    if (a->ndim > PSKV_MAX_DIMS)
        return pskv_fail(error, PSKV_ERR_DATA, "%s: its items have %u dimensions; the most is %d",
                         path, a->ndim, PSKV_MAX_DIMS);
    if (pskv_source_available(source) < a->data_start)
        return pskv_fail(error, PSKV_ERR_DATA, "%s: the file is cut short within its header", path);
    a->count = big_endian(source->at + 4, 4);
    for (size_t i = 0; i < a->ndim; i++) {
        a->shape[i] = big_endian(source->at + 8 + 4 * i, 4);
        a->width = PSKV_MIN(a->width * a->shape[i], PSKV_MAX_RECORD_BYTES + 1);
    }
    a->item_bytes = a->width * type_bytes(a->type);
    if (a->item_bytes == 0 || a->item_bytes > PSKV_MAX_RECORD_BYTES)
        return pskv_fail(error, PSKV_ERR_DATA, "%s: damaged header: items of shape %s are %s", path,
                         pskv_phrase_shape(a->shape, a->ndim).text,
                         a->item_bytes ? "too large" : "empty");
    uint64_t size = source->stored->size;
    if (!pskv_source_is_encoded(source) && size != a->data_start + a->count * a->item_bytes)
        return wrong_size(source, a, size, error);
    return PSKV_OK;
}

static pskv_status inspect_labels(const pskv_data_file *file, layout *l, pskv_error *error)
{
    pskv_source source = {0};
    pskv_status status = pskv_source_open(&source, &file->companion, error);
    if (status == PSKV_OK)
        status = read_header(&source, &l->labels, error);
    pskv_source_close(&source);
    if (status == PSKV_OK && l->labels.width != 1)
        return pskv_fail(error, PSKV_ERR_DATA, "%s: expected one label an item, found %" PRIu64,
                         file->companion.path, l->labels.width);
    if (status == PSKV_OK && l->labels.count != l->items.count)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s has %" PRIu64 " items, but %s has %" PRIu64 " labels",
                         file->stored.path, l->items.count, file->companion.path, l->labels.count);
    return status;
}

static pskv_status inspect(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                           pskv_error *error)
{
    layout *l = file->layout = pskv_memory_new(1, sizeof *l);
    pskv_status status = read_header(source, &l->items, error);
    if (status == PSKV_OK && file->companion.path)
        status = inspect_labels(file, l, error);
    if (status != PSKV_OK)
        return status;
    file->extent = l->items.count;
    pskv_reader_info *info = &dataset->info;
    const pskv_data_file *first = dataset->first;
    if (!first) {
        info->width = l->items.width;
        info->idx_type = l->items.type;
        info->ndim = l->items.ndim;
        memcpy(info->shape, l->items.shape, sizeof info->shape);
    } else if (info->idx_type != l->items.type ||
               memcmp(info->shape, l->items.shape, sizeof info->shape) != 0) {
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s has items of type 0x%02x and shape %s, but %s of 0x%02x and %s",
                         first->stored.path, info->idx_type,
                         pskv_phrase_shape(info->shape, info->ndim).text, file->stored.path,
                         l->items.type, pskv_phrase_shape(l->items.shape, l->items.ndim).text);
    } else if (!first->companion.path != !file->companion.path) {
        return pskv_fail(error, PSKV_ERR_DATA,
                         "only one of %s and %s has a labels file beside it: add the other",
                         first->stored.path, file->stored.path);
    }
    return PSKV_OK;
}

static pskv_status seek_item(pskv_source *source, const array *a, pskv_range range,
                             pskv_error *error)
{
    source->horizon = a->data_start + PSKV_MIN(range.end, a->count) * a->item_bytes;
    return pskv_source_seek(source, a->data_start + range.begin * a->item_bytes, error);
}

static pskv_status start(pskv_scan *scan, pskv_error *error)
{
    const layout *l = scan->file->layout;
    const pskv_stored *labels = &scan->file->companion;
    pskv_status status = seek_item(&scan->source, &l->items, scan->range, error);
    if (status == PSKV_OK && labels->path && scan->companion.stored != labels)
        status = pskv_source_open(&scan->companion, labels, error);
    if (status == PSKV_OK && labels->path)
        status = seek_item(&scan->companion, &l->labels, scan->range, error);
    return status;
}

/* Reading past the last item finds surplus bytes, and makes zlib compare its checksum. */
static pskv_status read_item(pskv_source *source, const array *a, uint64_t number,
                             const char **item, pskv_error *error)
{
    bool last = number + 1 == a->count;
    pskv_status status = pskv_source_need(source, a->item_bytes + last, error);
    if (status != PSKV_OK)
        return status;
    size_t available = pskv_source_available(source);
    if (available < a->item_bytes || (last && available > a->item_bytes))
        return wrong_size(source, a, source->end_offset, error);
    *item = source->at;
    source->at += a->item_bytes;
    return PSKV_OK;
}

static pskv_status next(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                        pskv_error *error)
{
    const layout *l = scan->file->layout;
    if (scan->range.begin >= PSKV_MIN(scan->range.end, l->items.count))
        return PSKV_OK;
    entry->key = scan->range.begin++;
    entry->offset = pskv_source_offset(&scan->source);
    entry->size = (uint32_t)l->items.item_bytes;
    pskv_status status = read_item(&scan->source, &l->items, entry->key, data, error);
    if (status != PSKV_OK || !scan->file->companion.path)
        return status;
    const char *label = NULL;
    status = read_item(&scan->companion, &l->labels, entry->key, &label, error);
    if (label) {
        entry->label = decode(l->labels.type, label);
        entry->label_was_rounded = was_rounded(l->labels.type, label, entry->label);
    }
    return status;
}

static pskv_status parse(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_rows *rows, pskv_error *error)
{
    uint32_t type = dataset->info.idx_type;
    size_t width = dataset->info.width;
    float *restrict values = pskv_byte_vector_extend(&rows->values, width * sizeof(float), error);
    if (!values)
        return PSKV_ERR_MEMORY;
    if (type == UINT8)
        for (size_t i = 0; i < width; i++)
            values[i] = (unsigned char)data[i];
    bool rounded = entry->label_was_rounded;
    for (size_t i = 0; type != UINT8 && i < width; i++) {
        const char *bytes = data + i * type_bytes(type);
        if (isinf(values[i] = decode(type, bytes)) && dataset->options.refuse_infinity)
            return pskv_fail(error, PSKV_ERR_DATA,
                             "value %zu of item %" PRIu64 " is infinite as a float32", i,
                             entry->key);
        rounded |= was_rounded(type, bytes, values[i]);
    }
    if (rounded && !dataset->options.allow_rounding)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "float32 would change %s of item %" PRIu64
                         ": read the records unparsed, or " PSKV_ACCEPT_ROUNDING,
                         entry->label_was_rounded ? "the label" : "a value", entry->key);
    if (!dataset->files[entry->file].companion.path)
        return PSKV_OK;
    rows->num_labels = 1;
    return pskv_byte_vector_add(&rows->labels, &entry->label, sizeof entry->label, error);
}

const pskv_file_format pskv_format_idx = {
    .id = PSKV_FORMAT_IDX,
    .name = "IDX",
    .inspect = inspect,
    .start = start,
    .next = next,
    .parse = parse,
    .free_layout = free,
};
