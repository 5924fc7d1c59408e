/* Text for messages: bounded copies and appends, quoting, and spelling suggestions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Copies as much as fits, never half a UTF-8 character, and always terminates. */
void pskv_text_copy(char *to, size_t capacity, const char *from);
/* Appends to the string in `to`, under the same rules. */
void pskv_text_append(char *to, size_t capacity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

bool pskv_text_is_utf8(const char *text);

/* A short text returned by value, so that `pskv_quote(name).text` can be an argument. */
typedef struct pskv_phrase {
    char text[320];
} pskv_phrase;

/* In double quotes, with control characters escaped so that a name cannot forge a log line. */
pskv_phrase pskv_quote(const char *name);
/* Such as "512 B" or "1.5 GiB". */
pskv_phrase pskv_phrase_bytes(uint64_t bytes);
/* Such as "(2, 3)". */
pskv_phrase pskv_phrase_shape(const uint64_t *shape, uint32_t ndim);

/* Finds the candidate closest to a misspelt word. Start from {.word = ...}; offer each candidate;
 * `best` then points at the closest, or is NULL if none is close. All strings are borrowed. */
typedef struct pskv_suggestion {
    const char *word;
    const char *best;
    size_t distance;
} pskv_suggestion;
void pskv_suggestion_offer(pskv_suggestion *suggestion, const char *candidate);
