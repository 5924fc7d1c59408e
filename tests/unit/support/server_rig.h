/* The core of a server that is the primary of all partitions, and of one for their backups. The
 * link between the two, the workers and the time are in a test's hands. */
#pragma once

#include "common/base/clock.h"
#include "server/server.h"

#define RIG_JOB_ID 1
#define RIG_PARTITIONS 4 /* at most */
#define RIG_PEER ((UINT64_C(1) << 32) + 1)

typedef struct rig_server {
    pskv_server *core; /* or NULL */
    /* For looking at. Each is set by its partition's first turn. */
    pskv_partition *partitions[RIG_PARTITIONS];
    const pskv_budget *budget;
} rig_server;

typedef struct server_rig {
    rig_server primary, backup;
    pskv_server_config config;
    uint64_t now_us;
    uint32_t epoch;
    pskv_messages log, answers;           /* that the primary has sent; the caller may take them */
    pskv_backing backing[RIG_PARTITIONS]; /* as the primary says */
} server_rig;

/* The primary serves, with no backup yet. `config` needs only the workers and the memory. */
void rig_open(server_rig *rig, pskv_server_config config);
void rig_close(server_rig *rig);
void rig_assign_backup(server_rig *rig);
bool rig_is_whole(const server_rig *rig);
/* The backup becomes the primary, with none of its own. */
void rig_fail_over(server_rig *rig);

/* Each of these takes over `message`, which may be NULL, and runs the tasks that are due. */
void rig_to_primary(server_rig *rig, pskv_message *message);
/* Its acknowledgements reach the primary at once. */
void rig_to_backup(server_rig *rig, pskv_message *message);
/* Carries the log until there is no more. */
void rig_follow(server_rig *rig);
/* Borrows a standing for each worker. */
void rig_roster(server_rig *rig, pskv_roster roster, const pskv_standing *standings);

/* A sync key of float32 in one chunk, in partition 0. For a table, `count` is that of a row. */
pskv_key_spec rig_key(uint32_t id, uint64_t count, bool is_table);
/* A message with one request, which has a copy of `piece.bytes` bytes that is its own reply buffer.
 * The spec is sent only with an init, and the optimizer may be NULL. */
pskv_message *rig_request(const server_rig *rig, uint32_t rank, const pskv_key_spec *spec,
                          pskv_piece piece, const void *bytes, const pskv_optimizer *optimizer);
/* Takes the next message of `answers`. The caller clears `data`. */
bool rig_next_answers(server_rig *rig, pskv_data *data);
