/* Restoring a partition's keys from what a worker reads out of a checkpoint. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/model/optimizer.h"
#include "common/wire/load.h"
#include "server/partition/state.h"

/* For a key that has grown: the loads that follow cover only the elements that were saved. The
 * others keep their values, with the state that they would start with. */
static void keep_elements(const pskv_partition *partition, const pskv_saved_key *saved,
                          pskv_chunk *chunk, const pskv_buffer *former, size_t count)
{
    pskv_dtype dtype = saved->spec.dtype;
    memcpy(chunk->value->data, former->data, former->size);
    if (chunk->state.master)
        pskv_kernels_widen(partition->config.kernels, dtype, chunk->state.master, former->data,
                           count);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        if (chunk->state.slots[slot])
            pskv_step_start_slot(&saved->last, pskv_dtype_wide(dtype), chunk->state.slots[slot],
                                 count);
}

static bool reset_dense(pskv_partition *partition, const pskv_load *load, pskv_chunk *chunk,
                        size_t count)
{
    const pskv_saved_key *saved = &load->saved;
    pskv_update_state *state = &chunk->state;
    pskv_stats *counters = &partition->counters;
    counters->stored_bytes -= state->bytes + (chunk->value ? chunk->value->size : 0);
    pskv_update_state_clear(state);
    pskv_buffer *former = chunk->value;
    chunk->value = pskv_buffer_new(count * pskv_dtype_size(saved->spec.dtype));
    state->rule = saved->last.rule;
    state->steps = saved->steps;
    bool made = chunk->value;
    for (pskv_array array = PSKV_ARRAY_MASTER; array < PSKV_ARRAY_IDS && made && count > 0;
         array++) {
        if (!pskv_saved_key_has(saved, array))
            continue;
        void **to =
            array == PSKV_ARRAY_MASTER ? &state->master : &state->slots[array - PSKV_ARRAY_SLOT];
        *to = calloc(count, pskv_saved_key_unit_bytes(saved, array));
        state->bytes += count * pskv_saved_key_unit_bytes(saved, array);
        made = *to;
    }
    if (made && former && load->has_grown)
        keep_elements(partition, saved, chunk, former, count);
    pskv_buffer_unref(former);
    counters->stored_bytes += state->bytes + (chunk->value ? chunk->value->size : 0);
    return made;
}

static void reset_table(pskv_partition *partition, const pskv_load *load, pskv_stored_key *key,
                        pskv_chunk *chunk)
{
    const pskv_saved_key *saved = &load->saved;
    pskv_row_store *former = NULL;
    if (chunk->table && load->has_grown) {
        former = chunk->table->rows;
        chunk->table->rows = NULL;
    }
    pskv_table_empty(key, chunk);
    pskv_table_chunk *table = chunk->table;
    size_t slot_bytes[PSKV_STEP_SLOTS];
    for (pskv_array slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        slot_bytes[slot] = pskv_saved_key_has(saved, PSKV_ARRAY_SLOT + slot)
                               ? pskv_saved_key_unit_bytes(saved, PSKV_ARRAY_SLOT + slot)
                               : 0;
    pskv_row_store_resume(table->rows, &saved->last, saved->steps, slot_bytes);
    if (former)
        pskv_table_keep_rows(table, former, load->saved_rows);
    pskv_row_store_free(former);
    pskv_table_settle(partition, key, table);
}

static bool load_key(pskv_partition *partition, pskv_load *load)
{
    pskv_saved_key *saved = &load->saved;
    const pskv_partition_config *config = &partition->config;
    pskv_stored_key *key = pskv_partition_add_key(partition, &saved->spec);
    if (!key || key->spec.table != saved->spec.table || key->spec.dtype != saved->spec.dtype ||
        key->spec.count != saved->spec.count ||
        pskv_optimizer_import(&saved->last, &saved->last, NULL) != PSKV_OK ||
        pskv_key_check_rule(&key->spec, &saved->last, NULL) != PSKV_OK ||
        (pskv_saved_key_has(saved, PSKV_ARRAY_MASTER) && pskv_dtype_size(key->spec.dtype) != 2))
        return false;
    pskv_buffer *optimizer = pskv_optimizer_share(&saved->spec.optimizer);
    uint32_t number = pskv_key_first_chunk(&key->spec, config->index, config->num_partitions);
    pskv_survey_update(partition, key, number, saved->version, &saved->spec.optimizer);
    for (uint32_t i = 0; i < key->num_chunks; i++, number += config->num_partitions) {
        key->chunks[i].version = saved->version;
        pskv_slice_drop(&key->chunks[i].optimizer);
        key->chunks[i].optimizer = pskv_slice_of(pskv_buffer_ref(optimizer));
        if (key->spec.table)
            reset_table(partition, load, key, &key->chunks[i]);
        else if (!reset_dense(partition, load, &key->chunks[i],
                              pskv_key_chunk_elements(&key->spec, number)))
            pskv_partition_out_of_memory(partition, key);
    }
    pskv_buffer_unref(optimizer);
    return true;
}

static bool load_elements(const pskv_stored_key *key, pskv_chunk *chunk, const pskv_load *load)
{
    pskv_dtype dtype =
        load->array == PSKV_ARRAY_VALUE ? key->spec.dtype : pskv_dtype_wide(key->spec.dtype);
    size_t size = pskv_key_chunk_elements(&key->spec, load->chunk) * pskv_dtype_size(dtype);
    uint8_t *array = chunk->value ? pskv_chunk_array(chunk, load->array) : NULL;
    if (!array || load->offset > size || load->size > size - load->offset)
        return false;
    if (load->size > 0)
        memcpy(array + load->offset, load->data, load->size);
    return true;
}

static pskv_status take_load(pskv_partition *partition, pskv_load *load, pskv_error *error)
{
    pskv_stored_key *key = pskv_partition_key(partition, load->key);
    pskv_chunk *chunk = pskv_partition_chunk(partition, key, load->chunk);
    bool sound;
    if (load->kind == PSKV_LOAD_KEY) {
        sound = load_key(partition, load);
    } else if (load->kind == PSKV_LOAD_ELEMENTS) {
        sound = chunk && load_elements(key, chunk, load);
    } else {
        sound = chunk && chunk->table &&
                load->size % pskv_row_store_saved_bytes(chunk->table->rows) == 0;
        if (sound && pskv_table_load(partition, key, chunk->table, load->data, load->size))
            return pskv_fail(
                error, PSKV_ERR_MEMORY,
                "it has no room for the rows of table %s: add servers, or raise PSKV_SERVER_MEMORY",
                pskv_quote(key->spec.name).text);
    }
    return sound ? PSKV_OK
                 : pskv_fail(error, PSKV_ERR_REFUSED, "it was sent a part that fits no key");
}

pskv_status pskv_load_all(pskv_partition *partition, pskv_slice loads, pskv_error *error)
{
    pskv_codec codec;
    pskv_codec_read(&codec, loads);
    pskv_status status = PSKV_OK;
    while (status == PSKV_OK && !pskv_codec_done(&codec) && partition->failure.status == PSKV_OK) {
        pskv_load load = {0};
        pskv_codec_load(&codec, &load);
        status = codec.failed ? pskv_fail(error, PSKV_ERR_REFUSED, "it was sent a malformed part")
                              : take_load(partition, &load, error);
        pskv_key_clear(&load.saved.spec);
    }
    return status;
}
