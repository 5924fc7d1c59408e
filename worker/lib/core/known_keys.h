/* The keys that this worker knows, by name and by id. A key lives as long as the client. */
#pragma once

#include <sys/queue.h>

#include "common/base/buffer.h"
#include "common/base/map.h"
#include "common/base/memory.h"
#include "common/model/key.h"
#include "worker/lib/core/one_version.h"

typedef struct pskv_known_key pskv_known_key;

/* Why an update was not made, or not in full. */
typedef struct pskv_deferred_error {
    pskv_status status; /* PSKV_OK, PSKV_ERR_NONFINITE or PSKV_ERR_FULL */
    uint32_t culprit;   /* the worker's rank, or the partition */
} pskv_deferred_error;

struct pskv_known_key {
    pskv_key_spec spec;
    pskv_known_key *successor; /* the key after it in the latest call; or NULL */
    bool usable;               /* false while this worker stores its first value */
    bool optimized;            /* a server said that it has an optimizer */
    bool rule_is_unsent;       /* the program set `optimizer` after its last push */
    bool rule_is_untold;       /* the scheduler has not heard of `optimizer` */
    bool rule_was_chosen;      /* by set_optimizer, since any restore */
    uint8_t state_bytes;       /* for each element, that the servers are known to have room for */
    pskv_buffer *overruled;    /* the program's optimizer, if it is at odds with a checkpoint's */
    pskv_buffer *optimizer;
    STAILQ_HEAD(, pskv_op) ops;
    TAILQ_ENTRY(pskv_known_key) busy_link; /* while it has ops */
    uint32_t serial;
    uint32_t pushes_in; /* the generation that `pushes` counts */
    uint64_t pushes;
    uint32_t version_in; /* 1 + the generation in which `version` was learnt */
    uint64_t version;
    uint64_t highest_version;       /* that a request has returned; a restore can go below */
    pskv_deferred_error unreported; /* an error that no call has returned yet */
    uint64_t first_rows; /* the digest of those in this worker's first init of a table; or 0 */
    /* If it is compressed. Each is NULL until needed. */
    float *residual;
    float *pinned_residual;
    float *restored_residual; /* replaces `residual` when the restore ends */
    pskv_buffer *codes;       /* of the latest push, to use again */
    /* For an observer. */
    pskv_reading reading;
    uint64_t awaited_version; /* no watch in `ops` waits for a higher one */
};

/* Accepts NULL. */
static inline void pskv_known_key_prefetch(const pskv_known_key *key)
{
    if (!key)
        return;
    pskv_memory_prefetch(&key->spec.name, (size_t)2 * PSKV_CACHE_LINE);
    pskv_memory_prefetch(&key->successor, (size_t)2 * PSKV_CACHE_LINE);
}

/* Start from zeroes. */
typedef struct pskv_known_keys {
    pskv_map by_name;
    pskv_known_key **by_id; /* with gaps of NULL */
    size_t capacity;
    bool has_pinned_residuals;
} pskv_known_keys;

/* NULL unless the key is known and usable. */
pskv_known_key *pskv_known_keys_usable(const pskv_known_keys *keys, const char *name);
/* The key with this placed spec. A new one gets `optimizer`, and is not usable yet. */
pskv_known_key *pskv_known_keys_learn(pskv_known_keys *keys, const pskv_key_spec *spec,
                                      const pskv_optimizer *optimizer);
/* Notes that the servers have room for the state of this optimizer. */
void pskv_known_key_note_room(pskv_known_key *key, const pskv_optimizer *optimizer);
void pskv_known_keys_clear(pskv_known_keys *keys);

static inline const pskv_optimizer *pskv_optimizer_in(const pskv_buffer *buffer)
{
    return buffer ? (const pskv_optimizer *)buffer->data : NULL;
}
