#include "worker/data/io/paths.h"

#include <dirent.h>
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static pskv_status add_path(pskv_listing *listing, const char *path, bool hidden,
                            pskv_error *error);

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

/* Sorts by bytes, because alphasort and glob sort by the locale. */
static int compare_entries(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

static int compare_paths(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* Recurses. A loop of symbolic links ends in ELOOP. */
static pskv_status add_directory(pskv_listing *listing, const char *path, pskv_error *error)
{
    struct dirent **entries;
    int count = scandir(path, &entries, is_visible, compare_entries);
    if (count < 0)
        return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot list %s: %s", path, strerror(errno));
    const char *slash = path[strlen(path) - 1] == '/' ? "" : "/";
    pskv_status status = PSKV_OK;
    for (int i = 0; i < count; i++) {
        char inner[PATH_MAX + NAME_MAX + 2];
        snprintf(inner, sizeof inner, "%s%s%s", path, slash, entries[i]->d_name);
        if (status == PSKV_OK)
            status = add_path(listing, inner, entries[i]->d_name[0] == '_', error);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static pskv_status add_path(pskv_listing *listing, const char *path, bool hidden, pskv_error *error)
{
    struct stat facts;
    bool exists = stat(path, &facts) == 0;
    if (hidden && !(exists && S_ISREG(facts.st_mode) && facts.st_size == 0)) {
        if (listing->num_passed_over < PSKV_COUNT(listing->passed_over))
            listing->passed_over[listing->num_passed_over++] = pskv_memory_string(path);
        return PSKV_OK;
    }
    if (exists && S_ISDIR(facts.st_mode))
        return add_directory(listing, path, error);
    listing->files = pskv_memory_grow(listing->files, &listing->capacity, listing->count + 1,
                                      sizeof *listing->files);
    listing->files[listing->count].is_marker = hidden;
    pskv_status status = pskv_stored_find(path, &listing->files[listing->count].stored, error);
    listing->count += status == PSKV_OK;
    return status;
}

/* A directory that cannot be searched might hold matches; one that is absent holds none. */
static int stops_glob(const char *path, int cause)
{
    (void)path;
    return cause != ENOENT && cause != ENOTDIR;
}

static const char *next_name(const char *path)
{
    path += strcspn(path, "/");
    return path + strspn(path, "/");
}

/* Whether a wildcard stands for the underscore at the start of some name in `match`. */
static bool is_hidden(const char *match, const char *pattern)
{
    for (; *match && *pattern; match = next_name(match), pattern = next_name(pattern))
        if (*match == '_' && (*pattern == '*' || *pattern == '?'))
            return true;
    return false;
}

static pskv_status add_glob(pskv_listing *listing, const char *pattern, pskv_error *error)
{
    glob_t matches = {0};
    pskv_status status = PSKV_OK;
    int result = glob(pattern, GLOB_NOSORT, stops_glob, &matches);
    if (result == 0)
        qsort(matches.gl_pathv, matches.gl_pathc, sizeof(char *), compare_paths);
    else if (result == GLOB_NOMATCH)
        status = pskv_fail(error, PSKV_ERR_DATA, "no file matches %s", pattern);
    else
        status = pskv_fail(error, PSKV_ERR_SYSTEM, "cannot list every directory of %s", pattern);
    for (size_t i = 0; status == PSKV_OK && i < matches.gl_pathc; i++)
        status =
            add_path(listing, matches.gl_pathv[i], is_hidden(matches.gl_pathv[i], pattern), error);
    globfree(&matches);
    return status;
}

pskv_status pskv_listing_add(pskv_listing *listing, const char *path, pskv_error *error)
{
    size_t before = listing->count;
    struct stat facts;
    bool is_glob = strpbrk(path, "*?[") && lstat(path, &facts) != 0;
    pskv_status status =
        is_glob ? add_glob(listing, path, error) : add_path(listing, path, false, error);
    if (status == PSKV_OK && listing->count == before)
        return pskv_fail(error, PSKV_ERR_DATA, "there are no files in %s", path);
    return status;
}

bool pskv_listing_has(const pskv_listing *listing, const char *path)
{
    size_t length = strlen(path);
    for (size_t i = 0; i < listing->count; i++) {
        const char *listed = listing->files[i].stored.path;
        if (strncmp(listed, path, length) == 0 && (!listed[length] || listed[length] == '/'))
            return true;
    }
    return false;
}

void pskv_listing_free(pskv_listing *listing)
{
    for (size_t i = 0; i < listing->num_passed_over; i++)
        free(listing->passed_over[i]);
    for (size_t i = 0; i < listing->count; i++)
        free(listing->files[i].stored.path);
    free(listing->files);
    *listing = (pskv_listing){0};
}

bool pskv_path_has_suffix(const char *path, const char *suffix)
{
    size_t length = strlen(path), wanted = strlen(suffix);
    if (length >= 3 && strcasecmp(path + length - 3, ".gz") == 0)
        length -= 3;
    return length >= wanted && strncasecmp(path + length - wanted, suffix, wanted) == 0;
}
