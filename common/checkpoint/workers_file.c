/* Reading the workers' file: each rank's state, and its residuals. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/file_header.h"

#define RESIDUAL "#residual"

/* The rank that `text` starts with, if `rest` is all that follows; or else the number of workers.
 */
static uint32_t rank_in(const pskv_checkpoint *checkpoint, const char *text, const char *rest)
{
    char *end;
    uint64_t rank = strtoull(text, &end, 10);
    bool is_rank = end > text && strcmp(end, rest) == 0 && rank < checkpoint->num_workers;
    return is_rank ? (uint32_t)rank : checkpoint->num_workers;
}

static int compare_residuals(const void *left, const void *right)
{
    const pskv_saved_residual *a = left, *b = right;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : (int)a->rank - (int)b->rank;
}

static bool note_residual(void *context, const pskv_listed_tensor *tensor)
{
    pskv_checkpoint *checkpoint = context;
    const char *name = tensor->name, *second = strrchr(name, '#');
    const char *first = second ? memrchr(name, '#', (size_t)(second - name)) : NULL;
    const pskv_saved_key *key =
        first ? pskv_map_get(&checkpoint->keys_by_name, name, (size_t)(first - name)) : NULL;
    if (!key || checkpoint->num_residuals == 0)
        return true;
    pskv_saved_residual wanted = {(uint32_t)(key - checkpoint->keys),
                                  .rank = rank_in(checkpoint, first + 1, RESIDUAL)};
    pskv_saved_residual *found = bsearch(&wanted, checkpoint->residuals, checkpoint->num_residuals,
                                         sizeof wanted, compare_residuals);
    if (found)
        found->offset = tensor->offset;
    return !found || tensor->bytes == key->spec.count * sizeof(float);
}

pskv_status pskv_checkpoint_index_residuals(pskv_checkpoint *checkpoint, pskv_error *error)
{
    const pskv_saved_file *file = &checkpoint->files[checkpoint->num_parts];
    size_t capacity = 0;
    for (uint32_t key = 0; key < checkpoint->num_keys; key++) {
        for (uint32_t rank = 0;
             checkpoint->keys[key].spec.coding.kind && rank < checkpoint->num_workers; rank++) {
            checkpoint->residuals =
                pskv_memory_grow(checkpoint->residuals, &capacity, checkpoint->num_residuals + 1,
                                 sizeof *checkpoint->residuals);
            checkpoint->residuals[checkpoint->num_residuals++] =
                (pskv_saved_residual){key, .rank = rank};
        }
    }
    pskv_status status = pskv_file_header_visit(file, note_residual, checkpoint, error);
    for (size_t i = 0; i < checkpoint->num_residuals && status == PSKV_OK; i++) {
        const pskv_saved_residual *each = &checkpoint->residuals[i];
        if (!each->offset)
            status = pskv_file_header_refuse(
                file, pskv_residual_name(checkpoint->keys[each->key].spec.name, each->rank).text,
                error);
    }
    return status;
}

typedef struct states_reading {
    const pskv_checkpoint *checkpoint;
    pskv_bytes *states; /* followed by the start of the file */
    uint64_t bytes;     /* of that */
} states_reading;

static bool note_state(void *context, const pskv_listed_tensor *tensor)
{
    states_reading *self = context;
    uint32_t count = self->checkpoint->num_workers;
    uint32_t rank = rank_in(self->checkpoint, tensor->name, "");
    if (rank == count || tensor->offset + tensor->bytes > self->bytes)
        return rank == count;
    self->states[rank] =
        (pskv_bytes){(uint8_t *)(self->states + count) + tensor->offset, tensor->bytes};
    return true;
}

pskv_status pskv_checkpoint_states(const pskv_checkpoint *checkpoint, pskv_bytes **states,
                                   pskv_error *error)
{
    const pskv_saved_file *file = &checkpoint->files[checkpoint->num_parts];
    /* Residuals come last, and are large. */
    uint64_t bytes = checkpoint->num_residuals ? checkpoint->residuals->offset : file->digest.bytes;
    pskv_bytes *all = calloc(1, checkpoint->num_workers * sizeof *all + bytes);
    if (!all)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to read %s", file->path);
    pskv_status status = pskv_saved_file_read(file, 0, all + checkpoint->num_workers, bytes, error);
    if (status == PSKV_OK)
        status = pskv_file_header_visit(file, note_state, &(states_reading){checkpoint, all, bytes},
                                        error);
    if (status == PSKV_OK)
        *states = all;
    else
        free(all);
    return status;
}
