#include "worker/lib/checkpoint/loader.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/load.h"
#include "worker/lib/checkpoint/coordinator.h"

/* The most that is read at once, or that waits to be sent to one partition. Any row fits. */
#define BLOCK_BYTES PSKV_MAX_ROW_BYTES
/* The partitions share this much for loads that wait to be sent, and as much for unanswered ones.
 * But a message that is smaller than the least is not worth its cost. */
#define ALL_BUFFERS_BYTES (8 * BLOCK_BYTES)
#define LEAST_BUFFER_BYTES (BLOCK_BYTES / 64)
#define MAX_ROWS_AT_ONCE 16384

typedef struct load_buffer {
    pskv_codec codec;
    pskv_call *unanswered;
    size_t unanswered_bytes;
} load_buffer;

typedef struct loader {
    pskv_store *store;
    const pskv_checkpoint *checkpoint;
    load_buffer *buffers;
    pskv_status status; /* after a failure, nothing more is read or sent */
    pskv_error *error;
    size_t unanswered_bytes; /* of all partitions */
    uint32_t next_awaited;   /* the partition to wait for when that is too much */
} loader;

static void await_answer(loader *self, uint32_t partition)
{
    load_buffer *out = &self->buffers[partition];
    self->status = pskv_coordinator_finish_op(self->store, out->unanswered, self->status, NULL,
                                              NULL, self->error);
    out->unanswered = NULL;
    self->unanswered_bytes -= out->unanswered_bytes;
    out->unanswered_bytes = 0;
}

static void flush(loader *self, uint32_t partition)
{
    load_buffer *out = &self->buffers[partition];
    await_answer(self, partition);
    for (; self->unanswered_bytes > ALL_BUFFERS_BYTES; self->next_awaited++)
        await_answer(self, self->next_awaited % self->store->num_partitions);
    pskv_slice loads = pskv_codec_output(&out->codec);
    out->unanswered_bytes = loads.size;
    self->unanswered_bytes += loads.size;
    if (loads.size > 0 && self->status == PSKV_OK)
        out->unanswered = pskv_coordinator_start_op(
            self->store, partition, (pskv_checkpoint_op){.verb = PSKV_OP_LOAD}, loads);
    pskv_slice_drop(&loads);
    pskv_codec_write(&out->codec, 0);
}

static void send_load(loader *self, const pskv_key_spec *spec, pskv_load *load)
{
    uint32_t partition = pskv_key_partition(spec, load->chunk, self->store->num_partitions);
    load->key = spec->id;
    pskv_codec_load(&self->buffers[partition].codec, load);
    size_t share = PSKV_MAX(ALL_BUFFERS_BYTES / self->store->num_partitions, LEAST_BUFFER_BYTES);
    if (self->buffers[partition].codec.offset >= PSKV_MIN(share, BLOCK_BYTES))
        flush(self, partition);
}

static void read_array(loader *self, const pskv_saved_piece *piece, pskv_array array,
                       uint64_t first, size_t count, void *data)
{
    if (self->status == PSKV_OK)
        self->status =
            pskv_checkpoint_read(self->checkpoint, piece, array, first, count, data, self->error);
}

static void send_elements(loader *self, const pskv_saved_piece *piece, const pskv_key_spec *spec,
                          pskv_array array, uint8_t *block)
{
    size_t unit_bytes = pskv_saved_key_unit_bytes(&self->checkpoint->keys[piece->key], array);
    for (uint64_t done = 0, count; done < piece->count && self->status == PSKV_OK; done += count) {
        uint32_t chunk = (uint32_t)((piece->first + done) / spec->chunk_elements);
        uint64_t within = piece->first + done - pskv_key_chunk_start(spec, chunk);
        count = PSKV_MIN(PSKV_MIN(piece->count - done, spec->chunk_elements - within),
                         BLOCK_BYTES / unit_bytes);
        read_array(self, piece, array, done, count, block);
        send_load(self, spec,
                  &(pskv_load){PSKV_LOAD_ELEMENTS, .chunk = chunk, .array = array,
                               .offset = within * unit_bytes, .data = block,
                               .size = count * unit_bytes});
    }
}

/* Turns the arrays of `count` rows into a record for each, in order of their chunks, and sends
 * those. */
static void send_some_rows(loader *self, const pskv_saved_piece *piece, const pskv_key_spec *spec,
                           uint64_t first, size_t count, size_t record_bytes, uint8_t *block)
{
    const pskv_saved_key *key = &self->checkpoint->keys[piece->key];
    uint64_t *ids = pskv_memory_new(count, sizeof *ids);
    size_t *ends = pskv_memory_new(spec->num_chunks + 1, sizeof *ends);
    size_t *places = pskv_memory_new(count, sizeof *places);
    uint8_t *records = pskv_memory_new(count, record_bytes);
    read_array(self, piece, PSKV_ARRAY_IDS, first, count, ids);
    for (size_t i = 0; i < count; i++)
        ends[pskv_key_chunk_of_row(spec, ids[i]) + 1]++;
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++)
        ends[chunk + 1] += ends[chunk];
    for (size_t i = 0; i < count; i++) {
        places[i] = ends[pskv_key_chunk_of_row(spec, ids[i])]++ * record_bytes;
        memcpy(records + places[i], &ids[i], sizeof *ids);
    }
    size_t offset = sizeof *ids;
    for (pskv_array array = 0; array < PSKV_ARRAY_IDS; array++) {
        size_t unit_bytes =
            pskv_saved_key_has(key, array) ? pskv_saved_key_unit_bytes(key, array) : 0;
        read_array(self, piece, array, first, unit_bytes ? count : 0, block);
        for (size_t i = 0; i < count; i++)
            memcpy(records + places[i] + offset, block + i * unit_bytes, unit_bytes);
        offset += unit_bytes;
    }
    for (size_t chunk = 0, start = 0; chunk < spec->num_chunks; start = ends[chunk++])
        if (ends[chunk] > start)
            send_load(self, spec,
                      &(pskv_load){PSKV_LOAD_ROWS, .chunk = (uint32_t)chunk,
                                   .data = records + start * record_bytes,
                                   .size = (ends[chunk] - start) * record_bytes});
    free(ids);
    free(ends);
    free(places);
    free(records);
}

/* A piece's rows mostly go to one partition, so the pieces take turns, and partitions load at once.
 */
static void send_table(loader *self, size_t key, const pskv_key_spec *spec, uint8_t *block)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    const pskv_saved_key *saved = &checkpoint->keys[key];
    size_t record_bytes = 0;
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
        record_bytes +=
            pskv_saved_key_has(saved, array) ? pskv_saved_key_unit_bytes(saved, array) : 0;
    if (record_bytes == 0)
        return;
    size_t at_once = PSKV_MAX(1, PSKV_MIN(BLOCK_BYTES / record_bytes, MAX_ROWS_AT_ONCE));
    for (uint64_t first = 0, most = 1; first < most; first += at_once) {
        for (size_t i = checkpoint->first_pieces[key];
             i < checkpoint->first_pieces[key + 1] && self->status == PSKV_OK; i++) {
            const pskv_saved_piece *piece = &checkpoint->pieces[i];
            most = PSKV_MAX(most, piece->count);
            if (first < piece->count)
                send_some_rows(self, piece, spec, first, PSKV_MIN(at_once, piece->count - first),
                               record_bytes, block);
        }
    }
}

static void send_dense(loader *self, size_t key, const pskv_key_spec *spec, uint8_t *block)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1]; i++)
        for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
            if (pskv_saved_key_has(&checkpoint->keys[key], array))
                send_elements(self, &checkpoint->pieces[i], spec, array, block);
}

pskv_status pskv_loader_run(pskv_store *store, const pskv_checkpoint *checkpoint,
                            const pskv_key_spec *const *placed, pskv_error *error)
{
    loader self = {store, checkpoint, pskv_memory_new(store->num_partitions, sizeof(load_buffer)),
                   PSKV_OK, .error = error};
    uint8_t *block = pskv_memory_new(BLOCK_BYTES, 1);
    /* Every partition must count the restore, for observers, even if it gets no key. */
    for (uint32_t partition = 0; partition < store->num_partitions; partition++) {
        pskv_codec_write(&self.buffers[partition].codec, 0);
        self.buffers[partition].unanswered = pskv_coordinator_start_op(
            store, partition, (pskv_checkpoint_op){.verb = PSKV_OP_LOAD}, (pskv_slice){0});
    }
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        const pskv_key_spec *saved = &checkpoint->keys[i].spec;
        if (!placed[i])
            continue;
        pskv_load load = {PSKV_LOAD_KEY, .saved = checkpoint->keys[i],
                          .has_grown =
                              placed[i]->rows != saved->rows || placed[i]->count != saved->count,
                          .saved_rows = saved->rows};
        load.saved.spec = *placed[i];
        load.saved.spec.optimizer = saved->optimizer;
        for (; load.chunk < placed[i]->spread; load.chunk++)
            send_load(&self, placed[i], &load);
    }
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        if (placed[i] && placed[i]->table)
            send_table(&self, i, placed[i], block);
        else if (placed[i])
            send_dense(&self, i, placed[i], block);
    }
    /* The first pass sends what is left, and the second waits for it. */
    for (uint32_t i = 0; i < 2 * store->num_partitions; i++)
        flush(&self, i % store->num_partitions);
    for (uint32_t partition = 0; partition < store->num_partitions; partition++)
        pskv_buffer_unref(self.buffers[partition].codec.output);
    free(self.buffers);
    free(block);
    return pskv_coordinator_end(store, self.status, error);
}
