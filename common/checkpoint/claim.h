/* One job saves to a directory at a time. From its first save to its end it claims the directory,
 * by a hidden file named after the job, on which each of its workers holds a shared lock. So the
 * claim outlasts any one worker, a frozen one does not hinder its successor, and the claim of a job
 * that was killed is seen to be void. */
#pragma once

#include "common/base/descriptor.h"
#include "common/base/file.h"

/* A job that saves to ever new directories gives up the oldest, or it would run out of
 * descriptors. */
#define PSKV_MAX_CLAIMS 16

typedef struct pskv_claim {
    char *path;
    pskv_descriptor file;
} pskv_claim;

/* What a directory held when the job last went to restore from it, or saved to it. */
typedef struct pskv_sighting {
    uint64_t directory; /* a hash of its path */
    uint64_t highest;   /* the number of its newest checkpoint, or 0 */
} pskv_sighting;

/* One worker's claims, with the latest last. Start from zeroes. One thread uses them at a time. */
typedef struct pskv_claims {
    pskv_claim list[PSKV_MAX_CLAIMS];
    size_t count;
    pskv_sighting sightings[PSKV_MAX_CLAIMS]; /* with the latest first */
} pskv_claims;

/* Notes what `directory` holds. The worker that reads calls it before a restore. */
void pskv_claims_look(pskv_claims *claims, const char *directory);
/* Before a save. Fails if another job has saved to `directory` since this one looked: the save
 * would bury those checkpoints and might remove them, although that job may have ended by now. */
pskv_status pskv_claims_check_unchanged(pskv_claims *claims, const char *directory, uint64_t job_id,
                                        pskv_error *error);

/* Claims `directory`. The worker that writes calls it before each save. `directory` is absolute,
 * and exists. */
pskv_status pskv_claims_take(pskv_claims *claims, const char *directory, uint64_t job_id,
                             pskv_error *error);
/* After a save, for every worker: holds the job's claim too, if this host sees it. */
void pskv_claims_share(pskv_claims *claims, const char *directory, uint64_t job_id);
void pskv_claims_release(pskv_claims *claims);

/* Fails if any job that runs has claimed `directory`. */
pskv_status pskv_claim_check_free(const char *directory, pskv_error *error);
