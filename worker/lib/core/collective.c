#include "worker/lib/core/collective.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/gather.h"
#include "worker/lib/core/feedback.h"
#include "worker/lib/core/rules.h"

static void enter(pskv_collectives *self)
{
    pskv_call *call = STAILQ_FIRST(&self->waiting);
    if (self->context->member.welcome.outlives && pskv_sit_outs_are_needed(self->sit_outs))
        pskv_rules_tell(self->keys, self->context);
    pskv_context_send(self->context, &(pskv_control){.type = PSKV_ENTER,
                                                     .collective = call->collective,
                                                     .rounds = self->queues->rounds});
    self->queues->rounds = 0;
    if (call->values)
        pskv_channel_send_gather(&self->context->member.channel, pskv_slice_of(call->values));
    pskv_buffer_unref(call->values);
    call->values = NULL;

    const pskv_known_key *key;
    TAILQ_FOREACH (key, &self->queues->busy_keys, busy_link)
        if (key->usable && STAILQ_FIRST(&key->ops)->generation == self->context->generation)
            pskv_sit_outs_list(self->sit_outs, key);
    pskv_sit_outs_begin(self->sit_outs, call->collective == PSKV_CLOSE);
    pskv_collectives_try_arrive(self);
}

static pskv_call *new_collective(pskv_collectives *self, pskv_collective kind)
{
    pskv_call *call = pskv_call_new(self->calls, 0);
    call->is_collective = true;
    call->collective = kind;
    pskv_call_start(self->calls, call);
    return call;
}

pskv_call *pskv_collectives_add(pskv_collectives *self, pskv_collective kind, pskv_buffer *gathered)
{
    if (kind == PSKV_ALLGATHER || kind == PSKV_SAVE)
        pskv_collectives_seek_admission(self);
    pskv_call *call = new_collective(self, kind);
    call->values = gathered;
    self->closing |= kind == PSKV_CLOSE;
    STAILQ_INSERT_TAIL(&self->waiting, call, collective_link);
    if (self->context->num_collectives++ == 0)
        enter(self);
    return call;
}

void pskv_collectives_seek_admission(pskv_collectives *self)
{
    if (self->context->returning && self->context->num_collectives == 0)
        pskv_collectives_add(self, PSKV_BARRIER, NULL)->released = true;
}

/* A worker that leaves cannot send anything again, nor store a key that it was to store. */
static bool may_leave(const pskv_collectives *self, const pskv_call *closing)
{
    if (!pskv_sit_outs_are_all_told(self->sit_outs))
        return false;
    return TAILQ_FIRST(&self->calls->unfinished) == closing && !TAILQ_NEXT(closing, link);
}

void pskv_collectives_try_arrive(pskv_collectives *self)
{
    const pskv_call *call = STAILQ_FIRST(&self->waiting);
    if (!call || self->arrived || self->queues->open_ops > 0 ||
        (call->collective == PSKV_CLOSE && !may_leave(self, call)))
        return;
    self->arrived = true;
    if (call->collective == PSKV_CLOSE)
        pskv_wait_time_send(self->wait_time);
    pskv_context_send(self->context, &(pskv_control){.type = PSKV_ARRIVE});
}

static void take_gathered(pskv_collectives *self, pskv_call *call, const pskv_control *control)
{
    if (pskv_gather_add_part(&call->gathered, control->gather.offset, control->gather.total,
                             control->payload))
        return;
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_MEMORY, "has no memory for the %s of its %s",
              pskv_phrase_bytes(control->gather.total).text,
              pskv_collective_name(call->collective));
    pskv_context_fail(self->context, &cause);
}

static void begin_generation(pskv_collectives *self, uint32_t generation)
{
    /* The others may have passed many collectives while a returning worker waited. */
    pskv_key_queues_postpone(self->queues, generation - (self->context->generation + 1));
    self->context->generation = generation;
    self->context->returning = false;
    self->arrived = false;
    pskv_sit_outs_end(self->sit_outs);
    pskv_key_queues_resume(self->queues);
}

/* It takes over the call's tensors, and keeps the residuals as they are now. */
static void go_on_saving(pskv_collectives *self, pskv_call *call)
{
    pskv_call *saving = self->saving = pskv_call_new(self->calls, 0);
    pskv_call_start(self->calls, saving);
    self->saved_in = self->context->generation;
    self->called_save = call->collective == PSKV_SAVE;
    saving->collective = PSKV_SAVE;
    saving->released = !self->called_save;
    saving->spans = call->spans;
    saving->num_spans = call->num_spans;
    saving->spans_owner = pskv_buffer_ref(call->spans_owner);
    call->background = self->called_save ? saving : NULL;
    pskv_feedback_pin(self->keys, self->context);
}

static void take_saved(pskv_collectives *self, const pskv_error *outcome)
{
    pskv_call *saving = self->saving;
    self->saving = NULL;
    if (self->called_save)
        self->unreported = *outcome;
    pskv_feedback_unpin(self->keys);
    pskv_buffer_unref(saving->spans_owner);
    saving->spans_owner = NULL;
    pskv_call_set_failure(saving, outcome);
    pskv_call_finish(self->calls, saving);
}

/* A save that a death has cost need not end a job that outlives the death. */
static void report_save(pskv_collectives *self, pskv_call *call)
{
    bool was_lost = self->unreported.status == PSKV_ERR_SKIPPED;
    if (!was_lost || call->collective == PSKV_CLOSE)
        pskv_call_set_failure(call, &self->unreported);
    if (!was_lost || call->collective == PSKV_SAVE)
        self->unreported.status = PSKV_OK;
}

static void take_release(pskv_collectives *self, pskv_call *call, const pskv_control *release)
{
    STAILQ_REMOVE_HEAD(&self->waiting, collective_link);
    self->context->num_collectives--;
    pskv_call_set_failure(call, &release->outcome);
    call->has_result = release->outcome.status == PSKV_OK;
    self->saved_alone = (self->saved_alone || release->was_alone) &&
                        call->collective != PSKV_BARRIER && call->collective != PSKV_ALLGATHER;
    report_save(self, call);
    pskv_key_queues_report_errors(self->queues, call);
    pskv_call_finish(self->calls, call);
    begin_generation(self, release->generation);
    if (self->context->num_collectives > 0)
        enter(self);
}

/* Whether another thread has made a request that is to follow the collective. */
static bool has_later_ops(const pskv_collectives *self)
{
    const pskv_known_key *key;
    TAILQ_FOREACH (key, &self->queues->busy_keys, busy_link)
        if (key->usable)
            return true;
    return false;
}

/* Ends the restore of a returning worker, which stays outside. */
static void skip(pskv_collectives *self, pskv_call *call)
{
    STAILQ_REMOVE_HEAD(&self->waiting, collective_link);
    self->arrived = false;
    /* Whatever waited for the restore now waits for admission, as a first request would. */
    if (self->context->num_collectives > 1 || has_later_ops(self)) {
        pskv_call *barrier = new_collective(self, PSKV_BARRIER);
        barrier->released = true;
        STAILQ_INSERT_HEAD(&self->waiting, barrier, collective_link);
        enter(self);
    } else {
        self->context->num_collectives--;
    }
    call->was_skipped = true;
    pskv_call_finish(self->calls, call);
}

void pskv_collectives_take(pskv_collectives *self, const pskv_control *control)
{
    pskv_call *call = STAILQ_FIRST(&self->waiting);
    if (call && control->type == PSKV_GATHER)
        take_gathered(self, call, control);
    if (self->saving && control->type == PSKV_SAVED)
        take_saved(self, &control->outcome);
    if (!call || !self->arrived)
        return;
    if ((control->type == PSKV_RELEASE || control->type == PSKV_REENTER) && control->is_saving)
        go_on_saving(self, call);
    if (control->type == PSKV_RELEASE) {
        take_release(self, call, control);
    } else if (control->type == PSKV_SKIP) {
        skip(self, call);
    } else if (control->type == PSKV_PERFORM) {
        call->must_coordinate = self->context->due.calls = true;
    } else if (control->type == PSKV_REENTER) {
        /* Ops that were made after the collective must still wait for its end. */
        pskv_key_queues_postpone(self->queues, 1);
        begin_generation(self, control->generation);
        enter(self);
    }
}
