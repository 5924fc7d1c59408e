/* Turns the paths that a user gives into a list of files, in an order that is the same on every
 * host. */
#pragma once

#include "worker/data/io/source.h"

typedef struct pskv_listed {
    pskv_stored stored;
    /* An empty file whose name begins with an underscore, such as Spark's _SUCCESS. It is no data,
     * but keeps its place in the list, because stored positions and shuffles count it. */
    bool is_marker;
} pskv_listed;

/* Start from zeroes; the listing owns its pointers. */
typedef struct pskv_listing {
    pskv_listed *files;
    size_t count, capacity;
    /* The first few paths that were left out for their underscore, and may hold something. */
    char *passed_over[4];
    size_t num_passed_over;
} pskv_listing;

/* Adds a file, the matches of a glob, or all that lies under a directory. A name that begins with a
 * dot or an underscore is left out, unless `path` spells out that beginning. Matches and
 * directories are sorted by bytes. It is an error if nothing is there. */
pskv_status pskv_listing_add(pskv_listing *listing, const char *path, pskv_error *error);
/* Whether `path`, or anything under it, is listed. */
bool pskv_listing_has(const pskv_listing *listing, const char *path);
void pskv_listing_free(pskv_listing *listing);

/* Whether the path ends in `suffix`, in any letter case, with or without a further ".gz". */
bool pskv_path_has_suffix(const char *path, const char *suffix);
