/* The accepting end: one ROUTER socket, with a session for each connection that greets it. */
#pragma once

#include "common/net/session/session.h"

/* Accepted peers are numbered from just above it, and dialled peers below it. */
#define PSKV_ACCEPTED_PEERS (UINT64_C(1) << 32)

typedef struct pskv_listener pskv_listener;

/* As pskv_net_listen. `transport` must outlive the listener. */
pskv_status pskv_listener_open(pskv_transport *transport, const char *host, uint16_t first_port,
                               uint16_t last_port, pskv_listener **listener, pskv_error *error);
/* Drops whatever is queued. Accepts NULL. */
void pskv_listener_close(pskv_listener *listener);
uint16_t pskv_listener_port(const pskv_listener *listener);

/* Borrowed until the listener next reads or runs its timers; NULL unless it is up. */
pskv_session *pskv_listener_find(const pskv_listener *listener, uint64_t peer);
/* Reports that a message received by one of its sessions has failed, and ends that session. */
void pskv_listener_fail(pskv_listener *listener, pskv_session *session, const pskv_error *error);
/* pskv_session_flush for every session. */
bool pskv_listener_flush(pskv_listener *listener);
/* Ends overdue handshakes, and schedules the next look at them. */
void pskv_listener_run_timers(pskv_listener *listener, uint64_t now_us);
