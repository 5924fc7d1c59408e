/* Asking a scheduler's endpoint, as the `status` command does. */
#pragma once

#include <jansson.h>

#include "common/config/settings.h"

/* Gets /status from the scheduler at `url`, with the settings' token, and trusting their
 * certificate beside the system's authorities. `*status` is the caller's. */
pskv_status pskv_fetch_status(const char *url, const pskv_settings *settings, json_t **status,
                              pskv_error *error);
