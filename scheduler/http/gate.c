#include "scheduler/http/gate.h"

#include <ctype.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/net/port.h"
#include "scheduler/http/peer_user.h"

#define MIN_TOKEN_BYTES 16
/* The kernel holds a new connection until its client sends something, for at most this long. */
#define DEFER_ACCEPT_S 5

/* Splits off HOST or [HOST], and returns the rest of the text, or NULL if it is malformed. */
static const char *split_host(const char *text, char host[PSKV_ADDRESS_BYTES])
{
    bool bracketed = text[0] == '[';
    text += bracketed;
    size_t length = strcspn(text, bracketed ? "]" : ":");
    if (length == 0 || length >= PSKV_ADDRESS_BYTES || (bracketed && !text[length]))
        return NULL;
    *(char *)mempcpy(host, text, length) = '\0';
    return text + length + bracketed;
}

static pskv_status read_address(const char *text, char *host, uint16_t *port, pskv_error *error)
{
    const char *rest = split_host(text, host);
    char *end = NULL;
    unsigned long number = 0;
    if (rest && rest[0] == ':' && isdigit((unsigned char)rest[1]))
        number = strtoul(rest + 1, &end, 10);
    if (!end || *end || number > UINT16_MAX)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "expected HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080, or off, but "
                         "found %s",
                         pskv_quote(text).text);
    *port = (uint16_t)number;
    return PSKV_OK;
}

static pskv_status read_token_file(const char *path, char *text, size_t capacity, pskv_error *error)
{
    FILE *file = fopen(path, "re");
    size_t size = file ? fread(text, 1, capacity - 1, file) : 0;
    int cause = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (cause)
        return pskv_fail(error, PSKV_ERR_CONFIG, "cannot read the token file %s: %s", path,
                         strerror(cause));
    while (size > 0 && isspace((unsigned char)text[size - 1]))
        size--;
    text[size] = '\0';
    return PSKV_OK;
}

pskv_status pskv_gate_read_token(const pskv_settings *settings,
                                 char token[PSKV_MAX_TOKEN_BYTES + 1], pskv_error *error)
{
    char text[2 * PSKV_MAX_TOKEN_BYTES];
    const char *source = settings->http_token_file ? settings->http_token_file : "PSKV_HTTP_TOKEN";
    token[0] = '\0';
    if (!settings->http_token_file && !settings->http_token)
        return PSKV_OK;
    if (!settings->http_token_file)
        pskv_text_copy(text, sizeof text, settings->http_token);
    else if (read_token_file(source, text, sizeof text, error) != PSKV_OK)
        return PSKV_ERR_CONFIG;
    size_t length = 0;
    while (text[length] > ' ' && text[length] <= '~')
        length++;
    if (text[length] || length < MIN_TOKEN_BYTES || length > PSKV_MAX_TOKEN_BYTES)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s: the token must have %d to %d ASCII characters and no space; make one "
                         "with `openssl rand -hex 16`",
                         source, MIN_TOKEN_BYTES, PSKV_MAX_TOKEN_BYTES);
    if (strcmp(text, settings->secret_text) == 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "%s: the token must not be the job's secret, as it travels in HTTP",
                         source);
    memcpy(token, text, length + 1);
    return PSKV_OK;
}

static pskv_status check_reach(const pskv_gate *gate, const pskv_addresses *addresses,
                               pskv_error *error)
{
    for (size_t i = 0; i < addresses->count && !gate->token[0]; i++)
        if (!pskv_address_is_loopback(addresses->text[i]))
            return pskv_fail(error, PSKV_ERR_CONFIG,
                             "%s is not loopback, so it needs a token: set PSKV_HTTP_TOKEN to the "
                             "output of `openssl rand -hex 16`, or PSKV_HTTP_TOKEN_FILE",
                             gate->host);
    return PSKV_OK;
}

pskv_status pskv_gate_open(pskv_gate *gate, const pskv_settings *settings, pskv_error *error)
{
    *gate = (pskv_gate){0};
    uint16_t number = 0;
    pskv_port port;
    pskv_addresses addresses;
    if (read_address(settings->http, gate->host, &number, error) != PSKV_OK ||
        pskv_gate_read_token(settings, gate->token, error) != PSKV_OK ||
        pskv_port_find_addresses(gate->host, &addresses, error) != PSKV_OK ||
        check_reach(gate, &addresses, error) != PSKV_OK ||
        pskv_port_open(gate->host, &addresses, number, number, &port, error) != PSKV_OK)
        return error->status;
    for (; gate->num_listeners < port.count; gate->num_listeners++) {
        int listener = port.descriptors[gate->num_listeners], wait_s = DEFER_ACCEPT_S;
        setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &wait_s, sizeof wait_s);
        gate->listeners[gate->num_listeners] = listener;
    }
    bool everywhere = strcmp(gate->host, "0.0.0.0") == 0 || strcmp(gate->host, "::") == 0;
    snprintf(gate->url, sizeof gate->url, "%s://%s/", settings->http_cert ? "https" : "http",
             pskv_phrase_endpoint(everywhere ? settings->host : gate->host, port.number).text);
    return PSKV_OK;
}

void pskv_gate_close(pskv_gate *gate)
{
    while (gate->num_listeners > 0)
        close(gate->listeners[--gate->num_listeners]);
    OPENSSL_cleanse(gate->token, sizeof gate->token);
}

/* A foreign web page can make its own name resolve to loopback, but cannot change the name that
 * the browser then sends. Any port will do, as a tunnel changes it. */
bool pskv_gate_admits_host(const pskv_gate *gate, const char *host)
{
    char name[PSKV_ADDRESS_BYTES];
    if (gate->token[0] || !host)
        return true;
    return split_host(host, name) &&
           (strcasecmp(name, "localhost") == 0 || strcasecmp(name, gate->host) == 0 ||
            pskv_address_is_loopback(name));
}

bool pskv_gate_admits_user(const pskv_gate *gate, int connection)
{
    uid_t user;
    return gate->token[0] || (pskv_peer_user(connection, &user) && user == geteuid());
}

static bool is_token(const pskv_gate *gate, const char *given)
{
    size_t length = strlen(gate->token);
    return strlen(given) == length && CRYPTO_memcmp(given, gate->token, length) == 0;
}

bool pskv_gate_admits_authorization(const pskv_gate *gate, const char *authorization)
{
    if (!gate->token[0])
        return true;
    if (!authorization)
        return false;
    const char *credentials = authorization + strcspn(authorization, " ");
    credentials += strspn(credentials, " ");
    if (strncasecmp(authorization, "Bearer ", 7) == 0)
        return is_token(gate, credentials);
    /* A browser cannot send a bearer token, so it gives it as any user's password. */
    unsigned char pair[4 * PSKV_MAX_TOKEN_BYTES] = {0};
    size_t length = strlen(credentials);
    if (strncasecmp(authorization, "Basic ", 6) != 0 || length >= sizeof pair ||
        EVP_DecodeBlock(pair, (const unsigned char *)credentials, (int)length) < 0)
        return false;
    const char *colon = strchr((const char *)pair, ':');
    return colon && is_token(gate, colon + 1);
}
