/* A serving job: which checkpoint observers are to read, and which they still do. The worker has
 * the servers keep those. What observers read is not journaled: after a recovery, each may read
 * any until it says otherwise. */
#pragma once

#include "scheduler/job/job.h"

/* What one observer reads. Until it has said, it may read any. */
typedef struct pskv_observer_reads {
    uint32_t incarnation, first;
    pskv_slice older; /* 32-bit numbers */
} pskv_observer_reads;

/* Set the job, and leave the rest zero. */
typedef struct pskv_job_serving {
    pskv_job *job;
    pskv_served served;
    uint64_t served_at_us;      /* when its age was right */
    pskv_observer_reads *reads; /* by rank */
    size_t capacity;
} pskv_job_serving;

void pskv_serving_clear(pskv_job_serving *self);
/* For an observer that is about to start. */
void pskv_serving_admit(pskv_job_serving *self, pskv_node *observer);
/* These handle SERVED and READING. */
void pskv_serving_publish(pskv_job_serving *self, const pskv_served *served);
void pskv_serving_take_reads(pskv_job_serving *self, const pskv_node *observer,
                             const pskv_control *control);
