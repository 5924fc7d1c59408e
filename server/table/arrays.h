/* Memory for a table's rows and index, which are used at random. Once a process has much of it, it
 * lies in huge pages: in small ones, nearly every use would miss the TLB. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Uninitialised. `alignment` is a power of two from sizeof(void *). NULL when memory is refused. */
void *pskv_array_new(size_t bytes, size_t alignment);
/* For one that will soon be replaced. It gets no huge page, which would keep its hole in memory. */
void *pskv_array_new_brief(size_t bytes, size_t alignment);
/* The arrays that come later may be too large for the hole that one leaves in the heap. If it
 * `gives_back`, its pages go to the system, which breaks up a huge one. Accepts NULL. */
void pskv_array_free(void *array, bool gives_back);
