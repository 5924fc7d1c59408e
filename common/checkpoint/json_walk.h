/* Going through a JSON object or array one value at a time. A tree of all of it would take twenty
 * times the memory of its text. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Set the first two fields, and leave the rest zero. After a fault, nothing more is found. */
typedef struct pskv_json_walk {
    const char *at, *end;
    bool is_first, failed;
} pskv_json_walk;

/* Goes into the object or array that `bracket` opens. */
void pskv_json_walk_enter(pskv_json_walk *walk, char bracket);
/* Whether another value follows. If not, it leaves what `bracket` closes. */
bool pskv_json_walk_has_more(pskv_json_walk *walk, char bracket);
/* Each result is the caller's, and NULL after a fault. The first is for an object's next member,
 * and NULL also where it leaves the object. */
json_t *pskv_json_walk_name(pskv_json_walk *walk);
json_t *pskv_json_walk_value(pskv_json_walk *walk);
/* Whether all was sound, and nothing is left. */
bool pskv_json_walk_is_done(pskv_json_walk *walk);
