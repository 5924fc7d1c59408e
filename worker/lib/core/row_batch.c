/* Requests on tables. The caller's ids are made distinct, dealt to the table's chunks and packed,
 * so the caller's arrays are read only while the call starts. A chunk with many rows takes them in
 * parts, one after another; every chunk gets a piece of every push, so that its round can end. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/lib/core/state.h"

/* The processor sees no pattern in rows that are scattered, unless they are long. */
#define ROWS_AHEAD 6
#define LONG_ROW_BYTES 1024

typedef struct lane {
    uint32_t first, count; /* of its records */
    uint32_t part;         /* that is on its way */
} lane;

struct pskv_row_plan {
    const uint64_t *ids; /* the caller's, until the plan is made */
    size_t count;
    pskv_buffer *records; /* by chunk; for a pull, ids alone */
    size_t record_bytes;
    uint32_t num_parts;
    uint32_t *record_of; /* for each of the caller's ids */
    uint32_t *first_use; /* for each record, the caller's first row with its id */
    bool has_repeats;
    lane lanes[];
};

pskv_row_plan *pskv_plan_new(const pskv_op *op, const uint64_t *ids, size_t count)
{
    const pskv_key_spec *spec = &op->key->spec;
    pskv_row_plan *plan = pskv_memory_new(1, sizeof *plan + spec->num_chunks * sizeof(lane));
    plan->ids = ids;
    plan->count = count;
    plan->record_bytes = op->flags & PSKV_PIECE_PULL ? sizeof *ids : pskv_key_record_bytes(spec);
    plan->num_parts = 1;
    return plan;
}

void pskv_plan_free(pskv_row_plan *plan)
{
    if (!plan)
        return;
    pskv_buffer_unref(plan->records);
    free(plan->record_of);
    free(plan->first_use);
    free(plan);
}

pskv_status pskv_plan_check_ids(const pskv_key_spec *spec, const uint64_t *ids, size_t count,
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
static void deal(pskv_row_plan *plan, const pskv_key_spec *spec, const pskv_id_set *distinct,
                 uint32_t *places)
{
    for (uint32_t i = 0; i < distinct->count; i++) {
        places[i] = pskv_key_chunk_of_row(spec, distinct->ids[i]);
        plan->lanes[places[i]].count++;
    }
    uint32_t first = 0;
    for (lane *each = plan->lanes; each < plan->lanes + spec->num_chunks; each++) {
        uint32_t parts = (each->count + spec->chunk_elements - 1) / spec->chunk_elements;
        plan->num_parts = PSKV_MAX(plan->num_parts, parts);
        each->first = first;
        first += each->count;
        each->count = 0;
    }
    for (uint32_t i = 0; i < distinct->count; i++) {
        lane *own = &plan->lanes[places[i]];
        places[i] = own->first + own->count++;
    }
}

/* Gradients of a repeated id are summed in the caller's order. */
static void pack(const pskv_op *op, const pskv_id_set *distinct, const uint32_t *places)
{
    pskv_row_plan *plan = op->plan;
    const pskv_key_spec *spec = &op->key->spec;
    size_t row_bytes = plan->record_bytes - sizeof(uint64_t);
    for (uint32_t i = 0, seen = 0; i < plan->count; i++) {
        uint32_t number = plan->record_of[i], place = places[number];
        uint8_t *record = plan->records->data + place * plan->record_bytes;
        uint8_t *row = record + sizeof(uint64_t);
        plan->record_of[i] = place;
        if (number == seen) {
            seen++;
            plan->first_use[place] = i;
            memcpy(record, &distinct->ids[number], sizeof(uint64_t));
            if (row_bytes > 0)
                memcpy(row, op->value + i * row_bytes, row_bytes);
        } else if (row_bytes > 0) {
            pskv_kernels_combine(op->call->kernels, spec->dtype, row, 1, row, 1,
                                 op->value + i * row_bytes, spec->count);
        }
    }
}

static bool make_plan(pskv_op *op, pskv_id_set *distinct, uint32_t *places)
{
    pskv_row_plan *plan = op->plan;
    plan->record_of = malloc((plan->count + 1) * sizeof *plan->record_of);
    plan->first_use = malloc((plan->count + 1) * sizeof *plan->first_use);
    if (!plan->record_of || !plan->first_use)
        return false;
    for (size_t i = 0; i < plan->count; i++)
        plan->record_of[i] = pskv_id_set_add(distinct, plan->ids ? plan->ids[i] : i);
    plan->has_repeats = distinct->count < plan->count;
    plan->records = pskv_buffer_new(distinct->count * plan->record_bytes);
    if (!plan->records)
        return false;
    deal(plan, &op->key->spec, distinct, places);
    pack(op, distinct, places);
    return true;
}

pskv_status pskv_plan_load(pskv_op *op, pskv_error *error)
{
    pskv_row_plan *plan = op->plan;
    const pskv_key_spec *spec = &op->key->spec;
    if (pskv_plan_check_ids(spec, plan->ids, plan->count, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if ((op->flags & PSKV_PIECE_NONFINITE) || op->call->weight == 0)
        return PSKV_OK; /* its pieces are empty */
    pskv_id_set distinct;
    uint32_t *places = malloc((plan->count + 1) * sizeof *places);
    bool made =
        pskv_id_set_init(&distinct, plan->count) && places && make_plan(op, &distinct, places);
    pskv_id_set_clear(&distinct);
    free(places);
    if (!made)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to pack %zu rows of table %s",
                         plan->count, pskv_quote(spec->name).text);
    return PSKV_OK;
}

uint32_t pskv_plan_num_parts(const pskv_op *op)
{
    return op->plan->num_parts;
}

pskv_row_part pskv_plan_part(const pskv_op *op, uint32_t chunk)
{
    const pskv_row_plan *plan = op->plan;
    const lane *own = &plan->lanes[chunk];
    uint32_t most = op->key->spec.chunk_elements, done = own->part * most;
    pskv_row_part part = {
        .number = own->part,
        .first = own->first + done,
        .count = PSKV_MIN(own->count - done, most),
        .is_last = own->count - done <= most,
    };
    if (part.count > 0)
        part.bytes =
            (pskv_slice){plan->records, plan->records->data + part.first * plan->record_bytes,
                         part.count * plan->record_bytes};
    return part;
}

bool pskv_plan_take_answer(pskv_op *op, uint32_t chunk, const uint8_t *rows)
{
    pskv_row_plan *plan = op->plan;
    pskv_row_part part = pskv_plan_part(op, chunk);
    size_t row_bytes = pskv_key_row_bytes(&op->key->spec);
    const uint32_t *uses = rows ? plan->first_use + part.first : NULL;
    for (size_t i = 0; rows && i < part.count; i++) {
        if (i + ROWS_AHEAD < part.count && row_bytes <= LONG_ROW_BYTES) {
            pskv_memory_prefetch((uint8_t *)op->out + uses[i + ROWS_AHEAD] * row_bytes, row_bytes);
            pskv_memory_prefetch(rows + (i + ROWS_AHEAD) * row_bytes, row_bytes);
        }
        memcpy((uint8_t *)op->out + uses[i] * row_bytes, rows + i * row_bytes, row_bytes);
    }
    plan->lanes[chunk].part += !part.is_last;
    return part.is_last;
}

void pskv_plan_finish(const pskv_op *op)
{
    const pskv_row_plan *plan = op->plan;
    size_t row_bytes = pskv_key_row_bytes(&op->key->spec);
    uint8_t *out = op->out;
    for (size_t i = 0; (op->flags & PSKV_PIECE_PULL) && plan->has_repeats && i < plan->count; i++) {
        size_t source = plan->first_use[plan->record_of[i]];
        if (source != i)
            memcpy(out + i * row_bytes, out + source * row_bytes, row_bytes);
    }
}

void pskv_plan_rewind(pskv_op *op)
{
    for (uint32_t chunk = 0; chunk < op->key->spec.num_chunks; chunk++)
        op->plan->lanes[chunk].part = 0;
}
