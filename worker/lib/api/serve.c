/* The worker of a serving job: it follows a directory of checkpoints. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "worker/lib/api/collective.h"

/* A checkpoint that has failed may only have been half copied, or have lacked room. */
#define FIRST_RETRY_US (250 * PSKV_MS)
#define LAST_RETRY_US (30 * PSKV_SECOND)
#define MOST_FAILURES 16
#define REPEAT_US PSKV_SECOND

/* Tells a checkpoint from a later one of the same name. */
typedef struct sighting {
    uint64_t inode, saved_ns;
} sighting;

typedef struct failure {
    sighting checkpoint;
    uint64_t retry_at_us, pause_us;
} failure;

typedef struct pskv_follower {
    pskv_reading_only reading;
    pskv_served served;
    sighting held;
    failure failures[MOST_FAILURES];
    size_t num_failures; /* so far */
    uint64_t repeat_at_us;
    uint64_t kept; /* a hash of what the servers were last told to keep */
} pskv_follower;

static sighting look_at(const pskv_path *checkpoint)
{
    struct stat facts = {0};
    if (stat(pskv_path_join(checkpoint->text, PSKV_MANIFEST).text, &facts) != 0)
        stat(checkpoint->text, &facts);
    return (sighting){facts.st_ino, (uint64_t)facts.st_mtim.tv_sec * 1000000000 +
                                        (uint64_t)facts.st_mtim.tv_nsec};
}

static bool is_same(sighting a, sighting b)
{
    return a.inode == b.inode && a.saved_ns == b.saved_ns;
}

static failure *failure_of(pskv_follower *self, sighting checkpoint)
{
    for (size_t i = 0; i < PSKV_MIN(self->num_failures, MOST_FAILURES); i++)
        if (is_same(self->failures[i].checkpoint, checkpoint))
            return &self->failures[i];
    return NULL;
}

/* A path may hold line breaks and escapes, which must not steer the log. */
static void log_line(pskv_store *store, pskv_log_level level, char *line)
{
    for (char *at = line; *at; at++)
        *at = (unsigned char)*at < ' ' ? '?' : *at;
    pskv_log_write(&store->log, level, "%s", line);
}

static void note_trouble(pskv_store *store, const pskv_error *trouble)
{
    pskv_follower *self = store->follower;
    if (trouble->status == self->served.trouble.status &&
        strcmp(trouble->message, self->served.trouble.message) == 0)
        return;
    char line[sizeof trouble->message + sizeof self->served.path + 32];
    snprintf(line, sizeof line, "%s; %s%s", trouble->message,
             self->served.number ? "still serving " : "nothing is served yet", self->served.path);
    if (trouble->status != PSKV_OK)
        log_line(store, PSKV_LOG_WARNING, line);
    self->served.trouble = *trouble;
    self->repeat_at_us = 0;
}

static void note_failure(pskv_follower *self, sighting checkpoint)
{
    failure *known = failure_of(self, checkpoint);
    uint64_t pause_us = known ? PSKV_MIN(2 * known->pause_us, LAST_RETRY_US) : FIRST_RETRY_US;
    known = known ? known : &self->failures[self->num_failures++ % MOST_FAILURES];
    *known = (failure){checkpoint, pskv_clock_us() + pause_us, pause_us};
}

static void note_served(pskv_store *store, const pskv_path *path, sighting checkpoint)
{
    pskv_follower *self = store->follower;
    size_t length = strlen(path->text), most = sizeof self->served.path - 1;
    pskv_store_enter(store, NULL);
    self->served.number = pskv_client_generation(store->client);
    pskv_store_leave(store, PSKV_OK, NULL);
    pskv_text_copy(self->served.path, most + 1, path->text + length - PSKV_MIN(length, most));
    char line[sizeof self->served.path + 32];
    snprintf(line, sizeof line, "serving %s", self->served.path);
    log_line(store, PSKV_LOG_INFO, line);
    self->held = checkpoint;
    self->repeat_at_us = 0;
}

/* A collective's failure begins by naming the worker, of which this job has only one. */
static void keep_only_cause(pskv_error *outcome)
{
    static const char lead[] = " could not restore: ";
    const char *cause = strstr(outcome->message, lead);
    if (cause)
        memmove(outcome->message, cause + strlen(lead), strlen(cause + strlen(lead)) + 1);
}

/* Returns whether the servers now have it. Only the newest's failure is the job's trouble. */
static bool try_checkpoint(pskv_store *store, const pskv_path *path, bool is_newest)
{
    pskv_follower *self = store->follower;
    sighting checkpoint = look_at(path);
    const failure *known = failure_of(self, checkpoint);
    pskv_error outcome = {0};
    if (checkpoint.inode == 0 || (known && pskv_clock_us() < known->retry_at_us))
        return false;
    if (!is_same(checkpoint, self->held)) {
        pskv_meeting what = {PSKV_RESTORE, .directory = path->text, .reading = &self->reading};
        outcome.status = pskv_meet(store, &what, &outcome);
        free(what.all);
        keep_only_cause(&outcome);
        if (outcome.status == PSKV_OK)
            note_served(store, path, checkpoint);
        else
            note_failure(self, checkpoint);
    }
    /* One that a later save has removed meanwhile is no trouble, and the caller reports a failed
     * job. */
    if (is_newest && outcome.status != PSKV_ERR_JOB_FAILED && look_at(path).inode != 0)
        note_trouble(store, outcome.status == PSKV_OK ? &(pskv_error){0} : &outcome);
    return outcome.status == PSKV_OK;
}

static void follow(pskv_store *store, const char *directory)
{
    pskv_numbers numbers = {0};
    pskv_path newest;
    pskv_error why;
    bool found;
    if (pskv_directory_newest(directory, &newest, &found, &why) != PSKV_OK)
        note_trouble(store, &why);
    else if (!found)
        note_trouble(store, &(pskv_error){0});
    else if (!try_checkpoint(store, &newest, true))
        pskv_directory_list(directory, &numbers, NULL);
    for (size_t i = 1; i < PSKV_MIN(numbers.count, MOST_FAILURES); i++) {
        pskv_path older = pskv_checkpoint_path(directory, numbers.list[i]);
        if (try_checkpoint(store, &older, false))
            break;
    }
    free(numbers.list);
}

static pskv_status keep_what_is_read(pskv_store *store, pskv_error *error)
{
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_still_read read = pskv_client_still_read(store->client);
    pskv_store_leave(store, PSKV_OK, NULL);
    uint64_t kept = pskv_mix(read.first) + pskv_hash(read.older.data, read.older.size);
    if (kept != store->follower->kept)
        status = pskv_coordinator_tell_all(store,
                                           (pskv_checkpoint_op){PSKV_OP_KEEP, .offset = read.first},
                                           read.older, PSKV_OK, error);
    store->follower->kept = kept;
    pskv_slice_drop(&read.older);
    return status;
}

static pskv_status publish(pskv_store *store, pskv_error *error)
{
    pskv_follower *self = store->follower;
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t now_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    self->served.age_us = (now_ns - PSKV_MIN(now_ns, self->held.saved_ns)) / 1000;
    if (pskv_clock_us() >= self->repeat_at_us) {
        pskv_client_publish(store->client, &self->served);
        self->repeat_at_us = pskv_clock_us() + REPEAT_US;
    }
    return pskv_store_leave(store, PSKV_OK, error);
}

static pskv_status begin(pskv_store *store, const char *directory, pskv_error *error)
{
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    if (!directory || !*directory || strlen(directory) > PSKV_MAX_DIRECTORY_BYTES)
        status = pskv_fail(error, PSKV_ERR_ARGUMENT, "serve needs a directory, of at most %d bytes",
                           PSKV_MAX_DIRECTORY_BYTES);
    else if (!pskv_client_member(store->client)->welcome.serves || store->num_workers != 1 ||
             store->options.attach)
        status =
            pskv_fail(error, PSKV_ERR_CONFIG,
                      "only the one worker of a serving job can serve: use pskv-launch --serve, "
                      "or give the scheduler PSKV_SERVE=1 and DMLC_NUM_WORKER=1");
    bool is_returning = pskv_client_is_returning(store->client);
    if (status == PSKV_OK && !store->follower) {
        store->follower = pskv_memory_new(1, sizeof *store->follower);
        store->follower->reading.is_served = true;
    }
    status = pskv_store_leave(store, status, error);
    return status == PSKV_OK && is_returning ? pskv_barrier(store, error) : status;
}

pskv_status pskv_serve(pskv_store *store, const char *directory, pskv_error *error)
{
    pskv_status status = begin(store, directory, error);
    if (status != PSKV_OK || (status = keep_what_is_read(store, error)) != PSKV_OK)
        return status;
    follow(store, directory);
    return publish(store, error);
}
