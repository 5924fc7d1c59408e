#include "server/partition/parked.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/partition/round.h"

typedef struct pskv_parked {
    LIST_ENTRY(pskv_parked) link, chunk_link;
    pskv_stored_key *key;
    pskv_chunk *chunk;
    pskv_sender sender;
    uint64_t version, until_us;
    uint32_t serial;
    uint16_t restore;
    bool pulls;
} pskv_parked;

static void forget(pskv_parked *request)
{
    LIST_REMOVE(request, link);
    LIST_REMOVE(request, chunk_link);
    free(request);
}

static bool is_due(const pskv_partition *partition, const pskv_parked *request)
{
    return request->chunk->version >= request->version || partition->now_us >= request->until_us ||
           request->restore != (uint16_t)partition->restored_in;
}

/* The answer only refers to the value. An update that comes before it is sent writes a new one. */
static void answer(pskv_partition *partition, pskv_parked *request)
{
    pskv_chunk_store *store = request->chunk->store;
    pskv_slice read = {0};
    if (request->pulls && store->kind->read(store, &(pskv_query){0}, &read))
        pskv_partition_out_of_memory(partition, request->key);
    pskv_piece piece = {request->key->spec.id, store->chunk, request->serial,
                        partition->restored_in, .version = request->chunk->version};
    pskv_outbox_answer(&partition->outbox, request->sender.rank, request->sender.incarnation, piece,
                       read);
    pskv_slice_drop(&read);
    forget(request);
}

bool pskv_parked_supersede(pskv_chunk *chunk, const pskv_sender *sender, const pskv_piece *piece)
{
    pskv_parked *own = LIST_FIRST(&chunk->parked);
    while (own && own->sender.rank != sender->rank)
        own = LIST_NEXT(own, chunk_link);
    if (!own)
        return true;
    bool is_older = sender->incarnation == own->sender.incarnation
                        ? (int32_t)(piece->serial - own->serial) < 0
                        : sender->incarnation < own->sender.incarnation;
    if (!is_older)
        forget(own);
    return !is_older;
}

bool pskv_parked_keep(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                      const pskv_sender *sender, const pskv_piece *piece)
{
    pskv_parked request = {
        .key = key,
        .chunk = chunk,
        .sender = *sender,
        .version = piece->version,
        .until_us = partition->now_us + PSKV_MIN(piece->wait_us, PSKV_LONGEST_PARKED_US),
        .serial = piece->serial,
        .restore = piece->detail,
        .pulls = piece->flags & PSKV_PIECE_PULL,
    };
    if (is_due(partition, &request))
        return false;
    pskv_parked *kept = pskv_memory_new(1, sizeof *kept);
    *kept = request;
    partition->parked_due_us = PSKV_MIN(pskv_parked_deadline(partition), kept->until_us);
    LIST_INSERT_HEAD(&partition->parked, kept, link);
    LIST_INSERT_HEAD(&chunk->parked, kept, chunk_link);
    return true;
}

void pskv_parked_wake(pskv_partition *partition, pskv_chunk *chunk)
{
    for (pskv_parked *each = LIST_FIRST(&chunk->parked), *next; each; each = next) {
        next = LIST_NEXT(each, chunk_link);
        if (!partition->account.restoring && is_due(partition, each))
            answer(partition, each);
    }
}

void pskv_parked_review(pskv_partition *partition)
{
    if (partition->account.restoring || (partition->parked_restored_in == partition->restored_in &&
                                         partition->now_us < pskv_parked_deadline(partition)))
        return;
    partition->parked_restored_in = partition->restored_in;
    partition->parked_due_us = PSKV_NEVER;
    for (pskv_parked *each = LIST_FIRST(&partition->parked), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (is_due(partition, each))
            answer(partition, each);
        else
            partition->parked_due_us = PSKV_MIN(partition->parked_due_us, each->until_us);
    }
}

uint64_t pskv_parked_deadline(const pskv_partition *partition)
{
    return LIST_EMPTY(&partition->parked) || partition->account.restoring
               ? PSKV_NEVER
               : partition->parked_due_us;
}

void pskv_parked_free_all(pskv_partition *partition)
{
    for (pskv_parked *each = LIST_FIRST(&partition->parked), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        forget(each);
    }
}
