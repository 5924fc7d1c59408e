#include "tests/sim/copies.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/stable_hash.h"
#include "server/table/chunk.h"
#include "tests/sim/actor.h"
#include "tests/unit/support/store_bytes.h"

static const pskv_chunk *find_chunk(const pskv_partition *partition)
{
    for (size_t id = 0; id < partition->keys.capacity; id++) {
        const pskv_stored_key *key = partition->keys.by_id[id];
        if (key && strcmp(key->spec.name, SIM_TABLE) == 0 && key->chunks->store->is_ready)
            return key->chunks;
    }
    return NULL;
}

/* Of all that a save would write, and of what has expired but is still there. */
static uint64_t digest_of(const pskv_chunk *chunk)
{
    if (!chunk)
        return 0;
    size_t size;
    uint8_t *bytes = store_bytes(((const table *)chunk->store)->rows, &size);
    uint64_t hash = pskv_mix(chunk->version + 1) + pskv_hash(bytes, size);
    free(bytes);
    return hash;
}

static void check_backup(const sim_copies *copies, const sim_life *life,
                         const pskv_replica *replica, const pskv_chunk *chunk)
{
    const pskv_message *acknowledgement = STAILQ_FIRST(&replica->messages);
    pskv_data data;
    if (replica->partition->resync_epoch) {
        life->script->facts->half_copies +=
            chunk && pskv_partition_lacks(replica->partition, chunk);
        return;
    }
    if (!acknowledgement || !pskv_data_decode(acknowledgement, &data))
        return;
    const struct sim_digest *digest =
        &copies->of_primaries[data.partition][data.number % SIM_KEPT_DIGESTS];
    if (digest->epoch == data.sender.incarnation && digest->position == data.number) {
        life->script->facts->compared_copies++;
        if (digest->hash != digest_of(chunk))
            sim_fail(life->script->seed,
                     "wrong result: the backup of partition %u differs from its primary after "
                     "message %" PRIu64 " of the log",
                     data.partition, data.number);
    }
    pskv_data_clear(&data);
}

void sim_copies_check(sim_copies *copies, const sim_life *life, const pskv_replica *replica)
{
    const pskv_chunk *chunk = find_chunk(replica->partition);
    const pskv_chunk_store *store = chunk ? chunk->store : NULL;
    if (store && life->options.max_bytes && !pskv_partition_lacks(replica->partition, chunk) &&
        store->contents.bytes > life->options.max_bytes / store->spec->num_chunks)
        sim_fail(life->script->seed, "wrong result: a chunk has more than its share of max_bytes");
    if (replica->backup) {
        check_backup(copies, life, replica, chunk);
    } else if (replica->primary) {
        uint64_t position = pskv_primary_position(replica->primary);
        copies->of_primaries[replica->serving.partition][position % SIM_KEPT_DIGESTS] =
            (struct sim_digest){replica->serving.epoch, position, digest_of(chunk)};
    }
}
