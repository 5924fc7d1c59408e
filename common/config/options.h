/* Tables of options. One row gives an option's flag, variable, default, parsing and help. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "pskv.h"

typedef enum pskv_option_type {
    PSKV_OPTION_TEXT,    /* const char *, borrowed from argv or the environment */
    PSKV_OPTION_SWITCH,  /* bool; as a flag it needs no value */
    PSKV_OPTION_INTEGER, /* int64_t, within [min, max] */
    PSKV_OPTION_BYTES,   /* int64_t, within [min, max]; takes K, M, G, KiB, MB and so on */
    PSKV_OPTION_NUMBER,  /* double, within [min, max] */
    PSKV_OPTION_CHOICE   /* an int or enum: the index of a word in `choices` */
} pskv_option_type;

/* A table ends with a row of zeroes. */
typedef struct pskv_option {
    const char *flag;     /* without dashes; NULL if there is none */
    const char *variable; /* NULL if there is none */
    pskv_option_type type;
    size_t offset;        /* of the field in the caller's struct */
    const char *fallback; /* the default, as a user would write it; NULL leaves the field alone */
    const char *help;
    double min, max;
    const char *choices; /* such as "auto|tcp" */
    unsigned audience;   /* a mask that the caller defines; 0 is everyone */
} pskv_option;

void pskv_options_default(const pskv_option *table, void *values);
/* `source` is how the user named the option, for the message. */
pskv_status pskv_option_set(const pskv_option *option, const char *source, const char *text,
                            void *values, pskv_error *error);

typedef struct pskv_arguments {
    int count;
    char **words; /* without the program's name */
    bool help;    /* set by -h or --help */
} pskv_arguments;

/* Takes `--flag value` and `--flag=value` out of `arguments`, and leaves the other words. */
pskv_status pskv_options_parse(const pskv_option *table, unsigned audience,
                               pskv_arguments *arguments, void *values, pskv_error *error);
void pskv_options_help(const pskv_option *table, unsigned audience, FILE *to);
