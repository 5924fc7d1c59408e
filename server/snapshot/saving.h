/* A partition's side of a save: its view, from the instant to the end, and the parts made of it. */
#pragma once

#include "server/snapshot/checkpoint_part.h"
#include "server/snapshot/work.h"

/* The save that one of the stores' baselines stands for. */
typedef struct pskv_last_save {
    uint64_t directory, id;
    uint64_t used_at; /* the number of pins by then */
} pskv_last_save;

/* Start from zeroes. */
typedef struct pskv_saving {
    pskv_pinned_keys *view; /* or NULL */
    bool is_spent;          /* its last part has been read, so it keeps nothing more */
    uint32_t baseline;
    pskv_last_save last_saves[PSKV_BASELINES];
    uint64_t num_pins;
    /* The part that is being read. */
    pskv_checkpoint_part *part;
    uint32_t flags;
    uint64_t offset;
} pskv_saving;

/* These take the operations of their names. Any work of the last must have been given up. */
void pskv_saving_pin(pskv_saving *self, const pskv_keys *keys, const pskv_checkpoint_op *op,
                     pskv_op_answer *answer);
void pskv_saving_describe(const pskv_saving *self, const pskv_checkpoint_op *op,
                          pskv_op_answer *answer);
/* The result borrows the saving, and is the caller's. With no `uses_files`, it writes nothing. */
pskv_op_work *pskv_saving_write(pskv_saving *self, const pskv_checkpoint_op *op, pskv_slice path,
                                bool uses_files);
pskv_op_work *pskv_saving_read(pskv_saving *self, const pskv_checkpoint_op *op);
/* Lets go of the view, if there is one. */
void pskv_saving_end(pskv_saving *self, bool has_succeeded);
