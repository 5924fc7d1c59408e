#include "common/checkpoint/merge.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

#define MARKS_PER_ID 16
#define IDS_AT_ONCE 1024

static bool is_oldest(const pskv_merge *self, const pskv_saved_piece *piece)
{
    return piece->layer == self->pieces[self->num_pieces - 1].layer;
}

static uint64_t count_units(const pskv_merge *self, const pskv_saved_piece *piece, pskv_array array)
{
    if (array == PSKV_ARRAY_IDS)
        return piece->count;
    if (array == PSKV_ARRAY_CANDIDATES)
        return self->gives_candidates ? piece->num_candidates : 0;
    return self->gives_removed || !is_oldest(self, piece) ? piece->num_removed : 0;
}

/* Whether anything that comes after the piece may name its ids again. */
static bool is_remembered(const pskv_merge *self, const pskv_saved_piece *piece)
{
    return !is_oldest(self, piece) || (self->gives_removed && !piece->counts.is_whole);
}

static pskv_status begin(pskv_merge *self, pskv_error *error)
{
    uint64_t most = 0;
    for (const pskv_saved_piece *each = self->pieces; each < self->pieces + self->num_pieces;
         each++)
        if (is_remembered(self, each))
            most +=
                each->count + count_units(self, each, PSKV_ARRAY_CANDIDATES) + each->num_removed;
    self->num_marks = most * MARKS_PER_ID + 1;
    if (!pskv_id_set_init(&self->decided, most) ||
        !(self->marks = calloc(self->num_marks / 8 + 1, 1)))
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the changed ids of table %s",
                         pskv_quote(self->key->spec.name).text);
    size_t count = self->most_at_once;
    self->block = (pskv_merged){
        PSKV_ARRAY_IDS,
        self->pieces,
        .places = pskv_memory_new(count, sizeof(uint32_t)),
        .ages = pskv_memory_new(count, sizeof(uint32_t)),
        .ids = pskv_memory_new(count, sizeof(uint64_t)),
        .candidates = pskv_memory_new(self->gives_candidates * count, sizeof(pskv_saved_candidate)),
    };
    return PSKV_OK;
}

/* A layer's rows come first, then its candidates, and then its removed ids, as an id that was
 * removed may have come again. */
static void move_on(pskv_merge *self)
{
    pskv_merged *block = &self->block;
    const pskv_saved_piece *end = self->pieces + self->num_pieces;
    block->first = 0;
    if (block->piece + 1 < end && block->piece[1].layer == block->piece->layer) {
        block->piece++;
    } else if (block->array == PSKV_ARRAY_REMOVED) {
        block->piece = block->piece + 1 < end ? block->piece + 1 : NULL;
        block->array = PSKV_ARRAY_IDS;
    } else {
        while (block->piece > self->pieces && block->piece[-1].layer == block->piece->layer)
            block->piece--;
        block->array = block->array == PSKV_ARRAY_IDS ? PSKV_ARRAY_CANDIDATES : PSKV_ARRAY_REMOVED;
    }
}

static pskv_status read_block(pskv_merge *self, pskv_error *error)
{
    pskv_merged *block = &self->block;
    const pskv_saved_file *file = &self->files[block->piece->file];
    bool of_candidates = block->array == PSKV_ARRAY_CANDIDATES;
    pskv_status status =
        pskv_piece_read(file, self->key, block->piece, block->array, block->first, block->span,
                        of_candidates ? (void *)block->candidates : block->ids, error);
    for (size_t i = 0; i < block->span; i++) {
        block->ages[i] = of_candidates ? block->candidates[i].age : 0;
        block->ids[i] = of_candidates ? block->candidates[i].id : block->ids[i];
    }
    if (status == PSKV_OK && block->array == PSKV_ARRAY_IDS && self->key->spec.ttl)
        status = pskv_piece_read(file, self->key, block->piece, PSKV_ARRAY_AGES, block->first,
                                 block->span, block->ages, error);
    return status;
}

static uint64_t mark_of(uint64_t id, uint64_t num_marks)
{
    return (uint64_t)((__uint128_t)(id * UINT64_C(0x9e3779b97f4a7c15)) * num_marks >> 64);
}

static void add_decided(pskv_merge *self, const uint64_t *ids, size_t count, uint32_t *numbers)
{
    pskv_id_set_add_all(&self->decided, ids, PSKV_ARRAY_OF_IDS, count, numbers);
    for (size_t i = 0; i < count; i++) {
        uint64_t mark = mark_of(ids[i], self->num_marks);
        self->marks[mark / 8] |= (uint8_t)(1 << mark % 8);
    }
}

/* As pskv_id_set_find_all. Few of the oldest layer's ids have changed, and the marks rule out most
 * of the others without a branch. */
static void find_decided(const pskv_merge *self, const uint64_t *ids, size_t count,
                         uint32_t *numbers)
{
    uint64_t marked[IDS_AT_ONCE];
    uint32_t places[IDS_AT_ONCE] = {0}, found[IDS_AT_ONCE], absent = self->decided.count;
    for (size_t first = 0; first < count; first += IDS_AT_ONCE) {
        size_t end = PSKV_MIN(count, first + IDS_AT_ONCE), num_marked = 0;
        /* A loop of its own, where no miss of the cache waits for the one before. */
        for (size_t i = first; i < end; i++) {
            uint64_t mark = mark_of(ids[i], self->num_marks);
            numbers[i] = self->marks[mark / 8] >> mark % 8 & 1;
        }
        for (size_t i = first; i < end; i++) {
            marked[num_marked] = ids[i];
            places[num_marked] = (uint32_t)i;
            num_marked += numbers[i];
            numbers[i] = absent;
        }
        pskv_id_set_find_all(&self->decided, marked, num_marked, found);
        for (size_t i = 0; i < num_marked; i++)
            numbers[places[i]] = found[i];
    }
}

/* An id that has expired in one layer has in the older ones too. */
static void choose(pskv_merge *self)
{
    pskv_merged *block = &self->block;
    uint64_t ttl = self->key->spec.ttl, aged_by = 0;
    if (ttl && block->array != PSKV_ARRAY_REMOVED)
        aged_by = self->pieces->counts.version - block->piece->counts.version;
    uint32_t known = self->decided.count, *numbers = block->places;
    if (is_remembered(self, block->piece))
        add_decided(self, block->ids, block->span, numbers);
    else
        find_decided(self, block->ids, block->span, numbers);
    for (uint32_t i = 0; i < block->span; i++) {
        uint64_t age = block->ages[i] + aged_by;
        bool counts = numbers[i] >= known && age <= ttl;
        block->places[block->count] = i;
        block->ids[block->count] = block->ids[i];
        block->ages[block->count] = (uint32_t)age;
        block->count += counts;
    }
    if (block->array == PSKV_ARRAY_REMOVED && !self->gives_removed)
        block->count = 0;
}

pskv_status pskv_merge_next(pskv_merge *self, pskv_error *error)
{
    pskv_merged *block = &self->block;
    if (!block->ids && begin(self, error) != PSKV_OK)
        return PSKV_ERR_MEMORY;
    block->first += block->span;
    block->count = block->span = 0;
    while (block->piece && block->first == count_units(self, block->piece, block->array))
        move_on(self);
    if (!block->piece)
        return PSKV_OK;
    block->span =
        PSKV_MIN(count_units(self, block->piece, block->array) - block->first, self->most_at_once);
    pskv_status status = read_block(self, error);
    if (status == PSKV_OK)
        choose(self);
    return status;
}

void pskv_merge_clear(pskv_merge *self)
{
    pskv_id_set_clear(&self->decided);
    free(self->marks);
    free(self->block.places);
    free(self->block.ages);
    free(self->block.ids);
    free(self->block.candidates);
}
