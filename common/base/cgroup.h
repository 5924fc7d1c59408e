/* This process's control groups, of version 1 or 2, and the numbers in the kernel's files. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PSKV_UNLIMITED UINT64_MAX

typedef struct pskv_cgroup {
    const char *directory; /* borrowed for the visit; it need not exist */
    bool is_version_1;
} pskv_cgroup;

/* Visits the process's group for `controller`, such as "memory", and then each group above it. */
void pskv_cgroup_walk(const char *controller, void (*visit)(pskv_cgroup group, void *context),
                      void *context);
/* The number at place `index` on the first line that starts with `prefix`, in a file of
 * `directory`. PSKV_UNLIMITED if there is none, as for "max" and -1. */
uint64_t pskv_cgroup_number(const char *directory, const char *file, const char *prefix,
                            size_t index);
