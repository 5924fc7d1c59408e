/* Where a dense key's chunks lie when some are lighter than others. Chunks go round the partitions
 * in laps, and a chunk's place in its lap decides its size. */
#include "common/base/memory.h"
#include "common/model/key.h"

static uint32_t lights_before(const pskv_key_laps *laps, uint32_t place)
{
    uint32_t count = 0;
    for (uint32_t word = 0; word * 64 < place; word++) {
        uint32_t bits = PSKV_MIN(place - word * 64, 64);
        count += (uint32_t)__builtin_popcountll(laps->light[word] << (64 - bits));
    }
    return count;
}

static uint64_t start_in_lap(const pskv_key_spec *spec, uint32_t place)
{
    uint64_t lights = lights_before(&spec->laps, place);
    return lights * spec->laps.light_elements + (place - lights) * spec->chunk_elements;
}

uint64_t pskv_key_uneven_start(const pskv_key_spec *spec, uint32_t chunk)
{
    uint32_t length = spec->laps.length;
    return chunk / length * start_in_lap(spec, length) + start_in_lap(spec, chunk % length);
}

uint64_t pskv_key_chunk_of_element(const pskv_key_spec *spec, uint64_t element)
{
    uint32_t length = spec->laps.length, place = 0;
    if (length == 0)
        return element / spec->chunk_elements;
    uint64_t lap_elements = start_in_lap(spec, length);
    while (start_in_lap(spec, place + 1) <= element % lap_elements)
        place++;
    return element / lap_elements * length + place;
}

uint32_t pskv_key_heavy_chunks_before_lap(const pskv_key_spec *spec, uint32_t chunk)
{
    uint32_t length = spec->laps.length;
    return chunk / length * (length - lights_before(&spec->laps, length));
}
