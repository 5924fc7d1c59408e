/* Listening sockets. They are made here and handed to ZeroMQ, which can bind neither a name nor a
 * range of ports, and does not say which of several addresses failed. */
#pragma once

#include "common/net/address.h"

typedef struct pskv_port {
    uint16_t number;
    size_t count;
    int descriptors[PSKV_MAX_ADDRESSES];
} pskv_port;

/* The addresses to listen on for `host`, which is as pskv_net_listen takes it. */
pskv_status pskv_port_find_addresses(const char *host, pskv_addresses *addresses,
                                     pskv_error *error);
/* Listens on one port of the range, at each of the addresses that this machine has. `host` is for
 * messages. The descriptors are the caller's. */
pskv_status pskv_port_open(const char *host, const pskv_addresses *addresses, uint16_t first,
                           uint16_t last, pskv_port *port, pskv_error *error);
