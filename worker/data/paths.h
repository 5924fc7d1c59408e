/* From the paths that a user gives to files, in an order that is the same on every host. */
#pragma once

#include "worker/data/source.h"

/* Start from zeroes; it owns its files. */
typedef struct pskv_listing {
    pskv_stored *files;
    size_t count, capacity;
} pskv_listing;

/* Adds a file, the matches of a glob, or all that lies under a directory except hidden names.
 * Matches and directories are sorted by bytes. It is an error if nothing is there. */
pskv_status pskv_listing_add(pskv_listing *listing, const char *path, pskv_error *error);
void pskv_listing_free(pskv_listing *listing);

/* Whether the name ends thus, in any letter case, with or without a further ".gz". */
bool pskv_path_has_suffix(const char *path, const char *suffix);
