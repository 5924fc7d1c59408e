/* The proof that two peers are on one host, and the way memfds pass between them. The dialler opens
 * an abstract Unix socket, and sends its name and a token over the link; the listener connects
 * there and shows the token. Addresses prove nothing: a tunnel makes any peer look like 127.0.0.1.
 * No call here blocks. */
#pragma once

#include "common/base/descriptor.h"

typedef struct pskv_invitation {
    uint8_t name[16], token[16];
} pskv_invitation;

/* Zeroes mean closed. */
typedef struct pskv_rendezvous {
    pskv_descriptor socket;
    pskv_invitation invitation;
} pskv_rendezvous;

/* On failure it stays closed, and its invitation leads nowhere. */
void pskv_rendezvous_open(pskv_rendezvous *rendezvous);
void pskv_rendezvous_close(pskv_rendezvous *rendezvous);
/* For the dialler: whether the token has come. `*file` is then the memfd that came with it, now the
 * caller's, or -1. A listener that passed one is sent `*gift` in return, which is set to -1 unless
 * that was done. */
bool pskv_rendezvous_collect(pskv_rendezvous *rendezvous, int *file, int *gift);

/* For the listener: whether the token was handed to a process of this user, with `file` unless that
 * is -1. If so, close `visit` in the end. */
bool pskv_rendezvous_visit(const pskv_invitation *invitation, int file, pskv_rendezvous *visit);
/* The memfd that the dialler has sent in return, now the caller's; or -1. */
int pskv_rendezvous_take_gift(pskv_rendezvous *visit);
