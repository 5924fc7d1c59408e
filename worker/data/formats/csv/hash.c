#include "worker/data/formats/csv/hash.h"

#include "common/base/random.h"
#include "common/base/stable_hash.h"

#define LONGEST_SPECIAL_WORD 5 /* "false" */

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* pandas writes whole numbers as 7.0 once their column has a gap. The digits are kept as text,
 * because ids are often too long for a float, and a postcode's leading zero matters. */
static pskv_text_span without_zero_fraction(const pskv_csv_dialect *dialect, pskv_text_span field)
{
    size_t end = field.size;
    while (end && field.text[end - 1] == '0')
        end--;
    if (end < 2 || end == field.size ||
        (field.text[end - 1] != '.' && field.text[end - 1] != dialect->decimal))
        return field;
    for (size_t i = *field.text == '-'; i < end - 1; i++)
        if (!is_digit(field.text[i]))
            return field;
    /* 7.000 may be seven thousand. */
    return pskv_csv_could_be_thousands(field) ? field : (pskv_text_span){field.text, end - 1};
}

static pskv_text_span plain_spelling(const pskv_csv_dialect *dialect, pskv_text_span field)
{
    if (field.size > LONGEST_SPECIAL_WORD || (field.size && is_digit(*field.text)))
        return without_zero_fraction(dialect, field);
    float value;
    pskv_csv_value kind = pskv_csv_read_word(field, &value);
    if (kind == PSKV_CSV_NUMBER)
        return (pskv_text_span){value ? "1" : "0", 1};
    return kind == PSKV_CSV_MISSING ? (pskv_text_span){"", 0}
                                    : without_zero_fraction(dialect, field);
}

pskv_status pskv_csv_hash_category(const pskv_csv_dialect *dialect, pskv_text_span field,
                                   bool quoted, pskv_byte_vector *scratch, uint64_t *id,
                                   pskv_error *error)
{
    if (quoted && memchr(field.text, '"', field.size)) {
        pskv_status status = pskv_byte_vector_reserve(scratch, field.size, error);
        if (status != PSKV_OK)
            return status;
        field = (pskv_text_span){scratch->data, pskv_csv_unquote(field, true, scratch->data)};
    }
    field = plain_spelling(dialect, field);
    *id = pskv_mix(*id + pskv_hash(field.text, field.size));
    return PSKV_OK;
}
