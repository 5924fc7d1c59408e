#include "worker/lib/rows/wide_rows.h"

#include "common/base/error.h"
#include "common/base/memory.h"

static size_t rows_bytes(const pskv_lookup_table *table)
{
    return (table->count * pskv_key_wide_row_bytes(table->spec) + sizeof(void *)) & -sizeof(void *);
}

pskv_status pskv_wide_rows_init(pskv_wide_rows *self, const pskv_lookup *lookup, pskv_error *error)
{
    size_t bytes = 0;
    for (const pskv_lookup_table *table = lookup->tables;
         table < lookup->tables + lookup->num_tables; table++)
        if (pskv_key_has_16_bits(table->spec))
            bytes = PSKV_MAX(bytes, rows_bytes(table) + table->count * sizeof(void *));
    *self = (pskv_wide_rows){lookup, .buffer = bytes ? pskv_buffer_new(bytes) : NULL};
    return self->buffer || bytes == 0
               ? PSKV_OK
               : pskv_fail(error, PSKV_ERR_MEMORY, "no memory to widen 16-bit rows");
}

void pskv_wide_rows_clear(pskv_wide_rows *self)
{
    pskv_buffer_unref(self->buffer);
}

const void *const *pskv_wide_rows_of(pskv_wide_rows *self, const pskv_lookup_table *table)
{
    const pskv_key_spec *spec = table->spec;
    if (!pskv_key_has_16_bits(spec))
        return table->rows;
    uint8_t *wide = self->buffer->data;
    const void **rows = (const void **)(wide + rows_bytes(table));
    size_t row_bytes = pskv_key_wide_row_bytes(spec);
    if (self->table == table)
        return rows;
    for (uint32_t chunk = 0; chunk < table->num_chunks; chunk++) {
        uint32_t first = table->starts[chunk], count = table->starts[chunk + 1] - first;
        if (count > 0)
            pskv_kernels_widen(self->lookup->context.kernels, spec->dtype, wide + first * row_bytes,
                               table->rows[first], count * spec->count);
    }
    for (size_t place = 0; place < table->count; place++)
        rows[place] = wide + place * row_bytes;
    self->table = table;
    return rows;
}
