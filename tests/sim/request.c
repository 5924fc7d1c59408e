#include "tests/sim/request.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/rules.h"

/* Each worker counts its pushes in bits of its own. */
#define COUNT_BITS 8
#define REUSED 0xEE

static pskv_dtype dtype_of(const sim_key *key)
{
    return sim_key_is_modelled(key) ? PSKV_FLOAT32 : key->table ? PSKV_FLOAT64 : PSKV_INT64;
}

static void expect_ok(const sim_request *request, pskv_status status, const pskv_error *error)
{
    if (status != PSKV_OK)
        sim_fail(request->script->seed, "worker %u was refused: %s", request->rank, error->message);
}

static pskv_optimizer optimizer_of(const sim_key *key, double lr)
{
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(key->kind == SIM_DESCENT   ? PSKV_RULE_SGD
                            : sim_key_is_modelled(key) ? PSKV_RULE_NONE
                                                       : PSKV_RULE_ADD,
                            &optimizer, NULL);
    optimizer.lr = lr;
    return optimizer;
}

/* Where a worker may die, workers set the rule that counts. One that was restarted beside others
 * must have it from them. */
static void set_rule(const sim_request *request, pskv_client *client, const sim_key *key)
{
    const pskv_welcome *welcome = &pskv_client_member(client)->welcome;
    if (welcome->incarnation > 1 && welcome->num_workers > 1)
        return;
    pskv_optimizer optimizer = optimizer_of(key, 1);
    pskv_error error;
    expect_ok(request,
              pskv_rules_set_optimizer(pskv_client_keys(client), &(const char *){key->name}, 1,
                                       &optimizer, &error),
              &error);
}

void sim_request_reserve(sim_request *request, pskv_client *client)
{
    const char *name = request->script->keys[request->key].name;
    pskv_optimizer adam = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_ADAM, &adam, NULL);
    pskv_slice needs;
    if (pskv_rules_list_needs(pskv_client_keys(client), &name, 1, &adam, &needs, NULL) == PSKV_OK)
        request->call = pskv_client_ask_for_room(client, needs, name);
}

void sim_request_init(sim_request *request, pskv_client *client, bool first_rows)
{
    static const pskv_mode modes[] = {PSKV_MODE_SYNC, PSKV_MODE_SYNC, PSKV_MODE_STALE,
                                      PSKV_MODE_ASYNC, PSKV_MODE_SYNC};
    const sim_key *key = &request->script->keys[request->key];
    for (uint32_t i = 0; i < key->count && sim_key_is_modelled(key); i++)
        request->value.floats[i] = sim_script_first_value(request->script, request->rank, i);
    for (uint32_t row = 0; row < SIM_ROWS; row++)
        request->ids[row] = sim_row_id(key, row);
    pskv_optimizer optimizer = optimizer_of(key, 1);
    if (sim_script_has_mortal(request->script)) /* until set_rule */
        pskv_optimizer_defaults(PSKV_RULE_ASSIGN, &optimizer, NULL);
    pskv_key_options options = {.reduce = key->kind == SIM_DESCENT ? PSKV_MEAN : PSKV_SUM,
                                .mode = modes[key->kind],
                                .staleness = key->staleness,
                                .optimizer = &optimizer};
    pskv_table_options table = {.dim = SIM_DIM,
                                .dtype = dtype_of(key),
                                .reduce = options.reduce,
                                .mode = options.mode,
                                .staleness = key->staleness,
                                .optimizer = &optimizer,
                                .rows = key->rows,
                                .num_values = sim_key_is_modelled(key) ? SIM_ROWS : 0,
                                .ids = request->ids,
                                .values = &request->value};
    uint64_t shape = key->count;
    pskv_tensor tensor = {key->name, dtype_of(key), 1, &shape, &request->value};
    pskv_error error;
    if (first_rows) {
        request->call = pskv_client_prepare_first_rows(
            client, &(pskv_row_item){key->name, table.dtype, table.dim, table.num_values, table.ids,
                                     .values = table.values});
        pskv_call_load(request->call);
        pskv_client_submit(client, request->call);
    } else if (key->table) {
        expect_ok(request,
                  pskv_client_init_table(client, key->name, &table, &request->call, &error),
                  &error);
    } else {
        expect_ok(request, pskv_client_init(client, &tensor, 1, &options, &request->call, &error),
                  &error);
    }
}

/* Returns the number of rows. A counting push adds to all. */
static uint32_t fill_push(sim_request *request, const sim_key *key)
{
    sim_push *push = &request->push;
    bool pushing = request->verbs & PSKV_PIECE_PUSH;
    for (uint32_t row = 0; row < SIM_ROWS; row++)
        request->ids[row] = sim_row_id(key, SIM_ROWS - 1 - row);
    if (!pushing)
        return request->pulled_rows;
    sim_script_push(request->script, request->key, request->rank, request->generation,
                    request->pushes - 1, push);
    int64_t unit = INT64_C(1) << (COUNT_BITS * request->rank);
    for (size_t i = 0; i < SIM_ELEMENTS; i++) {
        if (sim_key_is_modelled(key))
            request->value.floats[i] = push->values[i];
        else if (key->table)
            request->value.wide[i] = (double)unit;
        else
            request->value.counts[i] = unit;
    }
    if (push->poisoned)
        request->value.floats[(key->table ? push->num_rows * SIM_DIM : key->count) - 1] = NAN;
    for (uint32_t i = 0; i < push->num_rows && sim_key_is_modelled(key); i++)
        request->ids[i] = sim_row_id(key, push->rows[i]);
    return sim_key_is_modelled(key) ? push->num_rows : SIM_ROWS;
}

static pskv_lookup *look_up(const sim_request *request, const pskv_client *client,
                            const uint64_t *ids, uint32_t count)
{
    pskv_feature feature = {request->script->keys[request->key].name, count, .ids = ids};
    pskv_row_context context = pskv_client_row_context(client);
    pskv_id_list list;
    pskv_lookup *lookup = NULL;
    pskv_error error;
    expect_ok(request, pskv_client_list_ids(client, &feature, 1, &list, &error), &error);
    expect_ok(request, pskv_lookup_new(&context, &list, 1, &lookup, &error), &error);
    return lookup;
}

static void make_exchange(sim_request *request, const pskv_client *client, uint32_t num_rows,
                          pskv_gradient_item *push, pskv_transfer *transfer)
{
    transfer->is_exchange = true;
    transfer->tables = NULL;
    transfer->gradients = push;
    transfer->count = (request->verbs & PSKV_PIECE_PUSH) != 0;
    if (request->verbs & PSKV_PIECE_PUSH) {
        pskv_lookup *pushed = look_up(request, client, request->ids, num_rows);
        pskv_bag_gradients given = {.values = &request->value};
        PSKV_ASSERT(pskv_lookup_differentiate(pushed, &given, &push->gradient, NULL) == PSKV_OK);
        pskv_lookup_free(pushed);
    }
    if (request->verbs & PSKV_PIECE_PULL) {
        for (uint32_t row = 0; row < SIM_ROWS; row++)
            request->ids[row] =
                sim_row_id(&request->script->keys[request->key], SIM_ROWS - 1 - row);
        request->lookup = look_up(request, client, request->ids, request->pulled_rows);
        transfer->lookups = &request->lookup;
        transfer->num_lookups = 1;
    }
}

void sim_request_start(sim_request *request, pskv_client *client, int32_t priority)
{
    const sim_key *key = &request->script->keys[request->key];
    const char *name = key->name;
    sim_key_facts *facts = &request->script->facts->keys[request->key];
    request->known_pushes = facts->acknowledged_pushes;
    facts->begun_pushes[request->rank] += (request->verbs & PSKV_PIECE_PUSH) != 0;
    if (!request->verbs) {
        request->call = pskv_client_version(client, name, &request->version);
        return;
    }
    uint32_t num_rows = fill_push(request, key);
    pskv_item item = {name, dtype_of(key), key->count, &request->value, &request->out};
    pskv_row_item rows = {name,         dtype_of(key),   SIM_DIM,      num_rows,
                          request->ids, &request->value, &request->out};
    bool weighted = key->kind == SIM_DESCENT && (request->verbs & PSKV_PIECE_PUSH);
    pskv_transfer transfer = {
        .verbs = request->verbs,
        .returns_early = request->returns_early,
        .items = key->table ? NULL : &item,
        .tables = key->table ? &rows : NULL,
        .count = 1,
        .options = {.priority = priority, .weighted = weighted, .weight = request->push.weight},
    };
    pskv_gradient_item gradient = {name, .scale = 1};
    if (request->is_exchange)
        make_exchange(request, client, num_rows, &gradient, &transfer);
    pskv_error error;
    if (sim_script_has_mortal(request->script) && (request->verbs & PSKV_PIECE_PUSH))
        set_rule(request, client, key);
    if (weighted)
        expect_ok(request,
                  pskv_rules_set_lr(pskv_client_keys(client), &name, 1, request->push.lr, &error),
                  &error);
    expect_ok(request, pskv_client_prepare(client, &transfer, &request->call, &error), &error);
    pskv_call_load(request->call);
    pskv_client_submit(client, request->call);
    pskv_gradient_free(gradient.gradient);
}

#define WRONG(request, format, ...)                                                                \
    sim_fail((request)->script->seed,                                                              \
             "wrong result: worker %u, key %u, generation %u, after %u pushes: " format,           \
             (request)->rank, (request)->key, (request)->generation, (request)->pushes,            \
             __VA_ARGS__)

uint32_t sim_values_count(const sim_values *values, const sim_key *key, uint32_t element,
                          uint32_t rank)
{
    int64_t counts = key->table ? (int64_t)values->wide[element] : values->counts[element];
    return counts >> (COUNT_BITS * rank) & ((1 << COUNT_BITS) - 1);
}

/* Otherwise it says nothing of how far the chunks are that it has left out. */
static bool reads_all(const sim_request *request, const sim_key *key)
{
    return (request->verbs & PSKV_PIECE_PULL) && (!key->table || request->pulled_rows == SIM_ROWS);
}

/* Each worker's count lies between what it must and what it can have pushed by now. */
static void check_counts(const sim_request *request, const sim_key *key, uint32_t element)
{
    const sim_script *script = request->script;
    sim_key_facts *facts = &script->facts->keys[request->key];
    for (uint32_t rank = 0; rank < SIM_WORKERS; rank++) {
        uint32_t before = sim_script_pushes_before(script, request->key, rank, request->generation);
        uint32_t most = script->steps[rank][request->generation], least = 0;
        if (rank == request->rank)
            least = most = request->pushes;
        else if (key->kind == SIM_STALE && request->pushes > key->staleness)
            least = PSKV_MIN(most, request->pushes - key->staleness);
        else if (key->kind == SIM_COUNTING)
            least = most = PSKV_MIN(most, request->pushes);
        if (rank == script->mortal) {
            before = 0;
            least = request->known_pushes;
            most = facts->begun_pushes[rank];
        }
        uint32_t seen = sim_values_count(&request->out, key, element, rank);
        if (seen < before + least || seen > before + most)
            WRONG(request, "it sees %u pushes of worker %u, not %u to %u", seen, rank,
                  before + least, before + most);
        if (reads_all(request, key))
            facts->seen_pushes[rank] = PSKV_MAX(facts->seen_pushes[rank], before + least);
    }
}

static void check_version(const sim_request *request, const sim_key *key)
{
    const sim_script *script = request->script;
    uint64_t least = key->versions[request->generation][request->pushes], most = least;
    if (key->kind == SIM_COUNTING) {
        least = request->pushes;
        for (uint32_t earlier = key->created_in; earlier < request->generation; earlier++) {
            uint32_t rounds = 0;
            for (uint32_t rank = 0; rank < script->num_workers; rank++)
                rounds = PSKV_MAX(rounds, script->steps[rank][earlier]);
            least += rounds;
        }
        most = least;
    } else if (!sim_key_is_modelled(key)) {
        least = request->pushes;
        most = 0;
        for (uint32_t rank = 0; rank < script->num_workers; rank++) {
            least += sim_script_pushes_before(script, request->key, rank, request->generation);
            most += sim_script_pushes_before(script, request->key, rank, request->generation + 1);
        }
    }
    if (request->version < least || request->version > most)
        WRONG(request, "version %" PRIu64 ", not %" PRIu64 " to %" PRIu64, request->version, least,
              most);
}

static void take_rows(sim_request *request)
{
    pskv_bags each = {.count = request->pulled_rows, .out = &request->out};
    pskv_error error;
    expect_ok(request, pskv_lookup_pool(request->lookup, &each, &error), &error);
    request->room = pskv_buffer_ref(request->lookup->room);
    memset(request->room->data, REUSED, request->room->size);
}

void sim_request_free(sim_request *request)
{
    for (size_t i = 0; request->room && i < request->room->size; i++)
        if (request->room->data[i] != REUSED)
            WRONG(request, "byte %zu of its room was written after the answer", i);
    pskv_buffer_unref(request->room);
    pskv_lookup_free(request->lookup);
    free(request);
}

void sim_request_check(sim_request *request, pskv_status status)
{
    const sim_key *key = &request->script->keys[request->key];
    sim_key_facts *facts = &request->script->facts->keys[request->key];
    if (request->lookup)
        take_rows(request);
    if (reads_all(request, key))
        facts->seen_moment =
            PSKV_MAX(facts->seen_moment, sim_moment(request->generation, request->pushes));
    if (status != (request->tells_skip ? PSKV_ERR_NONFINITE : PSKV_OK))
        WRONG(request, "status %d", status);
    if (!request->verbs && !sim_script_has_mortal(request->script))
        check_version(request, key);
    /* A hasty push may be over before any server has it. */
    if (request->rank == request->script->mortal && (request->verbs & PSKV_PIECE_PUSH) &&
        !request->returns_early)
        facts->acknowledged_pushes++;
    uint32_t count = key->table ? request->pulled_rows * SIM_DIM : key->count;
    for (uint32_t i = 0; i < count && (request->verbs & PSKV_PIECE_PULL); i++) {
        uint32_t element = key->table ? (SIM_ROWS - 1 - i / SIM_DIM) * SIM_DIM + i % SIM_DIM : i;
        float expected = key->values[request->generation][request->pushes][element];
        if (!sim_key_is_modelled(key))
            check_counts(request, key, i);
        else if (request->out.floats[i] != expected)
            WRONG(request, "element %u is %.9g, not %.9g", element, request->out.floats[i],
                  expected);
    }
}
