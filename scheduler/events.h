/* The job's events as JSON lines on standard output, for the launcher and other supervisors. */
#pragma once

#include "scheduler/scheduler.h"

/* `url` may be NULL. */
void pskv_events_listening(uint16_t port, const char *url);
void pskv_events_master_port(uint16_t port);
void pskv_events_summary(const char *text);
/* A pskv_witness's function; it needs no context. */
void pskv_events_notice(void *context, const pskv_notice *notice);
