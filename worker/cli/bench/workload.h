/* The benchmark's workloads: their keys, the values that each worker sends, and the check of the
 * sums that come back. */
#pragma once

#include <stdbool.h>

#include "pskv.h"

#define PSKV_WORKLOAD_NAMES "big|resnet50|small|tiny"
typedef enum pskv_workload_kind {
    PSKV_WORKLOAD_BIG,
    PSKV_WORKLOAD_RESNET50,
    PSKV_WORKLOAD_SMALL,
    PSKV_WORKLOAD_TINY
} pskv_workload_kind;

/* For workloads whose keys are alike. A zero stands for the workload's own figure. */
typedef struct pskv_workload_size {
    uint64_t keys, key_floats;
    bool coarse;       /* values are 0 or +-0.5, which every compression carries exactly */
    pskv_store *store; /* to take the buffers from, or NULL */
} pskv_workload_size;

typedef struct pskv_workload_key {
    char name[48];
    uint32_t ndim;
    uint64_t shape[4];
    uint64_t start, count; /* within `values` and `sums` */
} pskv_workload_key;

/* The workload owns all its arrays. */
typedef struct pskv_workload {
    const char *name;
    uint64_t default_steps;
    pskv_workload_key *keys;
    size_t num_keys, capacity;
    uint64_t bytes; /* of all keys */
    bool coarse;
    float *values, *sums;
    bool shared;      /* `values` and `sums` are from pskv_shared_alloc */
    pskv_item *items; /* one for each key */
} pskv_workload;

/* Free the workload whether or not this succeeds. */
pskv_status pskv_workload_create(pskv_workload_kind kind, pskv_workload_size size, uint32_t rank,
                                 pskv_workload *workload, pskv_error *error);
void pskv_workload_free(pskv_workload *workload);

/* Points `items` at the values of a step. They differ by step, place and rank, yet nothing is
 * written: the keys slide along one array. */
void pskv_workload_select(pskv_workload *workload, uint64_t step);
/* Whether `sums` holds exactly the sum of `step` over all workers, and nothing between the keys. */
pskv_status pskv_workload_check(const pskv_workload *workload, uint64_t step, uint32_t num_workers,
                                pskv_error *error);
