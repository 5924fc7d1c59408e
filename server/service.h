/* The driver of a server's core: a thread that carries its messages, and those that run its
 * partitions. */
#pragma once

#include "common/net/net.h"
#include "common/wire/channel.h"
#include "server/server.h"

typedef struct pskv_service pskv_service;

/* Uses `net`, which listens, until it is stopped; the caller destroys the net afterwards. With no
 * threads for the partitions, it runs them itself. It wakes `watcher` if it fails. */
pskv_status pskv_service_start(const pskv_server_config *config, pskv_net *net, size_t num_threads,
                               pskv_net *watcher, pskv_service **service, pskv_error *error);
/* Accepts NULL. */
void pskv_service_stop(pskv_service *service);

/* Passes on a message of the scheduler, which is borrowed. */
void pskv_service_obey(pskv_service *service, pskv_control *control);
/* Sends the scheduler what the core has to tell it. The watcher is woken when there is any. */
void pskv_service_report(pskv_service *service, pskv_channel *channel);

/* Why it has stopped by itself; the status is PSKV_OK while it runs. */
pskv_error pskv_service_failure(pskv_service *service);
/* See pskv_server_retell. */
void pskv_service_retell(pskv_service *service);
/* Asks for statistics, and wakes the watcher when they are ready. */
void pskv_service_ask(pskv_service *service);
/* Hands them over, if they are ready. */
bool pskv_service_take_stats(pskv_service *service, pskv_stats *stats);
