#include "common/config/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/address.h"

#define MIB ((size_t)1 << 20)

/* The row for an assignment NAME=VALUE. Without one, `hint` may get a suggestion. */
static const pskv_option *find_variable(const char *assignment, char name[64], pskv_phrase *hint)
{
    pskv_text_copy(name, PSKV_MIN(64, strcspn(assignment, "=") + 1), assignment);
    pskv_suggestion suggestion = {.word = name};
    for (const pskv_option *option = pskv_settings_table; option->help; option++) {
        if (!option->variable)
            continue;
        if (strcmp(option->variable, name) == 0)
            return option;
        pskv_suggestion_offer(&suggestion, option->variable);
    }
    hint->text[0] = '\0';
    if (suggestion.best)
        snprintf(hint->text, sizeof hint->text, " (did you mean %s?)", suggestion.best);
    return NULL;
}

static const char *find_value(const char *const *overrides, const char *variable)
{
    const char *value = getenv(variable);
    size_t length = strlen(variable);
    for (; overrides && *overrides; overrides++)
        if (strncmp(*overrides, variable, length) == 0 && (*overrides)[length] == '=')
            value = *overrides + length + 1;
    return value && *value ? value : NULL;
}

pskv_status pskv_settings_load(const char *const *overrides, pskv_settings *settings,
                               pskv_error *error)
{
    for (const char *const *each = overrides; each && *each; each++) {
        char name[64];
        pskv_phrase hint;
        if (!find_variable(*each, name, &hint))
            return pskv_fail(error, PSKV_ERR_CONFIG, "%s is not a setting%s", name, hint.text);
        if (!strchr(*each, '='))
            return pskv_fail(error, PSKV_ERR_CONFIG, "write the setting as %s=VALUE", name);
    }
    *settings =
        (pskv_settings){.join_timeout_s = -1, .partitions_per_server = PSKV_PARTITIONS_PER_SERVER};
    for (const pskv_option *option = pskv_settings_table; option->help; option++)
        if (option->type == PSKV_OPTION_INTEGER || option->type == PSKV_OPTION_BYTES)
            *(int64_t *)((char *)settings + option->offset) = -1;
    pskv_options_default(pskv_settings_table, settings);
    for (const pskv_option *option = pskv_settings_table; option->help; option++) {
        const char *value = option->variable ? find_value(overrides, option->variable) : NULL;
        if (value && pskv_option_set(option, option->variable, value, settings, error) != PSKV_OK)
            return PSKV_ERR_CONFIG;
    }
    return PSKV_OK;
}

bool pskv_settings_name_a_job(const pskv_settings *settings)
{
    return settings->role || settings->num_workers >= 0 || settings->num_servers >= 0 ||
           settings->scheduler_host || settings->scheduler_port >= 0 || settings->worker_rank >= 0;
}

static void warn_of_misspellings(const pskv_log *log)
{
    for (char **each = environ; each && *each; each++) {
        bool ours = strncmp(*each, "PSKV_", 5) == 0;
        char name[64];
        pskv_phrase hint;
        if ((!ours && strncmp(*each, "DMLC_", 5) != 0) || find_variable(*each, name, &hint))
            continue;
        /* Job templates set other DMLC_ variables, which mean nothing here. */
        if (ours || hint.text[0])
            pskv_log_write(log, PSKV_LOG_WARNING, "%s is not a setting, and is ignored%s", name,
                           hint.text);
    }
}

static pskv_status read_server_ports(pskv_settings *settings, pskv_error *error)
{
    if (!settings->server_ports)
        return PSKV_OK;
    char *rest;
    long first = strtol(settings->server_ports, &rest, 10), last = first;
    if (*rest == '-')
        last = strtol(rest + 1, &rest, 10);
    if (*rest || first < 1 || last < first || last > UINT16_MAX)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "PSKV_SERVER_PORTS: expected a port or a range such as 9100-9107, "
                         "found %s",
                         pskv_quote(settings->server_ports).text);
    settings->first_server_port = (uint16_t)first;
    settings->last_server_port = (uint16_t)last;
    return PSKV_OK;
}

pskv_status pskv_settings_finish(pskv_settings *settings, pskv_role role, pskv_error *error)
{
    static const char *const programs[] = {"pskv", "pskv-server", "pskv-scheduler", "pskv"};
    static const char *const kernel_sets[] = {"auto", "portable", "avx2", "avx512", "neon"};
    settings->log = (pskv_log){settings->log_level, programs[role]};
    warn_of_misspellings(&settings->log);

    char host[256] = "";
    if (!settings->host_name)
        gethostname(host, sizeof host - 1);
    pskv_text_copy(settings->host, sizeof settings->host,
                   settings->host_name ? settings->host_name : host);

    if (settings->join_timeout_s < 0)
        settings->join_timeout_s = 10 * settings->timeout_s;
    uint64_t silence_us = (uint64_t)(settings->timeout_s * 1e6);
    settings->patience = (pskv_patience){
        .beat_us = PSKV_MIN(silence_us / 8, 500 * PSKV_MS),
        .silence_us = silence_us,
        .grace_us = (uint64_t)(settings->grace_s * 1e6),
        .join_us = (uint64_t)(settings->join_timeout_s * 1e6),
    };

    settings->kernels = pskv_kernels_select(kernel_sets[settings->kernel_set]);
    if (!settings->kernels)
        return pskv_fail(error, PSKV_ERR_CONFIG, "PSKV_KERNELS: this processor cannot run %s",
                         kernel_sets[settings->kernel_set]);
    pskv_status status =
        pskv_secret_read(settings->secret, settings->secret_file, settings->secret_text, error);
    return status != PSKV_OK ? status : read_server_ports(settings, error);
}

pskv_status pskv_settings_finish_job(pskv_settings *settings, pskv_role role, pskv_error *error)
{
    bool counts = role != PSKV_OBSERVER; /* the scheduler tells an observer */
    if (counts && settings->role && strcmp(settings->role, pskv_role_name(role)) != 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "DMLC_ROLE is %s, but this is a %s: schedulers run pskv-scheduler, "
                         "servers run pskv-server, and only workers run the training program",
                         pskv_quote(settings->role).text, pskv_role_name(role));
    char missing[128] = "";
    pskv_text_append(missing, sizeof missing, "%s%s%s%s",
                     counts && settings->num_workers < 0 ? ", DMLC_NUM_WORKER" : "",
                     counts && settings->num_servers < 0 ? ", DMLC_NUM_SERVER" : "",
                     !settings->scheduler_host && role != PSKV_SCHEDULER ? ", DMLC_PS_ROOT_URI"
                                                                         : "",
                     settings->scheduler_port < 0 ? ", DMLC_PS_ROOT_PORT" : "");
    if (missing[0])
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "the job is not fully described: set %s, or start it with pskv-launch",
                         missing + 2);
    if (role == PSKV_SCHEDULER && settings->replicas > settings->num_servers)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "2 replicas need at least 2 servers: add one, or unset PSKV_REPLICAS");
    if (role == PSKV_SCHEDULER && settings->min_workers > settings->num_workers)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "PSKV_MIN_WORKERS is %d, but the job has %d workers",
                         (int)settings->min_workers, (int)settings->num_workers);
    if (settings->scheduler_port == 0 && role != PSKV_SCHEDULER)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "DMLC_PS_ROOT_PORT is 0: give the port that the scheduler listens on");
    if (settings->secret_text[0] || settings->security == PSKV_SECURITY_NONE)
        return PSKV_OK;
    return pskv_secret_of_user(settings->secret_text, error);
}

pskv_net_config pskv_settings_net(const pskv_settings *settings)
{
    return (pskv_net_config){
        .protocol = PSKV_PROTOCOL,
        .security = settings->security,
        .secret = settings->secret_text,
        .io_threads = 1,
        .log = settings->log,
    };
}

size_t pskv_settings_most_window_bytes(const pskv_settings *settings)
{
    if (settings->window_bytes >= 0)
        return (size_t)settings->window_bytes;
    /* The windows of all links share a budget, as each may cost a worker that much memory. */
    return PSKV_MAX(MIB, 24 * MIB / (size_t)PSKV_MAX(settings->num_servers, 1));
}

static size_t starting_window_bytes(const pskv_settings *settings, size_t wish)
{
    size_t most = pskv_settings_most_window_bytes(settings);
    /* A server has the windows of all workers in its memory. */
    size_t share = PSKV_MAX(MIB, 16 * MIB / (size_t)PSKV_MAX(settings->num_workers, 1));
    return settings->window_bytes >= 0 ? most : PSKV_MIN(PSKV_MIN(most, share), wish);
}

size_t pskv_settings_shared_window_bytes(const pskv_settings *settings)
{
    return starting_window_bytes(settings, 4 * MIB);
}

size_t pskv_settings_least_window_bytes(const pskv_settings *settings)
{
    /* A chunk for each core that can be working on one; more only push each other out of cache. */
    int cores = pskv_host_cores();
    return starting_window_bytes(settings, PSKV_MIN(PSKV_MAX(cores, 2), 4) * MIB);
}

pskv_net_config pskv_settings_data_net(const pskv_settings *settings, pskv_role role)
{
    pskv_net_config config = pskv_settings_net(settings);
    config.connections = (int)settings->connections;
    config.io_threads = (int)settings->io_threads;
    /* A worker leaves cores to its training. */
    int cores = pskv_host_cores() / (role == PSKV_SERVER ? 1 : 2);
    if (config.io_threads < 0)
        config.io_threads = PSKV_MAX(config.connections, PSKV_MIN(cores, 4));
    /* Beyond the window, there is room for replies to rounds that ended together. */
    config.shared_bytes =
        settings->tcp_only ? 0 : 2 * pskv_settings_shared_window_bytes(settings) + MIB;
    return config;
}

uint64_t pskv_settings_server_memory_bytes(const pskv_settings *settings)
{
    if (settings->server_memory_bytes >= 0)
        return (uint64_t)settings->server_memory_bytes;
    pskv_memory_pools pools = pskv_host_memory_pools();
    uint64_t bytes = UINT64_MAX;
    for (uint32_t i = 0; i < pools.count; i++)
        bytes = PSKV_MIN(bytes, pools.each[i].bytes);
    return bytes;
}

bool pskv_settings_loopback_job(const pskv_settings *settings)
{
    const char *host = settings->scheduler_host;
    return host && (strcmp(host, "localhost") == 0 || pskv_address_is_loopback(host));
}
