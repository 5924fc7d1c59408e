/* A small job, recorded on the one-process store, so that it follows the protocol as that changes.
 */
#pragma once

#include "scheduler/scheduler.h"
#include "server/server.h"

#define FUZZ_FOR_SERVER 0 /* in place of a peer of the scheduler */

typedef struct fuzz_recording {
    pskv_settings settings;
    pskv_server_config config;
    pskv_message *messages[256]; /* that the scheduler and the server received */
    size_t count;
} fuzz_recording;

/* Only the first call runs the job. */
const fuzz_recording *fuzz_record_job(void);
/* A copy of a message. One for the server can be from another rank than 0. */
pskv_message *fuzz_recorded(size_t number, uint32_t rank);
/* What only announces the pushes of a message, which is borrowed; or NULL if it has none. */
pskv_message *fuzz_announced(const pskv_message *message);
