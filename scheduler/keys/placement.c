/* Cutting keys into chunks, so that every server gets its share of the bytes. */
#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "scheduler/keys/registry.h"

/* A partition's bookkeeping. Counting it also spreads keys that have no bytes. */
#define KEY_OVERHEAD_BYTES 512
#define CHUNK_OVERHEAD_BYTES 256
/* Chunks start on a cache line in every dtype. */
#define ALIGN_ELEMENTS 32
#define FEWEST_EVICTING_ROWS 1024
#define EVICTING_CHUNKS_PER_SERVER 4
/* Each chunk of a table takes a piece of every push, so one that cannot grow large has few. */
#define TABLE_CHUNK_BYTES ((uint64_t)8 << 20)
/* A message costs as much as a few hundred KiB do, so chunks are large. But a worker has at least
 * one on its way to each server, and must have memory for them all. */
#define LARGEST_CHUNK_BYTES ((uint64_t)1 << 20)
#define MOST_SERVERS_FOR_LARGEST 8
#define SMALLEST_CHUNK_BYTES ((uint64_t)32 << 10)
#define SLOW_CHUNKS_PER_SECOND 500

static uint64_t largest_chunk_bytes(const pskv_job *job)
{
    return LARGEST_CHUNK_BYTES >> (job->num_servers > MOST_SERVERS_FOR_LARGEST);
}

static uint64_t chunk_bytes(const pskv_registry *self)
{
    if (self->chunk_bytes)
        return self->chunk_bytes;
    uint64_t bytes = largest_chunk_bytes(self->job);
    /* With unequal shares, links wait for each other, so each window needs several chunks. */
    uint64_t per_second = SLOW_CHUNKS_PER_SECOND << self->job->has_unequal_shares;
    while (self->job->slow_rate && bytes > SMALLEST_CHUNK_BYTES &&
           bytes * per_second > self->job->slow_rate)
        bytes /= 2;
    return bytes;
}

void pskv_placement_note_rate(pskv_registry *self, uint64_t slow_rate)
{
    self->job->slow_rate = slow_rate;
    if (slow_rate)
        pskv_log_write(&self->job->log, PSKV_LOG_INFO,
                       "worker 0's link carries %s a second, so windows start small and chunks are "
                       "about %s; PSKV_WINDOW_BYTES and PSKV_CHUNK_BYTES override that",
                       pskv_phrase_bytes(slow_rate).text,
                       pskv_phrase_bytes(chunk_bytes(self)).text);
}

static uint64_t divide_up(uint64_t amount, uint64_t unit)
{
    return (amount + unit - 1) / unit;
}

/* The partitions that a key may use. The servers have their shares in any `period` of them. */
typedef struct range {
    uint32_t first, count, period;
} range;

/* What a server is the primary of. */
typedef struct burden {
    uint64_t placed_bytes, dense_bytes;
    uint32_t in_range; /* partitions */
} burden;

static void count_burdens(const pskv_partition_map *map, range within, burden *burdens)
{
    memset(burdens, 0, map->job->num_servers * sizeof *burdens);
    for (uint32_t i = 0; i < map->num_partitions; i++) {
        burdens[map->holdings[i].primary].placed_bytes += map->holdings[i].placed_bytes;
        burdens[map->holdings[i].primary].dense_bytes += map->holdings[i].dense_bytes;
        burdens[map->holdings[i].primary].in_range += i - within.first < within.count;
    }
}

/* Small keys fill one partition with a chunk's worth before the next, so that those that were made
 * together travel as one batch. Tables are dealt evenly, for the server's threads. */
static uint64_t fullness(const pskv_holding *holding, const pskv_key_spec *spec)
{
    return spec->table ? holding->table_chunks : holding->placed_bytes / LARGEST_CHUNK_BYTES;
}

/* A partition of the server that is furthest below its share. */
static uint32_t choose_first(const pskv_partition_map *map, range within, const burden *burdens,
                             const pskv_key_spec *spec)
{
    uint64_t bytes = PSKV_MIN(spec->count, spec->chunk_elements) * pskv_dtype_size(spec->dtype);
    uint32_t count =
        within.count == map->num_partitions ? within.count : within.count - spec->spread + 1;
    uint32_t best = within.first;
    double least = INFINITY;
    for (uint32_t i = within.first; i < within.first + count; i++) {
        const pskv_holding *holding = &map->holdings[i];
        const burden *all = &burdens[holding->primary];
        double load = (double)(all->placed_bytes + bytes) / all->in_range;
        if (load < least ||
            (load == least && fullness(holding, spec) < fullness(&map->holdings[best], spec))) {
            least = load;
            best = i;
        }
    }
    return best;
}

static void cut_dense(const pskv_registry *self, uint32_t period, pskv_key_spec *spec)
{
    uint64_t most = chunk_bytes(self) / pskv_dtype_size(spec->dtype), elements = most;
    /* A key that is near the largest chunk is still worth sharing out. It is cut into whole
     * periods, unless that would make the chunks inefficiently small. */
    if (spec->count > (self->chunk_bytes ? most : most / 2))
        elements = divide_up(spec->count, divide_up(spec->count, period * most) * period);
    elements = divide_up(PSKV_MAX(elements, most / 8), ALIGN_ELEMENTS) * ALIGN_ELEMENTS;
    spec->chunk_elements = (uint32_t)PSKV_MIN(elements, most);
    spec->num_chunks =
        (uint32_t)PSKV_MIN(divide_up(PSKV_MAX(spec->count, 1), spec->chunk_elements), UINT32_MAX);
}

/* A table has a chunk in every partition, unless it is small or evicts. */
static pskv_status cut_table(const pskv_registry *self, pskv_key_spec *spec, pskv_error *error)
{
    uint64_t rows_that_fit = spec->max_bytes / pskv_key_row_cost(spec);
    /* Each part of a request waits for the one before it, so a slow link wants no smaller ones. */
    uint64_t piece_bytes = self->chunk_bytes
                               ? PSKV_MIN(4 * self->chunk_bytes, PSKV_MAX_PAYLOAD_BYTES / 2)
                               : 2 * LARGEST_CHUNK_BYTES;
    spec->chunk_elements = (uint32_t)PSKV_MAX(1, piece_bytes / pskv_key_record_bytes(spec));
    spec->num_chunks = self->partitions->num_partitions;
    uint32_t num_servers = self->job->num_servers;
    uint64_t rows_in_chunk = divide_up(TABLE_CHUNK_BYTES, pskv_key_row_cost(spec));
    if (spec->max_bytes == 0 && spec->rows > 0 && spec->rows / spec->num_chunks < rows_in_chunk)
        spec->num_chunks =
            num_servers * (uint32_t)divide_up(spec->rows, rows_in_chunk * num_servers);
    if (spec->max_bytes == 0)
        return PSKV_OK;
    if (rows_that_fit == 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "table %s: max_bytes is less than the %zu bytes that one row takes",
                         pskv_quote(spec->name).text, pskv_key_row_cost(spec));
    /* Each chunk evicts by itself, which is fair to hot rows only if it has many. A saved table
     * that is full fits only one that is cut as it was, so these numbers cannot change. */
    spec->num_chunks = PSKV_MIN(spec->num_chunks, num_servers * EVICTING_CHUNKS_PER_SERVER);
    if (rows_that_fit / spec->num_chunks < FEWEST_EVICTING_ROWS)
        spec->num_chunks =
            (uint32_t)PSKV_MAX(1, PSKV_MIN(num_servers, rows_that_fit / FEWEST_EVICTING_ROWS));
    return PSKV_OK;
}

/* The dense elements in the partition of chunk `first`, the key's lowest there. A table's server
 * counts its rows as they appear. */
static uint64_t share_elements(const pskv_key_spec *spec, uint32_t first)
{
    uint64_t chunks = pskv_key_chunks_from(spec, first);
    uint32_t last = first + (uint32_t)(chunks - 1) * spec->spread;
    return spec->table ? 0
                       : (chunks - 1) * spec->chunk_elements + pskv_key_chunk_elements(spec, last);
}

static uint64_t share_overhead_bytes(const pskv_key_spec *spec, uint32_t first)
{
    return KEY_OVERHEAD_BYTES + (uint64_t)pskv_key_chunks_from(spec, first) * CHUNK_OVERHEAD_BYTES;
}

static pskv_holding *holding_of(const pskv_partition_map *map, const pskv_key_spec *spec,
                                uint32_t chunk)
{
    return &map->holdings[pskv_key_partition(spec, chunk, map->num_partitions)];
}

/* Only the server knows what its tables have grown to. */
static uint64_t held_bytes(const pskv_node *server, const burden *own)
{
    uint64_t reported =
        PSKV_MAX(server->stats.stored_bytes, own->dense_bytes + server->stats.table_bytes);
    return PSKV_MAX(reported, own->placed_bytes);
}

static bool has_room(const pskv_partition_map *map, const burden *burdens, uint32_t rank,
                     uint64_t bytes)
{
    return bytes == 0 || held_bytes(&map->job->servers[rank], &burdens[rank]) + bytes <=
                             map->rooms[rank].told.primary_bytes;
}

/* The caller says in front of the message what has no room. */
static pskv_status refuse(const pskv_partition_map *map, const burden *burdens, uint32_t rank,
                          uint64_t bytes, pskv_error *error)
{
    const pskv_node *server = &map->job->servers[rank];
    return pskv_fail(error, PSKV_ERR_MEMORY,
                     "it needs %s of %s, which holds %s of its %s%s; add servers, or raise "
                     "PSKV_SERVER_MEMORY",
                     pskv_phrase_bytes(bytes).text, pskv_node_name(server).text,
                     pskv_phrase_bytes(held_bytes(server, &burdens[rank])).text,
                     pskv_phrase_bytes(map->rooms[rank].told.primary_bytes).text,
                     map->job->replicas > 1 ? " beside the backups" : "");
}

static void count_needs(const pskv_partition_map *map, const pskv_key_spec *spec, uint64_t *needed)
{
    memset(needed, 0, map->job->num_servers * sizeof *needed);
    size_t element_bytes =
        pskv_dtype_size(spec->dtype) + pskv_optimizer_state_bytes(&spec->optimizer, spec->dtype);
    for (uint32_t chunk = 0; chunk < spec->spread; chunk++)
        needed[holding_of(map, spec, chunk)->primary] +=
            share_overhead_bytes(spec, chunk) + share_elements(spec, chunk) * element_bytes;
}

static pskv_status check_room(const pskv_partition_map *map, const burden *burdens,
                              const pskv_key_spec *spec, pskv_error *error)
{
    uint64_t needed[PSKV_MAX_SERVERS];
    count_needs(map, spec, needed);
    for (uint32_t rank = 0; rank < map->job->num_servers; rank++) {
        if (has_room(map, burdens, rank, needed[rank]))
            continue;
        refuse(map, burdens, rank, needed[rank], error);
        pskv_error_prefix(error, "no room for key %s", pskv_quote(spec->name).text);
        return PSKV_ERR_MEMORY;
    }
    return PSKV_OK;
}

static pskv_status plan(const pskv_registry *self, range within, pskv_key_spec *spec,
                        pskv_error *error)
{
    const pskv_partition_map *map = self->partitions;
    burden burdens[PSKV_MAX_SERVERS];
    count_burdens(map, within, burdens);
    if (!spec->table)
        cut_dense(self, within.period, spec);
    else if (cut_table(self, spec, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    spec->id = 0;
    spec->spread = PSKV_MIN(spec->num_chunks, within.count);
    spec->first_partition = choose_first(map, within, burdens, spec);
    if (self->num_keys == PSKV_MAX_KEYS || !pskv_key_check_placement(spec, map->num_partitions))
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no room for key %s: a job has at most 2^22 keys, of 2^31 chunks each",
                         pskv_quote(spec->name).text);
    return check_room(map, burdens, spec, error);
}

/* Room comes before balance: a key that does not fit goes more and more to the other servers. */
pskv_status pskv_placement_plan(pskv_registry *self, pskv_key_spec *spec, pskv_error *error)
{
    const pskv_partition_map *map = self->partitions;
    uint32_t all = map->num_partitions, spare = map->num_spare;
    range balanced = {0, map->num_balanced, map->period};
    if (spare == 0)
        return plan(self, balanced, spec, error);
    if (!spec->table && plan(self, balanced, spec, NULL) == PSKV_OK)
        return PSKV_OK;
    pskv_status status = plan(self, (range){0, all, all}, spec, error);
    if (status != PSKV_OK && !spec->table &&
        plan(self, (range){all - spare, spare, spare}, spec, NULL) == PSKV_OK)
        return PSKV_OK;
    return status;
}

bool pskv_placement_secure(pskv_registry *self, const pskv_key_spec *spec)
{
    uint64_t needed[PSKV_MAX_SERVERS];
    count_needs(self->partitions, spec, needed);
    return pskv_memory_secure(self->partitions, needed);
}

static void add_dense(pskv_partition_map *map, const pskv_key_spec *spec, size_t element_bytes)
{
    for (uint32_t chunk = 0; chunk < spec->spread; chunk++) {
        uint64_t bytes = share_elements(spec, chunk) * element_bytes;
        holding_of(map, spec, chunk)->placed_bytes += bytes;
        holding_of(map, spec, chunk)->dense_bytes += bytes;
    }
}

void pskv_placement_reserve(pskv_registry *self, const pskv_registered_key *key)
{
    const pskv_key_spec *spec = &key->spec;
    for (uint32_t chunk = 0; chunk < spec->spread; chunk++) {
        pskv_holding *holding = holding_of(self->partitions, spec, chunk);
        holding->placed_bytes += share_overhead_bytes(spec, chunk);
        holding->table_chunks += spec->table;
    }
    add_dense(self->partitions, spec, pskv_dtype_size(spec->dtype) + key->state_bytes);
}

pskv_room pskv_placement_secure_growth(pskv_registry *self, const pskv_state_need *needs,
                                       size_t count, pskv_error *error)
{
    const pskv_partition_map *map = self->partitions;
    burden burdens[PSKV_MAX_SERVERS];
    uint64_t needed[PSKV_MAX_SERVERS] = {0};
    const char *culprit = NULL; /* the first key that does not fit */
    uint32_t full = 0;
    count_burdens(map, (range){0}, burdens);
    for (size_t i = 0; i < count; i++) {
        const pskv_registered_key *key = self->keys[needs[i].key];
        for (uint32_t chunk = 0; chunk < key->spec.spread && needs[i].bytes > key->state_bytes;
             chunk++) {
            uint32_t rank = holding_of(map, &key->spec, chunk)->primary;
            needed[rank] += share_elements(&key->spec, chunk) * (needs[i].bytes - key->state_bytes);
            if (!culprit && !has_room(map, burdens, rank, needed[rank])) {
                culprit = key->name;
                full = rank;
            }
        }
    }
    if (!culprit)
        return pskv_memory_secure(self->partitions, needed) ? PSKV_ROOM_KEPT : PSKV_ROOM_ASKED_FOR;
    refuse(map, burdens, full, needed[full], error);
    pskv_error_prefix(error, "no room for the optimizer's state of key %s%s",
                      pskv_quote(culprit).text, count > 1 ? " and the other keys" : "");
    return PSKV_ROOM_LACKING;
}

bool pskv_placement_grow(pskv_registry *self, pskv_registered_key *key, uint32_t state_bytes)
{
    if (key->spec.table || state_bytes <= key->state_bytes)
        return false;
    add_dense(self->partitions, &key->spec, state_bytes - key->state_bytes);
    key->state_bytes = state_bytes;
    return true;
}
