#include "server/partition/served.h"

#include "server/partition/round.h"
#include "server/partition/view.h"

static pskv_pinned_keys *find(const pskv_partition *partition, uint32_t id)
{
    pskv_pinned_keys *view;
    LIST_FOREACH (view, &partition->served, link)
        if (view->id == id)
            break;
    return view;
}

void pskv_served_add(pskv_partition *partition)
{
    if (!partition->served_as || find(partition, partition->served_as))
        return;
    pskv_pinned_keys *view =
        pskv_pinned_keys_new(&partition->keys, partition->served_as, PSKV_NO_BASELINE);
    LIST_INSERT_HEAD(&partition->served, view, link);
}

static void let_go(pskv_pinned_keys *view)
{
    if (view)
        LIST_REMOVE(view, link);
    pskv_pinned_keys_free(view);
}

uint64_t pskv_served_trim(pskv_partition *partition, uint64_t most)
{
    const pskv_pinned_keys *before = find(partition, partition->served_as);
    uint64_t count = 0;
    for (size_t i = 0; before && i < before->num_entries; i++) {
        const pskv_chunk_view *view = before->entries[i].chunk;
        if (view->store->kind->views->trim)
            count += view->store->kind->views->trim(view, most);
    }
    return count;
}

/* `before` may be NULL. A chunk that it lacks is new in this load. */
static void revert_key(pskv_partition *partition, pskv_stored_key *key,
                       const pskv_pinned_keys *before)
{
    for (pskv_chunk *chunk = key->chunks; chunk < key->chunks + key->num_chunks; chunk++) {
        pskv_chunk_store *store = chunk->store;
        const pskv_chunk_view *view = pskv_pinned_keys_find(before, key, store->chunk);
        pskv_dropped_rows dropped = store->contents.dropped;
        if (!view)
            pskv_store_reset(store);
        else if (store->kind->views->revert(view) & PSKV_STORE_NO_MEMORY)
            pskv_partition_out_of_memory(partition, key);
        chunk->version = view ? view->counts.version : 0;
        pskv_dropped_rows_add(&key->inherited,
                              pskv_dropped_rows_minus(store->contents.dropped, dropped));
    }
    pskv_keys_note_change(&partition->keys, key, key->chunks->store);
}

void pskv_served_end_load(pskv_partition *partition, bool has_succeeded)
{
    pskv_pinned_keys *before = find(partition, partition->served_as);
    for (size_t id = 0; !has_succeeded && id < partition->keys.capacity; id++)
        if (partition->keys.by_id[id])
            revert_key(partition, partition->keys.by_id[id], before);
    /* A backup that is being filled has pinned its chunks only to take the load back. */
    if (!has_succeeded || partition->resync_epoch)
        let_go(before);
    if (has_succeeded)
        partition->served_as = partition->restored_in;
    if (!partition->resync_epoch)
        pskv_served_add(partition);
}

void pskv_served_keep(pskv_partition *partition, uint64_t first, pskv_slice ids)
{
    const pskv_id_layout layout = {sizeof(uint32_t), sizeof(uint32_t)};
    for (pskv_pinned_keys *view = LIST_FIRST(&partition->served), *next; view; view = next) {
        next = LIST_NEXT(view, link);
        bool stays = view->id >= first || view->id == partition->served_as;
        for (size_t i = 0; i < ids.size / layout.stride; i++)
            stays |= view->id == pskv_id_at(ids.data, layout, i);
        if (!stays)
            let_go(view);
    }
}

static pskv_store_result read_view(const pskv_chunk_view *view, const pskv_piece *piece,
                                   pskv_slice given, const pskv_query *query, pskv_slice *bytes)
{
    const pskv_store_kind *kind = view->store->kind;
    if (piece->flags == PSKV_PIECE_COMMAND && kind->views->run_command) {
        pskv_buffer *made = NULL;
        pskv_store_result result = kind->views->run_command(view, piece->detail, given, &made);
        *bytes = made ? pskv_slice_of(made) : (pskv_slice){0};
        return result;
    }
    if ((piece->flags & ~(PSKV_PIECE_PULL | PSKV_PIECE_PEEK)) ||
        !kind->accepts(view->store, PSKV_PIECE_PULL, piece->query_bytes))
        return PSKV_STORE_REFUSED;
    return piece->flags & PSKV_PIECE_PULL ? kind->views->read(view, query, bytes) : 0;
}

pskv_piece pskv_served_answer(pskv_partition *partition, const pskv_piece *piece, pskv_slice given,
                              const pskv_query *query, pskv_slice *bytes)
{
    pskv_piece answer = {piece->key, piece->chunk, piece->serial, .generation = piece->generation};
    const pskv_stored_key *key = pskv_keys_find(&partition->keys, piece->key);
    const pskv_pinned_keys *whole = find(partition, piece->generation);
    const pskv_chunk_view *view = pskv_pinned_keys_find(whole, key, piece->chunk);
    if (!view || view->store->kind->views->is_lost(view)) {
        answer.flags = PSKV_PIECE_REFUSED;
        answer.detail = whole && !view ? PSKV_NOT_IN_CHECKPOINT : PSKV_CHECKPOINT_IS_GONE;
        return answer;
    }
    pskv_store_result result = read_view(view, piece, given, query, bytes);
    if (result & PSKV_STORE_NO_MEMORY)
        pskv_partition_out_of_memory(partition, key);
    answer.flags = result & PSKV_STORE_REFUSED ? PSKV_PIECE_REFUSED : 0;
    answer.version = view->counts.version;
    return answer;
}
