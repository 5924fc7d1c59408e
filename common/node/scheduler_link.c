#include "common/node/scheduler_link.h"

#include "common/base/error.h"
#include "common/base/text.h"

#define SCHEDULER_PEER 1
#define LAST_WORDS_MS 200

pskv_status pskv_scheduler_link_dial(const pskv_settings *settings, pskv_net **net,
                                     pskv_error *error)
{
    pskv_net_config config = pskv_settings_net(settings);
    pskv_status status = pskv_net_create(&config, net, error);
    if (status == PSKV_OK)
        pskv_net_dial(*net, settings->scheduler_host, (uint16_t)settings->scheduler_port);
    return status;
}

void pskv_scheduler_link_event(pskv_member *member, const pskv_net_event *event, uint64_t now_us)
{
    if (event->type == PSKV_NET_UP) {
        pskv_member_up(member, now_us);
    } else if (event->type == PSKV_NET_DOWN) {
        pskv_member_down(member, now_us);
    } else if (event->type == PSKV_NET_REFUSED && member->state == PSKV_MEMBER_JOINING) {
        /* Once joined, the link has worked: the grace period decides whether it will again. */
        pskv_error why = *event->error;
        pskv_error_prefix(&why, "cannot join the scheduler at %s", member->scheduler);
        pskv_member_fail(member, &why, now_us);
    }
}

void pskv_scheduler_link_collect(pskv_net *net, pskv_member *member, pskv_messages *messages)
{
    pskv_net_peer_info info;
    if (member->state == PSKV_MEMBER_JOINING && pskv_net_peer(net, SCHEDULER_PEER, &info)) {
        pskv_text_copy(member->trouble, sizeof member->trouble, info.trouble);
        pskv_text_copy(member->scheduler_address, sizeof member->scheduler_address, info.address);
    }
    if (member->redial)
        pskv_net_reset(net, SCHEDULER_PEER);
    member->redial = false;
    STAILQ_CONCAT(messages, &member->outbox);
}

void pskv_scheduler_link_send(pskv_net *net, pskv_messages *messages)
{
    for (pskv_message *message; (message = pskv_messages_pop(messages));)
        pskv_net_send(net, SCHEDULER_PEER, message);
}

void pskv_scheduler_link_hang_up(pskv_net *net)
{
    pskv_net_destroy(net, LAST_WORDS_MS);
}
