#include "worker/data/formats/csv/field.h"

#include "common/base/error.h"
#include "worker/data/formats/csv/hash.h"
#include "worker/data/formats/csv/rounding.h"
#include "worker/data/io/number.h"

/* A field, and what its column is for. */
typedef struct cell {
    const pskv_dataset *dataset;
    const pskv_csv_dialect *dialect;
    int32_t role;
    pskv_text_span field;
    bool quoted;
} cell;

static pskv_status bad_value(const cell *c, pskv_csv_value kind, pskv_error *error)
{
    const char *expected = "a number", *advice = "";
    if (kind == PSKV_CSV_INFINITE)
        expected = "a finite number";
    else if (kind == PSKV_CSV_TOO_LARGE)
        expected = "a number within the range of float32";
    else if (c->role == PSKV_CSV_WEIGHT)
        expected = "a weight of 0 or more";
    else if (kind == PSKV_CSV_MISSING)
        expected = "a label";
    else if (c->role == PSKV_CSV_LABEL && c->dataset->options.labels == PSKV_LABELS_BINARY)
        expected = "a label of 0, 1 or -1";
    else if (kind == PSKV_CSV_TEXT && c->role >= 0)
        advice = c->dataset->options.hash_columns
                     ? ": mend it, or list the numeric columns without this one (--numeric-columns)"
                     : ": mend it, or leave the column out (--ignore-columns)";
    if (kind == PSKV_CSV_OTHER_MARK)
        advice = c->dialect->decimal == ','
                     ? ", where the decimal mark is a comma (--decimal) and digits are not grouped"
                     : ", where the decimal mark is a point (--decimal) and digits are not grouped";
    if (kind == PSKV_CSV_UNCLEAR)
        advice = ", whose comma may mark decimals or thousands: say that it is the decimal mark "
                 "(--decimal comma), or remove it";
    if (!pskv_text_span_is_utf8(c->field))
        advice = ", which is not UTF-8: write numbers plainly, and save the file as UTF-8";
    return pskv_fail(error, PSKV_ERR_DATA, "expected %s, found %s%s", expected,
                     pskv_text_span_quote(c->field).text, advice);
}

static inline bool was_rounded(const cell *c, float value)
{
    return pskv_number_was_rounded(c->field.text, c->field.text + c->field.size, value) &&
           !c->dataset->options.allow_rounding;
}

static pskv_status refuse_rounding(const cell *c, float value, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "float32 would change %s to %.0f: read the column exactly (--id-columns), "
                     "or " PSKV_ACCEPT_ROUNDING,
                     pskv_text_span_quote(c->field).text, value);
}

static pskv_status add_label_text(pskv_rows *rows, pskv_text_span field, bool quoted,
                                  pskv_error *error)
{
    pskv_status status = pskv_byte_vector_reserve(&rows->bytes, field.size, error);
    if (status != PSKV_OK)
        return status;
    rows->bytes.size +=
        pskv_csv_unquote(field, quoted, (char *)rows->bytes.data + rows->bytes.size);
    uint64_t end = rows->bytes.size;
    return pskv_byte_vector_add(&rows->offsets, &end, sizeof end, error);
}

/* What a spreadsheet writes where a formula failed: #DIV/0!, #REF!, #NAME? and the like. */
static bool is_failed_formula(pskv_text_span field)
{
    return field.size > 2 && field.text[0] == '#' &&
           (field.text[field.size - 1] == '!' || field.text[field.size - 1] == '?');
}

static pskv_status parse_label(const cell *c, pskv_rows *rows, pskv_error *error)
{
    float value;
    pskv_csv_value kind = pskv_csv_read_value(c->dialect, c->field, &value);
    if (is_failed_formula(c->field))
        kind = PSKV_CSV_MISSING;
    bool named = c->dataset->options.labels == PSKV_LABELS_NAMES;
    bool rounded = kind == PSKV_CSV_NUMBER && was_rounded(c, value);
    if (named ? rounded || kind == PSKV_CSV_TEXT || pskv_text_span_is(c->field, "none")
              : kind == PSKV_CSV_MISSING && c->dataset->may_miss_labels)
        value = NAN;
    else if (kind != PSKV_CSV_NUMBER)
        return bad_value(c, kind, error);
    else if (rounded)
        return refuse_rounding(c, value, error);
    rows->num_labels = 1;
    pskv_status status = pskv_byte_vector_add(&rows->labels, &value, sizeof value, error);
    return status == PSKV_OK && named ? add_label_text(rows, c->field, c->quoted, error) : status;
}

static pskv_status parse_weight(const cell *c, pskv_rows *rows, pskv_error *error)
{
    float value;
    pskv_csv_value kind = pskv_csv_read_value(c->dialect, c->field, &value);
    if (kind != PSKV_CSV_NUMBER || value < 0)
        return bad_value(c, kind, error);
    if (was_rounded(c, value))
        return refuse_rounding(c, value, error);
    return pskv_byte_vector_add(&rows->weights, &value, sizeof value, error);
}

static pskv_status parse_id(const cell *c, pskv_rows *rows, pskv_error *error)
{
    float value;
    uint64_t id = 0;
    pskv_csv_value kind = pskv_csv_read_value(c->dialect, c->field, &value);
    bool is_word = pskv_csv_read_word(c->field, &(float){0}) != PSKV_CSV_TEXT;
    if (kind != PSKV_CSV_NUMBER || is_word ||
        pskv_number_magnitude(c->field.text, c->field.text + c->field.size, &id) !=
            PSKV_DIGITS_WHOLE ||
        (value < 0 && id > UINT64_C(1) << 63))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "expected an id, a whole number of 64 bits with all its digits, found %s",
                         pskv_text_span_quote(c->field).text);
    size_t place = rows->count * c->dataset->num_ids + (size_t)(PSKV_CSV_FIRST_ID - c->role);
    ((uint64_t *)rows->ids.data)[place] = value < 0 ? -id : id;
    return PSKV_OK;
}

static pskv_status parse_number(const cell *c, pskv_csv_rounding *rounding, float *value,
                                pskv_error *error)
{
    pskv_csv_value kind = pskv_csv_read_value(c->dialect, c->field, value);
    if (rounding && kind == PSKV_CSV_NUMBER && !rounding[c->role].is_wide)
        pskv_csv_rounding_add(&rounding[c->role], c->field, *value);
    if (kind == PSKV_CSV_NUMBER)
        return was_rounded(c, *value) ? refuse_rounding(c, *value, error) : PSKV_OK;
    bool is_value = kind == PSKV_CSV_MISSING ||
                    (kind == PSKV_CSV_INFINITE && !c->dataset->options.refuse_infinity);
    return is_value ? PSKV_OK : bad_value(c, kind, error);
}

/* Collects evidence on a column of unknown kind, or without `collected` fails at a fraction. Most
 * such fields are ids, so plain digits are counted here without a call. */
static pskv_status watch_unknown_kind(const cell *c, pskv_csv_evidence *collected,
                                      pskv_error *error)
{
    pskv_csv_evidence own = {0}, *evidence = collected ? &collected[c->role] : &own;
    size_t digits = 0;
    while (digits < c->field.size && (unsigned)(c->field.text[digits] - '0') < 10)
        digits++;
    if (digits == c->field.size)
        evidence->numbers += digits > 0;
    else
        pskv_csv_evidence_add(evidence, c->dialect, c->field);
    if (!own.fractions)
        return PSKV_OK;
    return pskv_fail(
        error, PSKV_ERR_DATA,
        "%s has a fraction, but the first rows show none in float32, so they were read as "
        "categories: list the columns that are numeric (--numeric-columns)",
        pskv_text_span_quote(c->field).text);
}

static pskv_status parse_feature(const cell *c, pskv_rows *rows, pskv_error *error)
{
    size_t place = rows->count * c->dataset->info.width + (size_t)c->role;
    float *value = (float *)rows->values.data + place;
    if (c->dataset->info.numeric[c->role])
        return parse_number(c, rows->rounding, value, error);
    *value = 1;
    const pskv_csv_layout *first = c->dataset->first->layout;
    if (first->kind_unknown[c->role] && watch_unknown_kind(c, rows->evidence, error) != PSKV_OK)
        return PSKV_ERR_DATA;
    return pskv_csv_hash_category(c->dialect, c->field, c->quoted, &rows->scratch,
                                  (uint64_t *)rows->indices.data + place, error);
}

/* Most fields are bare numbers that float32 is sure to hold. Reading one also finds its end. */
static bool take_bare_number(const pskv_csv_dialect *dialect, pskv_csv_fields *fields, float *value)
{
    char mark = dialect->decimal == ',' ? ',' : '.', delimiter = dialect->delimiter;
    bool is_usual = delimiter == ',' || delimiter == ';' || delimiter == '\t' || delimiter == '|';
    if (!is_usual || delimiter == mark || dialect->rest_size > 0)
        return false;
    const char *rest = pskv_number_scan(fields->at, fields->end, mark, value);
    if (!rest || (rest < fields->end && *rest != delimiter) || !(fabsf(*value) < 0x1p24f))
        return false;
    fields->at = rest < fields->end ? rest + 1 : NULL;
    fields->quoted = false;
    return true;
}

pskv_status pskv_csv_parse_field(const pskv_dataset *dataset, const pskv_csv_layout *layout,
                                 size_t column, pskv_csv_fields *fields, pskv_rows *rows,
                                 pskv_error *error)
{
    int32_t role = layout->roles[column];
    if (role >= 0 && dataset->info.numeric[role] &&
        (!rows->rounding || rows->rounding[role].is_wide) &&
        take_bare_number(&layout->dialect, fields,
                         (float *)rows->values.data + rows->count * dataset->info.width + role))
        return PSKV_OK;
    pskv_text_span field = pskv_csv_next_field(&layout->dialect, fields);
    cell c = {dataset, &layout->dialect, role, field, fields->quoted};
    pskv_status status = PSKV_OK;
    if (c.role >= 0)
        status = parse_feature(&c, rows, error);
    else if (c.role == PSKV_CSV_LABEL)
        status = parse_label(&c, rows, error);
    else if (c.role == PSKV_CSV_WEIGHT)
        status = parse_weight(&c, rows, error);
    else if (c.role <= PSKV_CSV_FIRST_ID)
        status = parse_id(&c, rows, error);
    if (status == PSKV_ERR_DATA) {
        pskv_csv_blame_column(layout, column, error);
        pskv_csv_doubt_delimiter(dataset, layout->dialect.width, error);
    }
    return status;
}

/* Gives each feature the index of its column, which a category then changes. */
static pskv_status begin_hashed_row(size_t width, pskv_rows *rows, pskv_error *error)
{
    uint64_t *indices = pskv_byte_vector_extend(&rows->indices, width * sizeof *indices, error);
    if (!indices)
        return PSKV_ERR_MEMORY;
    for (size_t i = 0; i < width; i++)
        indices[i] = pskv_csv_hash_column(i);
    uint64_t end = (rows->count + 1) * width;
    return pskv_byte_vector_add(&rows->offsets, &end, sizeof end, error);
}

pskv_status pskv_csv_begin_row(const pskv_dataset *dataset, pskv_rows *rows, pskv_error *error)
{
    size_t width = dataset->info.width, num_ids = dataset->num_ids;
    if (!pskv_byte_vector_extend(&rows->values, width * sizeof(float), error) ||
        (num_ids && !pskv_byte_vector_extend(&rows->ids, num_ids * sizeof(uint64_t), error)))
        return PSKV_ERR_MEMORY;
    return dataset->options.hash_columns ? begin_hashed_row(width, rows, error) : PSKV_OK;
}
