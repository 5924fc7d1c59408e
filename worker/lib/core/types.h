/* The types that the core's modules share with its callers (client.h). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* One call of the API, from its start until it is released. */
typedef struct pskv_call pskv_call;

/* A call with a ticket joins the backlog if one of its keys has this many requests unanswered. So
 * a step, of any size and in any order of its keys, never waits for room. */
#define PSKV_FREE_REQUESTS 4
#define PSKV_MAX_BACKLOG_BYTES ((uint64_t)128 << 20)

/* One of the caller's own tensors. `end` counts its bytes, and those of all before it. */
typedef struct pskv_span {
    uint8_t *data;
    uint64_t end;
} pskv_span;

/* What an observer asks of a chunk: to answer once it has this version, or after `wait_us`, or when
 * `restore` is no longer the latest that its answers name. Zeroes ask for an answer at once. */
typedef struct pskv_aim {
    uint64_t version, wait_us;
    uint32_t restore;
} pskv_aim;

typedef enum pskv_reach {
    PSKV_REACH_SAME_HOST,
    PSKV_REACH_SHARED_MEMORY, /* its tensors go that way */
    PSKV_REACH_OTHER_HOST
} pskv_reach;

/* What the driver should attend to. */
typedef struct pskv_due {
    bool calls; /* a call may be over */
    bool data;  /* there may be something to flush, or a route to dial */
} pskv_due;
