#include "server/snapshot/files.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/restore/loader.h"

typedef struct file_work {
    pskv_op_work work;
    uint32_t num_partitions;
    pskv_buffer *payload;
    pskv_codec list; /* what is left of that */
    pskv_path folder;
    pskv_loader loader; /* of the source that it has come to, if it has `give` */
    pskv_codec loads;
} file_work;

static bool has_more(const file_work *self)
{
    return self->work.answer.outcome.status == PSKV_OK &&
           (self->loader.give || !pskv_codec_done(&self->list));
}

/* Whatever is wrong, the worker can try, and say what it is. */
static bool go_on(pskv_op_work *work)
{
    if (work->answer.outcome.status != PSKV_OK)
        work->answer.outcome.status = PSKV_ERR_SKIPPED;
    return has_more((file_work *)work);
}

static pskv_status check_list(file_work *self)
{
    return self->list.failed ? pskv_fail(&self->work.answer.outcome, PSKV_ERR_REFUSED,
                                         "it was sent a malformed list of files")
                             : PSKV_OK;
}

static void verify_file(pskv_op_work *work)
{
    file_work *self = (file_work *)work;
    pskv_saved_file file = {0};
    pskv_codec_saved_file(&self->list, self->folder.text, &file);
    if (check_list(self) == PSKV_OK)
        pskv_saved_file_verify(&file, &work->answer.outcome);
    free(file.path);
}

static void add_load(void *codec, const pskv_key_spec *spec, pskv_load *load)
{
    (void)spec;
    pskv_codec_load(codec, load);
}

static void end_source(file_work *self)
{
    pskv_source_free(&self->loader.source);
    pskv_loader_clear(&self->loader);
}

/* A new buffer for each step would lie where the rows go next, and break up their huge pages. */
static void renew(pskv_codec *loads)
{
    loads->offset = 0;
    if (loads->output && !pskv_buffer_is_shared(loads->output))
        return;
    pskv_buffer_unref(loads->output);
    pskv_codec_write(loads, PSKV_LOADER_BLOCK_BYTES + PSKV_LOADER_BLOCK_BYTES / 64);
}

static void read_loads(pskv_op_work *work)
{
    file_work *self = (file_work *)work;
    renew(&self->loads);
    while (has_more(self) && self->loads.offset < PSKV_LOADER_BLOCK_BYTES / 2) {
        if (!self->loader.give) {
            self->loader = (pskv_loader){.give = add_load, .context = &self->loads};
            pskv_source_read(&self->list, self->folder.text, self->num_partitions,
                             &self->loader.source);
        }
        if (check_list(self) == PSKV_OK)
            pskv_loader_step(&self->loader, &work->answer.outcome);
        if (self->loader.is_done)
            end_source(self);
    }
    work->loads = pskv_slice_ref(pskv_codec_output(&self->loads));
}

static void clear(pskv_op_work *work)
{
    end_source((file_work *)work);
    pskv_buffer_unref(((file_work *)work)->payload);
    pskv_buffer_unref(((file_work *)work)->loads.output);
}

pskv_op_work *pskv_files_read(pskv_checkpoint_verb verb, pskv_slice payload,
                              uint32_t num_partitions)
{
    file_work *self = pskv_memory_new(1, sizeof *self);
    self->work =
        (pskv_op_work){go_on, verb == PSKV_OP_VERIFY ? verify_file : read_loads, .clear = clear};
    self->num_partitions = num_partitions;
    /* The message may lie in memory that its sender wants back. */
    self->payload = pskv_memory_must_have(pskv_buffer_copy(payload.data, payload.size));
    pskv_codec_read(&self->list, pskv_slice_of(self->payload));
    pskv_codec_text(&self->list, self->folder.text, sizeof self->folder.text);
    return &self->work;
}
