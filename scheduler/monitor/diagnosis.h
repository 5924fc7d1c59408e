/* Says in one sentence what holds up a job. These are pure functions of a view. */
#pragma once

#include "common/base/text.h"
#include "scheduler/monitor/view.h"

/* diagnosis.c: diagnoses the job as it is now. */
pskv_diagnosis pskv_diagnose(const pskv_view *view);
/* `culprit` may be NULL. Like an error, a sentence has no capital and no full stop. */
pskv_diagnosis pskv_diagnosis_make(pskv_finding finding, const pskv_node_view *culprit,
                                   const char *format, ...) __attribute__((format(printf, 3, 4)));
void pskv_diagnosis_add(pskv_diagnosis *diagnosis, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Such as "worker 1 on gpu-b". */
pskv_phrase pskv_view_node_name(const pskv_node_view *node);

/* bottleneck.c: diagnoses it from how time was spent, lately or in the whole job. */
pskv_diagnosis pskv_bottleneck_find(const pskv_view *view, bool whole_job);

/* summary.c: lines on the whole job, for people. Empty if there is nothing to tell. */
void pskv_summary_write(const pskv_view *view, char *text, size_t capacity);
