/* Deadlock detection, in two waves so that it cannot mistake a slow job for a stuck one.
 *
 * First, every worker's heartbeats say for a while that it is blocked with nothing in flight. Then
 * each is probed: it asks its servers whether all its requests wait for other workers, and reports
 * again. If none has moved, all were stuck at the instant the probe was sent. */
#pragma once

#include "scheduler/partitions/partitions.h"

typedef struct pskv_deadlock {
    pskv_job *job; /* borrowed, as is `partitions` */
    const pskv_partition_map *partitions;
    bool only_warns, probing, was_reported;
    uint64_t probe;      /* the number of the last probe */
    uint32_t num_probed; /* workers that have answered it */
    struct {
        uint64_t steady_since_us; /* when the worker's report last changed */
        bool probed;
    } * workers;
} pskv_deadlock;

void pskv_deadlock_init(pskv_deadlock *self, const pskv_partition_map *partitions, bool only_warns);
void pskv_deadlock_clear(pskv_deadlock *self);
/* These handle a worker's BEAT and PROBED. */
void pskv_deadlock_report(pskv_deadlock *self, pskv_node *worker, const pskv_pulse *report);
void pskv_deadlock_probed(pskv_deadlock *self, pskv_node *worker, const pskv_control *control);
/* The worker did something, so it is not stuck. */
void pskv_deadlock_progress(pskv_deadlock *self, pskv_node *worker);
void pskv_deadlock_tick(pskv_deadlock *self);
