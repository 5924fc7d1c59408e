/* `pskv-scheduler status URL`: a running job's status, for a terminal. */
#pragma once

/* Takes the words after "status", and returns the exit status. */
int pskv_status_command(int count, char **words);
