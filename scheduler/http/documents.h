/* The bodies of the endpoints. Each returns text that the caller frees. */
#pragma once

#include "scheduler/monitor/view.h"

/* Bounds what one answer costs, in nodes of each role or in keys. */
#define PSKV_MAX_PAGE 256

typedef struct pskv_page {
    size_t offset, limit;
    char match[PSKV_MAX_KEY_BYTES + 1]; /* keys: a part of the name */
    bool shows_names;                   /* metrics: the reader may know keys' and files' names */
} pskv_page;

/* documents.c: JSON. */
char *pskv_document_status(const pskv_view *view, const pskv_page *page);
char *pskv_document_keys(const pskv_monitor *monitor, const pskv_view *view, const pskv_page *page);
char *pskv_document_history(const pskv_monitor *monitor, const pskv_view *view);

/* metrics.c: Prometheus's text format. */
char *pskv_document_metrics(const pskv_monitor *monitor, const pskv_view *view,
                            const pskv_page *page);
