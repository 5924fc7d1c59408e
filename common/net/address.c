#include "common/net/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

typedef union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_storage room;
} socket_address;

static bool describe(const struct sockaddr *given, pskv_endpoint *endpoint)
{
    if (!given || (given->sa_family != AF_INET && given->sa_family != AF_INET6))
        return false;
    socket_address address = {0};
    socklen_t size = given->sa_family == AF_INET ? sizeof address.v4 : sizeof address.v6;
    memcpy(&address, given, size);
    endpoint->port =
        ntohs(given->sa_family == AF_INET ? address.v4.sin_port : address.v6.sin6_port);
    if (given->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr))
        return inet_ntop(AF_INET, &address.v6.sin6_addr.s6_addr[12], endpoint->address,
                         sizeof endpoint->address) != NULL;
    return getnameinfo(&address.any, size, endpoint->address, sizeof endpoint->address, NULL, 0,
                       NI_NUMERICHOST) == 0;
}

bool pskv_endpoint_local(int descriptor, pskv_endpoint *endpoint)
{
    socket_address address = {0};
    socklen_t size = sizeof address;
    return getsockname(descriptor, &address.any, &size) == 0 && describe(&address.any, endpoint);
}

bool pskv_endpoint_remote(int descriptor, pskv_endpoint *endpoint)
{
    socket_address address = {0};
    socklen_t size = sizeof address;
    return getpeername(descriptor, &address.any, &size) == 0 && describe(&address.any, endpoint);
}

pskv_phrase pskv_phrase_endpoint(const char *host, uint16_t port)
{
    pskv_phrase phrase = {""};
    bool bracket = strchr(host, ':') && host[0] != '[';
    pskv_text_append(phrase.text, sizeof phrase.text, bracket ? "[%s]:%u" : "%s:%u", host, port);
    return phrase;
}

bool pskv_address_is_loopback(const char *address)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, address, &v4) == 1)
        return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, address, &v6) != 1)
        return false;
    return IN6_IS_ADDR_LOOPBACK(&v6) ||
           (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
}

static void add_once(pskv_addresses *addresses, const char *address)
{
    for (size_t i = 0; i < addresses->count; i++)
        if (strcmp(addresses->text[i], address) == 0)
            return;
    if (addresses->count < PSKV_COUNT(addresses->text))
        pskv_text_copy(addresses->text[addresses->count++], sizeof addresses->text[0], address);
}

pskv_status pskv_address_resolve(const char *host, bool numeric_only, pskv_addresses *addresses,
                                 pskv_error *error)
{
    char bare[PSKV_ADDRESS_BYTES];
    size_t length = strlen(host);
    if (length >= sizeof bare)
        return pskv_fail(error, PSKV_ERR_NETWORK, "a host name of %zu bytes is too long", length);
    bool bracketed = length > 2 && host[0] == '[' && host[length - 1] == ']';
    pskv_text_copy(bare, bracketed ? length - 1 : sizeof bare, bracketed ? host + 1 : host);

    struct addrinfo *found,
        hints = {.ai_socktype = SOCK_STREAM, .ai_flags = numeric_only ? AI_NUMERICHOST : 0};
    int result = getaddrinfo(bare, NULL, &hints, &found);
    if (result != 0)
        return pskv_fail(error, PSKV_ERR_NETWORK, "cannot resolve the host name %s: %s",
                         pskv_quote(host).text,
                         result == EAI_SYSTEM ? strerror(errno) : gai_strerror(result));
    pskv_addresses all = {0};
    pskv_endpoint endpoint;
    for (const struct addrinfo *each = found; each; each = each->ai_next)
        if (describe(each->ai_addr, &endpoint))
            add_once(&all, endpoint.address);
    freeaddrinfo(found);
    if (all.count == 0)
        return pskv_fail(error, PSKV_ERR_NETWORK, "the host %s has no Internet address",
                         pskv_quote(host).text);
    *addresses = all;
    return PSKV_OK;
}

/* A link-local address is the last resort: its scope means nothing on another host. */
static int preference(const char *address)
{
    return !strchr(address, ':') ? 3 : !strchr(address, '%') ? 2 : 1;
}

static void list_interfaces(const struct ifaddrs *all, char *list, size_t capacity)
{
    pskv_endpoint endpoint;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next)
        if (describe(each->ifa_addr, &endpoint) && preference(endpoint.address) > 1)
            pskv_text_append(list, capacity, "%s%s (%s)", list[0] ? ", " : "", each->ifa_name,
                             endpoint.address);
}

typedef struct subnet {
    int family;
    unsigned char prefix[sizeof(struct in6_addr)];
    unsigned long bits;
} subnet;

static bool parse_subnet(const char *text, const char *slash, subnet *out)
{
    char bare[INET6_ADDRSTRLEN], *end;
    size_t length = (size_t)(slash - text);
    if (length >= sizeof bare || slash[1] < '0' || slash[1] > '9')
        return false;
    pskv_text_copy(bare, length + 1, text);
    out->family = strchr(bare, ':') ? AF_INET6 : AF_INET;
    out->bits = strtoul(slash + 1, &end, 10);
    return !*end && out->bits <= (out->family == AF_INET ? 32U : 128U) &&
           inet_pton(out->family, bare, out->prefix) == 1;
}

static bool is_in_subnet(const struct sockaddr *given, const subnet *net)
{
    if (!given || given->sa_family != net->family)
        return false;
    const unsigned char *bytes =
        (const unsigned char *)given + (net->family == AF_INET
                                            ? offsetof(struct sockaddr_in, sin_addr)
                                            : offsetof(struct sockaddr_in6, sin6_addr));
    for (unsigned long bit = 0; bit < net->bits; bit++)
        if ((bytes[bit / 8] ^ net->prefix[bit / 8]) & (0x80 >> bit % 8))
            return false;
    return true;
}

pskv_status pskv_address_of_interface(const char *interface, char address[PSKV_ADDRESS_BYTES],
                                      pskv_error *error)
{
    const char *slash = strchr(interface, '/'); /* no interface has one in its name */
    subnet net = {0};
    if (slash && !parse_subnet(interface, slash, &net))
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "expected an interface, or a subnet such as 10.1.0.0/16, found %s",
                         pskv_quote(interface).text);
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return pskv_fail(error, PSKV_ERR_SYSTEM, "cannot list the network interfaces: %s",
                         strerror(errno));
    int best = 0;
    bool exists = false;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        pskv_endpoint endpoint;
        if (slash ? !is_in_subnet(each->ifa_addr, &net) : strcmp(each->ifa_name, interface) != 0)
            continue;
        exists = true;
        if ((each->ifa_flags & IFF_UP) && describe(each->ifa_addr, &endpoint) &&
            preference(endpoint.address) > best) {
            best = preference(endpoint.address);
            pskv_text_copy(address, PSKV_ADDRESS_BYTES, endpoint.address);
        }
    }
    char list[640] = "";
    list_interfaces(all, list, sizeof list);
    freeifaddrs(all);
    if (best)
        return PSKV_OK;
    const char *found = list[0] ? list : "none with an address";
    if (slash)
        return pskv_fail(error, PSKV_ERR_NETWORK,
                         "no network interface that is up has an address in %s; this host has %s",
                         interface, found);
    return pskv_fail(error, PSKV_ERR_NETWORK, "the network interface %s %s; this host has %s",
                     pskv_quote(interface).text,
                     exists ? "is down or has no address" : "does not exist", found);
}
