#include "server/replica/primary.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/replica/resync.h"

#define PART_BYTES ((size_t)256 << 10)
/* Leaves room in a header for one more entry, which may hold a worker's longest header. */
#define FULL_ENTRIES_BYTES ((size_t)32 << 10)
/* What is copied to a new backup before it has to answer. */
#define BURST_BYTES ((size_t)1 << 20)

/* A message of the log that is not acknowledged, with the answers that wait for it. */
typedef struct unacknowledged {
    STAILQ_ENTRY(unacknowledged) link;
    pskv_message *message;
    pskv_messages answers;
} unacknowledged;

struct pskv_primary {
    pskv_partition *partition;
    uint32_t epoch;
    bool up;
    pskv_backing trouble; /* none, or why the backup is to be given up */
    uint64_t patience_us, owed_since_us;

    pskv_codec entries; /* that are in no message yet */
    bool must_confirm;  /* the next flush sends a message, even with no entries */
    uint64_t sent, acknowledged;
    STAILQ_HEAD(, unacknowledged) waiting;
    unacknowledged *last;
    pskv_messages outbox;

    pskv_resync resync;
    uint64_t burst_ends_at, whole_at; /* positions; the second is 0 while it fills */
};

static void transmit(pskv_primary *primary, const unacknowledged *kept)
{
    if (!primary->up)
        return;
    pskv_message *copy = pskv_message_joined(kept->message); /* one part, so it is shared */
    STAILQ_INSERT_TAIL(&primary->outbox, copy, link);
}

static void send_entries(pskv_primary *primary, pskv_slice payload)
{
    const pskv_partition *partition = primary->partition;
    pskv_data data = {
        .type = PSKV_LOG,
        .sender = {partition->config->job_id, 0, primary->epoch},
        .partition = partition->keys.partition,
        .number = ++primary->sent,
        .entries = pskv_codec_output(&primary->entries),
        .payload = payload,
    };
    if (STAILQ_EMPTY(&primary->waiting))
        primary->owed_since_us = partition->now_us;
    primary->last = pskv_memory_new(1, sizeof *primary->last);
    primary->last->message = pskv_data_encode(&data, PSKV_TO_OTHER_COPY, 0);
    STAILQ_INIT(&primary->last->answers);
    STAILQ_INSERT_TAIL(&primary->waiting, primary->last, link);
    primary->entries.offset = 0;
    primary->must_confirm = false;
    transmit(primary, primary->last);
}

pskv_primary *pskv_primary_new(pskv_partition *partition, uint32_t epoch, uint64_t patience_us)
{
    pskv_primary *primary = pskv_memory_new(1, sizeof *primary);
    primary->partition = partition;
    primary->epoch = epoch;
    primary->patience_us = patience_us;
    STAILQ_INIT(&primary->waiting);
    STAILQ_INIT(&primary->outbox);
    pskv_codec_write(&primary->entries, 4096);
    /* Until this greeting is answered, nothing is logged, and so nothing waits for the backup. */
    send_entries(primary, (pskv_slice){0});
    return primary;
}

static void release_first(pskv_primary *primary)
{
    unacknowledged *first = STAILQ_FIRST(&primary->waiting);
    STAILQ_REMOVE_HEAD(&primary->waiting, link);
    STAILQ_CONCAT(&primary->outbox, &first->answers);
    pskv_message_free(first->message);
    free(first);
    primary->acknowledged++;
}

void pskv_primary_free(pskv_primary *primary)
{
    if (!primary)
        return;
    primary->partition->account.has_backup = false;
    pskv_copying_pause(&primary->partition->copying);
    primary->partition->copying = (pskv_copying){0};
    while (!STAILQ_EMPTY(&primary->waiting))
        release_first(primary);
    for (pskv_message *message; (message = pskv_messages_pop(&primary->outbox));) {
        if (message->peer == PSKV_TO_OTHER_COPY)
            pskv_message_free(message);
        else
            pskv_outbox_add(&primary->partition->outbox, message);
    }
    pskv_buffer_unref(primary->entries.output);
    free(primary);
}

static void append(pskv_primary *primary, pskv_entry entry, pskv_slice payload)
{
    pskv_codec_entry(&primary->entries, &entry);
    if (payload.size > 0 || primary->entries.offset >= FULL_ENTRIES_BYTES)
        send_entries(primary, payload);
}

void pskv_primary_log(pskv_primary *primary, pskv_entry event, pskv_slice payload)
{
    pskv_account *account = &primary->partition->account;
    if (!account->has_backup)
        return;
    for (const pskv_grant *each = account->grants; account->num_grants > 0;
         each++, account->num_grants--)
        append(primary,
               (pskv_entry){PSKV_ENTRY_GRANT, each->key, each->chunk, .value = each->bytes},
               (pskv_slice){0});
    append(primary, event, payload);
}

void pskv_primary_log_decisions(pskv_primary *primary)
{
    pskv_partition *partition = primary->partition;
    for (size_t i = 0; i < partition->num_decisions; i++) {
        const pskv_decision *each = &partition->decisions[i];
        pskv_entry_kind kind =
            each->kind == PSKV_DECIDED_TO_SUM ? PSKV_ENTRY_SUM : PSKV_ENTRY_DEFER;
        append(primary, (pskv_entry){kind, each->key, each->chunk, .value = each->rank},
               (pskv_slice){0});
    }
    partition->num_decisions = 0;
}

/* Takes over `copy`. */
static void log_copy(pskv_primary *primary, pskv_entry_kind kind, pskv_slice copy)
{
    for (size_t offset = 0; offset < copy.size; offset += PART_BYTES) {
        pskv_slice part = {NULL, copy.data + offset, PSKV_MIN(PART_BYTES, copy.size - offset)};
        append(primary, (pskv_entry){PSKV_ENTRY_PART, .value = copy.size, .bytes = part},
               (pskv_slice){0});
    }
    append(primary, (pskv_entry){.kind = kind}, (pskv_slice){0});
    pskv_slice_drop(&copy);
}

void pskv_primary_confirm(pskv_primary *primary)
{
    primary->must_confirm = primary->partition->account.has_backup;
}

void pskv_primary_link(pskv_primary *primary, bool up)
{
    primary->up = up;
    const unacknowledged *kept;
    STAILQ_FOREACH (kept, &primary->waiting, link)
        transmit(primary, kept);
}

static void begin_log(pskv_primary *primary)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    pskv_partition_code_workers(&codec, primary->partition);
    primary->partition->account.has_backup = true;
    log_copy(primary, PSKV_ENTRY_WORKERS, pskv_codec_output(&codec));
}

void pskv_primary_acknowledged(pskv_primary *primary, uint64_t number)
{
    if (number == PSKV_LOG_DECLINED) {
        primary->trouble = PSKV_BACKING_NO_ROOM;
        return;
    }
    while (primary->acknowledged < PSKV_MIN(number, primary->sent)) {
        release_first(primary);
        primary->owed_since_us = primary->partition->now_us;
        if (primary->acknowledged == 1)
            begin_log(primary);
    }
}

void pskv_primary_resync(pskv_primary *primary)
{
    const pskv_account *account = &primary->partition->account;
    /* A copy has no word of how far a restore has come. */
    if (!account->has_backup || account->restoring || primary->whole_at ||
        primary->acknowledged < primary->burst_ends_at)
        return;
    bool is_whole = false;
    for (size_t bytes = 0; bytes < BURST_BYTES && !is_whole;) {
        pskv_slice step = pskv_resync_next(&primary->resync, primary->partition, primary->epoch);
        bytes += step.size;
        is_whole = step.size == 0;
        log_copy(primary, is_whole ? PSKV_ENTRY_WHOLE : PSKV_ENTRY_CHUNK, step);
    }
    send_entries(primary, (pskv_slice){0});
    primary->burst_ends_at = primary->sent;
    primary->whole_at = is_whole ? primary->sent : 0;
}

bool pskv_primary_is_outrun(const pskv_primary *primary)
{
    const pskv_partition *partition = primary->partition;
    return (partition->copying.is_outrun && !partition->account.restoring) ||
           (partition->copying.view && pskv_budget_pins_too_much(&partition->config->budget));
}

void pskv_primary_flush(pskv_primary *primary, pskv_messages *messages)
{
    if (pskv_primary_deadline(primary) <= primary->partition->now_us)
        primary->trouble = PSKV_BACKING_LOST;
    if (primary->entries.offset > 0 || primary->must_confirm)
        send_entries(primary, (pskv_slice){0});
    STAILQ_CONCAT(messages, &primary->outbox);
    bool is_safe = pskv_primary_is_safe(primary, primary->sent);
    pskv_outbox_flush(&primary->partition->outbox, is_safe ? messages : &primary->last->answers);
}

uint64_t pskv_primary_deadline(const pskv_primary *primary)
{
    bool is_owed = primary->acknowledged < primary->sent && !primary->trouble;
    return is_owed ? primary->owed_since_us + primary->patience_us : PSKV_NEVER;
}

uint64_t pskv_primary_position(const pskv_primary *primary)
{
    return primary->sent;
}

bool pskv_primary_is_safe(const pskv_primary *primary, uint64_t position)
{
    return !primary->partition->account.has_backup || primary->acknowledged >= position;
}

pskv_backing pskv_primary_backing(const pskv_primary *primary)
{
    if (primary->trouble)
        return primary->trouble;
    return primary->whole_at && primary->acknowledged >= primary->whole_at ? PSKV_BACKING_WHOLE
                                                                           : PSKV_BACKING_NONE;
}
