/* The kinds of node, how messages name them, and how long they wait for each other. */
#pragma once

#include <stdint.h>

#define PSKV_HOST_BYTES 128
#define PSKV_MAX_WORKERS 16384
#define PSKV_MAX_SERVERS 1024
/* That each server starts with. */
#define PSKV_PARTITIONS_PER_SERVER 8
#define PSKV_MAX_PARTITIONS (PSKV_MAX_SERVERS * PSKV_PARTITIONS_PER_SERVER)
#define PSKV_MAX_OBSERVERS 1024
#define PSKV_NO_RANK UINT32_MAX
/* In place of the rank to blame for NaN or infinity, where the update itself overflowed. */
#define PSKV_NO_CULPRIT UINT16_MAX

typedef enum pskv_role {
    PSKV_WORKER,
    PSKV_SERVER,
    PSKV_SCHEDULER,
    PSKV_OBSERVER /* it pulls from a job that it is no part of */
} pskv_role;

static inline const char *pskv_role_name(pskv_role role)
{
    static const char *const names[] = {"worker", "server", "scheduler", "observer"};
    return names[role];
}

typedef struct pskv_patience {
    uint64_t beat_us;    /* between heartbeats */
    uint64_t silence_us; /* for a peer that is connected and says nothing */
    uint64_t grace_us;   /* for a peer that disconnected */
    uint64_t join_us;    /* for nodes that have not appeared yet */
} pskv_patience;

static inline double pskv_seconds(uint64_t us)
{
    return (double)us / 1e6;
}

static inline const char *pskv_role_article(pskv_role role)
{
    return role == PSKV_OBSERVER ? "an" : "a";
}
