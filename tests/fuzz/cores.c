/* What the scheduler and a partition make of wrong messages that decode well. It records a job on
 * the one-process store, and plays that to new cores with the input's edits, so it follows the
 * protocol as that changes. An edit is five bytes: a message, a kind, a place, and a value. */
#include "common/wire/data.h"
#include "scheduler/scheduler.h"
#include "scheduler/view.h"
#include "server/partition.h"
#include "tests/fuzz/fuzz.h"

#define MAX_RECORDED 256
#define FOR_PARTITION 0 /* in place of a peer of the scheduler */

static struct {
    bool is_over;
    pskv_settings settings;
    pskv_partition_config config;
    pskv_message *messages[MAX_RECORDED];
    size_t count;
} recording;

/* The linker puts these in the way of the store's calls. */
#define INTERPOSE(name)                                                                            \
    __typeof__(name) real_##name __asm__("__real_" #name), noting_##name __asm__("__wrap_" #name)
INTERPOSE(pskv_scheduler_new);
INTERPOSE(pskv_scheduler_receive);
INTERPOSE(pskv_partition_new);
INTERPOSE(pskv_partition_receive);

static fuzz_input view(pskv_slice slice)
{
    return (fuzz_input){slice.data, slice.size};
}

static void note(uint64_t peer, const pskv_message *message)
{
    if (recording.is_over)
        return;
    PSKV_ASSERT(recording.count < MAX_RECORDED);
    recording.messages[recording.count++] =
        fuzz_message(peer, view(message->header), view(pskv_message_payload(message)));
}

pskv_scheduler *noting_pskv_scheduler_new(const pskv_settings *settings, uint64_t job_id,
                                          pskv_observer observer, uint64_t now_us)
{
    if (!recording.is_over)
        recording.settings = *settings;
    return real_pskv_scheduler_new(settings, job_id, observer, now_us);
}

void noting_pskv_scheduler_receive(pskv_scheduler *scheduler, uint64_t peer,
                                   const pskv_message *message, const char *reached_at,
                                   uint64_t now_us)
{
    note(peer, message);
    real_pskv_scheduler_receive(scheduler, peer, message, reached_at, now_us);
}

pskv_partition *noting_pskv_partition_new(const pskv_partition_config *config)
{
    if (!recording.is_over)
        recording.config = *config;
    return real_pskv_partition_new(config);
}

bool noting_pskv_partition_receive(pskv_partition *partition, const pskv_message *message,
                                   uint64_t now_us)
{
    note(FOR_PARTITION, message);
    return real_pskv_partition_receive(partition, message, now_us);
}

static void use_keys(pskv_store *store)
{
    float values[40] = {1, 2, 3}, out[40];
    pskv_item items[] = {{"w", PSKV_FLOAT32, 40, values, out}, {"h", PSKV_FLOAT16, 3, values, out}};
    pskv_row_item rows = {"t", PSKV_FLOAT32, 2, 3, (uint64_t[]){1, 2, UINT64_MAX}, values, out};
    uint64_t version;
    PSKV_ASSERT(pskv_pushpull(store, items, 2, NULL, NULL) == PSKV_OK &&
                pskv_push_rows(store, &rows, 1, NULL, NULL) == PSKV_OK &&
                pskv_pull_rows(store, &rows, 1, NULL, NULL) == PSKV_OK &&
                pskv_pull(store, items, 1, NULL, NULL) == PSKV_OK &&
                pskv_version(store, "w", &version, NULL) == PSKV_OK &&
                pskv_barrier(store, NULL) == PSKV_OK);
}

static void record_job(void)
{
    static const char *const settings[] = {"PSKV_CHUNK_BYTES=128", "PSKV_SERVER_MEMORY=16M",
                                           "PSKV_LOG=silent", NULL};
    pskv_options options = {sizeof options, .local = 1, .settings = settings};
    pskv_optimizer adam = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_ADAM, &adam, NULL);
    pskv_key_options mean = {sizeof mean, PSKV_MEAN, .optimizer = &adam};
    pskv_key_options stale = {sizeof stale, PSKV_SUM, PSKV_MODE_STALE, 1, .optimizer = &adam};
    pskv_table_options table = {sizeof table, 2, .max_bytes = 1000, .optimizer = &adam};
    float zeros[40] = {0};
    pskv_tensor tensors[] = {{"w", PSKV_FLOAT32, 1, (uint64_t[]){40}, zeros},
                             {"h", PSKV_FLOAT16, 1, (uint64_t[]){3}, zeros}};
    pskv_store *store;
    PSKV_ASSERT(pskv_open(&options, &store, NULL) == PSKV_OK &&
                pskv_init(store, &tensors[0], 1, &mean, NULL) == PSKV_OK &&
                pskv_init(store, &tensors[1], 1, &stale, NULL) == PSKV_OK &&
                pskv_init_table(store, "t", &table, NULL) == PSKV_OK);
    use_keys(store);
    PSKV_ASSERT(pskv_save(store, fuzz_path("ckpt").text, NULL, NULL) == PSKV_OK &&
                pskv_restore(store, fuzz_path("ckpt").text, NULL, NULL, NULL, NULL) == PSKV_OK);
    use_keys(store);
    PSKV_ASSERT(pskv_close(store, NULL) == PSKV_OK);
    pskv_free(store);
    recording.is_over = true;
}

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
    if (message && message->peer != FOR_PARTITION && !pskv_scheduler_outcome(self->scheduler))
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

static pskv_message *copy_for(uint32_t rank, const pskv_message *recorded)
{
    pskv_data data;
    pskv_message *copy =
        fuzz_message(recorded->peer, view(recorded->header), view(pskv_message_payload(recorded)));
    if (rank == 0)
        return copy;
    PSKV_ASSERT(pskv_data_decode(copy, &data));
    data.ends.rank = rank;
    pskv_message *other = pskv_data_encode(&data, FOR_PARTITION, 0);
    pskv_data_clear(&data);
    pskv_message_free(copy);
    return other;
}

enum {
    SET_HEADER_BYTE,
    WIDEN_NUMBER,
    SET_PAYLOAD_BYTE,
    DROP,
    INSERT_ANOTHER,
    DELAY_TASKS,
    NUM_EDITS
};

/* Turns a byte into a msgpack integer of 32 or 64 bits. */
static void widen(pskv_message *message, size_t place, uint8_t value)
{
    pskv_slice old = message->header;
    size_t width = value & 0x80 ? 8 : 4;
    uint64_t number = (UINT64_C(1) << value % (8 * width)) - (value >> 6 & 1);
    pskv_buffer *wide = pskv_buffer_small(old.size + width);
    uint8_t *to = mempcpy(wide->data, old.data, place);
    *to++ = width == 8 ? 0xCF : 0xCE;
    while (width-- > 0)
        *to++ = (uint8_t)(number >> 8 * width);
    memcpy(to, old.data + place + 1, old.size - place - 1);
    message->header = pskv_slice_of(wide);
    pskv_slice_drop(&old);
}

static void play(cores *self, size_t number, uint32_t rank, fuzz_input edits)
{
    pskv_message *message = copy_for(rank, recording.messages[number]);
    pskv_slice payload = pskv_message_payload(message);
    bool dropped = false, run_tasks = true;
    for (; edits.size >= 5; fuzz_take(&edits, 5)) {
        const uint8_t *edit = edits.data;
        size_t kind = edit[1] % NUM_EDITS, place = edit[2] | (size_t)edit[3] << 8;
        if (edit[0] % recording.count != number || (edit[1] >> 7) % self->num_workers != rank)
            continue;
        if (kind == SET_HEADER_BYTE)
            ((uint8_t *)message->header.data)[place % message->header.size] = edit[4];
        else if (kind == WIDEN_NUMBER)
            widen(message, place % message->header.size, edit[4]);
        else if (kind == SET_PAYLOAD_BYTE && payload.size > 0)
            ((uint8_t *)payload.data)[place % payload.size] = edit[4];
        else if (kind == INSERT_ANOTHER)
            play(self, place % recording.count, 0, (fuzz_input){0});
        dropped |= kind == DROP;
        run_tasks &= kind != DELAY_TASKS;
    }
    deliver(self, dropped ? NULL : message, run_tasks);
    pskv_message_free(message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!recording.is_over)
        record_job();
    fuzz_input input = {data, size};
    uint8_t choices = fuzz_byte(&input);
    pskv_partition_config config = recording.config;
    config.num_workers = 1 + (choices & 1);
    config.hold_bytes = choices & 2 ? 0 : config.hold_bytes;
    cores self = {pskv_scheduler_new(&recording.settings, config.job_id, (pskv_observer){0}, 0),
                  pskv_partition_new(&config), config.num_workers, 0};
    for (size_t number = 0; number < recording.count; number++) {
        if (recording.messages[number]->peer == FOR_PARTITION && self.num_workers > 1)
            play(&self, number, 1, input);
        play(&self, number, 0, input);
    }
    deliver(&self, NULL, true);
    pskv_stats stats = {0};
    pskv_partition_survey(self.partition, self.now_us, &stats);
    pskv_stats_clear(&stats);
    pskv_view_free(pskv_view_new(self.scheduler));
    pskv_partition_free(self.partition);
    pskv_scheduler_free(self.scheduler);
    return 0;
}
