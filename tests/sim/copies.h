/* Looks at the servers' copies of the table of life.h between their turns. Each stays within
 * max_bytes, and a backup has what its primary had at the same place in the log, byte for byte. */
#pragma once

#include "server/replica/replica.h"
#include "tests/sim/life.h"

#define SIM_KEPT_DIGESTS 32

/* Start from zeroes. */
typedef struct sim_copies {
    struct sim_digest {
        uint32_t epoch;
        uint64_t position, hash;
    } of_primaries[SIM_PARTITIONS][SIM_KEPT_DIGESTS];
} sim_copies;

/* After a turn, whose messages are still in the replica. */
void sim_copies_check(sim_copies *copies, const sim_life *life, const pskv_replica *replica);
