/* Answering what is asked of a table's chunk, from its rows as they are or as they were pinned. */
#include <string.h>

#include "server/table/chunk.h"
#include "server/table/expiry.h"
#include "server/table/read.h"

pskv_store_result pskv_table_read(table *self, const pskv_pinned_rows *pinned,
                                  const pskv_query *query, pskv_slice *answer)
{
    const pskv_chunk_store *store = &self->store;
    pskv_id_layout layout = pskv_key_query(store->spec);
    size_t count = query->ids.size / layout.stride, size = count * self->rows->row_bytes;
    if (count == 0)
        return 0;
    bool fits = size <= query->room.size;
    pskv_buffer *owner = fits ? pskv_buffer_ref(query->room.owner) : pskv_buffer_new(size);
    if (!owner)
        return PSKV_STORE_NO_MEMORY;
    uint8_t *rows = fits ? (uint8_t *)query->room.data : owner->data;
    bool creates = query->is_use && store->spec->min_count == 1;
    if (creates)
        pskv_table_reserve_rows(self, query->ids.data, query->ids.size, layout);
    if (pinned)
        pskv_rows_read_pinned(self->rows, pinned, store->kernels, query->ids.data, count, rows);
    else
        pskv_rows_read(self->rows, store->kernels, query->ids.data, count, query->is_use, rows);
    *answer = (pskv_slice){owner, rows, size};
    return creates ? pskv_table_count_bytes(self) : 0;
}

pskv_store_result pskv_table_inspect(const table *self, const pskv_pinned_rows *pinned,
                                     pskv_command command, pskv_slice bytes, pskv_buffer **answer)
{
    pskv_scan_cursor scan;
    pskv_count_cursor count;
    if (command == PSKV_COMMAND_SCAN && bytes.size == sizeof scan) {
        memcpy(&scan, bytes.data, sizeof scan);
        if (scan.order >= PSKV_SCAN_END)
            return PSKV_STORE_REFUSED;
        *answer = pskv_rows_scan(self->rows, pinned, self->store.kernels, scan);
    } else if (command == PSKV_COMMAND_COUNT && bytes.size == sizeof count) {
        memcpy(&count, bytes.data, sizeof count);
        pskv_expiry_count(self->rows, pinned, &count);
        *answer = pskv_buffer_copy(&count, sizeof count);
    } else {
        return PSKV_STORE_REFUSED;
    }
    return *answer ? 0 : PSKV_STORE_NO_MEMORY;
}
