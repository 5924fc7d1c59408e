/* Messages between processes: connections, security and shared memory, over ZeroMQ.
 *
 * A pskv_net is one ZeroMQ context with its sockets, and belongs to one thread at a time; only
 * pskv_net_wake may be called from others. Between a peer's UP and DOWN events lies one session:
 * one TCP connection with its own keys, or a bundle of them. Within a session, messages arrive
 * whole, once and in order. When it ends, any that were on their way may be lost, and none of them
 * arrives later.
 */
#pragma once

#include "common/net/session/types.h"

typedef struct pskv_net pskv_net;

pskv_status pskv_net_create(const pskv_net_config *config, pskv_net **net, pskv_error *error);
/* Gives queued messages up to `linger_ms` to leave. When it returns, the net holds no reference
 * to any buffer that was sent. Received messages stay valid. Accepts NULL. In a forked child it
 * does nothing; no other call may be made there, nor a received message read or freed. */
void pskv_net_destroy(pskv_net *net, int linger_ms);

/* Listens, once per net, on the first free port of a range; 0 to 0 is any port. `host` is an
 * address, a name, or NULL for every interface (IPv4 and IPv6). Each session
 * that it accepts is a new peer, whose number is above 2^32 and never used again. */
pskv_status pskv_net_listen(pskv_net *net, const char *host, uint16_t first_port,
                            uint16_t last_port, uint16_t *port, pskv_error *error);
/* Connects, and connects again whenever an attempt or a session ends, trying each address of
 * `host` in turn. The peer keeps its number: those of dialled peers count up from 1. A name is
 * looked up on another thread, for which no call waits. */
uint64_t pskv_net_dial(pskv_net *net, const char *host, uint16_t port);
/* Ends a dialled peer's session or attempt, and dials `host` at once under the same number. DOWN
 * follows if it was up. With `host` NULL, the peer stays idle until the next call. */
void pskv_net_redial(pskv_net *net, uint64_t peer, const char *host, uint16_t port);
/* Ends the peer's session, if it has one; DOWN follows. */
void pskv_net_reset(pskv_net *net, uint64_t peer);

/* Takes over `message`, and never blocks. It is dropped unless the caller has seen the peer's UP
 * and the session still lasts. Its header and payload must be within PSKV_MAX_*_BYTES. All its
 * bytes must stay as they are until the net drops its references, later and on any thread. */
void pskv_net_send(pskv_net *net, uint64_t peer, pskv_message *message);
/* The next event, without blocking; false if there is none now. */
bool pskv_net_next(pskv_net *net, pskv_net_event *event);
/* Sleeps until there may be an event, a wake, a signal or a readable watched descriptor. A
 * negative timeout is none. Connecting, accepting and the sending of what other threads have sealed
 * advance only in pskv_net_next. */
void pskv_net_wait(pskv_net *net, int timeout_ms);
/* Makes waits keep their core for a moment before they sleep, unless other work wants it. Waking an
 * idle core can take longer than all the rest of a short call. */
void pskv_net_stay_awake(pskv_net *net);
/* Ends the current or the next wait. Safe on any thread, and in a signal handler. */
void pskv_net_wake(pskv_net *net);
/* Makes waits end while `descriptor` is readable. There is room for one; -1 is none. */
void pskv_net_watch(pskv_net *net, int descriptor);

/* False for an accepted peer that is gone. */
bool pskv_net_peer(const pskv_net *net, uint64_t peer, pskv_net_peer_info *info);
pskv_net_counters pskv_net_count(const pskv_net *net);
