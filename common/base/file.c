#include "common/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define BLOCK_BYTES ((size_t)256 << 10)

struct pskv_file {
    int descriptor;
    char *path;
    EVP_MD_CTX *hash;
    uint64_t bytes;
};

pskv_path pskv_path_join(const char *directory, const char *name)
{
    pskv_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", directory, name) >= (int)sizeof path.text)
        memset(path.text + sizeof path.text / 2, '.', sizeof path.text / 2 - 1);
    return path;
}

pskv_path pskv_path_absolute(const char *path)
{
    pskv_path here = {""};
    if (path[0] != '/' && !getcwd(here.text, sizeof here.text))
        here = (pskv_path){"."};
    pskv_path whole = pskv_path_join(here.text, path + (path[0] == '/'));
    for (size_t end = strlen(whole.text); end > 1 && whole.text[end - 1] == '/';)
        whole.text[--end] = '\0';
    return whole;
}

pskv_status pskv_file_fail(const char *verb, const char *path, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot %s %.700s: %s", verb, path, strerror(errno));
}

static EVP_MD_CTX *start_hash(void)
{
    EVP_MD_CTX *hash = pskv_memory_must_have(EVP_MD_CTX_new());
    PSKV_ASSERT(EVP_DigestInit_ex(hash, EVP_sha256(), NULL) == 1);
    return hash;
}

static void end_hash(EVP_MD_CTX *hash, uint64_t bytes, pskv_digest *digest)
{
    unsigned char sum[EVP_MAX_MD_SIZE];
    PSKV_ASSERT(EVP_DigestFinal_ex(hash, sum, NULL) == 1);
    digest->bytes = bytes;
    for (size_t i = 0; i < sizeof digest->sha256 / 2; i++)
        snprintf(digest->sha256 + 2 * i, 3, "%02x", sum[i]);
}

pskv_status pskv_file_create(const char *path, pskv_file **file, pskv_error *error)
{
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return pskv_file_fail("create", path, error);
    *file = pskv_memory_new(1, sizeof **file);
    **file = (pskv_file){descriptor, pskv_memory_string(path), start_hash(), 0};
    return PSKV_OK;
}

pskv_status pskv_file_write(pskv_file *file, const void *data, size_t size, pskv_error *error)
{
    PSKV_ASSERT(EVP_DigestUpdate(file->hash, data, size) == 1);
    file->bytes += size;
    for (size_t done = 0; done < size;) {
        ssize_t written = write(file->descriptor, (const char *)data + done, size - done);
        if (written < 0 && errno != EINTR)
            return pskv_file_fail("write", file->path, error);
        done += written > 0 ? (size_t)written : 0;
    }
    return PSKV_OK;
}

/* The clock of files moves only every few milliseconds. After this, whatever is written later, here
 * or to another file, is newer than this file. */
static void date_back(int descriptor)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return;
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, facts.st_mtim};
    if (--times[1].tv_nsec < 0)
        times[1] = (struct timespec){times[1].tv_sec - 1, 999999999};
    futimens(descriptor, times);
}

pskv_status pskv_file_finish(pskv_file *file, pskv_status status, pskv_digest *digest,
                             pskv_error *error)
{
    if (!file)
        return status;
    date_back(file->descriptor);
    if (status == PSKV_OK && fsync(file->descriptor) != 0)
        status = pskv_file_fail("write", file->path, error);
    if (close(file->descriptor) != 0 && status == PSKV_OK)
        status = pskv_file_fail("write", file->path, error);
    if (status == PSKV_OK && digest)
        end_hash(file->hash, file->bytes, digest);
    EVP_MD_CTX_free(file->hash);
    free(file->path);
    free(file);
    return status;
}

pskv_status pskv_file_put(const char *path, const void *data, size_t size, pskv_digest *digest,
                          pskv_error *error)
{
    pskv_file *file = NULL;
    pskv_status status = pskv_file_create(path, &file, error);
    if (file)
        status = pskv_file_write(file, data, size, error);
    return pskv_file_finish(file, status, digest, error);
}

pskv_status pskv_file_read(int descriptor, const char *path, uint64_t offset, void *data,
                           size_t size, pskv_error *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(descriptor, (char *)data + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: it ends too soon", path);
        if (got < 0 && errno != EINTR)
            return pskv_file_fail("read", path, error);
        done += got > 0 ? (size_t)got : 0;
    }
    return PSKV_OK;
}

pskv_status pskv_file_digest(int descriptor, const char *path, pskv_digest *digest,
                             pskv_error *error)
{
    off_t size = lseek(descriptor, 0, SEEK_END);
    if (size < 0)
        return pskv_file_fail("read", path, error);
    EVP_MD_CTX *hash = start_hash();
    char *block = pskv_memory_new(BLOCK_BYTES, 1);
    pskv_status status = PSKV_OK;
    for (uint64_t offset = 0; offset < (uint64_t)size && status == PSKV_OK; offset += BLOCK_BYTES) {
        size_t count = PSKV_MIN(BLOCK_BYTES, (uint64_t)size - offset);
        status = pskv_file_read(descriptor, path, offset, block, count, error);
        PSKV_ASSERT(EVP_DigestUpdate(hash, block, count) == 1);
    }
    end_hash(hash, (uint64_t)size, digest);
    EVP_MD_CTX_free(hash);
    free(block);
    return status;
}
