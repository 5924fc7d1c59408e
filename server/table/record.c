#include "server/table/record.h"

#include <string.h>

#include "server/table/blocks.h"

_Static_assert(PSKV_ARRAY_IDS - PSKV_ARRAY_SLOT == PSKV_STEP_SLOTS, "each slot has an array");
_Static_assert(sizeof(row_mark) == PSKV_ROW_MARK_BYTES, "a record ends as a mark does");

static const pskv_array fields[] = {PSKV_ARRAY_IDS,      PSKV_ARRAY_VALUE,    PSKV_ARRAY_SLOT,
                                    PSKV_ARRAY_SLOT + 1, PSKV_ARRAY_SLOT + 2, PSKV_ARRAY_USES,
                                    PSKV_ARRAY_AGES};

size_t pskv_record_field_bytes(const pskv_row_store *store, pskv_array array)
{
    switch (array) {
    case PSKV_ARRAY_IDS:
        return sizeof(uint64_t);
    case PSKV_ARRAY_VALUE:
        return store->row_bytes;
    case PSKV_ARRAY_USES:
        return sizeof(uint8_t);
    case PSKV_ARRAY_AGES:
        return sizeof(uint32_t);
    default:
        return store->slot_bytes[array - PSKV_ARRAY_SLOT];
    }
}

size_t pskv_record_offset(const pskv_row_store *store, pskv_array array)
{
    size_t offset = 0;
    for (size_t i = 0; i < PSKV_COUNT(fields) && fields[i] != array; i++)
        offset += pskv_record_field_bytes(store, fields[i]);
    return offset;
}

void pskv_record_start_state(const pskv_row_store *store, void *state, size_t bytes)
{
    pskv_dtype dtype = pskv_dtype_wide(store->spec->dtype);
    pskv_step_start_slot(&store->optimizer, dtype, state, bytes / pskv_dtype_size(dtype));
}

static uint8_t *read_marks(const pskv_row_store *store, pskv_array array, const uint8_t *mark,
                           size_t count, uint8_t *to)
{
    for (size_t i = 0; i < count; i++, mark += store->mark_bytes) {
        uint32_t age = age_in(store, mark);
        if (array == PSKV_ARRAY_USES)
            *to++ = *mark;
        else
            to = mempcpy(to, &age, sizeof age);
    }
    return to;
}

uint8_t *pskv_record_read_field(const pskv_row_store *store, pskv_array array, uint32_t first,
                                size_t count, uint8_t *to)
{
    row_place place = place_of(store, first);
    if (array > PSKV_ARRAY_IDS)
        return read_marks(store, array, mark_at(store, place), count, to);
    size_t bytes = count * pskv_record_field_bytes(store, array);
    const void *from = array == PSKV_ARRAY_IDS ? (const void *)id_of(store, first)
                       : array == PSKV_ARRAY_VALUE
                           ? value_at(store, place)
                           : state_of(store, place, array - PSKV_ARRAY_SLOT);
    if (from)
        memcpy(to, from, bytes);
    else if (bytes > 0) /* no update has needed this block's state yet */
        pskv_record_start_state(store, to, bytes);
    return to + bytes;
}

void pskv_record_read(const pskv_row_store *store, uint32_t row, uint8_t *to)
{
    for (size_t i = 0; i < PSKV_COUNT(fields); i++)
        to = pskv_record_read_field(store, fields[i], row, 1, to);
}
