/* The scheduler's core: who is in the job, which keys exist, and the collectives. It has no
 * socket, clock or thread. Messages and the time go in; messages, notices and a deadline come out.
 * Peers are the driver's numbers for sessions: never 0, and higher for a later one. */
#pragma once

#include "common/wire/control.h"
#include "scheduler/job/notice.h"

typedef struct pskv_scheduler pskv_scheduler;

/* Copies what it needs of `settings`. `job_id` is random. */
pskv_scheduler *pskv_scheduler_new(const pskv_settings *settings, uint64_t job_id,
                                   pskv_witness witness, uint64_t now_us);
/* Accepts NULL. */
void pskv_scheduler_free(pskv_scheduler *scheduler);

/* Borrows `message`. `reached_at` is the address of this end of its connection, or NULL. */
void pskv_scheduler_receive(pskv_scheduler *scheduler, uint64_t peer, const pskv_message *message,
                            const char *reached_at, uint64_t now_us);
void pskv_scheduler_down(pskv_scheduler *scheduler, uint64_t peer, uint64_t now_us);
/* Notes a refused connection, as the likely reason if a node turns out to be missing. */
void pskv_scheduler_note_refusal(pskv_scheduler *scheduler, const pskv_error *why);
/* Fails the job for a cause that the driver found, such as a signal. */
void pskv_scheduler_abort(pskv_scheduler *scheduler, const pskv_error *cause, uint64_t now_us);
void pskv_scheduler_tick(pskv_scheduler *scheduler, uint64_t now_us);
uint64_t pskv_scheduler_deadline(const pskv_scheduler *scheduler);
/* Appends all that may be sent. With a state file, most messages wait for journal/journal.h. */
void pskv_scheduler_flush(pskv_scheduler *scheduler, pskv_messages *messages);

/* Whether all nodes have joined. */
bool pskv_scheduler_has_started(const pskv_scheduler *scheduler);
/* How the job ended, once every node has been told; until then NULL. */
const pskv_error *pskv_scheduler_outcome(const pskv_scheduler *scheduler);

/* For monitor/view.h and journal/journal.h. Both last as long as the scheduler. */
const struct pskv_monitor *pskv_scheduler_monitor(const pskv_scheduler *scheduler);
struct pskv_journal *pskv_scheduler_journal(pskv_scheduler *scheduler);
