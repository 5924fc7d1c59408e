/* The workers' own tensors in a save or a read: the worker that does the work fetches or fills
 * those of each worker in small blocks, by way of the partitions. */
#pragma once

#include "tests/sim/actor.h"

#define SIM_OWN_BYTES 100

/* One worker's tensors for one collective. */
typedef struct sim_own {
    uint8_t bytes[SIM_OWN_BYTES];
    pskv_span spans[3];
} sim_own;

/* Lends them to a save, or empty to a read, that has just been made. */
void sim_own_lend(sim_own *own, pskv_call *call, pskv_collective kind, uint32_t rank,
                  uint32_t generation);
/* Whether a read has filled them. */
bool sim_own_is_filled(const sim_own *own, uint32_t rank, uint32_t generation);

typedef struct sim_courier sim_courier;

/* Takes over `gathered`, in which the workers that have lent tensors have an entry. */
sim_courier *sim_courier_new(const sim_script *script, uint32_t generation, pskv_client *client,
                             pskv_collective kind, pskv_buffer *gathered);
/* Accepts NULL. The client must have failed, unless the courier has finished. */
void sim_courier_free(sim_courier *courier);
/* Goes on until it must wait. Returns whether it has finished, or the store has failed. */
bool sim_courier_run(sim_courier *courier);
