#include "server/turns.h"

#include <stdlib.h>

#include "common/base/clock.h"

/* A piece costs about as much time as this many bytes do, and so does an id in a pull. */
#define BYTES_PER_ITEM 256

static void run_turn(pskv_work *work)
{
    pskv_copy *copy = ((pskv_task *)work)->copy;
    uint64_t placed = copy->replica.partition->placed_pieces;
    pskv_replica_run(&copy->replica, &copy->running, copy->now_us, copy->active_us);
    /* A worker wants all of a lookup's rows. Those that share a room are sent together. */
    work->can_linger = copy->replica.partition->placed_pieces > placed && !copy->replica.primary;
}

static void use_disk(pskv_work *work)
{
    pskv_op_work *own = ((pskv_task *)work)->copy->for_disk;
    own->use_disk(own);
}

void pskv_turns_init(pskv_turns *turns)
{
    TAILQ_INIT(&turns->copies);
    TAILQ_INIT(&turns->dropped);
}

pskv_copy *pskv_turns_add(pskv_turns *turns, pskv_partition_config *config, uint32_t partition,
                          uint32_t backup_epoch, uint64_t patience_us)
{
    pskv_copy *copy = pskv_memory_new(1, sizeof *copy);
    uint32_t thread = turns->num_made[backup_epoch == 0]++;
    copy->partition = partition;
    copy->turn = (pskv_task){{.run = run_turn}, .thread = thread, .copy = copy};
    copy->disk =
        (pskv_task){{.run = use_disk}, .thread = thread, .waits_for_disk = true, .copy = copy};
    STAILQ_INIT(&copy->queued);
    STAILQ_INIT(&copy->running);
    pskv_replica_init(&copy->replica, config, partition, backup_epoch, patience_us);
    TAILQ_INSERT_TAIL(&turns->copies, copy, link);
    return copy;
}

static void free_copy(struct pskv_copies *list, pskv_copy *copy)
{
    TAILQ_REMOVE(list, copy, link);
    pskv_replica_clear(&copy->replica);
    pskv_events_clear(&copy->queued);
    pskv_events_clear(&copy->running);
    free(copy);
}

void pskv_turns_clear(pskv_turns *turns)
{
    TAILQ_CONCAT(&turns->copies, &turns->dropped, link);
    for (pskv_copy *each = TAILQ_FIRST(&turns->copies), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        free_copy(&turns->copies, each);
    }
}

void pskv_turns_drop(pskv_turns *turns, pskv_copy *copy)
{
    copy->is_dropped = true;
    TAILQ_REMOVE(&turns->copies, copy, link);
    TAILQ_INSERT_TAIL(&turns->dropped, copy, link);
    if (!copy->is_running && !copy->uses_disk)
        free_copy(&turns->dropped, copy);
}

static uint64_t bytes_of(const pskv_data *data)
{
    uint64_t bytes = data->payload.size + data->entries.size + data->num_pieces * BYTES_PER_ITEM;
    if (data->type == PSKV_CHECKPOINT_OP) /* it may list or read all of the partition */
        return bytes + PSKV_MAX_PAYLOAD_BYTES;
    return bytes + data->queries.size / sizeof(uint64_t) * BYTES_PER_ITEM;
}

void pskv_turns_queue(pskv_copy *copy, pskv_event event)
{
    pskv_event *queued = pskv_memory_must_have(malloc(sizeof event));
    *queued = event;
    STAILQ_INSERT_TAIL(&copy->queued, queued, link);
    copy->queued_bytes += bytes_of(&event.data);
}

static uint64_t deadline_of(const pskv_turns *turns, const pskv_copy *copy)
{
    return copy->has_deadline && !copy->is_running
               ? pskv_replica_deadline(&copy->replica, turns->active_us)
               : PSKV_NEVER;
}

pskv_task *pskv_turns_next(pskv_turns *turns, uint64_t now_us)
{
    pskv_copy *copy;
    TAILQ_FOREACH (copy, &turns->copies, link) {
        if (copy->for_disk && !copy->uses_disk) {
            copy->uses_disk = true;
            return &copy->disk;
        }
        if (copy->is_running || (STAILQ_EMPTY(&copy->queued) && deadline_of(turns, copy) > now_us))
            continue;
        copy->is_running = true;
        copy->had_events = !STAILQ_EMPTY(&copy->queued);
        copy->turn.bytes =
            pskv_replica_turn_bytes(&copy->replica, &copy->queued, copy->queued_bytes);
        copy->queued_bytes = 0;
        STAILQ_CONCAT(&copy->running, &copy->queued);
        copy->now_us = now_us;
        copy->active_us = turns->active_us;
        return &copy->turn;
    }
    return NULL;
}

pskv_copy *pskv_turns_finish(pskv_turns *turns, pskv_task *task, uint64_t now_us)
{
    pskv_copy *copy = task->copy;
    *(task == &copy->turn ? &copy->is_running : &copy->uses_disk) = false;
    if (copy->is_dropped) {
        if (!copy->is_running && !copy->uses_disk)
            free_copy(&turns->dropped, copy);
        return NULL;
    }
    if (task == &copy->disk) {
        copy->for_disk = NULL;
        copy->queued_bytes += PSKV_MAX_PAYLOAD_BYTES;
        pskv_turns_queue(copy, (pskv_event){.kind = PSKV_EVENT_DISK});
        return NULL;
    }
    if (copy->replica.for_disk)
        copy->for_disk = copy->replica.for_disk;
    copy->replica.for_disk = NULL;
    if (copy->had_events)
        turns->active_us = now_us;
    copy->has_deadline = pskv_replica_deadline(&copy->replica, now_us) != PSKV_NEVER;
    return copy;
}

uint64_t pskv_turns_deadline(const pskv_turns *turns)
{
    uint64_t earliest_us = PSKV_NEVER;
    const pskv_copy *copy;
    TAILQ_FOREACH (copy, &turns->copies, link) {
        uint64_t due_us = deadline_of(turns, copy);
        earliest_us = PSKV_MIN(earliest_us, due_us);
    }
    return earliest_us;
}
