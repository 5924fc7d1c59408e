/* The lowest layer of the worker's core: its place in the job, the time, and what it counts. Every
 * module borrows it, and the modules below itself, for the life of the client. */
#pragma once

#include "common/node/member.h"
#include "worker/lib/core/served.h"
#include "worker/lib/core/types.h"

typedef struct pskv_context {
    pskv_member member;
    const pskv_kernels *kernels;
    uint64_t now_us;
    uint64_t progress; /* grows with every sign that this worker is not stuck */
    pskv_stats stats;
    pskv_due due;
    pskv_call *opening; /* until the job has started */
    bool failed;        /* all work has been abandoned */
    bool returning;     /* it was restarted, and no barrier has admitted it yet */
    /* Each collective ends a generation. A new op runs after those that have been called. */
    uint32_t generation, num_collectives;
    pskv_checkpoints_read served;
    /* The checkpoint of the calling thread's snapshot, or 0. May be NULL. */
    uint32_t (*snapshot_of_caller)(void *driver);
    void *driver;
} pskv_context;

static inline bool pskv_context_is_observer(const pskv_context *context)
{
    return context->member.join.role == PSKV_OBSERVER;
}

static inline bool pskv_context_is_served(const pskv_context *context)
{
    return pskv_context_is_observer(context) && context->member.welcome.serves;
}

/* Sends to the scheduler. */
static inline void pskv_context_send(pskv_context *context, pskv_control *control)
{
    pskv_channel_send(&context->member.channel, control);
}

/* Records a failure of the job. The client abandons its work when the current event ends. */
static inline void pskv_context_fail(pskv_context *context, const pskv_error *cause)
{
    pskv_member_fail(&context->member, cause, context->now_us);
}
