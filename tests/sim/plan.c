#include "tests/sim/plan.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"

uint32_t sim_plan_roll(sim_plan *plan, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&plan->random, bound);
}

static move *add(sim_plan *plan, move_type type, uint32_t key, uint32_t generation)
{
    PSKV_ASSERT(plan->num_moves < MAX_MOVES);
    move *made = &plan->moves[plan->num_moves++];
    *made = (move){type, true, .request = pskv_memory_new(1, sizeof(sim_request))};
    made->request->script = plan->script;
    made->request->rank = plan->rank;
    made->request->key = key;
    made->request->generation = generation;
    return made;
}

static void add_request(sim_plan *plan, uint32_t key, uint32_t generation, uint32_t pushes,
                        uint16_t verbs, bool returns_early)
{
    move *made = add(plan, REQUEST, key, generation);
    sim_request *request = made->request;
    request->pushes = pushes;
    request->verbs = verbs;
    request->returns_early = made->blocks = returns_early;
    if (plan->script->keys[key].table && verbs) {
        request->is_exchange = verbs == (PSKV_PIECE_PUSH | PSKV_PIECE_PULL) ||
                               (!returns_early && sim_plan_roll(plan, 2));
        request->pulled_rows = sim_plan_roll(plan, 3) ? SIM_ROWS : sim_plan_roll(plan, 4);
    }
    bool skipped =
        (verbs & PSKV_PIECE_PUSH) && plan->script->keys[key].skipped[generation][pushes - 1];
    request->tells_skip =
        (skipped && !returns_early) || ((verbs & PSKV_PIECE_PULL) && plan->untold_skip[key]);
    if (verbs & PSKV_PIECE_PULL)
        plan->untold_skip[key] = false;
    plan->untold_skip[key] |= skipped && returns_early;
}

static void add_table_call(sim_plan *plan, sim_table_verb verb, uint32_t time)
{
    move *made = add(plan, TABLE_CALL, 0, sim_time_generation(time));
    made->table_call = sim_table_call_new(plan->script->life, verb, plan->rank, time, &plan->scan);
    made->blocks = verb <= SIM_PUSH_EARLY || verb >= SIM_SCAN_STEP;
}

/* A scan waits for the round, and so comes after the pushes to all keys. */
static void plan_table_step(sim_plan *plan, uint32_t generation, uint32_t pushes)
{
    sim_table_verb push = SIM_PUSH_EARLY + sim_plan_roll(plan, 3);
    uint32_t pulled = sim_time(generation, pushes, SIM_PULLED), written = pulled + 1;
    add_table_call(plan, push, pulled);
    if (push != SIM_PUSH_AND_PULL)
        add_table_call(plan, SIM_PULL, pulled);
    sim_deeds deeds;
    sim_life_deeds(plan->script->life, plan->rank, generation, pushes, &deeds);
    for (uint32_t turn = sim_plan_roll(plan, 2), end = turn + 2; turn < end; turn++)
        if ((turn % 2 ? deeds.set : deeds.deleted).count > 0 || sim_plan_roll(plan, 8) == 0)
            add_table_call(plan, turn % 2 ? SIM_SET : SIM_DELETE, written);
    /* What it sent last may come again while others go on. */
    if (pushes == plan->script->steps[plan->rank][generation] && sim_plan_roll(plan, 4))
        return;
    for (sim_table_verb read = SIM_PEEK; read <= SIM_COUNT; read++)
        if (sim_plan_roll(plan, 4) == 0)
            add_table_call(plan, read, written);
    for (uint32_t steps = sim_plan_roll(plan, 2) * sim_plan_roll(plan, 5); steps > 0; steps--)
        add_table_call(plan, SIM_SCAN_STEP, written);
}

static void plan_table_start(sim_plan *plan, uint32_t generation)
{
    if (!plan->script->life)
        return;
    if (generation == 0)
        add_table_call(plan, SIM_INIT_TABLE, 0);
    for (sim_table_verb read = SIM_PEEK; read <= SIM_SCAN_TO_END; read++)
        if (generation > 0 && sim_plan_roll(plan, 2))
            add_table_call(plan, read, sim_time(generation, 0, SIM_PUSHED));
}

/* The keys that exist in this generation, in an order of the worker's own. */
static uint32_t shuffled_keys(sim_plan *plan, uint32_t generation, uint32_t keys[SIM_KEYS])
{
    uint32_t count = 0;
    for (uint32_t key = 0; key < plan->script->num_keys; key++) {
        if (plan->script->keys[key].created_in > generation)
            continue;
        keys[count] = key;
        uint32_t other = sim_plan_roll(plan, ++count);
        keys[count - 1] = keys[other];
        keys[other] = key;
    }
    return count;
}

static void plan_step(sim_plan *plan, uint32_t generation, uint32_t pushes)
{
    uint32_t keys[SIM_KEYS], count = shuffled_keys(plan, generation, keys);
    if (sim_plan_roll(plan, 2))
        add(plan, COMPUTE, 0, generation);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t style = sim_plan_roll(plan, 3);
        add_request(plan, keys[i], generation, pushes,
                    PSKV_PIECE_PUSH | (style == 2 ? PSKV_PIECE_PULL : 0), style == 0);
        if (style < 2 && sim_plan_roll(plan, 3))
            add_request(plan, keys[i], generation, pushes, PSKV_PIECE_PULL, false);
        if (sim_plan_roll(plan, 5) == 0)
            add_request(plan, keys[i], generation, pushes, 0, false);
        else if (sim_plan_roll(plan, 10) == 0)
            add(plan, RESERVE, keys[i], generation);
    }
    if (plan->script->life)
        plan_table_step(plan, generation, pushes);
    if (sim_plan_roll(plan, 3))
        add(plan, WAIT_ALL, 0, generation);
}

static void plan_generation(sim_plan *plan, uint32_t generation)
{
    const sim_script *script = plan->script;
    uint32_t keys[SIM_KEYS], count = shuffled_keys(plan, generation, keys);
    uint32_t steps = script->steps[plan->rank][generation];
    plan_table_start(plan, generation);
    for (uint32_t i = 0; i < count; i++) {
        bool is_new = script->keys[keys[i]].created_in == generation;
        if (is_new && steps == 0)
            continue;
        if (is_new || sim_plan_roll(plan, 4) == 0)
            add(plan, INIT, keys[i], generation);
        else if (!plan->known[keys[i]])
            add(plan, FIND, keys[i], generation);
        plan->known[keys[i]] = true;
        if (generation == script->num_generations - 1 || sim_plan_roll(plan, 2)) {
            add_request(plan, keys[i], generation, 0, 0, false);
            add_request(plan, keys[i], generation, 0, PSKV_PIECE_PULL, false);
        }
    }
    for (uint32_t step = 0; step < steps; step++)
        plan_step(plan, generation, step + 1);
    static const pskv_collective kinds[] = {PSKV_BARRIER, PSKV_ALLGATHER, PSKV_SAVE, PSKV_RESTORE,
                                            PSKV_READ};
    bool closes = generation == script->closes_in[plan->rank];
    bool saves = !closes && script->endings[generation] == SIM_SAVE;
    move *end = add(plan, COLLECTIVE, 0, generation);
    end->collective = closes ? PSKV_CLOSE : kinds[script->endings[generation]];
    /* As with uneven data, some are in the barrier that follows the save by then. */
    if (saves && !sim_script_has_mortal(script) && sim_plan_roll(plan, 3) == 0)
        end->collective = PSKV_BARRIER;
    /* As another thread might, it sometimes makes requests while the collective is under way. */
    end->blocks = closes || script->endings[generation] >= SIM_SAVE || sim_plan_roll(plan, 4) ||
                  !plan->script->keys[0].table;
    for (uint32_t key = 0; key < SIM_KEYS; key++) {
        end->request->tells_skip |= plan->untold_skip[key];
        plan->untold_skip[key] = false;
        end->blocks |= key < script->num_keys &&
                       (!plan->known[key] || script->keys[key].created_in > generation);
    }
    if (end->collective == PSKV_SAVE && !sim_script_has_mortal(script))
        add(plan, COLLECTIVE, 0, generation)->collective = PSKV_BARRIER;
}

void sim_plan_from(sim_plan *plan, uint32_t generation)
{
    uint32_t last = plan->script->closes_in[plan->rank];
    if (generation > last)
        add(plan, COLLECTIVE, 0, last)->collective = PSKV_CLOSE;
    for (; generation <= last; generation++)
        plan_generation(plan, generation);
    add(plan, WAIT_ALL, 0, 0);
}

void sim_plan_return(sim_plan *plan)
{
    plan_table_start(plan, 0);
    for (uint32_t key = 0; key < plan->script->num_keys; key++) {
        add(plan, INIT, key, 0);
        plan->known[key] = true;
    }
    bool restores = plan->script->endings[0] == SIM_RESTORE || sim_plan_roll(plan, 2);
    bool reads = restores && sim_plan_roll(plan, 2);
    if (restores)
        add(plan, LATE_RESTORE, 0, 0)->collective = reads ? PSKV_READ : PSKV_RESTORE;
    if (reads)
        add(plan, REST_OF_RESTORE, 0, 0)->collective = PSKV_RESTORE;
    add(plan, COLLECTIVE, 0, 0)->collective = PSKV_BARRIER;
    add(plan, PLAN, 0, 0);
}

void sim_plan_start(sim_plan *plan, bool stubborn)
{
    add(plan, OPEN, 0, 0);
    if (stubborn) {
        for (uint32_t key = 0; key < plan->script->num_keys; key++)
            add(plan, INIT, key, 0);
        add_request(plan, plan->rank % plan->script->num_keys, 0, 1, PSKV_PIECE_PUSH, false);
        add(plan, WAIT_ALL, 0, 0);
    } else {
        add(plan, PLAN, 0, 0);
    }
}
