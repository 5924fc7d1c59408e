/* A store: the worker's core under a lock, the threads that wait on it, and a driver. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "common/base/clock.h"
#include "common/base/map.h"
#include "common/checkpoint/claim.h"
#include "common/checkpoint/lineage.h"
#include "common/net/shm/region.h"
#include "worker/lib/core/client.h"
#include "worker/lib/driver/joined.h"

/* Carries the core's messages, to other processes or within this one. */
typedef struct pskv_driver {
    /* The core may have something to send. Called with the lock held. */
    void (*kick)(pskv_store *store, pskv_due due);
    /* Once the core has failed or closed: waits until nothing runs, and no message borrows
     * anything. Called once, without the lock. */
    void (*stop)(pskv_store *store);
    /* Does the driver's work on this thread until the call is over or the time has come, if it can.
     * Called with the lock held, which it may drop meanwhile. NULL if kicks do all the work. */
    bool (*carry)(pskv_store *store, const pskv_call *call, uint64_t deadline_us);
} pskv_driver;

typedef struct pskv_user {
    pid_t thread;
    uint32_t waits; /* how many waits without a limit it is in */
    uint32_t snapshot,
        snapshot_depth; /* the checkpoint that it holds, and how often it has begun */
} pskv_user;

struct pskv_store {
    pid_t process;
    uint64_t job_id;
    uint32_t rank, num_workers, num_servers, num_partitions;
    bool restarted;
    bool is_served; /* it is an observer of a serving job */
    pskv_options options;
    pskv_log log;
    pskv_region *region;
    pskv_pool *pool;

    pthread_mutex_t stop_lock; /* taken before `lock`, and guards the next four */
    pskv_claims claims;
    pskv_restored restored;
    const pskv_driver *driver;
    void *driver_state;

    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t changed;
    bool closed;        /* pskv_close has been called */
    pskv_call *closing; /* while `num_closers` threads wait for it */
    uint32_t num_closers;
    bool driven;         /* the driver may be kicked */
    pskv_joined *joined; /* of a worker in a job, until it has closed or failed */
    pskv_client *client;
    pskv_clock clock;
    struct pskv_tickets *tickets;
    pthread_t saver;                /* that finishes a save */
    bool has_saver;                 /* it has yet to be joined */
    pid_t saver_thread;             /* while it runs, or 0 */
    pskv_ticket save_ticket;        /* of the latest save_async */
    struct pskv_follower *follower; /* of pskv_serve, or NULL; one allocation */
    pskv_user *users;               /* the threads that have used the store */
    size_t num_users, users_capacity;
};

/* Takes the lock for a call of the API, unless this is a forked child. Pair it with
 * pskv_store_leave. */
pskv_status pskv_store_enter(pskv_store *store, pskv_error *error);
/* The same, but it also fails, without the lock, if the store has failed or is closed. */
pskv_status pskv_store_enter_open(pskv_store *store, pskv_error *error);
/* Drops the lock, names this worker in the message of a failure, and returns `status`. */
pskv_status pskv_store_leave(pskv_store *store, pskv_status status, pskv_error *error);
/* Call these with the lock held. */
/* Tells waiting threads and the driver what the core has done. */
void pskv_store_notify(pskv_store *store);
/* Drops the lock until the condition is signalled, or pskv_clock_us reaches `when_us`. */
void pskv_store_sleep(pskv_store *store, pthread_cond_t *condition, uint64_t when_us);
/* The calling thread's. It holds until the lock is dropped. */
pskv_user *pskv_store_user(pskv_store *store);
bool pskv_store_all_threads_wait(pskv_store *store);
/* Asks the program, without the lock meanwhile. */
bool pskv_store_is_interrupted(pskv_store *store);
/* Waits until the call is over and borrows nothing: PSKV_OK, PSKV_ERR_PENDING or
 * PSKV_ERR_INTERRUPTED. A negative timeout is no limit. */
pskv_status pskv_store_wait(pskv_store *store, pskv_call *call, int64_t timeout_ms);
/* The same without a limit; an interruption fails the store. Returns the call's outcome. */
pskv_status pskv_store_complete(pskv_store *store, pskv_call *call, pskv_error *error);
/* Loads a call, without the lock if that takes long. */
void pskv_store_load(pskv_store *store, pskv_call *call);
/* Completes and releases a call, which may be NULL. */
pskv_status pskv_store_run(pskv_store *store, pskv_call *call, pskv_error *error);

/* Makes known `count` keys whose names are `stride` bytes apart, or says which does not exist. */
pskv_status pskv_store_find(pskv_store *store, const char *const *names, size_t count,
                            size_t stride, pskv_error *error);

/* Each sets the store's driver, also where it fails after something has started. */
pskv_status pskv_remote_start(pskv_store *store, const pskv_settings *settings, pskv_error *error);
void pskv_local_start(pskv_store *store, const pskv_settings *settings);
