/* Which user is at the other end of a TCP connection within this host. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Asks the kernel who made the peer's socket. False if that socket is closed or is not in this
 * network namespace, or if the kernel does not say. It never waits. */
bool pskv_peer_user(int connection, uid_t *user);
