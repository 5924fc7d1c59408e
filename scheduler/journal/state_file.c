#include "scheduler/journal/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/file.h"
#include "common/base/memory.h"
#include "common/base/text.h"

#define SLACK_BYTES ((uint64_t)1 << 20)
#define MAGIC "pskv state file"

/* Only the first two fields must stay as they are in later versions. */
typedef struct heading {
    char magic[16], version[48];
    /* Entries up to here are durable, and messages that depend on them may have been sent. */
    uint64_t end, end_inverted;
} heading;

typedef struct frame {
    uint64_t size;
    unsigned char sha256[SHA256_DIGEST_LENGTH];
} frame;

struct pskv_state_file {
    pskv_journal *journal;
    pskv_path path, next_path, lock_path;
    int file, lock;
    pskv_slice entry; /* to be written next */
    bool is_whole;
    uint64_t bytes, whole_bytes;
};

static heading heading_for(uint64_t end)
{
    heading own = {MAGIC, .end = end, .end_inverted = ~end};
    snprintf(own.version, sizeof own.version, "%s (protocol %d)", PSKV_VERSION, PSKV_PROTOCOL);
    return own;
}

/* An open file that is being read. */
typedef struct source {
    const char *path;
    int file;
    uint64_t size, offset;
} source;

static pskv_status take(source *from, void *data, size_t size, pskv_error *error)
{
    from->offset += size;
    return pskv_file_read(from->file, from->path, from->offset - size, data, size, error);
}

static pskv_status read_heading(source *from, heading *found, pskv_error *error)
{
    *found = (heading){0};
    if (take(from, found, PSKV_MIN(sizeof *found, from->size), error) != PSKV_OK)
        return error->status;
    const heading own = heading_for(found->end);
    char version[sizeof own.version + 1] = "";
    memcpy(version, found->version, sizeof found->version);
    if (memcmp(found->magic, own.magic, sizeof own.magic) != 0)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "it is damaged, or no scheduler's state file: for a new job, name a file "
                         "that does not exist");
    if (from->size >= sizeof *found && strcmp(version, own.version) != 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "it is of pskv %s, and this is %s: recover the job with the version that "
                         "began it, or remove the file to start a new one",
                         pskv_quote(version).text, pskv_quote(own.version).text);
    if (memcmp(found, &own, sizeof own) != 0 || found->end <= sizeof *found)
        return pskv_fail(error, PSKV_ERR_DATA, PSKV_JOURNAL_DAMAGED);
    return PSKV_OK;
}

/* Leaves `entry` NULL if the next entry is cut short, or its checksum is wrong. */
static pskv_status read_entry(source *from, pskv_buffer **entry, pskv_error *error)
{
    frame found, right;
    *entry = NULL;
    if (from->size - from->offset < sizeof found)
        return PSKV_OK;
    if (take(from, &found, sizeof found, error) != PSKV_OK)
        return error->status;
    if (found.size > from->size - from->offset)
        return PSKV_OK;
    pskv_buffer *bytes = pskv_buffer_new(found.size);
    if (!bytes)
        return pskv_fail(error, PSKV_ERR_MEMORY, "there is no memory to read it");
    pskv_status status = take(from, bytes->data, found.size, error);
    SHA256(bytes->data, found.size, right.sha256);
    if (status == PSKV_OK && memcmp(found.sha256, right.sha256, sizeof right.sha256) == 0)
        *entry = bytes;
    else
        pskv_buffer_unref(bytes);
    return status;
}

/* Entries after the heading's `end` are replayed if they are intact: a crash may have torn one. */
static pskv_status replay_all(pskv_journal *journal, source *from, pskv_error *error)
{
    heading found;
    pskv_status status = read_heading(from, &found, error);
    while (status == PSKV_OK) {
        bool is_due = from->offset < found.end;
        pskv_buffer *entry;
        if (read_entry(from, &entry, error) != PSKV_OK)
            return error->status;
        if (!entry)
            return is_due ? pskv_fail(error, PSKV_ERR_DATA, PSKV_JOURNAL_DAMAGED)
                          : pskv_journal_recover(journal, error);
        status = pskv_journal_replay(journal, pskv_slice_of(entry), error);
        pskv_buffer_unref(entry);
    }
    return status;
}

static pskv_status recover(pskv_state_file *self, pskv_error *error)
{
    const char *path = self->path.text;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat about;
    if (file < 0)
        return errno == ENOENT ? PSKV_OK : pskv_file_fail("open", path, error);
    pskv_status status =
        fstat(file, &about) != 0
            ? pskv_file_fail("read", path, error)
            : replay_all(self->journal, &(source){path, file, (uint64_t)about.st_size, 0}, error);
    close(file);
    if (status != PSKV_OK)
        pskv_error_prefix(error, "cannot recover from %s", path);
    return status;
}

static bool write_at(int file, uint64_t offset, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t written =
            pwrite(file, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return false;
        done += (size_t)PSKV_MAX(written, 0);
    }
    return true;
}

static bool write_heading(const pskv_state_file *self)
{
    heading own = heading_for(self->bytes);
    return write_at(self->file, 0, &own, sizeof own);
}

static bool write_entry(pskv_state_file *self)
{
    pskv_slice entry = self->entry;
    frame head = {.size = entry.size};
    SHA256(entry.data, entry.size, head.sha256);
    bool written = write_at(self->file, self->bytes, &head, sizeof head) &&
                   write_at(self->file, self->bytes + sizeof head, entry.data, entry.size);
    self->bytes += sizeof head + entry.size;
    return written;
}

/* The entry is synced before the heading counts it. The heading needs no sync of its own. */
static bool append(pskv_state_file *self)
{
    return write_entry(self) && fdatasync(self->file) == 0 && write_heading(self);
}

static bool start_anew(pskv_state_file *self)
{
    if (self->file >= 0)
        close(self->file);
    self->bytes = sizeof(heading);
    /* A file that is already there would keep its owner, its permissions and its readers. */
    unlink(self->next_path.text);
    self->file = open(self->next_path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (self->file < 0 || !write_entry(self) || !write_heading(self) ||
        fdatasync(self->file) != 0 || rename(self->next_path.text, self->path.text) != 0)
        return false;
    self->whole_bytes = self->bytes;
    pskv_path path = self->path;
    int directory = open(dirname(path.text), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool synced = directory >= 0 && fsync(directory) == 0;
    if (directory >= 0)
        close(directory);
    return synced;
}

static void destroy(pskv_state_file *self)
{
    if (self->file >= 0)
        close(self->file);
    if (self->lock >= 0)
        close(self->lock);
    free(self);
}

static pskv_status lock(pskv_state_file *self, pskv_error *error)
{
    const char *path = self->lock_path.text;
    self->lock = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (self->lock < 0)
        return pskv_file_fail("create", path, error);
    bool locked = flock(self->lock, LOCK_EX | LOCK_NB) == 0;
    if (!locked && errno != EWOULDBLOCK)
        return pskv_fail(error, PSKV_ERR_SYSTEM,
                         "cannot lock %s: %s: put PSKV_STATE_FILE on a file system that has locks, "
                         "such as a local disk",
                         path, strerror(errno));
    /* A scheduler that ends removes the file, and a lock on a removed file keeps nobody out. */
    struct stat held, named;
    if (!locked || fstat(self->lock, &held) != 0 || stat(path, &named) != 0 ||
        held.st_ino != named.st_ino)
        return pskv_fail(error, PSKV_ERR_CONFIG, "another scheduler is using %s", self->path.text);
    return PSKV_OK;
}

pskv_status pskv_state_file_open(const char *path, pskv_journal *journal, pskv_state_file **self,
                                 pskv_error *error)
{
    pskv_state_file *made = pskv_memory_new(1, sizeof *made);
    made->journal = journal;
    made->file = -1;
    snprintf(made->path.text, sizeof made->path.text, "%s", path);
    snprintf(made->next_path.text, sizeof made->next_path.text, "%s.new", path);
    snprintf(made->lock_path.text, sizeof made->lock_path.text, "%s.lock", path);
    pskv_status status = lock(made, error);
    if (status == PSKV_OK)
        status = recover(made, error);
    /* A new job fails at once if it cannot write. A recovered job must resume heartbeats first. */
    if (status == PSKV_OK && access(path, F_OK) != 0) {
        pskv_state_file_take_entry(made);
        status = pskv_state_file_write(made, error);
    }
    if (status == PSKV_OK)
        *self = made;
    else
        destroy(made);
    return status;
}

void pskv_state_file_take_entry(pskv_state_file *self)
{
    self->is_whole = self->file < 0 || self->bytes > 4 * self->whole_bytes + SLACK_BYTES;
    self->entry = pskv_journal_entry(self->journal, self->is_whole);
}

pskv_status pskv_state_file_write(pskv_state_file *self, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    if (!(self->is_whole ? start_anew(self) : append(self))) {
        status = pskv_file_fail("write", self->path.text, error);
        unlink(self->path.text);
    }
    pskv_slice_drop(&self->entry);
    return status;
}

void pskv_state_file_close(pskv_state_file *self)
{
    if (!self)
        return;
    unlink(self->path.text);
    unlink(self->next_path.text);
    unlink(self->lock_path.text);
    destroy(self);
}
