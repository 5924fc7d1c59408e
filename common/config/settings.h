/* Every setting of a node. One table gives the variables, the flags, --help and the manual. */
#pragma once

#include "common/base/log.h"
#include "common/config/options.h"
#include "common/model/role.h"
#include "common/net/net.h"
#include "common/net/secret.h"
#include "common/tensor/kernels.h"

/* Texts are NULL, and numbers without a default are -1, where unset. Texts are borrowed from the
 * environment, the overrides or argv. */
typedef struct pskv_settings {
    const char *role;
    int64_t num_workers, num_servers, worker_rank, server_rank, local_rank, local_size;
    const char *scheduler_host;
    int64_t scheduler_port;
    const char *job, *host_name;

    const char *bind, *interface, *advertise_host, *server_ports;
    int64_t advertise_port;
    const char *secret, *secret_file;
    pskv_security security;
    int tcp_only;

    double timeout_s, join_timeout_s, grace_s, stop_timeout_s;
    int64_t replicas, max_restarts, min_workers;
    const char *state_file, *scratch;
    int deadlock_warns;
    bool check_finite, events, supervised, serves;
    int64_t master_port;
    pskv_log_level log_level;

    const char *http, *http_token, *http_token_file, *http_cert, *http_key;
    double stall_s;

    int even_placement;
    int64_t chunk_bytes, window_bytes, hold_bytes, server_memory_bytes;
    int64_t server_threads, io_threads, connections;
    int kernel_set;
    int64_t partitions_per_server; /* no user sets this */

    /* Derived by pskv_settings_finish. */
    pskv_log log;
    const pskv_kernels *kernels;
    pskv_patience patience;
    char host[PSKV_HOST_BYTES];
    char secret_text[PSKV_MAX_SECRET_BYTES + 1];
    uint16_t first_server_port, last_server_port;
} pskv_settings;

extern const pskv_option pskv_settings_table[];

/* The defaults, then the environment, then `overrides` (NULL, or NULL-terminated NAME=VALUE). */
pskv_status pskv_settings_load(const char *const *overrides, pskv_settings *settings,
                               pskv_error *error);
/* Whether any variable describes a job. */
bool pskv_settings_name_a_job(const pskv_settings *settings);
/* Fills the derived fields, and warns of misspelt variables. */
pskv_status pskv_settings_finish(pskv_settings *settings, pskv_role role, pskv_error *error);
/* Refuses a job that is only partly described, and gives one without a secret the user's own. */
pskv_status pskv_settings_finish_job(pskv_settings *settings, pskv_role role, pskv_error *error);

/* For a net that shares no memory; it borrows from `settings`. */
pskv_net_config pskv_settings_net(const pskv_settings *settings);
/* The least window through shared memory, where no socket buffers compete for the cache. */
size_t pskv_settings_shared_window_bytes(const pskv_settings *settings);
/* The bounds on the bytes that a worker may have on their way to one server. */
size_t pskv_settings_least_window_bytes(const pskv_settings *settings);
size_t pskv_settings_most_window_bytes(const pskv_settings *settings);
/* For the links between workers and servers. */
pskv_net_config pskv_settings_data_net(const pskv_settings *settings, pskv_role role);
/* What keys may take of a server that shares its host with no other. */
uint64_t pskv_settings_server_memory_bytes(const pskv_settings *settings);
/* Whether the scheduler's address is one that only this host can mean. */
bool pskv_settings_loopback_job(const pskv_settings *settings);
