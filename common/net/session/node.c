#include "common/net/session/node.h"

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

static void copy_config(pskv_node *node, const pskv_net_config *config)
{
    node->config = *config;
    node->config.secret = NULL;
    pskv_text_copy(node->log_name, sizeof node->log_name,
                   config->log.name ? config->log.name : "pskv");
    node->config.log.name = node->log_name;
    node->config.connections = PSKV_MAX(config->connections, 1);
    if (config->handshake_ms <= 0)
        node->config.handshake_ms = HANDSHAKE_MS;
    if (config->key_life_bytes == 0 || config->key_life_bytes > KEY_LIFE_BYTES)
        node->config.key_life_bytes = KEY_LIFE_BYTES;
}

pskv_status pskv_node_init(pskv_node *node, const pskv_net_config *config, pskv_error *error)
{
    copy_config(node, config);
    node->deadline_us = PSKV_NEVER;
    node->kernels = pskv_kernels_select("auto");
    pskv_heap_init(&node->heap);
    pskv_status status = pskv_poller_open(&node->poller, config->io_threads, error);
    if (status != PSKV_OK)
        return status;
    if (config->secret && config->secret[0])
        return pskv_credentials_init(&node->credentials, config->secret, error);
    if (config->security != PSKV_SECURITY_NONE)
        return pskv_fail(error, PSKV_ERR_CONFIG, "PSKV_SECURITY=%s needs a secret",
                         pskv_security_word(config->security));
    return PSKV_OK;
}

void pskv_node_drop_notices(pskv_node *node)
{
    for (pskv_notice notice; pskv_node_take_notice(node, &notice);) {
        pskv_message_free(notice.message);
        free(notice.error);
    }
}

void pskv_node_clear(pskv_node *node)
{
    pskv_node_drop_notices(node);
    free(node->notices);
    pskv_poller_close(&node->poller);
    pskv_heap_clear(&node->heap);
    pskv_credentials_clear(&node->credentials);
}

void pskv_node_schedule(pskv_node *node, uint64_t time_us)
{
    node->deadline_us = PSKV_MIN(node->deadline_us, time_us);
}

uint64_t pskv_node_handshake_deadline(const pskv_node *node)
{
    return pskv_clock_us() + (uint64_t)node->config.handshake_ms * PSKV_MS;
}

static void add_notice(pskv_node *node, pskv_notice notice)
{
    node->notices = pskv_memory_grow(node->notices, &node->notice_capacity, node->num_notices + 1,
                                     sizeof notice);
    node->notices[node->num_notices++] = notice;
}

void pskv_node_notify(pskv_node *node, pskv_net_event_type type, uint64_t peer,
                      pskv_message *message)
{
    add_notice(node, (pskv_notice){type, peer, message, NULL});
}

void pskv_node_refuse(pskv_node *node, uint64_t peer, const pskv_error *error)
{
    pskv_error *copy = pskv_memory_new(1, sizeof *copy);
    pskv_fail(copy, PSKV_ERR_REFUSED, "%s", error->message);
    node->counters.refused++;
    add_notice(node, (pskv_notice){PSKV_NET_REFUSED, peer, NULL, copy});
}

bool pskv_node_take_notice(pskv_node *node, pskv_notice *notice)
{
    if (node->num_notices == 0)
        return false;
    *notice = node->notices[node->first_notice++];
    if (node->first_notice == node->num_notices)
        node->first_notice = node->num_notices = 0;
    return true;
}
