#include "worker/cli/common/reader_flags.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define FIELD(name) .offset = offsetof(pskv_reader_flags, name)

static const pskv_option reader_table[] = {
    {"format", .type = PSKV_OPTION_CHOICE, FIELD(format), .fallback = "auto",
     .help = "The files' format; csv covers every delimiter",
     .choices = "auto|lines|libsvm|csv|recordio|idx|tsv"},
    {"skip-lines", .type = PSKV_OPTION_INTEGER, FIELD(skip_lines),
     .help = "Lines to leave out at the top of each text file", .max = 1e15},
    {"header", .type = PSKV_OPTION_CHOICE, FIELD(header), .fallback = "auto",
     .help = "CSV: whether the first row names the columns; ignore leaves out any header, and goes "
             "by position",
     .choices = "auto|yes|no|ignore"},
    {"delimiter", FIELD(delimiter),
     .help = "CSV: tab, space, or characters such as ; or :: (default: found from the file)"},
    {"decimal", .type = PSKV_OPTION_CHOICE, FIELD(decimal), .fallback = "auto",
     .help = "CSV: the decimal mark", .choices = "auto|point|comma"},
    {"no-quotes", .type = PSKV_OPTION_SWITCH, FIELD(no_quotes),
     .help = "CSV: a double quote is an ordinary character"},
    {"no-comments", .type = PSKV_OPTION_SWITCH, FIELD(no_comments),
     .help = "CSV: every line that begins with # is a row"},
    {"multiline", .type = PSKV_OPTION_SWITCH, FIELD(multiline),
     .help = "CSV: quoted fields may hold line breaks, even if the first rows have none"},
    {"label-column", FIELD(label_column),
     .help = "CSV: a name, or a number from 0 (default: label, target, class, or y if it is no "
             "coordinate; with no header "
             "0, or the last if it alone holds words)"},
    {"columns", FIELD(columns),
     .help = "CSV: the feature columns, with commas between (default: all the others)"},
    {"ignore-columns", FIELD(ignore_columns), .help = "CSV: columns that are not features"},
    {"numeric-columns", FIELD(numeric_columns),
     .help = "Hashed CSV: the features that are numbers and not categories, or '' for none "
             "(default: those with fractions)"},
    {0},
};

char **pskv_reader_flags_split(const char *text)
{
    if (!text)
        return NULL;
    size_t length = strlen(text), slots = length + 2;
    char **list = pskv_memory_new(slots * sizeof *list + length + 1, 1);
    char *rest = memcpy(list + slots, text, length + 1);
    for (size_t i = 0; rest && length; i++)
        list[i] = strsep(&rest, ",");
    return list;
}

static const char *spell_delimiter(const char *text)
{
    if (strcmp(text, "tab") == 0 || strcmp(text, "\\t") == 0)
        return "\t";
    return strcmp(text, "space") == 0 ? " " : text;
}

static pskv_status fill_options(pskv_reader_flags *flags, pskv_error *error)
{
    bool tsv = flags->format > PSKV_FORMAT_IDX;
    flags->column_list = pskv_reader_flags_split(flags->columns);
    flags->ignore_list = pskv_reader_flags_split(flags->ignore_columns);
    flags->numeric_list = pskv_reader_flags_split(flags->numeric_columns);
    flags->options = (pskv_reader_options){
        .size = sizeof flags->options,
        .format = tsv ? PSKV_FORMAT_CSV : flags->format,
        .skip_lines = (uint64_t)flags->skip_lines,
        .header = flags->header,
        .delimiter = tsv ? '\t' : '\0',
        .decimal = "\0.,"[flags->decimal],
        .no_quotes = flags->no_quotes,
        .no_comments = flags->no_comments,
        .multiline = flags->multiline,
        .label_column = flags->label_column,
        .columns = (const char *const *)flags->column_list,
        .ignore_columns = (const char *const *)flags->ignore_list,
        .numeric_columns = (const char *const *)flags->numeric_list,
        .long_delimiter = flags->delimiter ? spell_delimiter(flags->delimiter) : NULL,
    };
    if (flags->delimiter && !*flags->delimiter)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--delimiter is empty");
    return PSKV_OK;
}

pskv_status pskv_reader_flags_parse(const pskv_option *table, const char *usage,
                                    pskv_arguments *arguments, void *values,
                                    pskv_reader_flags *flags, pskv_error *error)
{
    size_t own = 0;
    while (table[own].help)
        own++;
    pskv_option *all = pskv_memory_new(own + PSKV_COUNT(reader_table), sizeof *all);
    memcpy(all, table, own * sizeof *all);
    for (size_t i = 0; reader_table[i].help; i++) {
        all[own + i] = reader_table[i];
        all[own + i].offset += (size_t)((char *)flags - (char *)values);
    }
    pskv_options_default(all, values);
    pskv_status status = pskv_options_parse(all, 0, arguments, values, error);
    if (status == PSKV_OK && arguments->help) {
        puts(usage);
        pskv_options_help(all, 0, stdout);
    }
    free(all);
    return status == PSKV_OK ? fill_options(flags, error) : status;
}

void pskv_reader_flags_free(pskv_reader_flags *flags)
{
    free(flags->numeric_list);
    free(flags->ignore_list);
    free(flags->column_list);
}

pskv_status pskv_reader_open_examples(const char *path, const pskv_reader_options *options,
                                      pskv_reader **reader, pskv_reader_info *info,
                                      pskv_error *error)
{
    *info = PSKV_READER_INFO_INIT;
    pskv_reader_options chosen = *options;
    chosen.allow_rounding = chosen.refuse_infinity = 1;
    for (;; chosen.format = PSKV_FORMAT_CSV) {
        pskv_reader_free(*reader);
        *reader = NULL;
        pskv_status status = pskv_reader_open(&path, 1, NULL, &chosen, reader, error);
        if (status == PSKV_OK)
            status = pskv_reader_describe(*reader, info, error);
        if (status != PSKV_OK || chosen.format || info->format != PSKV_FORMAT_LINES)
            return status;
    }
}

pskv_status pskv_reader_require_label(const char *path, const pskv_reader_info *info,
                                      pskv_error *error)
{
    if (info->format != PSKV_FORMAT_CSV || info->has_label || !info->width)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA,
                     "%s: no column is the label by default: choose one with --label-column%s",
                     path, info->width == 1 ? ", and name the delimiter with --delimiter" : "");
}

pskv_phrase pskv_reader_phrase_column(const pskv_reader_info *info, size_t feature)
{
    if (info->columns)
        return pskv_quote(info->columns[feature]);
    pskv_phrase number;
    snprintf(number.text, sizeof number.text, "%" PRIu32, info->column_numbers[feature]);
    return number;
}

void pskv_reader_label_print(const pskv_reader_info *info)
{
    if (info->label_column)
        printf("label column %s\n", pskv_quote(info->label_column).text);
    else if (info->has_label)
        printf("label column %" PRIu32 " (from 0; the file has no header)\n", info->label_number);
}

void pskv_reader_notes_print(const pskv_reader_info *info)
{
    for (const char *line = info->notes; *line;) {
        size_t length = strcspn(line, "\n");
        fprintf(stderr, "pskv-worker: note: %.*s\n", (int)length, line);
        line += length + (line[length] == '\n');
    }
}
