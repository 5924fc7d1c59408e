#include "tests/sim/observer.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "tests/sim/request.h"
#include "tests/sim/table_call.h"

struct sim_observer {
    const sim_script *script;
    pskv_client *client;
    uint64_t random;
    pskv_call *call;
    uint32_t keys[SIM_KEYS], num_keys; /* that the call pulls */
    sim_facts before;                  /* when it began */
    sim_values out[SIM_KEYS];
    sim_table_call *table_call; /* if the call is on the table of life.h */
    sim_scan scan;
    /* It runs beside the other calls, as another thread's would. */
    pskv_call *watch;
    uint32_t watched_key;
    uint32_t watched_from; /* the key's `seen_moment` when it began */
};

sim_observer *sim_observer_new(const sim_script *script, pskv_client *client)
{
    sim_observer *observer = pskv_memory_new(1, sizeof *observer);
    observer->script = script;
    observer->client = client;
    observer->random = pskv_mix(script->seed + 3);
    observer->call = pskv_client_open(client);
    return observer;
}

void sim_observer_free(sim_observer *observer)
{
    if (!observer)
        return;
    if (observer->call)
        pskv_client_release(observer->client, observer->call);
    if (observer->watch)
        pskv_client_withdraw(observer->client, observer->watch);
    sim_table_call_free(observer->table_call);
    free(observer);
}

/* Pulls all known keys that are of the chosen one's form, in one call. */
static void start_pull(sim_observer *observer, bool tables)
{
    const sim_script *script = observer->script;
    pskv_item items[SIM_KEYS];
    pskv_row_item rows[SIM_KEYS];
    uint64_t ids[SIM_KEYS][SIM_ROWS];
    for (uint32_t index = 0; index < script->num_keys; index++) {
        const sim_key *key = &script->keys[index];
        const pskv_key_spec *spec = pskv_client_spec(observer->client, key->name);
        if (!spec || key->table != tables)
            continue;
        for (uint32_t row = 0; row < SIM_ROWS; row++)
            ids[index][row] = sim_row_id(key, row);
        sim_values *out = &observer->out[index];
        items[observer->num_keys] = (pskv_item){key->name, spec->dtype, key->count, .out = out};
        rows[observer->num_keys] =
            (pskv_row_item){key->name, spec->dtype, SIM_DIM, SIM_ROWS, ids[index], .out = out};
        observer->keys[observer->num_keys++] = index;
    }
    pskv_transfer pull = {PSKV_PIECE_PULL, .items = tables ? NULL : items,
                          .tables = tables ? rows : NULL, .count = observer->num_keys};
    pskv_error error;
    if (pskv_client_prepare(observer->client, &pull, &observer->call, &error) != PSKV_OK)
        sim_fail(script->seed, "the observer was refused: %s", error.message);
    observer->before = *script->facts;
    pskv_call_load(observer->call);
    pskv_client_submit(observer->client, observer->call);
}

static void check_counts(const sim_observer *observer, uint32_t index)
{
    const sim_script *script = observer->script;
    const sim_key *key = &script->keys[index];
    for (uint32_t i = 0; i < key->count; i++) {
        for (uint32_t rank = 0; rank < script->num_workers; rank++) {
            uint32_t seen = sim_values_count(&observer->out[index], key, i, rank);
            uint32_t least = observer->before.keys[index].seen_pushes[rank];
            uint32_t most = script->facts->keys[index].begun_pushes[rank];
            if (seen < least || seen > most)
                sim_fail(script->seed,
                         "wrong result: the observer sees %u pushes of worker %u to key %u, not %u "
                         "to %u",
                         seen, rank, index, least, most);
        }
    }
}

/* A worker that dies in a push leaves some chunks with a round that others lack. */
static void check_one_count(const sim_observer *observer, uint32_t index)
{
    const sim_script *script = observer->script;
    const sim_key *key = &script->keys[index];
    for (uint32_t rank = 0; rank < script->num_workers; rank++) {
        uint32_t least = UINT32_MAX, most = 0;
        for (uint32_t i = 0; i < key->count; i++) {
            uint32_t seen = sim_values_count(&observer->out[index], key, i, rank);
            least = PSKV_MIN(least, seen);
            most = PSKV_MAX(most, seen);
        }
        if (most > least && most - least > script->facts->worker_strikes)
            sim_fail(script->seed,
                     "wrong result: the observer sees from %u to %u pushes of worker %u in one "
                     "pull of key %u",
                     least, most, rank, index);
    }
}

/* Whether these elements had their values together at some moment after so many restores, and no
 * earlier than what was seen before the read. */
static bool have_existed(const sim_observer *observer, uint32_t index, uint32_t first, uint32_t end,
                         uint32_t restores)
{
    const sim_script *script = observer->script;
    uint32_t earliest = observer->before.keys[index].seen_moment;
    for (uint32_t moment = earliest; moment < sim_moment(script->num_generations, 0); moment++) {
        uint32_t generation = moment / (SIM_STEPS + 1), rounds = moment % (SIM_STEPS + 1);
        const float *values = script->keys[index].values[generation][rounds];
        uint32_t i = first;
        while (i < end && values[i] == observer->out[index].floats[i])
            i++;
        if (i == end && sim_script_restores_before(script, generation) == restores)
            return true;
    }
    return false;
}

static bool is_all_after(const sim_observer *observer, uint32_t restores)
{
    for (const uint32_t *index = observer->keys; index < observer->keys + observer->num_keys;
         index++) {
        const sim_key *key = &observer->script->keys[*index];
        uint32_t together = key->table ? 1 : key->count;
        for (uint32_t i = 0; i < key->count && sim_key_is_modelled(key); i += together)
            if (!have_existed(observer, *index, i, i + together, restores))
                return false;
    }
    return true;
}

static void check_pull(const sim_observer *observer)
{
    const sim_script *script = observer->script;
    for (uint32_t i = 0; i < observer->num_keys; i++) {
        const sim_key *key = &script->keys[observer->keys[i]];
        if (!sim_key_is_modelled(key))
            check_counts(observer, observer->keys[i]);
        if (key->kind == SIM_COUNTING && !key->table)
            check_one_count(observer, observer->keys[i]);
    }
    script->facts->reads++;
    script->facts->reads_in_restores += observer->before.restoring || script->facts->restoring;
    for (uint32_t restores = 0; restores < SIM_GENERATIONS; restores++)
        if (is_all_after(observer, restores))
            return;
    sim_fail(script->seed, "wrong result: the observer sees values that are stale, that never "
                           "existed together, or that are from both sides of a restore");
}

static void start_table_call(sim_observer *observer)
{
    static const sim_table_verb verbs[] = {SIM_PEEK, SIM_COUNT, SIM_SCAN_STEP, SIM_SCAN_TO_END};
    sim_facts *facts = observer->script->facts;
    observer->table_call = sim_table_call_new(
        observer->script->life, verbs[pskv_random_below(&observer->random, PSKV_COUNT(verbs))],
        SIM_ONLOOKER, facts->reached_time, &observer->scan);
    observer->call = sim_table_call_start(observer->table_call, observer->client);
    facts->reads++;
}

static void collect(sim_observer *observer)
{
    bool is_ok = pskv_call_outcome(observer->call, NULL) == PSKV_OK;
    if (is_ok && observer->num_keys > 0)
        check_pull(observer);
    bool goes_on = is_ok && observer->table_call &&
                   sim_table_call_check(observer->table_call, observer->client, observer->call) &&
                   pskv_client_check(observer->client, NULL) == PSKV_OK;
    pskv_client_release(observer->client, observer->call);
    observer->call = goes_on ? sim_table_call_start(observer->table_call, observer->client) : NULL;
    observer->num_keys = 0;
    if (goes_on)
        return;
    sim_table_call_free(observer->table_call);
    observer->table_call = NULL;
}

static void check_watched(const sim_observer *observer, uint64_t version, uint32_t restore)
{
    const sim_script *script = observer->script;
    const sim_key *key = &script->keys[observer->watched_key];
    uint32_t end = sim_moment(script->num_generations, 0), moment = observer->watched_from;
    while (moment < end && restore > 0 &&
           !sim_script_restores_before(script, moment / (SIM_STEPS + 1)))
        moment++;
    while (moment < end &&
           key->versions[moment / (SIM_STEPS + 1)][moment % (SIM_STEPS + 1)] != version)
        moment++;
    if (moment == end && sim_key_is_modelled(key) && !key->table)
        sim_fail(script->seed,
                 "wrong result: the observer sees key %u at version %u, which is stale",
                 observer->watched_key, (unsigned)version);
}

static void start_watch(sim_observer *observer, uint32_t index, uint64_t version, uint32_t restore)
{
    const sim_script *script = observer->script;
    observer->watched_key = index;
    observer->watched_from = script->facts->keys[index].seen_moment;
    observer->watch =
        pskv_client_watch(observer->client, script->keys[index].name, version, restore);
}

/* Mostly, a watch is followed by one for the next version. */
static void collect_watch(sim_observer *observer)
{
    uint32_t restore;
    uint64_t version = pskv_call_version(observer->watch, &restore);
    bool is_ok = pskv_call_outcome(observer->watch, NULL) == PSKV_OK;
    pskv_client_withdraw(observer->client, observer->watch);
    observer->watch = NULL;
    if (is_ok)
        check_watched(observer, version, restore);
    if (is_ok && pskv_random_below(&observer->random, 4) > 0)
        start_watch(observer, observer->watched_key, version + 1, restore);
}

bool sim_observer_run(sim_observer *observer, bool may_read, bool may_ask)
{
    if (observer->call && pskv_call_is_over(observer->call))
        collect(observer);
    if (observer->watch && pskv_call_is_over(observer->watch))
        collect_watch(observer);
    if (observer->call || !may_read || pskv_client_check(observer->client, NULL) != PSKV_OK)
        return false;
    const sim_script *script = observer->script;
    const sim_key *key = &script->keys[pskv_random_below(&observer->random, script->num_keys)];
    bool is_of_life = script->life && pskv_random_below(&observer->random, 2);
    const char *name = is_of_life ? SIM_TABLE : key->name;
    if (!observer->watch && pskv_client_spec(observer->client, key->name) &&
        pskv_random_below(&observer->random, 4) == 0)
        start_watch(observer, (uint32_t)(key - script->keys), 0, 0);
    if (is_of_life && pskv_client_spec(observer->client, name))
        start_table_call(observer);
    else if (pskv_client_spec(observer->client, name))
        start_pull(observer, key->table);
    else if (may_ask)
        pskv_client_find(observer->client, &name, 1, 0, &observer->call, NULL);
    return observer->call;
}
