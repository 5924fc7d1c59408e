#include "worker/cli/common/worker_group.h"

#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/common/job.h"

/* Counts the workers that have concluded. It outlasts them, unlike all else that they agreed on. */
#define FINISHED_KEY "finished"

void pskv_team_free(pskv_team *team)
{
    pskv_pile_free(&team->minutes);
}

pskv_status pskv_team_get_under_way(pskv_team *team, pskv_error *error)
{
    team->under_way = true;
    return pskv_job_init_counter(team->store, FINISHED_KEY, PSKV_MODE_ASYNC, error);
}

bool pskv_team_leads(const pskv_team *team)
{
    return team->position == 0;
}

bool pskv_team_is_catching_up(const pskv_team *team)
{
    return !team->under_way && team->was_briefed;
}

bool pskv_team_speaks(const pskv_team *team)
{
    return pskv_team_leads(team) && !pskv_team_is_catching_up(team);
}

static pskv_status out_of_step(uint32_t rank, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "worker %u is out of step: give every worker the same flags", rank);
}

/* The caller frees `*all`, which may be NULL. Only the dead give no bytes, unless all do. */
static pskv_status gather(pskv_team *team, const void *bytes, size_t size, pskv_bytes **all,
                          pskv_error *error)
{
    *all = NULL;
    pskv_status status = pskv_allgather(team->store, bytes, size, all, error);
    if (status != PSKV_OK || size == 0)
        return status;
    team->present = 0;
    for (uint32_t rank = 0; rank < pskv_num_workers(team->store); rank++) {
        if (rank == pskv_rank(team->store))
            team->position = team->present;
        team->present += (*all)[rank].size > 0;
    }
    return PSKV_OK;
}

pskv_status pskv_team_count(pskv_team *team, pskv_error *error)
{
    pskv_bytes *all;
    pskv_status status = gather(team, "", 1, &all, error);
    pskv_bytes_free(all);
    return status;
}

/* For a restarted worker that finds all the others gone. */
static pskv_status learn_outcome(pskv_team *team, pskv_error *error)
{
    uint64_t finished = 0;
    pskv_status status = pskv_version(team->store, FINISHED_KEY, &finished, error);
    if (status == PSKV_ERR_NO_KEY) { /* they died in the start-up */
        team->waits = false;
        return PSKV_OK;
    }
    if (status != PSKV_OK)
        return status;
    if (finished)
        return pskv_fail(error, PSKV_ERR_CLOSED,
                         "this worker was restarted after the last epoch, and has nothing to do");
    return pskv_fail(error, PSKV_ERR_JOB_FAILED,
                     "this worker was restarted, but no other is left to tell it where training "
                     "stands: run the job again, with --resume if it has a --checkpoint");
}

static pskv_status take_briefing(pskv_team *team, const pskv_bytes *all, pskv_error *error)
{
    size_t head = sizeof team->milestone;
    for (uint32_t rank = 0; rank < pskv_num_workers(team->store); rank++) {
        if (all[rank].size < head)
            continue;
        team->waits = false;
        team->was_briefed = true;
        memcpy(&team->milestone, all[rank].data, head);
        return pskv_pile_add(&team->minutes, (const char *)all[rank].data + head,
                             all[rank].size - head, error);
    }
    return learn_outcome(team, error);
}

/* A newcomer has nothing to tell, and gives one byte. */
static pskv_status meet(pskv_team *team, pskv_error *error)
{
    pskv_pile briefing = {0};
    pskv_bytes *all = NULL;
    pskv_status status =
        pskv_pile_add(&briefing, &team->milestone, team->waits ? 1 : sizeof team->milestone, error);
    if (status == PSKV_OK && !team->waits)
        status = pskv_pile_add(&briefing, team->minutes.data, team->minutes.size, error);
    if (status == PSKV_OK)
        status = pskv_barrier(team->store, error);
    if (status == PSKV_OK)
        status = gather(team, briefing.data, briefing.size, &all, error);
    if (status == PSKV_OK && team->waits)
        status = take_briefing(team, all, error);
    pskv_bytes_free(all);
    pskv_pile_free(&briefing);
    return status;
}

pskv_status pskv_team_start(pskv_store *store, pskv_team *team, pskv_error *error)
{
    *team = (pskv_team){.store = store,
                        .present = pskv_num_workers(store),
                        .position = pskv_rank(store),
                        .waits = pskv_restarted(store)};
    return team->waits ? meet(team, error) : PSKV_OK;
}

pskv_status pskv_team_muster(pskv_team *team, pskv_error *error)
{
    return team->present < pskv_num_workers(team->store) ? meet(team, error) : PSKV_OK;
}

static pskv_status replay(pskv_team *team, void *bytes, size_t size, pskv_error *error)
{
    if (size > team->minutes.size - team->replayed)
        return out_of_step(pskv_rank(team->store), error);
    memcpy(bytes, (const char *)team->minutes.data + team->replayed, size);
    team->replayed += size;
    return PSKV_OK;
}

typedef double combiner(double, double);

static void combine(double *values, pskv_bytes more, combiner *with)
{
    for (size_t i = 0; i < more.size / sizeof *values; i++) {
        double value;
        memcpy(&value, (const char *)more.data + i * sizeof value, sizeof value);
        values[i] = with(values[i], value);
    }
}

/* `bytes` become the leader's, combined with the others' in order of rank unless `with` is NULL. */
static pskv_status agree(pskv_team *team, void *bytes, size_t size, combiner *with,
                         pskv_error *error)
{
    if (pskv_team_is_catching_up(team))
        return replay(team, bytes, size, error);
    pskv_bytes *all;
    pskv_status status = gather(team, bytes, size, &all, error);
    uint32_t heard = 0;
    for (uint32_t rank = 0; status == PSKV_OK && rank < pskv_num_workers(team->store); rank++) {
        if (!all[rank].data)
            continue;
        if (all[rank].size != size)
            status = out_of_step(rank, error);
        else if (heard++ == 0)
            memcpy(bytes, all[rank].data, size);
        else if (with)
            combine(bytes, all[rank], with);
    }
    pskv_bytes_free(all);
    if (status == PSKV_OK && !team->under_way)
        status = pskv_pile_add(&team->minutes, bytes, size, error);
    return status;
}

pskv_status pskv_team_broadcast(pskv_team *team, void *bytes, size_t size, pskv_error *error)
{
    return agree(team, bytes, size, NULL, error);
}

static pskv_status replay_pile(pskv_team *team, pskv_pile *pile, pskv_error *error)
{
    size_t size = 0;
    pskv_status status = replay(team, &size, sizeof size, error);
    if (status != PSKV_OK)
        return status;
    pile->size = 0;
    void *room = pskv_pile_extend(pile, size, error);
    return room ? replay(team, room, size, error) : PSKV_ERR_MEMORY;
}

pskv_status pskv_team_broadcast_pile(pskv_team *team, pskv_pile *pile, pskv_error *error)
{
    if (pskv_team_is_catching_up(team))
        return replay_pile(team, pile, error);
    pskv_bytes *all;
    pskv_status status = gather(team, pile->data, pile->size, &all, error);
    if (status == PSKV_OK) {
        const pskv_bytes *leader = all;
        while (!leader->size)
            leader++;
        pile->size = 0;
        status = pskv_pile_add(pile, leader->data, leader->size, error);
    }
    pskv_bytes_free(all);
    if (status != PSKV_OK || team->under_way)
        return status;
    status = pskv_pile_add(&team->minutes, &pile->size, sizeof pile->size, error);
    return status == PSKV_OK ? pskv_pile_add(&team->minutes, pile->data, pile->size, error)
                             : status;
}

static double add(double a, double b)
{
    return a + b;
}

pskv_status pskv_team_sum(pskv_team *team, double *values, size_t count, pskv_error *error)
{
    return agree(team, values, count * sizeof *values, add, error);
}

pskv_status pskv_team_max(pskv_team *team, double *values, size_t count, pskv_error *error)
{
    return agree(team, values, count * sizeof *values, fmax, error);
}

pskv_status pskv_team_sum_score(pskv_team *team, pskv_score *score, pskv_error *error)
{
    double sums[] = {score->loss, score->correct, score->weight, score->rows};
    pskv_status status = pskv_team_sum(team, sums, PSKV_COUNT(sums), error);
    if (status == PSKV_OK)
        *score = (pskv_score){sums[0], sums[1], sums[2], sums[3]};
    return status;
}

pskv_status pskv_team_conclude(pskv_team *team, pskv_status (*work)(void *, pskv_error *),
                               void *context, pskv_error *error)
{
    for (;;) {
        uint32_t before = team->present;
        pskv_status status = work(context, error);
        if (status == PSKV_OK)
            status = pskv_team_count(team, error);
        if (status == PSKV_OK && team->present == before)
            break;
        if (status != PSKV_OK || (status = pskv_team_muster(team, error)) != PSKV_OK)
            return status;
    }
    pskv_item one = {FINISHED_KEY, PSKV_INT32, 1, .value = &(int32_t){1}};
    return pskv_push(team->store, &one, 1, NULL, error);
}
