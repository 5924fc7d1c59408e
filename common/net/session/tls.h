/* What the job's secret is used for: the token that ZeroMQ's handshake asks for, and the TLS 1.3
 * handshake in which two peers prove that they hold it and agree on a session's keys. */
#pragma once

#include "common/net/session/seal.h"
#include "pskv.h"

#define PSKV_TOKEN_BYTES 16
/* The user name in ZeroMQ's handshake, and the identity of the pre-shared key. */
#define PSKV_IDENTITY "pskv"
/* In place of the token, from a node that has no secret. */
#define PSKV_NO_TOKEN "none"

/* Zeroes mean no secret. The secret itself is not kept. Do not move it once made. */
typedef struct pskv_credentials {
    SSL_CTX *context;
    uint8_t token[PSKV_TOKEN_BYTES];
    uint8_t shared_key[32];
} pskv_credentials;

/* Clear the credentials whether or not this succeeds. */
pskv_status pskv_credentials_init(pskv_credentials *credentials, const char *secret,
                                  pskv_error *error);
void pskv_credentials_clear(pskv_credentials *credentials);

/* One side of a handshake, to be freed with SSL_free. NULL when memory is refused. */
SSL *pskv_tls_new(const pskv_credentials *credentials, bool client);
/* Takes the peer's bytes and writes the reply; `*reply_size` is first the room. False if the
 * handshake has failed. */
bool pskv_tls_step(SSL *tls, const uint8_t *input, size_t input_size, uint8_t *reply,
                   size_t *reply_size);
/* Keys both seals. False unless the handshake is complete and the peer has proved the secret.
 * The keys depend on `protocol`, as that number travels in clear and could be changed. */
bool pskv_tls_export(SSL *tls, uint32_t protocol, pskv_seal *sending, pskv_seal *receiving);
