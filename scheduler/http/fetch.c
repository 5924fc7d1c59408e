#include "scheduler/http/fetch.h"

#include <openssl/err.h>
#include <openssl/http.h>
#include <openssl/httperr.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "scheduler/http/gate.h"

#define TIMEOUT_S 10
#define MAX_ANSWER_BYTES ((size_t)16 << 20)

typedef struct session {
    char *host, *port, *path; /* an IPv6 address is in brackets */
    int uses_tls;
    SSL_CTX *trust;
    SSL *tls;
    BIO *link;
    STACK_OF(CONF_VALUE) * headers;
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
    if (strstr(detail, "code=401"))
        return pskv_fail(error, PSKV_ERR_REFUSED,
                         "it wants the job's token: set PSKV_HTTP_TOKEN or PSKV_HTTP_TOKEN_FILE");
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
    /* Blocking, so that a refusal is told at once rather than tried until the timeout. */
    if (BIO_do_connect(self->link) <= 0)
        return explain(self, error);
    BIO_socket_nbio((int)BIO_get_fd(self->link, NULL), 1);
    if (self->uses_tls && !add_tls(self, settings->http_cert))
        return pskv_fail(error, PSKV_ERR_CONFIG, "cannot load the certificate %s",
                         settings->http_cert ? settings->http_cert : "authorities");
    return PSKV_OK;
}

static size_t read_some(void *buffer, size_t capacity, void *context)
{
    BIO *body = context;
    int size;
    while ((size = BIO_read(body, buffer, (int)capacity)) <= 0 && BIO_should_retry(body) &&
           BIO_wait(body, time(NULL) + TIMEOUT_S, 10) > 0)
        continue;
    return (size_t)PSKV_MAX(size, 0);
}

static pskv_status ask(session *self, json_t **status, pskv_error *error)
{
    char path[1024] = "";
    size_t length = strlen(self->path);
    if (length >= 7 && strcmp(self->path + length - 7, "/status") == 0)
        length -= 7;
    length -= length > 0 && self->path[length - 1] == '/';
    pskv_text_append(path, sizeof path, "%.*s/status", (int)length, self->path);
    BIO *body = OSSL_HTTP_transfer(NULL, self->host, self->port, path, 0, NULL, NULL, self->link,
                                   self->link, NULL, NULL, 0, self->headers, NULL, NULL, NULL, 0,
                                   MAX_ANSWER_BYTES, TIMEOUT_S, 0);
    if (!body)
        return explain(self, error);
    *status = json_load_callback(read_some, body, JSON_DISABLE_EOF_CHECK, NULL);
    BIO_free(body);
    if (json_is_string(json_object_get(*status, "diagnosis")))
        return PSKV_OK;
    json_decref(*status);
    return pskv_fail(error, PSKV_ERR_REFUSED, "its answer is not that of a pskv scheduler");
}

static pskv_status converse(session *self, const char *url, const pskv_settings *settings,
                            json_t **status, pskv_error *error)
{
    char token[PSKV_MAX_TOKEN_BYTES + 1], bearer[sizeof token + 8];
    if (!OSSL_HTTP_parse_url(url, &self->uses_tls, NULL, &self->host, &self->port, NULL,
                             &self->path, NULL, NULL))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "expected a URL such as http://127.0.0.1:8080/");
    if (pskv_gate_read_token(settings, token, error) != PSKV_OK ||
        connect_to(self, settings, error) != PSKV_OK)
        return error->status;
    snprintf(bearer, sizeof bearer, "Bearer %s", token);
    if (token[0])
        X509V3_add_value("Authorization", bearer, &self->headers);
    return ask(self, status, error);
}

pskv_status pskv_fetch_status(const char *url, const pskv_settings *settings, json_t **status,
                              pskv_error *error)
{
    session self = {0};
    pskv_status result = converse(&self, url, settings, status, error);
    if (result != PSKV_OK)
        pskv_error_prefix(error, "cannot get the status from %s", url);
    sk_CONF_VALUE_pop_free(self.headers, X509V3_conf_free);
    BIO_free_all(self.link);
    SSL_CTX_free(self.trust);
    OPENSSL_free(self.host);
    OPENSSL_free(self.port);
    OPENSSL_free(self.path);
    return result;
}
