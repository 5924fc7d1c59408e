/* A listener's view of the memory that a dialler lends it (see region.h). */
#pragma once

#include "common/base/buffer.h"

/* Where a payload and its reply buffer are in the dialler's file, as that sends it. */
typedef struct pskv_loan {
    uint64_t offset, reply_offset;
    uint64_t reply_address; /* in the dialler's memory; 0 if there is no reply buffer */
} pskv_loan;

typedef struct pskv_loans pskv_loans;

/* Takes over `file`. NULL if it is not sealed against shrinking. */
pskv_loans *pskv_loans_open(int file);
/* Buffers stay valid. Accepts NULL. */
void pskv_loans_close(pskv_loans *loans);
/* A buffer that any thread may release. NULL if it is not in the file, or that cannot be mapped. */
pskv_buffer *pskv_loans_take(pskv_loans *loans, const pskv_loan *terms, size_t size);
/* If `bytes` lie in the reply buffer of a loan, their address in the dialler's memory; or else 0.
 */
uint64_t pskv_loans_reply_address(pskv_slice bytes);
