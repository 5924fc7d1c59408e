/* Reads a segment: the records of one file that belong to a range of its extent.
 *
 * Where a file can be entered anywhere, those are the records that start in the range. A sequential
 * file has no such places, so its records are scattered over its extent by their number: every
 * reader with a segment of it reads the whole file, and keeps its own share. */
#pragma once

#include "worker/data/formats/format.h"
#include "worker/data/shard.h"

typedef struct pskv_file_segment {
    size_t file;
    pskv_range range;
    bool shuffled;
    uint64_t key; /* of the shuffle */
} pskv_file_segment;

/* Start from zeroes and `scan.dataset`, which is borrowed. */
typedef struct pskv_record_cursor {
    pskv_scan scan;
    pskv_file_segment segment;
    bool scattered;
    uint64_t number; /* of the next record, when scattered */
} pskv_record_cursor;

/* `place` is 0, or what pskv_record_cursor_place gave for the same segment. */
pskv_status pskv_record_cursor_start(pskv_record_cursor *cursor, pskv_file_segment segment,
                                     uint64_t place, pskv_error *error);
/* Sets `*data` to NULL at the end of the segment. The bytes last until the next call. */
pskv_status pskv_record_cursor_next(pskv_record_cursor *cursor, pskv_record_entry *entry,
                                    const char **data, pskv_error *error);
uint64_t pskv_record_cursor_place(const pskv_record_cursor *cursor);
/* A closed cursor may be started again. */
void pskv_record_cursor_close(pskv_record_cursor *cursor);

/* The part of `wanted` that falls on a file that begins at `start`, counted from there. It is
 * empty if there is none. */
pskv_range pskv_range_within(pskv_range wanted, uint64_t start, uint64_t extent);
