/* What the scheduler and a server make of wrong messages that decode well. It plays the recorded
 * job to new cores. The input is a byte of choices, and edits. */
#include "scheduler/monitor/view.h"
#include "tests/fuzz/edit.h"
#include "tests/fuzz/recording.h"
#include "tests/unit/support/server_rig.h"

enum {
    DROP = FUZZ_MESSAGE_EDITS,
    INSERT_ANOTHER,
    DELAY_TASKS,
    ANNOUNCE_FIRST,
    NUM_EDITS
};

static const fuzz_recording *recording;

typedef struct cores {
    pskv_scheduler *scheduler;
    server_rig server;
    uint32_t num_workers; /* of the server; each sends every message */
    uint64_t now_us, step_us;
} cores;

static void deliver(cores *self, const pskv_message *message, bool run_tasks)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    pskv_server *core = self->server.primary.core;
    self->now_us += self->step_us;
    if (message && message->peer != FUZZ_FOR_SERVER && !pskv_scheduler_outcome(self->scheduler))
        pskv_scheduler_receive(self->scheduler, message->peer, message, NULL, self->now_us);
    else if (message && !pskv_server_failure(core))
        pskv_server_receive(core, RIG_PEER, message, self->now_us);
    if (run_tasks)
        pskv_server_run_all(core, self->now_us);
    pskv_server_flush(core, &sent);
    pskv_scheduler_tick(self->scheduler, self->now_us);
    pskv_scheduler_flush(self->scheduler, &sent);
    for (pskv_message *each; (each = pskv_messages_pop(&sent)); pskv_message_free(each))
        pskv_message_free(pskv_message_joined(each));
}

static void play(cores *self, size_t number, uint32_t rank, fuzz_input edits)
{
    pskv_message *message = fuzz_recorded(number, rank);
    bool dropped = false, run_tasks = true;
    for (fuzz_edit edit; fuzz_next_edit(&edits, NUM_EDITS, &edit);) {
        if (edit.target % recording->count != number || edit.flag % self->num_workers != rank)
            continue;
        fuzz_edit_message(&edit, message);
        if (edit.kind == INSERT_ANOTHER)
            play(self, edit.place % recording->count, 0, (fuzz_input){0});
        pskv_message *announced = edit.kind == ANNOUNCE_FIRST ? fuzz_announced(message) : NULL;
        if (announced)
            deliver(self, announced, true);
        pskv_message_free(announced);
        dropped |= edit.kind == DROP;
        run_tasks &= edit.kind != DELAY_TASKS;
    }
    deliver(self, dropped ? NULL : message, run_tasks);
    pskv_message_free(message);
    deliver(self, NULL, run_tasks);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    recording = fuzz_record_job();
    fuzz_input input = {data, size};
    uint8_t choices = fuzz_byte(&input);
    pskv_server_config config = recording->config;
    config.num_workers = 1 + (choices & 1);
    config.hold_bytes = choices & 2 ? 0 : config.hold_bytes;
    cores self = {pskv_scheduler_new(&recording->settings, config.job_id, (pskv_witness){0}, 0),
                  .num_workers = config.num_workers};
    /* In the longer step, a push that waits has its receipt or is deferred. */
    self.step_us = choices & 4 ? 5 * PSKV_MS : PSKV_MS / 2;
    rig_open(&self.server, config);
    for (size_t number = 0; number < recording->count; number++) {
        bool is_doubled =
            recording->messages[number]->peer == FUZZ_FOR_SERVER && self.num_workers > 1;
        /* Rank 1 sends it again, for pushes that were deferred. */
        for (uint32_t turn = 0; turn < (is_doubled ? 3 : 1); turn++)
            play(&self, number, is_doubled && turn != 1, input);
    }
    deliver(&self, NULL, true);
    pskv_stats stats = {0};
    pskv_server_ask_for_stats(self.server.primary.core, self.now_us);
    PSKV_ASSERT(pskv_server_take_stats(self.server.primary.core, &stats));
    PSKV_ASSERT(input.size > 0 || (stats.deferrals > 0) == (choices % 8 == 7));
    pskv_stats_clear(&stats);
    pskv_view_free(pskv_view_new(pskv_scheduler_monitor(self.scheduler)));
    rig_close(&self.server);
    pskv_scheduler_free(self.scheduler);
    return 0;
}
