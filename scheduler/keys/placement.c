/* Cutting keys into chunks, so that every server gets its share of the bytes. */
#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "scheduler/keys/registry.h"

/* A server's bookkeeping for a chunk. Counting it also spreads keys that have no bytes. */
#define CHUNK_OVERHEAD_BYTES 256
/* Chunks start on a cache line in every dtype. */
#define ALIGN_ELEMENTS 32
#define TABLE_CHUNKS_PER_SERVER 4
#define FEWEST_EVICTING_ROWS 1024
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
    while (self->job->slow_rate && bytes > SMALLEST_CHUNK_BYTES &&
           bytes * SLOW_CHUNKS_PER_SECOND > self->job->slow_rate)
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

static double weight_of(const pskv_node *server, pskv_shares shares)
{
    return server->beside_worker ? shares.beside : shares.apart;
}

/* The server that is furthest below its share. */
static uint32_t choose_first(const pskv_registry *self, pskv_shares shares, uint64_t bytes)
{
    uint32_t best = 0;
    double least = INFINITY;
    for (uint32_t i = 0; i < self->partitions->num_partitions; i++) {
        double weight = weight_of(&self->job->servers[i], shares);
        double load = weight > 0
                          ? (double)(self->partitions->holdings[i].placed_bytes + bytes) / weight
                          : INFINITY;
        if (load < least) {
            least = load;
            best = i;
        }
    }
    return best;
}

static uint32_t align_up(uint64_t elements, uint64_t most)
{
    return (uint32_t)PSKV_MIN(divide_up(elements, ALIGN_ELEMENTS) * ALIGN_ELEMENTS, most);
}

static void cut_dense(const pskv_registry *self, pskv_shares shares, pskv_key_spec *spec)
{
    uint64_t most = chunk_bytes(self) / pskv_dtype_size(spec->dtype);
    spec->chunk_elements = (uint32_t)most;
    /* A key that is near the largest chunk is still worth sharing out. */
    if (spec->count <= (self->chunk_bytes ? most : most / 2))
        return;
    double lap = 0, lightest = fmin(shares.beside, shares.apart);
    for (uint32_t i = 0; i < self->partitions->num_partitions; i++)
        lap += weight_of(&self->job->servers[i], shares);
    /* On a slow link a worker has about one chunk on its way to each server. So that they are as
     * many bytes as with equal shares, it is their mean that has the usual size. */
    if (!self->chunk_bytes)
        most = align_up((uint64_t)((double)most * self->partitions->num_partitions / lap),
                        largest_chunk_bytes(self->job) / pskv_dtype_size(spec->dtype));
    /* Whole laps of the servers, unless that would make the chunks inefficiently small. */
    double laps = ceil((double)spec->count / (lap * (double)most));
    uint64_t elements = (uint64_t)ceil((double)spec->count / (lap * laps));
    spec->chunk_elements = align_up(PSKV_MAX(elements, most / 8), most);
    if (lightest == 1)
        return;
    uint64_t light = (uint64_t)ceil(lightest * spec->chunk_elements);
    spec->laps.length = self->partitions->num_partitions;
    spec->laps.light_elements = align_up(PSKV_MAX(light, 1), spec->chunk_elements);
    for (uint32_t place = 0; place < spec->laps.length; place++)
        if (weight_of(&self->job->servers[pskv_key_partition(spec, place, spec->laps.length)],
                      shares) < 1)
            spec->laps.light[place / 64] |= UINT64_C(1) << place % 64;
}

/* Several chunks on each server let it work on one while the next arrives, and use its cores. */
static pskv_status cut_table(const pskv_registry *self, pskv_key_spec *spec, pskv_error *error)
{
    uint64_t rows_that_fit = spec->max_bytes / pskv_key_row_cost(spec);
    /* Each part of a request waits for the one before it, so a slow link wants no smaller ones. */
    uint64_t piece_bytes = self->chunk_bytes
                               ? PSKV_MIN(4 * self->chunk_bytes, PSKV_MAX_PAYLOAD_BYTES / 2)
                               : 2 * LARGEST_CHUNK_BYTES;
    spec->chunk_elements = (uint32_t)PSKV_MAX(1, piece_bytes / pskv_key_record_bytes(spec));
    spec->num_chunks = self->job->num_servers * TABLE_CHUNKS_PER_SERVER;
    if (spec->max_bytes == 0)
        return PSKV_OK;
    if (rows_that_fit == 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "table %s: max_bytes is less than the %zu bytes that one row takes",
                         pskv_quote(spec->name).text, pskv_key_row_cost(spec));
    /* Each chunk evicts by itself, which is fair to hot rows only if it has many. */
    if (rows_that_fit / spec->num_chunks < FEWEST_EVICTING_ROWS)
        spec->num_chunks = (uint32_t)PSKV_MAX(
            1, PSKV_MIN(self->partitions->num_partitions, rows_that_fit / FEWEST_EVICTING_ROWS));
    return PSKV_OK;
}

/* What the key costs a partition, with its optimizer's state. */
static uint64_t share_bytes(const pskv_registry *self, const pskv_key_spec *spec,
                            uint32_t partition)
{
    uint32_t stride = self->partitions->num_partitions, last = spec->num_chunks - 1;
    uint32_t first = pskv_key_first_chunk(spec, partition, stride);
    if (first > last)
        return 0;
    uint64_t chunks = (last - first) / stride + 1;
    if (spec->table) /* its server counts its rows as they appear */
        return chunks * CHUNK_OVERHEAD_BYTES;
    uint64_t elements = chunks * pskv_key_chunk_capacity(spec, first);
    if (pskv_key_partition(spec, last, stride) == partition)
        elements -= pskv_key_chunk_capacity(spec, last) - pskv_key_chunk_elements(spec, last);
    return chunks * CHUNK_OVERHEAD_BYTES +
           elements * (pskv_dtype_size(spec->dtype) +
                       pskv_optimizer_state_bytes(&spec->optimizer, spec->dtype));
}

/* The partitions that a server is the primary of. */
typedef struct burden {
    uint64_t partitions, placed_bytes;
} burden;

static pskv_status check_room(const pskv_registry *self, const pskv_key_spec *spec,
                              pskv_error *error)
{
    const pskv_holding *holdings = self->partitions->holdings;
    burden burdens[PSKV_MAX_SERVERS];
    memset(burdens, 0, self->job->num_servers * sizeof *burdens);
    for (uint32_t i = 0; i < self->partitions->num_partitions; i++) {
        burdens[holdings[i].primary].partitions++;
        burdens[holdings[i].primary].placed_bytes += holdings[i].placed_bytes;
    }
    for (uint32_t i = 0; i < self->partitions->num_partitions; i++) {
        const pskv_node *server = pskv_partitions_primary(self->partitions, i);
        const burden *all = &burdens[server->rank];
        /* Only the server knows what its tables have grown to, and they grow evenly. */
        uint64_t grown =
            PSKV_MAX(server->stats.stored_bytes, all->placed_bytes) - all->placed_bytes;
        uint64_t held = holdings[i].placed_bytes + grown / all->partitions;
        uint64_t needed = share_bytes(self, spec, i);
        uint64_t limit = pskv_memory_of_partition(self->partitions, i);
        if (held + needed <= limit)
            continue;
        char where[32] = "";
        if (self->job->replicas > 1)
            snprintf(where, sizeof where, "partition %u at ", i);
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no room for key %s: it needs %s of %s%s, which holds %s of its %s; "
                         "add servers, or raise PSKV_SERVER_MEMORY",
                         pskv_quote(spec->name).text, pskv_phrase_bytes(needed).text, where,
                         pskv_node_name(server).text, pskv_phrase_bytes(held).text,
                         pskv_phrase_bytes(limit).text);
    }
    return PSKV_OK;
}

static pskv_status plan(const pskv_registry *self, pskv_shares shares, pskv_key_spec *spec,
                        pskv_error *error)
{
    uint64_t first_bytes = PSKV_MIN(spec->count * pskv_dtype_size(spec->dtype), chunk_bytes(self));
    spec->id = 0;
    spec->laps = (pskv_key_laps){0};
    spec->first_partition = choose_first(self, shares, first_bytes);
    if (!spec->table)
        cut_dense(self, shares, spec);
    else if (cut_table(self, spec, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if (self->num_keys == PSKV_MAX_KEYS ||
        !pskv_key_check_placement(spec, self->partitions->num_partitions))
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no room for key %s: a job has at most 2^22 keys, of 2^31 chunks each",
                         pskv_quote(spec->name).text);
    return check_room(self, spec, error);
}

/* Room comes before balance: a key that does not fit goes more and more to the other servers. */
pskv_status pskv_placement_plan(pskv_registry *self, pskv_key_spec *spec, pskv_error *error)
{
    pskv_shares best = pskv_balance_shares(self->partitions);
    if (spec->table || best.beside == best.apart)
        return plan(self, PSKV_EQUAL_SHARES, spec, error);
    pskv_shares opposite = {best.beside < 1, best.apart < 1};
    if (plan(self, best, spec, NULL) == PSKV_OK ||
        plan(self, PSKV_EQUAL_SHARES, spec, error) == PSKV_OK ||
        plan(self, opposite, spec, NULL) == PSKV_OK)
        return PSKV_OK;
    return PSKV_ERR_MEMORY;
}

void pskv_placement_reserve(pskv_registry *self, const pskv_key_spec *spec)
{
    for (uint32_t i = 0; i < self->partitions->num_partitions; i++)
        self->partitions->holdings[i].placed_bytes += share_bytes(self, spec, i);
}
