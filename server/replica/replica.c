#include "server/replica/replica.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "server/partition/holding.h"

#define LONG_TURN_BYTES ((uint64_t)1 << 20)
/* Room for views may come free in another partition, which cannot say so. */
#define LOOK_AGAIN_US (2 * PSKV_MS)

static pskv_event *pop(pskv_events *events)
{
    pskv_event *event = STAILQ_FIRST(events);
    if (event)
        STAILQ_REMOVE_HEAD(events, link);
    return event;
}

static void free_event(pskv_event *event)
{
    pskv_data_clear(&event->data);
    free(event);
}

void pskv_events_clear(pskv_events *events)
{
    for (pskv_event *event; (event = pop(events));)
        free_event(event);
}

void pskv_replica_init(pskv_replica *replica, pskv_partition_config *config, uint32_t partition,
                       uint32_t backup_epoch, uint64_t patience_us)
{
    *replica = (pskv_replica){pskv_partition_new(config, partition), .patience_us = patience_us,
                              .serving.partition = partition};
    replica->checkpoints.partition = replica->partition;
    STAILQ_INIT(&replica->for_workers);
    STAILQ_INIT(&replica->for_observers);
    STAILQ_INIT(&replica->messages);
    if (backup_epoch)
        replica->backup = pskv_backup_new(&replica->checkpoints, backup_epoch);
}

void pskv_replica_clear(pskv_replica *replica)
{
    pskv_primary_free(replica->primary);
    pskv_backup_free(replica->backup);
    pskv_checkpoint_service_clear(&replica->checkpoints);
    pskv_partition_free(replica->partition);
    pskv_events_clear(&replica->for_workers);
    pskv_events_clear(&replica->for_observers);
    pskv_messages_clear(&replica->messages);
}

static void lead(pskv_replica *replica, const pskv_event *event)
{
    pskv_partition *partition = replica->partition;
    if (partition->resync_epoch ||
        (event->epoch > 1 && !replica->backup && !replica->serving.epoch)) {
        pskv_fail(&partition->failure, PSKV_ERR_JOB_FAILED,
                  "was to take over partition %u, of which it has no whole copy",
                  replica->serving.partition);
        return;
    }
    pskv_backup_free(replica->backup);
    replica->backup = NULL;
    pskv_primary_free(replica->primary);
    replica->primary =
        event->has_backup ? pskv_primary_new(partition, event->epoch, replica->patience_us) : NULL;
    replica->serving.epoch = event->epoch;
    replica->caught_up_at = 0;
}

static void take_from_worker(pskv_replica *replica, pskv_data *data)
{
    if (!pskv_partition_hears(replica->partition, &data->sender))
        return;
    /* The backup is to get the bytes as they came, so no answer may overwrite them. */
    if (data->type == PSKV_REQUESTS)
        pskv_partition_take_batch(replica->partition, data, !replica->primary);
    else if (!pskv_checkpoint_service_take(&replica->checkpoints, data))
        return;
    if (!replica->primary)
        return;
    pskv_message *message = pskv_data_encode(data, 0, 0);
    pskv_primary_log(replica->primary, (pskv_entry){PSKV_ENTRY_MESSAGE, .bytes = message->header},
                     data->payload);
    pskv_message_free(message);
}

static void take_data(pskv_replica *replica, pskv_data *data)
{
    if (data->type == PSKV_LOG) {
        pskv_backup_take(replica->backup, data);
    } else if (data->type == PSKV_LOGGED) {
        if (replica->primary)
            pskv_primary_acknowledged(replica->primary, data->number);
    } else if (data->sender.rank < replica->partition->config->num_workers) {
        take_from_worker(replica, data);
    } else {
        pskv_partition_observe(replica->partition, data);
        /* A served checkpoint is the same on every copy. */
        if (replica->primary && !replica->partition->config->serves)
            pskv_primary_confirm(replica->primary);
    }
}

static void take_roster(pskv_replica *replica, const pskv_event *event)
{
    pskv_checkpoint_service_take_roster(&replica->checkpoints, event->roster, event->data.payload);
    pskv_partition_take_roster(replica->partition, event->roster, event->data.payload);
    if (replica->primary)
        pskv_primary_log(replica->primary,
                         (pskv_entry){PSKV_ENTRY_ROSTER, event->roster.first_generation,
                                      .value = event->roster.number, .bytes = event->data.payload},
                         (pskv_slice){0});
}

static void go_on_after_disk(pskv_replica *replica)
{
    pskv_slice loads = pskv_checkpoint_service_go_on(&replica->checkpoints);
    if (loads.size > 0 && replica->primary)
        pskv_primary_log(replica->primary, (pskv_entry){.kind = PSKV_ENTRY_LOADS}, loads);
    pskv_slice_drop(&loads);
}

static void take_event(pskv_replica *replica, pskv_event *event)
{
    if (event->kind == PSKV_EVENT_DATA)
        take_data(replica, &event->data);
    else if (event->kind == PSKV_EVENT_ROSTER)
        take_roster(replica, event);
    else if (event->kind == PSKV_EVENT_LEAD)
        lead(replica, event);
    else if (event->kind == PSKV_EVENT_DISK)
        go_on_after_disk(replica);
    else if (replica->primary)
        pskv_primary_link(replica->primary, event->is_up);
}

static bool is_outrun(const pskv_replica *replica)
{
    return replica->primary && pskv_primary_is_outrun(replica->primary);
}

static bool keeps_workers_waiting(const pskv_replica *replica)
{
    return is_outrun(replica) || pskv_checkpoint_service_is_short(&replica->checkpoints);
}

/* A save's operations wait for a copy, but must not wait for the save. So all that has waited for a
 * copy is then treated as if it had just come. */
static void release_after_copy(pskv_replica *replica, pskv_events *events)
{
    replica->has_waited_for_copy = false;
    STAILQ_CONCAT(&replica->for_workers, events);
    STAILQ_CONCAT(events, &replica->for_workers);
}

/* The next event that need not wait. Workers wait while the keys must stay as they are, and
 * observers while the keys are half restored. A save goes on, as that is what makes room, and so
 * do rosters, by which it learns of deaths. */
static pskv_event *next_event(pskv_replica *replica, pskv_events *events)
{
    const pskv_partition *partition = replica->partition;
    bool observers_wait = partition->account.restoring && !partition->config->serves;
    for (pskv_event *event;;) {
        /* Asked once, as other threads change the room for views. */
        bool outrun = is_outrun(replica);
        bool workers_wait = outrun || pskv_checkpoint_service_is_short(&replica->checkpoints);
        if (replica->has_waited_for_copy && !outrun)
            release_after_copy(replica, events);
        if ((!workers_wait && (event = pop(&replica->for_workers))) ||
            (!observers_wait && (event = pop(&replica->for_observers))) || !(event = pop(events)))
            return event;
        const pskv_data *data = &event->data;
        bool is_request = event->kind == PSKV_EVENT_DATA && data->type < PSKV_LOG;
        bool is_observers = is_request && data->sender.rank >= partition->config->num_workers;
        bool is_for_save = is_request && data->type != PSKV_REQUESTS && !outrun;
        if (is_observers ? !observers_wait : !workers_wait || is_for_save || !is_request)
            return event;
        replica->has_waited_for_copy |= outrun;
        STAILQ_INSERT_TAIL(is_observers ? &replica->for_observers : &replica->for_workers, event,
                           link);
    }
}

/* Files are read no faster than the backup takes what they hold. */
static void lend_work(pskv_replica *replica)
{
    const pskv_primary *primary = replica->primary;
    if (!primary || !replica->partition->account.restoring ||
        pskv_primary_is_safe(primary, pskv_primary_position(primary)))
        replica->for_disk = pskv_checkpoint_service_lend(&replica->checkpoints);
}

static void report(pskv_replica *replica)
{
    const pskv_primary *primary = replica->primary;
    uint64_t roster = replica->partition->attendance.roster.number;
    if (replica->caught_up_with != roster && pskv_partition_has_caught_up(replica->partition)) {
        replica->caught_up_with = roster;
        replica->caught_up_at = primary ? pskv_primary_position(primary) : 0;
    }
    if (!primary || pskv_primary_is_safe(primary, replica->caught_up_at))
        replica->serving.roster = replica->caught_up_with;
    replica->serving.backing = primary ? pskv_primary_backing(primary) : PSKV_BACKING_NONE;
}

void pskv_replica_run(pskv_replica *replica, pskv_events *events, uint64_t now_us,
                      uint64_t active_us)
{
    pskv_partition *partition = replica->partition;
    partition->now_us = now_us;
    pskv_spare_rounds_borrow(&partition->spare, &partition->config->spare);
    do {
        for (pskv_event *event; (event = next_event(replica, events)); free_event(event))
            if (partition->failure.status == PSKV_OK)
                take_event(replica, event);
        pskv_holding_review(partition, active_us);
        if (replica->primary) {
            pskv_primary_log_decisions(replica->primary);
            pskv_primary_resync(replica->primary);
        }
    } while (!STAILQ_EMPTY(&replica->for_workers) && !keeps_workers_waiting(replica));
    pskv_spare_rounds_pass_on(&partition->spare, &partition->config->spare);

    pskv_message *acknowledgement =
        replica->backup ? pskv_backup_flush(replica->backup, PSKV_TO_OTHER_COPY) : NULL;
    if (acknowledgement)
        STAILQ_INSERT_TAIL(&replica->messages, acknowledgement, link);
    if (replica->primary)
        pskv_primary_flush(replica->primary, &replica->messages);
    else
        pskv_outbox_flush(&partition->outbox, &replica->messages);
    if (!replica->backup)
        report(replica);
    lend_work(replica);
}

uint64_t pskv_replica_deadline(const pskv_replica *replica, uint64_t active_us)
{
    uint64_t holding_us = pskv_holding_deadline(replica->partition, active_us);
    uint64_t lost_us = replica->primary ? pskv_primary_deadline(replica->primary) : PSKV_NEVER;
    if (!STAILQ_EMPTY(&replica->for_workers) && !is_outrun(replica))
        holding_us = PSKV_MIN(holding_us, replica->partition->now_us + LOOK_AGAIN_US);
    return PSKV_MIN(holding_us, lost_us);
}

uint64_t pskv_replica_turn_bytes(const pskv_replica *replica, const pskv_events *events,
                                 uint64_t event_bytes)
{
    if ((replica->primary && replica->serving.backing == PSKV_BACKING_NONE) ||
        !STAILQ_EMPTY(&replica->for_workers))
        return LONG_TURN_BYTES;
    const pskv_event *first = STAILQ_FIRST(events);
    if (first && !STAILQ_NEXT(first, link) &&
        pskv_partition_would_only_hold(replica->partition, &first->data))
        return 0;
    return event_bytes + replica->partition->account.held_bytes;
}
