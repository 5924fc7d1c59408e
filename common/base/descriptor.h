/* The library's one global: the sockets and locked files that a forked child closes, so that it
 * cannot keep a dead parent looking alive. ZeroMQ closes its descriptors on a thread of its own and
 * their numbers are reused, so each is known by its inode too, and nothing here touches another
 * socket. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Zeroes mean none. */
typedef struct pskv_descriptor {
    int number;
    dev_t device;
    ino_t inode;
} pskv_descriptor;

/* None if `number` is not an open socket. */
pskv_descriptor pskv_descriptor_identify(int number);
/* Has children that are forked from now on close the descriptor. */
void pskv_descriptor_register(const pskv_descriptor *descriptor);
/* Takes it off the list, without closing it, and leaves none. */
void pskv_descriptor_forget(pskv_descriptor *descriptor);
/* How often the process has forked since the first call here. */
uint64_t pskv_descriptor_count_forks(void);

/* Ends the connection for every process that holds it. ZeroMQ then reports a disconnection. */
void pskv_descriptor_sever(const pskv_descriptor *descriptor);
/* Has TCP send as fast as it can. A system's own congestion control may set a timer for each
 * packet, which within a host costs as much as sending it. */
void pskv_descriptor_stop_pacing(const pskv_descriptor *descriptor);
/* Whether the kernel holds bytes that it has yet to send. */
bool pskv_descriptor_has_unsent(const pskv_descriptor *descriptor);
