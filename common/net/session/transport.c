#include "common/net/session/transport.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

#define HANDSHAKE_MS 10000
#define KEY_LIFE_BYTES (UINT64_C(32) << 30)

const char *pskv_security_word(pskv_security security)
{
    static const char *const words[] = {"auto", "encrypt", "auth", "none"};
    return (size_t)security < PSKV_COUNT(words) ? words[security] : "?";
}

static void copy_config(pskv_transport *transport, const pskv_net_config *config)
{
    transport->config = *config;
    transport->config.secret = NULL;
    pskv_text_copy(transport->log_name, sizeof transport->log_name,
                   config->log.name ? config->log.name : "pskv");
    transport->config.log.name = transport->log_name;
    transport->config.connections = PSKV_MAX(config->connections, 1);
    if (config->handshake_ms <= 0)
        transport->config.handshake_ms = HANDSHAKE_MS;
    if (config->key_life_bytes == 0 || config->key_life_bytes > KEY_LIFE_BYTES)
        transport->config.key_life_bytes = KEY_LIFE_BYTES;
}

pskv_status pskv_transport_init(pskv_transport *transport, const pskv_net_config *config,
                                pskv_error *error)
{
    copy_config(transport, config);
    transport->deadline_us = PSKV_NEVER;
    transport->kernels = pskv_kernels_select("auto");
    pskv_heap_init(&transport->heap);
    pskv_status status = pskv_poller_open(&transport->poller, config->io_threads, error);
    if (status != PSKV_OK)
        return status;
    if (config->secret && config->secret[0])
        return pskv_credentials_init(&transport->credentials, config->secret, error);
    if (config->security != PSKV_SECURITY_NONE)
        return pskv_fail(error, PSKV_ERR_CONFIG, "PSKV_SECURITY=%s needs a secret",
                         pskv_security_word(config->security));
    return PSKV_OK;
}

void pskv_transport_drop_events(pskv_transport *transport)
{
    for (pskv_net_event event; pskv_transport_take_event(transport, &event);) {
        pskv_message_free(event.message);
        free((void *)event.error);
    }
}

void pskv_transport_clear(pskv_transport *transport)
{
    pskv_transport_drop_events(transport);
    free(transport->events);
    pskv_poller_close(&transport->poller);
    pskv_heap_clear(&transport->heap);
    pskv_credentials_clear(&transport->credentials);
}

void pskv_transport_schedule(pskv_transport *transport, uint64_t time_us)
{
    transport->deadline_us = PSKV_MIN(transport->deadline_us, time_us);
}

uint64_t pskv_transport_handshake_deadline(const pskv_transport *transport)
{
    return pskv_clock_us() + (uint64_t)transport->config.handshake_ms * PSKV_MS;
}

static void add_event(pskv_transport *transport, pskv_net_event event)
{
    transport->events = pskv_memory_grow(transport->events, &transport->event_capacity,
                                         transport->num_events + 1, sizeof event);
    transport->events[transport->num_events++] = event;
}

void pskv_transport_notify(pskv_transport *transport, pskv_net_event_type type, uint64_t peer,
                           pskv_message *message)
{
    add_event(transport, (pskv_net_event){type, peer, message, NULL});
}

void pskv_transport_refuse(pskv_transport *transport, uint64_t peer, const pskv_error *error)
{
    pskv_error *copy = pskv_memory_new(1, sizeof *copy);
    pskv_fail(copy, PSKV_ERR_REFUSED, "%s", error->message);
    transport->counters.refused++;
    add_event(transport, (pskv_net_event){PSKV_NET_REFUSED, peer, NULL, copy});
}

bool pskv_transport_take_event(pskv_transport *transport, pskv_net_event *event)
{
    if (transport->num_events == 0)
        return false;
    *event = transport->events[transport->first_event++];
    if (transport->first_event == transport->num_events)
        transport->first_event = transport->num_events = 0;
    return true;
}
