/* Where the HTTP endpoint listens, and whom it answers. */
#pragma once

#include "common/config/settings.h"
#include "common/net/address.h"

#define PSKV_MAX_TOKEN_BYTES 256

typedef struct pskv_gate {
    char host[PSKV_ADDRESS_BYTES]; /* as PSKV_HTTP names it */
    char url[PSKV_ADDRESS_BYTES + 32];
    char token[PSKV_MAX_TOKEN_BYTES + 1]; /* empty if there is none */
    size_t num_listeners;
    int listeners[PSKV_MAX_ADDRESSES];
} pskv_gate;

/* Listens where the settings say. Close the gate whether or not this succeeds. */
pskv_status pskv_gate_open(pskv_gate *gate, const pskv_settings *settings, pskv_error *error);
void pskv_gate_close(pskv_gate *gate);

/* Reads PSKV_HTTP_TOKEN or its file. `token` is left empty if neither is set. */
pskv_status pskv_gate_read_token(const pskv_settings *settings,
                                 char token[PSKV_MAX_TOKEN_BYTES + 1], pskv_error *error);

/* Without a token, only a process of the scheduler's own user may be at the other end. */
bool pskv_gate_admits_user(const pskv_gate *gate, int connection);
/* These take the value of the request's Host or Authorization header, or NULL. */
bool pskv_gate_admits_host(const pskv_gate *gate, const char *host);
bool pskv_gate_admits_authorization(const pskv_gate *gate, const char *authorization);
