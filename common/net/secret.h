/* Where a job's secret comes from: a setting, a file, or else the user's own file. */
#pragma once

#include "pskv.h"

#define PSKV_MAX_SECRET_BYTES 1024

/* The secret in `text`, or if that is NULL in the file at `path`. With neither, it does nothing. */
pskv_status pskv_secret_read(const char *text, const char *path,
                             char secret[PSKV_MAX_SECRET_BYTES + 1], pskv_error *error);
/* The secret in ~/.pskv/secret, or in $TMPDIR/pskv-UID/secret for a user with no home to write in.
 * It is made on first use, and refused if another user could have read or chosen it. */
pskv_status pskv_secret_of_user(char secret[PSKV_MAX_SECRET_BYTES + 1], pskv_error *error);
