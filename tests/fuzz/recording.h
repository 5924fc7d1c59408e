/* A small job, recorded on the one-process store, so that it follows the protocol as that changes.
 */
#pragma once

#include "scheduler/scheduler.h"
#include "server/partition/partition.h"

#define FUZZ_FOR_PARTITION 0 /* in place of a peer of the scheduler */

typedef struct fuzz_recording {
    pskv_settings settings;
    pskv_partition_config config;
    pskv_message *messages[256]; /* that the scheduler and the partition received */
    size_t count;
    pskv_partition *newest; /* that anyone has made, then or since */
} fuzz_recording;

/* Only the first call runs the job. */
const fuzz_recording *fuzz_record_job(void);
/* A copy of a message. One for the partition can be from another rank than 0. */
pskv_message *fuzz_recorded(size_t number, uint32_t rank);
