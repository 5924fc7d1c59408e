#include "server/snapshot/checkpoint_service.h"

#include <string.h>

#include "common/base/error.h"
#include "server/partition/round.h"
#include "server/snapshot/load.h"

static pskv_message *encode_for(const pskv_partition *partition, uint32_t rank, pskv_data data)
{
    uint32_t incarnation = partition->attendance.workers[rank].standing.incarnation;
    data.sender = (pskv_sender){partition->config->job_id, rank, incarnation};
    data.partition = partition->keys.partition;
    return pskv_data_encode(&data, rank, 0);
}

/* Takes over `bytes`, which may be NULL. A failure is sent as its message. */
static void answer(pskv_checkpoint_service *service, const pskv_error *outcome,
                   pskv_checkpoint_op result, pskv_buffer *bytes)
{
    pskv_partition *partition = service->partition;
    if (outcome->status != PSKV_OK) {
        pskv_buffer_unref(bytes);
        bytes = pskv_buffer_small(strlen(outcome->message) + 1);
        memcpy(bytes->data, outcome->message, bytes->size);
    }
    result.status = outcome->status;
    service->answer =
        encode_for(partition, service->rank,
                   (pskv_data){
                       .type = PSKV_CHECKPOINT_DONE,
                       .number = partition->attendance.workers[service->rank].last_checkpoint_op,
                       .checkpoint_op = result,
                       .payload = bytes ? pskv_slice_of(bytes) : (pskv_slice){0},
                   });
    pskv_buffer_unref(bytes);
    pskv_outbox_add(&partition->outbox, pskv_message_joined(service->answer));
}

void pskv_checkpoint_service_write(pskv_checkpoint_service *service)
{
    service->outcome = (pskv_error){0};
    pskv_part_write(service->part, service->draft.text, &service->digest, &service->outcome);
}

void pskv_checkpoint_service_finish_writing(pskv_checkpoint_service *service)
{
    service->is_writing = false;
    answer(service, &service->outcome, (pskv_checkpoint_op){.size = service->digest.bytes},
           pskv_buffer_copy(service->digest.sha256, sizeof service->digest.sha256));
}

static pskv_buffer *read_part(const pskv_checkpoint_part *part, const pskv_checkpoint_op *op,
                              pskv_error *error)
{
    uint64_t total = pskv_part_bytes(part);
    bool within =
        op->offset <= total && op->size <= PSKV_MIN(total - op->offset, PSKV_MAX_PAYLOAD_BYTES);
    pskv_buffer *bytes = within ? pskv_buffer_new(op->size) : NULL;
    if (bytes)
        pskv_part_read(part, op->offset, op->size, bytes->data);
    else
        pskv_fail(error, PSKV_ERR_MEMORY, "it cannot read that much of its part");
    return bytes;
}

static void run(pskv_checkpoint_service *service, const pskv_checkpoint_op *op, pskv_slice payload)
{
    pskv_partition *partition = service->partition;
    pskv_error outcome = {0};
    pskv_checkpoint_op result = {0};
    pskv_buffer *bytes = NULL;
    bool reads = op->verb != PSKV_OP_LOAD && op->verb != PSKV_OP_END;
    if (!reads || service->part_made_at != partition->num_applied)
        pskv_checkpoint_service_drop_part(service);
    if (reads && !service->part)
        service->part = pskv_part_new(&partition->keys);
    service->part_made_at = partition->num_applied;
    if (op->verb == PSKV_OP_WRITE) {
        service->draft = (pskv_path){""};
        if (payload.size > 0)
            memcpy(service->draft.text, payload.data,
                   PSKV_MIN(payload.size, sizeof service->draft.text - 1));
        service->is_writing = service->must_write = true;
        return;
    }
    if (op->verb == PSKV_OP_MEASURE) {
        result.offset = pskv_part_header_bytes(service->part);
        result.size = pskv_part_bytes(service->part);
    } else if (op->verb == PSKV_OP_READ) {
        bytes = read_part(service->part, op, &outcome);
    } else if (op->verb == PSKV_OP_LOAD) {
        pskv_load_all(partition, payload, &result.size, &outcome);
    }
    answer(service, &outcome, result, bytes);
}

/* Blocks of the workers' own tensors. Workers have no links to each other, so a partition passes
 * them on. It keeps nothing: the one who asks repeats an operation that gets no answer. */
static void pass_on(pskv_partition *partition, const pskv_data *data)
{
    pskv_data passed = *data;
    uint32_t to = data->checkpoint_op.rank;
    pskv_standing standing = {0};
    if (to < partition->config->num_workers)
        standing = partition->attendance.workers[to].standing;
    if (standing.incarnation > 0 && standing.first_generation <= data->generation) {
        passed.checkpoint_op.rank = data->sender.rank;
    } else if (data->type == PSKV_CHECKPOINT_OP) {
        to = data->sender.rank;
        passed.type = PSKV_CHECKPOINT_DONE;
        passed.checkpoint_op.status = PSKV_ERR_NO_KEY;
        passed.payload = (pskv_slice){0};
    } else {
        return;
    }
    pskv_outbox_add(&partition->outbox, encode_for(partition, to, passed));
}

/* A checkpoint has nothing that has expired. */
static void drop_expired(pskv_partition *partition)
{
    for (size_t id = 0; id < partition->keys.capacity; id++) {
        pskv_stored_key *key = partition->keys.by_id[id];
        pskv_chunk_store *store = key && key->spec.ttl ? key->chunks->store : NULL;
        if (!store || !store->is_ready || pskv_partition_lacks(partition, key->chunks))
            continue;
        if (store->kind->drop_expired(store) & PSKV_STORE_NO_MEMORY)
            pskv_partition_out_of_memory(partition, key);
        pskv_keys_note_change(&partition->keys, key, store);
    }
}

bool pskv_checkpoint_service_take(pskv_checkpoint_service *service, const pskv_data *data)
{
    pskv_partition *partition = service->partition;
    pskv_roster *roster = &partition->attendance.roster;
    uint64_t *last = &partition->attendance.workers[data->sender.rank].last_checkpoint_op;
    if (pskv_checkpoint_op_is_for_worker(&data->checkpoint_op)) {
        pass_on(partition, data);
        return false;
    }
    if (data->number == *last && service->rank == data->sender.rank && service->answer) {
        pskv_outbox_add(&partition->outbox, pskv_message_joined(service->answer));
        return false;
    }
    /* The last one runs again where only the former primary had its answer. */
    if (data->type != PSKV_CHECKPOINT_OP || data->number < *last ||
        data->generation + 1 < roster->first_generation)
        return false;
    pskv_message_free(service->answer);
    service->answer = NULL;
    *last = data->number;
    service->rank = data->sender.rank;
    roster->first_generation = PSKV_MAX(roster->first_generation, data->generation + 1);
    partition->account.restoring = data->checkpoint_op.verb == PSKV_OP_LOAD;
    if (partition->account.restoring)
        partition->restored_in = data->generation + 1;
    if (data->checkpoint_op.verb <= PSKV_OP_MEASURE)
        drop_expired(partition);
    if (partition->account.restoring || !partition->account.is_backup)
        run(service, &data->checkpoint_op, data->payload);
    return true;
}

void pskv_checkpoint_service_drop_part(pskv_checkpoint_service *service)
{
    pskv_part_free(service->part);
    service->part = NULL;
}

void pskv_checkpoint_service_clear(pskv_checkpoint_service *service)
{
    pskv_checkpoint_service_drop_part(service);
    pskv_message_free(service->answer);
}
