/* What a checkpoint holds, put together from its layers as the format prescribes. It shares no code
 * with pskv's own merge. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "tests/sim/life.h"

#define SIM_LIFE_KEY SIM_KEYS /* the place of the table of life.h among the keys */

/* An element of a dense key, or an id of a table. All is zero while it is absent. */
typedef struct sim_unit {
    bool exists; /* as an element or a row */
    uint8_t uses;
    uint16_t partition;
    uint32_t count; /* of a candidate */
    uint32_t age;
    uint8_t value[SIM_DIM * sizeof(double)], state[SIM_DIM * sizeof(double)];
} sim_unit;

typedef struct sim_key_image {
    sim_unit units[SIM_ELEMENTS];
    /* A table's by partition, and a dense key's by the first element. `is_whole` is left zero. */
    pskv_chunk_counts counts[SIM_ELEMENTS];
} sim_key_image;

/* Start from zeroes. */
typedef struct sim_image {
    uint64_t id; /* of its save */
    sim_key_image keys[SIM_KEYS + 1];
} sim_image;

/* The place among an image's keys of the one whose name begins so. */
uint32_t sim_image_key(const char *name);
/* Lays a partition's part over what the image has. */
void sim_image_apply(sim_image *image, const sim_script *script, uint32_t partition,
                     const uint8_t *part);

/* image_check.c */
/* Holds it against the model at the end of `generation`. */
void sim_image_check(const sim_image *image, const sim_script *script, uint32_t generation);
/* They must be the same in every bit. */
void sim_image_compare(const sim_image *layered, const sim_image *full, const sim_script *script);
