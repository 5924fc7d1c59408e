#include "tests/sim/table_call.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "tests/sim/actor.h"

struct sim_table_call {
    const sim_life *life;
    sim_table_verb verb;
    sim_window window;
    sim_scan *scan;
    uint64_t random;
    bool gives_first_rows;
    sim_deeds deeds;
    uint64_t ids[SIM_IDS];
    float out[SIM_IDS][SIM_DIM];
    pskv_lookup *lookup;
};

sim_table_call *sim_table_call_new(const sim_life *life, sim_table_verb verb, uint32_t rank,
                                   uint32_t time, sim_scan *scan)
{
    sim_table_call *self = pskv_memory_must_have(malloc(sizeof *self));
    self->life = life;
    self->verb = verb;
    self->window = (sim_window){rank == SIM_ONLOOKER ? "the observer" : "a worker", rank, time,
                                time, .is_at_rest = false};
    self->scan = scan;
    self->random = pskv_mix(life->script->seed + time) + scan->cursor.order;
    self->gives_first_rows = false;
    self->lookup = NULL;
    return self;
}

void sim_table_call_set_at_rest(sim_table_call *self)
{
    self->window.is_at_rest = true;
}

void sim_table_call_free(sim_table_call *self)
{
    if (self)
        pskv_lookup_free(self->lookup);
    free(self);
}

static void expect_ok(const sim_table_call *self, pskv_status status, const pskv_error *error)
{
    if (status != PSKV_OK)
        sim_fail(self->life->script->seed, "%s was refused: %s", self->window.reader,
                 error->message);
}

static pskv_row_item item_of(sim_table_call *self, const sim_rows *list)
{
    for (size_t i = 0; i < list->count; i++)
        self->ids[i] = self->life->ids[list->rows[i]];
    return (pskv_row_item){SIM_TABLE, PSKV_FLOAT32, SIM_DIM,  list->count,
                           self->ids, list->values, self->out};
}

static pskv_call *submit(pskv_client *client, pskv_call *call)
{
    pskv_call_load(call);
    pskv_client_submit(client, call);
    return call;
}

static pskv_call *init(sim_table_call *self, pskv_client *client)
{
    sim_life_first_rows(self->life, &self->deeds.set);
    pskv_row_item rows = item_of(self, &self->deeds.set);
    if (self->gives_first_rows)
        return submit(client, pskv_client_prepare_first_rows(client, &rows));
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_SGD, &optimizer, NULL);
    optimizer.lr = 1;
    optimizer.momentum = self->life->has_momentum ? SIM_MOMENTUM : 0;
    pskv_table_options options = self->life->options;
    options.optimizer = &optimizer;
    pskv_call *call = NULL;
    pskv_error error;
    expect_ok(self, pskv_client_init_table(client, SIM_TABLE, &options, &call, &error), &error);
    return call;
}

static pskv_lookup *look_up(sim_table_call *self, const pskv_client *client, const sim_rows *rows)
{
    pskv_feature feature = {SIM_TABLE, rows->count, .ids = item_of(self, rows).ids};
    pskv_row_context context = pskv_client_row_context(client);
    pskv_id_list list;
    pskv_lookup *lookup = NULL;
    pskv_error error;
    expect_ok(self, pskv_client_list_ids(client, &feature, 1, &list, &error), &error);
    expect_ok(self, pskv_lookup_new(&context, &list, 1, &lookup, &error), &error);
    return lookup;
}

static pskv_call *start_transfer(sim_table_call *self, pskv_client *client)
{
    bool pushes = self->verb <= SIM_PUSH_AND_PULL;
    pskv_row_item rows = item_of(self, pushes ? &self->deeds.pushed : &self->deeds.pulled);
    pskv_transfer transfer = {
        pushes ? PSKV_PIECE_PUSH : PSKV_PIECE_PULL,
        self->verb == SIM_PUSH_EARLY,
        .tables = &rows,
        .count = 1,
        .options = {.weighted = pushes && self->life->options.reduce == PSKV_MEAN,
                    .weight = pushes ? self->deeds.weight : 0,
                    .no_create = self->verb == SIM_PEEK},
    };
    pskv_gradient_item gradient = {SIM_TABLE, .scale = 1};
    if (self->verb == SIM_PUSH_AND_PULL) {
        pskv_lookup *pushed = look_up(self, client, &self->deeds.pushed);
        pskv_bag_gradients given = {.values = rows.values};
        PSKV_ASSERT(pskv_lookup_differentiate(pushed, &given, &gradient.gradient, NULL) == PSKV_OK);
        pskv_lookup_free(pushed);
        self->lookup = look_up(self, client, &self->deeds.pulled);
        transfer = (pskv_transfer){PSKV_PIECE_PUSH | PSKV_PIECE_PULL,
                                   .gradients = &gradient,
                                   .count = 1,
                                   .is_exchange = true,
                                   .lookups = &self->lookup,
                                   .num_lookups = 1,
                                   .options = transfer.options};
    }
    pskv_call *call = NULL;
    pskv_error error;
    expect_ok(self, pskv_client_prepare(client, &transfer, &call, &error), &error);
    submit(client, call);
    pskv_gradient_free(gradient.gradient);
    return call;
}

pskv_call *sim_table_call_start(sim_table_call *self, pskv_client *client)
{
    sim_facts *facts = self->life->script->facts;
    uint32_t time = self->window.first;
    facts->latest_time = PSKV_MAX(facts->latest_time, time);
    if (self->verb == SIM_INIT_TABLE)
        return init(self, client);
    if (self->verb == SIM_COUNT)
        return sim_count_ask(client);
    if (self->verb >= SIM_SCAN_STEP)
        return sim_scan_ask(self->scan, client, 1u << pskv_random_below(&self->random, 7));
    if (self->verb == SIM_PEEK) {
        for (uint32_t row = 0; row < SIM_IDS; row++)
            self->deeds.pulled.rows[row] = row;
        self->deeds.pulled.count = SIM_IDS;
    } else {
        sim_life_deeds(self->life, self->window.rank, sim_time_generation(time),
                       time / SIM_PHASES % (SIM_STEPS + 1), &self->deeds);
    }
    if (self->verb != SIM_SET && self->verb != SIM_DELETE)
        return start_transfer(self, client);
    bool sets = self->verb == SIM_SET;
    pskv_row_item rows = item_of(self, sets ? &self->deeds.set : &self->deeds.deleted);
    rows.values = sets ? rows.values : NULL;
    return submit(client, pskv_client_prepare_write(
                              client, sets ? PSKV_COMMAND_SET : PSKV_COMMAND_DELETE, &rows));
}

static void check_pull(sim_table_call *self)
{
    const sim_rows *pulled = &self->deeds.pulled;
    pskv_error error;
    if (self->lookup)
        expect_ok(self,
                  pskv_lookup_pool(self->lookup,
                                   &(pskv_bags){.count = pulled->count, .out = self->out}, &error),
                  &error);
    sim_sighting sighting = {0};
    for (size_t i = 0; i < pulled->count; i++) {
        sighting.shown[pulled->rows[i]] = SIM_VALUE;
        memcpy(sighting.values[pulled->rows[i]], self->out[i], sizeof self->out[i]);
    }
    sim_sighting_check(&sighting, self->life, self->window);
}

bool sim_table_call_check(sim_table_call *self, const pskv_client *client, const pskv_call *call)
{
    sim_facts *facts = self->life->script->facts;
    sim_table_verb verb = self->verb;
    if (self->window.rank == SIM_ONLOOKER && !self->window.is_at_rest)
        self->window.last = facts->latest_time;
    /* Only these are answered by every chunk. */
    if (verb == SIM_PUSH || verb == SIM_PUSH_AND_PULL || verb == SIM_COUNT)
        facts->reached_time =
            PSKV_MAX(facts->reached_time, self->window.first - self->window.first % SIM_PHASES);
    if (verb == SIM_PUSH_AND_PULL || verb == SIM_PULL || verb == SIM_PEEK)
        check_pull(self);
    if (verb == SIM_COUNT)
        sim_count_take(self->life, client, call, self->window);
    if (verb >= SIM_SCAN_STEP)
        return !sim_scan_take(self->scan, self->life, client, call, self->window) &&
               verb == SIM_SCAN_TO_END;
    return self->gives_first_rows = pskv_call_gives_first_rows(call);
}
