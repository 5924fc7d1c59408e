#include "worker/cli/bench/workload.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

enum {
    LINE_FLOATS = 16,  /* a cache line: keys start on one, and one lies unused after each key */
    SLIDE_STEPS = 251, /* the values repeat after so many steps */
    RANK_FACTORS = 64  /* keeps the sums of thousands of workers exact in float32 */
};
static const float UNTOUCHED = -1;

static uint64_t end_of(const pskv_workload_key *key)
{
    return key->start + (key->count + LINE_FLOATS - 1) / LINE_FLOATS * LINE_FLOATS + LINE_FLOATS;
}

static void add_key(pskv_workload *workload, const char *name, const char *suffix, uint32_t ndim,
                    const uint64_t *shape)
{
    workload->keys = pskv_memory_grow(workload->keys, &workload->capacity, workload->num_keys + 1,
                                      sizeof *workload->keys);
    pskv_workload_key *key = &workload->keys[workload->num_keys];
    *key = (pskv_workload_key){.ndim = ndim, .count = 1};
    key->start = workload->num_keys++ ? end_of(key - 1) : 0;
    snprintf(key->name, sizeof key->name, "%s%s", name, suffix);
    for (uint32_t i = 0; i < ndim; i++)
        key->count *= key->shape[i] = shape[i];
    workload->bytes += key->count * sizeof(float);
}

/* A convolution and the batch normalisation after it. */
static void add_convolution(pskv_workload *workload, const char *block, int number, uint64_t in,
                            uint64_t out, uint64_t kernel)
{
    char name[32];
    snprintf(name, sizeof name, "%s.%d", block, number);
    add_key(workload, name, ".conv", 4, (uint64_t[]){out, in, kernel, kernel});
    add_key(workload, name, ".scale", 1, &out);
    add_key(workload, name, ".shift", 1, &out);
}

static void add_resnet50(pskv_workload *workload)
{
    static const int blocks[] = {3, 4, 6, 3};
    uint64_t in = 64;
    add_convolution(workload, "stem", 0, 3, in, 7);
    for (int stage = 0; stage < 4; stage++) {
        uint64_t narrow = UINT64_C(64) << stage, wide = 4 * narrow;
        for (int block = 0; block < blocks[stage]; block++, in = wide) {
            char name[32];
            snprintf(name, sizeof name, "layer%d.%d", stage + 1, block);
            add_convolution(workload, name, 1, in, narrow, 1);
            add_convolution(workload, name, 2, narrow, narrow, 3);
            add_convolution(workload, name, 3, narrow, wide, 1);
            if (block == 0)
                add_convolution(workload, name, 0, in, wide, 1);
        }
    }
    add_key(workload, "fc", ".weight", 2, (uint64_t[]){1000, in});
    add_key(workload, "fc", ".bias", 1, (uint64_t[]){1000});
}

static void add_equal_keys(pskv_workload *workload, pskv_workload_size size, uint64_t own_keys,
                           uint64_t own_floats)
{
    uint64_t count = size.key_floats ? size.key_floats : own_floats;
    for (uint64_t i = 0; i < (size.keys ? size.keys : own_keys); i++) {
        char suffix[24];
        snprintf(suffix, sizeof suffix, ".%" PRIu64, i);
        add_key(workload, workload->name, suffix, 1, &count);
    }
}

static void add_keys(pskv_workload *workload, pskv_workload_kind kind, pskv_workload_size size)
{
    switch (kind) {
    case PSKV_WORKLOAD_BIG:
        *workload = (pskv_workload){.name = "big", .default_steps = 20};
        add_equal_keys(workload, size, 1, 16 << 20);
        break;
    case PSKV_WORKLOAD_RESNET50:
        *workload = (pskv_workload){.name = "resnet50", .default_steps = 15};
        add_resnet50(workload);
        break;
    case PSKV_WORKLOAD_SMALL:
        *workload = (pskv_workload){.name = "small", .default_steps = 500};
        add_equal_keys(workload, size, 1000, 256);
        break;
    case PSKV_WORKLOAD_TINY:
        *workload = (pskv_workload){.name = "tiny", .default_steps = 5000};
        add_equal_keys(workload, size, 1, 1);
        break;
    }
}

/* The sum at `place` over `workers` workers whose rank factors add up to `factors`. */
static inline float sum_at(const pskv_workload *workload, uint64_t place, uint64_t workers,
                           uint64_t factors)
{
    uint64_t hash = pskv_mix(place + 1);
    if (workload->coarse)
        return (float)workers * ((float)((hash >> 32) * 3 >> 32) - 1) / 2;
    return (float)(workers * (hash & 2047) + factors * (1 + (hash >> 60)));
}

static uint64_t rank_factor(uint32_t rank)
{
    return rank % RANK_FACTORS + 1;
}

static uint64_t slide(uint64_t step)
{
    return step % SLIDE_STEPS * LINE_FLOATS;
}

static float *new_floats(pskv_store *store, uint64_t count)
{
    void *memory = store ? NULL : aligned_alloc(64, count * sizeof(float));
    if (store)
        pskv_shared_alloc(store, count * sizeof(float), &memory, NULL);
    return memory;
}

pskv_status pskv_workload_create(pskv_workload_kind kind, pskv_workload_size size, uint32_t rank,
                                 pskv_workload *workload, pskv_error *error)
{
    add_keys(workload, kind, size);
    workload->coarse = size.coarse;
    workload->shared = size.store;
    uint64_t length = end_of(&workload->keys[workload->num_keys - 1]);
    uint64_t with_slide = length + slide(SLIDE_STEPS - 1);
    workload->values = new_floats(size.store, with_slide);
    workload->sums = new_floats(size.store, length);
    if (!workload->values || !workload->sums)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for two buffers of %s",
                         pskv_phrase_bytes(workload->bytes).text);
    for (uint64_t i = 0; i < with_slide; i++)
        workload->values[i] = sum_at(workload, i, 1, rank_factor(rank));
    for (uint64_t i = 0; i < length; i++)
        workload->sums[i] = UNTOUCHED;
    workload->items = pskv_memory_new(workload->num_keys, sizeof *workload->items);
    for (size_t i = 0; i < workload->num_keys; i++) {
        const pskv_workload_key *key = &workload->keys[i];
        workload->items[i] =
            (pskv_item){key->name, PSKV_FLOAT32, key->count, workload->values + key->start,
                        workload->sums + key->start};
    }
    return PSKV_OK;
}

void pskv_workload_free(pskv_workload *workload)
{
    free(workload->items);
    void (*release)(void *) = workload->shared ? pskv_shared_free : free;
    release(workload->sums);
    release(workload->values);
    free(workload->keys);
}

void pskv_workload_select(pskv_workload *workload, uint64_t step)
{
    const float *values = workload->values + slide(step);
    for (size_t i = 0; i < workload->num_keys; i++)
        workload->items[i].value = values + workload->keys[i].start;
}

pskv_status pskv_workload_check(const pskv_workload *workload, uint64_t step, uint32_t num_workers,
                                pskv_error *error)
{
    uint64_t factors = 0, shift = slide(step);
    for (uint32_t rank = 0; rank < num_workers; rank++)
        factors += rank_factor(rank);
    for (size_t k = 0; k < workload->num_keys; k++) {
        const pskv_workload_key *key = &workload->keys[k];
        for (uint64_t i = key->start, end = end_of(key); i < end; i++) {
            uint64_t element = i - key->start;
            float sum = element < key->count ? sum_at(workload, i + shift, num_workers, factors)
                                             : UNTOUCHED;
            if (workload->sums[i] != sum)
                return pskv_fail(error, PSKV_ERR_MISMATCH,
                                 "wrong sum in step %" PRIu64 ": element %" PRIu64
                                 " of the %" PRIu64 " in key %s is %.9g, expected %.9g",
                                 step, element, key->count, pskv_quote(key->name).text,
                                 workload->sums[i], sum);
        }
    }
    return PSKV_OK;
}
