#include "tests/sim/reader.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "tests/sim/table_call.h"
#include "worker/lib/core/modules.h"

#define SNAPSHOTS 2

struct sim_reader {
    const sim_feed *feed;
    pskv_client *client;
    uint64_t random;
    uint32_t snapshots[SNAPSHOTS]; /* as threads would hold them; 0 for none */
    bool was_cut_off;              /* from the scheduler, which then keeps nothing for it */
    pskv_call *call;
    uint32_t snapshot; /* that the call is in, or 0 */
    uint32_t number;   /* of the checkpoint that it reads; 0 if it is no read */
    sim_table_call *table_call;
    sim_scan scan;
    uint32_t key; /* that it pulls, unless it is on the table */
    float out[SIM_ELEMENTS];
};

static uint32_t roll(sim_reader *self, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&self->random, bound);
}

sim_reader *sim_reader_new(const sim_feed *feed, pskv_client *client, uint64_t salt)
{
    sim_reader *self = pskv_memory_new(1, sizeof *self);
    self->feed = feed;
    self->client = client;
    self->random = pskv_mix(feed->trained.seed + 11) + pskv_mix(salt);
    self->call = pskv_client_open(client);
    return self;
}

void sim_reader_free(sim_reader *reader)
{
    if (!reader)
        return;
    if (reader->call)
        pskv_client_release(reader->client, reader->call);
    sim_table_call_free(reader->table_call);
    free(reader);
}

uint32_t sim_reader_snapshot(const sim_reader *reader)
{
    return reader->snapshot;
}

static void start_pull(sim_reader *self)
{
    const sim_key *key = &self->feed->trained.keys[self->key];
    pskv_item item = {key->name, PSKV_FLOAT32, key->count, .out = self->out};
    pskv_transfer pull = {PSKV_PIECE_PULL, .items = &item, .count = 1};
    pskv_error error;
    if (pskv_client_prepare(self->client, &pull, &self->call, &error) != PSKV_OK)
        sim_fail(self->feed->trained.seed, "the observer was refused: %s", error.message);
    pskv_call_load(self->call);
    pskv_client_submit(self->client, self->call);
}

/* Only a snapshot keeps the steps of a scan to one checkpoint. */
static void start_table_call(sim_reader *self)
{
    static const sim_table_verb verbs[] = {SIM_PEEK, SIM_COUNT, SIM_SCAN_TO_END};
    self->scan = (sim_scan){0};
    self->table_call =
        sim_table_call_new(self->feed->trained.life, verbs[roll(self, self->snapshot ? 3 : 2)],
                           SIM_ONLOOKER, self->feed->loaded_times[self->number], &self->scan);
    sim_table_call_set_at_rest(self->table_call);
    self->call = sim_table_call_start(self->table_call, self->client);
}

/* Returns whether the call has read something. */
static bool check_status(const sim_reader *self)
{
    const sim_feed *feed = self->feed;
    sim_facts *facts = feed->trained.facts;
    pskv_error error = {0};
    pskv_status status = pskv_call_outcome(self->call, &error);
    bool has_key =
        self->table_call || sim_feed_values(feed, self->key, feed->loaded_times[self->number]);
    bool is_gone = status == PSKV_ERR_SKIPPED && self->number < feed->last_whole_number &&
                   (facts->late_backup_took_over || self->was_cut_off);
    if (!is_gone && status != (has_key ? PSKV_OK : PSKV_ERR_NO_KEY))
        sim_fail(feed->trained.seed, "wrong result: the observer %s in checkpoint %u of %u. %s",
                 has_key ? "fails" : "finds a later key", self->number, feed->last_number,
                 error.message);
    facts->serving.gone += is_gone;
    facts->serving.reads_in_loads += facts->restoring;
    facts->serving.reads_of_older += self->number < self->client->context.served.latest;
    return status == PSKV_OK;
}

static void check_pull(const sim_reader *self)
{
    const sim_feed *feed = self->feed;
    const float *values = sim_feed_values(feed, self->key, feed->loaded_times[self->number]);
    for (uint32_t i = 0; i < feed->trained.keys[self->key].count; i++)
        if (self->out[i] != values[i])
            sim_fail(feed->trained.seed,
                     "wrong result: the observer sees %g in key %u of checkpoint %u, not %g",
                     self->out[i], self->key, self->number, values[i]);
}

static void collect(sim_reader *self)
{
    bool has_read = self->number > 0 && !sim_has_failed(self->client) && check_status(self);
    if (has_read && !self->table_call)
        check_pull(self);
    bool goes_on = has_read && self->table_call &&
                   sim_table_call_check(self->table_call, self->client, self->call);
    pskv_client_release(self->client, self->call);
    self->call = goes_on ? sim_table_call_start(self->table_call, self->client) : NULL;
    if (goes_on)
        return;
    sim_table_call_free(self->table_call);
    self->table_call = NULL;
    self->number = 0;
}

static void let_go(sim_reader *self, uint32_t *snapshot)
{
    pskv_client_let_go_checkpoint(self->client, *snapshot);
    *snapshot = 0;
}

static void start_read(sim_reader *self, bool is_of_table)
{
    uint32_t thread = roll(self, SNAPSHOTS + 1);
    if (thread < SNAPSHOTS && (!self->snapshots[thread] || roll(self, thread ? 4 : 30) == 0)) {
        let_go(self, &self->snapshots[thread]);
        self->snapshots[thread] = pskv_client_hold_checkpoint(self->client);
    }
    self->snapshot = thread < SNAPSHOTS ? self->snapshots[thread] : 0;
    self->number = self->snapshot ? self->snapshot : self->client->context.served.latest;
    self->feed->trained.facts->reads++;
    (is_of_table ? start_table_call : start_pull)(self);
}

bool sim_reader_run(sim_reader *reader, bool may_read, bool may_ask)
{
    const sim_feed *feed = reader->feed;
    reader->was_cut_off |= !may_ask;
    if (reader->call && pskv_call_is_over(reader->call))
        collect(reader);
    if (reader->call || pskv_client_check(reader->client, NULL) != PSKV_OK)
        return false;
    for (size_t i = 0; i < SNAPSHOTS && feed->num_served >= feed->num_checkpoints; i++)
        let_go(reader, &reader->snapshots[i]);
    if (!may_read || reader->client->context.served.latest == 0)
        return false;
    reader->key = roll(reader, feed->trained.num_keys);
    bool is_of_table = roll(reader, 2) ||
                       !sim_feed_values(feed, reader->key, feed->times[feed->num_checkpoints - 1]);
    const char *name = is_of_table ? SIM_TABLE : feed->trained.keys[reader->key].name;
    if (pskv_client_spec(reader->client, name))
        start_read(reader, is_of_table);
    else if (may_ask)
        pskv_client_find(reader->client, &name, 1, 0, &reader->call, NULL);
    return reader->call;
}
