/* Network addresses as users and peers name them. */
#pragma once

#include "common/base/text.h"
#include "common/net/session/types.h"

/* The numeric address of an interface, IPv4 for choice, or this host's address in a subnet such as
 * 10.1.0.0/16. The error lists the interfaces. */
pskv_status pskv_address_of_interface(const char *interface, char address[PSKV_ADDRESS_BYTES],
                                      pskv_error *error);
/* Whether a numeric address is in 127.0.0.0/8 (IPv4-mapped too) or is ::1. */
bool pskv_address_is_loopback(const char *address);

/* Room for any numeric address, with its scope. */
#define PSKV_NUMERIC_ADDRESS_BYTES 64
#define PSKV_MAX_ADDRESSES 8

typedef struct pskv_addresses {
    size_t count;
    char text[PSKV_MAX_ADDRESSES][PSKV_NUMERIC_ADDRESS_BYTES];
} pskv_addresses;

/* The numeric addresses of a name or an address: at least one, in the resolver's order. A name
 * takes as long as the name service does, or fails at once with `numeric_only`. */
pskv_status pskv_address_resolve(const char *host, bool numeric_only, pskv_addresses *addresses,
                                 pskv_error *error);

/* One end of a TCP connection. An IPv4-mapped address is given as IPv4. */
typedef struct pskv_endpoint {
    char address[PSKV_NUMERIC_ADDRESS_BYTES];
    uint16_t port;
} pskv_endpoint;

/* Both are false unless `descriptor` is an Internet socket that has such an end. */
bool pskv_endpoint_local(int descriptor, pskv_endpoint *endpoint);
bool pskv_endpoint_remote(int descriptor, pskv_endpoint *endpoint);
/* "host:port", with an IPv6 address in brackets. */
pskv_phrase pskv_phrase_endpoint(const char *host, uint16_t port);
