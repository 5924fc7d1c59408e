/* The connecting end for one peer. Each attempt has a DEALER socket of its own: left to reconnect
 * by itself, ZeroMQ would carry one session's messages over into the next. */
#pragma once

#include "common/net/session/session.h"

typedef struct pskv_dialer pskv_dialer;

/* Makes its first attempt when the timers next run. `transport` must outlive it. */
pskv_dialer *pskv_dialer_open(pskv_transport *transport, uint64_t peer, const char *host,
                              uint16_t port);
/* Drops whatever is queued. */
void pskv_dialer_close(pskv_dialer *dialer);

/* The present or the latest session, at an address that never changes. */
pskv_session *pskv_dialer_session(pskv_dialer *dialer);
/* Ends the session or the attempt, and starts afresh towards `host`, or idles if that is NULL. */
void pskv_dialer_aim(pskv_dialer *dialer, const char *host, uint16_t port);
/* Dials where `first`, which is up, has connected, as the stripe of its bundle with this index. */
void pskv_dialer_follow(pskv_dialer *dialer, const pskv_dialer *first, size_t index);
/* Ends the session or the attempt, and dials again. */
void pskv_dialer_retry(pskv_dialer *dialer);
/* Reports that a received message has failed with `error`, and then retries. */
void pskv_dialer_fail(pskv_dialer *dialer, const pskv_error *error);
/* Starts or gives up an attempt if it is time, and schedules the next look. */
void pskv_dialer_run_timers(pskv_dialer *dialer, uint64_t now_us);
