#include "server/partition/served.h"

#include "server/partition/round.h"
#include "server/partition/view.h"

static const pskv_pinned_keys *find(const pskv_partition *partition, uint32_t id)
{
    const pskv_pinned_keys *view;
    LIST_FOREACH (view, &partition->served, link)
        if (view->id == id)
            break;
    return view;
}

void pskv_served_add(pskv_partition *partition)
{
    if (!partition->is_servable || partition->resync_epoch ||
        find(partition, partition->restored_in))
        return;
    pskv_pinned_keys *view =
        pskv_pinned_keys_new(&partition->keys, partition->restored_in, PSKV_NO_BASELINE);
    LIST_INSERT_HEAD(&partition->served, view, link);
}

void pskv_served_keep(pskv_partition *partition, uint64_t first, pskv_slice ids)
{
    const pskv_id_layout layout = {sizeof(uint32_t), sizeof(uint32_t)};
    for (pskv_pinned_keys *view = LIST_FIRST(&partition->served), *next; view; view = next) {
        next = LIST_NEXT(view, link);
        bool stays = view->id >= first;
        for (size_t i = 0; i < ids.size / layout.stride; i++)
            stays |= view->id == pskv_id_at(ids.data, layout, i);
        if (stays)
            continue;
        LIST_REMOVE(view, link);
        pskv_pinned_keys_free(view);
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
    const pskv_chunk_view *view = whole ? pskv_pinned_keys_find(whole, key, piece->chunk) : NULL;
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
