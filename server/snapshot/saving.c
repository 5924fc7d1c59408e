#include "server/snapshot/saving.h"

#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/directory.h"
#include "common/wire/load.h"

#define WRITE_BYTES ((size_t)1 << 20)
#define DESCRIBED_AT_ONCE_BYTES ((size_t)64 << 10)

void pskv_saving_end(pskv_saving *self, bool has_succeeded)
{
    const pskv_pinned_keys *view = self->view;
    for (size_t i = 0; view && has_succeeded && i < view->num_entries; i++)
        view->entries[i].chunk->store->kind->views->commit(view->entries[i].chunk);
    if (view && has_succeeded)
        self->last_saves[self->baseline].id = view->id;
    pskv_part_free(self->part);
    pskv_pinned_keys_free(self->view);
    self->part = NULL;
    self->view = NULL;
}

/* A new directory takes the baseline of the one that was used longest ago. */
static uint32_t choose_baseline(pskv_saving *self, uint64_t directory)
{
    pskv_last_save *all = self->last_saves, *chosen = all;
    for (pskv_last_save *each = all; each < all + PSKV_BASELINES; each++)
        if (each->directory == directory ||
            (chosen->directory != directory && each->used_at < chosen->used_at))
            chosen = each;
    *chosen = (pskv_last_save){directory, chosen->directory == directory ? chosen->id : 0,
                               ++self->num_pins};
    return (uint32_t)(chosen - all);
}

void pskv_saving_pin(pskv_saving *self, const pskv_keys *keys, const pskv_checkpoint_op *op,
                     pskv_op_answer *answer)
{
    pskv_saving_end(self, false);
    self->baseline = choose_baseline(self, op->offset);
    self->view = pskv_pinned_keys_new(keys, op->id, self->baseline);
    self->is_spent = false;
    answer->result = (pskv_checkpoint_op){.offset = pskv_part_estimate(self->view, PSKV_CHANGED),
                                          .size = pskv_part_estimate(self->view, PSKV_ALL),
                                          .id = self->last_saves[self->baseline].id};
}

void pskv_saving_describe(const pskv_saving *self, const pskv_checkpoint_op *op,
                          pskv_op_answer *answer)
{
    const pskv_pinned_keys *view = self->view;
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    uint64_t id = op->offset;
    for (; id < view->num_ids && codec.offset < DESCRIBED_AT_ONCE_BYTES; id++) {
        size_t first = view->first_entries[id];
        if (first == view->first_entries[id + 1] || view->entries[first].chunk->store->chunk > 0)
            continue;
        pskv_saved_key saved = pskv_pinned_keys_describe(&view->entries[first]);
        pskv_codec_saved_key(&codec, &saved);
    }
    answer->result.offset = id < view->num_ids ? id : 0;
    answer->bytes = pskv_codec_output(&codec);
}

typedef struct part_work {
    pskv_op_work work;
    pskv_saving *saving;
    pskv_checkpoint_op op;
    /* For writing. */
    pskv_path path;
    pskv_file *file;
    pskv_slice block;
    bool is_at_end, is_done;
    pskv_digest digest;
} part_work;

/* The size of the part, which it begins if need be; or 0 if that takes more steps. */
static uint64_t measure(const part_work *self)
{
    pskv_saving *saving = self->saving;
    uint32_t flags = self->op.flags;
    if (!saving->part || saving->flags != flags) {
        pskv_part_free(saving->part);
        saving->part =
            pskv_part_new(saving->view, flags & PSKV_OP_CHANGES ? PSKV_CHANGED : PSKV_ALL,
                          flags & PSKV_OP_LAST_PART);
        saving->flags = flags;
        saving->offset = 0;
    }
    return pskv_part_measure(saving->part);
}

static bool next_block(part_work *self, size_t size, uint64_t total, pskv_slice *block)
{
    pskv_saving *saving = self->saving;
    if (!pskv_part_next(saving->part, size, block)) {
        pskv_fail(&self->work.answer.outcome, PSKV_ERR_MEMORY,
                  "the system refused it the memory to keep what the save had yet to write");
        return false;
    }
    saving->offset += block->size;
    saving->is_spent |= saving->offset == total && (saving->flags & PSKV_OP_LAST_PART);
    return true;
}

/* A view that has begun to let go can give no other part. */
static bool is_in_order(part_work *self, uint64_t offset)
{
    const pskv_saving *saving = self->saving;
    bool is_same = saving->part && saving->flags == self->op.flags;
    if (is_same ? offset == saving->offset || saving->offset == 0
                : !saving->part || !(saving->flags & PSKV_OP_LAST_PART))
        return true;
    pskv_fail(&self->work.answer.outcome, PSKV_ERR_REFUSED, "it was asked for a part out of order");
    return false;
}

static bool go_on_writing(pskv_op_work *work)
{
    part_work *self = (part_work *)work;
    if (self->is_done) {
        work->answer.result.size = self->digest.bytes;
        work->answer.bytes = pskv_slice_of(pskv_memory_must_have(
            pskv_buffer_copy(self->digest.sha256, sizeof self->digest.sha256)));
        return false;
    }
    if (!self->file)
        return is_in_order(self, 0);
    uint64_t total = measure(self);
    if (total > 0 && !next_block(self, WRITE_BYTES, total, &self->block))
        return false;
    self->is_at_end = total > 0 && self->saving->offset == total;
    return true;
}

static bool sees_draft(const pskv_path *path)
{
    pskv_path draft = *path;
    char *slash = strrchr(draft.text, '/');
    if (slash)
        *slash = '\0';
    return slash && access(pskv_path_join(draft.text, PSKV_DRAFT_MARK).text, F_OK) == 0;
}

static void write_block(pskv_op_work *work)
{
    part_work *self = (part_work *)work;
    pskv_error *outcome = &work->answer.outcome;
    /* Also where it sees the draft but may not write there, the worker can fetch the bytes. */
    if (!self->file) {
        self->is_done = !sees_draft(&self->path) ||
                        pskv_file_create(self->path.text, &self->file, NULL) != PSKV_OK;
        return;
    }
    pskv_status status = pskv_file_write(self->file, self->block.data, self->block.size, outcome);
    pskv_slice_drop(&self->block);
    self->is_done = status != PSKV_OK || self->is_at_end;
    if (!self->is_done)
        return;
    pskv_file_finish(self->file, status, &self->digest, outcome);
    self->file = NULL;
}

static void clear_writing(pskv_op_work *work)
{
    part_work *self = (part_work *)work;
    pskv_file_finish(self->file, PSKV_ERR_SKIPPED, NULL, NULL);
    pskv_slice_drop(&self->block);
}

pskv_op_work *pskv_saving_write(pskv_saving *self, const pskv_checkpoint_op *op, pskv_slice path,
                                bool uses_files)
{
    part_work *made = pskv_memory_new(1, sizeof *made);
    *made = (part_work){
        {go_on_writing, write_block, .clear = clear_writing}, self, *op, .is_done = !uses_files};
    if (path.size > 0)
        memcpy(made->path.text, path.data, PSKV_MIN(path.size, sizeof made->path.text - 1));
    return &made->work;
}

static bool go_on_reading(pskv_op_work *work)
{
    part_work *self = (part_work *)work;
    if (!is_in_order(self, self->op.offset))
        return false;
    uint64_t total = work->answer.result.size = measure(self);
    if (total == 0)
        return true;
    work->answer.result.offset = self->saving->offset;
    size_t size = PSKV_MIN(PSKV_MAX(self->op.size, 1), PSKV_MAX_PAYLOAD_BYTES);
    next_block(self, size, total, &work->answer.bytes);
    return false;
}

static void do_nothing(pskv_op_work *work)
{
    (void)work;
}

pskv_op_work *pskv_saving_read(pskv_saving *self, const pskv_checkpoint_op *op)
{
    part_work *made = pskv_memory_new(1, sizeof *made);
    *made = (part_work){{go_on_reading, .use_disk = do_nothing}, self, .op = *op};
    return &made->work;
}
