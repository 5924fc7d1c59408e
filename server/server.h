/* The server's core: the copies of partitions that the scheduler has given it, each as a primary or
 * as a backup. It has no socket, clock or thread. Messages, finished tasks and the time go in;
 * messages, tasks and a deadline come out.
 *
 * Peers are the driver's numbers for accepted sessions: above 2^32, and higher for a later one. The
 * link to the backup of partition p, which the driver dials, is peer p + 1. */
#pragma once

#include "common/wire/control.h"
#include "server/partition/partition.h"

typedef struct pskv_server pskv_server;

/* `config` is that of every partition, but for its index. A backup that has not answered in
 * `patience_us` is reported as lost. */
pskv_server *pskv_server_new(const pskv_partition_config *config, uint64_t patience_us);
/* No task may be running. Accepts NULL. */
void pskv_server_free(pskv_server *server);

/* Takes an assignment or a roster from the scheduler, and ignores anything else. */
void pskv_server_obey(pskv_server *server, const pskv_control *control, uint64_t now_us);
/* The next news for the scheduler; ask after each flush. */
bool pskv_server_next_report(pskv_server *server, pskv_serving *serving);
/* The next link to dial anew, or to drop if the route's port is 0. */
bool pskv_server_next_dial(pskv_server *server, pskv_route *backup);
void pskv_server_link(pskv_server *server, uint32_t partition, bool up);

/* Borrows `message`. False if it is malformed, or its sender has no business here. */
bool pskv_server_receive(pskv_server *server, uint64_t peer, const pskv_message *message,
                         uint64_t now_us);
/* The next task to run, or NULL. Give each back, in any order, with pskv_server_finish. */
pskv_task *pskv_server_next_task(pskv_server *server);
void pskv_server_finish(pskv_server *server, pskv_task *task, uint64_t now_us);
/* Call it after every event. Returns whether there may be new tasks. */
bool pskv_server_tick(pskv_server *server, uint64_t now_us);
uint64_t pskv_server_deadline(const pskv_server *server);
/* Appends all that there is to send. */
void pskv_server_flush(pskv_server *server, pskv_messages *messages);

/* Why it cannot go on, reading on from the server's name; or NULL. */
const pskv_error *pskv_server_failure(const pskv_server *server);
/* Of the partitions that it is the primary of. The caller clears `stats`. */
void pskv_server_survey(pskv_server *server, uint64_t now_us, pskv_stats *stats);
