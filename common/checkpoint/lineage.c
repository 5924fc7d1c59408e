#include "common/checkpoint/lineage.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/stable_hash.h"
#include "common/checkpoint/directory.h"

/* Metadata comes first in a header. So each save reads a few bytes of each checkpoint, where a
 * manifest may take megabytes. */
#define NAME "lineage"
#define OPENING "{\"" PSKV_SAFETENSORS_METADATA "\":{\"" NAME "\":\""
#define IDS_BYTES 33

pskv_lineage pskv_lineage_read(const char *checkpoint)
{
    char text[sizeof OPENING + IDS_BYTES] = "", *rest;
    /* O_NONBLOCK, so that a pipe in the file's place cannot hang the open. */
    int descriptor =
        open(pskv_path_join(checkpoint, PSKV_WORKERS_FILE).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool given = descriptor >= 0 && pread(descriptor, text, sizeof text - 1, sizeof(uint64_t)) > 0;
    if (descriptor >= 0)
        close(descriptor);
    if (!given || strncmp(text, OPENING, strlen(OPENING)) != 0)
        return (pskv_lineage){0};
    uint64_t id = strtoull(text + strlen(OPENING), &rest, 16);
    return (pskv_lineage){id, strtoull(rest, NULL, 16)};
}

void pskv_lineage_write(pskv_lineage lineage, pskv_safetensors *header)
{
    char text[IDS_BYTES + 1];
    snprintf(text, sizeof text, "%016" PRIx64 " %016" PRIx64, lineage.id, lineage.job_id);
    pskv_safetensors_add_metadata(header, NAME, text);
}

static uint64_t hash_of(const char *checkpoint)
{
    char real[PATH_MAX];
    const char *path = realpath(checkpoint, real) ? real : checkpoint;
    return pskv_hash(path, strlen(path));
}

void pskv_restored_add(pskv_restored *restored, const char *checkpoint)
{
    restored->paths[restored->count++ % PSKV_MAX_RESTORED] = hash_of(checkpoint);
}

static bool was_restored(const pskv_restored *restored, const char *checkpoint)
{
    uint64_t hash = hash_of(checkpoint);
    for (size_t i = 0; i < PSKV_MIN(restored->count, PSKV_MAX_RESTORED); i++)
        if (restored->paths[i] == hash)
            return true;
    return false;
}

pskv_status pskv_lineage_choose(const char *directory, uint64_t job_id,
                                const pskv_restored *restored, pskv_lineage *lineage, bool *apart,
                                pskv_error *error)
{
    uint64_t highest;
    pskv_status status = pskv_directory_highest(directory, &highest, error);
    pskv_path newest = pskv_checkpoint_path(directory, highest);
    pskv_lineage found = pskv_lineage_read(newest.text);
    bool continues = highest > 0 && (found.job_id == job_id || was_restored(restored, newest.text));
    *lineage = (pskv_lineage){continues ? found.id : job_id, job_id};
    *apart = highest > 0 && !continues;
    return status;
}

void pskv_lineage_prune(const char *directory, uint64_t id, uint32_t keep)
{
    pskv_numbers numbers;
    pskv_directory_list(directory, &numbers, NULL);
    for (size_t i = 0, seen = 0; i < numbers.count; i++) {
        pskv_path checkpoint = pskv_checkpoint_path(directory, numbers.list[i]);
        if (pskv_lineage_read(checkpoint.text).id == id && ++seen > keep)
            pskv_directory_discard(directory, checkpoint.text);
    }
    free(numbers.list);
}
