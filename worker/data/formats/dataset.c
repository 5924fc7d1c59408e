#include "worker/data/formats/dataset.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/formats/format.h"
#include "worker/data/io/text.h"

void pskv_dataset_close(pskv_dataset *dataset)
{
    for (size_t i = 0; i < dataset->num_files; i++) {
        pskv_data_file *file = &dataset->files[i];
        if (file->layout)
            dataset->format->free_layout(file->layout);
        free(file->companion.path);
        free(file->stored.path);
    }
    free(dataset->files);
}

void pskv_dataset_note(pskv_dataset *dataset, const pskv_data_file *file, const char *format, ...)
{
    static const char more[] = "and more of the kind\n";
    char note[512];
    va_list args;
    va_start(args, format);
    vsnprintf(note, sizeof note, format, args);
    va_end(args);
    size_t needed = strlen(dataset->notes) + strlen(file->stored.path) + strlen(note) + 4;
    if (strstr(dataset->notes, more))
        return;
    if (needed + sizeof more <= sizeof dataset->notes)
        pskv_text_append(dataset->notes, sizeof dataset->notes, "%s: %s\n", file->stored.path,
                         note);
    else
        pskv_text_append(dataset->notes, sizeof dataset->notes, "%s", more);
}

pskv_status pskv_dataset_blame(const pskv_dataset *dataset, const pskv_data_file *file,
                               uint64_t offset, pskv_status status, pskv_error *error)
{
    if (status != PSKV_ERR_DATA || !error)
        return status;
    uint64_t line = dataset->format->is_text ? pskv_line_number(&file->stored, offset) : 0;
    if (line)
        pskv_error_prefix(error, "%s:%" PRIu64, file->stored.path, line);
    else
        pskv_error_prefix(error, "%s: offset %" PRIu64, file->stored.path, offset);
    return status;
}
