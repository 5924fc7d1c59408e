#include "server/store/copying.h"

/* A store is outrun when it has given each of its rows and candidates this often, on average. */
#define MOST_PASSES 3

bool pskv_copying_step(pskv_copying *self, pskv_chunk_store *store, pskv_codec *codec)
{
    const pskv_view_kind *kind = store->kind->views;
    if (self->view && kind->is_lost(self->view))
        pskv_copying_pause(self);
    bool is_current = !self->view;
    if (is_current)
        self->view = pskv_chunk_view_new(store, 0,
                                         self->has_begun ? PSKV_FILLING_BACKUP : PSKV_EMPTY_BACKUP);
    self->has_begun = true;
    if (kind->copy(self->view, codec))
        return true;
    pskv_copying_pause(self);
    if (is_current)
        *self = (pskv_copying){0};
    return !is_current;
}

void pskv_copying_pause(pskv_copying *self)
{
    if (!self->view)
        return;
    const pskv_extent *extent = &self->view->extents[PSKV_CHANGED];
    const pskv_contents *contents = &self->view->store->contents;
    self->given += extent->units + extent->candidates;
    self->is_outrun = self->given >= MOST_PASSES * (contents->rows + contents->candidates);
    pskv_chunk_view_free(self->view);
    self->view = NULL;
}
