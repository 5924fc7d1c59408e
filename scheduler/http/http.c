/* The HTTP connections, and the limits on how much of the scheduler's time they take. */
#include "scheduler/http/http.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/node/program.h"
#include "scheduler/http/gate.h"
#include "scheduler/http/routes.h"

#define MAX_CONNECTIONS 256
#define IDLE_TIMEOUT_S 15
/* Room for a request's line and headers, with any cookies of other programs on localhost. */
#define REQUEST_BYTES ((size_t)32 << 10)
#define MAX_PEM_BYTES ((size_t)1 << 20)
/* Once a turn has lasted this long, requests that need rendering wait for a later one. */
#define TURN_US 500
#define REST_FACTOR 9
/* A dashboard asks every second, or later on a busy host. */
#define WATCHED_US (5 * PSKV_SECOND)
#define LINGER_US (1400 * PSKV_MS)
/* After this time, cached answers have expired and all requests of one refresh have come. */
#define REFRESH_US (400 * PSKV_MS)

typedef struct client {
    struct MHD_Connection *connection;
    int descriptor;
    bool put_off;
    TAILQ_ENTRY(client) link;
    STAILQ_ENTRY(client) queue_link;
} client;

struct pskv_http {
    pskv_gate gate;
    pskv_routes *routes;
    struct MHD_Daemon *daemon;
    int epoll; /* of the listeners and the daemon */
    char *certificate, *key;

    TAILQ_HEAD(, client) clients; /* least recently active first */
    size_t num_clients;
    STAILQ_HEAD(, client) put_off;
    const client *favoured; /* was put off, and may render in this turn */
    uint64_t turn_us, rest_until_us;
    bool resting, unfinished;
};

static void note_connection(void *context, struct MHD_Connection *connection, void **own,
                            enum MHD_ConnectionNotificationCode code)
{
    pskv_http *http = context;
    client *each = *own;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        TAILQ_REMOVE(&http->clients, each, link);
        http->num_clients--;
        free(each);
        return;
    }
    *own = each = pskv_memory_new(1, sizeof *each);
    each->connection = connection;
    each->descriptor =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    TAILQ_INSERT_TAIL(&http->clients, each, link);
    http->num_clients++;
}

static client *client_of(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static const char *header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

static bool has_body(struct MHD_Connection *connection)
{
    const char *length = header(connection, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return (length && strcmp(length, "0") != 0) ||
           header(connection, MHD_HTTP_HEADER_TRANSFER_ENCODING);
}

/* The HTTP status with which to refuse a request, or 0 to accept it. */
static unsigned screen(const pskv_http *http, struct MHD_Connection *connection, const char *path,
                       const char *method, const char **why)
{
    *why = "this endpoint is read-only: use GET";
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return MHD_HTTP_METHOD_NOT_ALLOWED;
    *why = "a request has no body here";
    if (has_body(connection))
        return MHD_HTTP_BAD_REQUEST;
    *why = "without a token, only localhost is served: set PSKV_HTTP_TOKEN to use another name";
    if (!pskv_gate_admits_host(&http->gate, header(connection, MHD_HTTP_HEADER_HOST)))
        return MHD_HTTP_FORBIDDEN;
    if (strcmp(path, "/healthz") == 0)
        return 0;
    *why = "give PSKV_HTTP_TOKEN as a bearer token, or in a browser as the password";
    if (!pskv_gate_admits_authorization(&http->gate,
                                        header(connection, MHD_HTTP_HEADER_AUTHORIZATION)))
        return MHD_HTTP_UNAUTHORIZED;
    /* /metrics is open to other users, since Prometheus runs as a user of its own. */
    *why = "without a token, only the job's own user gets more than /healthz and /metrics: start "
           "the job with PSKV_HTTP_TOKEN to let others in";
    if (strcmp(path, "/metrics") != 0 &&
        !pskv_gate_admits_user(&http->gate, client_of(connection)->descriptor))
        return MHD_HTTP_FORBIDDEN;
    return 0;
}

static enum MHD_Result take_request(void *context, struct MHD_Connection *connection,
                                    const char *path, const char *method, const char *version,
                                    const char *body, size_t *body_bytes, void **request)
{
    (void)version, (void)body, (void)body_bytes;
    pskv_http *http = context;
    /* libmicrohttpd calls twice. Answering the first call closes the connection, body unread. */
    if (!*request) {
        const char *why;
        unsigned refusal = screen(http, connection, path, method, &why);
        *request = http;
        return refusal ? pskv_routes_refuse(connection, refusal, why) : MHD_YES;
    }
    client *each = client_of(connection);
    TAILQ_REMOVE(&http->clients, each, link);
    TAILQ_INSERT_TAIL(&http->clients, each, link);
    uint64_t now_us = pskv_clock_us();
    bool may_render = each == http->favoured ||
                      (STAILQ_EMPTY(&http->put_off) && now_us - http->turn_us < TURN_US);
    bool shows_names =
        strcmp(path, "/metrics") == 0 && pskv_gate_admits_user(&http->gate, each->descriptor);
    enum MHD_Result result = MHD_YES;
    if (!pskv_routes_answer(http->routes, connection, path, shows_names, may_render, now_us,
                            &result)) {
        each->put_off = true;
        STAILQ_INSERT_TAIL(&http->put_off, each, queue_link);
        MHD_suspend_connection(connection);
    }
    return result;
}

static const client *resume_next(pskv_http *http)
{
    client *next = STAILQ_FIRST(&http->put_off);
    if (next) {
        STAILQ_REMOVE_HEAD(&http->put_off, queue_link);
        next->put_off = false;
        MHD_resume_connection(next->connection);
    }
    return next;
}

/* Closes the idlest connection, so that silent or slow clients cannot lock out the others. */
static void make_room(pskv_http *http)
{
    client *idlest = TAILQ_FIRST(&http->clients);
    while (idlest && idlest->put_off)
        idlest = TAILQ_NEXT(idlest, link);
    if (idlest)
        shutdown(idlest->descriptor, SHUT_RDWR);
}

/* Accepts only one connection, since a TLS handshake takes milliseconds. */
static void admit(pskv_http *http, int listener)
{
    if (http->num_clients >= MAX_CONNECTIONS) {
        make_room(http);
        return;
    }
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    int descriptor =
        accept4(listener, (struct sockaddr *)&address, &size, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (descriptor >= 0)
        MHD_add_connection(http->daemon, descriptor, (struct sockaddr *)&address, size);
}

/* The thread's processor time. By the wall clock, a loaded host would lengthen the rests too. */
static uint64_t worked_us(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * PSKV_SECOND + (uint64_t)time.tv_nsec / 1000;
}

static int daemon_timeout_ms(const pskv_http *http, int timeout_ms)
{
    MHD_UNSIGNED_LONG_LONG due_ms;
    if (http->unfinished)
        return 0;
    if (MHD_get_timeout(http->daemon, &due_ms) == MHD_YES && due_ms < (unsigned)timeout_ms)
        return (int)due_ms;
    return timeout_ms;
}

void pskv_http_serve(pskv_http *http)
{
    http->turn_us = pskv_clock_us();
    http->resting = http->turn_us < http->rest_until_us;
    struct epoll_event ready;
    bool woken = !http->resting && epoll_wait(http->epoll, &ready, 1, 0) == 1;
    if (http->resting || (!woken && daemon_timeout_ms(http, 1) > 0))
        return;
    uint64_t before_us = worked_us();
    if (woken && ready.data.fd >= 0)
        admit(http, ready.data.fd);
    http->favoured = resume_next(http);
    MHD_run(http->daemon);
    http->unfinished = !STAILQ_EMPTY(&http->put_off);
    http->rest_until_us = pskv_clock_us() + REST_FACTOR * (worked_us() - before_us);
    http->resting = true;
}

int pskv_http_descriptor(const pskv_http *http)
{
    return http->resting ? -1 : http->epoll;
}

int pskv_http_timeout_ms(const pskv_http *http, int timeout_ms)
{
    if (http->resting)
        return PSKV_MIN(timeout_ms, pskv_clock_timeout_ms(pskv_clock_us(), http->rest_until_us));
    return daemon_timeout_ms(http, timeout_ms);
}

void pskv_http_linger(pskv_http *http)
{
    uint64_t ended_us = pskv_clock_us(), until_us = ended_us + WATCHED_US;
    uint64_t watched_us = pskv_routes_watched_us(http->routes);
    if (watched_us == 0 || ended_us - watched_us > WATCHED_US)
        return;
    for (uint64_t now_us = ended_us; now_us < until_us && !pskv_program_stop_signal();
         now_us = pskv_clock_us()) {
        pskv_http_serve(http);
        watched_us = pskv_routes_watched_us(http->routes);
        if (watched_us > ended_us + REFRESH_US)
            until_us = PSKV_MIN(until_us, PSKV_MAX(ended_us + LINGER_US, watched_us + REFRESH_US));
        struct pollfd wanted = {.fd = pskv_http_descriptor(http), .events = POLLIN};
        poll(&wanted, 1, pskv_http_timeout_ms(http, pskv_clock_timeout_ms(now_us, until_us)));
    }
}

static pskv_status read_pem(const char *path, char **text, pskv_error *error)
{
    *text = pskv_memory_new(MAX_PEM_BYTES + 1, 1);
    FILE *file = fopen(path, "re");
    size_t size = file ? fread(*text, 1, MAX_PEM_BYTES, file) : 0;
    int cause = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (size == 0 || cause)
        return pskv_fail(error, PSKV_ERR_CONFIG, "cannot read %s: %s", path,
                         cause ? strerror(cause) : "it is empty");
    return PSKV_OK;
}

static pskv_status read_certificate(pskv_http *http, const pskv_settings *settings,
                                    pskv_error *error)
{
    if (!settings->http_cert && settings->http_key)
        return pskv_fail(error, PSKV_ERR_CONFIG, "PSKV_HTTP_KEY needs PSKV_HTTP_CERT");
    if (!settings->http_cert)
        return PSKV_OK;
    if (MHD_is_feature_supported(MHD_FEATURE_TLS) != MHD_YES)
        return pskv_fail(error, PSKV_ERR_CONFIG, "this libmicrohttpd was built without TLS");
    if (read_pem(settings->http_cert, &http->certificate, error) != PSKV_OK)
        return PSKV_ERR_CONFIG;
    return read_pem(settings->http_key ? settings->http_key : settings->http_cert, &http->key,
                    error);
}

static bool watch(const pskv_http *http, int descriptor, int tag)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = tag};
    return epoll_ctl(http->epoll, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

static pskv_status start_daemon(pskv_http *http, pskv_error *error)
{
    struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, http->certificate},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, http->key},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
        {MHD_OPTION_END, 0, NULL},
    };
    unsigned flags = MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME |
                     (http->certificate ? MHD_USE_TLS : 0);
    /* clang-format off */
    http->daemon = MHD_start_daemon(flags, 0, NULL, NULL, take_request, http,
        MHD_OPTION_NOTIFY_CONNECTION, note_connection, http,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)(2 * MAX_CONNECTIONS),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_TIMEOUT_S,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, REQUEST_BYTES,
        MHD_OPTION_ARRAY, http->certificate ? tls : &tls[PSKV_COUNT(tls) - 1],
        MHD_OPTION_END);
    /* clang-format on */
    if (!http->daemon && http->certificate)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "PSKV_HTTP_CERT and PSKV_HTTP_KEY must hold a certificate and its own "
                         "private key, in PEM and without a passphrase");
    http->epoll = http->daemon ? epoll_create1(EPOLL_CLOEXEC) : -1;
    bool ready =
        http->epoll >= 0 &&
        watch(http, MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, -1);
    for (size_t i = 0; ready && i < http->gate.num_listeners; i++)
        ready = watch(http, http->gate.listeners[i], http->gate.listeners[i]);
    return ready ? PSKV_OK
                 : pskv_fail(error, PSKV_ERR_SYSTEM, "cannot start serving: %s", strerror(errno));
}

pskv_status pskv_http_open(const pskv_settings *settings, const pskv_monitor *monitor,
                           pskv_http **http, pskv_error *error)
{
    *http = NULL;
    if (strcmp(settings->http, "off") == 0)
        return PSKV_OK;
    pskv_http *made = pskv_memory_new(1, sizeof *made);
    made->epoll = -1;
    made->routes = pskv_routes_new(monitor);
    TAILQ_INIT(&made->clients);
    STAILQ_INIT(&made->put_off);
    if (pskv_gate_open(&made->gate, settings, error) != PSKV_OK ||
        read_certificate(made, settings, error) != PSKV_OK ||
        start_daemon(made, error) != PSKV_OK) {
        pskv_error_prefix(error, "PSKV_HTTP");
        pskv_http_close(made);
        return error->status;
    }
    *http = made;
    return PSKV_OK;
}

void pskv_http_close(pskv_http *http)
{
    if (!http)
        return;
    while (resume_next(http))
        continue;
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    if (http->epoll >= 0)
        close(http->epoll);
    pskv_routes_free(http->routes);
    pskv_gate_close(&http->gate);
    free(http->certificate);
    free(http->key);
    free(http);
}

const char *pskv_http_url(const pskv_http *http)
{
    return http->gate.url;
}
