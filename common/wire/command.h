/* The requests on a table that join no round, and are answered at once. An answer's `generation`
 * tells restores apart, as an observer's does. The structs are sent as they are. */
#pragma once

#include "common/model/key.h"

typedef enum pskv_command {
    PSKV_COMMAND_SET,    /* its bytes are records */
    PSKV_COMMAND_DELETE, /* ids, as in a query */
    PSKV_COMMAND_SCAN,   /* a pskv_scan_cursor; the answer has the next, the ids and their rows */
    PSKV_COMMAND_COUNT   /* a pskv_count_cursor; the answer has the next */
} pskv_command;

static inline bool pskv_command_writes(pskv_command command)
{
    return command <= PSKV_COMMAND_DELETE;
}

#define PSKV_SCAN_END (UINT64_C(1) << 32)

/* A chunk's rows are scanned by a hash of their ids, their `order`, and then by id. So a cursor
 * stays right however rows move, and on any copy of the chunk. Start from zeroes. */
typedef struct pskv_scan_cursor {
    uint64_t order, id; /* of the first row that may be given; PSKV_SCAN_END after the last */
    uint64_t count;     /* in a request the most rows, and in an answer those that follow */
} pskv_scan_cursor;

/* Start from zeroes, and send each answer back until one is done. */
typedef struct pskv_count_cursor {
    uint64_t is_done, next_row, next_shard;
    uint64_t rows, candidates; /* so far */
    uint64_t bytes;
    pskv_dropped_rows dropped;
} pskv_count_cursor;
