/* The calls on a table that join no round: its first rows, and the commands of command.h. */
#include <string.h>

#include "common/base/memory.h"
#include "worker/lib/core/modules.h"
#include "worker/lib/core/row_batch.h"

static pskv_call *new_call(pskv_client *client, const char *name, uint16_t flags)
{
    pskv_call *call = pskv_call_new(&client->calls, 1);
    pskv_op *op = call->ops;
    op->key = pskv_map_get(&client->keys.by_name, name, strlen(name));
    op->flags = flags;
    op->row_batch = pskv_row_batch_new(&op->key->spec);
    call->rows = pskv_client_row_context(client);
    call->rows.pool = NULL; /* these are no steps, which would use a buffer again */
    call->kernels = call->rows.kernels;
    call->of_tables = true;
    return call;
}

static pskv_call *with_rows(pskv_call *call, const pskv_row_item *rows)
{
    pskv_op *op = call->ops;
    op->value = rows->values;
    op->row_batch->ids = rows->ids;
    op->row_batch->num_ids = rows->count;
    op->row_batch->dtype = rows->dtype;
    call->load_bytes = rows->count * pskv_key_record_bytes(&op->key->spec);
    return call;
}

pskv_call *pskv_client_prepare_first_rows(pskv_client *client, const pskv_row_item *rows)
{
    return with_rows(new_call(client, rows->key, PSKV_PIECE_INIT), rows);
}

pskv_call *pskv_client_prepare_write(pskv_client *client, pskv_command command,
                                     const pskv_row_item *rows)
{
    pskv_call *call = with_rows(new_call(client, rows->key, PSKV_PIECE_COMMAND), rows);
    call->ops->row_batch->command = command;
    return call;
}

pskv_call *pskv_client_read_chunks(pskv_client *client, const char *name, pskv_command command,
                                   uint32_t first, uint32_t count, const void *cursors,
                                   size_t cursor_bytes)
{
    pskv_call *call = new_call(client, name, PSKV_PIECE_COMMAND);
    const pskv_key_spec *spec = &call->ops->key->spec;
    pskv_row_batch *own = call->ops->row_batch;
    own->command = command;
    own->answers = pskv_memory_new(spec->num_chunks, sizeof *own->answers);
    own->gradient = pskv_gradient_new(spec, &call->rows, cursor_bytes);
    own->gradient->buffer = pskv_memory_must_have(pskv_buffer_copy(cursors, count * cursor_bytes));
    for (uint32_t i = 0; i < count; i++)
        own->gradient->chunks[first + i] =
            (pskv_chunk_records){own->gradient->buffer->data + i * cursor_bytes, 1};
    pskv_row_batch_rewind(call->ops);
    pskv_client_submit(client, call);
    return call;
}

pskv_slice pskv_call_chunk_answer(const pskv_call *call, uint32_t chunk, uint32_t *restored_in)
{
    *restored_in = call->ops->row_batch->restored_in;
    return call->ops->row_batch->answers[chunk];
}
