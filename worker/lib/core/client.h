/* The worker's core: its keys, its requests in flight, and its links. It has no socket, clock,
 * thread or lock. Calls, messages and the time go in; messages and finished calls come out. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "common/node/member.h"
#include "common/wire/command.h"
#include "common/wire/data.h"
#include "worker/lib/core/types.h"
#include "worker/lib/rows/lookup.h"

typedef struct pskv_client pskv_client;

typedef struct pskv_client_config {
    bool observer;
    pskv_mode mode; /* of keys that give none */
    uint32_t staleness;
    uint64_t nonce;    /* random */
    size_t copy_bytes; /* for pushes that return before they are sent */
    pskv_pool *pool;   /* for rows; borrowed, or NULL */
    /* The checkpoint that the calling thread holds for a snapshot, or 0. May be NULL. */
    uint32_t (*snapshot_of_caller)(void *driver);
    void *driver;
} pskv_client_config;

pskv_client *pskv_client_new(const pskv_settings *settings, const pskv_client_config *config,
                             uint64_t now_us);
/* Every call must have been released. Accepts NULL. */
void pskv_client_free(pskv_client *client);

/* ---- The link to the scheduler ---- */

/* The driver sends its outbox and tells it of sessions, then calls pskv_client_control_tick. */
pskv_member *pskv_client_member(pskv_client *client);
void pskv_client_control(pskv_client *client, const pskv_message *message, uint64_t now_us);
/* Returns whether a heartbeat is due. */
bool pskv_client_control_tick(pskv_client *client, uint64_t now_us);
/* `all_threads_wait`: every thread that has used the store is in an unlimited wait. */
void pskv_client_beat(pskv_client *client, bool all_threads_wait, uint64_t now_us);
/* What only the driver knows, for the statistics that go with heartbeats. */
void pskv_client_note_usage(pskv_client *client, uint64_t resident_bytes, pskv_net_counters net);

/* ---- The links to the servers ---- */

/* NULL until the scheduler has said where every server is. */
const pskv_route *pskv_client_route(const pskv_client *client, uint32_t server);
void pskv_client_link_up(pskv_client *client, uint32_t server, pskv_reach reach, uint64_t now_us);
void pskv_client_link_down(pskv_client *client, uint32_t server);
/* Says why the driver cannot connect. `final` if trying again cannot help. */
void pskv_client_link_trouble(pskv_client *client, uint32_t server, const char *trouble, bool final,
                              uint64_t now_us);
/* True, once, when the server has moved, or when its link has been silent for so long that a new
 * session is worth a try. */
bool pskv_client_link_is_stale(pskv_client *client, uint32_t server);
void pskv_client_receive(pskv_client *client, uint32_t server, const pskv_message *message,
                         uint64_t now_us);
/* Call it a few times a second. */
void pskv_client_data_tick(pskv_client *client, uint64_t now_us);
/* Appends what may be sent now. Each message's peer is its server. */
void pskv_client_flush(pskv_client *client, pskv_messages *messages, uint64_t now_us);

/* ---- What the driver should attend to ---- */

/* Since it was last asked. */
pskv_due pskv_client_take_due(pskv_client *client);
/* Whether every link is up, with nothing to send on it and nothing to wait for. */
bool pskv_client_is_idle(const pskv_client *client);

/* Fails the store and the job. The cause reads on from the worker's name. */
void pskv_client_fail(pskv_client *client, const pskv_error *cause, uint64_t now_us);
/* Fails with the first cause, or because the store was closed. */
pskv_status pskv_client_check(const pskv_client *client, pskv_error *error);

/* ---- Calls. Messages of errors do not name this worker. ---- */

/* Whether it was restarted, and has yet to ask for a barrier to admit it. */
bool pskv_client_is_returning(const pskv_client *client);
/* Refuses a call that only a worker may make. */
pskv_status pskv_client_check_worker(const pskv_client *client, const char *call,
                                     pskv_error *error);

/* Over when the job has started. */
pskv_call *pskv_client_open(pskv_client *client);

#define PSKV_INIT_WINDOW 256
/* The names and values are borrowed until the call is over; with more tensors than the window, so
 * is all of the list. */
pskv_status pskv_client_init(pskv_client *client, const pskv_tensor *tensors, size_t count,
                             const pskv_key_options *options, pskv_call **call, pskv_error *error);
/* Borrows the name until the call is over. If pskv_call_gives_first_rows then holds, the table is
 * created by a call from pskv_client_prepare_first_rows, which is loaded and submitted. */
pskv_status pskv_client_init_table(pskv_client *client, const char *name,
                                   const pskv_table_options *options, pskv_call **call,
                                   pskv_error *error);
bool pskv_call_gives_first_rows(const pskv_call *call);
/* After an init of the table: whether `digest`, which is not 0, is that of this worker's first. */
bool pskv_client_note_first_rows(pskv_client *client, const char *name, uint64_t digest);
pskv_call *pskv_client_prepare_first_rows(pskv_client *client, const pskv_row_item *rows);
/* Asks the scheduler for those of `count` names, `stride` bytes apart, that are unknown here. They
 * are borrowed until the call is over. `*call` is NULL if all are known. */
pskv_status pskv_client_find(pskv_client *client, const char *const *names, size_t count,
                             size_t stride, pskv_call **call, pskv_error *error);
/* The name of the key with this id; or NULL if that is unknown here, and can be asked for. */
const char *pskv_client_key_name(const pskv_client *client, uint32_t id);
pskv_call *pskv_client_find_id(pskv_client *client, uint32_t id);

/* Asks for room for optimizers' state: `needs` is a list of pskv_state_need, and is taken over.
 * `name` is one of the keys, borrowed until the call is over. NULL if there is nothing to ask. */
pskv_call *pskv_client_ask_for_room(pskv_client *client, pskv_slice needs, const char *name);

/* For rules.h. */
struct pskv_known_keys *pskv_client_keys(pskv_client *client);
/* These take keys that are known. */
const pskv_key_spec *pskv_client_spec(const pskv_client *client, const char *name);
/* Whether NaN and infinity are kept out of it. */
bool pskv_client_keeps_finite(const pskv_client *client, const char *name);
/* The highest that pskv_client_version has given. */
uint64_t pskv_client_highest_version(const pskv_client *client, const char *name);
/* Sets `*version` now and returns NULL, or sets it when the call is over. */
pskv_call *pskv_client_version(pskv_client *client, const char *name, uint64_t *version);

/* For an observer: a watch, which is over once every chunk of a known key has `version`, or after a
 * restore later than `restore`. It ends sooner when the key has a request that it would hold up,
 * when the store closes, and after the job's timeout. */
pskv_call *pskv_client_watch(pskv_client *client, const char *name, uint64_t version,
                             uint32_t restore);
/* What a watch that is over has found: the lowest version, and the latest restore. */
uint64_t pskv_call_version(const pskv_call *call, uint32_t *restore);
/* Over when a key that the scheduler denies from now on may have come, or the store closes. */
pskv_call *pskv_client_watch_keys(pskv_client *client);
/* Gives up one of those calls, or one of pskv_client_find, even if it is not over. */
void pskv_client_withdraw(pskv_client *client, pskv_call *call);

typedef struct pskv_transfer {
    uint16_t verbs;         /* PSKV_PIECE_PUSH, PSKV_PIECE_PULL or both */
    bool returns_early;     /* a push that is over once its values may be reused */
    const pskv_item *items; /* one of these three */
    const pskv_row_item *tables;
    const pskv_gradient_item *gradients;
    size_t count;
    bool is_exchange; /* of those gradients, and of lookups */
    pskv_lookup *const *lookups;
    size_t num_lookups;
    pskv_call_options options;
} pskv_transfer;

/* What pskv_lookup_new needs. The second fails as pskv_client_prepare does. */
pskv_row_context pskv_client_row_context(const pskv_client *client);
pskv_status pskv_client_list_ids(const pskv_client *client, const pskv_feature *features,
                                 size_t count, pskv_id_list *lists, pskv_error *error);

/* A transfer starts in three steps, so that the second, which reads whole tensors and touches
 * nothing but the call, can run without the driver's lock. The first fails with
 * PSKV_ERR_NO_KEY, and no message, if a key must be found first. */
pskv_status pskv_client_prepare(pskv_client *client, const pskv_transfer *transfer,
                                pskv_call **call, pskv_error *error);
/* For a prepared call that is to get a ticket: counts it in the backlog, and returns NULL. If there
 * is no room, it returns a call to wait for before the next try. */
pskv_call *pskv_client_reserve(pskv_client *client, pskv_call *call);
/* About how much memory a prepared call keeps until it is released, apart from the caller's. */
uint64_t pskv_call_own_bytes(const pskv_call *call);
/* How many bytes the second step reads. */
uint64_t pskv_call_load_bytes(const pskv_call *call);
/* It can refuse the call, which is then over as soon as it is submitted. */
void pskv_call_load(pskv_call *call);
void pskv_client_submit(pskv_client *client, pskv_call *call);
/* A push that returns early is also over when the servers have no room for it, and it has waited
 * for long enough. The caller then copies its values, without the driver's lock, gives the call
 * that copy, which is NULL if memory was refused, and waits for it again. */
bool pskv_call_must_copy(const pskv_call *call);
pskv_buffer *pskv_call_copy_values(const pskv_call *call);
void pskv_client_take_copy(pskv_client *client, pskv_call *call, pskv_buffer *copy);

/* Checks the rows of a push or a pull against their key, which need not be a table. */
pskv_status pskv_rows_check(const pskv_row_item *rows, uint16_t verbs, const pskv_key_spec *spec,
                            pskv_error *error);
/* Commands, on a table that is known. One that writes has checked rows, and is then loaded and
 * submitted. One that reads has a cursor for each of `count` chunks from `first`, and is submitted
 * by this. */
pskv_call *pskv_client_prepare_write(pskv_client *client, pskv_command command,
                                     const pskv_row_item *rows);
pskv_call *pskv_client_read_chunks(pskv_client *client, const char *name, pskv_command command,
                                   uint32_t first, uint32_t count, const void *cursors,
                                   size_t cursor_bytes);
/* What a chunk answered to that, borrowed until the call is released. `*restored_in` changes with
 * each restore. */
pskv_slice pskv_call_chunk_answer(const pskv_call *call, uint32_t chunk, uint32_t *restored_in);

pskv_status pskv_client_report(pskv_client *client, const pskv_number *numbers, size_t count,
                               pskv_error *error);

/* Takes over `gathered`, which is NULL except for an allgather, a save or a read. */
pskv_call *pskv_client_collective(pskv_client *client, pskv_collective kind, pskv_buffer *gathered);
/* For a save or a read that has just been made: lets the coordinator fetch or fill
 * these. They are borrowed until the save or the read has ended, or else lie in `owner`. */
void pskv_call_lend_spans(pskv_call *call, const pskv_span *spans, size_t count,
                          pskv_buffer *owner);
/* For a save that is over: if it goes on, a call that ends with it, which is now the caller's. */
pskv_call *pskv_call_take_background(pskv_call *call);
/* Says that the program has had that call's outcome, so that no collective returns it. */
void pskv_client_note_save_seen(pskv_client *client);
/* What the scheduler sent for a collective that is over, as by pskv_gather_pack; or NULL. It is now
 * the caller's. */
pskv_buffer *pskv_call_take_gathered(pskv_call *call);

/* A save or restore is over early in the worker that is to coordinate it. That worker then makes
 * the calls below, and waits for the collective again after pskv_client_coordinated. */
bool pskv_call_must_coordinate(const pskv_call *call);
/* Whether a restarted worker came too late for this restore or read. */
bool pskv_call_was_skipped(const pskv_call *call);
bool pskv_call_has_result(const pskv_call *call);
/* Takes over `result`, which may be NULL, for all workers. A save that `goes_on` ends with the
 * second. */
void pskv_client_coordinated(pskv_client *client, pskv_call *call, const pskv_error *outcome,
                             pskv_buffer *result, bool goes_on);
void pskv_client_saved(pskv_client *client, const pskv_error *outcome);
/* A partition takes one at a time. */
pskv_call *pskv_client_checkpoint_op(pskv_client *client, uint32_t partition,
                                     pskv_checkpoint_op checkpoint_op, pskv_slice payload);
/* Adds `to_add` to a block of the residual that a worker is to have after the restore; or if that
 * is empty, reads the block of the one it has. The result is like a checkpoint operation's. */
pskv_call *pskv_client_residual(pskv_client *client, const pskv_key_spec *spec,
                                pskv_residual_block block, pskv_slice to_add);
/* The caller drops `bytes`. */
pskv_checkpoint_op pskv_call_checkpoint_result(const pskv_call *call, pskv_slice *bytes);
/* Has the scheduler place the keys, which are borrowed until the call is over, and makes them
 * known. One that has no rule gets this worker's. */
pskv_call *pskv_client_restore_keys(pskv_client *client, pskv_saved_key *keys, size_t count);

/* ---- Serving ---- */

/* An observer holds the latest checkpoint, and gets its number; 0 if there is none. */
uint32_t pskv_client_hold_checkpoint(pskv_client *client);
void pskv_client_let_go_checkpoint(pskv_client *client, uint32_t number);
/* For the worker. The checkpoint that its last restore loaded goes by this number. */
uint32_t pskv_client_generation(const pskv_client *client);
void pskv_client_publish(pskv_client *client, const pskv_served *served);
/* What the scheduler last said, as in PSKV_READING. The caller drops `older`. */
typedef struct pskv_still_read {
    uint32_t first;
    pskv_slice older;
} pskv_still_read;
pskv_still_read pskv_client_still_read(const pskv_client *client);
/* From now on it refuses all that an observer's does, and its pulls create no rows. */
void pskv_client_make_read_only(pskv_client *client);

/* Tells the core that a thread begins or ends an unlimited wait for the call. */
void pskv_client_await(pskv_client *client, pskv_call *call, bool waiting, uint64_t now_us);
/* The same for any wait, with or without a limit, to account for the time. */
void pskv_client_time_wait(pskv_client *client, bool waiting, uint64_t now_us);
bool pskv_call_is_over(const pskv_call *call);
/* Whether messages still point into the caller's memory. */
bool pskv_call_is_borrowing(const pskv_call *call);
/* The outcome of a call that is over. */
pskv_status pskv_call_outcome(const pskv_call *call, pskv_error *error);
/* Gives up a call that is over. */
void pskv_client_release(pskv_client *client, pskv_call *call);
