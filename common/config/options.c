#include "common/config/options.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

/* The index of `word` in "a|b|c", or -1. */
static int find_choice(const char *choices, const char *word)
{
    for (int index = 0; *choices; index++) {
        size_t length = strcspn(choices, "|");
        if (strlen(word) == length && strncasecmp(choices, word, length) == 0)
            return index;
        choices += length + (choices[length] == '|');
    }
    return -1;
}

/* The program that embeds us may have chosen a locale with decimal commas. */
static double read_number(const char *text, char **rest)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    PSKV_ASSERT(plain);
    double number = strtod_l(text, rest, plain);
    freelocale(plain);
    return *rest == text ? NAN : number;
}

static double unit_bytes(const char *unit)
{
    unit += strspn(unit, " ");
    int index = find_choice("b|k|kb|kib|m|mb|mib|g|gb|gib|t|tb|tib", *unit ? unit : "b");
    return index < 0 ? NAN : ldexp(1, 10 * ((index + 2) / 3));
}

static pskv_status set_numeric(const pskv_option *option, const char *source, const char *text,
                               void *field, pskv_error *error)
{
    char *rest;
    errno = 0;
    int64_t whole = strtoll(text, &rest, 10);
    double number = rest == text || *rest || errno ? NAN : (double)whole;
    const char *expected = "a whole number";
    if (option->type == PSKV_OPTION_NUMBER) {
        expected = "a number";
        number = read_number(text, &rest);
        number = *rest ? NAN : number;
    } else if (option->type == PSKV_OPTION_BYTES) {
        expected = "a size in bytes (or such as 64M)";
        number = read_number(text, &rest);
        number *= unit_bytes(rest);
    }
    if (!(number >= option->min && number <= option->max))
        return pskv_fail(error, PSKV_ERR_CONFIG, "%s: expected %s from %.15g to %.15g, found %s",
                         source, expected, option->min, option->max, pskv_quote(text).text);
    if (option->type == PSKV_OPTION_NUMBER)
        *(double *)field = number;
    else
        *(int64_t *)field = option->type == PSKV_OPTION_BYTES ? (int64_t)number : whole;
    return PSKV_OK;
}

pskv_status pskv_option_set(const pskv_option *option, const char *source, const char *text,
                            void *values, pskv_error *error)
{
    void *field = (char *)values + option->offset;
    if (option->type == PSKV_OPTION_TEXT) {
        *(const char **)field = text;
        return PSKV_OK;
    }
    if (option->type != PSKV_OPTION_SWITCH && option->type != PSKV_OPTION_CHOICE)
        return set_numeric(option, source, text, field, error);
    bool is_switch = option->type == PSKV_OPTION_SWITCH;
    int index = find_choice(is_switch ? "0|1|off|on|false|true|no|yes" : option->choices, text);
    if (index < 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "%s: expected one of %s, found %s", source,
                         is_switch ? "0|1" : option->choices, pskv_quote(text).text);
    if (is_switch)
        *(bool *)field = index % 2;
    else
        memcpy(field, &index, sizeof index);
    return PSKV_OK;
}

void pskv_options_default(const pskv_option *table, void *values)
{
    for (const pskv_option *option = table; option->help; option++)
        if (option->fallback)
            PSKV_ASSERT(pskv_option_set(option, "", option->fallback, values, NULL) == PSKV_OK);
}

static bool is_for(const pskv_option *option, unsigned audience)
{
    return !option->audience || (option->audience & audience);
}

static const pskv_option *find_flag(const pskv_option *table, unsigned audience, const char *typed,
                                    pskv_error *error)
{
    pskv_suggestion suggestion = {.word = typed + strspn(typed, "-")};
    for (const pskv_option *option = table; option->help; option++) {
        if (!option->flag || !is_for(option, audience))
            continue;
        if (typed[1] == '-' && strcmp(option->flag, typed + 2) == 0)
            return option;
        pskv_suggestion_offer(&suggestion, option->flag);
    }
    if (suggestion.best)
        pskv_fail(error, PSKV_ERR_CONFIG, "unknown flag %s (did you mean --%s?)", typed,
                  suggestion.best);
    else
        pskv_fail(error, PSKV_ERR_CONFIG, "unknown flag %s: --help lists them", typed);
    return NULL;
}

pskv_status pskv_options_parse(const pskv_option *table, unsigned audience,
                               pskv_arguments *arguments, void *values, pskv_error *error)
{
    int kept = 0;
    bool flags_ended = false;
    for (int i = 0; i < arguments->count; i++) {
        char *word = arguments->words[i];
        if (flags_ended || word[0] != '-' || word[1] == '\0') {
            arguments->words[kept++] = word;
            continue;
        }
        flags_ended = strcmp(word, "--") == 0;
        bool help = strcmp(word, "-h") == 0 || strcmp(word, "--help") == 0;
        arguments->help |= help;
        if (flags_ended || help)
            continue;
        char typed[64];
        size_t length = strcspn(word, "=");
        pskv_text_copy(typed, PSKV_MIN(sizeof typed, length + 1), word);
        const pskv_option *option = find_flag(table, audience, typed, error);
        if (!option)
            return PSKV_ERR_CONFIG;
        const char *text = "1";
        if (word[length])
            text = word + length + 1;
        else if (option->type != PSKV_OPTION_SWITCH && i + 1 == arguments->count)
            return pskv_fail(error, PSKV_ERR_CONFIG, "%s needs a value", typed);
        else if (option->type != PSKV_OPTION_SWITCH)
            text = arguments->words[++i];
        pskv_status status = pskv_option_set(option, typed, text, values, error);
        if (status != PSKV_OK)
            return status;
    }
    arguments->count = kept;
    return PSKV_OK;
}

void pskv_options_help(const pskv_option *table, unsigned audience, FILE *to)
{
    static const char *const placeholders[] = {"TEXT", "", "N", "SIZE", "X", NULL};
    for (const pskv_option *option = table; option->help; option++) {
        if (!is_for(option, audience))
            continue;
        const char *value = option->choices ? option->choices : placeholders[option->type];
        fputs("  ", to);
        if (option->flag)
            fprintf(to, "--%s%s%s%s", option->flag, *value ? " " : "", value,
                    option->variable ? ", " : "");
        fprintf(to, "%s\n      %s", option->variable ? option->variable : "", option->help);
        if (option->fallback)
            fprintf(to, " (default: %s)", option->fallback);
        fputc('\n', to);
    }
}
