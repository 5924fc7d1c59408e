#include "server/replica/backup.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/wire/gather.h"
#include "server/replica/log.h"
#include "server/replica/snapshot.h"

struct pskv_follower {
    pskv_partition *partition;
    pskv_log_level log_level; /* the primary does the warning */
    uint32_t epoch;
    uint64_t received, replayed, now_us;
    bool owes_acknowledgement;
    pskv_messages inbox;
    size_t offset;   /* of the next entry in the first message */
    pskv_tasks back; /* they have run, and wait for their place in the log */
    pskv_buffer *snapshot;
    size_t snapshot_bytes;
};

pskv_follower *pskv_follower_new(pskv_partition *partition, uint32_t epoch)
{
    pskv_follower *follower = pskv_memory_new(1, sizeof *follower);
    follower->partition = partition;
    follower->epoch = partition->filling_in = epoch;
    follower->log_level = partition->config.log.level;
    partition->config.log.level = PSKV_LOG_SILENT;
    partition->stance = PSKV_FOLLOWING;
    STAILQ_INIT(&follower->inbox);
    STAILQ_INIT(&follower->back);
    return follower;
}

void pskv_follower_free(pskv_follower *follower)
{
    if (!follower)
        return;
    pskv_partition *partition = follower->partition;
    partition->stance = PSKV_ALONE;
    partition->choices.count = 0;
    partition->config.log.level = follower->log_level;
    for (pskv_task *task; (task = pskv_tasks_pop(&follower->back));)
        pskv_partition_finish(partition, task, follower->now_us);
    pskv_checkpoint_op_resume(partition);
    pskv_messages_clear(&follower->inbox);
    pskv_buffer_unref(follower->snapshot);
    free(follower);
}

typedef enum outcome {
    REPLAYED,
    NOT_YET,
    WRONG
} outcome;

static outcome replay_message(pskv_follower *follower, const pskv_entry *entry, pskv_slice payload)
{
    pskv_message *message = pskv_message_new(0, entry->bytes, 1);
    pskv_message_add(message, pskv_slice_ref(payload));
    bool understood = pskv_partition_receive(follower->partition, message, entry->now_us);
    pskv_message_free(message);
    return understood ? REPLAYED : WRONG;
}

static outcome replay_finish(pskv_follower *follower, const pskv_entry *entry)
{
    pskv_partition *partition = follower->partition;
    pskv_chunk *chunk =
        pskv_partition_chunk(partition, pskv_partition_key(partition, entry->key), entry->chunk);
    if (pskv_partition_lacks(partition, chunk)) {
        pskv_checkpoint_op_resume(partition);
        return REPLAYED;
    }
    if (!chunk || !chunk->open || !chunk->open->busy)
        return WRONG;
    pskv_task *task = &chunk->open->task;
    if (!task->is_back)
        return NOT_YET;
    STAILQ_REMOVE(&follower->back, task, pskv_task, link);
    pskv_partition_finish(partition, task, entry->now_us);
    return REPLAYED;
}

static void read_copy(pskv_follower *follower, const pskv_entry *entry, pskv_codec *codec)
{
    pskv_partition *partition = follower->partition;
    pskv_stored_key *key = pskv_snapshot_key(codec, partition, NULL);
    pskv_chunk *chunk = pskv_partition_chunk(partition, key, entry->chunk);
    codec->failed |= !chunk || !pskv_partition_lacks(partition, chunk) ||
                     (entry->kind == PSKV_ENTRY_ROWS && !key->spec.table);
    if (codec->failed)
        return;
    if (entry->kind == PSKV_ENTRY_ROWS) {
        if (entry->value || !chunk->table)
            pskv_table_empty(key, chunk);
        pskv_snapshot_read_rows(codec, chunk->table->rows);
        pskv_table_settle(partition, key, chunk->table);
        return;
    }
    pskv_snapshot_chunk(codec, partition, key, entry->chunk);
    chunk->copied_in = follower->epoch;
    if (chunk->open && !codec->failed)
        pskv_round_advance(partition, chunk->open);
}

static outcome replay_snapshot(pskv_follower *follower, const pskv_entry *entry)
{
    if (!follower->snapshot || follower->snapshot_bytes != follower->snapshot->size)
        return WRONG;
    pskv_codec codec;
    pskv_codec_read(&codec, pskv_slice_of(follower->snapshot));
    if (entry->kind == PSKV_ENTRY_WORKERS)
        pskv_snapshot_workers(&codec, follower->partition);
    else
        read_copy(follower, entry, &codec);
    pskv_buffer_unref(follower->snapshot);
    follower->snapshot = NULL;
    follower->snapshot_bytes = 0;
    return pskv_codec_done(&codec) ? REPLAYED : WRONG;
}

static outcome replay_event(pskv_follower *follower, const pskv_entry *entry, pskv_slice payload)
{
    pskv_partition *partition = follower->partition;
    follower->now_us = entry->now_us;
    partition->choices.over_budget = entry->over_budget;
    pskv_partition_begin(partition, entry->now_us);
    switch (entry->kind) {
    case PSKV_ENTRY_MESSAGE:
        return replay_message(follower, entry, payload);
    case PSKV_ENTRY_FINISH:
        return replay_finish(follower, entry);
    case PSKV_ENTRY_ROSTER:
        if (entry->bytes.size != partition->config.num_workers * sizeof(pskv_standing))
            return WRONG;
        pskv_roster_enforce(partition, (pskv_roster){entry->value, entry->key}, entry->bytes);
        return REPLAYED;
    case PSKV_ENTRY_WHOLE:
        partition->filling_in = 0;
        return REPLAYED;
    default:
        return replay_snapshot(follower, entry);
    }
}

static outcome replay_entry(pskv_follower *follower, const pskv_entry *entry, pskv_slice payload)
{
    pskv_partition *partition = follower->partition;
    if (entry->kind == PSKV_ENTRY_CHOICE) {
        pskv_partition_add_choice(partition,
                                  (pskv_choice){entry->key, entry->chunk, entry->value, false});
        return REPLAYED;
    }
    if (entry->kind == PSKV_ENTRY_PART) {
        bool kept = pskv_gather_add_part(&follower->snapshot, follower->snapshot_bytes,
                                         entry->value, entry->bytes);
        follower->snapshot_bytes += entry->bytes.size;
        return kept ? REPLAYED : WRONG;
    }
    outcome result = replay_event(follower, entry, payload);
    if (result == REPLAYED)
        partition->choices.count = partition->choices.first_untaken = 0;
    return result;
}

static outcome replay_first_message(pskv_follower *follower)
{
    pskv_data data;
    if (!pskv_data_decode(STAILQ_FIRST(&follower->inbox), &data))
        return WRONG;
    pskv_codec codec;
    pskv_codec_read(&codec, data.entries);
    codec.offset = follower->offset;
    while (!pskv_codec_done(&codec)) {
        pskv_entry entry = {0};
        pskv_codec_entry(&codec, &entry);
        pskv_slice payload = pskv_codec_done(&codec) ? data.payload : (pskv_slice){0};
        outcome result = codec.failed ? WRONG : replay_entry(follower, &entry, payload);
        if (result != REPLAYED)
            return result;
        follower->offset = codec.offset;
    }
    return REPLAYED;
}

static void replay(pskv_follower *follower)
{
    pskv_error *failure = &follower->partition->failure;
    while (!STAILQ_EMPTY(&follower->inbox) && failure->status == PSKV_OK) {
        outcome result = replay_first_message(follower);
        if (result == WRONG && failure->status == PSKV_OK)
            pskv_fail(failure, PSKV_ERR_REFUSED,
                      "cannot follow the primary of partition %u: it has no memory for the copy, "
                      "or the two run different builds of pskv",
                      follower->partition->config.index);
        if (result != REPLAYED || failure->status != PSKV_OK)
            return;
        pskv_message_free(pskv_messages_pop(&follower->inbox));
        follower->offset = 0;
        follower->replayed++;
        follower->owes_acknowledgement = true;
    }
}

void pskv_follower_receive(pskv_follower *follower, const pskv_message *message, uint64_t number)
{
    follower->owes_acknowledgement |= number <= follower->replayed;
    if (number != follower->received + 1)
        return;
    follower->received++;
    pskv_message *kept = pskv_message_joined(message); /* one part, so it is shared */
    STAILQ_INSERT_TAIL(&follower->inbox, kept, link);
    replay(follower);
}

void pskv_follower_finish(pskv_follower *follower, pskv_task *task)
{
    task->is_back = true;
    STAILQ_INSERT_TAIL(&follower->back, task, link);
    replay(follower);
}

pskv_message *pskv_follower_flush(pskv_follower *follower)
{
    const pskv_partition_config *config = &follower->partition->config;
    pskv_messages answers = STAILQ_HEAD_INITIALIZER(answers);
    pskv_partition_flush(follower->partition, &answers);
    pskv_messages_clear(&answers);
    if (!follower->owes_acknowledgement)
        return NULL;
    follower->owes_acknowledgement = false;
    pskv_data data = {.type = PSKV_LOGGED,
                      .ends = {config->job_id, 0, follower->epoch, config->index},
                      .number = follower->replayed};
    return pskv_data_encode(&data, 0, 0);
}

bool pskv_follower_is_whole(const pskv_follower *follower)
{
    return follower->partition->filling_in == 0;
}

uint64_t pskv_follower_time(const pskv_follower *follower)
{
    return follower->now_us;
}
