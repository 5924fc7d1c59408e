#include "worker/lib/core/row_batch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/base/text.h"

/* The processor sees no pattern in rows that are scattered, unless they are long. */
#define ROWS_AHEAD 6
#define LONG_ROW_BYTES 1024

typedef struct chunk_rows {
    uint32_t first, count; /* of its records */
    uint32_t part;         /* the one that is being sent */
} chunk_rows;

struct pskv_row_batch {
    const uint64_t *ids; /* the caller's, until the batch is loaded */
    size_t count;
    pskv_buffer *records; /* by chunk; for a pull, ids alone */
    size_t record_bytes;
    uint32_t num_parts;
    uint32_t *record_of; /* for each of the caller's ids */
    uint32_t *first_use; /* for each record, the caller's first row with its id */
    bool has_repeats;
    chunk_rows chunks[];
};

pskv_row_batch *pskv_row_batch_new(const pskv_op *op, const uint64_t *ids, size_t count)
{
    const pskv_key_spec *spec = &op->key->spec;
    pskv_row_batch *row_batch =
        pskv_memory_new(1, sizeof *row_batch + spec->num_chunks * sizeof(chunk_rows));
    row_batch->ids = ids;
    row_batch->count = count;
    row_batch->record_bytes =
        op->flags & PSKV_PIECE_PULL ? sizeof *ids : pskv_key_record_bytes(spec);
    row_batch->num_parts = 1;
    return row_batch;
}

void pskv_row_batch_free(pskv_row_batch *row_batch)
{
    if (!row_batch)
        return;
    pskv_buffer_unref(row_batch->records);
    free(row_batch->record_of);
    free(row_batch->first_use);
    free(row_batch);
}

uint64_t pskv_row_batch_bytes(const pskv_row_batch *row_batch)
{
    return row_batch->count *
           (row_batch->record_bytes + sizeof *row_batch->record_of + sizeof *row_batch->first_use);
}

pskv_status pskv_row_batch_check_ids(const pskv_key_spec *spec, const uint64_t *ids, size_t count,
                                     pskv_error *error)
{
    for (size_t i = 0; spec->rows && i < count; i++) {
        uint64_t id = ids ? ids[i] : i;
        if (id >= spec->rows)
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "table %s has %" PRIu64 " rows, but id %" PRIu64
                             " (at position %zu) lies past them",
                             pskv_quote(spec->name).text, spec->rows, id, i);
    }
    return PSKV_OK;
}

/* Leaves in `places` the record that each distinct id gets. */
static void deal(pskv_row_batch *row_batch, const pskv_key_spec *spec, const pskv_id_set *distinct,
                 uint32_t *places)
{
    for (uint32_t i = 0; i < distinct->count; i++) {
        places[i] = pskv_key_chunk_of_row(spec, distinct->ids[i]);
        row_batch->chunks[places[i]].count++;
    }
    uint32_t first = 0;
    for (chunk_rows *each = row_batch->chunks; each < row_batch->chunks + spec->num_chunks;
         each++) {
        uint32_t parts = (each->count + spec->chunk_elements - 1) / spec->chunk_elements;
        row_batch->num_parts = PSKV_MAX(row_batch->num_parts, parts);
        each->first = first;
        first += each->count;
        each->count = 0;
    }
    for (uint32_t i = 0; i < distinct->count; i++) {
        chunk_rows *own = &row_batch->chunks[places[i]];
        places[i] = own->first + own->count++;
    }
}

/* Gradients of a repeated id are summed in the caller's order. */
static void pack(const pskv_op *op, const pskv_id_set *distinct, const uint32_t *places)
{
    pskv_row_batch *row_batch = op->row_batch;
    const pskv_key_spec *spec = &op->key->spec;
    size_t row_bytes = row_batch->record_bytes - sizeof(uint64_t);
    for (uint32_t i = 0, seen = 0; i < row_batch->count; i++) {
        uint32_t number = row_batch->record_of[i], place = places[number];
        uint8_t *record = row_batch->records->data + place * row_batch->record_bytes;
        uint8_t *row = record + sizeof(uint64_t);
        row_batch->record_of[i] = place;
        if (number == seen) {
            seen++;
            row_batch->first_use[place] = i;
            memcpy(record, &distinct->ids[number], sizeof(uint64_t));
            if (row_bytes > 0)
                memcpy(row, op->value + i * row_bytes, row_bytes);
        } else if (row_bytes > 0) {
            pskv_kernels_combine(op->call->kernels, spec->dtype, row, 1, row, 1,
                                 op->value + i * row_bytes, spec->count);
        }
    }
}

static bool make_batch(pskv_op *op, pskv_id_set *distinct, uint32_t *places)
{
    pskv_row_batch *row_batch = op->row_batch;
    row_batch->record_of = malloc((row_batch->count + 1) * sizeof *row_batch->record_of);
    row_batch->first_use = malloc((row_batch->count + 1) * sizeof *row_batch->first_use);
    if (!row_batch->record_of || !row_batch->first_use)
        return false;
    for (size_t i = 0; i < row_batch->count; i++)
        row_batch->record_of[i] = pskv_id_set_add(distinct, row_batch->ids ? row_batch->ids[i] : i);
    row_batch->has_repeats = distinct->count < row_batch->count;
    row_batch->records = pskv_buffer_new(distinct->count * row_batch->record_bytes);
    if (!row_batch->records)
        return false;
    deal(row_batch, &op->key->spec, distinct, places);
    pack(op, distinct, places);
    return true;
}

pskv_status pskv_row_batch_load(pskv_op *op, pskv_error *error)
{
    pskv_row_batch *row_batch = op->row_batch;
    const pskv_key_spec *spec = &op->key->spec;
    if (pskv_row_batch_check_ids(spec, row_batch->ids, row_batch->count, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if ((op->flags & PSKV_PIECE_NONFINITE) || op->call->weight == 0)
        return PSKV_OK; /* its pieces are empty */
    pskv_id_set distinct;
    uint32_t *places = malloc((row_batch->count + 1) * sizeof *places);
    bool made = pskv_id_set_init(&distinct, row_batch->count) && places &&
                make_batch(op, &distinct, places);
    pskv_id_set_clear(&distinct);
    free(places);
    if (!made)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to pack %zu rows of table %s",
                         row_batch->count, pskv_quote(spec->name).text);
    return PSKV_OK;
}

uint32_t pskv_row_batch_num_parts(const pskv_op *op)
{
    return op->row_batch->num_parts;
}

pskv_row_part pskv_row_batch_part(const pskv_op *op, uint32_t chunk)
{
    const pskv_row_batch *row_batch = op->row_batch;
    const chunk_rows *own = &row_batch->chunks[chunk];
    uint32_t most = op->key->spec.chunk_elements, done = own->part * most;
    pskv_row_part part = {
        .number = own->part,
        .first = own->first + done,
        .count = PSKV_MIN(own->count - done, most),
        .is_last = own->count - done <= most,
    };
    if (part.count > 0)
        part.bytes = (pskv_slice){row_batch->records,
                                  row_batch->records->data + part.first * row_batch->record_bytes,
                                  part.count * row_batch->record_bytes};
    return part;
}

bool pskv_row_batch_take_answer(pskv_op *op, uint32_t chunk, const uint8_t *rows)
{
    pskv_row_batch *row_batch = op->row_batch;
    pskv_row_part part = pskv_row_batch_part(op, chunk);
    size_t row_bytes = pskv_key_row_bytes(&op->key->spec);
    const uint32_t *uses = rows ? row_batch->first_use + part.first : NULL;
    for (size_t i = 0; rows && i < part.count; i++) {
        if (i + ROWS_AHEAD < part.count && row_bytes <= LONG_ROW_BYTES) {
            pskv_memory_prefetch((uint8_t *)op->out + uses[i + ROWS_AHEAD] * row_bytes, row_bytes);
            pskv_memory_prefetch(rows + (i + ROWS_AHEAD) * row_bytes, row_bytes);
        }
        memcpy((uint8_t *)op->out + uses[i] * row_bytes, rows + i * row_bytes, row_bytes);
    }
    row_batch->chunks[chunk].part += !part.is_last;
    return part.is_last;
}

void pskv_row_batch_finish(const pskv_op *op)
{
    const pskv_row_batch *row_batch = op->row_batch;
    size_t row_bytes = pskv_key_row_bytes(&op->key->spec);
    uint8_t *out = op->out;
    for (size_t i = 0;
         (op->flags & PSKV_PIECE_PULL) && row_batch->has_repeats && i < row_batch->count; i++) {
        size_t source = row_batch->first_use[row_batch->record_of[i]];
        if (source != i)
            memcpy(out + i * row_bytes, out + source * row_bytes, row_bytes);
    }
}

void pskv_row_batch_rewind(pskv_op *op)
{
    for (uint32_t chunk = 0; chunk < op->key->spec.num_chunks; chunk++)
        op->row_batch->chunks[chunk].part = 0;
}
