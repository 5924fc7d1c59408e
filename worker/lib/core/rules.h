/* The optimizer that this worker sends with its pushes to each key. A push keeps the one that was
 * set when it was made, so a change never alters the buffer that holds it. */
#pragma once

#include "worker/lib/core/context.h"
#include "worker/lib/core/known_keys.h"

/* Shares the copy that `neighbour`, which may be NULL, has of the same optimizer. */
void pskv_rules_assign(pskv_known_key *key, const pskv_optimizer *optimizer,
                       const pskv_known_key *neighbour);
/* Takes the job's optimizer. If that is none, the worker's own stays. */
void pskv_rules_adopt(pskv_known_key *key, const pskv_optimizer *optimizer);
/* Compares the program's optimizer with the two in a KEY_FOUND, which may be a checkpoint's. */
void pskv_rules_compare(pskv_known_key *key, const pskv_optimizer *own, const pskv_control *found);
/* The failure of a push to a key that is `overruled`. */
pskv_status pskv_rules_refuse(const pskv_known_key *key, pskv_error *error);
/* Tells the scheduler of the optimizers that the program has set, for restarted workers. */
void pskv_rules_tell(const pskv_known_keys *keys, pskv_context *context);

/* These take names that are known. `*needs`, which is the caller's, lists the dense keys that may
 * have no room for the optimizer's state. Reserve that before setting it. */
pskv_status pskv_rules_list_needs(const pskv_known_keys *keys, const char *const *names,
                                  size_t count, const pskv_optimizer *optimizer, pskv_slice *needs,
                                  pskv_error *error);
pskv_status pskv_rules_set_optimizer(pskv_known_keys *keys, const char *const *names, size_t count,
                                     const pskv_optimizer *optimizer, pskv_error *error);
pskv_status pskv_rules_set_lr(pskv_known_keys *keys, const char *const *names, size_t count,
                              double lr, pskv_error *error);
/* The optimizers that the program has set and no push has carried yet, now the caller's. In the
 * codec, each is a key's name, whether its optimizer differs from the last, and if so that one. */
pskv_slice pskv_rules_unsent(const pskv_known_keys *keys);
