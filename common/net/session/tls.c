#include "common/net/session/tls.h"

#include <endian.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>

#include "common/base/error.h"

#define EXPORT_LABEL "EXPORTER-pskv-keys"

static SSL_SESSION *new_session(SSL *tls)
{
    static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};
    const pskv_credentials *credentials = SSL_CTX_get_app_data(SSL_get_SSL_CTX(tls));
    const SSL_CIPHER *cipher = SSL_CIPHER_find(tls, aes_128_gcm_sha256);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && cipher &&
        SSL_SESSION_set1_master_key(session, credentials->shared_key,
                                    sizeof credentials->shared_key) &&
        SSL_SESSION_set_cipher(session, cipher) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *tls, const EVP_MD *digest, const unsigned char **identity, size_t *size,
                     SSL_SESSION **session)
{
    (void)digest;
    *identity = (const unsigned char *)PSKV_IDENTITY;
    *size = strlen(PSKV_IDENTITY);
    *session = new_session(tls);
    return *session != NULL;
}

static int find_key(SSL *tls, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
    bool known = size == strlen(PSKV_IDENTITY) && memcmp(identity, PSKV_IDENTITY, size) == 0;
    *session = known ? new_session(tls) : NULL;
    return *session != NULL;
}

static bool configure(SSL_CTX *context, pskv_credentials *credentials)
{
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
    /* One suite and one group, so that a handshake always has the same three flights. */
    return SSL_CTX_set_app_data(context, credentials) && SSL_CTX_set_num_tickets(context, 0) &&
           SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
           SSL_CTX_set1_groups_list(context, "P-256");
}

pskv_status pskv_credentials_init(pskv_credentials *credentials, const char *secret,
                                  pskv_error *error)
{
    /* OpenSSL's clean-up at exit would pull its tables from under a thread that is sealing. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    credentials->context = SSL_CTX_new(TLS_method());
    if (credentials->context && configure(credentials->context, credentials) &&
        pskv_seal_derive(secret, strlen(secret), "token", credentials->token,
                         sizeof credentials->token) &&
        pskv_seal_derive(secret, strlen(secret), "psk", credentials->shared_key,
                         sizeof credentials->shared_key))
        return PSKV_OK;
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    return pskv_fail(error, PSKV_ERR_SYSTEM, "OpenSSL cannot set up TLS 1.3 with AES-GCM: %s",
                     reason ? reason : "it gives no reason");
}

void pskv_credentials_clear(pskv_credentials *credentials)
{
    SSL_CTX_free(credentials->context);
    OPENSSL_cleanse(credentials, sizeof *credentials);
}

SSL *pskv_tls_new(const pskv_credentials *credentials, bool client)
{
    SSL *tls = SSL_new(credentials->context);
    BIO *input = BIO_new(BIO_s_mem()), *output = BIO_new(BIO_s_mem());
    if (!tls || !input || !output) {
        BIO_free(output);
        BIO_free(input);
        SSL_free(tls);
        return NULL;
    }
    SSL_set_bio(tls, input, output);
    if (client) {
        /* No certificate is trusted, so a server cannot show one in place of the secret. */
        SSL_set_verify(tls, SSL_VERIFY_PEER, NULL);
        SSL_set_connect_state(tls);
    } else {
        SSL_set_accept_state(tls);
    }
    return tls;
}

bool pskv_tls_step(SSL *tls, const uint8_t *input, size_t input_size, uint8_t *reply,
                   size_t *reply_size)
{
    ERR_clear_error();
    if (input_size && BIO_write(SSL_get_rbio(tls), input, (int)input_size) != (int)input_size)
        return false;
    int result = SSL_do_handshake(tls);
    bool alive = result == 1 || SSL_get_error(tls, result) == SSL_ERROR_WANT_READ;
    ERR_clear_error();
    size_t pending = BIO_ctrl_pending(SSL_get_wbio(tls));
    if (!alive || pending > *reply_size)
        return false;
    *reply_size = pending;
    return !pending || BIO_read(SSL_get_wbio(tls), reply, (int)pending) == (int)pending;
}

bool pskv_tls_export(SSL *tls, uint32_t protocol, pskv_seal *sending, pskv_seal *receiving)
{
    const uint32_t context = htole32(protocol);
    uint8_t keys[2][PSKV_KEY_BYTES]; /* the client's, then the server's */
    int own = SSL_is_server(tls) ? 1 : 0;
    bool keyed = SSL_is_init_finished(tls) && SSL_session_reused(tls) &&
                 SSL_export_keying_material(tls, (uint8_t *)keys, sizeof keys, EXPORT_LABEL,
                                            strlen(EXPORT_LABEL), (const uint8_t *)&context,
                                            sizeof context, 1) == 1 &&
                 pskv_seal_init(sending, keys[own], true) &&
                 pskv_seal_init(receiving, keys[1 - own], false);
    OPENSSL_cleanse(keys, sizeof keys);
    return keyed;
}
