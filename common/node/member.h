/* The core of a server's or a worker's link to the scheduler: joining, heartbeats, and the end of
 * its part in the job. It has no socket, clock or thread. */
#pragma once

#include "common/base/random.h"
#include "common/config/settings.h"
#include "common/wire/channel.h"

typedef enum pskv_member_state {
    PSKV_MEMBER_JOINING,
    PSKV_MEMBER_JOINED,
    PSKV_MEMBER_FAILING, /* it has told the scheduler, and waits briefly to be heard */
    PSKV_MEMBER_ENDED    /* send what is in the outbox, then hang up */
} pskv_member_state;

/* The owner reads every field, sends with `channel`, and may change `join` until the first UP. */
typedef struct pskv_member {
    pskv_member_state state;
    pskv_join join;
    pskv_welcome welcome;
    pskv_error outcome; /* the first failure; it does not name this node */
    pskv_patience patience;
    pskv_log log;
    char scheduler[PSKV_ADDRESS_BYTES + 8];     /* HOST:PORT */
    char scheduler_address[PSKV_ADDRESS_BYTES]; /* numeric; the driver sets it */
    char trouble[160];                          /* why it cannot connect; the driver sets it */

    bool redial; /* the driver is to try a new session, and clear this */

    pskv_channel channel;
    pskv_messages outbox;
    bool overdue; /* the scheduler has been silent for one timeout, and gets one more */
    uint32_t deaths;
    /* When it last heard of a death, or found the scheduler missing or waiting for its disk. */
    uint64_t upheaval_us;
    uint64_t heard_us, next_beat_us, give_up_us, remind_us;
} pskv_member;

/* `nonce` is random. The member must not move afterwards. */
void pskv_member_init(pskv_member *member, const pskv_settings *settings, pskv_role role,
                      uint64_t nonce, uint64_t now_us);
void pskv_member_clear(pskv_member *member);

void pskv_member_up(pskv_member *member, uint64_t now_us);
void pskv_member_down(pskv_member *member, uint64_t now_us);
/* Whether `control` was filled with a message for the owner, who then clears it. */
bool pskv_member_receive(pskv_member *member, const pskv_message *message, uint64_t now_us,
                         pskv_control *control);

/* Whether a scheduler that may come back has been away for some heartbeats. */
bool pskv_member_misses_scheduler(const pskv_member *member, uint64_t now_us);
/* Returns whether a heartbeat is due, which the owner then sends with pskv_member_beat. */
bool pskv_member_tick(pskv_member *member, uint64_t now_us);
void pskv_member_beat(pskv_member *member, const pskv_pulse *report, uint64_t now_us);
/* Whether statistics should follow it. They would pile up while the scheduler is away. */
bool pskv_member_may_report(const pskv_member *member);
uint64_t pskv_member_deadline(const pskv_member *member);

/* Ends the job. The cause reads on from the node's name, such as "aborted: no data". */
void pskv_member_fail(pskv_member *member, const pskv_error *cause, uint64_t now_us);
/* Fills in the address of a server that is wherever this node finds the scheduler. */
void pskv_member_complete_route(const pskv_member *member, pskv_route *route);
/* Puts this node's name before the message of `error`, unless it begins so. */
void pskv_member_sign(const pskv_member *member, pskv_error *error);
