/* Which records a shard has, and in what order: indices, and readers of every format. */
#include <fcntl.h>
#include <math.h>

#include "tests/unit/support/data_files.h"

enum {
    MAX_RECORDS = 1 << 16,
    DATASETS = 100
};
static uint32_t numbers[MAX_RECORDS], others[MAX_RECORDS];

static pskv_shard_options shard_of(uint32_t parts, uint32_t index, int shuffle, uint64_t seed)
{
    pskv_shard_options shard = PSKV_SHARD_OPTIONS_INIT;
    shard.num_parts = parts;
    shard.part_index = index;
    shard.shuffle = shuffle;
    shard.seed = seed;
    return shard;
}

static int compare_numbers(const void *a, const void *b)
{
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

static bool is_each_once(uint32_t *found, size_t count, size_t expected)
{
    qsort(found, count, sizeof *found, compare_numbers);
    for (size_t i = 0; i < count; i++)
        if (found[i] != i)
            return false;
    return count == expected;
}

static size_t append_indices(uint64_t n, const pskv_shard_options *shard, uint32_t *to)
{
    uint64_t count, indices[1100];
    CU_ASSERT_FATAL(pskv_shard_count(n, shard, &count, NULL) == PSKV_OK);
    CU_ASSERT_FATAL(pskv_shard_indices(n, shard, 0, count, indices, NULL) == PSKV_OK);
    for (size_t i = 0; i < count; i++)
        to[i] = (uint32_t)indices[i];
    return count;
}

static void every_index_is_in_one_shard_of_even_size(void)
{
    for (uint64_t n = 0; n < 1100; n += 1 + n / 8)
        for (uint32_t parts = 1; parts <= 17; parts++) {
            pskv_shard_options shard = shard_of(parts, 0, (int)(n + parts) % 2, n);
            shard.num_loaders = 1 + parts % 3;
            size_t total = 0;
            for (; shard.part_index < parts; shard.part_index++) {
                size_t before = total;
                for (shard.loader_index = 0; shard.loader_index < shard.num_loaders;
                     shard.loader_index++)
                    total += append_indices(n, &shard, numbers + total);
                CU_ASSERT_FATAL(total - before == n / parts + (shard.part_index < n % parts));
            }
            CU_ASSERT_FATAL(is_each_once(numbers, total, n));
        }
}

/* Chi-squared over the 24 orders of four indices; 23 degrees of freedom pass 60 once in 25,000. */
static void all_orders_are_as_likely_over_the_epochs(void)
{
    int seen[256] = {0};
    pskv_shard_options shard = shard_of(1, 0, 1, 7);
    for (; shard.epoch < 24000; shard.epoch++) {
        append_indices(4, &shard, numbers);
        seen[numbers[0] << 6 | numbers[1] << 4 | numbers[2] << 2 | numbers[3]]++;
    }
    double chi_squared = 0;
    for (size_t i = 0; i < 256; i++)
        chi_squared += seen[i] ? pow(seen[i] - 1000, 2) / 1000 : 0;
    CU_ASSERT(chi_squared < 60);
}

static void indices_reach_past_32_bits(void)
{
    pskv_shard_options shard = shard_of(3, 2, 0, 0);
    uint64_t count, index;
    CU_ASSERT(pskv_shard_count(UINT64_MAX, &shard, &count, NULL) == PSKV_OK);
    CU_ASSERT(pskv_shard_indices(UINT64_MAX, &shard, count - 1, 1, &index, NULL) == PSKV_OK);
    CU_ASSERT(index == UINT64_MAX - 1);
    shard.shuffle = 1;
    CU_ASSERT(pskv_shard_indices(UINT64_MAX, &shard, 0, 1, &index, NULL) == PSKV_OK && index >> 32);
    CU_ASSERT(pskv_shard_indices(UINT64_MAX, &shard, count, 1, &index, NULL) == PSKV_ERR_ARGUMENT);
}

static void a_part_that_does_not_exist_is_refused(void)
{
    pskv_error error;
    pskv_reader *reader;
    uint64_t count;
    pskv_shard_options shard = shard_of(4, 4, 0, 0);
    CU_ASSERT(pskv_shard_count(10, &shard, &count, &error) == PSKV_ERR_ARGUMENT);
    ASSERT_CONTAINS(error.message, "part_index is 4, but must be below num_parts");
    CU_ASSERT(pskv_reader_open(&(const char *){"x"}, 1, &shard, NULL, &reader, &error) ==
              PSKV_ERR_ARGUMENT);
    CU_ASSERT(pskv_shard_count(10, &PSKV_SHARD_OPTIONS_INIT, &count, &error) == PSKV_ERR_ARGUMENT);
    shard.part_index = 0;
    shard.loader_index = shard.num_loaders = 2;
    CU_ASSERT(pskv_shard_count(10, &shard, &count, &error) == PSKV_ERR_ARGUMENT);
    ASSERT_CONTAINS(error.message, "loader_index");
}

/* Files that are empty, gzipped or messy, with records longer than a part, and at times fewer
 * records than parts. Returns the number of records. */
static uint32_t write_random_dataset(uint64_t seed, pskv_reader_options *options, bool *in_order)
{
    uint64_t random = seed;
    file_plan plan = {.format = (pskv_format)(1 + seed % 5)};
    plan.indexed = plan.format == PSKV_FORMAT_RECORDIO && chance(&random, 2);
    uint64_t most = chance(&random, 3) ? 4 : 120;
    *in_order = plan.format != PSKV_FORMAT_CSV;
    make_folder();
    for (int file = 0, files = 1 + (int)pskv_random_below(&random, 4); file < files; file++) {
        plan.count = chance(&random, 5) ? 0 : (uint32_t)pskv_random_below(&random, most);
        plan.gzipped = !plan.indexed && chance(&random, 4);
        *in_order &= !plan.gzipped || plan.format == PSKV_FORMAT_IDX;
        write_records(file, &plan, &random);
        plan.first += plan.count;
    }
    *options = PSKV_READER_OPTIONS_INIT;
    options->shuffle_bytes = chance(&random, 2) ? 0 : 100 + pskv_random_below(&random, 2000);
    return plan.first;
}

static size_t read_shard(pskv_reader *reader, const pskv_shard_options *shard, uint32_t *to)
{
    CU_ASSERT_FATAL(pskv_reader_restart(reader, shard, NULL) == PSKV_OK);
    return read_numbers(reader, to, MAX_RECORDS / 2);
}

static void every_record_is_in_one_shard(void)
{
    for (uint64_t seed = 0; seed < DATASETS; seed++) {
        pskv_reader_options options;
        bool in_order, right = true;
        uint32_t count = write_random_dataset(seed, &options, &in_order);
        pskv_reader *reader = open_folder(NULL, &options);
        for (uint32_t run = 0; run < 2 * 17; run++) {
            pskv_shard_options shard = shard_of(1 + run / 2, 0, (int)run % 2, seed);
            if (shard.shuffle && (run / 2 + seed) % 4) /* slower, so each dataset takes some */
                continue;
            size_t total = 0;
            for (; shard.part_index < shard.num_parts; shard.part_index++)
                total += read_shard(reader, &shard, numbers + total);
            for (size_t i = 0; in_order && !shard.shuffle && i < total; i++)
                right &= numbers[i] == i;
            right &= is_each_once(numbers, total, count);
        }
        if (!right)
            printf("\n    seed %d, in %s\n", (int)seed, folder);
        CU_ASSERT_FATAL(right);
        pskv_reader_free(reader);
        remove_folder();
    }
}

static void loaders_share_exactly_their_part(void)
{
    for (uint64_t seed = 0; seed < DATASETS; seed++) {
        pskv_reader_options options;
        bool in_order;
        write_random_dataset(seed, &options, &in_order);
        pskv_reader *reader = open_folder(NULL, &options);
        pskv_shard_options shard = shard_of(3, (uint32_t)seed % 3, (int)seed % 2, seed);
        size_t count = read_shard(reader, &shard, numbers), total = 0;
        shard.num_loaders = 2 + (uint32_t)seed % 4;
        for (; shard.loader_index < shard.num_loaders; shard.loader_index++)
            total += read_shard(reader, &shard, others + total);
        qsort(numbers, count, sizeof *numbers, compare_numbers);
        qsort(others, total, sizeof *others, compare_numbers);
        CU_ASSERT(total == count && memcmp(numbers, others, count * sizeof *numbers) == 0);
        pskv_reader_free(reader);
        remove_folder();
    }
}

static int touch_one(const char *path, const struct stat *facts, int kind, struct FTW *at)
{
    (void)kind, (void)at;
    struct timespec later = {.tv_sec = facts->st_mtime + 1};
    return utimensat(AT_FDCWD, path, (struct timespec[]){later, later}, 0);
}

static void a_restored_reader_goes_on_exactly(void)
{
    for (uint64_t seed = 0, random = 1; seed < DATASETS; seed++) {
        pskv_reader_options options;
        bool in_order;
        write_random_dataset(seed, &options, &in_order);
        pskv_shard_options shard = shard_of(1 + (uint32_t)seed % 3, 0, (int)seed % 2, seed);
        shard.part_index = (uint32_t)pskv_random_below(&random, shard.num_parts);
        shard.epoch = 5;
        pskv_reader *reader = open_folder(&shard, &options);
        size_t count = read_shard(reader, &shard, numbers), total = 0;
        CU_ASSERT(pskv_reader_restart(reader, &shard, NULL) == PSKV_OK);
        shard.epoch = 0;
        /* A new reader for every few records, for none, and once more after the end. */
        for (int ends = 0; ends < 2 && total <= count;) {
            size_t wanted = pskv_random_below(&random, 3 + count / 4);
            size_t got = read_numbers(reader, others + total, wanted);
            total += got;
            ends += got < wanted;
            pskv_reader_position position;
            uint64_t epoch = 0;
            CU_ASSERT_FATAL(pskv_reader_save(reader, &position, NULL) == PSKV_OK);
            pskv_reader_free(reader);
            if (chance(&random, 2)) /* as if the files were copied */
                CU_ASSERT(nftw(folder, touch_one, 8, FTW_PHYS) == 0);
            reader = open_folder(&shard, &options);
            CU_ASSERT(pskv_reader_restore(reader, &position, &epoch, NULL) == PSKV_OK &&
                      epoch == 5);
        }
        CU_ASSERT(total == count && memcmp(numbers, others, count * sizeof *numbers) == 0);
        pskv_reader_free(reader);
        remove_folder();
    }
}

/* Whether each run of 200 records is about half from either half of the file. */
static bool is_mixed(const uint32_t *found, size_t count, uint32_t total)
{
    for (size_t from = 0; from + 200 <= count * 9 / 10; from += 200) {
        int late = 0;
        for (size_t i = from; i < from + 200; i++)
            late += found[i] >= total / 2;
        if (late < 60 || late > 140)
            return false;
    }
    return count > total / 4 && count < total * 5 / 12;
}

static void a_sorted_file_far_larger_than_the_window_is_mixed(void)
{
    for (int kind = 0; kind < 10; kind++) {
        file_plan plan = {(pskv_format)(1 + kind / 2), 0, 30000, .gzipped = kind % 2,
                          .plain = true};
        make_folder();
        write_records(0, &plan, &(uint64_t){0});
        pskv_reader_options options = PSKV_READER_OPTIONS_INIT;
        options.shuffle_bytes = 40000;
        pskv_shard_options shard = shard_of(3, 1, 1, 42);
        pskv_reader *reader = open_folder(&shard, &options);
        size_t count = read_shard(reader, &shard, numbers), bytes = 100 * sizeof *numbers;
        CU_ASSERT(is_mixed(numbers, count, plan.count));
        CU_ASSERT(read_shard(reader, &shard, others) == count && !memcmp(numbers, others, bytes));
        shard.epoch++;
        CU_ASSERT(read_shard(reader, &shard, others) && memcmp(numbers, others, bytes) != 0);
        shard = shard_of(3, 1, 1, 43);
        CU_ASSERT(read_shard(reader, &shard, others) && memcmp(numbers, others, bytes) != 0);
        pskv_reader_free(reader);
        remove_folder();
    }
}

UNIT_CASES(UNIT_CASE(every_index_is_in_one_shard_of_even_size),
           UNIT_CASE(all_orders_are_as_likely_over_the_epochs),
           UNIT_CASE(indices_reach_past_32_bits), UNIT_CASE(a_part_that_does_not_exist_is_refused),
           UNIT_CASE(every_record_is_in_one_shard), UNIT_CASE(loaders_share_exactly_their_part),
           UNIT_CASE(a_restored_reader_goes_on_exactly),
           UNIT_CASE(a_sorted_file_far_larger_than_the_window_is_mixed))
