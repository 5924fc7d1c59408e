#include "worker/lib/checkpoint/loader.h"

#include <inttypes.h>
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
    uint64_t evicted;        /* rows, as the answers so far have told */
    uint32_t next_awaited;   /* the partition to wait for when that is too much */
} loader;

static void await_answer(loader *self, uint32_t partition)
{
    load_buffer *out = &self->buffers[partition];
    pskv_checkpoint_op result = {0};
    self->status = pskv_coordinator_finish_op(self->store, out->unanswered, self->status, &result,
                                              NULL, self->error);
    self->evicted += result.size;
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

static void finish_all(loader *self)
{
    /* The first pass sends what is left, and the second waits for it. */
    for (uint32_t i = 0; i < 2 * self->store->num_partitions; i++)
        flush(self, i % self->store->num_partitions);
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

/* Sends each of `count` records, which start with their ids, to its chunk. */
static void send_records(loader *self, const pskv_key_spec *spec, pskv_load_kind kind,
                         const uint8_t *records, size_t count, size_t record_bytes)
{
    pskv_id_layout layout = {sizeof(uint64_t), record_bytes};
    size_t *ends = pskv_memory_new(spec->num_chunks + 1, sizeof *ends);
    uint8_t *sorted = pskv_memory_must_have(malloc(count * record_bytes));
    for (size_t i = 0; i < count; i++)
        ends[pskv_key_chunk_of_row(spec, pskv_id_at(records, layout, i)) + 1]++;
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++)
        ends[chunk + 1] += ends[chunk];
    for (size_t i = 0; i < count; i++) {
        size_t place = ends[pskv_key_chunk_of_row(spec, pskv_id_at(records, layout, i))]++;
        memcpy(sorted + place * record_bytes, records + i * record_bytes, record_bytes);
    }
    for (size_t chunk = 0, start = 0; chunk < spec->num_chunks; start = ends[chunk++])
        if (ends[chunk] > start)
            send_load(self, spec,
                      &(pskv_load){kind, .chunk = (uint32_t)chunk,
                                   .data = sorted + start * record_bytes,
                                   .size = (ends[chunk] - start) * record_bytes});
    free(ends);
    free(sorted);
}

/* The arrays of a row's record, in order. A table with no ttl has no ages, which are then 0. */
static const pskv_array row_arrays[] = {PSKV_ARRAY_IDS,      PSKV_ARRAY_VALUE,    PSKV_ARRAY_SLOT,
                                        PSKV_ARRAY_SLOT + 1, PSKV_ARRAY_SLOT + 2, PSKV_ARRAY_USES,
                                        PSKV_ARRAY_AGES};

static size_t bytes_in_record(const pskv_saved_key *key, pskv_array array)
{
    bool is_sent = pskv_saved_key_has(key, array) || array == PSKV_ARRAY_AGES;
    return is_sent ? pskv_saved_key_unit_bytes(key, array) : 0;
}

static void send_some_rows(loader *self, const pskv_saved_piece *piece, const pskv_key_spec *spec,
                           uint64_t first, size_t count, size_t record_bytes, uint8_t *block)
{
    const pskv_saved_key *key = &self->checkpoint->keys[piece->key];
    uint8_t *records = pskv_memory_new(count, record_bytes), *field = records;
    for (const pskv_array *array = row_arrays; array < row_arrays + PSKV_COUNT(row_arrays);
         array++) {
        size_t bytes = bytes_in_record(key, *array),
               some = pskv_saved_key_has(key, *array) ? count : 0;
        read_array(self, piece, *array, first, some, block);
        for (size_t i = 0; i < some; i++)
            memcpy(field + i * record_bytes, block + i * bytes, bytes);
        field += bytes;
    }
    send_records(self, spec, PSKV_LOAD_ROWS, records, count, record_bytes);
    free(records);
}

/* A piece's rows mostly go to one partition, so the pieces take turns, and partitions load at once.
 */
static void send_pieces(loader *self, size_t key, const pskv_key_spec *spec, pskv_load_kind kind,
                        uint8_t *block)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    size_t record_bytes = kind == PSKV_LOAD_ROWS ? 0 : sizeof(pskv_saved_candidate);
    for (size_t i = 0; kind == PSKV_LOAD_ROWS && i < PSKV_COUNT(row_arrays); i++)
        record_bytes += bytes_in_record(&checkpoint->keys[key], row_arrays[i]);
    size_t at_once =
        PSKV_MAX(1, PSKV_MIN(BLOCK_BYTES / PSKV_MAX(1, record_bytes), MAX_ROWS_AT_ONCE));
    for (uint64_t first = 0, most = 1; first < most; first += at_once) {
        for (size_t i = checkpoint->first_pieces[key];
             i < checkpoint->first_pieces[key + 1] && self->status == PSKV_OK; i++) {
            const pskv_saved_piece *piece = &checkpoint->pieces[i];
            uint64_t all = kind == PSKV_LOAD_ROWS ? piece->count : piece->num_candidates;
            size_t count = first < all ? PSKV_MIN(at_once, all - first) : 0;
            most = PSKV_MAX(most, all);
            if (count > 0 && kind == PSKV_LOAD_ROWS) {
                send_some_rows(self, piece, spec, first, count, record_bytes, block);
            } else if (count > 0) {
                read_array(self, piece, PSKV_ARRAY_CANDIDATES, first, count, block);
                send_records(self, spec, kind, block, count, record_bytes);
            }
        }
    }
}

static void send_table(loader *self, size_t key, const pskv_key_spec *spec, uint8_t *block)
{
    send_pieces(self, key, spec, PSKV_LOAD_ROWS, block);
    if (spec->min_count > 1)
        send_pieces(self, key, spec, PSKV_LOAD_CANDIDATES, block);
    if (spec->max_bytes == 0)
        return;
    finish_all(self);
    if (self->evicted > 0 && self->status == PSKV_OK)
        pskv_log_write(&self->store->log, PSKV_LOG_WARNING,
                       "table %s: its max_bytes of %s has no room for all %" PRIu64
                       " rows in %s, so the %" PRIu64 " least used were evicted",
                       pskv_quote(spec->name).text, pskv_phrase_bytes(spec->max_bytes).text,
                       pskv_checkpoint_count(self->checkpoint, key), self->checkpoint->path.text,
                       self->evicted);
    self->evicted = 0;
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
        if (saved->table && self.status == PSKV_OK)
            self.status =
                pskv_checkpoint_table_counts(checkpoint, i, &(uint64_t){0}, &load.dropped, error);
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
    finish_all(&self);
    for (uint32_t partition = 0; partition < store->num_partitions; partition++)
        pskv_buffer_unref(self.buffers[partition].codec.output);
    free(self.buffers);
    free(block);
    return pskv_coordinator_end(store, self.status, error);
}
