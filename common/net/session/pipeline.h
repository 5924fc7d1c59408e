/* The records of sessions that are up, on their way out and in. Where a net has several I/O
 * threads, as many more seal and open its large encrypted records. Each session keeps its order by
 * a queue in each direction, where records wait for those ahead. A small record with none ahead of
 * it passes straight through. All calls are made on the net's thread. */
#pragma once

#include "common/net/session/session.h"

/* Takes over `message`. A failure, now or later, severs the connection. */
void pskv_pipeline_send(pskv_session *session, pskv_frame_type type, pskv_message *message);
/* As pskv_session_receive, but the message, or its failure, may come from a later collect. */
pskv_status pskv_pipeline_receive(pskv_session *session, zmq_msg_t *frames, size_t count,
                                  pskv_error *error);
/* Drops the session's records. */
void pskv_pipeline_cancel(pskv_session *session);

/* Writes and reports the records whose turn has come. It stops at a received one that fails, and
 * returns its session, for the caller to end because of `error`; otherwise NULL. */
pskv_session *pskv_pipeline_collect(pskv_transport *transport, pskv_error *error);
/* If so much has been received that nothing more may be read, waits until there is a record to
 * collect, and returns true. */
bool pskv_pipeline_wait_if_full(pskv_transport *transport);
/* Frees the threads and their records, after every session has ended. */
void pskv_pipeline_stop(pskv_transport *transport);
