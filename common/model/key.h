/* What every role knows of a key: how it was declared, and where its chunks live. */
#pragma once

#include <stdbool.h>

#include "common/base/id_layout.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/tensor/compression.h"
#include "common/tensor/dtype.h"
#include "pskv.h"

#define PSKV_MAX_KEYS (UINT32_C(1) << 22)
#define PSKV_MAX_KEY_ELEMENTS (UINT64_C(1) << 40)

#define PSKV_MAX_ROW_BYTES ((size_t)1 << 20)
/* What a server keeps for a row beside its elements and their state, at most. */
#define PSKV_ROW_OVERHEAD_BYTES 32
/* The same for an id that has yet to reach its table's min_count. */
#define PSKV_CANDIDATE_BYTES 16

/* How many rows a table, or a chunk of it, has lost in each way. */
typedef struct pskv_dropped_rows {
    uint64_t expired, evicted, deleted;
} pskv_dropped_rows;

static inline void pskv_dropped_rows_add(pskv_dropped_rows *to, pskv_dropped_rows more)
{
    to->expired += more.expired;
    to->evicted += more.evicted;
    to->deleted += more.deleted;
}

/* Each count wraps, so adding the result to `less` gives `from` again. */
static inline pskv_dropped_rows pskv_dropped_rows_minus(pskv_dropped_rows from,
                                                        pskv_dropped_rows less)
{
    return (pskv_dropped_rows){from.expired - less.expired, from.evicted - less.evicted,
                               from.deleted - less.deleted};
}

typedef struct pskv_key_spec {
    /* As init declares it. What every request reads lies together, from `name` on. */
    uint32_t ndim;
    uint64_t shape[PSKV_MAX_DIMS];
    pskv_optimizer optimizer;
    pskv_initializer fill;
    double std;
    uint64_t seed, rows, max_bytes, ttl;
    uint32_t min_count;
    pskv_missing missing;
    char *name; /* owned */
    pskv_dtype dtype;
    pskv_reduce reduce;
    pskv_mode mode;
    uint32_t staleness;
    pskv_coding coding;
    bool unsaved;
    bool table; /* then its shape and count are those of one row */

    /* As the scheduler places it. Its chunks go round `spread` partitions, which follow one
     * another from the first, and from the job's last partition on to 0. An empty key has one empty
     * chunk. A table's rows are dealt to its chunks by their ids, and `chunk_elements` is the most
     * rows in a piece. */
    uint32_t id;
    uint32_t first_partition, spread;
    uint32_t chunk_elements;
    uint32_t num_chunks; /* for a dense key, derived by pskv_key_check_placement */

    uint64_t count; /* derived by pskv_key_check */
} pskv_key_spec;

pskv_status pskv_key_check_name(const char *name, pskv_error *error);
/* Checks a declaration from a user or a peer. */
pskv_status pskv_key_check(pskv_key_spec *spec, pskv_error *error);
/* Checks the declaration and the placement. */
bool pskv_key_check_placement(pskv_key_spec *spec, uint32_t num_partitions);

/* Refuses an imported rule that cannot update this key. */
pskv_status pskv_key_check_rule(const pskv_key_spec *spec, const pskv_optimizer *optimizer,
                                pskv_error *error);

/* What `spec` says on the first point where it differs from `other`; empty if they agree. */
pskv_phrase pskv_key_difference(const pskv_key_spec *spec, const pskv_key_spec *other,
                                bool with_optimizer);

/* Gives `spec` the saved key's value of each option that a restore may change. */
pskv_key_spec pskv_key_as_saved(pskv_key_spec spec, const pskv_key_spec *saved);

/* A copy with its own name. */
pskv_key_spec pskv_key_copy(const pskv_key_spec *spec);
void pskv_key_clear(pskv_key_spec *spec);

static inline uint32_t pskv_key_partition(const pskv_key_spec *spec, uint32_t chunk,
                                          uint32_t num_partitions)
{
    uint32_t sum = spec->first_partition + (chunk < spec->spread ? chunk : chunk % spec->spread);
    return sum < num_partitions ? sum : sum - num_partitions;
}

/* The lowest chunk in a partition, whose others follow at steps of `spread`; or else num_chunks. */
static inline uint32_t pskv_key_first_chunk(const pskv_key_spec *spec, uint32_t partition,
                                            uint32_t num_partitions)
{
    uint32_t chunk = partition - spec->first_partition;
    chunk += partition < spec->first_partition ? num_partitions : 0;
    return chunk < spec->spread ? chunk : spec->num_chunks;
}

/* How many chunks the partition has whose lowest is `first`. */
static inline uint32_t pskv_key_chunks_from(const pskv_key_spec *spec, uint32_t first)
{
    return (spec->num_chunks - first + spec->spread - 1) / spec->spread;
}

/* The first element of a dense key's chunk. */
static inline uint64_t pskv_key_chunk_start(const pskv_key_spec *spec, uint32_t chunk)
{
    return (uint64_t)chunk * spec->chunk_elements;
}

static inline size_t pskv_key_chunk_offset(const pskv_key_spec *spec, uint32_t chunk)
{
    return pskv_key_chunk_start(spec, chunk) * pskv_dtype_size(spec->dtype);
}

static inline size_t pskv_key_chunk_elements(const pskv_key_spec *spec, uint32_t chunk)
{
    uint64_t rest = spec->count - pskv_key_chunk_start(spec, chunk);
    return rest < spec->chunk_elements ? rest : spec->chunk_elements;
}

static inline size_t pskv_key_chunk_bytes(const pskv_key_spec *spec, uint32_t chunk)
{
    return pskv_key_chunk_elements(spec, chunk) * pskv_dtype_size(spec->dtype);
}

/* What a push or a pull of the chunk carries, compressed or not. */
static inline size_t pskv_key_push_bytes(const pskv_key_spec *spec, uint32_t chunk)
{
    if (!spec->coding.kind)
        return pskv_key_chunk_bytes(spec, chunk);
    return pskv_coding_push_bytes(spec->coding, pskv_key_chunk_elements(spec, chunk));
}

static inline size_t pskv_key_pull_bytes(const pskv_key_spec *spec, uint32_t chunk)
{
    return pskv_key_chunk_elements(spec, chunk) *
           pskv_dtype_size(pskv_coding_pull_dtype(spec->coding, spec->dtype));
}

/* ---- Tables ---- */

static inline size_t pskv_key_row_bytes(const pskv_key_spec *spec)
{
    return spec->count * pskv_dtype_size(spec->dtype);
}

static inline bool pskv_key_has_16_bits(const pskv_key_spec *spec)
{
    return pskv_dtype_wide(spec->dtype) != spec->dtype;
}

/* A row in the dtype of all arithmetic on it. */
static inline size_t pskv_key_wide_row_bytes(const pskv_key_spec *spec)
{
    return spec->count * pskv_dtype_size(pskv_dtype_wide(spec->dtype));
}

/* What an id of the table takes in a request. Beside short rows, ids are much of the traffic. */
static inline size_t pskv_key_id_bytes(const pskv_key_spec *spec)
{
    return spec->rows > 0 && spec->rows - 1 <= UINT32_MAX ? sizeof(uint32_t) : sizeof(uint64_t);
}

/* A row as it is pushed: its id, then its elements. Gradients are often too small for float16, so
 * those elements are followed by a bfloat16 that multiplies them. */
static inline size_t pskv_key_record_bytes(const pskv_key_spec *spec)
{
    return pskv_key_id_bytes(spec) + pskv_key_row_bytes(spec) +
           (spec->dtype == PSKV_FLOAT16 ? sizeof(uint16_t) : 0);
}

/* Records as they are summed: each an id and a wide row. */
static inline pskv_id_layout pskv_key_wide_records(const pskv_key_spec *spec)
{
    size_t id_bytes = pskv_key_id_bytes(spec);
    return (pskv_id_layout){id_bytes, id_bytes + pskv_key_wide_row_bytes(spec)};
}

static inline pskv_id_layout pskv_key_records(const pskv_key_spec *spec)
{
    return (pskv_id_layout){pskv_key_id_bytes(spec), pskv_key_record_bytes(spec)};
}

static inline pskv_id_layout pskv_key_query(const pskv_key_spec *spec)
{
    return (pskv_id_layout){pskv_key_id_bytes(spec), pskv_key_id_bytes(spec)};
}

static inline uint32_t pskv_key_chunk_of_row(const pskv_key_spec *spec, uint64_t id)
{
    return (uint32_t)(((pskv_mix(id) >> 32) * spec->num_chunks) >> 32);
}

/* What a row costs its server without its optimizer's state. A ttl adds its age. */
static inline size_t pskv_key_stateless_row_cost(const pskv_key_spec *spec)
{
    return pskv_key_row_bytes(spec) + PSKV_ROW_OVERHEAD_BYTES + (spec->ttl ? sizeof(uint32_t) : 0);
}

/* What the optimizer keeps for each row in one of its slots. */
size_t pskv_key_row_slot_bytes(const pskv_key_spec *spec, const pskv_optimizer *optimizer,
                               size_t slot);
/* What a row costs its server under the table's first optimizer. */
size_t pskv_key_row_cost(const pskv_key_spec *spec);
