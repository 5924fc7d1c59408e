/* What the scheduler and a partition make of wrong messages that decode well. It plays the recorded
 * job to new cores. The input is a byte of choices, and edits. */
#include "scheduler/monitor/view.h"
#include "tests/fuzz/edit.h"
#include "tests/fuzz/recording.h"

enum {
    DROP = FUZZ_MESSAGE_EDITS,
    INSERT_ANOTHER,
    DELAY_TASKS,
    NUM_EDITS
};

static const fuzz_recording *recording;

typedef struct cores {
    pskv_scheduler *scheduler;
    pskv_partition *partition;
    uint32_t num_workers; /* of the partition; each sends every message */
    uint64_t now_us;
} cores;

static void deliver(cores *self, const pskv_message *message, bool run_tasks)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    self->now_us += 1000;
    if (message && message->peer != FUZZ_FOR_PARTITION && !pskv_scheduler_outcome(self->scheduler))
        pskv_scheduler_receive(self->scheduler, message->peer, message, NULL, self->now_us);
    else if (message && !pskv_partition_failure(self->partition))
        pskv_partition_receive(self->partition, message, self->now_us);
    for (pskv_task *task; run_tasks && (task = pskv_partition_next_task(self->partition));) {
        pskv_task_run(task);
        pskv_partition_finish(self->partition, task, self->now_us);
    }
    pskv_partition_tick(self->partition, self->now_us);
    pskv_partition_flush(self->partition, &sent);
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
        dropped |= edit.kind == DROP;
        run_tasks &= edit.kind != DELAY_TASKS;
    }
    deliver(self, dropped ? NULL : message, run_tasks);
    pskv_message_free(message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    recording = fuzz_record_job();
    fuzz_input input = {data, size};
    uint8_t choices = fuzz_byte(&input);
    pskv_partition_config config = recording->config;
    config.num_workers = 1 + (choices & 1);
    config.hold_bytes = choices & 2 ? 0 : config.hold_bytes;
    cores self = {pskv_scheduler_new(&recording->settings, config.job_id, (pskv_witness){0}, 0),
                  pskv_partition_new(&config), config.num_workers, 0};
    for (size_t number = 0; number < recording->count; number++) {
        if (recording->messages[number]->peer == FUZZ_FOR_PARTITION && self.num_workers > 1)
            play(&self, number, 1, input);
        play(&self, number, 0, input);
    }
    deliver(&self, NULL, true);
    pskv_stats stats = {0};
    pskv_partition_survey(self.partition, self.now_us, &stats);
    pskv_stats_clear(&stats);
    pskv_view_free(pskv_view_new(pskv_scheduler_monitor(self.scheduler)));
    pskv_partition_free(self.partition);
    pskv_scheduler_free(self.scheduler);
    return 0;
}
