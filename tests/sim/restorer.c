#include "tests/sim/restorer.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "tests/sim/loads.h"

struct sim_restorer {
    const sim_script *script;
    uint32_t generation;
    pskv_client *client;
    pskv_saved_key keys[SIM_KEYS + 1];
    size_t num_keys;
    pskv_call *call; /* that places the keys */
    sim_loads loads;
};

/* NULL for the table of life.h. */
static const sim_key *key_of(const sim_restorer *restorer, const pskv_saved_key *saved)
{
    const char *name = saved->spec.name;
    return strcmp(name, SIM_TABLE) == 0 ? NULL : &restorer->script->keys[name[1] - '0'];
}

static const sim_table_state *restored_table(const sim_restorer *restorer)
{
    return &restorer->script->life->states[sim_time(restorer->generation + 1, 0, SIM_PUSHED)];
}

sim_restorer *sim_restorer_new(const sim_script *script, uint32_t generation, pskv_client *client,
                               const pskv_bytes *job_keys, size_t num_job_keys)
{
    sim_restorer *restorer = pskv_memory_new(1, sizeof *restorer);
    restorer->script = restorer->loads.script = script;
    restorer->generation = generation;
    restorer->client = client;
    for (size_t i = 0; i < num_job_keys; i++) {
        pskv_saved_key *saved = &restorer->keys[restorer->num_keys];
        *saved = (pskv_saved_key){0};
        pskv_codec codec;
        pskv_codec_read(&codec, (pskv_slice){.data = job_keys[i].data, .size = job_keys[i].size});
        pskv_codec_key(&codec, &saved->spec);
        PSKV_ASSERT(pskv_key_check_placement(&saved->spec, script->num_partitions));
        const sim_key *key = key_of(restorer, saved);
        if (key ? !sim_key_is_modelled(key) : sim_script_has_mortal(script)) {
            pskv_key_clear(&saved->spec);
            continue;
        }
        saved->version = key ? key->versions[generation + 1][0] : restored_table(restorer)->version;
        saved->last = saved->spec.optimizer;
        /* A key that was saved with no rule must go on with the job's. */
        if (script->seed % 2 && pskv_client_spec(client, saved->spec.name))
            pskv_optimizer_import(NULL, &saved->spec.optimizer, NULL);
        saved->arrays = 1u << PSKV_ARRAY_VALUE | pskv_saved_key_table_arrays(&saved->spec);
        if (!key && script->life->has_momentum)
            saved->arrays |= 1u << PSKV_ARRAY_SLOT;
        saved->steps = !key;
        restorer->num_keys++;
    }
    restorer->call = pskv_client_restore_keys(client, restorer->keys, restorer->num_keys);
    return restorer;
}

void sim_restorer_free(sim_restorer *restorer)
{
    if (!restorer)
        return;
    if (restorer->call)
        pskv_client_release(restorer->client, restorer->call);
    for (size_t i = 0; i < restorer->num_keys; i++)
        pskv_key_clear(&restorer->keys[i].spec);
    sim_loads_clear(&restorer->loads, restorer->client);
    free(restorer);
}

static void add_table(sim_restorer *restorer, const pskv_saved_key *saved)
{
    const sim_table_state *state = restored_table(restorer);
    sim_facts *facts = restorer->script->facts;
    facts->latest_time =
        PSKV_MAX(facts->latest_time, sim_time(restorer->generation + 1, 0, SIM_PUSHED));
    pskv_load load = {PSKV_LOAD_KEY, *saved,
                      .dropped = {.expired = state->expired, .deleted = state->deleted}};
    for (; load.chunk < saved->spec.num_chunks; load.chunk++)
        sim_loads_add(&restorer->loads, &saved->spec, load);
    for (pskv_load_kind kind = PSKV_LOAD_ROWS; kind <= PSKV_LOAD_CANDIDATES; kind++)
        sim_loads_add_life(&restorer->loads, &saved->spec, kind, restorer->script->life,
                           state->rows);
}

static void plan_checkpoint_ops(sim_restorer *restorer)
{
    sim_loads_add_for_all(&restorer->loads, (pskv_checkpoint_op){.verb = PSKV_OP_LOAD},
                          (pskv_slice){0});
    for (const pskv_saved_key *saved = restorer->keys; saved < restorer->keys + restorer->num_keys;
         saved++) {
        const pskv_key_spec *spec = &saved->spec;
        if (!key_of(restorer, saved)) {
            add_table(restorer, saved);
            continue;
        }
        for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++)
            sim_loads_add(&restorer->loads, spec,
                          (pskv_load){PSKV_LOAD_KEY, *saved, .chunk = chunk});
        const float *values = key_of(restorer, saved)->values[restorer->generation + 1][0];
        sim_loads_add_values(&restorer->loads, spec, key_of(restorer, saved), values);
    }
    sim_loads_add_for_all(&restorer->loads,
                          (pskv_checkpoint_op){PSKV_OP_END, .flags = PSKV_OP_SUCCEEDED},
                          (pskv_slice){0});
}

bool sim_restorer_run(sim_restorer *restorer)
{
    if (!pskv_call_is_over(restorer->call))
        return false;
    if (sim_has_failed(restorer->client))
        return true;
    pskv_error error;
    if (pskv_call_outcome(restorer->call, &error) != PSKV_OK)
        sim_fail(restorer->script->seed, "a restore failed: %s", error.message);
    if (restorer->loads.count == 0)
        plan_checkpoint_ops(restorer);
    return sim_loads_send(&restorer->loads, restorer->client);
}
