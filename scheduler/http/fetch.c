#include "scheduler/http/fetch.h"

#include <openssl/err.h>
#include <openssl/http.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "scheduler/http/gate.h"

#define TIMEOUT_S 10
#define MAX_ANSWER_BYTES ((size_t)16 << 20)

typedef struct session {
    char *host, *port, *path; /* an IPv6 address is in brackets */
    int uses_tls;
    SSL_CTX *trust;
    SSL *tls;
    BIO *link;
    time_t deadline;
} session;

/* The first cause among OpenSSL's errors. */
static pskv_status explain(const session *self, pskv_error *error)
{
    long verdict = self->tls ? SSL_get_verify_result(self->tls) : X509_V_OK;
    if (verdict != X509_V_OK)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "its certificate is not trusted (%s): set PSKV_HTTP_CERT to a copy, and "
                         "use a name that it holds",
                         X509_verify_cert_error_string(verdict));
    const char *detail = "";
    unsigned long code = ERR_get_error_all(NULL, NULL, NULL, &detail, NULL);
    if (ERR_SYSTEM_ERROR(code))
        return pskv_fail(error, PSKV_ERR_NETWORK, "%s: the job has ended, or is elsewhere",
                         strerror(ERR_GET_REASON(code)));
    const char *reason = ERR_reason_error_string(code);
    return pskv_fail(error, PSKV_ERR_NETWORK, "%s%s%s", reason ? reason : "no answer",
                     detail[0] ? ": " : "", detail);
}

static bool add_tls(session *self, const char *certificate)
{
    char name[PSKV_ADDRESS_BYTES];
    pskv_text_copy(name, sizeof name, self->host + (self->host[0] == '['));
    name[strcspn(name, "]")] = '\0';
    self->trust = pskv_memory_must_have(SSL_CTX_new(TLS_client_method()));
    SSL_CTX_set_verify(self->trust, SSL_VERIFY_PEER, NULL);
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(self->trust), X509_V_FLAG_PARTIAL_CHAIN);
    if (!SSL_CTX_set_default_verify_paths(self->trust) ||
        (certificate && !SSL_CTX_load_verify_file(self->trust, certificate)))
        return false;
    self->link = BIO_push(pskv_memory_must_have(BIO_new_ssl(self->trust, 1)), self->link);
    BIO_get_ssl(self->link, &self->tls);
    return SSL_set1_host(self->tls, name) && SSL_set_tlsext_host_name(self->tls, name);
}

static pskv_status connect_to(session *self, const pskv_settings *settings, pskv_error *error)
{
    self->link = pskv_memory_must_have(BIO_new_connect(self->host));
    BIO_set_conn_port(self->link, self->port);
    /* The connect blocks, so that a refusal is reported at once and not retried until the
     * timeout. */
    if (BIO_do_connect(self->link) <= 0)
        return explain(self, error);
    BIO_socket_nbio((int)BIO_get_fd(self->link, NULL), 1);
    if (self->uses_tls && !add_tls(self, settings->http_cert))
        return pskv_fail(error, PSKV_ERR_CONFIG, "cannot load the certificate %s",
                         settings->http_cert ? settings->http_cert : "authorities");
    return PSKV_OK;
}

/* After a read or a write that moved nothing: waits for the socket, and says whether to retry. */
static bool may_retry(const session *self)
{
    return BIO_should_retry(self->link) && BIO_wait(self->link, self->deadline, 10) > 0;
}

/* OpenSSL's HTTP client is of no use here: from 3.5 it does not tell an answer's status code. In
 * HTTP/1.0 the answer is simply all that comes until the connection closes. */
static bool send_request(const session *self, const char *token)
{
    char request[2048] = "";
    size_t length = strlen(self->path);
    if (length >= 7 && strcmp(self->path + length - 7, "/status") == 0)
        length -= 7;
    length -= length > 0 && self->path[length - 1] == '/';
    pskv_text_append(request, sizeof request, "GET %.*s/status HTTP/1.0\r\nHost: %s:%s\r\n",
                     (int)length, self->path, self->host, self->port);
    if (token[0])
        pskv_text_append(request, sizeof request, "Authorization: Bearer %s\r\n", token);
    pskv_text_append(request, sizeof request, "\r\n");
    for (const char *rest = request; *rest;) {
        int size = BIO_puts(self->link, rest);
        if (size <= 0 && !may_retry(self))
            return false;
        rest += PSKV_MAX(size, 0);
    }
    return true;
}

/* The caller frees the text, which is empty if nothing came. */
static char *read_answer(const session *self)
{
    char *answer = pskv_memory_new(MAX_ANSWER_BYTES + 1, 1);
    for (size_t size = 0; size < MAX_ANSWER_BYTES;) {
        int more = BIO_read(self->link, answer + size, (int)(MAX_ANSWER_BYTES - size));
        if (more <= 0 && !may_retry(self))
            break;
        size += (size_t)PSKV_MAX(more, 0);
    }
    return answer;
}

static pskv_status understand(char *answer, json_t **status, pskv_error *error)
{
    char *body = strstr(answer, "\r\n\r\n");
    long code = 0;
    if (body && strncmp(answer, "HTTP/", 5) == 0) {
        code = strtol(answer + strcspn(answer, " "), NULL, 10);
        body += 4;
    }
    if (code == 401)
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it wants the job's token: set PSKV_HTTP_TOKEN or PSKV_HTTP_TOKEN_FILE");
    if (code != 0 && code != 200) {
        body[strcspn(body, "\r\n")] = '\0';
        return pskv_fail(error, PSKV_ERR_REFUSED, "it answered %ld: %s", code,
                         pskv_quote(body).text);
    }
    *status = code ? json_loads(body, 0, NULL) : NULL;
    if (json_is_string(json_object_get(*status, "diagnosis")))
        return PSKV_OK;
    json_decref(*status);
    return pskv_fail(error, PSKV_ERR_REFUSED, "its answer is not that of a pskv scheduler");
}

static pskv_status converse(session *self, const char *url, const pskv_settings *settings,
                            json_t **status, pskv_error *error)
{
    char token[PSKV_MAX_TOKEN_BYTES + 1];
    if (!OSSL_HTTP_parse_url(url, &self->uses_tls, NULL, &self->host, &self->port, NULL,
                             &self->path, NULL, NULL))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "expected a URL such as http://127.0.0.1:8080/");
    if (pskv_gate_read_token(settings, token, error) != PSKV_OK ||
        connect_to(self, settings, error) != PSKV_OK)
        return error->status;
    self->deadline = time(NULL) + TIMEOUT_S;
    if (!send_request(self, token))
        return explain(self, error);
    char *answer = read_answer(self);
    bool whole = answer[0] && !BIO_should_retry(self->link);
    pskv_status result = whole ? understand(answer, status, error) : explain(self, error);
    free(answer);
    return result;
}

pskv_status pskv_fetch_status(const char *url, const pskv_settings *settings, json_t **status,
                              pskv_error *error)
{
    session self = {0};
    pskv_status result = converse(&self, url, settings, status, error);
    if (result != PSKV_OK)
        pskv_error_prefix(error, "cannot get the status from %s", url);
    BIO_free_all(self.link);
    SSL_CTX_free(self.trust);
    OPENSSL_free(self.host);
    OPENSSL_free(self.port);
    OPENSSL_free(self.path);
    return result;
}
