/* Values that JSON cannot hold as they are. Each call returns a new reference, never NULL. */
#pragma once

#include <jansson.h>

/* JSON must be UTF-8, which a host's name or an abort's reason need not be. NULL gives null. */
json_t *pskv_json_text(const char *text);
/* "NaN", "Infinity" and "-Infinity" become those strings. */
json_t *pskv_json_number(double value);
