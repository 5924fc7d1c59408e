#include "server/replica/primary.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "server/replica/resync.h"
#include "server/replica/snapshot.h"

#define PART_BYTES ((size_t)256 << 10)
/* Leaves room in a header for one more entry, which may hold a worker's longest header. */
#define FULL_ENTRIES_BYTES ((size_t)32 << 10)

/* A message of the log that is not acknowledged, with the answers that wait for it. */
typedef struct batch {
    STAILQ_ENTRY(batch) link;
    pskv_message *message;
    pskv_messages answers;
} batch;

struct pskv_leader {
    pskv_partition *partition;
    pskv_ends ends;
    bool up, lost;
    uint64_t patience_us, owed_since_us, now_us;

    pskv_codec entries; /* that are in no message yet */
    bool must_confirm;  /* the next flush sends a message, even with no entries */
    uint64_t sent, acknowledged;
    STAILQ_HEAD(, batch) batches;
    batch *last;
    pskv_messages outbox;

    pskv_fill_state fill;
    uint64_t burst_ends_at, whole_at; /* positions; the second is 0 while it fills */
};

static void transmit(pskv_leader *leader, const batch *kept)
{
    if (!leader->up)
        return;
    pskv_message *copy = pskv_message_joined(kept->message); /* one part, so it is shared */
    STAILQ_INSERT_TAIL(&leader->outbox, copy, link);
}

static void send_entries(pskv_leader *leader, pskv_slice payload)
{
    pskv_data data = {
        .type = PSKV_LOG,
        .ends = leader->ends,
        .number = ++leader->sent,
        .entries = pskv_codec_output(&leader->entries),
        .payload = payload,
    };
    if (STAILQ_EMPTY(&leader->batches))
        leader->owed_since_us = leader->now_us;
    leader->last = pskv_memory_new(1, sizeof *leader->last);
    leader->last->message = pskv_data_encode(&data, PSKV_TO_BACKUP, 0);
    STAILQ_INIT(&leader->last->answers);
    STAILQ_INSERT_TAIL(&leader->batches, leader->last, link);
    leader->entries.offset = 0;
    leader->must_confirm = false;
    transmit(leader, leader->last);
}

pskv_leader *pskv_leader_new(pskv_partition *partition, uint32_t epoch, uint64_t patience_us,
                             uint64_t now_us)
{
    pskv_leader *leader = pskv_memory_new(1, sizeof *leader);
    leader->partition = partition;
    leader->ends = (pskv_ends){partition->config.job_id, 0, epoch, partition->config.index};
    leader->patience_us = patience_us;
    leader->now_us = now_us;
    STAILQ_INIT(&leader->batches);
    STAILQ_INIT(&leader->outbox);
    pskv_codec_write(&leader->entries, 4096);
    /* Until this greeting is answered, nothing is logged, and so nothing waits for the backup. */
    send_entries(leader, (pskv_slice){0});
    return leader;
}

static void pop_batch(pskv_leader *leader, pskv_messages *answers)
{
    batch *first = STAILQ_FIRST(&leader->batches);
    STAILQ_REMOVE_HEAD(&leader->batches, link);
    STAILQ_CONCAT(answers, &first->answers);
    pskv_message_free(first->message);
    free(first);
    leader->acknowledged++;
}

void pskv_leader_free(pskv_leader *leader)
{
    if (!leader)
        return;
    pskv_partition *partition = leader->partition;
    partition->stance = PSKV_ALONE;
    while (!STAILQ_EMPTY(&leader->batches))
        pop_batch(leader, &leader->outbox);
    for (pskv_message *message; (message = pskv_messages_pop(&leader->outbox));) {
        if (message->peer == PSKV_TO_BACKUP)
            pskv_message_free(message);
        else
            STAILQ_INSERT_TAIL(&partition->outbox, message, link);
    }
    pskv_fill_abandon(&leader->fill, partition);
    pskv_buffer_unref(leader->entries.output);
    free(leader);
}

static void append(pskv_leader *leader, pskv_entry entry, pskv_slice payload)
{
    pskv_codec_entry(&leader->entries, &entry);
    if (payload.size > 0 || leader->entries.offset >= FULL_ENTRIES_BYTES)
        send_entries(leader, payload);
}

void pskv_leader_log(pskv_leader *leader, pskv_entry event, pskv_slice snapshot, pskv_slice payload)
{
    pskv_partition *partition = leader->partition;
    if (partition->stance != PSKV_LEADING)
        return;
    for (size_t i = 0; i < partition->choices.count; i++) {
        const pskv_choice *choice = &partition->choices.list[i];
        append(leader,
               (pskv_entry){PSKV_ENTRY_CHOICE, choice->key, choice->chunk, .value = choice->value},
               (pskv_slice){0});
    }
    partition->choices.count = 0;
    for (size_t offset = 0; offset < snapshot.size; offset += PART_BYTES) {
        pskv_slice part = {NULL, snapshot.data + offset,
                           PSKV_MIN(PART_BYTES, snapshot.size - offset)};
        append(leader, (pskv_entry){PSKV_ENTRY_PART, .value = snapshot.size, .bytes = part},
               (pskv_slice){0});
    }
    event.now_us = partition->now_us;
    event.over_budget = partition->choices.over_budget;
    append(leader, event, payload);
}

void pskv_leader_confirm(pskv_leader *leader)
{
    leader->must_confirm = leader->partition->stance == PSKV_LEADING;
}

void pskv_leader_link(pskv_leader *leader, bool up)
{
    leader->up = up;
    const batch *kept;
    STAILQ_FOREACH (kept, &leader->batches, link)
        transmit(leader, kept);
}

static void begin_log(pskv_leader *leader)
{
    pskv_convoy_disband(leader->partition);
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    pskv_snapshot_workers(&codec, leader->partition);
    leader->partition->stance = PSKV_LEADING;
    pskv_leader_log(leader, (pskv_entry){.kind = PSKV_ENTRY_WORKERS}, pskv_codec_output(&codec),
                    (pskv_slice){0});
    pskv_buffer_unref(codec.output);
}

void pskv_leader_acknowledged(pskv_leader *leader, uint64_t number, uint64_t now_us)
{
    leader->now_us = now_us;
    while (leader->acknowledged < PSKV_MIN(number, leader->sent)) {
        pop_batch(leader, &leader->outbox);
        leader->owed_since_us = now_us;
        if (leader->acknowledged == 1)
            begin_log(leader);
    }
}

bool pskv_leader_tick(pskv_leader *leader, uint64_t now_us)
{
    leader->now_us = now_us;
    leader->lost |= leader->acknowledged < leader->sent &&
                    now_us >= leader->owed_since_us + leader->patience_us;
    if (leader->partition->stance != PSKV_LEADING || leader->whole_at ||
        leader->acknowledged < leader->burst_ends_at)
        return false;
    pskv_fill_result result =
        pskv_fill_step(&leader->fill, leader->partition, leader, leader->ends.incarnation);
    if (result == PSKV_FILL_WAITS)
        return false;
    if (result == PSKV_FILL_DONE)
        pskv_leader_log(leader, (pskv_entry){.kind = PSKV_ENTRY_WHOLE}, (pskv_slice){0},
                        (pskv_slice){0});
    send_entries(leader, (pskv_slice){0});
    leader->burst_ends_at = leader->sent;
    leader->whole_at = result == PSKV_FILL_DONE ? leader->sent : 0;
    return true;
}

void pskv_leader_flush(pskv_leader *leader, pskv_messages *messages)
{
    if (leader->entries.offset > 0 || leader->must_confirm)
        send_entries(leader, (pskv_slice){0});
    STAILQ_CONCAT(messages, &leader->outbox);
    pskv_messages answers = STAILQ_HEAD_INITIALIZER(answers);
    pskv_partition_flush(leader->partition, &answers);
    for (pskv_message *answer; (answer = pskv_messages_pop(&answers));) {
        pskv_data_type type;
        pskv_ends ends;
        pskv_data_peek(answer, &type, &ends);
        /* A pong reveals nothing, and tells the worker that its link is not the trouble. */
        bool waits = type != PSKV_PONG && !pskv_leader_is_safe(leader, leader->sent);
        pskv_messages *queue = waits ? &leader->last->answers : messages;
        STAILQ_INSERT_TAIL(queue, answer, link);
    }
}

uint64_t pskv_leader_position(const pskv_leader *leader)
{
    return leader->sent;
}

bool pskv_leader_is_safe(const pskv_leader *leader, uint64_t position)
{
    return leader->partition->stance != PSKV_LEADING || leader->acknowledged >= position;
}

pskv_backing pskv_leader_backing(const pskv_leader *leader)
{
    if (leader->lost)
        return PSKV_BACKING_LOST;
    return leader->whole_at && leader->acknowledged >= leader->whole_at ? PSKV_BACKING_WHOLE
                                                                        : PSKV_BACKING_NONE;
}
