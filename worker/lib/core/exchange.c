/* Turning gradients and lookups into ops. A table that has both gets one op for the two. */
#include <math.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/row_batch.h"
#include "worker/lib/core/transfer.h"

static pskv_status find_table(const pskv_client *client, const char *name, pskv_known_key **key,
                              pskv_error *error)
{
    *key = pskv_known_keys_usable(&client->keys, name);
    if (*key && !(*key)->spec.table)
        return pskv_fail(error, PSKV_ERR_MISMATCH, "key %s is not a table: use push and pull",
                         pskv_quote(name).text);
    return *key ? PSKV_OK : PSKV_ERR_NO_KEY;
}

pskv_status pskv_client_list_ids(const pskv_client *client, const pskv_feature *features,
                                 size_t count, pskv_id_list *lists, pskv_error *error)
{
    pskv_map firsts = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < count && status == PSKV_OK; i++) {
        const pskv_feature *given = &features[i];
        pskv_known_key *key;
        status = find_table(client, given->key, &key, error);
        if (status != PSKV_OK)
            break;
        if ((given->count > 0 && !given->ids) || given->padding > PSKV_PADDING_FROZEN)
            status = pskv_fail(error, PSKV_ERR_ARGUMENT,
                               "table %s: a feature's ids are NULL, or its padding is of no kind",
                               pskv_quote(given->key).text);
        const pskv_id_list *first = pskv_map_get(&firsts, &key->spec.id, sizeof key->spec.id);
        if (!first)
            pskv_map_put(&firsts, &key->spec.id, sizeof key->spec.id, &lists[i]);
        lists[i] = (pskv_id_list){&key->spec,        first ? (size_t)(first - lists) : i,
                                  given->ids,        PSKV_ARRAY_OF_IDS,
                                  given->count,      given->padding,
                                  given->padding_id, !given->no_create && !client->is_read_only};
    }
    pskv_map_clear(&firsts);
    return status;
}

static pskv_op *add_op(pskv_call *call, pskv_known_key *key)
{
    pskv_op *op = &call->ops[call->num_ops++];
    op->key = key;
    op->row_batch = pskv_row_batch_new(&key->spec);
    call->packed_bytes += key->spec.num_chunks * sizeof(pskv_row_part);
    return op;
}

static pskv_status check_gradient(const pskv_gradient_item *item, const pskv_key_spec *spec,
                                  pskv_error *error)
{
    const pskv_gradient *gradient = item->gradient;
    if (gradient && (gradient->spec != spec || !gradient->buffer))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s is given a gradient that %s",
                         pskv_quote(spec->name).text,
                         gradient->spec != spec ? "is another table's" : "has been pushed already");
    if (gradient && item->scale == 0)
        return pskv_fail(
            error, PSKV_ERR_ARGUMENT,
            "table %s is given a gradient with a scale of 0: give 1 to push it as it is",
            pskv_quote(spec->name).text);
    return PSKV_OK;
}

static pskv_status add_pushes(pskv_client *client, const pskv_transfer *transfer, pskv_call *call,
                              pskv_error *error)
{
    pskv_op *op = NULL;
    pskv_map given = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < transfer->count && status == PSKV_OK; i++) {
        const pskv_gradient_item *item = &transfer->gradients[i];
        pskv_known_key *key;
        if ((status = find_table(client, item->key, &key, error)) != PSKV_OK ||
            (status = check_gradient(item, &key->spec, error)) != PSKV_OK)
            break;
        if (item->gradient && pskv_map_get(&given, &item->gradient, sizeof(void *)))
            status = pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s is given one gradient twice",
                               pskv_quote(item->key).text);
        else if (item->gradient)
            pskv_map_put(&given, &item->gradient, sizeof(void *), item->gradient);
        if (status == PSKV_OK && (!op || op->key != key)) {
            op = add_op(call, key);
            op->flags = PSKV_PIECE_PUSH;
            op->row_batch->items = item;
            status = pskv_transfer_prepare_push(client, transfer, op, error);
        }
        if (status != PSKV_OK)
            break;
        uint64_t bytes = pskv_gradient_bytes(item->gradient);
        call->packed_bytes += bytes;
        call->load_bytes += item->scale != 1 || op->row_batch->num_items > 0 ? bytes : 0;
        op->row_batch->num_items++;
    }
    pskv_map_clear(&given);
    return status;
}

/* `carriers` has each key's last push, until that has a pull. */
static pskv_status add_pulls(const pskv_client *client, pskv_lookup *lookup, pskv_map *carriers,
                             pskv_call *call, pskv_error *error)
{
    for (const pskv_lookup_table *table = lookup->tables;
         table < lookup->tables + lookup->num_tables; table++) {
        uint32_t id = table->spec->id;
        pskv_known_key *key = id < client->keys.capacity ? client->keys.by_id[id] : NULL;
        if (!key || &key->spec != table->spec)
            return pskv_fail(error, PSKV_ERR_ARGUMENT, "a lookup is of another store");
        pskv_op *op = pskv_map_remove(carriers, &id, sizeof id);
        op = op ? op : add_op(call, key);
        op->flags |= PSKV_PIECE_PULL | (table->creates ? 0 : PSKV_PIECE_PEEK);
        op->row_batch->lookup = pskv_lookup_ref(lookup);
        op->row_batch->table = table;
        call->packed_bytes += table->count * pskv_key_record_bytes(table->spec);
    }
    return pskv_lookup_make_room(lookup)
               ? PSKV_OK
               : pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the rows of a lookup");
}

pskv_status pskv_exchange_prepare(pskv_client *client, const pskv_transfer *transfer,
                                  pskv_call **call, pskv_error *error)
{
    size_t most_ops = transfer->count;
    for (size_t i = 0; i < transfer->num_lookups; i++) {
        if (!transfer->lookups || !transfer->lookups[i])
            return pskv_fail(error, PSKV_ERR_ARGUMENT, "a lookup is NULL");
        most_ops += transfer->lookups[i]->num_tables;
    }
    pskv_call *made;
    pskv_status status = pskv_transfer_begin(client, transfer, most_ops, &made, error);
    if (status != PSKV_OK)
        return status;
    made->num_ops = 0;
    made->is_exchange = true;
    status = add_pushes(client, transfer, made, error);
    pskv_map carriers = {0};
    for (size_t i = made->num_ops; transfer->num_lookups > 0 && i-- > 0;) {
        const uint32_t *id = &made->ops[i].key->spec.id;
        if (!pskv_map_get(&carriers, id, sizeof *id))
            pskv_map_put(&carriers, id, sizeof *id, &made->ops[i]);
    }
    for (size_t i = 0; i < transfer->num_lookups && status == PSKV_OK; i++)
        status = add_pulls(client, transfer->lookups[i], &carriers, made, error);
    pskv_map_clear(&carriers);
    made->open_ops = made->unreceived_ops = made->num_ops;
    if (status == PSKV_OK)
        *call = made;
    else
        pskv_call_free(&client->calls, made);
    return status;
}

pskv_status pskv_exchange_load(pskv_call *call, pskv_error *error)
{
    for (pskv_op *op = call->ops; op < call->ops + call->num_ops; op++) {
        pskv_row_batch *own = op->row_batch;
        if (pskv_gradients_take_sum(own->items, own->num_items, &own->gradient, error) != PSKV_OK)
            return error->status;
        if (op->must_check_finite)
            pskv_transfer_judge(op, own->gradient ? own->gradient->largest : 0);
        if ((op->flags & PSKV_PIECE_NONFINITE) || call->weight == 0) {
            pskv_gradient_free(own->gradient);
            own->gradient = NULL;
        }
    }
    return PSKV_OK;
}
