#include "common/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void pskv_log_write(const pskv_log *log, pskv_log_level level, const char *format, ...)
{
    static const char *const labels[] = {"", "error: ", "warning: ", "", "debug: "};
    if (level > log->level)
        return;
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    /* Not stdio's stderr: its lock would be inherited, held, by a child forked meanwhile. */
    dprintf(STDERR_FILENO, "%s: %s%s\n", log->name, labels[level], message);
}
