#include "server/replica/backup.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/wire/gather.h"
#include "server/partition/copy.h"
#include "server/partition/holding.h"
#include "server/partition/served.h"
#include "server/replica/log.h"
#include "server/snapshot/load.h"

struct pskv_backup {
    pskv_partition *partition;
    pskv_checkpoint_service *checkpoints;
    uint32_t epoch;
    uint64_t replayed;
    bool owes_acknowledgement, has_declined;
    pskv_buffer *copy; /* that the parts so far have begun */
    size_t copy_bytes;
};

pskv_backup *pskv_backup_new(pskv_checkpoint_service *checkpoints, uint32_t epoch)
{
    pskv_backup *backup = pskv_memory_new(1, sizeof *backup);
    pskv_partition *partition = backup->partition = checkpoints->partition;
    backup->checkpoints = checkpoints;
    backup->epoch = partition->resync_epoch = epoch;
    partition->account.is_backup = partition->outbox.is_muted = true;
    return backup;
}

void pskv_backup_free(pskv_backup *backup)
{
    if (!backup)
        return;
    pskv_partition *partition = backup->partition;
    partition->outbox.is_muted = false;
    partition->account.first_grant = partition->account.num_grants = 0;
    pskv_account_take_over(&partition->account);
    pskv_holding_take_over(partition);
    /* The traffic so far was counted at the former primary. */
    partition->pushed_bytes = partition->pulled_bytes = partition->repeats = 0;
    pskv_keys_forget_traffic(&partition->keys);
    partition->updates = partition->skipped = partition->deferrals = 0;
    pskv_buffer_unref(backup->copy);
    free(backup);
}

static bool replay_message(pskv_backup *backup, pskv_slice header, pskv_slice payload)
{
    pskv_buffer *own = pskv_memory_must_have(pskv_buffer_copy(header.data, header.size));
    pskv_message *message = pskv_message_new(0, pskv_slice_of(own), 1); /* a query may be held */
    pskv_message_add(message, pskv_slice_ref(payload));
    pskv_data data;
    bool is_sound =
        pskv_data_decode(message, &data) && pskv_partition_hears(backup->partition, &data.sender);
    if (is_sound && data.type == PSKV_REQUESTS)
        pskv_partition_take_batch(backup->partition, &data, false);
    else if (is_sound && data.type == PSKV_CHECKPOINT_OP)
        pskv_checkpoint_service_take(backup->checkpoints, &data);
    pskv_data_clear(&data);
    pskv_message_free(message);
    return is_sound;
}

static bool replay_copy(pskv_backup *backup, pskv_entry_kind kind)
{
    if (!backup->copy || backup->copy_bytes != backup->copy->size)
        return false;
    pskv_codec codec;
    pskv_codec_read(&codec, pskv_slice_of(backup->copy));
    bool has_more = false;
    pskv_chunk *chunk = NULL;
    if (kind == PSKV_ENTRY_WORKERS)
        pskv_partition_code_workers(&codec, backup->partition);
    else
        chunk = pskv_partition_code_chunk(&codec, backup->partition, NULL, NULL, &has_more);
    if (chunk && !has_more)
        chunk->copied_in = backup->epoch;
    pskv_buffer_unref(backup->copy);
    backup->copy = NULL;
    backup->copy_bytes = 0;
    return pskv_codec_done(&codec);
}

static bool replay(pskv_backup *backup, const pskv_entry *entry, pskv_slice payload)
{
    pskv_partition *partition = backup->partition;
    switch (entry->kind) {
    case PSKV_ENTRY_GRANT:
        pskv_account_add_grant(&partition->account,
                               (pskv_grant){entry->key, entry->chunk, entry->value});
        return true;
    case PSKV_ENTRY_PART:
        backup->copy_bytes += entry->bytes.size;
        return pskv_gather_add_part(&backup->copy, backup->copy_bytes - entry->bytes.size,
                                    entry->value, entry->bytes);
    case PSKV_ENTRY_MESSAGE:
        return replay_message(backup, entry->bytes, payload);
    case PSKV_ENTRY_LOADS:
        pskv_load_all(partition, payload, &(uint64_t){0}, NULL);
        return true;
    case PSKV_ENTRY_ROSTER:
        if (entry->bytes.size != partition->config->num_workers * sizeof(pskv_standing))
            return false;
        pskv_checkpoint_service_take_roster(backup->checkpoints,
                                            (pskv_roster){entry->value, entry->key}, entry->bytes);
        pskv_partition_take_roster(partition, (pskv_roster){entry->value, entry->key},
                                   entry->bytes);
        return true;
    case PSKV_ENTRY_DEFER:
    case PSKV_ENTRY_SUM:
        return pskv_holding_follow(
            partition, (pskv_decision){entry->kind == PSKV_ENTRY_SUM ? PSKV_DECIDED_TO_SUM
                                                                     : PSKV_DECIDED_TO_DEFER,
                                       entry->key, entry->chunk, (uint32_t)entry->value});
    case PSKV_ENTRY_WHOLE:
        partition->resync_epoch = 0;
        pskv_served_add(partition);
        return true;
    default:
        return replay_copy(backup, entry->kind);
    }
}

void pskv_backup_take(pskv_backup *backup, const pskv_data *log)
{
    pskv_partition *partition = backup->partition;
    backup->owes_acknowledgement |= log->number <= backup->replayed + 1;
    if (log->number != backup->replayed + 1 || backup->has_declined)
        return;
    bool is_filling = partition->resync_epoch;
    pskv_codec codec;
    pskv_codec_read(&codec, log->entries);
    while (!pskv_codec_done(&codec) && partition->failure.status == PSKV_OK) {
        pskv_entry entry = {0};
        pskv_codec_entry(&codec, &entry);
        pskv_slice payload = pskv_codec_done(&codec) ? log->payload : (pskv_slice){0};
        if ((codec.failed || !replay(backup, &entry, payload)) &&
            partition->failure.status == PSKV_OK)
            pskv_fail(&partition->failure, PSKV_ERR_REFUSED,
                      "cannot follow the primary of partition %u: it has no memory for the copy, "
                      "or the two run different builds of pskv",
                      partition->keys.partition);
        if (entry.kind != PSKV_ENTRY_GRANT)
            partition->account.first_grant = partition->account.num_grants = 0;
    }
    /* Its view only insures a save against the primary's death, so it holds nobody up. */
    if (pskv_checkpoint_service_is_short(backup->checkpoints))
        pskv_saving_end(&backup->checkpoints->saving, false);
    const pskv_budget *budget = &partition->config->budget;
    /* A load that is too large gives its room back. */
    backup->has_declined = is_filling && !partition->account.restoring &&
                           pskv_budget_key_bytes(budget) > budget->limit_bytes;
    backup->replayed += partition->failure.status == PSKV_OK;
}

pskv_message *pskv_backup_flush(pskv_backup *backup, uint64_t peer)
{
    if (!backup->owes_acknowledgement)
        return NULL;
    backup->owes_acknowledgement = false;
    pskv_data data = {.type = PSKV_LOGGED,
                      .sender = {backup->partition->config->job_id, 0, backup->epoch},
                      .partition = backup->partition->keys.partition,
                      .number = backup->has_declined ? PSKV_LOG_DECLINED : backup->replayed};
    return pskv_data_encode(&data, peer, 0);
}
