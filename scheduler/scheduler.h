/* The scheduler's core: who is in the job, which keys exist, and the collectives. It has no
 * socket, clock or thread. Messages and the time go in; messages, notices and a deadline come out.
 * Peers are the driver's numbers for sessions: never 0, and higher for a later one. */
#pragma once

#include "common/config/settings.h"
#include "common/wire/control.h"

typedef struct pskv_scheduler pskv_scheduler;

typedef enum pskv_notice_type {
    PSKV_NOTICE_JOINED,
    PSKV_NOTICE_STARTED,
    PSKV_NOTICE_CLOSED,
    PSKV_NOTICE_FAILED,
    PSKV_NOTICE_FINISHED,
    PSKV_NOTICE_DIED,      /* and the job goes on */
    PSKV_NOTICE_REPLICATED /* every partition has a whole backup */
} pskv_notice_type;

/* A step in the job's life. Its strings last for the call. */
typedef struct pskv_notice {
    pskv_notice_type type;
    pskv_role role;
    uint32_t rank; /* PSKV_NO_RANK where it is about no one node */
    const char *host, *message;
} pskv_notice;

typedef struct pskv_witness {
    void (*notice)(void *context, const pskv_notice *notice); /* may be NULL */
    void *context;
} pskv_witness;

/* Copies what it needs of `settings`. `job_id` is random. */
pskv_scheduler *pskv_scheduler_new(const pskv_settings *settings, uint64_t job_id,
                                   pskv_witness witness, uint64_t now_us);
/* Accepts NULL. */
void pskv_scheduler_free(pskv_scheduler *scheduler);

/* Borrows `message`. `reached_at` is the address of this end of its connection, or NULL. */
void pskv_scheduler_receive(pskv_scheduler *scheduler, uint64_t peer, const pskv_message *message,
                            const char *reached_at, uint64_t now_us);
void pskv_scheduler_down(pskv_scheduler *scheduler, uint64_t peer, uint64_t now_us);
/* Someone was turned away before joining: a likely reason if a node turns out to be missing. */
void pskv_scheduler_note_refusal(pskv_scheduler *scheduler, const pskv_error *why);
/* Ends the job for a reason of the driver's. */
void pskv_scheduler_abort(pskv_scheduler *scheduler, const pskv_error *cause, uint64_t now_us);
void pskv_scheduler_tick(pskv_scheduler *scheduler, uint64_t now_us);
uint64_t pskv_scheduler_deadline(const pskv_scheduler *scheduler);
/* Appends all that there is to send. */
void pskv_scheduler_flush(pskv_scheduler *scheduler, pskv_messages *messages);

/* Whether all nodes have joined. */
bool pskv_scheduler_has_started(const pskv_scheduler *scheduler);
/* How the job ended, once every node has been told; until then NULL. */
const pskv_error *pskv_scheduler_outcome(const pskv_scheduler *scheduler);

/* ---- The record, from which another scheduler can recover the job ---- */

#define PSKV_RECORD_DAMAGED                                                                        \
    "it is damaged, so the job is lost: remove the file, and start again from a checkpoint"

/* If so, make a record durable before anything that was flushed is sent. */
bool pskv_scheduler_needs_record(const pskv_scheduler *scheduler);
/* All of the state, or what has changed since the last record. The slice is the caller's. */
pskv_slice pskv_scheduler_record(pskv_scheduler *scheduler, bool whole);
/* Takes a whole record, and then each that followed it, in a scheduler that is new. */
pskv_status pskv_scheduler_replay(pskv_scheduler *scheduler, pskv_slice record, pskv_error *error);
/* Goes on from the last of those. After either fails, the scheduler can only be freed. */
pskv_status pskv_scheduler_recover(pskv_scheduler *scheduler, pskv_error *error);
