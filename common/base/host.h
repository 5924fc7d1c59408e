/* What this process may use of its host, by the kernel's files and its control groups'. */
#pragma once

#include <stdint.h>

#define PSKV_MAX_POOLS 6

/* Memory that processes share: a host's, or that of a control group with a lower limit. */
typedef struct pskv_memory_pool {
    uint64_t id;    /* the same for all who share it, whatever their namespaces */
    uint64_t bytes; /* that servers' keys may fill, which leaves headroom for all else */
} pskv_memory_pool;

typedef struct pskv_memory_pools {
    uint32_t count;
    pskv_memory_pool each[PSKV_MAX_POOLS];
} pskv_memory_pools;

/* The pools that this process draws on. There is at least one. */
pskv_memory_pools pskv_host_memory_pools(void);
/* How much more this process can take, as other processes stand, and still keep clear of the
 * kernel's killer. It is cheap: the more there is, the longer a reading is used. */
uint64_t pskv_host_spare_bytes(void);
/* What this process has in memory now; 0 if the system does not say. */
uint64_t pskv_host_resident_bytes(void);
/* The cores that it may run on, or its CPU quota, rounded up, if that is less. */
int pskv_host_cores(void);
/* For how long those that it may run on have been idle, together; 0 if the system does not say. */
uint64_t pskv_host_idle_ticks(void);
