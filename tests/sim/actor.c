#include "tests/sim/actor.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/gather.h"
#include "tests/sim/courier.h"
#include "tests/sim/request.h"
#include "tests/sim/restorer.h"
#include "tests/sim/saver.h"
#include "tests/sim/table_call.h"
#include "worker/lib/core/modules.h"

#define MAX_MOVES                                                                                  \
    (SIM_GENERATIONS * (SIM_STEPS * (4 * SIM_KEYS + 12) + 4 * SIM_KEYS + 8) + SIM_KEYS + 9)

typedef enum move_type {
    OPEN,
    INIT,
    FIND,
    RESERVE,
    REQUEST,
    TABLE_CALL,
    WAIT_ALL,
    COMPUTE,
    PLAN, /* the rest, from the generation that a barrier has admitted it to */
    COLLECTIVE,
    LATE_RESTORE,   /* of a restarted worker, which may begin with a read */
    REST_OF_RESTORE /* after such a read, unless that was skipped */
} move_type;

typedef struct move {
    move_type type;
    bool blocks;
    pskv_collective collective;
    sim_request *request; /* every move has one, if only for its call */
    sim_table_call *table_call;
} move;

struct sim_actor {
    const sim_script *script;
    uint32_t rank;
    pskv_client *client;
    uint64_t random, resume_us;
    move moves[MAX_MOVES];
    size_t num_moves, next, oldest; /* moves before `oldest` have no call left */
    move *awaited;
    sim_saver *saver;       /* while it does the work of a save */
    sim_restorer *restorer; /* or of a restore */
    sim_courier *courier;   /* or moves the tensors of a read */
    bool saves_beside;      /* the saver goes on beside the moves */
    pskv_call *background;  /* which ends with a save that goes on */
    sim_own own[SIM_GENERATIONS];
    sim_scan scan;
    bool untold_skip[SIM_KEYS], known[SIM_KEYS], ended;
    pskv_error outcome;
};

static uint32_t roll(sim_actor *actor, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&actor->random, bound);
}

static move *add(sim_actor *actor, move_type type, uint32_t key, uint32_t generation)
{
    PSKV_ASSERT(actor->num_moves < MAX_MOVES);
    move *made = &actor->moves[actor->num_moves++];
    *made = (move){type, true, .request = pskv_memory_new(1, sizeof(sim_request))};
    made->request->script = actor->script;
    made->request->rank = actor->rank;
    made->request->key = key;
    made->request->generation = generation;
    return made;
}

static void add_request(sim_actor *actor, uint32_t key, uint32_t generation, uint32_t pushes,
                        uint16_t verbs, bool returns_early)
{
    move *made = add(actor, REQUEST, key, generation);
    sim_request *request = made->request;
    request->pushes = pushes;
    request->verbs = verbs;
    request->returns_early = made->blocks = returns_early;
    if (actor->script->keys[key].table && verbs) {
        request->is_exchange =
            verbs == (PSKV_PIECE_PUSH | PSKV_PIECE_PULL) || (!returns_early && roll(actor, 2));
        request->pulled_rows = roll(actor, 3) ? SIM_ROWS : roll(actor, 4);
    }
    bool skipped =
        (verbs & PSKV_PIECE_PUSH) && actor->script->keys[key].skipped[generation][pushes - 1];
    request->tells_skip =
        (skipped && !returns_early) || ((verbs & PSKV_PIECE_PULL) && actor->untold_skip[key]);
    if (verbs & PSKV_PIECE_PULL)
        actor->untold_skip[key] = false;
    actor->untold_skip[key] |= skipped && returns_early;
}

static void add_table_call(sim_actor *actor, sim_table_verb verb, uint32_t time)
{
    move *made = add(actor, TABLE_CALL, 0, sim_time_generation(time));
    made->table_call =
        sim_table_call_new(actor->script->life, verb, actor->rank, time, &actor->scan);
    made->blocks = verb <= SIM_PUSH_EARLY || verb >= SIM_SCAN_STEP;
}

/* A scan waits for the round, and so comes after the pushes to all keys. */
static void plan_table_step(sim_actor *actor, uint32_t generation, uint32_t pushes)
{
    sim_table_verb push = SIM_PUSH_EARLY + roll(actor, 3);
    uint32_t pulled = sim_time(generation, pushes, SIM_PULLED), written = pulled + 1;
    add_table_call(actor, push, pulled);
    if (push != SIM_PUSH_AND_PULL)
        add_table_call(actor, SIM_PULL, pulled);
    sim_deeds deeds;
    sim_life_deeds(actor->script->life, actor->rank, generation, pushes, &deeds);
    for (uint32_t turn = roll(actor, 2), end = turn + 2; turn < end; turn++)
        if ((turn % 2 ? deeds.set : deeds.deleted).count > 0 || roll(actor, 8) == 0)
            add_table_call(actor, turn % 2 ? SIM_SET : SIM_DELETE, written);
    /* What it sent last may come again while others go on. */
    if (pushes == actor->script->steps[actor->rank][generation] && roll(actor, 4))
        return;
    for (sim_table_verb read = SIM_PEEK; read <= SIM_COUNT; read++)
        if (roll(actor, 4) == 0)
            add_table_call(actor, read, written);
    for (uint32_t steps = roll(actor, 2) * roll(actor, 5); steps > 0; steps--)
        add_table_call(actor, SIM_SCAN_STEP, written);
}

static void plan_table_start(sim_actor *actor, uint32_t generation)
{
    if (!actor->script->life)
        return;
    if (generation == 0)
        add_table_call(actor, SIM_INIT_TABLE, 0);
    for (sim_table_verb read = SIM_PEEK; read <= SIM_SCAN_TO_END; read++)
        if (generation > 0 && roll(actor, 2))
            add_table_call(actor, read, sim_time(generation, 0, SIM_PUSHED));
}

/* The keys that exist in this generation, in an order of the actor's own. */
static uint32_t shuffled_keys(sim_actor *actor, uint32_t generation, uint32_t keys[SIM_KEYS])
{
    uint32_t count = 0;
    for (uint32_t key = 0; key < actor->script->num_keys; key++) {
        if (actor->script->keys[key].created_in > generation)
            continue;
        keys[count] = key;
        uint32_t other = roll(actor, ++count);
        keys[count - 1] = keys[other];
        keys[other] = key;
    }
    return count;
}

static void plan_step(sim_actor *actor, uint32_t generation, uint32_t pushes)
{
    uint32_t keys[SIM_KEYS], count = shuffled_keys(actor, generation, keys);
    if (roll(actor, 2))
        add(actor, COMPUTE, 0, generation);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t style = roll(actor, 3);
        add_request(actor, keys[i], generation, pushes,
                    PSKV_PIECE_PUSH | (style == 2 ? PSKV_PIECE_PULL : 0), style == 0);
        if (style < 2 && roll(actor, 3))
            add_request(actor, keys[i], generation, pushes, PSKV_PIECE_PULL, false);
        if (roll(actor, 5) == 0)
            add_request(actor, keys[i], generation, pushes, 0, false);
        else if (roll(actor, 10) == 0)
            add(actor, RESERVE, keys[i], generation);
    }
    if (actor->script->life)
        plan_table_step(actor, generation, pushes);
    if (roll(actor, 3))
        add(actor, WAIT_ALL, 0, generation);
}

static void plan_generation(sim_actor *actor, uint32_t generation)
{
    const sim_script *script = actor->script;
    uint32_t keys[SIM_KEYS], count = shuffled_keys(actor, generation, keys);
    uint32_t steps = script->steps[actor->rank][generation];
    plan_table_start(actor, generation);
    for (uint32_t i = 0; i < count; i++) {
        bool is_new = script->keys[keys[i]].created_in == generation;
        if (is_new && steps == 0)
            continue;
        if (is_new || roll(actor, 4) == 0)
            add(actor, INIT, keys[i], generation);
        else if (!actor->known[keys[i]])
            add(actor, FIND, keys[i], generation);
        actor->known[keys[i]] = true;
        if (generation == script->num_generations - 1 || roll(actor, 2)) {
            add_request(actor, keys[i], generation, 0, 0, false);
            add_request(actor, keys[i], generation, 0, PSKV_PIECE_PULL, false);
        }
    }
    for (uint32_t step = 0; step < steps; step++)
        plan_step(actor, generation, step + 1);
    static const pskv_collective kinds[] = {PSKV_BARRIER, PSKV_ALLGATHER, PSKV_SAVE, PSKV_RESTORE,
                                            PSKV_READ};
    bool closes = generation == script->closes_in[actor->rank];
    bool saves = !closes && script->endings[generation] == SIM_SAVE;
    move *end = add(actor, COLLECTIVE, 0, generation);
    end->collective = closes ? PSKV_CLOSE : kinds[script->endings[generation]];
    /* As with uneven data, some are in the barrier that follows the save by then. */
    if (saves && !sim_script_has_mortal(script) && roll(actor, 3) == 0)
        end->collective = PSKV_BARRIER;
    /* As another thread might, it sometimes makes requests while the collective is under way. */
    end->blocks = closes || script->endings[generation] >= SIM_SAVE || roll(actor, 4) ||
                  !actor->script->keys[0].table;
    for (uint32_t key = 0; key < SIM_KEYS; key++) {
        end->request->tells_skip |= actor->untold_skip[key];
        actor->untold_skip[key] = false;
        end->blocks |= key < script->num_keys &&
                       (!actor->known[key] || script->keys[key].created_in > generation);
    }
    if (end->collective == PSKV_SAVE && !sim_script_has_mortal(script))
        add(actor, COLLECTIVE, 0, generation)->collective = PSKV_BARRIER;
}

static void plan_from(sim_actor *actor, uint32_t generation)
{
    uint32_t last = actor->script->closes_in[actor->rank];
    if (generation > last)
        add(actor, COLLECTIVE, 0, last)->collective = PSKV_CLOSE;
    for (; generation <= last; generation++)
        plan_generation(actor, generation);
    add(actor, WAIT_ALL, 0, 0);
}

/* A restarted worker makes sure of the keys, may restore, and waits to be admitted. */
static void plan_return(sim_actor *actor)
{
    plan_table_start(actor, 0);
    for (uint32_t key = 0; key < actor->script->num_keys; key++) {
        add(actor, INIT, key, 0);
        actor->known[key] = true;
    }
    bool restores = actor->script->endings[0] == SIM_RESTORE || roll(actor, 2);
    bool reads = restores && roll(actor, 2);
    if (restores)
        add(actor, LATE_RESTORE, 0, 0)->collective = reads ? PSKV_READ : PSKV_RESTORE;
    if (reads)
        add(actor, REST_OF_RESTORE, 0, 0)->collective = PSKV_RESTORE;
    add(actor, COLLECTIVE, 0, 0)->collective = PSKV_BARRIER;
    add(actor, PLAN, 0, 0);
}

sim_actor *sim_actor_new(const sim_script *script, uint32_t rank, pskv_client *client,
                         bool stubborn)
{
    sim_actor *actor = pskv_memory_new(1, sizeof *actor);
    actor->script = script;
    actor->rank = rank;
    actor->client = client;
    actor->random = pskv_mix(script->seed + 1) + rank;
    add(actor, OPEN, 0, 0);
    if (stubborn) {
        for (uint32_t key = 0; key < script->num_keys; key++)
            add(actor, INIT, key, 0);
        add_request(actor, rank % script->num_keys, 0, 1, PSKV_PIECE_PUSH, false);
        add(actor, WAIT_ALL, 0, 0);
    } else {
        add(actor, PLAN, 0, 0);
    }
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
    for (size_t i = 0; i < actor->num_moves; i++) {
        if (actor->moves[i].request->call)
            pskv_client_release(actor->client, actor->moves[i].request->call);
        sim_request_free(actor->moves[i].request);
        sim_table_call_free(actor->moves[i].table_call);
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
        sim_request_start(request, actor->client, (int32_t)roll(actor, 3));
        if (!request->call)
            sim_request_check(request, PSKV_OK);
    } else if (next->type == TABLE_CALL) {
        request->call = sim_table_call_start(next->table_call, actor->client);
    } else if (next->type == PLAN && pskv_client_is_returning(actor->client)) {
        plan_return(actor);
    } else if (next->type == PLAN) {
        plan_from(actor, actor->client->context.generation);
    } else if (next->type == COMPUTE) {
        actor->resume_us =
            now_us + (roll(actor, 50) ? roll(actor, 20) * PSKV_MS : 25 * PSKV_SECOND);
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
        if (!await(actor, &actor->moves[actor->oldest], now_us))
            return false;
    return true;
}

bool sim_actor_run(sim_actor *actor, uint64_t now_us)
{
    size_t before = actor->next;
    go_on_saving(actor);
    collect_background(actor);
    while (!actor->ended) {
        if (actor->next > 0 && !has_ended_move(actor, &actor->moves[actor->next - 1], now_us))
            break;
        actor->resume_us = 0;
        if (actor->next == actor->num_moves) {
            actor->ended = true;
        } else if (actor->moves[actor->next].type != WAIT_ALL &&
                   pskv_client_check(actor->client, &actor->outcome) != PSKV_OK) {
            actor->ended = true;
        } else {
            start(actor, &actor->moves[actor->next++], now_us);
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
