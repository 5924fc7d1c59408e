/* The log and the snapshots that a backup is sent. The recorded job is played to a primary, which
 * gets a backup on the way, and later dies. The input is a byte of choices, the message at which
 * the backup begins, how many more the primary lives for, how many the log lags by, and edits to
 * the log. With no edit, the backup must end with the keys of a primary that lived. */
#include "server/snapshot/checkpoint_part.h"
#include "tests/fuzz/edit.h"
#include "tests/fuzz/recording.h"
#include "tests/unit/support/server_rig.h"

typedef struct trial {
    server_rig rig;
    fuzz_input edits;
    uint8_t num_logged;
} trial;

static void follow(trial *self)
{
    for (pskv_message *sent; (sent = pskv_messages_pop(&self->rig.log)); self->num_logged++) {
        pskv_message *message = fuzz_copy(sent);
        pskv_message_free(sent);
        fuzz_input edits = self->edits;
        for (fuzz_edit edit; fuzz_next_edit(&edits, FUZZ_MESSAGE_EDITS, &edit);)
            if (edit.target % 16 == self->num_logged)
                fuzz_edit_message(&edit, message);
        rig_to_backup(&self->rig, message);
    }
}

static pskv_buffer *part_of(const pskv_partition *partition)
{
    pskv_pinned_keys *view = pskv_pinned_keys_new(&partition->keys, 1, 0);
    pskv_checkpoint_part *part = pskv_part_new(view, PSKV_ALL, true);
    uint64_t size = 0;
    while (size == 0)
        size = pskv_part_measure(part);
    pskv_buffer *bytes = pskv_buffer_new(size);
    pskv_slice block;
    for (uint8_t *to = bytes->data; to < bytes->data + size; pskv_slice_drop(&block)) {
        PSKV_ASSERT(pskv_part_next(part, size, &block) && block.size > 0);
        to = mempcpy(to, block.data, block.size);
    }
    pskv_part_free(part);
    pskv_pinned_keys_free(view);
    return bytes;
}

static void compare(const pskv_partition *one, const pskv_partition *other)
{
    pskv_buffer *first = part_of(one), *second = part_of(other);
    PSKV_ASSERT(first->size == second->size && memcmp(first->data, second->data, first->size) == 0);
    pskv_buffer_unref(first);
    pskv_buffer_unref(second);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const fuzz_recording *recording = fuzz_record_job();
    fuzz_input input = {data, size};
    uint8_t choices = fuzz_byte(&input);
    size_t begins = fuzz_byte(&input), dies = begins + fuzz_byte(&input) % 96;
    size_t lag = 1 + fuzz_byte(&input) % 8, played = 0;
    pskv_server_config config = recording->config;
    config.num_workers = 1 + (choices & 1);
    config.hold_bytes = choices & 2 ? 0 : config.hold_bytes;

    server_rig undisturbed;
    rig_open(&undisturbed, config);
    trial self = {.edits = input};
    server_rig *rig = &self.rig;
    rig_open(rig, config);
    for (size_t number = 0; number < recording->count; number++) {
        if (recording->messages[number]->peer != FUZZ_FOR_SERVER)
            continue;
        /* Rank 1 sends it before and after rank 0: again, for pushes that were deferred. */
        for (uint32_t turn = 0; turn < 2 * config.num_workers - 1; turn++, played++) {
            uint32_t rank = config.num_workers > 1 && turn != 1;
            if (played == begins)
                rig_assign_backup(rig);
            if (played % lag == 0 || played >= dies)
                follow(&self);
            if (played >= dies && rig->backup.core && rig_is_whole(rig) &&
                !pskv_server_failure(rig->backup.core))
                rig_fail_over(rig);
            rig_to_primary(rig, fuzz_recorded(number, rank));
            /* In the longer time, a push that waits has its receipt or is deferred. */
            rig->now_us += choices & 4 ? 5 * PSKV_MS : PSKV_MS;
            rig_to_primary(rig, NULL);
            if (input.size == 0)
                rig_to_primary(&undisturbed, fuzz_recorded(number, rank));
        }
    }
    follow(&self);
    if (input.size == 0) {
        PSKV_ASSERT(!pskv_server_failure(rig->primary.core));
        PSKV_ASSERT(begins < played || choices % 8 != 7 ||
                    rig->primary.partitions[0]->deferrals > 0);
        PSKV_ASSERT(!rig->backup.core || rig_is_whole(rig));
        compare(undisturbed.primary.partitions[0],
                (rig->backup.core ? &rig->backup : &rig->primary)->partitions[0]);
    }
    rig_close(rig);
    rig_close(&undisturbed);
    return 0;
}
