/* The job's events as JSON lines on standard output, for the launcher and other supervisors. */
#pragma once

#include "scheduler/scheduler.h"

void pskv_events_listening(uint16_t port);
/* A pskv_observer's function; it needs no context. */
void pskv_events_notice(void *context, const pskv_notice *notice);
