/* What a view keeps of an array whose units change one by one: a record of each, as it was before
 * its first change. Records lie in segments by their numbers, so that they can be let go in order.
 */
#pragma once

#include "server/store/budget.h"
#include "server/table/bits.h"

#define PSKV_KEPT_SEGMENT 1024

typedef struct pskv_kept_segment {
    uint8_t *records;
    uint16_t count, capacity;
    uint16_t places[]; /* of each unit, 1 + its place among the records; or 0 */
} pskv_kept_segment;

typedef struct pskv_kept {
    pskv_budget *budget; /* borrowed */
    size_t record_bytes;
    uint32_t count;               /* of the units */
    uint32_t released;            /* the segments before this one are gone */
    pskv_bits needed;             /* the units that must be kept before they change */
    pskv_kept_segment **segments; /* NULL until one has been kept */
    bool is_lost;                 /* memory was refused */
} pskv_kept;

void pskv_kept_init(pskv_kept *self, pskv_budget *budget, uint32_t count, size_t record_bytes);
/* Returns where to write the record of a unit that is needed; or NULL, if memory is refused. */
uint8_t *pskv_kept_add(pskv_kept *self, uint32_t number);
/* The units before `end` are needed no more. */
void pskv_kept_release(pskv_kept *self, uint32_t end);
void pskv_kept_clear(pskv_kept *self);

/* NULL unless the unit has been kept. It holds until another is. */
static inline const uint8_t *pskv_kept_find(const pskv_kept *self, uint32_t number)
{
    const pskv_kept_segment *segment =
        self->segments ? self->segments[number / PSKV_KEPT_SEGMENT] : NULL;
    size_t place = segment ? segment->places[number % PSKV_KEPT_SEGMENT] : 0;
    return place ? segment->records + (place - 1) * self->record_bytes : NULL;
}
