#include "common/base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "pskv.h"

static bool is_continuation(char byte)
{
    return ((unsigned char)byte & 0xC0) == 0x80;
}

void pskv_text_copy(char *to, size_t capacity, const char *from)
{
    size_t length = strnlen(from, capacity - 1);
    while (length > 0 && is_continuation(from[length]))
        length--;
    memmove(to, from, length);
    to[length] = '\0';
}

void pskv_text_append(char *to, size_t capacity, const char *format, ...)
{
    char addition[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(addition, sizeof addition, format, args);
    va_end(args);
    size_t used = strlen(to);
    pskv_text_copy(to + used, capacity - used, addition);
}

/* The length of the well-formed character at `text`, or 0. */
static size_t character_length(const char *text)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned char lead = (unsigned char)text[0];
    if (lead < 0x80)
        return 1;
    if (lead < 0xC0 || lead >= 0xF8)
        return 0;
    size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
    uint32_t code = lead & (0x7Fu >> length);
    for (size_t i = 1; i < length; i++) {
        if (!is_continuation(text[i]))
            return 0;
        code = code << 6 | ((unsigned char)text[i] & 0x3F);
    }
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code < smallest[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

bool pskv_text_is_utf8(const char *text)
{
    while (*text) {
        size_t length = character_length(text);
        if (length == 0)
            return false;
        text += length;
    }
    return true;
}

pskv_phrase pskv_quote(const char *name)
{
    pskv_phrase phrase = {"\""};
    char *to = phrase.text + 1;
    const char *limit = phrase.text + sizeof phrase.text - sizeof "\\xff...\"";
    while (*name && to < limit) {
        unsigned char byte = (unsigned char)*name;
        size_t length = character_length(name);
        if (byte == '"' || byte == '\\' || byte == '\n') {
            to += sprintf(to, "\\%c", byte == '\n' ? 'n' : byte);
        } else if (length == 0 || byte < 0x20 || byte == 0x7F) {
            to += sprintf(to, "\\x%02x", byte);
        } else {
            to = mempcpy(to, name, length);
        }
        name += length ? length : 1;
    }
    sprintf(to, "%s\"", *name ? "..." : "");
    return phrase;
}

pskv_phrase pskv_phrase_bytes(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    pskv_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%.*f %s", unit ? 1 : 0, amount, units[unit]);
    return phrase;
}

pskv_phrase pskv_phrase_shape(const uint64_t *shape, uint32_t ndim)
{
    pskv_phrase phrase = {"("};
    for (uint32_t i = 0; i < ndim; i++)
        pskv_text_append(phrase.text, sizeof phrase.text, "%s%" PRIu64, i ? ", " : "", shape[i]);
    pskv_text_append(phrase.text, sizeof phrase.text, "%s)", ndim == 1 ? "," : "");
    return phrase;
}

/* Levenshtein's distance, ignoring case. `b` has at most PSKV_MAX_KEY_BYTES bytes. */
static size_t edit_distance(const char *a, const char *b, size_t b_length)
{
    size_t row[PSKV_MAX_KEY_BYTES + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 0; a[i]; i++) {
        size_t diagonal = row[0];
        row[0] = i + 1;
        for (size_t j = 1; j <= b_length; j++) {
            bool same = tolower((unsigned char)a[i]) == tolower((unsigned char)b[j - 1]);
            size_t replace = diagonal + !same;
            size_t skip = (row[j] < row[j - 1] ? row[j] : row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[b_length];
}

void pskv_suggestion_offer(pskv_suggestion *suggestion, const char *candidate)
{
    size_t length = strlen(suggestion->word), other = strlen(candidate);
    size_t allowed = length < 3 ? 0 : length < 5 ? 1 : length < 12 ? 2 : 3;
    if (other > PSKV_MAX_KEY_BYTES || length > other + allowed || other > length + allowed)
        return;
    size_t distance = edit_distance(suggestion->word, candidate, other);
    if (distance <= allowed && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}
