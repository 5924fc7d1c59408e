/* Connections that delay, lose, repeat and reorder messages, on a clock of their own.
 *
 * A loss ends the session a little later, as it would over TCP; until then, messages behind the
 * lost one still arrive. Links to the scheduler and to backups keep their order, and
 * those of workers to servers do not. */
#pragma once

#include "common/base/message.h"

typedef struct sim_link {
    struct sim_process *dialler, *listener;
    uint32_t server; /* the rank that a link to a server was dialled for */
    struct sim_link *next;
    bool ordered;
    bool dialled, breaking;
    bool cut;                    /* nothing passes, and neither end is told */
    uint64_t session;            /* its number at the listener; 0 while there is none */
    uint64_t last_arrival_us[2]; /* toward the dialler, and toward the listener */
} sim_link;

typedef enum sim_event_type {
    SIM_UP,      /* at the dialler */
    SIM_DOWN,    /* at either end */
    SIM_MESSAGE, /* the caller frees it */
    SIM_BREAK    /* handled by the network itself */
} sim_event_type;

typedef struct sim_event {
    uint64_t at_us;
    sim_event_type type;
    sim_link *link;
    uint64_t session;
    bool at_listener;
    pskv_message *message;
} sim_event;

typedef struct sim_network {
    uint64_t random, now_us;
    uint32_t max_delay_us;
    double loss, repetition; /* chances for each message */
    uint32_t most_late_us;   /* by which some repeats between workers and servers are later still */
    uint64_t last_session;
    sim_event *events; /* latest first */
    size_t num_events, capacity;
    uint64_t sent, lost, repeated;
} sim_network;

void sim_network_dial(sim_network *network, sim_link *link);
/* Ends the session. With `redial`, another follows. */
void sim_network_break(sim_network *network, sim_link *link, bool redial);
/* Ends the session once what was sent has arrived. */
void sim_network_hang_up(sim_network *network, sim_link *link);
/* Takes over `message`. It is dropped unless `session` is the link's. */
void sim_network_send(sim_network *network, sim_link *link, bool to_listener, uint64_t session,
                      pskv_message *message);
uint64_t sim_network_deadline(const sim_network *network);
/* The next event that is due. */
bool sim_network_next(sim_network *network, sim_event *event);
void sim_network_clear(sim_network *network);
