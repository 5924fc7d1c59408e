#include "scheduler/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/checkpoint/file.h"
#include "common/error.h"
#include "common/memory.h"

#define SLACK_BYTES ((uint64_t)1 << 20)

typedef struct frame {
    uint64_t size, size_inverted;
    unsigned char sha256[SHA256_DIGEST_LENGTH];
} frame;

struct pskv_journal {
    pskv_scheduler *core;
    pskv_path path, next_path, lock_path;
    int file, lock;
    bool failed;
    uint64_t bytes, whole_bytes;
};

/* A crash can cut the last record short. Nothing that depends on it has been sent, then. */
static pskv_status replay_all(pskv_journal *journal, int file, uint64_t size, pskv_error *error)
{
    const char *path = journal->path.text;
    pskv_status status = PSKV_OK;
    uint64_t offset = 0;
    for (frame found, right; status == PSKV_OK && size - offset >= sizeof found;) {
        if (pskv_file_read(file, path, offset, &found, sizeof found, error) != PSKV_OK)
            return error->status;
        uint64_t left = size - offset - sizeof found;
        if (found.size != ~found.size_inverted && (found.size || found.size_inverted))
            return pskv_fail(error, PSKV_ERR_DATA, "it is damaged, or no scheduler's state file");
        if (found.size == 0 || found.size > left)
            break;
        pskv_buffer *record = pskv_buffer_new(found.size);
        if (!record)
            return pskv_fail(error, PSKV_ERR_MEMORY, "there is no memory to read it");
        status = pskv_file_read(file, path, offset + sizeof found, record->data, found.size, error);
        SHA256(record->data, found.size, right.sha256);
        bool sound = memcmp(found.sha256, right.sha256, sizeof right.sha256) == 0;
        if (status == PSKV_OK && sound)
            status = pskv_scheduler_replay(journal->core, pskv_slice_of(record), error);
        pskv_buffer_unref(record);
        if (status == PSKV_OK && !sound && found.size < left)
            return pskv_fail(error, PSKV_ERR_DATA, "it is damaged");
        if (!sound)
            break;
        offset += sizeof found + found.size;
    }
    if (status == PSKV_OK && offset == 0)
        return pskv_fail(error, PSKV_ERR_DATA, "it is damaged, or no scheduler's state file");
    return status;
}

static pskv_status recover(pskv_journal *journal, pskv_error *error)
{
    int file = open(journal->path.text, O_RDONLY | O_CLOEXEC);
    struct stat about;
    if (file < 0)
        return errno == ENOENT ? PSKV_OK : pskv_file_fail("open", journal->path.text, error);
    pskv_status status = fstat(file, &about) != 0
                             ? pskv_file_fail("read", journal->path.text, error)
                             : replay_all(journal, file, (uint64_t)about.st_size, error);
    close(file);
    if (status == PSKV_OK)
        pskv_scheduler_recover(journal->core);
    else
        pskv_error_prefix(error, "cannot recover from %s", journal->path.text);
    return status;
}

static bool write_all(int file, const void *data, size_t size)
{
    for (const char *at = data, *end = at + size; at < end;) {
        ssize_t written = write(file, at, (size_t)(end - at));
        if (written < 0 && errno != EINTR)
            return false;
        at += PSKV_MAX(written, 0);
    }
    return true;
}

static bool append(pskv_journal *journal, bool whole)
{
    pskv_slice record = pskv_scheduler_record(journal->core, whole);
    frame head = {record.size, .size_inverted = ~(uint64_t)record.size};
    SHA256(record.data, record.size, head.sha256);
    bool written = write_all(journal->file, &head, sizeof head) &&
                   write_all(journal->file, record.data, record.size) &&
                   fdatasync(journal->file) == 0;
    journal->bytes += sizeof head + record.size;
    pskv_slice_drop(&record);
    return written;
}

static bool start_anew(pskv_journal *journal)
{
    if (journal->file >= 0)
        close(journal->file);
    journal->bytes = 0;
    journal->file = open(journal->next_path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (journal->file < 0 || !append(journal, true) ||
        rename(journal->next_path.text, journal->path.text) != 0)
        return false;
    journal->whole_bytes = journal->bytes;
    pskv_path path = journal->path;
    int directory = open(dirname(path.text), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool synced = directory >= 0 && fsync(directory) == 0;
    if (directory >= 0)
        close(directory);
    return synced;
}

static void destroy(pskv_journal *journal)
{
    if (journal->file >= 0)
        close(journal->file);
    if (journal->lock >= 0)
        close(journal->lock);
    free(journal);
}

pskv_status pskv_journal_open(const char *path, pskv_scheduler *core, pskv_journal **journal,
                              pskv_error *error)
{
    pskv_journal *made = pskv_memory_new(1, sizeof *made);
    made->core = core;
    made->file = -1;
    snprintf(made->path.text, sizeof made->path.text, "%s", path);
    snprintf(made->next_path.text, sizeof made->next_path.text, "%s.new", path);
    snprintf(made->lock_path.text, sizeof made->lock_path.text, "%s.lock", path);
    made->lock = open(made->lock_path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    pskv_status status;
    if (made->lock < 0)
        status = pskv_file_fail("create", made->lock_path.text, error);
    else if (flock(made->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        status = pskv_fail(error, PSKV_ERR_CONFIG, "another scheduler is using %s", path);
    else
        status = recover(made, error);
    if (status == PSKV_OK && !start_anew(made))
        status = pskv_file_fail("write", path, error);
    if (status == PSKV_OK)
        *journal = made;
    else
        destroy(made);
    return status;
}

pskv_status pskv_journal_commit(pskv_journal *journal, pskv_error *error)
{
    if (journal->failed || !pskv_scheduler_needs_record(journal->core))
        return PSKV_OK;
    bool outgrown = journal->bytes > 4 * journal->whole_bytes + SLACK_BYTES;
    journal->failed = !(outgrown ? start_anew(journal) : append(journal, false));
    if (!journal->failed)
        return PSKV_OK;
    pskv_file_fail("write", journal->path.text, error);
    unlink(journal->path.text);
    return error->status;
}

void pskv_journal_close(pskv_journal *journal)
{
    if (!journal)
        return;
    unlink(journal->path.text);
    unlink(journal->next_path.text);
    unlink(journal->lock_path.text);
    destroy(journal);
}
