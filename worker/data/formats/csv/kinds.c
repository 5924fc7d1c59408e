#include "worker/data/formats/csv/kinds.h"

#include "worker/data/formats/csv/layout.h"
#include "worker/data/io/number.h"

/* Whether a field that is not UTF-8 could be a number with a fraction and a currency sign. */
static bool may_hide_fraction(pskv_text_span field)
{
    bool has_digit = false, has_mark = false;
    for (size_t i = 0; i < field.size; i++) {
        char c = field.text[i];
        if ((c | 0x20) >= 'a' && (c | 0x20) <= 'z')
            return false;
        has_digit |= c >= '0' && c <= '9';
        has_mark |= c == '.' || c == ',';
    }
    return has_digit && has_mark && !pskv_text_span_is_utf8(field);
}

/* What a field that cannot be read as a number looks like. */
static pskv_number_look judge_text(pskv_text_span field)
{
    return may_hide_fraction(field) ? PSKV_NUMBER_FRACTION
                                    : pskv_number_judge(field.text, field.text + field.size);
}

static void summarise_field(const pskv_csv_sample *sample, size_t column, pskv_text_span field,
                            pskv_csv_column_summary *summary)
{
    float value;
    pskv_csv_value kind = pskv_csv_read_value(&sample->dialect, field, &value);
    summary->has_fractions |=
        sample->numeric[column] && kind == PSKV_CSV_NUMBER && value != truncf(value);
    if (summary->has_words || kind != PSKV_CSV_TEXT)
        return;
    pskv_number_look look = judge_text(field);
    summary->has_words = look == PSKV_NUMBER_NONE;
    if (summary->has_words)
        summary->formatted = (pskv_text_span){0};
    else if (look == PSKV_NUMBER_FRACTION && !summary->formatted.size)
        summary->formatted = field;
}

void pskv_csv_summarise_columns(const pskv_csv_sample *sample, size_t first_row,
                                pskv_csv_column_summary *by_column)
{
    const pskv_csv_dialect *dialect = &sample->dialect;
    for (size_t i = first_row; i < sample->count; i++) {
        pskv_csv_fields fields = pskv_csv_split(sample->rows[i].text);
        for (size_t column = 0; column < dialect->width && fields.at; column++)
            summarise_field(sample, column, pskv_csv_next_field(dialect, &fields),
                            &by_column[column]);
    }
}

/* Rounding takes the fraction from a large number, such as the time 1700000000.5. */
static bool has_fraction(pskv_text_span field, float value)
{
    if (value != truncf(value))
        return true;
    const char *end = field.text + field.size;
    if (pskv_number_magnitude(field.text, end, &(uint64_t){0}) != PSKV_DIGITS_INEXACT)
        return false;
    double number = pskv_number_as_double(field.text, end, value);
    return number != trunc(number);
}

static pskv_number_look judge_field(const pskv_csv_dialect *dialect, pskv_text_span field,
                                    bool *missing)
{
    float value;
    pskv_csv_value kind = pskv_csv_read_value(dialect, field, &value);
    *missing = kind == PSKV_CSV_MISSING;
    if (kind == PSKV_CSV_NUMBER)
        return has_fraction(field, value) ? PSKV_NUMBER_FRACTION : PSKV_NUMBER_WHOLE;
    return kind == PSKV_CSV_UNCLEAR ? PSKV_NUMBER_WHOLE : judge_text(field);
}

void pskv_csv_evidence_add(pskv_csv_evidence *evidence, const pskv_csv_dialect *dialect,
                           pskv_text_span field)
{
    bool missing = false;
    pskv_number_look look = judge_field(dialect, field, &missing);
    evidence->numbers += look != PSKV_NUMBER_NONE;
    evidence->fractions += look == PSKV_NUMBER_FRACTION;
    evidence->words += look == PSKV_NUMBER_NONE && !missing;
}

/* A number outweighs a word, as in the first rows. */
bool pskv_csv_evidence_is_numeric(const pskv_csv_evidence *evidence)
{
    return evidence->fractions > 0 && 2 * evidence->numbers > evidence->words;
}

void pskv_csv_set_kinds(pskv_dataset *dataset, const uint8_t *numeric)
{
    if (dataset->format->id != PSKV_FORMAT_CSV || !dataset->first)
        return;
    pskv_csv_layout *layout = dataset->first->layout;
    memcpy(layout->numeric, numeric, dataset->info.width);
    memset(layout->kind_unknown, false, dataset->info.width);
}
