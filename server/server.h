/* The server's core. It deals the batches of each message to its partitions, and gathers what they
 * answer. It has no socket, clock or thread: messages, finished tasks and the time go in; messages,
 * tasks and a deadline come out. One thread calls it, and any may run its tasks.
 *
 * Peers are the driver's numbers for accepted sessions: above 2^32, and higher for a later one. The
 * link to server s, which the driver dials for the backups there, is peer s + 1. */
#pragma once

#include "server/turns.h"

typedef struct pskv_server pskv_server;

typedef struct pskv_server_config {
    uint64_t job_id;
    uint32_t num_workers, num_servers, num_partitions;
    uint64_t memory_bytes; /* until the scheduler allots it less */
    int64_t hold_bytes;    /* this and the next are as in pskv_budget */
    uint64_t (*spare_bytes)(void);
    uint64_t patience_us; /* a backup that has not answered in this time is reported as lost */
    const pskv_kernels *kernels;
    pskv_log log;
    bool serves;     /* the job gives checkpoints to observers, and does not train */
    bool uses_files; /* otherwise it leaves checkpoints' files to the worker */
} pskv_server_config;

pskv_server *pskv_server_new(const pskv_server_config *config);
/* No task may be running. Accepts NULL. */
void pskv_server_free(pskv_server *server);

/* Takes an assignment, an allotment or a roster from the scheduler, and ignores anything else. */
void pskv_server_obey(pskv_server *server, const pskv_control *control);
/* The next message for the scheduler. */
bool pskv_server_next_report(pskv_server *server, pskv_control *report);
/* The next link to dial anew, or to drop if the route's port is 0. */
bool pskv_server_next_dial(pskv_server *server, pskv_route *route);
void pskv_server_link(pskv_server *server, uint32_t rank, bool up);

/* Borrows `message`. False if it is malformed, or its sender has no business here. */
bool pskv_server_receive(pskv_server *server, uint64_t peer, const pskv_message *message,
                         uint64_t now_us);
/* The next task to run, or NULL. Ask after every event, and give each back, in any order. */
pskv_task *pskv_server_next_task(pskv_server *server, uint64_t now_us);
void pskv_server_finish(pskv_server *server, pskv_task *task, uint64_t now_us);
/* Runs all tasks on the caller's thread. */
void pskv_server_run_all(pskv_server *server, uint64_t now_us);
uint64_t pskv_server_deadline(const pskv_server *server);
/* Appends all that there is to send. */
void pskv_server_flush(pskv_server *server, pskv_messages *messages);

/* Why it cannot go on, reading on from the server's name; or NULL. */
const pskv_error *pskv_server_failure(const pskv_server *server);
/* Has the next statistics list every key, and not only those that have changed. */
void pskv_server_retell(pskv_server *server);
/* Begins to gather statistics of the partitions that it is the primary of. */
void pskv_server_ask_for_stats(pskv_server *server, uint64_t now_us);
/* Hands them over, once each partition has been between turns. The caller clears them. */
bool pskv_server_take_stats(pskv_server *server, pskv_stats *stats);
