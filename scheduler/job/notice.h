/* The stages of a job, and the notices by which the scheduler's core tells its driver of them. */
#pragma once

#include "common/config/settings.h"

typedef enum pskv_job_state {
    PSKV_JOB_JOINING,
    PSKV_JOB_CONNECTING, /* workers try their links to the servers */
    PSKV_JOB_RUNNING,
    PSKV_JOB_ENDING, /* nodes are being told the outcome */
    PSKV_JOB_ENDED
} pskv_job_state;

typedef enum pskv_notice_type {
    PSKV_NOTICE_JOINED,
    PSKV_NOTICE_STARTED,
    PSKV_NOTICE_CLOSED,
    PSKV_NOTICE_FAILED,
    PSKV_NOTICE_FINISHED,
    PSKV_NOTICE_DIED,       /* and the job goes on */
    PSKV_NOTICE_REPLICATED, /* every partition has a whole backup */
    PSKV_NOTICE_SERVED,     /* the message is the checkpoint's path */
    PSKV_NOTICE_NOT_SERVED  /* the message says why the newest checkpoint is not */
} pskv_notice_type;

/* A step in the job's life. Its strings last for the call. */
typedef struct pskv_notice {
    pskv_notice_type type;
    pskv_role role;
    uint32_t rank; /* PSKV_NO_RANK where it is about no one node */
    const char *host, *message;
} pskv_notice;

typedef struct pskv_witness {
    void (*notice)(void *context, const pskv_notice *notice); /* may be NULL */
    void *context;
} pskv_witness;
