/* Ends the stores that are still open when the process exits: status 0 closes them, and any other
 * aborts the job. Python's atexit cannot see the status, so this runs from glibc's on_exit, after
 * the interpreter is gone. The functions below need the GIL. */
#pragma once

#include "store.h"

/* Takes a reference to `store`, which keeps its requests' buffers alive too. False comes with an
 * exception. */
bool pskv_py_exit_keep(pskv_py_store *store);

/* Gives that reference up, if it was taken. The caller holds another. */
void pskv_py_exit_forget(pskv_py_store *store);

/* Turns a status of 0 into 1, and copies what to print and to tell the job in that case. */
void pskv_py_exit_fail(const char *reason);

/* Copies what to tell the job if the status is not 0. */
void pskv_py_exit_set_reason(const char *reason);
