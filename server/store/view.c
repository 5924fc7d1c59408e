#include "server/store/view.h"

#include <stdlib.h>

#include "common/base/memory.h"

pskv_chunk_view *pskv_chunk_view_new(pskv_chunk_store *store, uint64_t version, uint32_t baseline)
{
    pskv_chunk_view *view = pskv_memory_new(1, store->kind->views->struct_bytes);
    *view = (pskv_chunk_view){store, .baseline = baseline, .counts.version = version};
    LIST_INSERT_HEAD(&store->views, view, link);
    store->kind->views->pin(view);
    return view;
}

void pskv_chunk_view_free(pskv_chunk_view *view)
{
    LIST_REMOVE(view, link);
    view->store->kind->views->clear(view);
    free(view);
}
