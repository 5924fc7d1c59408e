/* Cutting keys into chunks, so that every server gets the same share of the bytes. */
#include "common/error.h"
#include "common/memory.h"
#include "common/optimizer.h"
#include "scheduler/state.h"

/* A server's bookkeeping for a chunk. Counting it also spreads keys that have no bytes. */
#define CHUNK_OVERHEAD_BYTES 256
/* Chunks start on a cache line in every dtype. */
#define ALIGN_ELEMENTS 32
#define TABLE_CHUNKS_PER_SERVER 4
#define FEWEST_EVICTING_ROWS 1024

static uint64_t divide_up(uint64_t amount, uint64_t unit)
{
    return (amount + unit - 1) / unit;
}

static uint32_t choose_chunk_elements(const pskv_scheduler *scheduler, const pskv_key_spec *spec)
{
    uint64_t most = scheduler->chunk_bytes / pskv_dtype_size(spec->dtype);
    if (spec->count <= most)
        return (uint32_t)most;
    /* As many chunks for each server, unless that would make them inefficiently small. */
    uint64_t needed = divide_up(spec->count, most);
    uint64_t even = divide_up(needed, scheduler->num_servers) * scheduler->num_servers;
    uint64_t elements = PSKV_MAX(divide_up(spec->count, even), most / 8);
    return (uint32_t)PSKV_MIN(divide_up(elements, ALIGN_ELEMENTS) * ALIGN_ELEMENTS, most);
}

/* Several chunks on each server let it work on one while the next arrives, and use its cores. */
static pskv_status cut_table(const pskv_scheduler *scheduler, pskv_key_spec *spec,
                             pskv_error *error)
{
    uint64_t rows_that_fit = spec->max_bytes / pskv_key_row_cost(spec);
    uint64_t piece_bytes = PSKV_MIN(4 * scheduler->chunk_bytes, PSKV_MAX_PAYLOAD_BYTES / 2);
    spec->chunk_elements = (uint32_t)PSKV_MAX(1, piece_bytes / pskv_key_record_bytes(spec));
    spec->num_chunks = scheduler->num_servers * TABLE_CHUNKS_PER_SERVER;
    if (spec->max_bytes == 0)
        return PSKV_OK;
    if (rows_that_fit == 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "table %s: max_bytes is less than the %zu bytes that one row takes",
                         pskv_quote(spec->name).text, pskv_key_row_cost(spec));
    /* Each chunk evicts by itself, which is fair to hot rows only if it has many. */
    if (rows_that_fit / spec->num_chunks < FEWEST_EVICTING_ROWS)
        spec->num_chunks = (uint32_t)PSKV_MAX(
            1, PSKV_MIN(scheduler->num_servers, rows_that_fit / FEWEST_EVICTING_ROWS));
    return PSKV_OK;
}

/* What the key costs a partition, with its optimizer's state. */
static uint64_t share_bytes(const pskv_scheduler *scheduler, const pskv_key_spec *spec,
                            uint32_t partition)
{
    uint32_t stride = scheduler->num_servers, last = spec->num_chunks - 1;
    uint32_t first = pskv_key_first_chunk(spec, partition, stride);
    if (first > last)
        return 0;
    uint64_t chunks = (last - first) / stride + 1;
    if (spec->table) /* its server counts its rows as they appear */
        return chunks * CHUNK_OVERHEAD_BYTES;
    uint64_t elements = chunks * spec->chunk_elements;
    if (pskv_key_partition(spec, last, stride) == partition)
        elements -= spec->chunk_elements - pskv_key_chunk_elements(spec, last);
    return chunks * CHUNK_OVERHEAD_BYTES +
           elements * (pskv_dtype_size(spec->dtype) +
                       pskv_optimizer_state_bytes(&spec->optimizer, spec->dtype));
}

pskv_status pskv_placement_plan(const pskv_scheduler *scheduler, pskv_key_spec *spec,
                                pskv_error *error)
{
    const pskv_node *servers = scheduler->servers;
    spec->id = 0;
    if (!spec->table)
        spec->chunk_elements = choose_chunk_elements(scheduler, spec);
    else if (cut_table(scheduler, spec, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    spec->first_partition = 0;
    for (uint32_t i = 1; i < scheduler->num_servers; i++)
        if (servers[i].placed_bytes < servers[spec->first_partition].placed_bytes)
            spec->first_partition = i;
    if (scheduler->num_keys == PSKV_MAX_KEYS ||
        !pskv_key_check_placement(spec, scheduler->num_servers))
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no room for key %s: a job has at most 2^22 keys, of 2^31 chunks each",
                         pskv_quote(spec->name).text);
    for (uint32_t i = 0; i < scheduler->num_servers; i++) {
        uint64_t needed = share_bytes(scheduler, spec, i);
        /* Only the server knows what its tables have grown to. */
        uint64_t held = PSKV_MAX(servers[i].placed_bytes, servers[i].stats.stored_bytes);
        if (held + needed > servers[i].join.memory_bytes)
            return pskv_fail(error, PSKV_ERR_MEMORY,
                             "no room for key %s: it needs %s of %s, which holds %s of its %s; "
                             "add servers, or raise PSKV_SERVER_MEMORY",
                             pskv_quote(spec->name).text, pskv_phrase_bytes(needed).text,
                             pskv_node_name(&servers[i]).text, pskv_phrase_bytes(held).text,
                             pskv_phrase_bytes(servers[i].join.memory_bytes).text);
    }
    return PSKV_OK;
}

void pskv_placement_reserve(pskv_scheduler *scheduler, const pskv_key_spec *spec)
{
    for (uint32_t i = 0; i < scheduler->num_servers; i++)
        scheduler->servers[i].placed_bytes += share_bytes(scheduler, spec, i);
}
