#include "tests/sim/image.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/id_layout.h"
#include "common/base/memory.h"
#include "tests/sim/actor.h"

/* One key in one part. */
typedef struct layer {
    const sim_script *script;
    uint32_t key, partition;
    sim_key_image *image;
    bool is_named[SIM_ELEMENTS]; /* as a row or a candidate */
} layer;

typedef struct piece {
    uint64_t number;
    pskv_slice arrays[PSKV_NUM_ARRAYS];
} piece;

uint32_t sim_image_key(const char *name)
{
    return name[0] == SIM_TABLE[0] ? SIM_LIFE_KEY : (uint32_t)(name[1] - '0');
}

static bool is_table(const layer *self)
{
    return self->key == SIM_LIFE_KEY || self->script->keys[self->key].table;
}

static sim_unit *unit_of(const layer *self, uint64_t id)
{
    if (self->key == SIM_LIFE_KEY)
        return &self->image->units[sim_life_row(self->script->life, id)];
    for (uint32_t row = 0; row < SIM_ROWS; row++)
        if (sim_row_id(&self->script->keys[self->key], row) == id)
            return &self->image->units[row];
    sim_fail(self->script->seed, "wrong result: a save has id %" PRIu64 ", which nobody named", id);
}

/* Empties the unit, for what the layer says of it. */
static sim_unit *renew(layer *self, sim_unit *unit)
{
    bool *is_named = &self->is_named[unit - self->image->units];
    if (*is_named)
        sim_fail(self->script->seed, "wrong result: a save lists a unit of key %u twice",
                 self->key);
    *is_named = true;
    memset(unit, 0, sizeof *unit);
    unit->partition = (uint16_t)self->partition;
    return unit;
}

static void read_field(pskv_slice array, size_t index, size_t count, void *to)
{
    if (array.size > 0)
        memcpy(to, array.data + index * (array.size / count), array.size / count);
}

static void add_units(layer *self, const piece *from)
{
    const pskv_slice *arrays = from->arrays;
    size_t count = arrays[PSKV_ARRAY_IDS].size / sizeof(uint64_t);
    if (!is_table(self))
        count =
            arrays[PSKV_ARRAY_VALUE].size /
            (sim_key_is_modelled(&self->script->keys[self->key]) ? sizeof(float) : sizeof(int64_t));
    for (size_t i = 0; i < count; i++) {
        sim_unit *unit = renew(
            self, is_table(self)
                      ? unit_of(self, pskv_id_at(arrays[PSKV_ARRAY_IDS].data, PSKV_ARRAY_OF_IDS, i))
                      : &self->image->units[from->number + i]);
        unit->exists = true;
        read_field(arrays[PSKV_ARRAY_VALUE], i, count, unit->value);
        read_field(arrays[PSKV_ARRAY_SLOT], i, count, unit->state);
        read_field(arrays[PSKV_ARRAY_USES], i, count, &unit->uses);
        read_field(arrays[PSKV_ARRAY_AGES], i, count, &unit->age);
    }
    pskv_saved_candidate candidate = {0};
    count = arrays[PSKV_ARRAY_CANDIDATES].size / sizeof candidate;
    for (size_t i = 0; i < count; i++) {
        read_field(arrays[PSKV_ARRAY_CANDIDATES], i, count, &candidate);
        if (candidate.count == 0 || candidate.count >= self->script->life->options.min_count)
            sim_fail(self->script->seed, "wrong result: a save holds a candidate that is none");
        sim_unit *unit = renew(self, unit_of(self, candidate.id));
        unit->count = candidate.count;
        unit->age = candidate.age;
    }
}

static bool is_here(const layer *self, const sim_unit *unit)
{
    return (unit->exists || unit->count > 0) && unit->partition == self->partition;
}

/* Takes away what the earlier layers have of a table's chunk, and this one says is gone. */
static void take_away(layer *self, const pskv_chunk_counts *counts, pskv_slice removed)
{
    sim_save_counts *saves = &self->script->facts->saves;
    uint64_t ttl = self->key == SIM_LIFE_KEY ? self->script->life->options.ttl : 0;
    uint64_t aged_by = ttl ? counts->version - self->image->counts[self->partition].version : 0;
    for (size_t i = 0; i < removed.size / sizeof(uint64_t); i++, saves->removed++)
        memset(unit_of(self, pskv_id_at(removed.data, PSKV_ARRAY_OF_IDS, i)), 0, sizeof(sim_unit));
    for (sim_unit *unit = self->image->units; unit < self->image->units + SIM_IDS; unit++) {
        if (!is_here(self, unit))
            continue;
        bool has_expired = !counts->is_whole && unit->age + aged_by > ttl;
        saves->expired += has_expired;
        unit->age += (uint32_t)aged_by;
        if (has_expired || counts->is_whole)
            memset(unit, 0, sizeof *unit);
    }
}

static void add_piece(layer *self, const piece *from)
{
    pskv_chunk_counts counts = {0};
    read_field(from->arrays[PSKV_ARRAY_COUNTS], 0, 1, &counts);
    /* A chunk's later pieces have higher numbers than any chunk. */
    if (is_table(self) && from->number < self->script->num_partitions)
        take_away(self, &counts, from->arrays[PSKV_ARRAY_REMOVED]);
    counts.is_whole = false;
    self->image->counts[is_table(self) ? self->partition : from->number] = counts;
    add_units(self, from);
}

static void check_numbers(const layer *self)
{
    const pskv_chunk_counts *counts = &self->image->counts[self->partition];
    uint64_t rows = 0, candidates = 0;
    for (const sim_unit *unit = self->image->units; unit < self->image->units + SIM_IDS; unit++) {
        rows += is_here(self, unit) && unit->exists;
        candidates += is_here(self, unit) && !unit->exists;
    }
    if (rows != counts->rows || candidates != counts->candidates)
        sim_fail(self->script->seed,
                 "wrong result: the layers of a save add up to %" PRIu64 " rows and %" PRIu64
                 " candidates, not %" PRIu64 " and %" PRIu64,
                 rows, candidates, counts->rows, counts->candidates);
}

static void add_key(layer *self, json_t *header, const uint8_t *data)
{
    piece next = {0};
    const char *name;
    json_t *about;
    json_object_foreach(header, name, about)
    {
        size_t length;
        pskv_array array;
        if (sim_image_key(name) != self->key ||
            !pskv_tensor_name_parse(name, &length, &next.number, &array))
            continue;
        const json_t *offsets = json_object_get(about, "data_offsets");
        size_t begin = (size_t)json_integer_value(json_array_get(offsets, 0));
        size_t end = (size_t)json_integer_value(json_array_get(offsets, 1));
        next.arrays[array] = (pskv_slice){NULL, data + begin, end - begin};
        if (array != PSKV_ARRAY_COUNTS) /* which ends a piece */
            continue;
        add_piece(self, &next);
        next = (piece){0};
    }
    if (is_table(self))
        check_numbers(self);
}

void sim_image_apply(sim_image *image, const sim_script *script, uint32_t partition,
                     const uint8_t *part)
{
    uint64_t header_bytes;
    memcpy(&header_bytes, part, sizeof header_bytes);
    part += sizeof header_bytes;
    json_t *header = json_loadb((const char *)part, header_bytes, JSON_REJECT_DUPLICATES, NULL);
    if (!header)
        sim_fail(script->seed, "wrong result: a saved part has no header");
    for (uint32_t key = 0; key <= SIM_LIFE_KEY; key++)
        add_key(&(layer){script, key, partition, .image = &image->keys[key]}, header,
                part + header_bytes);
    json_decref(header);
}
