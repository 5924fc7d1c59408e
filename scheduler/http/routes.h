/* What each path answers. A rendered answer is kept for a moment and shared, so that the cost of
 * being watched does not grow with the number of watchers. */
#pragma once

#include <microhttpd.h>

#include "scheduler/monitor/view.h"

typedef struct pskv_routes pskv_routes;

/* Borrows `monitor`. */
pskv_routes *pskv_routes_new(const pskv_monitor *monitor);
void pskv_routes_free(pskv_routes *routes);

/* Queues the answer and sets `result`. False if it must be rendered, and that is not allowed.
 * `shows_names` is as in pskv_page. */
bool pskv_routes_answer(pskv_routes *routes, struct MHD_Connection *connection, const char *path,
                        bool shows_names, bool may_render, uint64_t now_us,
                        enum MHD_Result *result);
enum MHD_Result pskv_routes_refuse(struct MHD_Connection *connection, unsigned status,
                                   const char *why);

/* When a dashboard last asked for its plots; 0 if none has. */
uint64_t pskv_routes_watched_us(const pskv_routes *routes);
