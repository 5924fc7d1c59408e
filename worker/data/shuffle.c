#include "worker/data/shuffle.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/random.h"

enum {
    BLOCKS_PER_WINDOW = 1024,
    MIN_BLOCKS_PER_PART = 512 /* so that each part of a small file is a fair sample of it */
};

pskv_shuffle pskv_shuffle_start(pskv_record_cursor *cursor, const pskv_shard_options *shard,
                                uint64_t first_block, uint64_t taken)
{
    return (pskv_shuffle){
        .cursor = cursor, .shard = *shard, .first_block = first_block, .taken = taken};
}

static const pskv_dataset *dataset_of(const pskv_shuffle *shuffle)
{
    return shuffle->cursor->scan.dataset;
}

static uint64_t block_bytes(const pskv_shuffle *shuffle)
{
    return dataset_of(shuffle)->options.shuffle_bytes / BLOCKS_PER_WINDOW + 1;
}

/* A shuffle key of this reader's own, unlike pskv_shard_key, by which all divide the data. */
static uint64_t own_key(const pskv_shuffle *shuffle)
{
    const pskv_shard_options *shard = &shuffle->shard;
    return pskv_mix(pskv_shard_key(shard) + 1 +
                    ((uint64_t)shard->part_index << 32 | shard->loader_index));
}

/* With `spool`, full blocks move from `to` into it. */
static pskv_status copy_segment(pskv_shuffle *shuffle, pskv_file_segment segment,
                                pskv_byte_vector *to, pskv_spool *spool, pskv_error *error)
{
    if (segment.range.begin == segment.range.end)
        return PSKV_OK;
    pskv_status status = pskv_record_cursor_start(shuffle->cursor, segment, 0, error);
    while (status == PSKV_OK) {
        pskv_record_entry entry;
        const char *data;
        status = pskv_record_cursor_next(shuffle->cursor, &entry, &data, error);
        if (status != PSKV_OK || !data)
            break;
        char *room = pskv_byte_vector_extend(to, sizeof entry + entry.size, error);
        if (!room)
            return PSKV_ERR_MEMORY;
        memcpy(mempcpy(room, &entry, sizeof entry), data, entry.size);
        if (spool && to->size >= block_bytes(shuffle)) {
            status = pskv_spool_add(spool, to, error);
            to->size = 0;
        }
    }
    return status;
}

/* Sequential files are laid end to end in shuffled order, so that a reader opens few of them. */
static pskv_status fill_spool(pskv_shuffle *shuffle, uint64_t sequential_extent, pskv_error *error)
{
    const pskv_dataset *dataset = dataset_of(shuffle);
    pskv_range wanted = pskv_shard_range(&shuffle->shard, sequential_extent);
    uint64_t key = pskv_shard_key(&shuffle->shard), start = 0;
    shuffle->spool.memory_bytes = dataset->options.shuffle_bytes / 2;
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < dataset->num_files && start < wanted.end && status == PSKV_OK; i++) {
        size_t index = pskv_permute(i, dataset->num_files, key);
        const pskv_data_file *file = &dataset->files[index];
        if (!file->sequential)
            continue;
        pskv_file_segment segment = {index, pskv_range_within(wanted, start, file->extent), true,
                                     pskv_mix(key + index)};
        status = copy_segment(shuffle, segment, &shuffle->window, &shuffle->spool, error);
        start += file->extent;
    }
    if (status == PSKV_OK && shuffle->window.size)
        status = pskv_spool_add(&shuffle->spool, &shuffle->window, error);
    return status;
}

static pskv_status prepare(pskv_shuffle *shuffle, pskv_error *error)
{
    const pskv_dataset *dataset = dataset_of(shuffle);
    shuffle->starts = pskv_memory_new(dataset->num_files + 1, sizeof *shuffle->starts);
    uint64_t extent = 0, bytes = 1;
    for (size_t i = 0; i < dataset->num_files; i++) {
        const pskv_data_file *file = &dataset->files[i];
        shuffle->starts[i + 1] = extent += file->sequential ? 0 : file->extent;
        bytes += file->sequential ? 0 : file->stored.size;
    }
    uint64_t for_window = (uint64_t)((__uint128_t)block_bytes(shuffle) * extent / bytes);
    uint64_t for_parts = extent / shuffle->shard.num_parts / MIN_BLOCKS_PER_PART;
    shuffle->block_units = PSKV_MAX(PSKV_MIN(for_window, for_parts), 1);
    shuffle->all_blocks = (extent + shuffle->block_units - 1) / shuffle->block_units;
    shuffle->own_blocks = pskv_shard_dealt_count(&shuffle->shard, shuffle->all_blocks);
    shuffle->prepared = true;
    return fill_spool(shuffle, dataset->extent - extent, error);
}

/* The last file that starts at or before `unit`. */
static size_t find_file(const pskv_shuffle *shuffle, uint64_t unit)
{
    size_t low = 0, high = dataset_of(shuffle)->num_files;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(shuffle->starts[middle] <= unit ? &low : &high) = middle;
    }
    return low;
}

static uint64_t count_blocks(const pskv_shuffle *shuffle)
{
    return shuffle->own_blocks + pskv_spool_count(&shuffle->spool);
}

static pskv_status load_block(pskv_shuffle *shuffle, uint64_t number, pskv_error *error)
{
    uint64_t own = pskv_permute(number, count_blocks(shuffle), own_key(shuffle));
    if (own >= shuffle->own_blocks)
        return pskv_spool_read(&shuffle->spool, own - shuffle->own_blocks, &shuffle->window, error);
    uint64_t begin =
        pskv_shard_dealt(&shuffle->shard, shuffle->all_blocks, own) * shuffle->block_units;
    pskv_range wanted = {begin, begin + shuffle->block_units};
    const uint64_t *starts = shuffle->starts;
    pskv_status status = PSKV_OK;
    for (size_t i = find_file(shuffle, begin);
         i < dataset_of(shuffle)->num_files && starts[i] < wanted.end && status == PSKV_OK; i++) {
        pskv_file_segment segment = {
            .file = i, .range = pskv_range_within(wanted, starts[i], starts[i + 1] - starts[i])};
        status = copy_segment(shuffle, segment, &shuffle->window, NULL, error);
    }
    return status;
}

static pskv_record_entry entry_at(const pskv_shuffle *shuffle, size_t offset)
{
    pskv_record_entry entry;
    memcpy(&entry, (const char *)shuffle->window.data + offset, sizeof entry);
    return entry;
}

static pskv_status load_window(pskv_shuffle *shuffle, pskv_error *error)
{
    shuffle->window.size = shuffle->order.size = 0;
    shuffle->next_block = shuffle->first_block;
    shuffle->loaded = true;
    while (shuffle->next_block < count_blocks(shuffle) &&
           shuffle->window.size < dataset_of(shuffle)->options.shuffle_bytes) {
        pskv_status status = load_block(shuffle, shuffle->next_block++, error);
        if (status != PSKV_OK)
            return status;
    }
    uint64_t random = pskv_mix(own_key(shuffle) + shuffle->first_block);
    for (size_t at = 0, count = 0; at < shuffle->window.size; count++) {
        if (pskv_byte_vector_add(&shuffle->order, &at, sizeof at, error) != PSKV_OK)
            return PSKV_ERR_MEMORY;
        size_t *order = shuffle->order.data, other = pskv_random_below(&random, count + 1);
        order[count] = order[other];
        order[other] = at;
        at += sizeof(pskv_record_entry) + entry_at(shuffle, at).size;
    }
    return PSKV_OK;
}

pskv_status pskv_shuffle_next(pskv_shuffle *shuffle, pskv_record_entry *entry, const char **data,
                              pskv_error *error)
{
    *data = NULL;
    pskv_status status = shuffle->prepared ? PSKV_OK : prepare(shuffle, error);
    if (status == PSKV_OK && !shuffle->loaded)
        status = load_window(shuffle, error);
    while (status == PSKV_OK && shuffle->taken >= shuffle->order.size / sizeof(size_t)) {
        if (shuffle->next_block >= count_blocks(shuffle))
            return PSKV_OK;
        shuffle->first_block = shuffle->next_block;
        shuffle->taken = 0;
        status = load_window(shuffle, error);
    }
    if (status != PSKV_OK)
        return status;
    const size_t *order = shuffle->order.data;
    const char *window = shuffle->window.data;
    size_t at = order[shuffle->taken++];
    if (shuffle->taken + 4 < shuffle->order.size / sizeof(size_t))
        pskv_memory_prefetch(window + order[shuffle->taken + 4], (size_t)4 * PSKV_CACHE_LINE);
    *entry = entry_at(shuffle, at);
    *data = window + at + sizeof *entry;
    return PSKV_OK;
}

void pskv_shuffle_free(pskv_shuffle *shuffle)
{
    pskv_byte_vector_free(&shuffle->order);
    pskv_byte_vector_free(&shuffle->window);
    pskv_spool_free(&shuffle->spool);
    free(shuffle->starts);
    *shuffle = (pskv_shuffle){0};
}
