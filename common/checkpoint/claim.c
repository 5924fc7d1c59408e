/* A job makes and locks its own file first, and then looks for others. So of two that come at once,
 * at least one sees the other.
 *
 * Where a file system has no locks, or none that other hosts see, a claim cannot be told from one
 * that a killed job left. The newcomer then removes it, and the job that finds its file gone is the
 * one to be refused. */
#include "common/checkpoint/claim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/lineage.h"

#define NOT_SEEN UINT64_MAX
#define PREFIX ".pskv-job-"
/* Two jobs that come at once may both give way. Each tries again after a random pause. */
#define ATTEMPTS 8
#define LONGEST_PAUSE_US 40000

/* Whether any worker is seen to hold the claim at `path`. If none is, `clear` removes it. */
static bool probe(const char *path, bool clear)
{
    /* NFS gives an exclusive lock only to a writer, which another user's file may not allow. */
    int descriptor = open(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        descriptor = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    bool held =
        descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (clear && !held)
        unlink(path);
    if (descriptor >= 0)
        close(descriptor);
    return held;
}

/* What a look at the claims of other jobs finds. */
typedef struct rivals {
    const char *own;
    bool clear;       /* remove the claims that nobody is seen to hold */
    bool any_holds;   /* whether or not it is seen to be held */
    pskv_path holder; /* empty if there is none */
} rivals;

static void note_rival(const char *path, void *context)
{
    rivals *found = context;
    if (found->own && strcmp(path, found->own) == 0)
        return;
    if (found->any_holds || probe(path, found->clear))
        pskv_text_copy(found->holder.text, sizeof found->holder.text, path);
}

static pskv_status refuse(const char *directory, const rivals *found, pskv_error *error)
{
    char who[128] = "";
    FILE *file = fopen(found->holder.text, "re");
    if (file) {
        if (!fgets(who, sizeof who, file))
            who[0] = '\0';
        fclose(file);
    }
    who[strcspn(who, "\n")] = '\0';
    return pskv_fail(error, PSKV_ERR_SYSTEM,
                     "another job saves to %.300s (begun by %s): save to another directory, or "
                     "first end that job or close its store%s%.300s",
                     directory, pskv_quote(who).text,
                     found->any_holds ? ". If it has ended, remove " : "",
                     found->any_holds ? found->holder.text : "");
}

pskv_status pskv_claim_check_free(const char *directory, pskv_error *error)
{
    rivals found = {0};
    pskv_status status = pskv_directory_visit(directory, PREFIX, note_rival, &found, error);
    return status == PSKV_OK && found.holder.text[0] ? refuse(directory, &found, error) : status;
}

static pskv_path path_of(const char *directory, uint64_t job_id)
{
    char name[64];
    snprintf(name, sizeof name, PREFIX "%016" PRIx64, job_id);
    return pskv_path_join(directory, name);
}

static bool is_intact(const pskv_claim *claim)
{
    struct stat facts;
    return claim->file.inode && stat(claim->path, &facts) == 0 &&
           facts.st_dev == claim->file.device && facts.st_ino == claim->file.inode;
}

/* The last of the job's workers to let go removes the file. */
static void let_go(pskv_claim *claim)
{
    if (!claim->file.inode)
        return;
    int descriptor = claim->file.number;
    pskv_descriptor_forget(&claim->file);
    flock(descriptor, LOCK_UN); /* a child between fork and exec may have a copy */
    close(descriptor);
    probe(claim->path, true);
}

/* Opens and locks the claim's file. False, with errno set, if it cannot. */
static bool hold(pskv_claim *claim, int flags)
{
    int descriptor = open(claim->path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | flags, 0666);
    struct stat facts;
    if (descriptor < 0)
        return false;
    if ((flock(descriptor, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
        fstat(descriptor, &facts) != 0) {
        int cause = errno;
        close(descriptor);
        errno = cause;
        return false;
    }
    char host[HOST_NAME_MAX + 1] = "";
    if (facts.st_size == 0 && gethostname(host, sizeof host - 1) == 0)
        dprintf(descriptor, "process %d on %s\n", (int)getpid(), host);
    claim->file = (pskv_descriptor){descriptor, facts.st_dev, facts.st_ino};
    /* A forked child would keep the claim alive after the job. */
    pskv_descriptor_register(&claim->file);
    return true;
}

static pskv_claim take_out(pskv_claims *claims, size_t index)
{
    pskv_claim claim = claims->list[index];
    claims->count--;
    memmove(claims->list + index, claims->list + index + 1, (claims->count - index) * sizeof claim);
    return claim;
}

static void drop_oldest(pskv_claims *claims)
{
    pskv_claim oldest = take_out(claims, 0);
    let_go(&oldest);
    free(oldest.path);
}

/* The entry for this path, now the latest. A new one holds nothing. */
static pskv_claim *entry_for(pskv_claims *claims, const char *path)
{
    size_t index = 0;
    while (index < claims->count && strcmp(claims->list[index].path, path) != 0)
        index++;
    pskv_claim claim = index < claims->count ? take_out(claims, index)
                                             : (pskv_claim){.path = pskv_memory_string(path)};
    if (claims->count == PSKV_MAX_CLAIMS)
        drop_oldest(claims);
    claims->list[claims->count] = claim;
    return &claims->list[claims->count++];
}

/* Tries once to claim the directory. If the claim is not intact after a success, try again. */
static pskv_status attempt(pskv_claim *claim, const char *directory, rivals *found,
                           pskv_error *error)
{
    let_go(claim);
    if (!hold(claim, O_CREAT))
        return errno == EWOULDBLOCK ? PSKV_OK : pskv_file_fail("write in", directory, error);
    pskv_status status = pskv_directory_visit(directory, PREFIX, note_rival, found, error);
    if (status != PSKV_OK || found->holder.text[0])
        let_go(claim);
    return status;
}

pskv_status pskv_claims_take(pskv_claims *claims, const char *directory, uint64_t job_id,
                             pskv_error *error)
{
    pskv_claim *claim = entry_for(claims, path_of(directory, job_id).text);
    rivals found = {.own = claim->path, .any_holds = true};
    pskv_status status = PSKV_OK;
    /* The claim's file is gone. Unless the user has emptied the directory, another job has taken
     * over. */
    if (claim->file.inode && !is_intact(claim))
        status = pskv_directory_visit(directory, PREFIX, note_rival, &found, error);
    if (status == PSKV_OK && found.holder.text[0])
        return refuse(directory, &found, error);
    for (int tries = 0; status == PSKV_OK && !is_intact(claim); tries++) {
        if (tries == ATTEMPTS)
            return refuse(directory, &found, error);
        if (tries > 0)
            usleep((useconds_t)(pskv_random_nonce() % LONGEST_PAUSE_US));
        found = (rivals){.own = claim->path, .clear = true};
        status = attempt(claim, directory, &found, error);
    }
    return status;
}

/* The directory's sighting, now the first. A new one takes the place of the oldest. */
static pskv_sighting *sighting_of(pskv_claims *claims, const char *directory)
{
    pskv_path whole = pskv_path_absolute(directory);
    pskv_sighting *all = claims->sightings;
    pskv_sighting own = {pskv_hash(whole.text, strlen(whole.text)), NOT_SEEN};
    size_t index = 0;
    while (index < PSKV_MAX_CLAIMS - 1 && all[index].directory != own.directory)
        index++;
    own = all[index].directory == own.directory ? all[index] : own;
    memmove(all + 1, all, index * sizeof *all);
    *all = own;
    return all;
}

void pskv_claims_look(pskv_claims *claims, const char *directory)
{
    pskv_sighting *sighting = sighting_of(claims, directory);
    if (pskv_directory_highest(directory, &sighting->highest, NULL) != PSKV_OK)
        sighting->highest = NOT_SEEN;
}

pskv_status pskv_claims_check_unchanged(pskv_claims *claims, const char *directory, uint64_t job_id,
                                        pskv_error *error)
{
    uint64_t seen = sighting_of(claims, directory)->highest, highest = 0;
    if (seen == NOT_SEEN)
        return PSKV_OK;
    pskv_status status = pskv_directory_highest(directory, &highest, error);
    if (status != PSKV_OK || highest <= seen ||
        pskv_lineage_read(pskv_checkpoint_path(directory, highest).text).job_id == job_id)
        return status;
    return pskv_fail(error, PSKV_ERR_SYSTEM,
                     "another job has saved to %.300s since this one last restored or saved "
                     "there: save to another directory, or restore again",
                     directory);
}

void pskv_claims_share(pskv_claims *claims, const char *directory, uint64_t job_id)
{
    char absolute[PATH_MAX];
    if (!realpath(directory, absolute))
        return;
    pskv_claim *claim = entry_for(claims, path_of(absolute, job_id).text);
    if (is_intact(claim))
        return;
    let_go(claim);
    hold(claim, 0);
}

void pskv_claims_release(pskv_claims *claims)
{
    while (claims->count > 0)
        drop_oldest(claims);
}
