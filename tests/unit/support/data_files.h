/* For the readers' tests: writers of each format that share no code with the readers.
 * Every record carries its number, so that a test can tell which ones it got. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

#include "common/base/random.h"
#include "pskv.h"
#include "tests/unit/support/folder.h"

static inline void write_file(const char *name, const void *bytes, size_t size, bool gzipped)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    gzFile file = gzopen(path, gzipped ? "wb1" : "wbT");
    CU_ASSERT_FATAL(file && gzwrite(file, bytes, (unsigned)size) == (int)size);
    CU_ASSERT_FATAL(gzclose(file) == Z_OK);
}

static inline void write_text(const char *name, const char *text)
{
    write_file(name, text, strlen(text), false);
}

/* Reads all that is in the folder. */
static inline pskv_reader *open_folder(const pskv_shard_options *shard,
                                       const pskv_reader_options *options)
{
    pskv_reader *reader = NULL;
    pskv_error error;
    if (pskv_reader_open(&(const char *){folder}, 1, shard, options, &reader, &error) != PSKV_OK)
        printf("\n    %s\n", error.message);
    CU_ASSERT_FATAL(reader != NULL);
    return reader;
}

typedef struct file_plan {
    pskv_format format;
    uint32_t first, count; /* the records' numbers */
    bool gzipped, indexed;
    bool plain; /* no long records and no mess */
} file_plan;

static inline bool chance(uint64_t *random, uint64_t one_in)
{
    return pskv_random_below(random, one_in) == 0;
}

/* Sometimes longer than all other records together. */
static inline size_t padding(const file_plan *plan, uint64_t *random)
{
    return plan->plain ? 3 : pskv_random_below(random, chance(random, 40) ? 5000 : 6);
}

static inline void put_text(FILE *to, const file_plan *plan, uint64_t *random)
{
    static const char *const ends[] = {"\n", "\r\n", "\r"};
    const char *end = plan->plain ? "\n" : ends[pskv_random_below(random, 3)];
    bool messy = !plan->plain, csv = plan->format == PSKV_FORMAT_CSV;
    bool multiline = messy && chance(random, 4);
    fputs(messy && chance(random, 3) ? "\xef\xbb\xbf" : "", to);
    if (csv && (plan->count || chance(random, 2)))
        fprintf(to, "label,text%s", end);
    for (uint32_t i = 0; i < plan->count; i++) {
        if (messy && chance(random, 10))
            fprintf(to, "%s%s", plan->format == PSKV_FORMAT_LINES ? " " : "# a \"comment", end);
        fprintf(to, csv ? "%u,\"a, \"\"b\"\"" : "%u", plan->first + i);
        if (csv && multiline && chance(random, 3))
            fprintf(to, "%s77,x%s", end, end);
        for (size_t n = padding(plan, random); n; n--)
            fputs(plan->format == PSKV_FORMAT_LIBSVM ? " 7:1" : " x", to);
        fputs(csv ? "\"" : "", to);
        fputs(messy && i + 1 == plan->count && chance(random, 2) ? "" : end, to);
    }
}

static inline void put_part(FILE *to, uint32_t flag, const char *bytes, uint32_t size)
{
    uint32_t header[] = {0xced7230a, flag << 29 | size};
    fwrite(header, 4, 2, to);
    fwrite(bytes, 1, size, to);
    fwrite("\0\0\0", 1, (4 - size % 4) % 4, to);
}

static inline void put_recordio(FILE *to, FILE *index, const file_plan *plan, uint64_t *random)
{
    static const char filler[5000];
    for (uint32_t i = 0; i < plan->count; i++) {
        fprintf(index, "%u\t%ld\n", 1000000 - plan->first - i, ftell(to));
        char digits[16];
        snprintf(digits, sizeof digits, "%11u ", plan->first + i);
        uint32_t cuts = plan->plain ? 0 : (uint32_t)pskv_random_below(random, 4);
        put_part(to, cuts ? 1 : 0, digits, 12);
        for (uint32_t cut = 1; cut <= cuts; cut++) {
            uint32_t size = (uint32_t)padding(plan, random);
            put_part(to, cut < cuts ? 2 : 3, filler, cut < cuts ? size / 4 * 4 : size);
        }
    }
}

static inline void put_idx(FILE *to, const file_plan *plan)
{
    uint32_t header[] = {htobe32(0x802), htobe32(plan->count), htobe32(12)};
    fwrite(header, 4, 3, to);
    for (uint32_t i = 0; i < plan->count; i++)
        fprintf(to, "%11u ", plan->first + i);
}

static inline void write_records(int file_number, const file_plan *plan, uint64_t *random)
{
    static const char *const suffixes[] = {"", "txt", "svm", "csv", "rec", "bin"};
    char *bytes, *index_bytes, name[64];
    size_t size, index_size;
    FILE *to = open_memstream(&bytes, &size), *index = open_memstream(&index_bytes, &index_size);
    if (plan->format == PSKV_FORMAT_RECORDIO)
        put_recordio(to, index, plan, random);
    else if (plan->format == PSKV_FORMAT_IDX)
        put_idx(to, plan);
    else
        put_text(to, plan, random);
    fclose(to);
    fclose(index);
    snprintf(name, sizeof name, "%02d.%s%s", file_number, suffixes[plan->format],
             plan->gzipped ? ".gz" : "");
    write_file(name, bytes, size, plan->gzipped);
    snprintf(name, sizeof name, "%02d.idx", file_number);
    if (plan->indexed)
        write_file(name, index_bytes, index_size, false);
    free(index_bytes);
    free(bytes);
}

/* Appends the numbers of up to `limit` records, and returns how many. */
static inline size_t read_numbers(pskv_reader *reader, uint32_t *numbers, size_t limit)
{
    pskv_record record = PSKV_RECORD_INIT;
    pskv_error error;
    for (size_t count = 0; count < limit; count++) {
        pskv_status status = pskv_reader_next(reader, &record, &error);
        if (status != PSKV_OK)
            printf("\n    %s\n", error.message);
        CU_ASSERT_FATAL(status == PSKV_OK);
        if (!record.data)
            return count;
        char digits[16] = {0};
        memcpy(digits, record.data, record.length < 12 ? record.length : 12);
        numbers[count] = (uint32_t)strtoul(digits, NULL, 10);
    }
    return limit;
}
