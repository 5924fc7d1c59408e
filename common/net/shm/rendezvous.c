#include "common/net/shm/rendezvous.h"

#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define BACKLOG 8

typedef union file_control {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
} file_control;

static socklen_t address_of(const pskv_invitation *invitation, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    char *end = stpcpy(address->sun_path + 1, "pskv-");
    for (size_t i = 0; i < sizeof invitation->name; i++)
        end += snprintf(end, 3, "%02x", invitation->name[i]);
    return (socklen_t)(end - (char *)address);
}

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

/* Anyone can see an abstract name, and somebody with an account on two hosts could relay it. */
static bool is_same_user(int connection)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           peer.uid == geteuid();
}

void pskv_rendezvous_open(pskv_rendezvous *rendezvous)
{
    if (RAND_bytes((uint8_t *)&rendezvous->invitation, sizeof rendezvous->invitation) != 1)
        return;
    int number = new_socket();
    if (number < 0)
        return;
    struct sockaddr_un address;
    socklen_t size = address_of(&rendezvous->invitation, &address);
    if (bind(number, (struct sockaddr *)&address, size) != 0 || listen(number, BACKLOG) != 0) {
        close(number);
        return;
    }
    rendezvous->socket = pskv_descriptor_identify(number);
    pskv_descriptor_register(&rendezvous->socket);
}

void pskv_rendezvous_close(pskv_rendezvous *rendezvous)
{
    if (rendezvous->socket.inode)
        close(rendezvous->socket.number);
    pskv_descriptor_forget(&rendezvous->socket);
    OPENSSL_cleanse(rendezvous, sizeof *rendezvous);
}

static bool receive_token(int connection, const pskv_invitation *invitation, int *file)
{
    uint8_t token[sizeof invitation->token + 1];
    file_control control;
    /* Without its padding, so that the kernel installs one descriptor at most. */
    struct msghdr message = {.msg_iov = &(struct iovec){token, sizeof token},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t size = recvmsg(connection, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const struct cmsghdr *header = size >= 0 ? CMSG_FIRSTHDR(&message) : NULL;
    int passed = -1;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof passed))
        memcpy(&passed, CMSG_DATA(header), sizeof passed);
    if (size == sizeof invitation->token &&
        CRYPTO_memcmp(token, invitation->token, sizeof invitation->token) == 0) {
        *file = passed;
        return true;
    }
    if (passed >= 0)
        close(passed);
    return false;
}

static bool send_token(int connection, const pskv_invitation *invitation, int file)
{
    file_control control;
    memset(&control, 0, sizeof control);
    struct iovec token = {(void *)invitation->token, sizeof invitation->token};
    struct msghdr message = {.msg_iov = &token, .msg_iovlen = 1};
    if (file >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof file);
        memcpy(CMSG_DATA(&control.header), &file, sizeof file);
    }
    return sendmsg(connection, &message, MSG_NOSIGNAL) == (ssize_t)token.iov_len;
}

bool pskv_rendezvous_collect(pskv_rendezvous *rendezvous, int *file, int *gift)
{
    const pskv_invitation *invitation = &rendezvous->invitation;
    bool came = false, given = false;
    for (int i = 0; rendezvous->socket.inode && !came && i <= BACKLOG; i++) {
        int connection =
            accept4(rendezvous->socket.number, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (connection < 0)
            break;
        came = is_same_user(connection) && receive_token(connection, invitation, file);
        given = came && *file >= 0 && *gift >= 0 && send_token(connection, invitation, *gift);
        close(connection);
    }
    if (!given)
        *gift = -1;
    return came;
}

bool pskv_rendezvous_visit(const pskv_invitation *invitation, int file, pskv_rendezvous *visit)
{
    int connection = new_socket();
    if (connection < 0)
        return false;
    struct sockaddr_un address;
    socklen_t size = address_of(invitation, &address);
    if (connect(connection, (struct sockaddr *)&address, size) != 0 || !is_same_user(connection) ||
        !send_token(connection, invitation, file)) {
        close(connection);
        return false;
    }
    *visit = (pskv_rendezvous){pskv_descriptor_identify(connection), *invitation};
    pskv_descriptor_register(&visit->socket);
    return true;
}

int pskv_rendezvous_take_gift(pskv_rendezvous *visit)
{
    int gift = -1;
    if (visit->socket.inode)
        receive_token(visit->socket.number, &visit->invitation, &gift);
    return gift;
}
