/* Background threads. */
#pragma once

#include <pthread.h>

#include "pskv.h"

/* Starts a thread that blocks all signals, so that they reach the program's own threads. `name`
 * has at most 15 bytes. */
pskv_status pskv_thread_start(const char *name, void *(*run)(void *), void *argument,
                              pthread_t *thread, pskv_error *error);
