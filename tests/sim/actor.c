#include "tests/sim/actor.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/gather.h"
#include "tests/sim/courier.h"
#include "tests/sim/plan.h"
#include "tests/sim/restorer.h"
#include "tests/sim/saver.h"
#include "worker/lib/core/modules.h"

struct sim_actor {
    const sim_script *script;
    uint32_t rank;
    pskv_client *client;
    uint64_t resume_us;
    sim_plan plan;
    size_t next, oldest; /* moves before `oldest` have no call left */
    move *awaited;
    sim_saver *saver;       /* while it does the work of a save */
    sim_restorer *restorer; /* or of a restore */
    sim_courier *courier;   /* or moves the tensors of a read */
    bool saves_beside;      /* the saver goes on beside the moves */
    pskv_call *background;  /* which ends with a save that goes on */
    sim_own own[SIM_GENERATIONS];
    bool ended;
    pskv_error outcome;
};

sim_actor *sim_actor_new(const sim_script *script, uint32_t rank, pskv_client *client,
                         bool stubborn)
{
    sim_actor *actor = pskv_memory_new(1, sizeof *actor);
    actor->script = script;
    actor->rank = rank;
    actor->client = client;
    actor->plan = (sim_plan){script, rank, .random = pskv_mix(script->seed + 1) + rank};
    sim_plan_start(&actor->plan, stubborn);
    return actor;
}

void sim_actor_free(sim_actor *actor)
{
    if (actor->awaited)
        pskv_client_await(actor->client, actor->awaited->request->call, false, 0);
    if (actor->background)
        pskv_client_release(actor->client, actor->background);
    sim_saver_free(actor->saver);
    sim_restorer_free(actor->restorer);
    sim_courier_free(actor->courier);
    for (size_t i = 0; i < actor->plan.num_moves; i++) {
        if (actor->plan.moves[i].request->call)
            pskv_client_release(actor->client, actor->plan.moves[i].request->call);
        sim_request_free(actor->plan.moves[i].request);
        sim_table_call_free(actor->plan.moves[i].table_call);
    }
    free(actor);
}

static size_t gathered_size(uint32_t rank, uint32_t generation)
{
    return (size_t)(rank + generation) % 3 * 5;
}

static void check_gathered(const sim_actor *actor, const sim_request *request)
{
    pskv_buffer *packed = pskv_call_take_gathered(request->call);
    size_t count;
    pskv_bytes *all = pskv_gather_unpack(packed, &count);
    pskv_buffer_unref(packed);
    for (uint32_t rank = 0; rank < actor->script->num_workers; rank++) {
        bool closed = actor->script->closes_in[rank] <= request->generation;
        closed |= rank == actor->script->mortal && rank != actor->rank && !all[rank].data;
        size_t size = closed ? 0 : gathered_size(rank, request->generation);
        bool right = (all[rank].data == NULL) == closed && all[rank].size == size;
        for (size_t i = 0; right && i < size; i++)
            right = ((const uint8_t *)all[rank].data)[i] == rank;
        if (!right)
            sim_fail(actor->script->seed, "wrong result: worker %u gathered from %u", actor->rank,
                     rank);
    }
    free(all);
}

/* It happens only if no worker has done it, and is skipped only if the job has, or begins with
 * none. */
static void check_late_restore(const sim_actor *actor, const pskv_call *call)
{
    sim_facts *facts = actor->script->facts;
    bool skipped = pskv_call_was_skipped(call);
    PSKV_ASSERT(skipped == pskv_client_is_returning(actor->client));
    bool finds_none = sim_script_finds_no_checkpoint(actor->script);
    bool was_due = facts->restores == 0 ? actor->script->endings[0] == SIM_RESTORE
                                        : finds_none && !facts->has_gone_on;
    if (skipped ? was_due : facts->restores != 1 && !finds_none)
        sim_fail(actor->script->seed,
                 "wrong result: worker %u %s its restore, and the job has done %u", actor->rank,
                 skipped ? "skipped" : "did", facts->restores);
    facts->skipped_restores += skipped;
    facts->late_restores += !skipped;
}

static void start_collective(sim_actor *actor, const move *next)
{
    sim_request *request = next->request;
    bool lends = next->collective == PSKV_SAVE || next->collective == PSKV_READ;
    pskv_buffer *bytes = NULL;
    if (lends || next->collective == PSKV_ALLGATHER) {
        bytes = pskv_buffer_small(gathered_size(actor->rank, request->generation));
        memset(bytes->data, (int)actor->rank, bytes->size);
    }
    sim_facts *facts = actor->script->facts;
    facts->has_gone_on |= facts->restores > 0 && next->collective <= PSKV_SAVE;
    request->call = pskv_client_collective(actor->client, next->collective, bytes);
    if (lends)
        sim_own_lend(&actor->own[request->generation], request->call, next->collective, actor->rank,
                     request->generation);
}

static void start(sim_actor *actor, move *next, uint64_t now_us)
{
    sim_request *request = next->request;
    const char *name = actor->script->keys[request->key].name;
    if (next->type == OPEN) {
        request->call = pskv_client_open(actor->client);
    } else if (next->type == INIT) {
        sim_request_init(request, actor->client, false);
    } else if (next->type == FIND) {
        /* The name is borrowed through this pointer only while the call starts. */
        pskv_client_find(actor->client, &name, 1, 0, &request->call, NULL);
    } else if (next->type == RESERVE) {
        sim_request_reserve(request, actor->client);
    } else if (next->type == REQUEST) {
        sim_request_start(request, actor->client, (int32_t)sim_plan_roll(&actor->plan, 3));
        if (!request->call)
            sim_request_check(request, PSKV_OK);
    } else if (next->type == TABLE_CALL) {
        request->call = sim_table_call_start(next->table_call, actor->client);
    } else if (next->type == PLAN && pskv_client_is_returning(actor->client)) {
        sim_plan_return(&actor->plan);
    } else if (next->type == PLAN) {
        sim_plan_from(&actor->plan, actor->client->context.generation);
    } else if (next->type == COMPUTE) {
        actor->resume_us =
            now_us + (sim_plan_roll(&actor->plan, 50) ? sim_plan_roll(&actor->plan, 20) * PSKV_MS
                                                      : 25 * PSKV_SECOND);
    } else if (next->type == COLLECTIVE) {
        start_collective(actor, next);
    } else if (next->type == LATE_RESTORE ||
               (next->type == REST_OF_RESTORE && !pskv_client_is_returning(actor->client))) {
        request->call = pskv_client_collective(actor->client, next->collective, NULL);
    }
}

/* Only a death may cost a save its instant. */
static void collect_background(sim_actor *actor)
{
    if (!actor->background || !pskv_call_is_over(actor->background) ||
        sim_has_failed(actor->client))
        return;
    const sim_facts *facts = actor->script->facts;
    pskv_error error;
    pskv_status status = pskv_call_outcome(actor->background, &error);
    if (status != PSKV_OK &&
        (status != PSKV_ERR_SKIPPED || facts->worker_strikes + facts->server_strikes == 0))
        sim_fail(actor->script->seed, "wrong result: a save failed: %s", error.message);
    pskv_client_note_save_seen(actor->client);
    pskv_client_release(actor->client, actor->background);
    actor->background = NULL;
}

static void collect(sim_actor *actor, move *done)
{
    sim_request *request = done->request;
    pskv_error error;
    pskv_status status = pskv_call_outcome(request->call, &error);
    bool first_rows = pskv_call_gives_first_rows(request->call), goes_on = false;
    if (!pskv_status_completed(status)) {
        actor->outcome = error;
        actor->ended = true;
    } else if (done->type == REQUEST) {
        sim_request_check(request, status);
    } else if (status != (request->tells_skip ? PSKV_ERR_NONFINITE : PSKV_OK)) {
        sim_fail(actor->script->seed, "wrong result: worker %u got status %d", actor->rank, status);
    } else if (done->type == TABLE_CALL) {
        goes_on = sim_table_call_check(done->table_call, actor->client, request->call);
    } else if (done->type == COLLECTIVE && done->collective == PSKV_ALLGATHER) {
        check_gathered(actor, request);
    } else if (done->type == COLLECTIVE && done->collective == PSKV_READ) {
        if (!sim_own_is_filled(&actor->own[request->generation], actor->rank, request->generation))
            sim_fail(actor->script->seed, "wrong result: worker %u read other tensors",
                     actor->rank);
    } else if (done->type >= LATE_RESTORE &&
               (done->collective == PSKV_RESTORE || pskv_client_is_returning(actor->client))) {
        check_late_restore(actor, request->call);
    }
    pskv_call *background = pskv_call_take_background(request->call);
    if (background && actor->background && !actor->ended)
        sim_fail(actor->script->seed, "wrong result: a save began before the last had ended");
    if (background && actor->background)
        pskv_client_release(actor->client, actor->background);
    actor->background = background ? background : actor->background;
    pskv_client_release(actor->client, request->call);
    request->call = NULL;
    if (goes_on)
        request->call = sim_table_call_start(done->table_call, actor->client);
    else if (first_rows && !actor->ended)
        sim_request_init(request, actor->client, true);
    else /* the program is free to reuse it */
        memset(&request->value, 0xFF, sizeof request->value);
}

/* Each returns whether the work is over. */
static bool deliver_tensors(sim_actor *actor, const sim_request *request)
{
    if (!actor->courier)
        actor->courier = sim_courier_new(actor->script, request->generation, actor->client,
                                         PSKV_READ, pskv_call_take_gathered(request->call));
    if (!sim_courier_run(actor->courier))
        return false;
    sim_courier_free(actor->courier);
    actor->courier = NULL;
    return true;
}

static bool save(sim_actor *actor, const sim_request *request)
{
    if (actor->saves_beside)
        sim_fail(actor->script->seed, "wrong result: a save began before the last had ended");
    if (!actor->saver)
        actor->saver = sim_saver_new(actor->script, request->generation, actor->client,
                                     pskv_call_take_gathered(request->call));
    bool is_done = sim_saver_run(actor->saver);
    actor->saves_beside = !is_done && sim_saver_lets_go(actor->saver);
    if (!is_done)
        return actor->saves_beside;
    sim_saver_free(actor->saver);
    actor->saver = NULL;
    return true;
}

static void go_on_saving(sim_actor *actor)
{
    if (!actor->saves_beside || !sim_saver_run(actor->saver))
        return;
    pskv_client_saved(actor->client, &(pskv_error){sim_saver_status(actor->saver), "it is lost"});
    sim_saver_free(actor->saver);
    actor->saver = NULL;
    actor->saves_beside = false;
}

static bool restore(sim_actor *actor, const sim_request *request)
{
    sim_facts *facts = actor->script->facts;
    if (!actor->restorer) {
        size_t count;
        pskv_buffer *packed = pskv_call_take_gathered(request->call);
        pskv_bytes *job_keys = pskv_gather_unpack(packed, &count);
        actor->restorer =
            sim_restorer_new(actor->script, request->generation, actor->client, job_keys, count);
        free(job_keys);
        pskv_buffer_unref(packed);
    }
    facts->restoring = !sim_restorer_run(actor->restorer);
    if (facts->restoring)
        return false;
    sim_restorer_free(actor->restorer);
    actor->restorer = NULL;
    facts->restores++;
    return true;
}

/* Whether the move has no call left to wait for. */
static bool await(sim_actor *actor, move *each, uint64_t now_us)
{
    while (each->request->call && !actor->ended) {
        pskv_call *call = each->request->call;
        bool over = pskv_call_is_over(call) && !pskv_call_is_borrowing(call);
        if (over != !actor->awaited) {
            pskv_client_await(actor->client, call, !over, now_us);
            actor->awaited = over ? NULL : each;
        }
        if (!over)
            return false;
        if (pskv_call_must_copy(call)) {
            pskv_client_take_copy(actor->client, call, pskv_call_copy_values(call));
            actor->script->facts->late_copies++;
            continue;
        }
        if (!pskv_call_must_coordinate(call)) {
            collect(actor, each);
            continue;
        }
        bool reads = each->collective == PSKV_READ;
        if (reads ? !deliver_tensors(actor, each->request)
                  : !(each->collective == PSKV_RESTORE ? restore : save)(actor, each->request))
            return false;
        /* A read with no result would mean that there is no checkpoint. */
        bool is_empty = reads || (each->collective == PSKV_RESTORE &&
                                  sim_script_finds_no_checkpoint(actor->script));
        pskv_client_coordinated(actor->client, call, &(pskv_error){0},
                                is_empty ? pskv_gather_pack(NULL, 0) : NULL, actor->saves_beside);
        go_on_saving(actor);
    }
    return !actor->ended;
}

static bool has_ended_move(sim_actor *actor, move *current, uint64_t now_us)
{
    if (current->type == COMPUTE)
        return now_us >= actor->resume_us;
    if (current->type != WAIT_ALL)
        return !current->blocks || await(actor, current, now_us);
    for (; actor->oldest < actor->next; actor->oldest++)
        if (!await(actor, &actor->plan.moves[actor->oldest], now_us))
            return false;
    return true;
}

bool sim_actor_run(sim_actor *actor, uint64_t now_us)
{
    size_t before = actor->next;
    go_on_saving(actor);
    collect_background(actor);
    while (!actor->ended) {
        if (actor->next > 0 && !has_ended_move(actor, &actor->plan.moves[actor->next - 1], now_us))
            break;
        actor->resume_us = 0;
        if (actor->next == actor->plan.num_moves) {
            actor->ended = true;
        } else if (actor->plan.moves[actor->next].type != WAIT_ALL &&
                   pskv_client_check(actor->client, &actor->outcome) != PSKV_OK) {
            actor->ended = true;
        } else {
            start(actor, &actor->plan.moves[actor->next++], now_us);
        }
    }
    return actor->next != before;
}

uint64_t sim_actor_deadline(const sim_actor *actor)
{
    return actor->resume_us && !actor->ended ? actor->resume_us : PSKV_NEVER;
}

bool sim_actor_is_waiting(const sim_actor *actor)
{
    return actor->awaited != NULL;
}

const pskv_error *sim_actor_outcome(const sim_actor *actor)
{
    return actor->ended ? &actor->outcome : NULL;
}

bool sim_has_failed(const pskv_client *client)
{
    return client->context.failed;
}

bool sim_actor_is_saving(const sim_actor *actor)
{
    return actor->saver || actor->courier;
}

bool sim_actor_is_restoring(const sim_actor *actor)
{
    return actor->restorer;
}

bool sim_actor_is_in_barrier(const sim_actor *actor)
{
    return actor->awaited && actor->awaited->type == COLLECTIVE &&
           actor->awaited->collective == PSKV_BARRIER;
}
