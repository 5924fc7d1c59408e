#include <stddef.h>

#include "common/config/settings.h"

#define WORKER (1u << PSKV_WORKER)
#define SERVER (1u << PSKV_SERVER)
#define SCHEDULER (1u << PSKV_SCHEDULER)
#define AT(type, field) PSKV_OPTION_##type, offsetof(pskv_settings, field)
#define KIB 1024.0
#define MIB (1024 * KIB)
#define HUGE_BYTES 0x1p60

/* clang-format off */
const pskv_option pskv_settings_table[] = {
    {NULL, "DMLC_ROLE", AT(TEXT, role),
     .help = "worker, server or scheduler; where set, it must match the program"},
    {"num-workers", "DMLC_NUM_WORKER", AT(INTEGER, num_workers), .min = 1, .max = PSKV_MAX_WORKERS,
     .help = "Workers in the job"},
    {"num-servers", "DMLC_NUM_SERVER", AT(INTEGER, num_servers), .min = 1, .max = PSKV_MAX_SERVERS,
     .help = "Servers in the job"},
    {"scheduler-address", "DMLC_PS_ROOT_URI", AT(TEXT, scheduler_host),
     .help = "The scheduler's name or address"},
    {"scheduler-port", "DMLC_PS_ROOT_PORT", AT(INTEGER, scheduler_port), .max = 65535,
     .help = "The scheduler's port; with 0 the scheduler picks one"},
    {NULL, "DMLC_WORKER_ID", AT(INTEGER, worker_rank), .max = PSKV_MAX_WORKERS - 1,
     .audience = WORKER, .help = "This worker's rank; unset, the lowest that is free"},
    {"rank", "DMLC_SERVER_ID", AT(INTEGER, server_rank), .max = PSKV_MAX_SERVERS - 1,
     .audience = SERVER, .help = "This server's rank; unset, the lowest that is free"},
    {NULL, "PSKV_LOCAL_RANK", AT(INTEGER, local_rank), .max = PSKV_MAX_WORKERS - 1,
     .audience = WORKER, .help = "Set by the launcher: this worker's number on its host"},
    {NULL, "PSKV_LOCAL_SIZE", AT(INTEGER, local_size), .min = 1, .max = PSKV_MAX_WORKERS,
     .audience = WORKER, .help = "Set by the launcher: the number of workers on this host"},
    {NULL, "PSKV_SCRATCH", AT(TEXT, scratch), .audience = WORKER,
     .help = "Set by the launcher: a folder on this host that lasts as long as the job"},
    {"job", "PSKV_JOB", AT(TEXT, job),
     .help = "The job's name; a node that gives another is refused"},
    {"host-name", "PSKV_HOST_NAME", AT(TEXT, host_name),
     .help = "What messages call this host; unset, its host name"},

    {"bind", "PSKV_BIND", AT(TEXT, bind), .audience = SERVER | SCHEDULER,
     .help = "The address to listen on; unset, loopback if the scheduler's address is loopback, "
             "else every interface"},
    {"interface", "DMLC_INTERFACE", AT(TEXT, interface), .audience = SERVER,
     .help = "The interface, or a subnet such as 10.1.0.0/16, whose address a server listens on "
             "and advertises"},
    {"advertise-host", "DMLC_NODE_HOST", AT(TEXT, advertise_host), .audience = SERVER,
     .help = "Where workers find this server; unset, the address by which it reaches the "
             "scheduler"},
    {"advertise-port", "PSKV_ADVERTISE_PORT", AT(INTEGER, advertise_port), .min = 1, .max = 65535,
     .audience = SERVER, .help = "The port that workers dial, where one is forwarded"},
    {"server-ports", "PSKV_SERVER_PORTS", AT(TEXT, server_ports), .audience = SERVER,
     .help = "The port to listen on, or a range such as 9100-9107; unset, any free port"},
    {NULL, "PSKV_SECRET", AT(TEXT, secret),
     .help = "The job's secret: at least 32 characters, such as from `openssl rand -hex 32`"},
    {"secret-file", "PSKV_SECRET_FILE", AT(TEXT, secret_file),
     .help = "A file that holds the secret; with neither set, the user's own ~/.pskv/secret"},
    {"security", "PSKV_SECURITY", AT(CHOICE, security), "auto", .choices = "auto|encrypt|auth|none",
     .help = "How links are protected; auto is encrypt, unless the peer asks for auth"},
    {"transport", "PSKV_TRANSPORT", AT(CHOICE, tcp_only), "auto", .choices = "auto|tcp",
     .audience = WORKER | SERVER, .help = "auto moves tensors through shared memory within a host"},

    {"timeout", "PSKV_TIMEOUT", AT(NUMBER, timeout_s), "30", .min = 0.1, .max = 1e7,
     .help = "Seconds after which a silent node is dead"},
    {"join-timeout", "PSKV_JOIN_TIMEOUT", AT(NUMBER, join_timeout_s), .min = 0.1, .max = 1e8,
     .help = "Seconds to wait for nodes to appear; unset, ten times the timeout"},
    {"grace", "PSKV_GRACE", AT(NUMBER, grace_s), "0.5", .min = 0, .max = 1e7,
     .help = "Seconds in which a node that disconnected must be back"},
    {"stop-timeout", "PSKV_STOP_TIMEOUT", AT(NUMBER, stop_timeout_s), "25", .min = 0, .max = 1e7,
     .audience = SCHEDULER | SERVER,
     .help = "Seconds for which it still serves after SIGTERM, so that the workers can save"},
    {"replicas", "PSKV_REPLICAS", AT(INTEGER, replicas), "1", .min = 1, .max = 2,
     .audience = SCHEDULER, .help = "Copies of each partition; with 2, a server may die"},
    {"max-restarts", "PSKV_MAX_RESTARTS", AT(INTEGER, max_restarts), "0", .max = 1e9,
     .audience = SCHEDULER, .help = "Deaths after which the job expects the node to be restarted"},
    {"min-workers", "PSKV_MIN_WORKERS", AT(INTEGER, min_workers), .min = 1, .max = PSKV_MAX_WORKERS,
     .audience = SCHEDULER, .help = "The job goes on without dead workers while so many remain; "
                                    "unset, all"},
    {"state-file", "PSKV_STATE_FILE", AT(TEXT, state_file), .audience = SCHEDULER,
     .help = "Where the scheduler records the job, so that a restarted one recovers it"},
    {"deadlock", "PSKV_DEADLOCK", AT(CHOICE, deadlock_warns), "error", .choices = "error|warn",
     .audience = SCHEDULER, .help = "What happens when all workers wait for each other"},
    {NULL, "PSKV_CHECK_FINITE", AT(SWITCH, check_finite), "1", .audience = WORKER,
     .help = "Keep NaN and infinity away from optimizers; it costs one pass over each gradient"},
    {"log", "PSKV_LOG", AT(CHOICE, log_level), "warning",
     .choices = "silent|error|warning|info|debug", .help = "How much goes to standard error"},
    {"events", NULL, AT(SWITCH, events), .audience = SCHEDULER,
     .help = "Print the job's events on standard output, as one JSON object a line"},
    {"serve", "PSKV_SERVE", AT(SWITCH, serves), .audience = SCHEDULER,
     .help = "The job serves checkpoints, and its one worker is `pskv-worker serve`"},
    {"supervised", NULL, AT(SWITCH, supervised), .audience = SCHEDULER,
     .help = "Set by the launcher, which watches the workers: their join timeout starts only "
             "when the first has joined"},
    {"master-port", NULL, AT(INTEGER, master_port), .min = 1, .max = 65535, .audience = SCHEDULER,
     .help = "Set by task 0's launcher: the workers' MASTER_PORT, for which the other tasks ask"},

    {"http", "PSKV_HTTP", AT(TEXT, http), "127.0.0.1:0", .audience = SCHEDULER,
     .help = "HOST:PORT of the dashboard and its endpoints, or off; port 0 is any free one"},
    {NULL, "PSKV_HTTP_TOKEN", AT(TEXT, http_token), .audience = SCHEDULER,
     .help = "The token that HTTP clients must give; needed anywhere but on loopback"},
    {"http-token-file", "PSKV_HTTP_TOKEN_FILE", AT(TEXT, http_token_file), .audience = SCHEDULER,
     .help = "A file that holds that token"},
    {"http-cert", "PSKV_HTTP_CERT", AT(TEXT, http_cert), .audience = SCHEDULER,
     .help = "A PEM file with the certificate with which to serve HTTPS"},
    {"http-key", "PSKV_HTTP_KEY", AT(TEXT, http_key), .audience = SCHEDULER,
     .help = "A PEM file with its private key; unset, the certificate's file"},
    {"stall", "PSKV_STALL", AT(NUMBER, stall_s), "60", .min = 0.1, .max = 1e8,
     .audience = SCHEDULER, .help = "Seconds after which a wait is logged as a stall"},

    {"chunk-bytes", "PSKV_CHUNK_BYTES", AT(BYTES, chunk_bytes), .min = 64, .max = 8 * MIB,
     .audience = SCHEDULER,
     .help = "The largest piece into which keys are cut; unset, 1M, or 512K with over 8 servers, "
             "or what a slow link carries in 2 ms, down to 32K, and keys of over half that are "
             "shared out"},
    {"placement", "PSKV_PLACEMENT", AT(CHOICE, even_placement), "links", .choices = "links|even",
     .audience = SCHEDULER,
     .help = "links shares dense keys out so that the busiest host's link carries least: as a "
             "rule, servers that share a host with workers get less"},
    {"window-bytes", "PSKV_WINDOW_BYTES", AT(BYTES, window_bytes), .min = KIB, .max = 1024 * MIB,
     .audience = WORKER | SERVER,
     .help = "Bytes in flight from a worker to each server; unset, it follows the link's speed "
             "and delay, up to 24M for all servers together, or 1M each"},
    {"server-memory", "PSKV_SERVER_MEMORY", AT(BYTES, server_memory_bytes), .min = KIB,
     .max = HUGE_BYTES, .audience = SERVER,
     .help = "A server's memory for keys, backups and waiting pushes; unset, its share of three "
             "quarters of its host or container"},
    {"hold-bytes", "PSKV_HOLD_BYTES", AT(BYTES, hold_bytes), .max = HUGE_BYTES, .audience = SERVER,
     .help = "Bytes of pushes that a server holds for their rounds; past that, workers keep "
             "them until they can be summed. Unset, a quarter of its memory"},
    {"server-threads", "PSKV_SERVER_THREADS", AT(INTEGER, server_threads), .max = 256,
     .audience = SERVER,
     .help = "Threads that run a server's partitions; work of under 64K, or all with 0, stays on "
             "its network thread. Unset, its cores or CPU quota up to 8, or 0 with one core"},
    {"connections", "PSKV_CONNECTIONS", AT(INTEGER, connections), "1", .min = 1,
     .max = PSKV_MAX_CONNECTIONS, .audience = WORKER | SERVER,
     .help = "TCP connections to each server, for links that are too fast or too long for one"},
    {"io-threads", "PSKV_IO_THREADS", AT(INTEGER, io_threads), .min = 1, .max = 64,
     .audience = WORKER | SERVER,
     .help = "Threads that move tensors over TCP. If more than 1, as many again encrypt and "
             "decrypt them. Unset, one for each core in a server and for every two in a worker, "
             "up to 4, or one for each connection if that is more"},
    {"kernels", "PSKV_KERNELS", AT(CHOICE, kernel_set), "auto",
     .choices = "auto|portable|avx2|avx512|neon", .audience = WORKER | SERVER,
     .help = "The instruction set for arithmetic; all give the same bits"},
    {0},
};
/* clang-format on */
