/* What a net (common/net/net.h) is configured with, and what it reports. */
#pragma once

#include "common/base/log.h"
#include "common/base/message.h"
#include "common/net/shm/region.h"
#include "pskv.h"

typedef enum pskv_security {
    PSKV_SECURITY_AUTO, /* encrypt, unless the peer asks for auth */
    PSKV_SECURITY_ENCRYPT,
    PSKV_SECURITY_AUTH,
    PSKV_SECURITY_NONE
} pskv_security;

#define PSKV_MAX_CONNECTIONS 16

/* Copied by pskv_net_create. */
typedef struct pskv_net_config {
    uint32_t protocol; /* peers with another number are refused */
    pskv_security security;
    const char *secret; /* may be NULL or empty only if security is NONE */
    /* Shared memory for each direction of a link within a host; 0 never shares. */
    size_t shared_bytes;
    pskv_region *region; /* memory to lend to listeners on this host; borrowed, or NULL */
    int io_threads;      /* ZeroMQ's; if more than one, as many again seal and open large records */
    /* TCP connections for each dialled peer that shares no memory; 0 is 1. */
    int connections;
    pskv_log log;
    int handshake_ms;        /* for a connection to become a session; 0 is 10 s */
    uint64_t key_life_bytes; /* sealed under one key; 0 is the most, 32 GiB */
} pskv_net_config;

#define PSKV_ADDRESS_BYTES 256

typedef enum pskv_net_event_type {
    PSKV_NET_UP,      /* the handshake is complete */
    PSKV_NET_MESSAGE, /* `message` is now the caller's; its `peer` is set */
    PSKV_NET_DOWN,    /* after an UP, and after every message that the session delivered */
    /* One side turned the other away; `error` says why, and names the address. A dialler is told
     * of what a retry cannot mend: another secret, version or security setting. A listener is
     * told of strangers and of forged frames, with `peer` 0. A refused dialler tries again every
     * second, and is told each time. */
    PSKV_NET_REFUSED
} pskv_net_event_type;

typedef struct pskv_net_event {
    pskv_net_event_type type;
    uint64_t peer;
    pskv_message *message;
    const pskv_error *error; /* valid until the next call on the net */
} pskv_net_event;

typedef struct pskv_net_peer_info {
    char address[PSKV_ADDRESS_BYTES];       /* numeric, of the other end */
    char local_address[PSKV_ADDRESS_BYTES]; /* numeric, of this end */
    bool encrypted, same_host, shared_memory;
    char trouble[160]; /* why the last attempt to connect failed; empty if none did */
} pskv_net_peer_info;

typedef struct pskv_net_counters {
    uint64_t sent_bytes, received_bytes; /* headers and payloads, whichever way they travel */
    uint64_t shared_bytes;               /* the part of both that went through shared memory */
    uint64_t refused;                    /* connections and frames */
} pskv_net_counters;
