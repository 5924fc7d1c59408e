#include "server/partition/view.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"

pskv_pinned_keys *pskv_pinned_keys_new(const pskv_keys *keys, uint64_t id, uint32_t baseline)
{
    pskv_pinned_keys *view = pskv_memory_new(1, sizeof *view);
    view->id = id;
    view->first_entries = pskv_memory_new(keys->capacity + 1, sizeof *view->first_entries);
    for (size_t capacity = 0; view->num_ids < keys->capacity;) {
        const pskv_stored_key *key = keys->by_id[view->num_ids];
        for (uint32_t i = 0; key && !key->spec.unsaved && i < key->num_chunks; i++) {
            const pskv_chunk *chunk = &key->chunks[i];
            if (!chunk->store->is_ready)
                continue;
            view->entries = pskv_memory_grow(view->entries, &capacity, view->num_entries + 1,
                                             sizeof *view->entries);
            view->entries[view->num_entries++] =
                (pskv_view_entry){pskv_chunk_view_new(chunk->store, chunk->version, baseline),
                                  pskv_slice_ref(chunk->optimizer)};
        }
        view->first_entries[++view->num_ids] = (uint32_t)view->num_entries;
    }
    return view;
}

void pskv_pinned_keys_free(pskv_pinned_keys *view)
{
    if (!view)
        return;
    for (size_t i = 0; i < view->num_entries; i++) {
        pskv_chunk_view_free(view->entries[i].chunk);
        pskv_slice_drop(&view->entries[i].optimizer);
    }
    free(view->entries);
    free(view->first_entries);
    free(view);
}

const pskv_chunk_view *pskv_pinned_keys_find(const pskv_pinned_keys *view,
                                             const pskv_stored_key *key, uint32_t chunk)
{
    if (!view || !key || key->spec.id >= view->num_ids)
        return NULL;
    size_t index = view->first_entries[key->spec.id] + (size_t)chunk / key->spec.spread;
    const pskv_chunk_view *found =
        index < view->first_entries[key->spec.id + 1] ? view->entries[index].chunk : NULL;
    return found && found->store->chunk == chunk ? found : NULL;
}

pskv_saved_key pskv_pinned_keys_describe(const pskv_view_entry *entry)
{
    const pskv_chunk_view *view = entry->chunk;
    pskv_saved_key saved = {*view->store->spec, view->counts.version, PSKV_OPTIMIZER_INIT,
                            view->counts.steps, .arrays = view->arrays};
    if (entry->optimizer.data)
        saved.spec.optimizer = *(const pskv_optimizer *)entry->optimizer.data;
    /* A chunk that was restored, or whose last round was skipped, may know only the last rule. */
    if (view->last || saved.spec.optimizer.rule == view->counts.rule)
        saved.last = view->last ? *view->last : saved.spec.optimizer;
    else
        pskv_optimizer_defaults((pskv_rule)view->counts.rule, &saved.last, NULL);
    return saved;
}
