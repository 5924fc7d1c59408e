#include "common/checkpoint/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

#define PREFIX "checkpoint-"
#define DRAFT_PREFIX ".pskv-draft-"

/* 0 if it is not a checkpoint's name. */
static uint64_t number_of(const char *name)
{
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
        return 0;
    const char *digits = name + strlen(PREFIX);
    size_t length = strspn(digits, "0123456789");
    return digits[length] || length < 8 || length > 18 ? 0 : strtoull(digits, NULL, 10);
}

pskv_path pskv_checkpoint_path(const char *directory, uint64_t number)
{
    char name[64];
    snprintf(name, sizeof name, PREFIX "%08" PRIu64, number);
    return pskv_path_join(directory, name);
}

pskv_status pskv_directory_visit(const char *directory, const char *prefix,
                                 void (*visit)(const char *path, void *context), void *context,
                                 pskv_error *error)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return errno == ENOENT ? PSKV_OK : pskv_file_fail("list", directory, error);
    for (;;) {
        errno = 0; /* only errno tells a failure from the end */
        const struct dirent *entry = readdir(listing);
        if (!entry)
            break;
        if (strncmp(entry->d_name, prefix, strlen(prefix)) == 0)
            visit(pskv_path_join(directory, entry->d_name).text, context);
    }
    pskv_status status = errno ? pskv_file_fail("list", directory, error) : PSKV_OK;
    closedir(listing);
    return status;
}

static void note_number(const char *path, void *context)
{
    pskv_numbers *numbers = context;
    const char *slash = strrchr(path, '/');
    uint64_t number = number_of(slash ? slash + 1 : path);
    if (number == 0)
        return;
    numbers->list =
        pskv_memory_grow(numbers->list, &numbers->capacity, numbers->count + 1, sizeof number);
    numbers->list[numbers->count++] = number;
}

static int newest_first(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a < b) - (a > b);
}

pskv_status pskv_directory_list(const char *directory, pskv_numbers *numbers, pskv_error *error)
{
    *numbers = (pskv_numbers){0};
    pskv_status status = pskv_directory_visit(directory, PREFIX, note_number, numbers, error);
    if (numbers->count > 0)
        qsort(numbers->list, numbers->count, sizeof *numbers->list, newest_first);
    return status;
}

/* The highest number below `limit`, or 0. */
static pskv_status highest_below(const char *directory, uint64_t limit, uint64_t *highest,
                                 pskv_error *error)
{
    pskv_numbers numbers;
    pskv_status status = pskv_directory_list(directory, &numbers, error);
    *highest = 0;
    for (size_t i = 0; i < numbers.count && *highest == 0; i++)
        *highest = numbers.list[i] < limit ? numbers.list[i] : 0;
    free(numbers.list);
    return status;
}

pskv_status pskv_directory_highest(const char *directory, uint64_t *highest, pskv_error *error)
{
    return highest_below(directory, UINT64_MAX, highest, error);
}

/* Removes a directory's files, and then the directory if that has left it empty. */
static void remove_flat(const char *path)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(descriptor, entry->d_name, 0);
    closedir(listing);
    rmdir(path);
}

static pskv_path new_draft_path(const char *directory)
{
    char name[64];
    snprintf(name, sizeof name, DRAFT_PREFIX "%016" PRIx64, pskv_random_nonce());
    return pskv_path_join(directory, name);
}

/* The folder first gets a new hidden name. So a kill never leaves half of a checkpoint, and the
 * writer of a draft, who may only have been frozen, cannot commit half of it. */
void pskv_directory_discard(const char *directory, const char *path)
{
    pskv_path hidden = new_draft_path(directory);
    if (rename(path, hidden.text) == 0)
        remove_flat(hidden.text);
}

static void discard(const char *path, void *directory)
{
    pskv_directory_discard(directory, path);
}

void pskv_directory_clear_drafts(const char *directory)
{
    pskv_directory_visit(directory, DRAFT_PREFIX, discard, (void *)directory, NULL);
}

static pskv_status sync_directory(const char *path, pskv_error *error)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some network filesystems cannot sync a directory, and need not. */
    bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL ||
                                      errno == ENOTSUP || errno == ENOSYS);
    pskv_status status = synced ? PSKV_OK : pskv_file_fail("write", path, error);
    if (descriptor >= 0)
        close(descriptor);
    return status;
}

static pskv_status make_directories(const char *directory, pskv_error *error)
{
    pskv_path path = pskv_path_join(directory, "");
    for (char *slash = strchr(path.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        bool existed = access(path.text, F_OK) == 0;
        if (!existed && mkdir(path.text, 0777) == 0)
            sync_directory(pskv_path_join(path.text, "..").text, NULL);
        else if (!existed && errno != EEXIST)
            return pskv_file_fail("create", path.text, error);
        *slash = '/';
    }
    return PSKV_OK;
}

static pskv_status is_checkpoint(const char *path, bool *is, pskv_error *error)
{
    static const char *const names[] = {PSKV_MANIFEST_SUM, PSKV_WORKERS_FILE};
    *is = false;
    for (size_t i = 0; i < PSKV_COUNT(names) && !*is; i++) {
        *is = access(pskv_path_join(path, names[i]).text, F_OK) == 0;
        if (!*is && errno != ENOENT)
            return pskv_file_fail("look in", path, error);
    }
    return PSKV_OK;
}

/* Python's paths leave it only one slash. */
pskv_status pskv_directory_refuse_url(const char *path, pskv_error *error)
{
    size_t scheme = strspn(path, "abcdefghijklmnopqrstuvwxyz0123456789+");
    if (scheme < 2 || strncmp(path + scheme, ":/", 2) != 0)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_ARGUMENT,
                     "%s is a URL, but checkpoints need a directory: mount the store, or copy them "
                     "there and back",
                     path);
}

/* Refuses what would otherwise pass for a directory that has yet to be made. */
static pskv_status check_place(const char *path, pskv_error *error)
{
    struct stat facts;
    if (stat(path, &facts) == 0 && S_ISREG(facts.st_mode))
        return pskv_fail(error, PSKV_ERR_SYSTEM,
                         "%s is a file, not a directory; an export can only be read by "
                         "attach(checkpoint=)",
                         path);
    for (pskv_path part = pskv_path_join(path, ""); strchr(part.text, '/');) {
        *strrchr(part.text, '/') = '\0';
        if (access(part.text, F_OK) != 0 && errno == ENOENT && lstat(part.text, &facts) == 0)
            return pskv_fail(
                error, PSKV_ERR_SYSTEM,
                "%s is a link to something that is not there: is a volume not mounted?", part.text);
    }
    return PSKV_OK;
}

pskv_status pskv_directory_make(const char *directory, pskv_path *absolute, pskv_error *error)
{
    bool is_one;
    if (check_place(directory, error) != PSKV_OK || make_directories(directory, error) != PSKV_OK ||
        is_checkpoint(directory, &is_one, error) != PSKV_OK)
        return PSKV_ERR_SYSTEM;
    if (is_one)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%s is itself a checkpoint: save to the directory that holds it",
                         directory);
    return realpath(directory, absolute->text) ? PSKV_OK : pskv_file_fail("find", directory, error);
}

pskv_status pskv_draft_begin(const char *directory, pskv_path *draft, pskv_error *error)
{
    pskv_path absolute;
    pskv_status status = pskv_directory_make(directory, &absolute, error);
    if (status != PSKV_OK)
        return status;
    *draft = new_draft_path(absolute.text);
    if (mkdir(draft->text, 0777) != 0)
        return pskv_file_fail("write in", directory, error);
    status = pskv_file_put(pskv_path_join(draft->text, PSKV_DRAFT_MARK).text, "", 0, NULL, error);
    if (status != PSKV_OK)
        pskv_draft_abandon(draft);
    return status;
}

void pskv_draft_abandon(const pskv_path *draft)
{
    remove_flat(draft->text);
}

pskv_status pskv_draft_commit(const pskv_path *draft, pskv_error *error)
{
    pskv_path directory = *draft;
    *strrchr(directory.text, '/') = '\0';
    uint64_t last;
    unlink(pskv_path_join(draft->text, PSKV_DRAFT_MARK).text);
    if (sync_directory(draft->text, error) != PSKV_OK ||
        pskv_directory_highest(directory.text, &last, error) != PSKV_OK)
        return PSKV_ERR_SYSTEM;
    pskv_path final = pskv_checkpoint_path(directory.text, last + 1);
    if (rename(draft->text, final.text) != 0)
        return pskv_file_fail("create", final.text, error);
    if (sync_directory(directory.text, error) != PSKV_OK) {
        rename(final.text, draft->text);
        return PSKV_ERR_SYSTEM;
    }
    return PSKV_OK;
}

pskv_status pskv_directory_newest(const char *path, pskv_path *checkpoint, bool *found,
                                  pskv_error *error)
{
    pskv_text_copy(checkpoint->text, sizeof checkpoint->text, path);
    for (size_t end = strlen(checkpoint->text); end > 1 && checkpoint->text[end - 1] == '/';)
        checkpoint->text[--end] = '\0';
    uint64_t number;
    bool any = true;
    if (pskv_directory_refuse_url(path, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if (check_place(path, error) != PSKV_OK ||
        pskv_directory_highest(path, &number, error) != PSKV_OK ||
        (number == 0 && is_checkpoint(path, &any, error) != PSKV_OK))
        return PSKV_ERR_SYSTEM;
    if (number > 0)
        *checkpoint = pskv_checkpoint_path(checkpoint->text, number);
    if (found)
        *found = any;
    if (any || found)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA, "there is no checkpoint in %s%s", path,
                     access(path, F_OK) == 0 ? "" : ", which does not exist");
}

/* Whether `older` has a link to a file of `checkpoint` that the message names. */
static bool shares_named_file(const pskv_path *checkpoint, const pskv_path *older,
                              const char *message)
{
    const char *named = strstr(message, checkpoint->text);
    char name[NAME_MAX + 1];
    struct stat own, other;
    return named && sscanf(named + strlen(checkpoint->text), "/%255[^ :]", name) == 1 &&
           stat(pskv_path_join(checkpoint->text, name).text, &own) == 0 &&
           stat(pskv_path_join(older->text, name).text, &other) == 0 && own.st_ino == other.st_ino;
}

void pskv_directory_suggest_older(const pskv_path *checkpoint, pskv_error *error)
{
    pskv_path directory = *checkpoint;
    char *slash = strrchr(directory.text, '/');
    if (!slash || error->status != PSKV_ERR_DATA)
        return;
    *slash = '\0';
    bool is_shared = false;
    for (uint64_t number = number_of(slash + 1);
         highest_below(directory.text, number, &number, NULL) == PSKV_OK && number > 0;
         is_shared = true) {
        pskv_path older = pskv_checkpoint_path(directory.text, number);
        if (shares_named_file(checkpoint, &older, error->message))
            continue;
        pskv_text_append(error->message, sizeof error->message, ". To go back to %s, name %s",
                         is_shared ? "one that does not share that file" : "the one before",
                         older.text);
        return;
    }
    if (is_shared)
        pskv_text_append(error->message, sizeof error->message,
                         ". All earlier checkpoints there share that file");
}
