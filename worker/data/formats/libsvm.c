/* libsvm text: `label[:weight] [qid:N] index[:value]... [# comment]`. */
#include <math.h>

#include "common/base/error.h"
#include "worker/data/formats/lines.h"
#include "worker/data/io/number.h"

typedef struct row {
    bool unlabelled, refuses_rounding;
    float label, weight;
    uint64_t qid, count;
    uint64_t *indices; /* NULL to check only; else with room for all */
    float *values;
} row;

static const char *skip_blanks(const char *at, const char *end)
{
    while (at < end && pskv_is_blank(*at))
        at++;
    return at;
}

static bool ends_word(const char *at, const char *end)
{
    return at && (at == end || pskv_is_blank(*at) || *at == '#');
}

static pskv_text_span word_at(const char *at, const char *end)
{
    pskv_text_span word = {at, 0};
    while (!ends_word(at + word.size, end))
        word.size++;
    return word;
}

static pskv_status unexpected(const char *expected, const char *at, const char *end,
                              pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA, "expected %s, found %s", expected,
                     pskv_text_span_quote(word_at(at, end)).text);
}

static pskv_status rounded(const char *word, const char *end, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "float32 would change the whole number in %s: write an id as an index or a "
                     "qid, or " PSKV_ACCEPT_ROUNDING,
                     pskv_text_span_quote(word_at(word, end)).text);
}

static const char *scan_finite(const char *at, const char *end, float *value)
{
    at = pskv_number_scan(at, end, '.', value);
    return at && isfinite(*value) ? at : NULL;
}

/* A finite number, or NaN for one that is missing. */
static const char *scan_value(const char *at, const char *end, float *value)
{
    const char *rest = scan_finite(at, end, value);
    if (rest)
        return rest;
    pskv_text_span word = word_at(at, end);
    *value = NAN;
    return pskv_text_span_is(word, "nan") || pskv_text_span_is(word, "-nan") ? at + word.size
                                                                             : NULL;
}

static pskv_status scan_features(const char *at, const char *end, row *r, pskv_error *error)
{
    bool valued = false;
    for (; (at = skip_blanks(at, end)) < end && *at != '#'; r->count++) {
        uint64_t index;
        float value = 1;
        const char *colon = pskv_number_scan_whole(at, end, &index);
        bool has_value = colon && colon < end && *colon == ':';
        const char *rest = has_value ? scan_value(colon + 1, end, &value) : colon;
        if (!ends_word(rest, end))
            return unexpected("index:value, a whole number below 2^64 and a finite one or nan", at,
                              end, error);
        if (r->count && has_value != valued)
            return unexpected("a value for every index of the row, or for none", at, end, error);
        if (r->refuses_rounding && pskv_number_was_rounded(colon + 1, rest, value))
            return rounded(at, end, error);
        if (r->indices) {
            r->indices[r->count] = index;
            r->values[r->count] = value;
        }
        valued = has_value;
        at = rest;
    }
    return PSKV_OK;
}

/* Moves `*at` past the label and any weight. */
static pskv_status scan_label(const char **at, const char *end, row *r, pskv_error *error)
{
    const char *word = *at, *colon = scan_finite(word, end, &r->label), *rest = colon;
    if (colon && colon < end && *colon == ':')
        rest = scan_finite(colon + 1, end, &r->weight);
    if (!ends_word(rest, end) || r->weight < 0)
        return unexpected("one label, or label:weight", word, end, error);
    if (r->refuses_rounding && (pskv_number_was_rounded(word, colon, r->label) ||
                                pskv_number_was_rounded(colon + 1, rest, r->weight)))
        return rounded(word, end, error);
    *at = skip_blanks(rest, end);
    return PSKV_OK;
}

static pskv_status scan_words(const char *at, const char *end, row *r, pskv_error *error)
{
    at = skip_blanks(at, end);
    r->label = NAN;
    r->weight = 1;
    pskv_status status = r->unlabelled ? PSKV_OK : scan_label(&at, end, r, error);
    if (status != PSKV_OK)
        return status;
    const char *rest = at;
    if (end - at >= 4 && memcmp(at, "qid:", 4) == 0)
        rest = pskv_number_scan_whole(at + 4, end, &r->qid);
    if (rest != at && !ends_word(rest, end))
        return unexpected("qid: and a whole number", at, end, error);
    return scan_features(rest, end, r, error);
}

pskv_status pskv_libffm_refuse(const char *line, size_t size, pskv_error *error)
{
    const char *end = line + size, *at = skip_blanks(line, end);
    row r = {0};
    if (scan_label(&at, end, &r, NULL) != PSKV_OK || at == end)
        return PSKV_OK;
    for (; at < end; at = skip_blanks(at, end)) {
        uint64_t number;
        for (int i = 0; i < 2; i++)
            if (!(at = pskv_number_scan_whole(at, end, &number)) || at == end || *at++ != ':')
                return PSKV_OK;
        if (!ends_word(at = scan_value(at, end, &(float){0}), end))
            return PSKV_OK;
    }
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s is libffm (field:index:value), which pskv does not read: convert it to "
                     "libsvm (index:value), with indices that no two fields share",
                     pskv_text_span_quote((pskv_text_span){line, size}).text);
}

static pskv_status scan_row(const char *at, const char *end, row *r, pskv_error *error)
{
    pskv_status status = scan_words(at, end, r, error);
    if (status != PSKV_OK) /* this names the better cause, if it applies */
        pskv_libffm_refuse(at, (size_t)(end - at), error);
    return status;
}

static bool is_comment(const char *text, size_t size)
{
    return *skip_blanks(text, text + size) == '#';
}

/* Most lines must parse, and some must hold index:value, so that a damaged file is reported as such
 * and a column of numbers stays plain text. */
bool pskv_libsvm_recognise(const char *bytes, size_t size)
{
    pskv_source view = {.at = bytes, .end = bytes + size, .ended = true};
    if (size >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0)
        view.at += 3;
    size_t right = 0, wrong = 0, with_values = 0;
    for (size_t length = 0; view.at < view.end; pskv_line_consume(&view, length)) {
        length = 0;
        pskv_line_measure(&view, &length, NULL);
        pskv_text_span line = pskv_text_span_trim((pskv_text_span){view.at, length});
        const char *last_blank = memrchr(line.text, ' ', line.size);
        if (view.at + length == view.end && line.size > 1024 && last_blank)
            line.size = (size_t)(last_blank - line.text); /* its last word may be cut */
        if (!line.size || *line.text == '#')
            continue;
        row r = {0};
        bool is_row = scan_row(line.text, line.text + line.size, &r, NULL) == PSKV_OK;
        *(is_row ? &right : &wrong) += 1;
        with_values += is_row && r.count && memchr(line.text, ':', line.size);
    }
    return with_values && right >= wrong;
}

static pskv_status next(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                        pskv_error *error)
{
    pskv_status status;
    do {
        *data = NULL;
        status = pskv_lines_next(scan, entry, data, error);
    } while (status == PSKV_OK && *data && is_comment(*data, entry->size));
    return status;
}

static pskv_status check(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_error *error)
{
    return scan_row(data, data + entry->size, &(row){.unlabelled = dataset->lacks_labels}, error);
}

static pskv_status parse(const pskv_dataset *dataset, const pskv_record_entry *entry,
                         const char *data, pskv_rows *rows, pskv_error *error)
{
    size_t most = entry->size / 2 + 1; /* a feature takes a blank and a digit */
    if (pskv_byte_vector_reserve(&rows->indices, most * sizeof(uint64_t), error) != PSKV_OK ||
        pskv_byte_vector_reserve(&rows->values, most * sizeof(float), error) != PSKV_OK)
        return PSKV_ERR_MEMORY;
    uint64_t before = rows->values.size / sizeof(float);
    row r = {.unlabelled = dataset->lacks_labels,
             .refuses_rounding = !dataset->options.allow_rounding,
             .indices = (uint64_t *)rows->indices.data + before,
             .values = (float *)rows->values.data + before};
    pskv_status status = scan_row(data, data + entry->size, &r, error);
    if (status != PSKV_OK)
        return status;
    rows->indices.size += r.count * sizeof(uint64_t);
    rows->values.size += r.count * sizeof(float);
    rows->num_labels = 1;
    uint64_t after = before + r.count;
    if (pskv_byte_vector_add(&rows->offsets, &after, sizeof after, error) != PSKV_OK ||
        pskv_byte_vector_add(&rows->labels, &r.label, sizeof r.label, error) != PSKV_OK ||
        pskv_byte_vector_add(&rows->weights, &r.weight, sizeof r.weight, error) != PSKV_OK)
        return PSKV_ERR_MEMORY;
    return pskv_byte_vector_add(&rows->ids, &r.qid, sizeof r.qid, error);
}

const pskv_file_format pskv_format_libsvm = {
    .id = PSKV_FORMAT_LIBSVM,
    .name = "libsvm",
    .is_text = true,
    .inspect = pskv_lines_inspect,
    .start = pskv_lines_start,
    .next = next,
    .check = check,
    .parse = parse,
};
