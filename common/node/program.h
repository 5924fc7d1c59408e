/* What the scheduler's and the server's programs do before and around their work. */
#pragma once

#include "common/config/settings.h"

/* Reads the environment and the command line. Exits after --help or --version, or with status 2
 * after a mistake. `about` opens the help. */
void pskv_program_start(pskv_role role, const char *about, int argc, char **argv,
                        pskv_settings *settings);

/* The number of the signal that asked the program to stop, or 0. */
int pskv_program_stop_signal(void);
/* Whether a signal has ended the program's part in the job, and if so `cause`. While the job is
 * `running`, SIGTERM does that only after the stop timeout: it may have gone to the workers too. */
bool pskv_program_must_stop(const pskv_settings *settings, bool running, uint64_t now_us,
                            pskv_error *cause);

/* Logs a refusal. Strangers can cause any number, so after a few only powers of two show. */
void pskv_program_log_refusal(const pskv_log *log, const pskv_error *why, uint64_t count);
/* Logs the total, and `outcome` if that is a failure. Returns the program's exit status. */
int pskv_program_end(const pskv_log *log, uint64_t refused, const pskv_error *outcome);
