/* What a partition does differently for tables: requests that come in parts, reads that are tasks,
 * and memory that grows with use. Rounds and repeats are the same as for dense keys. */
#include <stdlib.h>
#include <string.h>

#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "server/partition/state.h"
#include "server/table/sparse.h"

/* With room for fewer than this many times a task's rows, it reserves only for those that are new.
 */
#define AMPLE_ROOM 64

/* The most rows that the lists can add. An id that several workers name counts once: what one task
 * reserves in vain, another that runs beside it may lack. */
static uint64_t count_wanted(const pskv_row_store *rows, const pskv_term *lists, size_t num_lists,
                             size_t stride, uint64_t room)
{
    uint64_t count = 0, id;
    for (size_t i = 0; i < num_lists; i++)
        count += lists[i].size / stride;
    if (count < room / AMPLE_ROOM)
        return count;
    pskv_id_set new_ids;
    if (pskv_id_set_init(&new_ids, count)) {
        for (const pskv_term *list = lists; list < lists + num_lists; list++) {
            for (size_t offset = 0; offset < list->size; offset += stride) {
                memcpy(&id, (const uint8_t *)list->data + offset, sizeof id);
                if (pskv_row_store_find(rows, id) == PSKV_NO_ROW)
                    pskv_id_set_add(&new_ids, id);
            }
        }
        count = new_ids.count;
    }
    pskv_id_set_clear(&new_ids);
    return count;
}

static uint64_t room_within(const pskv_partition *partition, uint64_t limit)
{
    uint64_t used = partition->counters.stored_bytes + partition->reserved_bytes;
    return used < limit ? limit - used : 0;
}

/* Workers and other jobs may have taken what the limit counts on. */
static uint64_t room_to_grow(const pskv_partition *partition)
{
    uint64_t spare = partition->config.spare_bytes ? partition->config.spare_bytes() : UINT64_MAX;
    return PSKV_MIN(room_within(partition, partition->config.memory_bytes),
                    spare - PSKV_MIN(spare, partition->reserved_bytes));
}

/* What a full server saved must restore, although its dense keys' state may have taken it past its
 * limit since it filled. The extra quarter is that of held pushes, of which a restore has none. */
static uint64_t room_to_restore(const pskv_partition *partition)
{
    return room_within(partition, partition->config.memory_bytes / 4 * 5);
}

/* Sets the rows that a task may add, for lists with an id every `stride` bytes, and whether
 * `optimizer` may add to the state of the others. Both are reserved until it is settled. */
static void grant(pskv_partition *partition, pskv_table_chunk *table, const pskv_term *lists,
                  size_t num_lists, size_t stride, const pskv_optimizer *optimizer,
                  uint64_t room_bytes)
{
    size_t cost = pskv_row_store_cost(table->rows, optimizer);
    room_bytes = pskv_partition_choose(partition, table->rows->spec->id, table->index, room_bytes);
    uint64_t bytes = pskv_row_store_bytes(table->rows, optimizer);
    uint64_t growth_bytes = bytes > table->counted_bytes ? bytes - table->counted_bytes : 0;
    table->rows->cramped = growth_bytes > room_bytes;
    table->rows->full = false;
    if (table->rows->cramped)
        return;
    uint64_t room = (room_bytes - growth_bytes) / cost;
    uint64_t wanted = count_wanted(table->rows, lists, num_lists, stride, room);
    table->rows->allowance = PSKV_MIN(wanted, room);
    table->reserved_bytes = growth_bytes + table->rows->allowance * cost;
    partition->reserved_bytes += table->reserved_bytes;
}

bool pskv_table_settle(pskv_partition *partition, pskv_stored_key *key, pskv_table_chunk *table)
{
    const pskv_row_store *rows = table->rows;
    pskv_stats *counters = &partition->counters;
    uint64_t bytes = pskv_row_store_bytes(rows, NULL);
    partition->reserved_bytes -= table->reserved_bytes;
    counters->stored_bytes += bytes - table->counted_bytes;
    counters->rows += rows->count - table->counted_rows;
    counters->evictions += rows->evictions - table->counted_evictions;
    key->news.key = key->spec.id;
    key->news.rows += rows->count - table->counted_rows;
    key->news.evictions += rows->evictions - table->counted_evictions;
    if (rows->count != table->counted_rows || rows->evictions != table->counted_evictions)
        pskv_survey_note(partition, key);
    table->reserved_bytes = 0;
    table->counted_bytes = bytes;
    table->counted_rows = rows->count;
    table->counted_evictions = rows->evictions;
    if (rows->no_memory)
        pskv_partition_out_of_memory(partition, key);
    return rows->full;
}

static bool is_later(uint32_t serial, uint32_t than)
{
    return (int32_t)(serial - than) > 0;
}

void pskv_table_empty(pskv_stored_key *key, pskv_chunk *chunk)
{
    if (!chunk->table)
        chunk->table = pskv_memory_new(1, sizeof *chunk->table);
    pskv_table_chunk *table = chunk->table;
    pskv_row_store_free(table->rows);
    table->index = (uint32_t)(chunk - key->chunks);
    table->rows = pskv_row_store_new(&key->spec);
    table->rows->evictions = table->counted_evictions;
}

void pskv_table_keep_rows(pskv_table_chunk *table, const pskv_row_store *former, uint64_t first_id)
{
    pskv_row_store *rows = table->rows;
    rows->allowance = former->count;
    for (uint32_t row = 0; row < former->count; row++) {
        uint64_t id;
        pskv_row_store_export(former, PSKV_ARRAY_IDS, row * sizeof id, sizeof id, (uint8_t *)&id);
        uint32_t kept = id >= first_id ? pskv_row_store_use(rows, id) : PSKV_NO_ROW;
        if (kept != PSKV_NO_ROW)
            memcpy(pskv_row_store_value(rows, kept), pskv_row_store_value(former, row),
                   rows->row_bytes);
    }
    rows->allowance = 0;
}

uint16_t pskv_table_init(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                         const pskv_request *request)
{
    size_t record_bytes = pskv_key_record_bytes(&key->spec);
    if (request->bytes.size % record_bytes != 0)
        return PSKV_PIECE_REFUSED;
    if (!chunk->table) {
        pskv_table_empty(key, chunk);
    } else if (!is_later(request->piece.serial, chunk->table->init_serial)) {
        return chunk->table->init_flags;
    }
    pskv_table_chunk *table = chunk->table;
    table->init_serial = request->piece.serial;
    grant(partition, table, &(pskv_term){.data = request->bytes.data, .size = request->bytes.size},
          1, record_bytes, NULL, room_to_grow(partition));
    pskv_sparse_set(table->rows, request->bytes.data, request->bytes.size / record_bytes);
    table->init_flags = pskv_table_settle(partition, key, table) ? PSKV_PIECE_FULL : 0;
    return table->init_flags;
}

bool pskv_table_load(pskv_partition *partition, pskv_stored_key *key, pskv_table_chunk *table,
                     const uint8_t *records, size_t size)
{
    size_t record_bytes = pskv_row_store_saved_bytes(table->rows);
    pskv_row_store_forget_copy(table->rows);
    grant(partition, table, &(pskv_term){.data = records, .size = size}, 1, record_bytes, NULL,
          room_to_restore(partition));
    for (size_t offset = 0; offset < size; offset += record_bytes)
        pskv_row_store_put(table->rows, records + offset);
    return pskv_table_settle(partition, key, table);
}

static bool append(pskv_staged_push *staged, pskv_slice bytes)
{
    pskv_slice *so_far = &staged->bytes;
    size_t size = so_far->size + bytes.size;
    if (!so_far->owner || size > so_far->owner->size) {
        pskv_buffer *larger = pskv_buffer_new(size + size / 2);
        if (!larger)
            return false;
        if (so_far->size > 0)
            memcpy(larger->data, so_far->data, so_far->size);
        pskv_buffer_unref(so_far->owner);
        so_far->owner = larger;
        so_far->data = larger->data;
    }
    if (bytes.size > 0)
        memcpy(so_far->owner->data + so_far->size, bytes.data, bytes.size);
    so_far->size = size;
    return true;
}

void pskv_table_stage(pskv_partition *partition, pskv_stored_key *key, pskv_table_chunk *table,
                      const pskv_request *request)
{
    if (!table->staged)
        table->staged = pskv_memory_new(partition->config.num_workers, sizeof *table->staged);
    pskv_staged_push *staged = &table->staged[request->rank];
    if (staged->bytes.owner && !is_later(request->piece.serial, staged->serial))
        return;
    staged->serial = request->piece.serial;
    if (!append(staged, request->bytes))
        pskv_partition_out_of_memory(partition, key);
}

pskv_slice pskv_table_whole_push(pskv_partition *partition, pskv_stored_key *key,
                                 pskv_table_chunk *table, const pskv_request *request)
{
    if (!table->staged || !table->staged[request->rank].bytes.owner)
        return pskv_slice_ref(request->bytes);
    pskv_table_stage(partition, key, table, request);
    pskv_slice whole = table->staged[request->rank].bytes;
    table->staged[request->rank].bytes = (pskv_slice){0};
    return whole;
}

void pskv_table_prepare_update(pskv_partition *partition, pskv_round *round)
{
    pskv_task *task = &round->task;
    task->kind = PSKV_TASK_UPDATE_ROWS;
    task->rows = round->chunk->table->rows;
    grant(partition, round->chunk->table, task->sum.terms, task->sum.num_terms,
          pskv_key_record_bytes(&round->key->spec), task->optimizer, room_to_grow(partition));
}

void pskv_table_start_read(pskv_partition *partition, pskv_round *round, uint32_t rank)
{
    const pskv_seat *seat = &round->seats[rank];
    pskv_table_chunk *table = round->chunk->table;
    size_t count = seat->bytes.size / sizeof(uint64_t);
    round->output = pskv_buffer_new(count * table->rows->row_bytes);
    if (!round->output) {
        pskv_partition_out_of_memory(partition, round->key);
        return;
    }
    /* A later request may take the seat meanwhile, if this one was a repeat. */
    round->first_rank = rank;
    round->read_serial = seat->serial;
    round->task = (pskv_task){
        .kind = seat->flags & PSKV_PIECE_PEEK ? PSKV_TASK_PEEK_ROWS : PSKV_TASK_READ_ROWS,
        .bytes = round->output->size,
        .rows = table->rows,
        .ids = pskv_slice_ref(seat->bytes),
        .output = round->output->data,
    };
    grant(partition, table, &(pskv_term){.data = seat->bytes.data, .size = seat->bytes.size}, 1,
          sizeof(uint64_t), NULL, room_to_grow(partition));
    round->busy = true;
    STAILQ_INSERT_TAIL(&partition->tasks, &round->task, link);
}

void pskv_table_finish_read(pskv_partition *partition, pskv_round *round)
{
    const pskv_seat *seat = &round->seats[round->first_rank];
    bool full = pskv_table_settle(partition, round->key, round->chunk->table);
    if (seat->state == PSKV_SEAT_READING && seat->serial == round->read_serial)
        pskv_seat_answer(partition, round, round->first_rank, pskv_slice_of(round->output),
                         full ? PSKV_PIECE_FULL : 0);
    pskv_slice_drop(&round->task.ids);
    pskv_buffer_unref(round->output);
    round->output = NULL;
}

void pskv_table_free(const pskv_partition *partition, pskv_table_chunk *table)
{
    if (!table)
        return;
    for (uint32_t rank = 0; table->staged && rank < partition->config.num_workers; rank++)
        pskv_slice_drop(&table->staged[rank].bytes);
    free(table->staged);
    pskv_row_store_free(table->rows);
    free(table);
}
