/* Two servers' cores that hold the only partition, with the link between them in a test's hands. */
#pragma once

#include "server/server.h"

typedef struct replica_rig {
    pskv_server *primary, *backup;
    uint64_t now_us;
    pskv_messages log, answers; /* that the primary has sent; the caller may take them */
    bool is_whole;              /* as the primary says of the backup */
} replica_rig;

/* The primary serves, with no backup yet. */
void rig_open(replica_rig *rig, const pskv_partition_config *config);
void rig_close(replica_rig *rig);
void rig_assign_backup(replica_rig *rig);
/* Each of these takes over `message`, and runs the tasks that come of it. */
void rig_to_primary(replica_rig *rig, pskv_message *message);
/* Its acknowledgements reach the primary at once. */
void rig_to_backup(replica_rig *rig, pskv_message *message);
/* The backup becomes the primary, with none of its own. */
void rig_fail_over(replica_rig *rig);
