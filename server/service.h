/* The driver of a partition: a thread that carries its messages and runs its tasks. */
#pragma once

#include "common/net/net.h"
#include "server/partition.h"

typedef struct pskv_service pskv_service;

typedef struct pskv_service_status {
    pskv_error failure; /* it has stopped unless the status is PSKV_OK */
    pskv_partition_counters partition;
    pskv_net_counters net;
} pskv_service_status;

/* Uses `net`, which listens, until it is stopped; the caller destroys the net afterwards. With no
 * extra threads, it does the arithmetic itself. It wakes `watcher` if it fails. */
pskv_status pskv_service_start(const pskv_partition_config *config, pskv_net *net,
                               size_t extra_threads, pskv_net *watcher, pskv_service **service,
                               pskv_error *error);
/* Accepts NULL. */
void pskv_service_stop(pskv_service *service);

/* As of its last pause in the work. */
void pskv_service_read(pskv_service *service, pskv_service_status *status);
