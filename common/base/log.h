/* Lines on standard error, each written whole and naming the node that speaks. */
#pragma once

typedef enum pskv_log_level {
    PSKV_LOG_SILENT,
    PSKV_LOG_ERROR,
    PSKV_LOG_WARNING,
    PSKV_LOG_INFO,
    PSKV_LOG_DEBUG
} pskv_log_level;

typedef struct pskv_log {
    pskv_log_level level;
    const char *name; /* borrowed, such as "pskv-server" */
} pskv_log;

void pskv_log_write(const pskv_log *log, pskv_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
