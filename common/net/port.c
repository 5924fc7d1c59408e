#include "common/net/port.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"

/* The kernel lowers it to its own limit. */
#define BACKLOG 65535
/* A port that the kernel picked for one address may be taken at another. */
#define ANY_PORT_TRIES 32

/* The descriptor, or minus an errno. */
static int listen_at(const char *address, uint16_t port)
{
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found,
        hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    if (getaddrinfo(address, service, &hints, &found) != 0)
        return -EADDRNOTAVAIL;
    int on = 1;
    int descriptor = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool listening = descriptor >= 0 &&
                     setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                     (found->ai_family != AF_INET6 ||
                      setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on) == 0) &&
                     bind(descriptor, found->ai_addr, found->ai_addrlen) == 0 &&
                     listen(descriptor, BACKLOG) == 0;
    int result = listening ? descriptor : -errno;
    if (!listening && descriptor >= 0)
        close(descriptor);
    freeaddrinfo(found);
    return result;
}

static bool is_missing_address(int failure)
{
    return failure == EADDRNOTAVAIL || failure == EAFNOSUPPORT;
}

/* Returns 0 or an errno. */
static int listen_at_all(const pskv_addresses *addresses, uint16_t number, pskv_port *port)
{
    *port = (pskv_port){.number = number};
    for (size_t i = 0; i < addresses->count; i++) {
        int result = listen_at(addresses->text[i], port->number);
        pskv_endpoint bound;
        if (result >= 0) {
            port->descriptors[port->count++] = result;
            if (pskv_endpoint_local(result, &bound))
                port->number = bound.port;
        } else if (!is_missing_address(-result)) {
            while (port->count)
                close(port->descriptors[--port->count]);
            return -result;
        }
    }
    return port->count ? 0 : EADDRNOTAVAIL;
}

pskv_status pskv_port_find_addresses(const char *host, pskv_addresses *addresses, pskv_error *error)
{
    pskv_status status = host ? pskv_address_resolve(host, false, addresses, error) : PSKV_OK;
    if (!host || (status == PSKV_OK && strcmp(addresses->text[0], "::") == 0))
        *addresses = (pskv_addresses){2, {"0.0.0.0", "::"}};
    return status;
}

static pskv_status explain(int failure, const char *host, uint16_t first, uint16_t last,
                           pskv_error *error)
{
    char place[PSKV_ADDRESS_BYTES + 32] = "";
    if (first == last)
        pskv_text_append(place, sizeof place, first ? "port %u" : "any port", first);
    else
        pskv_text_append(place, sizeof place, "ports %u-%u", first, last);
    if (host)
        pskv_text_append(place, sizeof place, " of %s", host);
    const char *reason = strerror(failure);
    if (failure == EADDRINUSE)
        reason = first == last ? "the port is already in use; stop what holds it, or choose another"
                               : "every one is already in use; give a wider range";
    else if (is_missing_address(failure))
        reason = "that is not an address of this host";
    return pskv_fail(error, PSKV_ERR_NETWORK, "cannot listen on %s: %s", place, reason);
}

pskv_status pskv_port_open(const char *host, const pskv_addresses *addresses, uint16_t first,
                           uint16_t last, pskv_port *port, pskv_error *error)
{
    if (first > last)
        return pskv_fail(error, PSKV_ERR_CONFIG, "the range of ports %u-%u is empty", first, last);
    unsigned tries = last ? last - first + 1u : ANY_PORT_TRIES;
    int failure = EADDRINUSE;
    for (unsigned i = 0; i < tries && (failure == EADDRINUSE || failure == EACCES); i++)
        failure = listen_at_all(addresses, last ? (uint16_t)(first + i) : 0, port);
    return failure ? explain(failure, host, first, last, error) : PSKV_OK;
}
