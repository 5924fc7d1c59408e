#include "common/checkpoint/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/error.h"
#include "common/member.h"
#include "common/text.h"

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

static pskv_path path_of(const char *directory, uint64_t number)
{
    char name[64];
    snprintf(name, sizeof name, PREFIX "%08" PRIu64, number);
    return pskv_path_join(directory, name);
}

/* The highest number below `limit`, or 0. */
static pskv_status highest_below(const char *directory, uint64_t limit, uint64_t *highest,
                                 pskv_error *error)
{
    *highest = 0;
    DIR *listing = opendir(directory);
    if (!listing)
        return errno == ENOENT ? PSKV_OK : pskv_file_fail("list", directory, error);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        uint64_t number = number_of(entry->d_name);
        if (number > *highest && number < limit)
            *highest = number;
    }
    closedir(listing);
    return PSKV_OK;
}

/* Removes the files in it, and then the directory if that has left it empty. */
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

static void remove_drafts(const char *directory)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strncmp(entry->d_name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0)
            remove_flat(pskv_path_join(directory, entry->d_name).text);
    closedir(listing);
}

static pskv_status sync_directory(const char *path, pskv_error *error)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some network filesystems cannot sync a directory, and need not. */
    bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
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

static bool is_checkpoint(const char *path)
{
    return access(pskv_path_join(path, PSKV_MANIFEST_SUM).text, F_OK) == 0 ||
           access(pskv_path_join(path, PSKV_WORKERS_FILE).text, F_OK) == 0;
}

static pskv_path new_draft_path(const char *directory)
{
    char name[64];
    snprintf(name, sizeof name, DRAFT_PREFIX "%016" PRIx64, pskv_member_nonce());
    return pskv_path_join(directory, name);
}

pskv_status pskv_draft_begin(const char *directory, pskv_path *draft, pskv_error *error)
{
    char absolute[PATH_MAX];
    if (is_checkpoint(directory))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%s is itself a checkpoint: save to the directory that holds it",
                         directory);
    if (make_directories(directory, error) != PSKV_OK)
        return PSKV_ERR_SYSTEM;
    if (!realpath(directory, absolute))
        return pskv_file_fail("find", directory, error);
    remove_drafts(absolute);
    *draft = new_draft_path(absolute);
    if (mkdir(draft->text, 0777) != 0)
        return pskv_file_fail("write in", directory, error);
    pskv_status status =
        pskv_file_put(pskv_path_join(draft->text, PSKV_DRAFT_MARK).text, "", 0, NULL, error);
    if (status != PSKV_OK)
        pskv_draft_abandon(draft);
    return status;
}

void pskv_draft_abandon(const pskv_path *draft)
{
    remove_flat(draft->text);
}

/* Each is hidden first, so that a kill never leaves half of one under its name. */
static void prune(const char *directory, uint64_t newest, uint32_t keep)
{
    for (uint64_t number = newest, seen = 1;
         highest_below(directory, number, &number, NULL) == PSKV_OK && number > 0;) {
        pskv_path hidden = new_draft_path(directory);
        if (++seen > keep && rename(path_of(directory, number).text, hidden.text) == 0)
            remove_flat(hidden.text);
    }
}

pskv_status pskv_draft_commit(const pskv_path *draft, uint32_t keep, pskv_error *error)
{
    pskv_path directory = *draft;
    *strrchr(directory.text, '/') = '\0';
    uint64_t last;
    unlink(pskv_path_join(draft->text, PSKV_DRAFT_MARK).text);
    if (sync_directory(draft->text, error) != PSKV_OK ||
        highest_below(directory.text, UINT64_MAX, &last, error) != PSKV_OK)
        return PSKV_ERR_SYSTEM;
    pskv_path final = path_of(directory.text, last + 1);
    if (rename(draft->text, final.text) != 0)
        return pskv_file_fail("create", final.text, error);
    if (sync_directory(directory.text, error) != PSKV_OK) {
        rename(final.text, draft->text);
        return PSKV_ERR_SYSTEM;
    }
    prune(directory.text, last + 1, keep);
    return PSKV_OK;
}

pskv_status pskv_directory_newest(const char *path, pskv_path *checkpoint, bool *found,
                                  pskv_error *error)
{
    pskv_text_copy(checkpoint->text, sizeof checkpoint->text, path);
    for (size_t end = strlen(checkpoint->text); end > 1 && checkpoint->text[end - 1] == '/';)
        checkpoint->text[--end] = '\0';
    uint64_t number;
    if (highest_below(path, UINT64_MAX, &number, error) != PSKV_OK)
        return PSKV_ERR_SYSTEM;
    if (number > 0)
        *checkpoint = path_of(checkpoint->text, number);
    bool any = number > 0 || is_checkpoint(path);
    if (found)
        *found = any;
    if (any || found)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_DATA, "there is no checkpoint in %s%s", path,
                     access(path, F_OK) == 0 ? "" : ", which does not exist");
}

void pskv_directory_suggest_older(const pskv_path *checkpoint, pskv_error *error)
{
    pskv_path directory = *checkpoint;
    char *slash = strrchr(directory.text, '/');
    uint64_t older;
    if (!slash || error->status != PSKV_ERR_DATA)
        return;
    *slash = '\0';
    if (highest_below(directory.text, number_of(slash + 1), &older, NULL) == PSKV_OK && older > 0)
        pskv_text_append(error->message, sizeof error->message,
                         ". To go back to the one before, name %s",
                         path_of(directory.text, older).text);
}
