/* Which checkpoints a save may remove. A job continues the lineage of a directory's newest
 * checkpoint if it saved or restored that one, and otherwise begins a lineage. A save removes only
 * its own lineage, so a job that starts afresh or goes back costs no earlier job its result. */
#pragma once

#include <stdbool.h>

#include "common/checkpoint/safetensors.h"

#define PSKV_MAX_RESTORED 16

/* What a checkpoint says of its lineage. */
typedef struct pskv_lineage {
    uint64_t id;     /* that of the job that began it */
    uint64_t job_id; /* that saved the checkpoint, or 0 if that is not known */
} pskv_lineage;

/* Zeroes for a checkpoint that does not say. */
pskv_lineage pskv_lineage_read(const char *checkpoint);
/* Adds the lineage to the header of the workers' file, which has no other metadata. */
void pskv_lineage_write(pskv_lineage lineage, pskv_safetensors *header);

/* The checkpoints that a worker has restored most recently. Start from zeroes. */
typedef struct pskv_restored {
    uint64_t paths[PSKV_MAX_RESTORED]; /* hashes */
    size_t count;                      /* ever added */
} pskv_restored;

void pskv_restored_add(pskv_restored *restored, const char *checkpoint);

/* The lineage of this job's next checkpoint in `directory`. `*apart` says whether it is a new
 * one beside other checkpoints. */
pskv_status pskv_lineage_choose(const char *directory, uint64_t job_id,
                                const pskv_restored *restored, pskv_lineage *lineage, bool *apart,
                                pskv_error *error);
/* Removes all but the newest `keep` checkpoints of the lineage. */
void pskv_lineage_prune(const char *directory, uint64_t id, uint32_t keep);
