/* The workers of a job, of which some may die and be replaced. The collectives here leave out the
 * dead. Those of the start-up go into the minutes. A restarted worker runs the same start-up, with
 * every collective answered from the others' minutes. */
#pragma once

#include <stdbool.h>

#include "pskv.h"
#include "worker/cli/common/score.h"
#include "worker/data/io/byte_vector.h"

/* Where training stands between two epochs. */
typedef struct pskv_milestone {
    uint64_t epoch, steps;
    double skew;
} pskv_milestone;

/* It borrows the store. */
typedef struct pskv_team {
    pskv_store *store;
    uint32_t present, position; /* in the last collective: the live workers, and those below this */
    bool under_way;             /* the start-up is over */
    bool waits;                 /* restarted, and not yet admitted */
    bool was_briefed;           /* restarted, and given the minutes */
    pskv_pile minutes;
    size_t replayed;          /* bytes of the minutes */
    pskv_milestone milestone; /* what a muster tells the newcomers */
} pskv_team;

/* A restarted worker waits here for the others' next muster. If they have finished the work and
 * gone, it gives PSKV_ERR_CLOSED. If none ever got under way, the restarted begin anew. Free the
 * team whether or not this succeeds. */
pskv_status pskv_team_start(pskv_store *store, pskv_team *team, pskv_error *error);
void pskv_team_free(pskv_team *team);
/* Ends the start-up. Every worker calls it before pskv_team_conclude. */
pskv_status pskv_team_get_under_way(pskv_team *team, pskv_error *error);
/* Whether this is the live worker of the lowest rank. */
bool pskv_team_leads(const pskv_team *team);
/* Whether it leads, and is not just catching up with what the leader has said already. */
bool pskv_team_speaks(const pskv_team *team);
/* Whether this is a restarted worker in its start-up, which must call no collective but these. */
bool pskv_team_is_catching_up(const pskv_team *team);

/* A barrier that replaces each of `values` by its sum, or its maximum, over the workers. */
pskv_status pskv_team_sum(pskv_team *team, double *values, size_t count, pskv_error *error);
pskv_status pskv_team_max(pskv_team *team, double *values, size_t count, pskv_error *error);
pskv_status pskv_team_sum_score(pskv_team *team, pskv_score *score, pskv_error *error);
/* A barrier that replaces `bytes` by the leader's. */
pskv_status pskv_team_broadcast(pskv_team *team, void *bytes, size_t size, pskv_error *error);
/* The same, where the workers' sizes may differ. None may be 0. */
pskv_status pskv_team_broadcast_pile(pskv_team *team, pskv_pile *pile, pskv_error *error);

/* A barrier that only counts the workers. It admits nobody, and stays out of the minutes. */
pskv_status pskv_team_count(pskv_team *team, pskv_error *error);
/* If the last collective missed a worker: a barrier that admits those that were restarted. */
pskv_status pskv_team_muster(pskv_team *team, pskv_error *error);
/* Runs the job's last piece of work, and again for as long as a worker dies during it. Then it
 * leaves word on the servers that the job is done. */
pskv_status pskv_team_conclude(pskv_team *team, pskv_status (*work)(void *, pskv_error *),
                               void *context, pskv_error *error);
