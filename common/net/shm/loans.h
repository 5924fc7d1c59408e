/* A listener's view of the memory that a dialler lends it (see region.h). */
#pragma once

#include "common/base/buffer.h"

#define PSKV_NO_ROOM UINT64_MAX

typedef struct pskv_loans pskv_loans;

/* Takes over `file`. NULL if it is not sealed against shrinking. */
pskv_loans *pskv_loans_open(int file);
/* Buffers stay valid. Accepts NULL. */
void pskv_loans_close(pskv_loans *loans);
/* The bytes at `offset`, with as many at `room` unless that is PSKV_NO_ROOM, as a lent buffer that
 * any thread may release. NULL if they are not in the file, or it cannot be mapped. */
pskv_buffer *pskv_loans_take(pskv_loans *loans, uint64_t offset, uint64_t room, size_t size);
