/* What this process may use of its host. */
#pragma once

#include <stdint.h>

/* The host's memory, or the limit of this process's control group if that is lower. */
uint64_t pskv_host_memory_bytes(void);
int pskv_host_cores(void);
