/* Listening sockets. They are made here and handed to ZeroMQ, which can bind neither a name nor a
 * range of ports, and does not say which of several addresses failed. */
#pragma once

#include "common/net/address.h"
#include "common/net/node.h"

typedef struct pskv_port {
    uint16_t number;
    size_t count;
    int descriptors[PSKV_MAX_ADDRESSES];
} pskv_port;

/* Listens on one port at every address of `host` that this machine has, as pskv_net_listen
 * describes. The descriptors are the caller's. */
pskv_status pskv_port_open(const pskv_node *node, const char *host, uint16_t first, uint16_t last,
                           pskv_port *port, pskv_error *error);
