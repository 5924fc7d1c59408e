/* pskv: the worker's side of a parameter server.
 *
 * Every call is thread-safe, except that nothing may overlap or follow pskv_free. A call that can
 * fail returns a status and, unless `error` is NULL, fills it with a message. Outputs change only
 * on success. Pointers are borrowed for the length of the call unless its comment says otherwise.
 * Option structs start with their size: begin from their PSKV_*_INIT, or pass NULL for defaults.
 */
#ifndef PSKV_H
#define PSKV_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PSKV_API __attribute__((visibility("default")))

#define PSKV_VERSION "0.2.0"
#define PSKV_MAX_KEY_BYTES 511
#define PSKV_MAX_DIMS 16
#define PSKV_MAX_NUMBERS 32
#define PSKV_MAX_NUMBER_NAME_BYTES 63
#define PSKV_MAX_GATHER_BYTES (UINT64_C(256) << 20)
#define PSKV_MAX_MIN_COUNT 1000
#define PSKV_MAX_TTL 1000000000

/* The numbers are fixed. "Fatal" means that the store has failed and every later call says so. */
typedef enum pskv_status {
    PSKV_OK = 0,
    PSKV_ERR_ARGUMENT = 1,    /* the call makes no sense; nothing was done */
    PSKV_ERR_CONFIG = 2,      /* a setting is missing or wrong */
    PSKV_ERR_NO_KEY = 3,      /* the key was never initialised; nothing was done */
    PSKV_ERR_MISMATCH = 4,    /* sizes, dtypes, options or collectives disagree */
    PSKV_ERR_NONFINITE = 5,   /* the call completed, but NaN or overflow cancelled an update */
    PSKV_ERR_PENDING = 6,     /* the ticket is not done yet, and is still valid */
    PSKV_ERR_INTERRUPTED = 7, /* fatal, except in pskv_wait, whose ticket stays valid */
    PSKV_ERR_DEADLOCK = 8,    /* fatal: every worker waits for another */
    PSKV_ERR_JOB_FAILED = 9,  /* fatal: a node died or aborted */
    PSKV_ERR_NETWORK = 10,    /* fatal: a node cannot be reached, or an address cannot be used */
    PSKV_ERR_REFUSED = 11,    /* fatal: wrong secret, version, job, rank or counts */
    PSKV_ERR_FORKED = 12,     /* the store belongs to the parent of this process */
    PSKV_ERR_CLOSED = 13,     /* the store was closed */
    PSKV_ERR_MEMORY = 14,     /* there is no room for the key, the buffer or the ticket */
    PSKV_ERR_SYSTEM = 15,     /* the operating system refused something */
    PSKV_ERR_DATA = 16,       /* a file is damaged or ambiguous */
    PSKV_ERR_FULL = 17,       /* the call completed, but a server had no room for new rows */
    PSKV_ERR_SKIPPED = 18     /* a restarted worker's restore was not due; or a death cost a save */
} pskv_status;

typedef struct pskv_error {
    pskv_status status;
    char message[1020];
} pskv_error;

typedef enum pskv_dtype {
    PSKV_FLOAT32 = 1,
    PSKV_FLOAT64 = 2,
    PSKV_FLOAT16 = 3,
    PSKV_BFLOAT16 = 4,
    PSKV_INT32 = 5,
    PSKV_INT64 = 6
} pskv_dtype;

/* ---- Update rules ---- */

typedef enum pskv_rule {
    PSKV_RULE_NONE = 0, /* a round's result replaces the value; sync keys only */
    PSKV_RULE_ASSIGN = 1,
    PSKV_RULE_ADD = 2,
    PSKV_RULE_SGD = 3,
    PSKV_RULE_ADAM = 4,
    PSKV_RULE_ADAMW = 5,
    PSKV_RULE_ADAGRAD = 6,
    PSKV_RULE_RMSPROP = 7,
    PSKV_RULE_FTRL = 8,
    PSKV_RULE_ROWWISE_ADAGRAD = 9 /* tables only: one accumulator for each row */
} pskv_rule;

/* Fields have PyTorch's names and meanings. Start from pskv_optimizer_defaults. */
typedef struct pskv_optimizer {
    size_t size;
    pskv_rule rule;
    int nesterov; /* SGD */
    int amsgrad;  /* Adam, AdamW */
    int centered; /* RMSprop */
    double lr;
    double weight_decay;              /* for FTRL, the L2 strength */
    double momentum;                  /* SGD, RMSprop */
    double dampening;                 /* SGD */
    double beta1, beta2;              /* Adam, AdamW */
    double eps;                       /* Adam, AdamW, Adagrad, RMSprop */
    double alpha;                     /* RMSprop */
    double lr_decay;                  /* Adagrad */
    double initial_accumulator_value; /* Adagrad */
    double l1, beta;                  /* FTRL */
    double rescale;                   /* multiplies the combined gradient first */
    double clip;                      /* then clamps each element to +-clip; 0 is off */
} pskv_optimizer;
#define PSKV_OPTIMIZER_INIT ((pskv_optimizer){.size = sizeof(pskv_optimizer)})

/* Fills `optimizer`, whose size is set, with the rule and its default hyperparameters. */
PSKV_API pskv_status pskv_optimizer_defaults(pskv_rule rule, pskv_optimizer *optimizer,
                                             pskv_error *error);

/* ---- The store ---- */

typedef struct pskv_store pskv_store;

typedef enum pskv_mode {
    PSKV_MODE_DEFAULT = 0, /* for a store, sync; for a key, the store's mode */
    PSKV_MODE_SYNC = 1,
    PSKV_MODE_STALE = 2, /* bounded by `staleness` */
    PSKV_MODE_ASYNC = 3
} pskv_mode;

typedef struct pskv_options {
    size_t size;
    pskv_mode mode;
    uint32_t staleness;
    int local; /* insist on the one-process store */
    /* NULL-terminated "NAME=VALUE" strings that take precedence over the environment. */
    const char *const *settings;
    /* Called about every 50 ms by a thread that waits, with no lock held; non-zero interrupts
     * that wait. It and its context must outlive the store. */
    int (*interrupted)(void *context);
    void *interrupted_context;
    /* Be an observer, which reads from a running job and is none of its workers. It needs only the
     * scheduler's address and the secret. After the job's end, its calls give PSKV_ERR_CLOSED. */
    int attach;
    /* With `attach`: read from this checkpoint, the newest in this directory, or this export, and
     * from no job. Its values are loaded into this process. */
    const char *checkpoint;
} pskv_options;
#define PSKV_OPTIONS_INIT ((pskv_options){.size = sizeof(pskv_options)})

/* Joins the job, and returns once every node has joined and every server answers. A worker joins
 * once: a second store in the same job gives PSKV_ERR_REFUSED. */
PSKV_API pskv_status pskv_open(const pskv_options *options, pskv_store **store, pskv_error *error);
/* Finishes the requests in flight, then leaves the job: later rounds go on without this worker.
 * A process that ends without it counts as dead. A second close does nothing. */
PSKV_API pskv_status pskv_close(pskv_store *store, pskv_error *error);
/* Counts as this worker's death, which by default fails the whole job with `reason`. All borrowed
 * buffers are free when it returns. */
PSKV_API void pskv_abort(pskv_store *store, const char *reason);
/* Frees the store and its tickets, aborting first if it is still open. Does nothing for NULL, or
 * in a forked child. */
PSKV_API void pskv_free(pskv_store *store);

PSKV_API uint32_t pskv_rank(const pskv_store *store);
PSKV_API uint32_t pskv_num_workers(const pskv_store *store);
PSKV_API uint32_t pskv_num_servers(const pskv_store *store);
/* Whether this process took the place of a worker that died. It sits out until the others' next
 * pskv_barrier, which its own first barrier meets; any other first request or collective waits for
 * that. Until then, a pskv_restore that the job has done is skipped, and changes nothing. One
 * that no worker is left to do admits the restarted ones, which do it. */
PSKV_API int pskv_restarted(const pskv_store *store);
/* False in a restarted worker that has yet to call a barrier, or to do a restore. */
PSKV_API int pskv_admitted(pskv_store *store);

/* ---- Keys ---- */

typedef enum pskv_reduce {
    PSKV_SUM = 0,
    PSKV_MEAN = 1
} pskv_reduce;

/* How a dense float32 key travels. What a push loses to it is added to the worker's next push. */
typedef enum pskv_compression {
    PSKV_COMPRESSION_NONE = 0,
    PSKV_COMPRESSION_FLOAT16 = 1,  /* pushes and pulls; the servers keep float32 */
    PSKV_COMPRESSION_BFLOAT16 = 2, /* the same */
    PSKV_COMPRESSION_2BIT = 3      /* pushes only: each element is 0 or +-threshold */
} pskv_compression;

/* Each push takes a threshold from the size of its own values. */
#define PSKV_THRESHOLD_AUTO (-1)

typedef struct pskv_key_options {
    size_t size;
    pskv_reduce reduce;
    pskv_mode mode;
    uint32_t staleness;
    const pskv_optimizer *optimizer;
    int unsaved; /* checkpoints leave the key out, and a restore leaves it alone */
    pskv_compression compression;
    double threshold; /* for PSKV_COMPRESSION_2BIT; 0 means 0.5. Or PSKV_THRESHOLD_AUTO */
} pskv_key_options;
#define PSKV_KEY_OPTIONS_INIT ((pskv_key_options){.size = sizeof(pskv_key_options)})

/* A key's first value: contiguous and row-major. */
typedef struct pskv_tensor {
    const char *key;
    pskv_dtype dtype;
    uint32_t ndim;
    const uint64_t *shape;
    const void *value;
} pskv_tensor;

/* What a pull that creates nothing gives for an id that has no row in a table. */
typedef enum pskv_missing {
    PSKV_MISSING_INIT = 0, /* the value that the row would start with */
    PSKV_MISSING_ZEROS = 1
} pskv_missing;

typedef struct pskv_key_info {
    size_t size;
    pskv_dtype dtype;
    uint32_t ndim;
    uint64_t shape[PSKV_MAX_DIMS];
    uint64_t count; /* elements */
    pskv_reduce reduce;
    pskv_mode mode;
    uint32_t staleness;
    int table;     /* then the shape is that of one row */
    uint64_t rows; /* a table's fixed number of rows, or 0 */
    pskv_compression compression;
    double threshold;
    uint64_t max_bytes, ttl; /* these four as in pskv_table_options */
    uint32_t min_count;
    pskv_missing missing;
} pskv_key_info;
#define PSKV_KEY_INFO_INIT ((pskv_key_info){.size = sizeof(pskv_key_info)})

/* Creates keys with the values of the lowest rank that is not sitting out. Where one of several
 * keys is refused, the others are still created. */
PSKV_API pskv_status pskv_init(pskv_store *store, const pskv_tensor *tensors, uint64_t num_tensors,
                               const pskv_key_options *options, pskv_error *error);
PSKV_API pskv_status pskv_describe(pskv_store *store, const char *key, pskv_key_info *info,
                                   pskv_error *error);
/* The job's keys are numbered from 0 as they are created. Sets `*name`, which lasts as long as the
 * store, to that of one; or to NULL if there is none such yet. */
PSKV_API pskv_status pskv_key_name(pskv_store *store, uint32_t number, const char **name,
                                   pskv_error *error);
/* The number of updates so far, the caller's own included. */
PSKV_API pskv_status pskv_version(pskv_store *store, const char *key, uint64_t *version,
                                  pskv_error *error);
/* For an observer: waits until every chunk of the key has a version above `newer_than`, or until
 * a restore has taken it below `newer_than`, if the observer has seen it that high. It also waits
 * for a key that does not exist yet.
 * PSKV_ERR_PENDING follows `timeout_ms` (negative is no limit), or an interruption. */
PSKV_API pskv_status pskv_wait_version(pskv_store *store, const char *key, uint64_t newer_than,
                                       int64_t timeout_ms, uint64_t *version, pskv_error *error);
/* Applies to the caller's later pushes. The servers keep a key's state while its rule stays. */
PSKV_API pskv_status pskv_set_optimizer(pskv_store *store, const char *const *keys,
                                        uint64_t num_keys, const pskv_optimizer *optimizer,
                                        pskv_error *error);
/* With `keys` NULL: every key that this worker has used and that has an optimizer, provided that
 * their rates are equal now. */
PSKV_API pskv_status pskv_set_lr(pskv_store *store, const char *const *keys, uint64_t num_keys,
                                 double lr, pskv_error *error);

/* ---- Push and pull ---- */

/* One key of a call. A push reads `value`, a pull writes `out`; they may be the same memory. */
typedef struct pskv_item {
    const char *key;
    pskv_dtype dtype;
    uint64_t count; /* elements */
    const void *value;
    void *out;
} pskv_item;

typedef struct pskv_call_options {
    size_t size;
    int32_t priority; /* higher goes first */
    int weighted;     /* whether `weight` is given; only keys that reduce by mean take one */
    double weight;
    int no_create; /* pskv_pull_rows creates no row: see pskv_missing */
} pskv_call_options;
#define PSKV_CALL_OPTIONS_INIT ((pskv_call_options){.size = sizeof(pskv_call_options)})

/* A call with one bad item is refused whole. pskv_push returns once the values may be reused,
 * which can be before their round: if that round is skipped, PSKV_ERR_NONFINITE comes from the
 * next pull or pushpull of the key, or else from the next collective or close. */
PSKV_API pskv_status pskv_push(pskv_store *store, const pskv_item *items, uint64_t num_items,
                               const pskv_call_options *options, pskv_error *error);
PSKV_API pskv_status pskv_pull(pskv_store *store, const pskv_item *items, uint64_t num_items,
                               const pskv_call_options *options, pskv_error *error);
PSKV_API pskv_status pskv_pushpull(pskv_store *store, const pskv_item *items, uint64_t num_items,
                                   const pskv_call_options *options, pskv_error *error);

/* The same without waiting, unless this worker is far ahead of its answers (docs/limits.md).
 * `value` and `out` stay borrowed until the ticket is spent, or until pskv_close, pskv_abort or
 * pskv_free returns; `items` and the names are copied. */
typedef uint64_t pskv_ticket;
PSKV_API pskv_status pskv_push_async(pskv_store *store, const pskv_item *items, uint64_t num_items,
                                     const pskv_call_options *options, pskv_ticket *ticket,
                                     pskv_error *error);
PSKV_API pskv_status pskv_pull_async(pskv_store *store, const pskv_item *items, uint64_t num_items,
                                     const pskv_call_options *options, pskv_ticket *ticket,
                                     pskv_error *error);
PSKV_API pskv_status pskv_pushpull_async(pskv_store *store, const pskv_item *items,
                                         uint64_t num_items, const pskv_call_options *options,
                                         pskv_ticket *ticket, pskv_error *error);

/* Returns the request's outcome and spends the ticket. PSKV_ERR_PENDING (after `timeout_ms`;
 * negative is no limit) and PSKV_ERR_INTERRUPTED leave the request going and the ticket valid. */
PSKV_API pskv_status pskv_wait(pskv_store *store, pskv_ticket ticket, int64_t timeout_ms,
                               pskv_error *error);
/* pskv_wait with a timeout of 0. */
PSKV_API pskv_status pskv_test(pskv_store *store, pskv_ticket ticket, pskv_error *error);
/* Whether pskv_test would give PSKV_ERR_PENDING. It does not spend the ticket. */
PSKV_API int pskv_is_pending(pskv_store *store, pskv_ticket ticket);

/* Uninitialised memory for values and results, aligned to a page. Servers on this host read and
 * write it in place, where they would otherwise get a copy. It may outlive the store. A forked
 * child may share it with its parent, rather than have a copy. */
PSKV_API pskv_status pskv_shared_alloc(pskv_store *store, uint64_t bytes, void **memory,
                                       pskv_error *error);
/* Frees such memory, which no request may be borrowing. Does nothing for NULL. */
PSKV_API void pskv_shared_free(void *memory);

/* ---- Tables: keys whose rows have 64-bit ids, and appear on first use ---- */

/* A new row's value depends only on the seed, the table's name and the row's id. */
typedef enum pskv_initializer {
    PSKV_INIT_ZEROS = 0,
    PSKV_INIT_NORMAL = 1 /* with mean 0 */
} pskv_initializer;

typedef struct pskv_table_options {
    size_t size;
    uint32_t dim;     /* elements in a row */
    pskv_dtype dtype; /* any floating-point type; 0 is float32 */
    pskv_initializer init;
    double std; /* for PSKV_INIT_NORMAL */
    uint64_t seed;
    uint64_t rows;      /* if not 0, ids from this on are an error */
    uint64_t max_bytes; /* if not 0, the coldest rows are evicted to stay within it */
    pskv_reduce reduce;
    pskv_mode mode;
    uint32_t staleness;
    const pskv_optimizer *optimizer;
    /* Rows to start with. Their ids are distinct; NULL stands for 0, 1, 2 and so on. A worker that
     * repeats its init gives the same rows, or none. */
    uint64_t num_values;
    const uint64_t *ids;
    const void *values;
    pskv_dtype values_dtype; /* as in pskv_row_item; 0 is the table's */
    /* Above 1, an id gets its row in the update that names it for this many times. Until then it
     * reads as zeros. At most PSKV_MAX_MIN_COUNT. */
    uint32_t min_count;
    /* If not 0, an id is forgotten once this many updates in a row have not named it. Times
     * min_count, it is at most PSKV_MAX_TTL. */
    uint64_t ttl;
    pskv_missing missing;
} pskv_table_options;
#define PSKV_TABLE_OPTIONS_INIT ((pskv_table_options){.size = sizeof(pskv_table_options)})

/* One table of a call: `count` ids in any order, with a row of `values` or `out` for each. */
typedef struct pskv_row_item {
    const char *key;
    pskv_dtype dtype; /* the table's; or float32, if that has 16 bits */
    uint32_t dim;
    uint64_t count;
    const uint64_t *ids;
    const void *values;
    void *out;
} pskv_row_item;

PSKV_API pskv_status pskv_init_table(pskv_store *store, const char *key,
                                     const pskv_table_options *options, pskv_error *error);
/* Like pskv_push and pskv_pull. The rows of a repeated id are summed, and a push of no rows still
 * takes its place in the round. Where a server is full, they go on without creating rows there,
 * and PSKV_ERR_FULL says so in the way that PSKV_ERR_NONFINITE would. */
PSKV_API pskv_status pskv_push_rows(pskv_store *store, const pskv_row_item *tables,
                                    uint64_t num_tables, const pskv_call_options *options,
                                    pskv_error *error);
PSKV_API pskv_status pskv_pull_rows(pskv_store *store, const pskv_row_item *tables,
                                    uint64_t num_tables, const pskv_call_options *options,
                                    pskv_error *error);
/* Only `out` stays borrowed: ids and values are copied before these return. */
PSKV_API pskv_status pskv_push_rows_async(pskv_store *store, const pskv_row_item *tables,
                                          uint64_t num_tables, const pskv_call_options *options,
                                          pskv_ticket *ticket, pskv_error *error);
PSKV_API pskv_status pskv_pull_rows_async(pskv_store *store, const pskv_row_item *tables,
                                          uint64_t num_tables, const pskv_call_options *options,
                                          pskv_ticket *ticket, pskv_error *error);

/* These four are no collectives and no updates. Each runs after the caller's earlier requests on
 * the table, and returns when it is done. Observers may make the last two. */

/* Gives distinct ids these `values`, and new optimizer state. Their rows are created if need be,
 * whatever min_count is; PSKV_ERR_FULL says that some could not be. */
PSKV_API pskv_status pskv_set_rows(pskv_store *store, const pskv_row_item *rows, pskv_error *error);
/* Forgets the ids: their values, state and counts. Unknown and repeated ids do no harm. */
PSKV_API pskv_status pskv_delete_rows(pskv_store *store, const char *key, const uint64_t *ids,
                                      uint64_t count, pskv_error *error);

typedef struct pskv_row_scan {
    size_t size;
    const char *key;
    pskv_dtype dtype; /* as in pskv_row_item */
    uint32_t dim;
    uint64_t capacity; /* the rows that `ids` and `out` have room for */
    uint64_t *ids;
    void *out;
    uint64_t count;       /* that the last call wrote; 0 at the end */
    uint64_t position[4]; /* zeros at the start, and then the library's */
} pskv_row_scan;
#define PSKV_ROW_SCAN_INIT ((pskv_row_scan){.size = sizeof(pskv_row_scan)})

/* Gives a table's next rows, in no useful order. A scan gives once each row that exists throughout,
 * and may be dropped at any point. PSKV_ERR_MISMATCH follows a restore since its first call. */
PSKV_API pskv_status pskv_scan_rows(pskv_store *store, pskv_row_scan *scan, pskv_error *error);

typedef struct pskv_table_counts {
    size_t size;
    uint64_t rows, candidates;
    uint64_t bytes;                     /* that those count as */
    uint64_t evicted, expired, deleted; /* rows so far, with those that a checkpoint had counted */
} pskv_table_counts;
#define PSKV_TABLE_COUNTS_INIT ((pskv_table_counts){.size = sizeof(pskv_table_counts)})

/* Exact, unless the table changes meanwhile. With a ttl, the servers look at every row's age. */
PSKV_API pskv_status pskv_table_stats(pskv_store *store, const char *key, pskv_table_counts *counts,
                                      pskv_error *error);

/* ---- Collectives ---- */

/* Sits out all rounds until every worker has arrived or closed, and all pushes are applied. */
PSKV_API pskv_status pskv_barrier(pskv_store *store, pskv_error *error);

typedef struct pskv_bytes {
    const void *data; /* NULL for a worker that has closed, or is dead */
    uint64_t size;
} pskv_bytes;

/* A barrier that also exchanges bytes. `*all` has one entry per rank, and is the caller's to
 * release with pskv_bytes_free. It is set on PSKV_ERR_NONFINITE and PSKV_ERR_FULL too. */
PSKV_API pskv_status pskv_allgather(pskv_store *store, const void *data, uint64_t size,
                                    pskv_bytes **all, pskv_error *error);
PSKV_API void pskv_bytes_free(pskv_bytes *all);

/* ---- Checkpoints ---- */

typedef struct pskv_save_options {
    size_t size;
    pskv_bytes state; /* this worker's own, such as its reader's position */
    uint32_t keep;    /* checkpoints that stay in the directory; 0 is 3 */
    /* Tensors in this worker's memory, of any size, which become keys of the checkpoint without
     * taking room on a server. Each name is given once in all the job, and takes the place of a key
     * of that name. The last `num_private` are restored or exported only where they are named. */
    const pskv_tensor *tensors;
    uint64_t num_tensors, num_private;
    const char *required; /* a tensor that some worker must give, or NULL */
    int full;             /* write all, and not only what has changed since the last save there */
} pskv_save_options;
#define PSKV_SAVE_OPTIONS_INIT ((pskv_save_options){.size = sizeof(pskv_save_options)})

/* A collective that adds a checkpoint to `directory`, as the lowest open rank sees that path.
 * A worker that waits in pskv_barrier, or has closed, counts as arrived, and is saved with no
 * state. After a failure the directory's checkpoints are as they were, and the job goes on.
 * PSKV_ERR_NO_KEY means that a worker died with its tensors, or that `required` was not given.
 * PSKV_ERR_SYSTEM includes that another job saves to the directory. */
PSKV_API pskv_status pskv_save(pskv_store *store, const char *directory,
                               const pskv_save_options *options, pskv_error *error);

/* The same, but it returns once the instant is fixed, and has copied the state and the tensors. The
 * ticket is done when the checkpoint is durable. A later save or restore waits for that, and so
 * does pskv_close. A failure that the ticket has not yet given is returned by the next collective,
 * which has done its own work and gives its result. But PSKV_ERR_SKIPPED, which says that the save
 * was lost with a node that the job outlives, is left to pskv_close, and forgotten at the next
 * save. */
PSKV_API pskv_status pskv_save_async(pskv_store *store, const char *directory,
                                     const pskv_save_options *options, pskv_ticket *ticket,
                                     pskv_error *error);

/* What a restore is to do with one of the checkpoint's keys, which then never counts as extra. If
 * that creates a dense key, it has the store's mode and no compression. With `saved` NULL, `key`
 * is the start of names that count neither as missing nor as extra. */
typedef struct pskv_key_choice {
    const char *saved;
    const char *key; /* its name in the job; NULL leaves it out, unless the job has it */
    int may_grow;    /* with `partial`, the job's dense key may be longer in its first dimension */
} pskv_key_choice;

typedef struct pskv_restore_options {
    size_t size;
    int missing_ok; /* with no checkpoint there, change nothing and give no states */
    int partial;    /* accept that the job and the checkpoint do not have the same keys, and that
                     * a table has gained rows */
    const pskv_key_choice *choices;
    uint64_t num_choices;
    const char *const *keys; /* restore only these, and leave the job's others alone; or NULL */
    uint64_t num_keys;
} pskv_restore_options;
#define PSKV_RESTORE_OPTIONS_INIT ((pskv_restore_options){.size = sizeof(pskv_restore_options)})

/* A collective that loads a checkpoint, or the newest in a directory, before or after the keys'
 * init. `*states` has an entry for each of the `*num_states` ranks that were saved, with NULL data
 * for one that gave no state; release it with pskv_bytes_free. Either pointer may be NULL.
 * Unless both are, a restore that a restarted worker skips gives PSKV_ERR_SKIPPED. */
PSKV_API pskv_status pskv_restore(pskv_store *store, const char *directory,
                                  const pskv_restore_options *options, pskv_bytes **states,
                                  uint32_t *num_states, pskv_error *error);

/* For the one worker of a serving job, to call again and again: has the servers load the
 * directory's newest sound checkpoint, if they do not have it. What is wrong with a checkpoint is
 * logged and shown in the job's status, and is no failure of this call. */
PSKV_API pskv_status pskv_serve(pskv_store *store, const char *directory, pskv_error *error);
/* For an observer of a serving job or of a checkpoint: until the end, all that this thread reads is
 * from the checkpoint that is served now. They nest, and the outermost counts. `*number`, unless it
 * is NULL, is the same for the same checkpoint and higher for one that was loaded later.
 * PSKV_ERR_NO_KEY means that none is served yet. */
PSKV_API pskv_status pskv_snapshot_begin(pskv_store *store, uint64_t *number, pskv_error *error);
PSKV_API pskv_status pskv_snapshot_end(pskv_store *store, pskv_error *error);

/* A collective that looks into a checkpoint, or the newest in a directory, and changes nothing.
 * `*entries` has its path, the "keys" of its manifest as JSON, and then each saved rank's state;
 * release it with pskv_bytes_free. `*count` is 0 where pskv_restore would have nothing to do. */
PSKV_API pskv_status pskv_inspect(pskv_store *store, const char *directory, int missing_ok,
                                  pskv_bytes **entries, uint32_t *count, pskv_error *error);
/* A collective that fills each item's `out` with the saved value of a dense key, and changes no
 * key of the job. `checkpoint` is a path from pskv_inspect. Each worker names items of its own. */
PSKV_API pskv_status pskv_read(pskv_store *store, const char *checkpoint, const pskv_item *items,
                               uint64_t num_items, pskv_error *error);

/* ---- Monitoring ---- */

typedef struct pskv_number {
    const char *name;
    double value;
} pskv_number;

/* Shows the program's own numbers, such as its loss, at the scheduler's HTTP endpoint. It sends
 * nothing and never waits: the latest value of each name goes with the next heartbeat. */
PSKV_API pskv_status pskv_report(pskv_store *store, const pskv_number *numbers,
                                 uint64_t num_numbers, pskv_error *error);

#ifdef __cplusplus
}
#endif

#include "pskv_data.h"
#include "pskv_lookup.h"
#endif
