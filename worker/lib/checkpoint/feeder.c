#include "worker/lib/checkpoint/feeder.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/restore/loader.h"

/* The partitions share this much for loads that wait to be sent, and as much for unanswered ones.
 * But a message that is smaller than the least is not worth its cost. */
#define ALL_BUFFERS_BYTES ((size_t)32 << 20)
#define LEAST_BUFFER_BYTES ((size_t)64 << 10)
#define MOST_BUFFER_BYTES ((size_t)2 << 20)
/* Less than this is sent sooner than a server could open its file. */
#define LARGE_BYTES ((uint64_t)64 << 10)
#define MOST_WAITING_SOURCES 1024
#define MOST_LIST_BYTES ((size_t)1 << 20)
#define LOADERS_AT_ONCE 8

/* What is on its way to one partition. */
typedef struct lane {
    pskv_codec loads;
    pskv_call *unanswered;
    size_t unanswered_bytes;
    pskv_codec list; /* of the files or the sources that it is to read; if it has an output */
    bool has_read;   /* the last list */
} lane;

typedef struct waiting_source {
    pskv_source source;
    const lane *reader; /* that has it in its list, or NULL */
} waiting_source;

struct pskv_feeder {
    pskv_store *store;
    const pskv_checkpoint *checkpoint;
    pskv_path folder;
    lane *lanes;
    pskv_status status;
    pskv_error *error;
    size_t unanswered_bytes; /* of all partitions */
    uint32_t next_awaited;   /* the partition to wait for when that is too much */
    uint64_t evicted;
    waiting_source *sources;
    size_t num_sources, sources_capacity;
};

pskv_feeder *pskv_feeder_new(pskv_store *store, const pskv_checkpoint *checkpoint,
                             pskv_error *error)
{
    pskv_feeder *self = pskv_memory_new(1, sizeof *self);
    *self = (pskv_feeder){store, checkpoint, pskv_path_absolute(checkpoint->path.text),
                          pskv_memory_new(store->num_partitions, sizeof(lane)), .error = error};
    for (uint32_t partition = 0; partition < store->num_partitions; partition++)
        pskv_codec_write(&self->lanes[partition].loads, 0);
    return self;
}

/* Returns whether the partition did what it was asked. */
static bool await_answer(pskv_feeder *self, lane *out)
{
    pskv_checkpoint_op result = {0};
    pskv_error why;
    pskv_status status =
        pskv_coordinator_finish_op(self->store, out->unanswered, PSKV_OK, &result, NULL, &why);
    if (self->status == PSKV_OK && status != PSKV_OK && status != PSKV_ERR_SKIPPED) {
        self->status = status;
        *self->error = why;
    }
    self->evicted += status == PSKV_OK ? result.size : 0;
    self->unanswered_bytes -= out->unanswered_bytes;
    out->unanswered = NULL;
    out->unanswered_bytes = 0;
    return status == PSKV_OK;
}

/* Sends what the codec has to a partition that has answered all. */
static void send_output(pskv_feeder *self, lane *out, pskv_checkpoint_verb verb, pskv_codec *codec)
{
    pskv_slice payload = pskv_codec_output(codec);
    if (payload.size > 0 && self->status == PSKV_OK)
        out->unanswered = pskv_coordinator_start_op(self->store, (uint32_t)(out - self->lanes),
                                                    (pskv_checkpoint_op){.verb = verb}, payload);
    pskv_slice_drop(&payload);
}

static void send_loads(pskv_feeder *self, lane *out)
{
    await_answer(self, out);
    for (; self->unanswered_bytes > ALL_BUFFERS_BYTES; self->next_awaited++)
        await_answer(self, &self->lanes[self->next_awaited % self->store->num_partitions]);
    self->unanswered_bytes += out->unanswered_bytes = out->loads.offset;
    send_output(self, out, PSKV_OP_LOAD, &out->loads);
    pskv_codec_write(&out->loads, 0);
}

static lane *lane_of(const pskv_feeder *self, const pskv_key_spec *spec, uint32_t chunk)
{
    return &self->lanes[pskv_key_partition(spec, chunk, self->store->num_partitions)];
}

void pskv_feeder_add_load(pskv_feeder *self, const pskv_key_spec *spec, pskv_load *load)
{
    lane *out = lane_of(self, spec, load->chunk);
    load->key = spec->id;
    pskv_codec_load(&out->loads, load);
    size_t share = PSKV_MAX(ALL_BUFFERS_BYTES / self->store->num_partitions, LEAST_BUFFER_BYTES);
    if (out->loads.offset >= PSKV_MIN(share, MOST_BUFFER_BYTES))
        send_loads(self, out);
}

static void give(void *self, const pskv_key_spec *spec, pskv_load *load)
{
    pskv_feeder_add_load(self, spec, load);
}

static pskv_codec *list_of(pskv_feeder *self, lane *out)
{
    if (!out->list.output) {
        pskv_codec_write(&out->list, 0);
        pskv_codec_text(&out->list, self->folder.text, sizeof self->folder.text);
    }
    return &out->list;
}

/* Has all partitions read their lists at once, and notes which of them could. */
static void send_lists(pskv_feeder *self, pskv_checkpoint_verb verb)
{
    lane *end = self->lanes + self->store->num_partitions;
    for (lane *out = self->lanes; out < end; out++) {
        await_answer(self, out);
        if (out->list.output)
            send_output(self, out, verb, &out->list);
    }
    for (lane *out = self->lanes; out < end; out++) {
        out->has_read = await_answer(self, out);
        out->list = (pskv_codec){0};
    }
}

/* The partition that is to verify a file: the one that wrote it, if the job has as many. */
static lane *verifier_of(const pskv_feeder *self, uint32_t file)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    uint32_t part = file <= checkpoint->num_parts
                        ? file
                        : (file - checkpoint->num_parts - 1) % checkpoint->num_partitions;
    return checkpoint->files[file].digest.bytes < LARGE_BYTES
               ? NULL
               : &self->lanes[part % self->store->num_partitions];
}

void pskv_feeder_verify(pskv_feeder *self, const bool *wanted)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    for (uint32_t i = 0; i < checkpoint->num_files; i++) {
        pskv_saved_file file = checkpoint->files[i];
        if (wanted[i] && verifier_of(self, i))
            pskv_codec_saved_file(list_of(self, verifier_of(self, i)), NULL, &file);
    }
    send_lists(self, PSKV_OP_VERIFY);
    for (uint32_t i = 0; i < checkpoint->num_files && self->status == PSKV_OK; i++)
        if (wanted[i] && !(verifier_of(self, i) && verifier_of(self, i)->has_read))
            self->status = pskv_saved_file_verify(&checkpoint->files[i], self->error);
}

/* A source's loads mostly go to one partition, so several take turns, and partitions load at once.
 */
static void read_sources(pskv_feeder *self)
{
    pskv_loader *loaders = pskv_memory_new(LOADERS_AT_ONCE, sizeof *loaders);
    size_t next = 0, num_busy = 0;
    for (size_t turn = 0; self->status == PSKV_OK && (next < self->num_sources || num_busy > 0);
         turn++) {
        pskv_loader *loader = &loaders[turn % LOADERS_AT_ONCE];
        for (; !loader->give && next < self->num_sources; next++) {
            const waiting_source *each = &self->sources[next];
            if (!each->reader || !each->reader->has_read)
                *loader = (pskv_loader){each->source, give, .context = self};
            num_busy += loader->give != NULL;
        }
        pskv_error why;
        pskv_status status = loader->give ? pskv_loader_step(loader, &why) : PSKV_OK;
        if (status != PSKV_OK && self->status == PSKV_OK) {
            self->status = status;
            *self->error = why;
        }
        num_busy -= loader->is_done;
        if (loader->is_done)
            pskv_loader_clear(loader);
    }
    for (size_t i = 0; i < LOADERS_AT_ONCE; i++)
        pskv_loader_clear(&loaders[i]);
    free(loaders);
}

static void load_sources(pskv_feeder *self)
{
    send_lists(self, PSKV_OP_LOAD_FILES);
    read_sources(self);
    self->num_sources = 0;
}

static bool is_large(const pskv_source *source)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < source->num_pieces; i++)
        bytes += source->pieces[i].count *
                     pskv_saved_key_unit_bytes(&source->key.saved, PSKV_ARRAY_VALUE) +
                 source->pieces[i].num_candidates * sizeof(pskv_saved_candidate);
    return bytes >= LARGE_BYTES;
}

void pskv_feeder_add_source(pskv_feeder *self, const pskv_source *source)
{
    lane *reader = NULL;
    if (!self->checkpoint->is_export && !source->is_for_all_chunks && is_large(source) &&
        source->num_pieces < PSKV_MAX_PAYLOAD_BYTES / 4 / sizeof(pskv_saved_piece)) {
        reader = lane_of(self, &source->key.saved.spec, source->key.chunk);
        pskv_source_write(list_of(self, reader), source);
    }
    self->sources = pskv_memory_grow(self->sources, &self->sources_capacity, self->num_sources + 1,
                                     sizeof *self->sources);
    self->sources[self->num_sources++] = (waiting_source){*source, reader};
    if (self->num_sources >= MOST_WAITING_SOURCES + self->store->num_partitions ||
        (reader && reader->list.offset >= MOST_LIST_BYTES))
        load_sources(self);
}

uint64_t pskv_feeder_wait(pskv_feeder *self)
{
    load_sources(self);
    /* The first pass sends what is left, and the second waits for it. */
    for (uint32_t i = 0; i < 2 * self->store->num_partitions; i++)
        send_loads(self, &self->lanes[i % self->store->num_partitions]);
    uint64_t evicted = self->evicted;
    self->evicted = 0;
    return evicted;
}

pskv_status pskv_feeder_free(pskv_feeder *self)
{
    pskv_feeder_wait(self);
    pskv_status status = self->status;
    for (uint32_t partition = 0; partition < self->store->num_partitions; partition++)
        pskv_buffer_unref(self->lanes[partition].loads.output);
    free(self->lanes);
    free(self->sources);
    free(self);
    return status;
}
