#include "scheduler/sync/serving.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/id_layout.h"
#include "common/base/memory.h"

static const pskv_id_layout numbers = {sizeof(uint32_t), sizeof(uint32_t)};

void pskv_serving_clear(pskv_job_serving *self)
{
    for (size_t i = 0; i < self->capacity; i++)
        pskv_slice_drop(&self->reads[i].older);
    free(self->reads);
}

static pskv_observer_reads *reads_of(pskv_job_serving *self, const pskv_node *observer)
{
    self->reads =
        pskv_memory_grow(self->reads, &self->capacity, observer->rank + 1, sizeof *self->reads);
    pskv_observer_reads *reads = &self->reads[observer->rank];
    if (reads->incarnation != observer->incarnation) {
        pskv_slice_drop(&reads->older);
        *reads = (pskv_observer_reads){.incarnation = observer->incarnation};
    }
    return reads;
}

static void tell_observer(const pskv_job_serving *self, pskv_node *observer)
{
    if (observer->ready)
        pskv_node_send(observer,
                       &(pskv_control){PSKV_SERVED, .served.number = self->served.number});
}

void pskv_serving_admit(pskv_job_serving *self, pskv_node *observer)
{
    if (!self->job->serves || observer->ready)
        return;
    reads_of(self, observer)->first = self->served.number;
    pskv_node_send(observer, &(pskv_control){PSKV_SERVED, .served.number = self->served.number});
}

static void tell_worker(pskv_job_serving *self)
{
    pskv_job *job = self->job;
    pskv_control all = {PSKV_READING, .served.number = self->served.number};
    uint32_t *older = NULL;
    size_t count = 0, capacity = 0;
    for (uint32_t rank = 0; rank < job->num_observers; rank++) {
        const pskv_node *observer = job->observers[rank];
        if (observer->state != PSKV_NODE_ACTIVE || !observer->ready)
            continue;
        const pskv_observer_reads *reads = reads_of(self, observer);
        all.served.number = PSKV_MIN(all.served.number, reads->first);
        for (size_t i = 0; i < reads->older.size / numbers.stride; i++) {
            size_t place = 0;
            older = pskv_memory_grow(older, &capacity, count + 1, sizeof *older);
            older[count] = (uint32_t)pskv_id_at(reads->older.data, numbers, i);
            while (older[place] != older[count])
                place++;
            count += place == count;
        }
    }
    if (count > 0)
        all.payload =
            pskv_slice_of(pskv_memory_must_have(pskv_buffer_copy(older, count * sizeof *older)));
    pskv_node_send(job->workers, &all);
    pskv_slice_drop(&all.payload);
    free(older);
}

/* A worker that was restarted has served nothing yet, but the servers go on. */
void pskv_serving_publish(pskv_job_serving *self, const pskv_served *served)
{
    bool is_new = served->number > self->served.number;
    if (is_new)
        pskv_job_notice(self->job, PSKV_NOTICE_SERVED, NULL, served->path);
    if (served->trouble.status != PSKV_OK &&
        strcmp(served->trouble.message, self->served.trouble.message) != 0)
        pskv_job_notice(self->job, PSKV_NOTICE_NOT_SERVED, NULL, served->trouble.message);
    if (served->number >= self->served.number) {
        self->served = *served;
        self->served_at_us = self->job->now_us;
    }
    self->served.trouble = served->trouble;
    for (uint32_t rank = 0; rank < self->job->num_observers; rank++) {
        pskv_node *observer = self->job->observers[rank];
        /* After a recovery, its answer says again what it reads. */
        if (is_new || (self->served.number > 0 && reads_of(self, observer)->first == 0))
            tell_observer(self, observer);
    }
    tell_worker(self);
}

void pskv_serving_take_reads(pskv_job_serving *self, const pskv_node *observer,
                             const pskv_control *control)
{
    pskv_observer_reads *reads = reads_of(self, observer);
    reads->first = control->served.number;
    pskv_slice_drop(&reads->older);
    reads->older = pskv_slice_ref(control->payload);
    tell_worker(self);
}
