#include "scheduler/http/peer_user.h"

#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

typedef union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} socket_address;

static void copy_end(const socket_address *end, __be32 address[4], __be16 *port)
{
    if (end->any.sa_family == AF_INET) {
        address[0] = end->v4.sin_addr.s_addr;
        *port = end->v4.sin_port;
    } else {
        memcpy(address, &end->v6.sin6_addr, sizeof end->v6.sin6_addr);
        *port = end->v6.sin6_port;
    }
}

/* The peer's socket has the same two ends as ours, the other way round. */
static bool describe_peer(int connection, struct inet_diag_req_v2 *query)
{
    socket_address own = {0}, peer = {0};
    if (getsockname(connection, &own.any, &(socklen_t){sizeof own}) != 0 ||
        getpeername(connection, &peer.any, &(socklen_t){sizeof peer}) != 0)
        return false;
    *query = (struct inet_diag_req_v2){.sdiag_family = (__u8)peer.any.sa_family,
                                       .sdiag_protocol = IPPROTO_TCP,
                                       .idiag_states = ~0u,
                                       .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    copy_end(&peer, query->id.idiag_src, &query->id.idiag_sport);
    copy_end(&own, query->id.idiag_dst, &query->id.idiag_dport);
    return true;
}

bool pskv_peer_user(int connection, uid_t *user)
{
    struct {
        struct nlmsghdr head;
        struct inet_diag_req_v2 query;
    } request = {.head = {.nlmsg_len = sizeof request,
                          .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                          .nlmsg_flags = NLM_F_REQUEST}};
    struct {
        struct nlmsghdr head;
        struct inet_diag_msg found;
    } reply;
    if (!describe_peer(connection, &request.query))
        return false;
    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (kernel < 0)
        return false;
    bool answered = send(kernel, &request, sizeof request, 0) == (ssize_t)sizeof request &&
                    recv(kernel, &reply, sizeof reply, 0) == (ssize_t)sizeof reply &&
                    reply.head.nlmsg_type == SOCK_DIAG_BY_FAMILY;
    close(kernel);
    /* If there is no such connection, the kernel returns a socket that listens on that port. A
     * socket that its process has closed has no inode, and may be shown as root's. */
    if (!answered || reply.found.id.idiag_dport != request.query.id.idiag_dport ||
        reply.found.idiag_inode == 0)
        return false;
    *user = reply.found.idiag_uid;
    return true;
}
