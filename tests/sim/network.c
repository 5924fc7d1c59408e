#include "tests/sim/network.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"

static bool chance(sim_network *network, double probability)
{
    return pskv_random_unit(&network->random) < probability;
}

static uint64_t delay_us(sim_network *network)
{
    uint64_t most_us = network->max_delay_us * (chance(network, 0.05) ? 8 : 1);
    return 1 + pskv_random_below(&network->random, most_us);
}

static void schedule(sim_network *network, sim_event event)
{
    network->events = pskv_memory_grow(network->events, &network->capacity, network->num_events + 1,
                                       sizeof event);
    size_t at = network->num_events++;
    for (; at > 0 && network->events[at - 1].at_us <= event.at_us; at--)
        network->events[at] = network->events[at - 1];
    network->events[at] = event;
}

void sim_network_dial(sim_network *network, sim_link *link)
{
    link->dialled = true;
    schedule(network,
             (sim_event){network->now_us + delay_us(network), .type = SIM_UP, .link = link});
}

void sim_network_break(sim_network *network, sim_link *link, bool redial)
{
    link->dialled = redial;
    if (!link->session)
        return;
    sim_event down = {network->now_us, .type = SIM_DOWN, .link = link, .session = link->session};
    schedule(network, down);
    down.at_listener = true;
    down.at_us += delay_us(network);
    schedule(network, down);
    link->session = 0;
    link->breaking = false;
    if (redial)
        sim_network_dial(network, link);
}

void sim_network_hang_up(sim_network *network, sim_link *link)
{
    uint64_t last_us = PSKV_MAX(link->last_arrival_us[0], link->last_arrival_us[1]);
    link->dialled = false;
    schedule(network, (sim_event){PSKV_MAX(last_us, network->now_us), .type = SIM_BREAK,
                                  .link = link, .session = link->session});
}

/* Memory of the sender's, which stays mapped for as long as the receiver has it. */
typedef struct loan {
    pskv_buffer buffer;
    pskv_buffer *owner; /* or NULL */
} loan;

static void release_loan(pskv_buffer *buffer)
{
    pskv_buffer_unref(((loan *)buffer)->owner);
    free(buffer);
}

/* A copy shares no memory with the sender. */
static pskv_message *copy_of(sim_network *network, const pskv_message *message)
{
    pskv_buffer *header = pskv_buffer_copy(message->header.data, message->header.size);
    pskv_buffer *payload = pskv_buffer_small(message->payload_bytes);
    payload->transient = chance(network, 0.5);
    payload->reply = payload->data;
    uint8_t *to = payload->data;
    for (size_t i = 0; i < message->num_parts; i++)
        to = mempcpy(to, message->parts[i].data, message->parts[i].size);
    pskv_message *copy = pskv_message_new(0, pskv_slice_of(header), 1);
    pskv_message_add(copy, pskv_slice_of(payload));
    return copy;
}

/* The worker may have that memory back before the message arrives. */
static bool lies_in_loan(const pskv_message *message)
{
    for (size_t i = 0; i < message->num_parts; i++)
        if (message->parts[i].owner && message->parts[i].owner->release == release_loan)
            return true;
    return false;
}

void sim_network_send(sim_network *network, sim_link *link, bool to_listener, uint64_t session,
                      pskv_message *message)
{
    bool open = session && session == link->session && !link->cut;
    sim_event event = {
        network->now_us + delay_us(network), .type = SIM_MESSAGE, .link = link, .session = session,
        .at_listener = to_listener,          .message = message};
    network->sent += open;
    if (open && chance(network, network->loss)) {
        network->lost++;
        open = false;
        if (!link->breaking)
            schedule(network, (sim_event){event.at_us + delay_us(network), .type = SIM_BREAK,
                                          .link = link, .session = session});
        link->breaking = true;
    }
    if (!open) {
        pskv_message_free(message);
        return;
    }
    if (!to_listener && lies_in_loan(message)) {
        event.message = copy_of(network, message);
        pskv_message_free(message);
        message = event.message;
    }
    if (link->ordered)
        event.at_us = PSKV_MAX(event.at_us, link->last_arrival_us[to_listener]);
    link->last_arrival_us[to_listener] = event.at_us;
    /* The message itself waits, as in a send without a copy: its bytes are read on arrival. */
    schedule(network, event);
    if (chance(network, network->repetition)) {
        network->repeated++;
        event.at_us += 20 * delay_us(network);
        if (!link->ordered && network->most_late_us && chance(network, 0.7))
            event.at_us += pskv_random_below(&network->random, network->most_late_us);
        event.message = copy_of(network, message);
        event.session = link->ordered ? session : 0; /* it may even outlive the session */
        schedule(network, event);
    }
}

uint64_t sim_network_deadline(const sim_network *network)
{
    return network->num_events ? network->events[network->num_events - 1].at_us : PSKV_NEVER;
}

/* As within a host, the receiver gets the sender's own memory. */
static void lend(const pskv_message *sent, pskv_message *copy)
{
    pskv_buffer *owner = sent->parts[0].owner; /* that of a caller's memory only counts borrowers */
    loan *made = pskv_memory_new(1, sizeof *made);
    *made = (loan){{.references = 1,
                    .lent = true,
                    .reply = sent->reply,
                    .data = (uint8_t *)sent->parts[0].data,
                    .size = sent->parts[0].size,
                    .release = release_loan},
                   pskv_buffer_ref(owner && owner->size > 0 ? owner : NULL)};
    pskv_buffer_unref(copy->parts[0].owner);
    copy->parts[0] = pskv_slice_of(&made->buffer);
}

static bool arrives(sim_network *network, sim_event *event)
{
    pskv_message *sent = event->message;
    uint64_t session = event->link->session;
    bool arrived = session && (!event->session || event->session == session);
    event->session = session;
    event->message = arrived ? copy_of(network, sent) : NULL;
    if (arrived && sent->lendable && chance(network, 0.5))
        lend(sent, event->message);
    if (arrived && sent->room && chance(network, 0.7))
        event->message->room = pskv_buffer_ref(sent->room);
    pskv_message_free(sent);
    return arrived;
}

bool sim_network_next(sim_network *network, sim_event *event)
{
    while (sim_network_deadline(network) <= network->now_us) {
        *event = network->events[--network->num_events];
        sim_link *link = event->link;
        if (event->type == SIM_BREAK && event->session == link->session)
            sim_network_break(network, link, link->dialled);
        /* A short cut can leave two dials under way. */
        if (event->type == SIM_UP && link->dialled && !link->cut && !link->session) {
            event->session = link->session = ++network->last_session;
            return true;
        }
        if (event->type == SIM_DOWN || (event->type == SIM_MESSAGE && arrives(network, event)))
            return true;
    }
    return false;
}

void sim_network_clear(sim_network *network)
{
    for (size_t i = 0; i < network->num_events; i++)
        pskv_message_free(network->events[i].message);
    free(network->events);
}
