/* What a checkpoint says of a key, and how it names the key's tensors. */
#pragma once

#include <jansson.h>

#include "common/model/key.h"

typedef enum pskv_array {
    PSKV_ARRAY_VALUE,
    PSKV_ARRAY_MASTER, /* float32 weights of a 16-bit key */
    PSKV_ARRAY_SLOT,   /* and the next two: the optimizer's state */
    PSKV_ARRAY_IDS = PSKV_ARRAY_SLOT + 3,
    PSKV_NUM_ARRAYS
} pskv_array;

typedef struct pskv_saved_key {
    pskv_key_spec spec; /* without placement; its optimizer is the one for the next push */
    uint64_t version;
    pskv_optimizer last;  /* of the last update, whose rule the state belongs to */
    uint64_t steps;       /* updates under that rule */
    uint32_t arrays;      /* a bit for each pskv_array that the key has */
    pskv_optimizer first; /* the key's first optimizer, if it has changed since; or none */
    bool from_worker;     /* a worker gave it to the save, and it lies in the last part */
    bool is_private;      /* a worker's key that is restored or exported only by name */
} pskv_saved_key;

static inline bool pskv_saved_key_has(const pskv_saved_key *key, pskv_array array)
{
    return key->arrays >> array & 1;
}

/* The bytes that an array has for each element of a dense key, or for each row of a table. */
size_t pskv_saved_key_unit_bytes(const pskv_saved_key *key, pskv_array array);
/* The dtype of an array, as safetensors names it. */
const char *pskv_saved_key_dtype(const pskv_saved_key *key, pskv_array array);

json_t *pskv_saved_key_to_json(const pskv_saved_key *key);
/* Clear the key's spec afterwards, also on failure. */
bool pskv_saved_key_from_json(const json_t *json, pskv_saved_key *key);

/* NAME#PIECE#ARRAY, where a piece is a dense key's first element, or the number of a table's
 * chunk. */
typedef struct pskv_tensor_name {
    char text[PSKV_MAX_KEY_BYTES + 48];
} pskv_tensor_name;
pskv_tensor_name pskv_tensor_name_make(const char *key, uint64_t piece, pskv_array array);
/* NAME#RANK#residual, in the workers' file. */
pskv_tensor_name pskv_residual_name(const char *key, uint32_t rank);
/* The key's name is the first `*key_length` bytes. */
bool pskv_tensor_name_parse(const char *name, size_t *key_length, uint64_t *piece,
                            pskv_array *array);
