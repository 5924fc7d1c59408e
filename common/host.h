/* What this process may use of its host. */
#pragma once

#include <stdint.h>

/* The host's memory, or the limit of this process's control group if that is lower. */
uint64_t pskv_host_memory_bytes(void);
/* What this process has in memory now; 0 if the system does not say. */
uint64_t pskv_host_resident_bytes(void);
int pskv_host_cores(void);
