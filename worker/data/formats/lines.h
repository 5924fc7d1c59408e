/* The parts of a pskv_file_format that the text formats share. A line belongs to the range in which
 * it starts. */
#pragma once

#include "worker/data/formats/format.h"
#include "worker/data/io/text.h"

/* Inspection passes over the byte order mark and `skip_lines`; `next` gives lines that are not
 * blank. */
pskv_status pskv_lines_inspect(pskv_dataset *dataset, pskv_data_file *file, pskv_source *source,
                               pskv_error *error);
pskv_status pskv_lines_start(pskv_scan *scan, pskv_error *error);
pskv_status pskv_lines_next(pskv_scan *scan, pskv_record_entry *entry, const char **data,
                            pskv_error *error);
