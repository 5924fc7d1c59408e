#include "tests/sim/follower.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"

/* What it waits for. */
typedef enum stage {
    OPENING,
    PAUSING, /* or, with a call, for its admission */
    KEEPING,
    MEETING,
    PLACING,
    LOADING,
    RELEASING,
    CLOSING
} stage;

struct sim_follower {
    sim_feed *feed;
    pskv_client *client;
    uint64_t random, resume_us;
    stage stage;
    pskv_call *call, *restore;
    sim_loads loads;
    pskv_saved_key keys[SIM_KEYS + 1];
    size_t num_keys;
    uint32_t time;      /* of the checkpoint that it loads, or that it last did */
    uint32_t held_time; /* of the one that the servers' keys are, if it knows */
    bool knows_held, gives_up;
    pskv_served served;
};

static uint32_t roll(sim_follower *self, uint32_t bound)
{
    return (uint32_t)pskv_random_below(&self->random, bound);
}

sim_follower *sim_follower_new(sim_feed *feed, pskv_client *client)
{
    sim_follower *self = pskv_memory_new(1, sizeof *self);
    self->feed = feed;
    self->client = client;
    self->random = pskv_mix(feed->trained.seed + 10) + feed->trained.facts->worker_strikes;
    self->loads.script = &feed->trained;
    self->call = pskv_client_open(client);
    return self;
}

void sim_follower_free(sim_follower *follower)
{
    if (!follower)
        return;
    if (follower->call)
        pskv_client_release(follower->client, follower->call);
    if (follower->restore)
        pskv_client_release(follower->client, follower->restore);
    sim_loads_clear(&follower->loads, follower->client);
    free(follower);
}

static void keep_what_is_read(sim_follower *self)
{
    pskv_still_read read = pskv_client_still_read(self->client);
    sim_loads_add_for_all(&self->loads, (pskv_checkpoint_op){PSKV_OP_KEEP, .offset = read.first},
                          read.older);
    pskv_slice_drop(&read.older);
    self->stage = KEEPING;
}

static void publish(sim_follower *self, uint64_t now_us, uint32_t longest_pause_us)
{
    pskv_client_publish(self->client, &self->served);
    self->resume_us = now_us + roll(self, longest_pause_us);
    self->stage = PAUSING;
}

/* A worker that was restarted loads the newest checkpoint again. */
static void choose_next(sim_follower *self, uint64_t now_us)
{
    const sim_feed *feed = self->feed;
    pskv_still_read read = pskv_client_still_read(self->client);
    bool is_only_read = read.first == self->served.number && read.older.size == 0;
    pskv_slice_drop(&read.older);
    if (feed->num_served < feed->num_checkpoints || self->served.number == 0) {
        self->time = feed->times[PSKV_MIN(feed->num_served, feed->num_checkpoints - 1)];
        self->restore = pskv_client_collective(self->client, PSKV_RESTORE, NULL);
        self->stage = MEETING;
    } else if (is_only_read) {
        self->call = pskv_client_collective(self->client, PSKV_CLOSE, NULL);
        self->stage = CLOSING;
    } else {
        publish(self, now_us, 2 * PSKV_SECOND);
    }
}

static void place_keys(sim_follower *self)
{
    pskv_buffer_unref(pskv_call_take_gathered(self->restore));
    self->num_keys = sim_feed_keys(self->feed, self->time, self->keys);
    self->call = pskv_client_restore_keys(self->client, self->keys, self->num_keys);
    self->stage = PLACING;
}

static void plan_loads(sim_follower *self)
{
    sim_feed *feed = self->feed;
    const sim_table_state *states = feed->trained.life->states;
    sim_facts *facts = feed->trained.facts;
    feed->last_number = pskv_client_generation(self->client) + 1;
    PSKV_ASSERT(feed->last_number < SIM_MOST_LOADS);
    feed->loaded_times[feed->last_number] = self->time;
    for (size_t i = 0; i < self->num_keys; i++)
        self->keys[i].spec = *pskv_client_spec(self->client, self->keys[i].spec.name);
    bool is_of_changes = self->knows_held && roll(self, 5) > 0 &&
                         states[self->held_time].restores == states[self->time].restores;
    sim_loads_add_for_all(&self->loads, (pskv_checkpoint_op){.verb = PSKV_OP_LOAD},
                          (pskv_slice){0});
    size_t first = self->loads.count;
    sim_feed_plan(feed, self->time, is_of_changes ? &self->held_time : NULL, self->keys,
                  self->num_keys, &self->loads);
    self->gives_up = roll(self, 8) == 0;
    if (self->gives_up)
        sim_loads_drop_from(&self->loads,
                            first + roll(self, (uint32_t)(self->loads.count - first)));
    else
        feed->last_whole_number = feed->last_number;
    for (uint32_t steps = self->gives_up ? roll(self, 3) : 0; steps > 0; steps--)
        sim_loads_add_for_all(&self->loads, (pskv_checkpoint_op){PSKV_OP_TRIM, .size = steps},
                              (pskv_slice){0});
    sim_loads_add_for_all(
        &self->loads,
        (pskv_checkpoint_op){PSKV_OP_END, .flags = self->gives_up ? 0 : PSKV_OP_SUCCEEDED},
        (pskv_slice){0});
    facts->serving.of_changes += is_of_changes;
    facts->serving.failed += self->gives_up;
    facts->restoring = true;
    self->stage = LOADING;
}

static void end_loading(sim_follower *self)
{
    pskv_error outcome = {self->gives_up ? PSKV_ERR_DATA : PSKV_OK, ""};
    pskv_client_coordinated(self->client, self->restore, &outcome, NULL, false);
    self->feed->trained.facts->restoring = false;
    self->stage = RELEASING;
}

/* After a load that was given up, it may go on to a newer checkpoint. */
static void take_release(sim_follower *self, uint64_t now_us)
{
    sim_feed *feed = self->feed;
    pskv_error error;
    if (pskv_call_outcome(self->restore, &error) != (self->gives_up ? PSKV_ERR_DATA : PSKV_OK))
        sim_fail(feed->trained.seed, "a load ended wrongly: %s", error.message);
    pskv_client_release(self->client, self->restore);
    self->restore = NULL;
    if (!self->gives_up) {
        self->knows_held = true;
        self->held_time = self->time;
        self->served.number = pskv_client_generation(self->client);
    }
    feed->num_served += !self->gives_up || roll(self, 2);
    publish(self, now_us, 100u << 3 * roll(self, 5));
}

/* Returns whether what it waits for has come. */
static bool is_ready(sim_follower *self, uint64_t now_us)
{
    if (self->call && !pskv_call_is_over(self->call))
        return false;
    pskv_error error;
    if (self->call && pskv_call_outcome(self->call, &error) != PSKV_OK &&
        !sim_has_failed(self->client))
        sim_fail(self->feed->trained.seed, "the follower was refused: %s", error.message);
    if (self->call)
        pskv_client_release(self->client, self->call);
    self->call = NULL;
    if (self->stage == MEETING || self->stage == RELEASING)
        return pskv_call_is_over(self->restore);
    if (now_us < self->resume_us || !sim_loads_send(&self->loads, self->client))
        return false;
    sim_loads_clear(&self->loads, self->client);
    self->resume_us = 0;
    return self->stage != CLOSING;
}

void sim_follower_run(sim_follower *follower, uint64_t now_us)
{
    pskv_client *client = follower->client;
    while (is_ready(follower, now_us) && !sim_has_failed(client)) {
        if (follower->stage == OPENING) {
            if (pskv_client_is_returning(client))
                follower->call = pskv_client_collective(client, PSKV_BARRIER, NULL);
            follower->stage = PAUSING;
        } else if (follower->stage == PAUSING) {
            keep_what_is_read(follower);
        } else if (follower->stage == KEEPING) {
            choose_next(follower, now_us);
        } else if (follower->stage == MEETING) {
            place_keys(follower);
        } else if (follower->stage == PLACING) {
            plan_loads(follower);
        } else if (follower->stage == LOADING) {
            end_loading(follower);
        } else {
            take_release(follower, now_us);
        }
    }
}

uint64_t sim_follower_deadline(const sim_follower *follower)
{
    return follower->resume_us ? follower->resume_us : PSKV_NEVER;
}
