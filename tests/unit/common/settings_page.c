/* Keeps the table at the end of docs/settings.md equal to pskv_settings_table. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/config/settings.h"

#define MARK                                                                                       \
    "<!-- `ninja -C build settings-page` writes the rest, from common/config/settings_table.c "    \
    "-->\n"

static void print_size(double bytes, FILE *to)
{
    static const char *const units[] = {"", "K", "M", "G"};
    int unit = 0;
    while (unit < 3 && bytes > 0 && fmod(bytes, ldexp(1, 10 * (unit + 1))) == 0)
        unit++;
    fprintf(to, "%.0f%s", ldexp(bytes, -10 * unit), units[unit]);
}

static void print_values(const pskv_option *option, FILE *to)
{
    switch (option->type) {
    case PSKV_OPTION_TEXT:
        fputs("text", to);
        break;
    case PSKV_OPTION_SWITCH:
        fputs(option->variable ? "0 or 1" : "none", to);
        break;
    case PSKV_OPTION_INTEGER:
    case PSKV_OPTION_NUMBER:
        fprintf(to, "%.15g to %.15g", option->min, option->max);
        break;
    case PSKV_OPTION_BYTES:
        fputs("a size from ", to);
        print_size(option->min, to);
        if (option->max < 0x1p50) { /* a higher bound only guards against overflow */
            fputs(" to ", to);
            print_size(option->max, to);
        }
        break;
    case PSKV_OPTION_CHOICE:
        fputc('`', to);
        for (const char *each = option->choices; *each; each++)
            if (*each == '|')
                fputs("`, `", to);
            else
                fputc(*each, to);
        fputc('`', to);
        break;
    }
}

static void print_audience(unsigned audience, FILE *to)
{
    static const pskv_role roles[] = {PSKV_WORKER, PSKV_SERVER, PSKV_SCHEDULER};
    const char *separator = "";
    for (size_t i = 0; i < sizeof roles / sizeof *roles; i++)
        if (audience & (1u << roles[i])) {
            fprintf(to, "%s%s", separator, pskv_role_name(roles[i]));
            separator = ", ";
        }
    if (!audience)
        fputs("all", to);
}

static void print_table(FILE *to)
{
    fputs("\n| Variable and flag | Read by | Values | Default | Meaning |\n|---|---|---|---|---|\n",
          to);
    for (const pskv_option *option = pskv_settings_table; option->help; option++) {
        fputs("|", to);
        if (option->variable)
            fprintf(to, " `%s`", option->variable);
        if (option->flag)
            fprintf(to, " `--%s`", option->flag);
        fputs(" | ", to);
        print_audience(option->audience, to);
        fputs(" | ", to);
        print_values(option, to);
        fputs(" |", to);
        if (option->fallback)
            fprintf(to, " `%s`", option->fallback);
        fprintf(to, " | %s |\n", option->help);
    }
}

static int refuse(const char *path, const char *why)
{
    fprintf(stderr, "%s %s\n", path, why);
    return 1;
}

static int write_page(const char *path, const char *prose, size_t prose_bytes)
{
    FILE *file = fopen(path, "we");
    if (!file)
        return refuse(path, "cannot be written");
    fwrite(prose, 1, prose_bytes, file);
    print_table(file);
    return fclose(file) == 0 ? 0 : refuse(path, "cannot be written");
}

static int check_table(const char *path, const char *found)
{
    char *table;
    size_t size;
    FILE *memory = open_memstream(&table, &size);
    PSKV_ASSERT(memory);
    print_table(memory);
    fclose(memory);
    bool same = strcmp(table, found) == 0;
    free(table);
    return same ? 0 : refuse(path, "is out of date: run `ninja -C build settings-page`");
}

int main(int argc, char **argv)
{
    if (argc != 3 || (strcmp(argv[1], "check") != 0 && strcmp(argv[1], "write") != 0))
        return refuse("usage:", "settings-page check|write PAGE");
    const char *path = argv[2];
    static char page[1 << 18];
    FILE *file = fopen(path, "re");
    if (!file)
        return refuse(path, "cannot be read");
    page[fread(page, 1, sizeof page - 1, file)] = '\0';
    fclose(file);
    const char *mark = strstr(page, MARK);
    if (!mark)
        return refuse(path, "lacks the line " MARK);
    const char *table = mark + strlen(MARK);
    if (strcmp(argv[1], "write") == 0)
        return write_page(path, page, (size_t)(table - page));
    return check_table(path, table);
}
