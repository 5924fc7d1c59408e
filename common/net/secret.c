#include "common/net/secret.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/file.h"

#define MIN_SECRET_BYTES 32
/* With room for a byte-order mark and line ends, and to notice a secret that is too long. */
#define TEXT_BYTES (PSKV_MAX_SECRET_BYTES + 8)
#define FILE_NAME "secret"

/* `text` has `size` bytes and then a zero. `source` is for messages. */
static pskv_status parse(const char *text, size_t size, const char *source, char *secret,
                         pskv_error *error)
{
    if (memchr(text, '\0', size))
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s: the secret must be text; make one with `openssl rand -hex 32`",
                         source);
    const char *start = text + (strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0), *end = text + size;
    start += strspn(start, " \t\r\n");
    while (end > start && strchr(" \t\r\n", end[-1]))
        end--;
    if (end - start < MIN_SECRET_BYTES || end - start > PSKV_MAX_SECRET_BYTES)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s: the secret must have %d to %d characters; make one with "
                         "`openssl rand -hex 32`",
                         source, MIN_SECRET_BYTES, PSKV_MAX_SECRET_BYTES);
    *(char *)mempcpy(secret, start, (size_t)(end - start)) = '\0';
    return PSKV_OK;
}

/* Closes `descriptor`. If that is negative, errno says why the file did not open. */
static pskv_status read_file(int descriptor, const char *path, char *secret, pskv_error *error)
{
    char text[TEXT_BYTES] = "";
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "r");
    size_t size = file ? fread(text, 1, sizeof text - 1, file) : 0;
    pskv_status status = !file || ferror(file) ? pskv_fail(error, PSKV_ERR_CONFIG,
                                                           "cannot read the secret file %s: %s",
                                                           path, strerror(errno))
                                               : parse(text, size, path, secret, error);
    explicit_bzero(text, sizeof text);
    if (file)
        fclose(file);
    else if (descriptor >= 0)
        close(descriptor);
    return status;
}

pskv_status pskv_secret_read(const char *text, const char *path,
                             char secret[PSKV_MAX_SECRET_BYTES + 1], pskv_error *error)
{
    if (text)
        return parse(text, strlen(text), "PSKV_SECRET", secret, error);
    return path ? read_file(open(path, O_RDONLY | O_CLOEXEC), path, secret, error) : PSKV_OK;
}

static bool make_folder(const pskv_path *folder)
{
    return mkdir(folder->text, 0700) == 0 || errno == EEXIST;
}

/* False if the user has no home. Under `sudo`, HOME may be that of somebody else, who could not
 * use a folder that root had left there. */
static bool find_folder_at_home(pskv_path *folder)
{
    const char *home = getenv("HOME");
    struct passwd entry, *found = NULL;
    char room[4096];
    if (!home || !*home) {
        getpwuid_r(geteuid(), &entry, room, sizeof room, &found);
        home = found ? found->pw_dir : "";
    }
    struct stat about;
    *folder = pskv_path_join(home, ".pskv");
    return stat(home, &about) == 0 && (about.st_uid == geteuid() || about.st_uid == 0);
}

static pskv_status choose_folder(pskv_path *folder, pskv_error *error)
{
    if (find_folder_at_home(folder) && make_folder(folder))
        return PSKV_OK;
    const char *temporary = getenv("TMPDIR");
    char name[32];
    snprintf(name, sizeof name, "pskv-%u", geteuid());
    *folder = pskv_path_join(temporary && *temporary ? temporary : "/tmp", name);
    return make_folder(folder) ? PSKV_OK : pskv_file_fail("create", folder->text, error);
}

/* Opens `name` in `folder` if it is this user's, and has none of the `forbidden` permissions. */
static pskv_status open_private(int folder, const char *name, const char *path, mode_t forbidden,
                                int *descriptor, pskv_error *error)
{
    int opened = openat(folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    struct stat about;
    pskv_status status = PSKV_OK;
    if (opened < 0 || fstat(opened, &about) != 0)
        status = pskv_file_fail("open", path, error);
    else if (about.st_uid != geteuid())
        status = pskv_fail(error, PSKV_ERR_CONFIG,
                           "%s belongs to another user (uid %u): remove it to have a new one made",
                           path, about.st_uid);
    else if (about.st_mode & forbidden)
        status =
            pskv_fail(error, PSKV_ERR_CONFIG,
                      "%s is open to other users (mode %03o): remove it to have a new one made",
                      path, about.st_mode & 0777);
    if (status == PSKV_OK)
        *descriptor = opened;
    else if (opened >= 0)
        close(opened);
    return status;
}

/* Nodes may start at the same moment, on hosts that share the folder. Each writes a whole draft,
 * and the first to link its own wins: unlike a rename, a link replaces nothing. */
static pskv_status make_file(int folder, const char *path, pskv_error *error)
{
    uint64_t words[5];
    if (getentropy(words, sizeof words) != 0)
        return pskv_file_fail("get random bytes for", path, error);
    char draft[32];
    snprintf(draft, sizeof draft, "draft-%016" PRIx64, words[4]);
    int file = openat(folder, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool made = file >= 0;
    for (size_t i = 0; made && i < 4; i++)
        made = dprintf(file, "%016" PRIx64 "%s", words[i], i == 3 ? "\n" : "") > 0;
    explicit_bzero(words, sizeof words);
    made = made && fsync(file) == 0 &&
           (linkat(folder, draft, folder, FILE_NAME, 0) == 0 || errno == EEXIST);
    pskv_status status = made ? PSKV_OK : pskv_file_fail("create", path, error);
    if (file >= 0) {
        close(file);
        unlinkat(folder, draft, 0);
    }
    return status;
}

static pskv_status read_or_make(int folder, const char *path, char *secret, pskv_error *error)
{
    int file = -1;
    pskv_status status = PSKV_OK;
    if (faccessat(folder, FILE_NAME, F_OK, AT_EACCESS) != 0)
        status = make_file(folder, path, error);
    if (status == PSKV_OK)
        status = open_private(folder, FILE_NAME, path, S_IRWXG | S_IRWXO, &file, error);
    return status == PSKV_OK ? read_file(file, path, secret, error) : status;
}

pskv_status pskv_secret_of_user(char secret[PSKV_MAX_SECRET_BYTES + 1], pskv_error *error)
{
    pskv_path path;
    int folder = -1;
    pskv_status status = choose_folder(&path, error);
    if (status == PSKV_OK)
        status = open_private(AT_FDCWD, path.text, path.text, S_IWGRP | S_IWOTH, &folder, error);
    if (status == PSKV_OK) {
        status = read_or_make(folder, pskv_path_join(path.text, FILE_NAME).text, secret, error);
        close(folder);
    }
    if (status == PSKV_OK)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_CONFIG,
                     "PSKV_SECRET and PSKV_SECRET_FILE are unset, and the user's own secret cannot "
                     "be used: %s",
                     error ? error->message : "");
}
