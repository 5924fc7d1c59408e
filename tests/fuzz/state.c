/* The scheduler's state file. A job with deaths runs for some steps, its file is changed, and a new
 * scheduler that accepts the file runs the rest. The input is the number of those steps, the one at
 * which the file begins, whether its checksums are left wrong, and edits. */
#include <openssl/sha.h>
#include <unistd.h>

#include "scheduler/journal/state_file.h"
#include "scheduler/monitor/view.h"
#include "tests/fuzz/edit.h"
#include "tests/unit/support/scheduler_rig.h"

#define HEADING_BYTES 80
#define END_OFFSET 64
#define FRAME_BYTES (8 + SHA256_DIGEST_LENGTH)
#define MAX_FILE_BYTES (1 << 18)
enum {
    SERVER_0 = 2,
    SERVER_1,
    OBSERVER
};

static pskv_state_file *state_file;

static bool write_entry(void)
{
    if (!state_file)
        return false;
    pskv_state_file_take_entry(state_file);
    PSKV_ASSERT(pskv_state_file_write(state_file, NULL) == PSKV_OK);
    return true;
}

static void gather(scheduler_rig *rig, size_t worker, pskv_collective kind)
{
    pskv_buffer *bytes = pskv_buffer_copy("half", 4);
    rig_say(rig, worker, (pskv_control){PSKV_ENTER, .collective = kind});
    for (uint64_t offset = 0; offset < 8; offset += 4)
        rig_say(
            rig, worker,
            (pskv_control){PSKV_GATHER, .gather = {offset, 8}, .payload = pskv_slice_of(bytes)});
    rig_say(rig, worker, (pskv_control){.type = PSKV_ARRIVE});
    pskv_buffer_unref(bytes);
}

/* False past the last. */
static bool step(scheduler_rig *rig, size_t number)
{
    /* clang-format off */
    switch (number) {
    case 0: rig_spawn(rig, 0); rig_spawn(rig, SERVER_0); break;
    case 1: rig_spawn(rig, 1); rig_spawn(rig, SERVER_1); break;
    case 2: rig_serve(rig); rig_say(rig, 0, (pskv_control){.type = PSKV_READY}); break;
    case 3: rig_say(rig, 1, (pskv_control){.type = PSKV_READY}); break;
    case 4: rig_init(rig, 1, "a", 4000); rig_init(rig, 1, "b", 8); break;
    case 5: rig_init(rig, 0, "b", 8); rig_init(rig, 0, "a", 4000); break;
    case 6: rig_say(rig, 0, (pskv_control){PSKV_KEY_STORED, .spec.name = "a"}); break;
    case 7: rig_say(rig, 0, (pskv_control){PSKV_KEY_STORED, .spec.name = "b"}); break;
    case 8: rig_spawn(rig, OBSERVER); gather(rig, 0, PSKV_ALLGATHER); break;
    case 9: gather(rig, 1, PSKV_ALLGATHER); break;
    case 10: rig_kill(rig, SERVER_0); break;
    case 11: rig_spawn(rig, SERVER_0); break;
    case 12: rig_serve(rig); gather(rig, 0, PSKV_SAVE); gather(rig, 1, PSKV_SAVE); break;
    case 13: rig_kill(rig, 0); break;
    case 14: rig_spawn(rig, 0); rig_serve(rig); rig_serve(rig); break;
    case 15: rig_say(rig, 1, (pskv_control){.type = PSKV_PERFORMED}); break;
    case 16: rig_meet(rig, 0, PSKV_BARRIER); rig_meet(rig, 1, PSKV_BARRIER); break;
    case 17: rig_serve(rig); break;
    case 18: rig_meet(rig, 0, PSKV_RESTORE); rig_meet(rig, 1, PSKV_RESTORE); break;
    case 19: rig_say(rig, 0, (pskv_control){.type = PSKV_PERFORMED}); break;
    case 20: rig_init(rig, 0, "c", 8); rig_meet(rig, 1, PSKV_CLOSE); break;
    case 21: rig_say(rig, 0, (pskv_control){PSKV_KEY_STORED, .spec.name = "c"}); break;
    case 22: rig_meet(rig, 0, PSKV_CLOSE); break;
    default: return false;
    }
    /* clang-format on */
    pskv_view_free(pskv_view_new(pskv_scheduler_monitor(rig->scheduler)));
    return true;
}

static pskv_slice read_file(void)
{
    static uint8_t bytes[MAX_FILE_BYTES];
    FILE *file = fopen(fuzz_path("state").text, "rbe");
    size_t size = file ? fread(bytes, 1, sizeof bytes, file) : 0;
    PSKV_ASSERT(size > HEADING_BYTES && size < sizeof bytes && fclose(file) == 0);
    return pskv_slice_of(pskv_buffer_copy(bytes, size));
}

static void apply(fuzz_input edits, int target, pskv_slice *bytes)
{
    for (fuzz_edit edit; fuzz_next_edit(&edits, FUZZ_BYTE_EDITS, &edit);)
        if (target < 0 || edit.target % 16 == target)
            fuzz_edit_bytes(&edit, bytes);
}

static size_t count_entries(pskv_slice file)
{
    size_t count = 0;
    for (uint64_t offset = HEADING_BYTES, size; offset < file.size; offset += FRAME_BYTES + size) {
        memcpy(&size, file.data + offset, sizeof size);
        count++;
    }
    return count;
}

/* Entries are counted from the last, since it overrides most of what the others say. */
static pskv_slice edit_entries(pskv_slice file, fuzz_input edits)
{
    static uint8_t bytes[2 * MAX_FILE_BYTES];
    uint8_t *to = mempcpy(bytes, file.data, HEADING_BYTES);
    const uint8_t *from = file.data + HEADING_BYTES;
    for (size_t left = count_entries(file); left-- > 0;) {
        uint64_t size;
        memcpy(&size, from, sizeof size);
        pskv_slice entry = pskv_slice_of(pskv_buffer_copy(from + FRAME_BYTES, size));
        from += FRAME_BYTES + size;
        apply(edits, (int)left, &entry);
        memcpy(to, &(uint64_t){entry.size}, sizeof size);
        SHA256(entry.data, entry.size, to + sizeof size);
        to = mempcpy(to + FRAME_BYTES, entry.data, entry.size);
        pskv_slice_drop(&entry);
    }
    uint64_t end = (uint64_t)(to - bytes);
    memcpy(bytes + END_OFFSET, (uint64_t[]){end, ~end}, 2 * sizeof end);
    return pskv_slice_of(pskv_buffer_copy(bytes, end));
}

/* Returns whether it is as it was. */
static bool change_file(fuzz_input edits, bool mends_checksums)
{
    pskv_slice sound = read_file();
    pskv_slice changed = mends_checksums ? edit_entries(sound, edits) : pskv_slice_ref(sound);
    if (!mends_checksums)
        apply(edits, -1, &changed);
    pskv_state_file_close(state_file);
    state_file = NULL;
    fuzz_write("state", changed.data, changed.size);
    bool same = changed.size >= sound.size && memcmp(sound.data, changed.data, sound.size) == 0;
    pskv_slice_drop(&sound);
    pskv_slice_drop(&changed);
    return same;
}

static void go_on(scheduler_rig *rig, size_t next)
{
    pskv_view_free(pskv_view_new(pskv_scheduler_monitor(rig->scheduler)));
    for (size_t node = 0; node < RIG_NODES; node++)
        if (rig->nodes[node].peer)
            rig_connect(rig, node);
    while (step(rig, next))
        next++;
    for (size_t node = 0; node < RIG_NODES; node++)
        rig->nodes[node].peer = 0;
    for (int turn = 0; turn < 4; turn++) {
        rig->now_us += rig->settings.patience.silence_us;
        rig_wait(rig, RIG_BEAT_US);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_input input = {data, size};
    size_t steps = fuzz_byte(&input) % 24, begins = fuzz_byte(&input) % (steps + 1);
    bool mends_checksums = fuzz_byte(&input) % 8 != 7;
    pskv_path path = fuzz_path("state");
    pskv_error error;
    scheduler_rig rig;
    rig_open(&rig, (pskv_settings){.num_workers = 2,
                                   .num_servers = 2,
                                   .replicas = 2,
                                   .max_restarts = 5,
                                   .min_workers = 1,
                                   .state_file = path.text});
    rig.write_entry = write_entry;
    for (size_t number = 0; number <= steps; number++) {
        if (number == begins)
            PSKV_ASSERT(pskv_state_file_open(path.text, pskv_scheduler_journal(rig.scheduler),
                                             &state_file, &error) == PSKV_OK);
        if (number < steps)
            step(&rig, number);
    }
    /* Unlike real nodes, the rig does not send again what was not acknowledged. */
    if (pskv_scheduler_journal(rig.scheduler)->job->unjournaled)
        write_entry();
    bool same = change_file(input, mends_checksums);
    pskv_scheduler_free(rig.scheduler);

    rig.scheduler = pskv_scheduler_new(&rig.settings, 2, (pskv_witness){0}, 0);
    if (pskv_state_file_open(path.text, pskv_scheduler_journal(rig.scheduler), &state_file,
                             &error) == PSKV_OK) {
        PSKV_ASSERT(same || mends_checksums);
        go_on(&rig, steps);
        const pskv_error *outcome = pskv_scheduler_outcome(rig.scheduler);
        PSKV_ASSERT(outcome && (!same || outcome->status == PSKV_OK));
    } else {
        PSKV_ASSERT(!same && strstr(error.message, path.text));
    }
    pskv_state_file_close(state_file);
    state_file = NULL;
    unlink(path.text);
    pskv_scheduler_free(rig.scheduler);
    return 0;
}
