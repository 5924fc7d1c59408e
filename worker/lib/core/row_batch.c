#include "worker/lib/core/row_batch.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define PULL_FLAGS (PSKV_PIECE_PULL | PSKV_PIECE_PEEK)

pskv_row_batch *pskv_row_batch_new(const pskv_key_spec *spec)
{
    pskv_row_batch *row_batch =
        pskv_memory_new(1, sizeof *row_batch + spec->num_chunks * sizeof(pskv_row_part));
    row_batch->num_chunks = spec->num_chunks;
    return row_batch;
}

void pskv_row_batch_free(pskv_row_batch *row_batch)
{
    if (!row_batch)
        return;
    pskv_gradient_free(row_batch->gradient);
    pskv_lookup_free(row_batch->lookup);
    free(row_batch->first_use);
    for (uint32_t chunk = 0; row_batch->answers && chunk < row_batch->num_chunks; chunk++)
        pskv_slice_drop(&row_batch->answers[chunk]);
    free(row_batch->answers);
    free(row_batch);
}

/* The caller's 16-bit values are summed as float32 too. Sets `*widened`, which the caller frees. */
static pskv_status find_source(const pskv_op *op, pskv_bag_source *source, void **widened,
                               pskv_error *error)
{
    const pskv_row_batch *own = op->row_batch;
    size_t row_bytes = pskv_key_wide_row_bytes(&op->key->spec);
    if ((op->flags & PSKV_PIECE_NONFINITE) || op->call->weight == 0 || !op->value)
        return PSKV_OK;
    *source = (pskv_bag_source){op->value, row_bytes, 1};
    if (own->dtype == pskv_dtype_wide(own->dtype))
        return PSKV_OK;
    if (!(source->values = *widened = malloc(own->num_ids * row_bytes + 1)))
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to push %zu rows", own->num_ids);
    pskv_kernels_widen(op->call->kernels, own->dtype, *widened, op->value,
                       own->num_ids * op->key->spec.count);
    return PSKV_OK;
}

static pskv_status load_pushes(pskv_call *call, const pskv_lookup *lookup, pskv_error *error)
{
    pskv_bag_source *sources = pskv_memory_new(call->num_ops, sizeof *sources);
    pskv_gradient **made = pskv_memory_new(call->num_ops, sizeof(pskv_gradient *));
    void **widened = pskv_memory_new(call->num_ops, sizeof(void *));
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < call->num_ops && status == PSKV_OK; i++)
        status = find_source(&call->ops[i], &sources[i], &widened[i], error);
    if (status == PSKV_OK)
        status =
            pskv_gradients_new(lookup, sources, call->ops->flags & PSKV_PIECE_PUSH, made, error);
    for (size_t i = 0; i < call->num_ops; i++) {
        call->ops[i].row_batch->gradient = made[i];
        free(widened[i]);
    }
    free((void *)widened);
    free((void *)made);
    free(sources);
    return status;
}

/* The lookup's ids are sent where they lie. */
static void load_deletion(const pskv_op *op, const pskv_lookup *lookup)
{
    const pskv_lookup_table *table = lookup->tables;
    size_t id_bytes = pskv_key_id_bytes(table->spec);
    pskv_gradient *ids = op->row_batch->gradient =
        pskv_gradient_new(table->spec, &lookup->context, id_bytes);
    ids->buffer = pskv_buffer_ref(lookup->numbers);
    for (uint32_t chunk = 0; chunk < table->num_chunks; chunk++)
        ids->chunks[chunk] = (pskv_chunk_records){table->ids + table->starts[chunk] * id_bytes,
                                                  table->starts[chunk + 1] - table->starts[chunk]};
}

static pskv_status load_pulls(pskv_call *call, pskv_lookup *lookup, pskv_error *error)
{
    for (size_t i = 0; i < call->num_ops; i++) {
        pskv_row_batch *own = call->ops[i].row_batch;
        const pskv_lookup_feature *feature = &lookup->features[i];
        own->lookup = pskv_lookup_ref(lookup);
        own->table = feature->table;
        own->first_use = malloc((own->table->count + 1) * sizeof *own->first_use);
        if (!own->first_use)
            return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to pull %u rows",
                             feature->bags.count);
        for (uint32_t use = feature->bags.count; use-- > 0;)
            own->first_use[feature->bags.places[use]] = use;
    }
    return PSKV_OK;
}

pskv_status pskv_row_batches_load(pskv_call *call, pskv_error *error)
{
    pskv_id_list *lists = pskv_memory_new(call->num_ops, sizeof *lists);
    for (size_t i = 0; i < call->num_ops; i++) {
        const pskv_row_batch *own = call->ops[i].row_batch;
        lists[i] = (pskv_id_list){&call->ops[i].key->spec, i, own->ids, PSKV_ARRAY_OF_IDS,
                                  .count = own->num_ids};
    }
    pskv_lookup *lookup = NULL;
    pskv_status status = pskv_lookup_new(&call->rows, lists, call->num_ops, &lookup, error);
    free(lists);
    const pskv_op *op = status == PSKV_OK && call->num_ops > 0 ? call->ops : NULL;
    if (op && op->flags == PSKV_PIECE_COMMAND && op->row_batch->command == PSKV_COMMAND_DELETE)
        load_deletion(op, lookup);
    else if (op)
        status = (op->flags & PSKV_PIECE_PULL ? load_pulls(call, lookup, error)
                                              : load_pushes(call, lookup, error));
    pskv_lookup_free(lookup);
    return status;
}

static uint32_t count_parts(uint32_t count, uint32_t most)
{
    return count <= most ? count > 0 : (count - 1) / most + 1;
}

/* Sets the chunk's part, and returns how many it has. */
static uint32_t set_part(const pskv_op *op, uint32_t chunk, uint32_t number)
{
    pskv_row_batch *own = op->row_batch;
    const pskv_key_spec *spec = &op->key->spec;
    pskv_chunk_records records =
        own->gradient ? own->gradient->chunks[chunk] : (pskv_chunk_records){0};
    uint32_t first_place = own->table ? own->table->starts[chunk] : 0;
    uint32_t num_places = own->table ? own->table->starts[chunk + 1] - first_place : 0;
    uint32_t most_records = spec->chunk_elements;
    uint32_t most_places =
        PSKV_MIN(most_records, (uint32_t)(PSKV_MAX_QUERY_BYTES / pskv_key_id_bytes(spec)));
    /* A command on no rows still waits for its turn. */
    bool needs_piece = (op->flags & (PSKV_PIECE_PUSH | PSKV_PIECE_INIT)) ||
                       (op->flags == PSKV_PIECE_COMMAND && pskv_command_writes(own->command) &&
                        own->num_ids == 0 && chunk == 0);
    uint32_t pushes = PSKV_MAX(needs_piece, count_parts(records.count, most_records));
    /* Even a pull of no rows waits for its turn, and for the bound on staleness. */
    uint32_t pulls =
        own->table && own->table->count == 0 ? chunk == 0 : count_parts(num_places, most_places);
    uint32_t first_pull = pushes - (pushes > 0), count = PSKV_MAX(pushes, first_pull + pulls);

    pskv_row_part *part = &own->parts[chunk];
    *part = (pskv_row_part){number, .is_last = number + 1 >= count};
    if (number < pushes) {
        size_t record_bytes = own->gradient ? own->gradient->record_bytes : 0,
               done = (size_t)number * most_records;
        bool has_more = number + 1 < pushes && (op->flags & PSKV_PIECE_PUSH);
        part->flags = (op->flags & ~PULL_FLAGS) | (has_more ? PSKV_PIECE_MORE : 0);
        part->num_records = (uint32_t)PSKV_MIN(records.count - done, most_records);
        if (own->gradient && part->num_records > 0)
            part->records = (pskv_slice){own->gradient->buffer, records.data + done * record_bytes,
                                         part->num_records * record_bytes};
    }
    if (number >= first_pull && number < first_pull + pulls) {
        uint32_t done = (number - first_pull) * most_places;
        part->flags |= op->flags & PULL_FLAGS;
        part->first_place = first_place + done;
        part->num_places = PSKV_MIN(num_places - done, most_places);
    }
    return count;
}

void pskv_row_batch_rewind(pskv_op *op)
{
    for (uint32_t chunk = 0; chunk < op->key->spec.num_chunks; chunk++) {
        uint32_t count = set_part(op, chunk, 0);
        op->row_batch->num_parts = PSKV_MAX(op->row_batch->num_parts, count);
    }
}

pskv_slice pskv_row_batch_query(const pskv_row_batch *row_batch, const pskv_row_part *part)
{
    if (part->num_places == 0)
        return (pskv_slice){0};
    size_t id_bytes = pskv_key_id_bytes(row_batch->table->spec);
    return (pskv_slice){NULL, row_batch->table->ids + part->first_place * id_bytes,
                        part->num_places * id_bytes};
}

pskv_slice pskv_row_batch_room(const pskv_op *op, const pskv_row_part *part)
{
    const pskv_row_batch *own = op->row_batch;
    size_t row_bytes = pskv_key_row_bytes(&op->key->spec);
    if (own->first_use || part->num_places == 0)
        return (pskv_slice){0};
    return (pskv_slice){own->lookup->room, own->table->room + part->first_place * row_bytes,
                        part->num_places * row_bytes};
}

/* Within `out`. */
static void copy_rows(const pskv_op *op, const pskv_row_term *terms, size_t count)
{
    pskv_kernels_copy_rows(op->call->kernels, op->row_batch->dtype, terms, count,
                           op->key->spec.count);
}

static size_t out_row_bytes(const pskv_op *op)
{
    return op->key->spec.count * pskv_dtype_size(op->row_batch->dtype);
}

static void take_into_lookup(const pskv_op *op, uint32_t chunk, pskv_slice room, pskv_slice rows)
{
    const pskv_lookup_table *table = op->row_batch->table;
    const pskv_row_part *part = &op->row_batch->parts[chunk];
    uint32_t num_places = table->starts[chunk + 1] - table->starts[chunk];
    bool can_stay = rows.owner && !rows.owner->transient && part->num_places == num_places;
    if (rows.owner && !can_stay)
        pskv_kernels_copy(op->call->kernels, (void *)room.data, rows.data, room.size);
    pskv_lookup_keep_rows(table, chunk, can_stay ? rows : (pskv_slice){0});
}

static void take_into_out(const pskv_op *op, const pskv_row_part *part, const uint8_t *rows)
{
    const pskv_key_spec *spec = &op->key->spec;
    size_t row_bytes = pskv_key_row_bytes(spec), out_bytes = out_row_bytes(op);
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    for (size_t done = 0, count; done < part->num_places; done += count) {
        count = PSKV_MIN(part->num_places - done, PSKV_ROWS_AT_ONCE);
        const uint32_t *uses = op->row_batch->first_use + part->first_place + done;
        for (size_t i = 0; i < count; i++)
            terms[i] = (pskv_row_term){(uint8_t *)op->out + uses[i] * out_bytes,
                                       .row = rows + (done + i) * row_bytes};
        if (op->row_batch->dtype == spec->dtype)
            copy_rows(op, terms, count);
        else
            pskv_kernels_widen_rows(op->call->kernels, spec->dtype, terms, count, spec->count);
    }
}

bool pskv_row_batch_take_answer(pskv_op *op, uint32_t chunk, pskv_slice rows)
{
    const pskv_row_batch *own = op->row_batch;
    pskv_row_part part = own->parts[chunk];
    pskv_slice room = pskv_row_batch_room(op, &part);
    if (room.size > 0)
        take_into_lookup(op, chunk, room, rows);
    if (own->first_use)
        take_into_out(op, &part, rows.data);
    if (own->answers && rows.size > 0) {
        pskv_slice_drop(&own->answers[chunk]);
        own->answers[chunk] =
            pskv_slice_of(pskv_memory_must_have(pskv_buffer_copy(rows.data, rows.size)));
    }
    if (!part.is_last)
        set_part(op, chunk, part.number + 1);
    return part.is_last;
}

/* Each later use of an id gets a copy of its first. */
static void copy_repeats(const pskv_op *op)
{
    const pskv_row_batch *own = op->row_batch;
    const pskv_lookup_feature *feature = own->table->features;
    size_t row_bytes = out_row_bytes(op), count = 0;
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    uint8_t *out = op->out;
    for (size_t i = 0; i < feature->bags.count; i++) {
        size_t first = own->first_use[feature->bags.places[i]];
        terms[count] = (pskv_row_term){out + i * row_bytes, .row = out + first * row_bytes};
        count += first != i;
        if (count == PSKV_ROWS_AT_ONCE || i + 1 == feature->bags.count) {
            copy_rows(op, terms, count);
            count = 0;
        }
    }
}

void pskv_row_batch_finish(const pskv_op *op)
{
    const pskv_row_batch *own = op->row_batch;
    if (own->first_use && own->table->count < own->table->features->bags.count)
        copy_repeats(op);
    if (own->lookup)
        own->lookup->num_owed--;
}
