/* The scheduler's read-only HTTP endpoint. It has no thread: the scheduler's loop gives it short
 * turns between messages, and it rests after each so as to take at most a tenth of the time. */
#pragma once

#include "scheduler/monitor/view.h"

typedef struct pskv_http pskv_http;

/* Borrows `monitor` until pskv_http_close. With PSKV_HTTP off, `*http` is NULL. */
pskv_status pskv_http_open(const pskv_settings *settings, const pskv_monitor *monitor,
                           pskv_http **http, pskv_error *error);
/* Accepts NULL. */
void pskv_http_close(pskv_http *http);

const char *pskv_http_url(const pskv_http *http);

/* Takes a turn, unless it is resting. */
void pskv_http_serve(pskv_http *http);
/* What to wait for before the next turn: a descriptor that becomes readable, or -1, and a time,
 * which is at most `timeout_ms`. */
int pskv_http_descriptor(const pskv_http *http);
int pskv_http_timeout_ms(const pskv_http *http, int timeout_ms);

/* If a dashboard is open, serves on until it has had the chance to see how the job ended. */
void pskv_http_linger(pskv_http *http);
