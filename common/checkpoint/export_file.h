/* Opening an export as a checkpoint that has one part, no workers' file and only values. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* Whether `path` names something other than a directory, and so can only be an export. */
bool pskv_export_is_meant(const char *path);
/* Also checks all its values against its checksum. Close it even after a failure. */
pskv_status pskv_export_open(const char *path, pskv_checkpoint *checkpoint, pskv_error *error);
