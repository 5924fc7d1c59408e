#include "worker/lib/rows/lookup.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"

static uint64_t id_in(const pskv_id_list *list, size_t index)
{
    return list->ids ? pskv_id_at(list->ids, list->layout, index) : index;
}

pskv_status pskv_id_list_check(const pskv_id_list *list, pskv_error *error)
{
    const pskv_key_spec *spec = list->spec;
    for (size_t i = 0; spec->rows && i < list->count; i++)
        if (id_in(list, i) >= spec->rows)
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "table %s has %" PRIu64 " rows, but id %" PRIu64
                             " (at position %zu) lies past them",
                             pskv_quote(spec->name).text, spec->rows, id_in(list, i), i);
    return PSKV_OK;
}

/* Writes the number that each of the list's ids has in the set, and returns whether it has padding.
 * The ids between two of padding that is skipped are added together. */
static bool number_ids(const pskv_id_list *list, pskv_id_set *set, uint32_t *numbers)
{
    for (size_t i = 0; !list->ids && i < list->count; i++)
        numbers[i] = pskv_id_set_add(set, i);
    bool has_padding = false;
    for (size_t first = 0, end; list->ids && first < list->count; first = end + 1) {
        end = list->padding == PSKV_PADDING_SKIPPED ? first : list->count;
        while (end < list->count && id_in(list, end) != list->padding_id)
            end++;
        pskv_id_set_add_all(set, (const uint8_t *)list->ids + first * list->layout.stride,
                            list->layout, end - first, numbers + first);
        if (end < list->count) {
            numbers[end] = PSKV_NO_PLACE;
            has_padding = true;
        }
    }
    return has_padding;
}

/* Sorts the set's ids into the table by chunk, and writes the place that each number gets. Returns
 * whether all lie within the table. */
static bool deal(pskv_lookup_table *table, const pskv_id_set *set, uint32_t *place_of)
{
    const pskv_key_spec *spec = table->spec;
    uint32_t *restrict starts = table->starts, count = set->count;
    pskv_id_layout query = pskv_key_query(spec);
    uint64_t highest = 0;
    memset(starts, 0, (spec->num_chunks + 1) * sizeof *starts);
    for (uint32_t i = 0; i < count; i++) {
        place_of[i] = pskv_key_chunk_of_row(spec, set->ids[i]);
        starts[place_of[i] + 1]++;
        highest = PSKV_MAX(highest, set->ids[i]);
    }
    /* Each entry is moved one along, where counting up leaves it as the next chunk's start. */
    for (uint32_t chunk = 1, first = 0; chunk <= spec->num_chunks; chunk++) {
        uint32_t own = starts[chunk];
        starts[chunk] = first;
        first += own;
    }
    for (uint32_t i = 0; i < count; i++) {
        place_of[i] = starts[place_of[i] + 1]++;
        pskv_id_put(table->ids, query, place_of[i], set->ids[i]);
    }
    table->count = count;
    return !spec->rows || highest < spec->rows;
}

/* `place_of[-1]` is PSKV_NO_PLACE. */
static void place_ids(pskv_lookup_feature *feature, const uint32_t *place_of)
{
    pskv_id_layout query = pskv_key_query(feature->table->spec);
    uint32_t *places = feature->bags.places;
    for (size_t i = 0, count = feature->bags.count; i < count; i++)
        places[i] = place_of[(int32_t)places[i]];
    for (uint32_t i = 0; feature->padding == PSKV_PADDING_FROZEN && i < feature->bags.count; i++) {
        if (pskv_id_at(feature->table->ids, query, places[i]) == feature->padding_id) {
            feature->bags.frozen_place = places[i];
            feature->bags.has_padding = true;
        }
    }
}

/* Until this, a table's count is that of its features' ids. */
static pskv_status fill_table(pskv_lookup *lookup, pskv_lookup_table *table,
                              const pskv_id_list *lists, pskv_id_set *set, uint32_t *place_of,
                              pskv_error *error)
{
    pskv_id_set_reset(set, table->count);
    for (pskv_lookup_feature *each = table->features; each; each = each->next)
        each->bags.has_padding =
            number_ids(&lists[each - lookup->features], set, each->bags.places);
    bool is_within = deal(table, set, place_of);
    for (pskv_lookup_feature *each = table->features; each; each = each->next) {
        if (!is_within && pskv_id_list_check(&lists[each - lookup->features], error) != PSKV_OK)
            return PSKV_ERR_ARGUMENT;
        place_ids(each, place_of);
    }
    return PSKV_OK;
}

/* Links each table's features in their order, and counts its ids. */
static pskv_status list_tables(pskv_lookup *lookup, const pskv_id_list *lists, pskv_error *error)
{
    for (size_t i = 0; i < lookup->num_features; i++) {
        const pskv_id_list *list = &lists[i];
        pskv_lookup_table *table = list->first == i ? &lookup->tables[lookup->num_tables++]
                                                    : lookup->features[list->first].table;
        if (list->count > PSKV_MAX_IDS - table->count)
            return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s takes at most 2^30 ids in a call",
                             pskv_quote(list->spec->name).text);
        table->spec = list->spec;
        table->num_chunks = list->spec->num_chunks;
        table->creates |= list->creates;
        table->count += (uint32_t)list->count;
        lookup->features[i] =
            (pskv_lookup_feature){table, .padding = list->padding, .padding_id = list->padding_id,
                                  .bags = {(uint32_t)list->count, .frozen_place = PSKV_NO_PLACE,
                                           .num_bags = (uint32_t)list->count}};
    }
    for (pskv_lookup_feature *each = lookup->features + lookup->num_features;
         each-- > lookup->features;) {
        each->next = each->table->features;
        each->table->features = each;
    }
    return PSKV_OK;
}

static pskv_status fill_tables(pskv_lookup *lookup, const pskv_id_list *lists, pskv_error *error)
{
    size_t num_ids = 0, id_bytes = 0, num_starts = 0, most_ids = 0;
    for (size_t i = 0; i < lookup->num_tables; i++) {
        num_ids += lookup->tables[i].count;
        id_bytes += lookup->tables[i].count * pskv_key_id_bytes(lookup->tables[i].spec);
        num_starts += lookup->tables[i].spec->num_chunks + 1;
        most_ids = PSKV_MAX(most_ids, lookup->tables[i].count);
    }
    pskv_id_set set;
    size_t bytes = id_bytes + (num_ids + num_starts + most_ids + 1) * 4;
    if (pskv_id_set_init(&set, most_ids))
        lookup->numbers = pskv_pool_take(lookup->context.pool, bytes);
    if (!lookup->numbers) {
        pskv_id_set_clear(&set);
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to look up %zu ids", num_ids);
    }
    uint8_t *ids = lookup->numbers->data;
    uint32_t *place_of = (uint32_t *)(ids + id_bytes) + 1, *next = place_of + most_ids;
    place_of[-1] = PSKV_NO_PLACE;
    for (size_t i = 0; i < lookup->num_features; next += lookup->features[i++].bags.count)
        lookup->features[i].bags.places = next;
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < lookup->num_tables && status == PSKV_OK; i++) {
        pskv_lookup_table *table = &lookup->tables[i];
        table->ids = ids;
        table->starts = next;
        status = fill_table(lookup, table, lists, &set, place_of, error);
        ids += table->count * pskv_key_id_bytes(table->spec);
        next += table->spec->num_chunks + 1;
    }
    pskv_id_set_clear(&set);
    return status;
}

pskv_status pskv_lookup_new(const pskv_row_context *context, const pskv_id_list *lists,
                            size_t count, pskv_lookup **lookup, pskv_error *error)
{
    pskv_lookup *made = pskv_memory_new(1, sizeof *made + count * sizeof *made->features);
    made->references = 1;
    made->context = *context;
    made->tables = pskv_memory_new(count, sizeof *made->tables);
    made->num_features = count;
    pskv_status status = list_tables(made, lists, error);
    if (status == PSKV_OK)
        status = fill_tables(made, lists, error);
    if (status == PSKV_OK)
        *lookup = made;
    else
        pskv_lookup_free(made);
    return status;
}

pskv_lookup *pskv_lookup_ref(pskv_lookup *lookup)
{
    lookup->references++;
    return lookup;
}

void pskv_lookup_forget_bags(pskv_bag_list *bags)
{
    free(bags->starts);
    free(bags->weights);
    free(bags->winners);
    bags->starts = bags->weights = bags->winners = NULL;
    bags->pooling = PSKV_POOL_NONE;
    bags->num_bags = bags->count;
}

void pskv_lookup_free(pskv_lookup *lookup)
{
    if (!lookup || --lookup->references > 0)
        return;
    for (size_t i = 0; i < lookup->num_features; i++)
        pskv_lookup_forget_bags(&lookup->features[i].bags);
    for (size_t i = 0; lookup->room && i < lookup->num_tables; i++)
        for (uint32_t chunk = 0; chunk < lookup->tables[i].num_chunks; chunk++)
            pskv_buffer_unref(lookup->tables[i].messages[chunk]);
    pskv_buffer_unref(lookup->numbers);
    pskv_buffer_unref(lookup->room);
    pskv_buffer_unref(lookup->pointers);
    free(lookup->tables);
    free(lookup);
}

static size_t room_for(const pskv_lookup_table *table)
{
    size_t bytes = table->count * pskv_key_row_bytes(table->spec);
    return (bytes + PSKV_CACHE_LINE - 1) & -PSKV_CACHE_LINE;
}

static void point_at(const void **rows, size_t count, const uint8_t *first, size_t row_bytes)
{
    for (size_t i = 0; i < count; i++)
        rows[i] = first + i * row_bytes;
}

bool pskv_lookup_make_room(pskv_lookup *lookup)
{
    if (lookup->room)
        return true;
    pskv_lookup_table *end = lookup->tables + lookup->num_tables, *table;
    size_t bytes = 0, num_pointers = 0;
    for (table = lookup->tables; table < end; table++) {
        bytes += room_for(table);
        num_pointers += table->num_chunks + table->count;
    }
    pskv_buffer_unref(lookup->pointers);
    lookup->pointers = pskv_pool_take(lookup->context.pool, num_pointers * sizeof(void *));
    lookup->room = lookup->pointers ? pskv_pool_take(lookup->context.pool, bytes) : NULL;
    if (!lookup->room)
        return false;
    uint8_t *room = lookup->room->data, *pointers = lookup->pointers->data;
    for (table = lookup->tables; table < end; room += room_for(table++)) {
        table->room = room;
        table->messages = (pskv_buffer **)memset(pointers, 0, table->num_chunks * sizeof(void *));
        table->rows = (const void **)(table->messages + table->num_chunks);
        pointers = (uint8_t *)(table->rows + table->count);
        point_at(table->rows, table->count, room, pskv_key_row_bytes(table->spec));
    }
    return true;
}

void pskv_lookup_keep_rows(const pskv_lookup_table *table, uint32_t chunk, pskv_slice rows)
{
    pskv_buffer *former = table->messages[chunk];
    size_t first = table->starts[chunk], row_bytes = pskv_key_row_bytes(table->spec);
    if (rows.owner || former)
        point_at(table->rows + first, table->starts[chunk + 1] - first,
                 rows.owner ? rows.data : table->room + first * row_bytes, row_bytes);
    table->messages[chunk] = pskv_buffer_ref(rows.owner);
    pskv_buffer_unref(former);
}

uint32_t pskv_lookup_dim(const pskv_lookup *lookup, uint64_t feature, pskv_dtype *dtype)
{
    if (!lookup || feature >= lookup->num_features)
        return 0;
    const pskv_key_spec *spec = lookup->features[feature].table->spec;
    if (dtype)
        *dtype = pskv_dtype_wide(spec->dtype);
    return (uint32_t)spec->count;
}

static bool has_ids(const pskv_lookup_feature *feature, const uint64_t *ids)
{
    const uint8_t *own = feature->table->ids;
    pskv_id_layout query = pskv_key_query(feature->table->spec);
    for (size_t i = 0; i < feature->bags.count; i++) {
        uint32_t place = feature->bags.places[i];
        if (ids[i] !=
            (place == PSKV_NO_PLACE ? feature->padding_id : pskv_id_at(own, query, place)))
            return false;
    }
    return true;
}

int pskv_lookup_matches(const pskv_lookup *lookup, const pskv_feature *features,
                        uint64_t num_features)
{
    if (!lookup || num_features != lookup->num_features || (num_features > 0 && !features))
        return false;
    for (size_t i = 0; i < num_features; i++) {
        const pskv_lookup_feature *own = &lookup->features[i];
        const pskv_feature *given = &features[i];
        if (given->count != own->bags.count || given->padding != own->padding ||
            (given->padding && given->padding_id != own->padding_id) || !given->key ||
            strcmp(given->key, own->table->spec->name) != 0 || (given->count > 0 && !given->ids) ||
            !has_ids(own, given->ids))
            return false;
    }
    return true;
}
