/* What a checkpoint says of a key, and how it names the key's tensors. */
#pragma once

#include <jansson.h>

#include "common/model/key.h"

typedef enum pskv_array {
    PSKV_ARRAY_VALUE,
    PSKV_ARRAY_MASTER, /* float32 weights of a 16-bit key */
    PSKV_ARRAY_SLOT,   /* and the next two: the optimizer's state */
    /* The rest are tables'. */
    PSKV_ARRAY_IDS = PSKV_ARRAY_SLOT + 3,
    PSKV_ARRAY_USES, /* a byte: how much the row has been used, as eviction counts that */
    PSKV_ARRAY_AGES, /* with a ttl, 32 bits: the versions since it was last named, created or set */
    /* The rest have no element for each row. */
    PSKV_ARRAY_CANDIDATES, /* with a min_count: a pskv_saved_candidate for each */
    PSKV_ARRAY_REMOVED,    /* among changes: the ids that were deleted or evicted */
    PSKV_ARRAY_COUNTS,     /* the numbers of a pskv_chunk_counts; a dense key has it too */
    PSKV_NUM_ARRAYS
} pskv_array;

typedef struct pskv_saved_candidate {
    uint64_t id;
    uint32_t count, age;
} pskv_saved_candidate;

/* What each chunk has for itself. A death in mid-push can leave a key's chunks at odds. */
typedef struct pskv_chunk_counts {
    uint64_t version, steps, rule;
    /* Only a table's chunk has the rest. Among changes too, they count all that it has. */
    uint64_t is_whole; /* its pieces in this file are all of it, and not its changes */
    uint64_t rows, candidates;
    pskv_dropped_rows dropped;
    uint64_t sector; /* 1 + the one that eviction has come to; 0 in a table that does not evict */
} pskv_chunk_counts;

static inline size_t pskv_chunk_counts_bytes(const pskv_key_spec *spec)
{
    return spec->table ? sizeof(pskv_chunk_counts) : offsetof(pskv_chunk_counts, is_whole);
}

#define PSKV_MOST_USES 254
/* In a table that evicts, that byte is the row's recent uses times this, plus its sector: the part
 * of the clock's face that it is on. So the rows keep their turn in whatever order they are loaded.
 */
#define PSKV_SECTORS 16
/* Counts as none until the row's next use, and then as the most. */
#define PSKV_UNKNOWN_USES 255

/* A row's uses and age, as it is sent with them. */
#define PSKV_ROW_MARK_BYTES (sizeof(uint8_t) + sizeof(uint32_t))

typedef struct pskv_saved_key {
    pskv_key_spec spec; /* without placement; its optimizer is the one for the next push */
    uint64_t version;
    pskv_optimizer last;  /* of the last update, whose rule the state belongs to */
    uint64_t steps;       /* updates under that rule */
    uint32_t arrays;      /* a bit for each pskv_array up to the candidates that the key has */
    uint32_t num_chunks;  /* of a table, as it was saved */
    pskv_optimizer first; /* the key's first optimizer, if it has changed since; or none */
    bool from_worker;     /* a worker gave it to the save, and it lies in the last part */
    bool is_private;      /* a worker's key that is restored or exported only by name */
} pskv_saved_key;

static inline bool pskv_saved_key_has(const pskv_saved_key *key, pskv_array array)
{
    return key->arrays >> array & 1;
}

/* The arrays from PSKV_ARRAY_IDS on that such a key has. */
uint32_t pskv_saved_key_table_arrays(const pskv_key_spec *spec);
bool pskv_saved_key_has_right_arrays(const pskv_saved_key *key);
/* The bytes that an array has for each element of a dense key, or for each row or candidate. */
size_t pskv_saved_key_unit_bytes(const pskv_saved_key *key, pskv_array array);
/* Writes the shape of an array of so many units, and returns its number of dimensions. */
uint32_t pskv_saved_key_shape(const pskv_saved_key *key, pskv_array array, uint64_t units,
                              uint64_t shape[2]);
/* The dtype of an array, as safetensors names it. */
const char *pskv_saved_key_dtype(const pskv_saved_key *key, pskv_array array);

/* The length of the name under which a key is exported or served. A worker's tensor NAME#export
 * takes the place of the key NAME. */
size_t pskv_saved_key_export_length(const pskv_saved_key *key);

json_t *pskv_saved_key_to_json(const pskv_saved_key *key);
/* Clear the key's spec afterwards, also on failure. */
bool pskv_saved_key_from_json(const json_t *json, pskv_saved_key *key);

/* NAME#PIECE#ARRAY. A dense key's piece is its first element. A table's is the number of its
 * chunk, plus a multiple of the number of chunks. */
typedef struct pskv_tensor_name {
    char text[PSKV_MAX_KEY_BYTES + 48];
} pskv_tensor_name;
pskv_tensor_name pskv_tensor_name_make(const char *key, uint64_t piece, pskv_array array);
/* NAME#RANK#residual, in the workers' file. */
pskv_tensor_name pskv_residual_name(const char *key, uint32_t rank);
/* The key's name is the first `*key_length` bytes. */
bool pskv_tensor_name_parse(const char *name, size_t *key_length, uint64_t *piece,
                            pskv_array *array);
