/* A partition's part of a checkpoint: a safetensors file that is made from a view as it is read,
 * from its first byte to its last. Its bytes depend only on what the view has. */
#pragma once

#include "server/partition/view.h"

typedef struct pskv_checkpoint_part pskv_checkpoint_part;

/* About how many bytes a part would have. */
uint64_t pskv_part_estimate(const pskv_pinned_keys *view, pskv_selection selection);

/* Borrows the view. If it `is_last`, the view keeps nothing that the part has no more use for. */
pskv_checkpoint_part *pskv_part_new(const pskv_pinned_keys *view, pskv_selection selection,
                                    bool is_last);
/* Accepts NULL. */
void pskv_part_free(pskv_checkpoint_part *part);

/* Takes a short step towards knowing the part's size. Returns that, or 0 if more steps are due. */
uint64_t pskv_part_measure(pskv_checkpoint_part *part);
/* Of a part that is measured: sets `*block` to about `size` of its next bytes, or to none at its
 * end. It is the caller's. False if memory was refused, now or for the view. */
bool pskv_part_next(pskv_checkpoint_part *part, size_t size, pskv_slice *block);
