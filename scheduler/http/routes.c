#include "scheduler/http/routes.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "scheduler/http/assets.h"
#include "scheduler/http/documents.h"

#define FRESH_US (200 * PSKV_MS)
#define MAX_KEPT 16
#define DEFAULT_KEYS 100
#define PLAIN "text/plain; charset=utf-8"

typedef enum route {
    STATUS,
    KEYS,
    HISTORY,
    METRICS,
    HEALTH,
    NUM_ROUTES
} route;

static const struct {
    const char *path, *type;
    size_t limit; /* by default; 0 if it has no pages */
} table[NUM_ROUTES] = {
    [STATUS] = {"/status", "application/json", PSKV_MAX_PAGE},
    [KEYS] = {"/keys", "application/json", DEFAULT_KEYS},
    [HISTORY] = {"/history", "application/json", 0},
    [METRICS] = {"/metrics", "text/plain; version=0.0.4; charset=utf-8", 0},
    [HEALTH] = {"/healthz", PLAIN, 0},
};

typedef struct kept {
    route route;
    pskv_page page;
    uint64_t fresh_until_us;
    unsigned status;
    struct MHD_Response *response;
} kept;

struct pskv_routes {
    const pskv_monitor *monitor;
    kept kept[MAX_KEPT];
    uint64_t watched_us;
};

pskv_routes *pskv_routes_new(const pskv_monitor *monitor)
{
    pskv_routes *routes = pskv_memory_new(1, sizeof *routes);
    routes->monitor = monitor;
    return routes;
}

static void forget(kept *answer)
{
    if (answer->response)
        MHD_destroy_response(answer->response);
    answer->response = NULL;
}

void pskv_routes_free(pskv_routes *routes)
{
    for (size_t i = 0; i < MAX_KEPT; i++)
        forget(&routes->kept[i]);
    free(routes);
}

static struct MHD_Response *make_response(const void *body, size_t size, const char *type,
                                          enum MHD_ResponseMemoryMode mode)
{
    struct MHD_Response *response =
        pskv_memory_must_have(MHD_create_response_from_buffer(size, (void *)body, mode));
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "Content-Security-Policy",
                            "default-src 'self'; base-uri 'none'; form-action 'none'");
    return response;
}

/* Takes over `response`. */
static enum MHD_Result send_once(struct MHD_Connection *connection, unsigned status,
                                 struct MHD_Response *response)
{
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

enum MHD_Result pskv_routes_refuse(struct MHD_Connection *connection, unsigned status,
                                   const char *why)
{
    char line[sizeof(pskv_error)];
    snprintf(line, sizeof line, "%s\n", why);
    struct MHD_Response *response = make_response(line, strlen(line), PLAIN, MHD_RESPMEM_MUST_COPY);
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    if (status == MHD_HTTP_UNAUTHORIZED) {
        MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE,
                                "Bearer realm=\"pskv\"");
        MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Basic realm=\"pskv\"");
    }
    return send_once(connection, status, response);
}

static enum MHD_Result send_asset(struct MHD_Connection *connection, const char *path)
{
    const char *name = strcmp(path, "/") == 0 ? "index.html" : path + (path[0] == '/');
    for (const pskv_asset *asset = pskv_assets; asset->name; asset++)
        if (strcmp(asset->name, name) == 0)
            return send_once(
                connection, MHD_HTTP_OK,
                make_response(asset->bytes, asset->size, asset->type, MHD_RESPMEM_PERSISTENT));
    return pskv_routes_refuse(
        connection, MHD_HTTP_NOT_FOUND,
        "no such path: try /, /status, /keys, /history, /metrics or /healthz");
}

static const char *argument(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_GET_ARGUMENT_KIND, name);
}

static pskv_status read_count(struct MHD_Connection *connection, const char *name, size_t *count,
                              pskv_error *error)
{
    const char *text = argument(connection, name);
    char *end = NULL;
    if (text && isdigit((unsigned char)text[0]))
        *count = (size_t)PSKV_MIN(strtoull(text, &end, 10), UINT32_MAX);
    if (text && (!end || *end))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%s must be a whole number, not %s", name,
                         pskv_quote(text).text);
    return PSKV_OK;
}

static pskv_status read_page(struct MHD_Connection *connection, route wanted, pskv_page *page,
                             pskv_error *error)
{
    *page = (pskv_page){.limit = table[wanted].limit};
    if (page->limit == 0)
        return PSKV_OK;
    const char *match = wanted == KEYS ? argument(connection, "match") : NULL;
    if (match && strlen(match) > PSKV_MAX_KEY_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "match is longer than any key's name");
    pskv_text_copy(page->match, sizeof page->match, match ? match : "");
    if (read_count(connection, "offset", &page->offset, error) != PSKV_OK ||
        read_count(connection, "limit", &page->limit, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    page->limit = PSKV_MIN(page->limit, PSKV_MAX_PAGE);
    return PSKV_OK;
}

static char *write_body(const pskv_monitor *monitor, const pskv_view *view, const kept *answer)
{
    char word[32];
    switch (answer->route) {
    case STATUS:
        return pskv_document_status(view, &answer->page);
    case KEYS:
        return pskv_document_keys(monitor, view, &answer->page);
    case HISTORY:
        return pskv_document_history(monitor, view);
    case METRICS:
        return pskv_document_metrics(monitor, view, &answer->page);
    default:
        snprintf(word, sizeof word, "%s\n", view->outcome->status == PSKV_OK ? "ok" : "failed");
        return pskv_memory_string(word);
    }
}

static void render(const pskv_monitor *monitor, kept *answer)
{
    pskv_view *view = pskv_view_new(monitor);
    bool unhealthy = answer->route == HEALTH && view->outcome->status != PSKV_OK;
    char *body = write_body(monitor, view, answer);
    answer->status = unhealthy ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_OK;
    answer->response =
        make_response(body, strlen(body), table[answer->route].type, MHD_RESPMEM_MUST_FREE);
    pskv_view_free(view);
}

/* The cached answer to this request if it is fresh, or else the oldest slot, to be reused. */
static kept *find_kept(pskv_routes *routes, route wanted, const pskv_page *page, uint64_t now_us,
                       bool *fresh)
{
    kept *stalest = routes->kept;
    for (kept *each = routes->kept; each < routes->kept + MAX_KEPT; each++) {
        *fresh = now_us < each->fresh_until_us && each->route == wanted &&
                 each->page.offset == page->offset && each->page.limit == page->limit &&
                 each->page.shows_names == page->shows_names &&
                 strcmp(each->page.match, page->match) == 0;
        if (*fresh)
            return each;
        if (each->fresh_until_us < stalest->fresh_until_us)
            stalest = each;
    }
    return stalest;
}

bool pskv_routes_answer(pskv_routes *routes, struct MHD_Connection *connection, const char *path,
                        bool shows_names, bool may_render, uint64_t now_us, enum MHD_Result *result)
{
    route wanted = 0;
    while (wanted < NUM_ROUTES && strcmp(table[wanted].path, path) != 0)
        wanted++;
    pskv_page page;
    pskv_error error;
    if (wanted == NUM_ROUTES) {
        *result = send_asset(connection, path);
        return true;
    }
    if (read_page(connection, wanted, &page, &error) != PSKV_OK) {
        *result = pskv_routes_refuse(connection, MHD_HTTP_BAD_REQUEST, error.message);
        return true;
    }
    page.shows_names = shows_names;
    if (wanted == HISTORY)
        routes->watched_us = now_us;
    bool fresh;
    kept *answer = find_kept(routes, wanted, &page, now_us, &fresh);
    if (!fresh && !may_render)
        return false;
    if (!fresh) {
        forget(answer);
        *answer = (kept){.route = wanted, .page = page, .fresh_until_us = now_us + FRESH_US};
        render(routes->monitor, answer);
    }
    *result = MHD_queue_response(connection, answer->status, answer->response);
    return true;
}

uint64_t pskv_routes_watched_us(const pskv_routes *routes)
{
    return routes->watched_us;
}
