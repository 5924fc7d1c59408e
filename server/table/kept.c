#include "server/table/kept.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

static size_t count_segments(const pskv_kept *self)
{
    return ((size_t)self->count + PSKV_KEPT_SEGMENT - 1) / PSKV_KEPT_SEGMENT;
}

/* Without its records. */
static size_t segment_bytes(const pskv_kept *self)
{
    return sizeof(pskv_kept_segment) + PSKV_MIN(self->count, PSKV_KEPT_SEGMENT) * sizeof(uint16_t);
}

void pskv_kept_init(pskv_kept *self, pskv_budget *budget, uint32_t count, size_t record_bytes)
{
    *self = (pskv_kept){budget, record_bytes, .count = count};
    pskv_bits_fill(&self->needed, count);
}

static bool grow(const pskv_kept *self, pskv_kept_segment *segment)
{
    size_t capacity = PSKV_MIN(segment->capacity + segment->capacity / 2 + 1, PSKV_KEPT_SEGMENT);
    uint8_t *records = realloc(segment->records, capacity * self->record_bytes);
    if (!records)
        return false;
    self->budget->pinned_bytes += (capacity - segment->capacity) * self->record_bytes;
    segment->records = records;
    segment->capacity = (uint16_t)capacity;
    return true;
}

uint8_t *pskv_kept_add(pskv_kept *self, uint32_t number)
{
    pskv_bits_unset(self->needed, number);
    if (!self->segments)
        self->segments = pskv_memory_new(count_segments(self), sizeof(pskv_kept_segment *));
    pskv_kept_segment **place = &self->segments[number / PSKV_KEPT_SEGMENT];
    if (!*place && (*place = calloc(1, segment_bytes(self))))
        self->budget->pinned_bytes += segment_bytes(self);
    pskv_kept_segment *segment = *place;
    if (!segment || (segment->count == segment->capacity && !grow(self, segment))) {
        self->is_lost = true;
        return NULL;
    }
    segment->places[number % PSKV_KEPT_SEGMENT] = ++segment->count;
    return segment->records + (segment->count - 1) * self->record_bytes;
}

void pskv_kept_release(pskv_kept *self, uint32_t end)
{
    size_t last = end < self->count ? end / PSKV_KEPT_SEGMENT : count_segments(self);
    for (; self->released < last; self->released++) {
        size_t words = PSKV_KEPT_SEGMENT / 64, first = self->released * words;
        memset(self->needed.words + first, 0,
               PSKV_MIN(words, self->needed.num_words - first) * sizeof(uint64_t));
        pskv_kept_segment *segment = self->segments ? self->segments[self->released] : NULL;
        if (!segment)
            continue;
        self->budget->pinned_bytes -= segment_bytes(self) + segment->capacity * self->record_bytes;
        free(segment->records);
        free(segment);
        self->segments[self->released] = NULL;
    }
}

void pskv_kept_clear(pskv_kept *self)
{
    pskv_kept_release(self, self->count);
    pskv_bits_clear(&self->needed);
    free((void *)self->segments);
    self->segments = NULL;
}
