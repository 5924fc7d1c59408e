/* The driver of a member: it carries the link to the scheduler over a net that has no other use,
 * so that tensor traffic cannot delay a heartbeat. */
#pragma once

#include "common/node/member.h"

/* A net that dials the scheduler, as its peer 1. */
pskv_status pskv_scheduler_link_dial(const pskv_settings *settings, pskv_net **net,
                                     pskv_error *error);
/* Tells the member of any event but a message. */
void pskv_scheduler_link_event(pskv_member *member, const pskv_net_event *event, uint64_t now_us);
/* Moves the member's outbox to `messages`, and tells it how connecting goes. */
void pskv_scheduler_link_collect(pskv_net *net, pskv_member *member, pskv_messages *messages);
void pskv_scheduler_link_send(pskv_net *net, pskv_messages *messages);
/* Lets the last messages leave, and destroys the net. Accepts NULL. */
void pskv_scheduler_link_hang_up(pskv_net *net);
