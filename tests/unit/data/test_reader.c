/* The reader's calls: batches, positions, failures, forks, and damaged input. */
#include <math.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "tests/unit/support/data_files.h"
#include "worker/data/io/number.h"

#define SAME(array, type, ...)                                                                     \
    same_bits(array, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))

static bool same_bits(const void *a, const void *b, size_t size)
{
    return a && memcmp(a, b, size) == 0;
}

static pskv_batch next_batch(pskv_reader *reader, uint64_t rows)
{
    pskv_batch batch = PSKV_BATCH_INIT;
    CU_ASSERT_FATAL(pskv_reader_next_batch(reader, rows, &batch, NULL) == PSKV_OK);
    return batch;
}

static void finish(pskv_reader *reader)
{
    pskv_reader_free(reader);
    remove_folder();
}

static void numbers_are_those_of_strtod(void)
{
    static const char *const styles[] = {"%.*f", "%.*e", "%.*g", "%+.*E"};
    uint64_t random = 1;
    for (int i = 0; i < 200000; i++) {
        double number =
            ldexp(pskv_random_unit(&random) - 0.5, (int)pskv_random_below(&random, 300) - 160);
        if (i % 3 == 0 &&
            fabs(number) < 1e38) /* halfway between two floats, where rounding is hardest */
            number = ((double)(float)number + nextafterf((float)number, 0)) / 2;
        char text[200];
        int size =
            snprintf(text, sizeof text, styles[i % 4], (int)pskv_random_below(&random, 22), number);
        float value;
        CU_ASSERT_FATAL(pskv_number_scan(text, text + size, '.', &value) == text + size);
        CU_ASSERT_FATAL(value == (float)strtod(text, NULL));
    }
    static const char *const wrong[] = {"", "-", ".", "e5", "1e", "1e+", "0x10", "1.2.3", "--1"};
    for (size_t i = 0; i < PSKV_COUNT(wrong); i++) {
        const char *end = wrong[i] + strlen(wrong[i]);
        CU_ASSERT(pskv_number_scan(wrong[i], end, '.', &(float){0}) != end);
    }
}

static void libsvm_batches_are_sparse_rows(void)
{
    make_folder();
    write_text("a", "+1 3:0.5 18446744073709551615:-2 # note\n-1:2.5 qid:9 7 1\n0\n1 2:1\n");
    pskv_reader_options options = PSKV_READER_OPTIONS_INIT;
    options.labels = PSKV_LABELS_BINARY;
    pskv_reader *reader = open_folder(NULL, &options);
    pskv_batch batch = next_batch(reader, 3);
    CU_ASSERT_FATAL(batch.count == 3 && batch.num_labels == 1 && !batch.bytes);
    CU_ASSERT(SAME(batch.labels, float, 1, 0, 0) && SAME(batch.weights, float, 1, 2.5f, 1));
    CU_ASSERT(SAME(batch.ids, uint64_t, 0, 9, 0) && SAME(batch.offsets, uint64_t, 0, 2, 4, 4));
    CU_ASSERT(SAME(batch.indices, uint64_t, 3, UINT64_MAX, 7, 1));
    CU_ASSERT(SAME(batch.values, float, 0.5f, -2, 1, 1));
    batch = next_batch(reader, 3);
    CU_ASSERT(batch.count == 1 && SAME(batch.offsets, uint64_t, 0, 1));
    CU_ASSERT(next_batch(reader, 3).count == 0);
    finish(reader);
}

static void csv_columns_are_matched_by_name_across_files(void)
{
    make_folder();
    write_text("1.csv", "id,a,w,b,Label\nx,1,0.5,2,cat\n");
    write_text("2.csv", "label,b,a,id,w\n\"d\"\"g\",4,3,y,2\n");
    pskv_reader_options options = PSKV_READER_OPTIONS_INIT;
    options.labels = PSKV_LABELS_NAMES;
    options.weight_column = "w";
    options.ignore_columns = (const char *[]){"id", NULL};
    pskv_reader *reader = open_folder(NULL, &options);
    pskv_reader_info info = PSKV_READER_INFO_INIT;
    CU_ASSERT_FATAL(pskv_reader_describe(reader, &info, NULL) == PSKV_OK && info.width == 2);
    CU_ASSERT(!strcmp(info.columns[1], "b") && !strcmp(info.label_column, "Label"));
    pskv_batch batch = next_batch(reader, 10);
    CU_ASSERT_FATAL(batch.count == 2 && batch.width == 2 && !batch.indices);
    CU_ASSERT(SAME(batch.values, float, 1, 2, 3, 4) && SAME(batch.weights, float, 0.5f, 2));
    CU_ASSERT(SAME(batch.offsets, uint64_t, 0, 3, 6) && !memcmp(batch.bytes, "catd\"g", 6));
    CU_ASSERT(isnan(batch.labels[0]));
    finish(reader);
}

static void an_index_gives_keys(void)
{
    make_folder();
    write_records(0, &(file_plan){PSKV_FORMAT_RECORDIO, 0, 3, .indexed = true, .plain = true},
                  NULL);
    write_text("00.idx", "5\t40\r\n9\t0\r\n7\t20");
    pskv_reader *reader = open_folder(NULL, NULL);
    pskv_record record = PSKV_RECORD_INIT;
    for (uint64_t i = 0; i < 3; i++) {
        CU_ASSERT(pskv_reader_next(reader, &record, NULL) == PSKV_OK && record.has_key);
        CU_ASSERT(record.key == 9 - 2 * i && record.offset == 20 * i);
    }
    finish(reader);
}

static void a_failure_repeats_until_a_restart(void)
{
    make_folder();
    write_text("a.svm", "1 1:1\n2 1:1\n0 1:1\n");
    pskv_reader_options options = PSKV_READER_OPTIONS_INIT;
    options.labels = PSKV_LABELS_BINARY;
    pskv_reader *reader = open_folder(NULL, &options);
    pskv_batch batch = PSKV_BATCH_INIT;
    pskv_error error;
    CU_ASSERT(pskv_reader_next_batch(reader, 5, &batch, NULL) == PSKV_ERR_DATA && !batch.count);
    CU_ASSERT(pskv_reader_next_batch(reader, 5, &batch, &error) == PSKV_ERR_DATA);
    ASSERT_CONTAINS(error.message, "a.svm:2: expected a label of 0, 1 or -1, found 2");
    CU_ASSERT(pskv_reader_save(reader, &(pskv_reader_position){0}, NULL) == PSKV_ERR_DATA);
    CU_ASSERT(pskv_reader_restart(reader, NULL, NULL) == PSKV_OK && next_batch(reader, 1).count);
    CU_ASSERT(pskv_reader_next_batch(reader, 1, &(pskv_batch){0}, NULL) == PSKV_ERR_ARGUMENT);
    write_text("a.svm", "1 1:1\n");
    CU_ASSERT(pskv_reader_restart(reader, NULL, NULL) == PSKV_OK);
    CU_ASSERT(pskv_reader_next_batch(reader, 5, &batch, &error) == PSKV_ERR_DATA);
    ASSERT_CONTAINS(error.message, "a.svm has changed");
    finish(reader);
}

static void refuses(const pskv_shard_options *shard, const pskv_reader_options *options,
                    const pskv_reader_position *position, const char *why)
{
    pskv_reader *reader = open_folder(shard, options);
    pskv_error error = {0};
    CU_ASSERT(pskv_reader_restore(reader, position, NULL, &error) != PSKV_OK);
    ASSERT_CONTAINS(error.message, why);
    CU_ASSERT(next_batch(reader, 1).count == 1);
    pskv_reader_free(reader);
}

static void a_position_fits_only_the_same_shard_of_the_same_files(void)
{
    make_folder();
    write_text("a", "1\n2\n3\n4\n5\n6\n");
    pskv_shard_options shard = {.size = sizeof shard, .num_parts = 2}, other = shard;
    pskv_reader_options skipping = {.size = sizeof skipping, .skip_lines = 1};
    pskv_reader *reader = open_folder(&shard, NULL);
    pskv_reader_position position;
    CU_ASSERT(next_batch(reader, 1).count && pskv_reader_save(reader, &position, NULL) == PSKV_OK);
    other.num_parts = 3;
    refuses(&other, NULL, &position, "saved with num_parts 2, not 3");
    other.num_parts = 2;
    other.part_index = 1;
    refuses(&other, NULL, &position, "saved with part_index 0, not 1");
    refuses(&shard, &skipping, &position, "other options");
    write_text("a", "1\n2\n3\n9\n5\n6\n");
    refuses(&shard, NULL, &position, "the files have changed");
    write_text("a", "1\n2\n3\n4\n5\n6\n7\n");
    refuses(&shard, NULL, &position, "the files have changed");
    write_text("a", "1\n2\n3\n4\n5\n6\n");
    pskv_reader_free(reader);
    reader = open_folder(&shard, NULL);
    CU_ASSERT(pskv_reader_restore(reader, &position, NULL, NULL) == PSKV_OK);
    CU_ASSERT(next_batch(reader, 1).bytes[0] == '2');
    position.bytes[112] ^= 1;
    refuses(&shard, NULL, &position, "damaged");
    finish(reader);
}

static void parent_and_child_both_read_on_after_a_fork(void)
{
    static uint32_t numbers[100000];
    make_folder();
    write_records(0, &(file_plan){PSKV_FORMAT_LINES, 0, 100000, .gzipped = true, .plain = true},
                  NULL);
    pskv_reader *reader = open_folder(NULL, NULL);
    read_numbers(reader, numbers, 10);
    fflush(stdout);
    pid_t child = fork();
    bool right = read_numbers(reader, numbers, 100000) == 99990 && numbers[99989] == 99999;
    if (child == 0)
        _exit(!right);
    int status;
    CU_ASSERT(right && waitpid(child, &status, 0) == child && status == 0);
    finish(reader);
}

/* How many records all parts have together, or -1 if one says what is wrong, naming the file. */
static long count_all_parts(uint32_t parts, bool parsed)
{
    long count = 0;
    pskv_error error;
    pskv_status status = PSKV_OK;
    for (uint32_t part = 0; part < parts && status == PSKV_OK; part++) {
        pskv_shard_options shard = {.size = sizeof shard, .num_parts = parts, .part_index = part};
        pskv_reader *reader = NULL;
        status = pskv_reader_open(&(const char *){folder}, 1, &shard, NULL, &reader, &error);
        for (bool more = true; status == PSKV_OK && more; count += more) {
            pskv_record record = PSKV_RECORD_INIT;
            pskv_batch batch = PSKV_BATCH_INIT;
            status = parsed ? pskv_reader_next_batch(reader, 1, &batch, &error)
                            : pskv_reader_next(reader, &record, &error);
            more = record.data || batch.count;
        }
        pskv_reader_free(reader);
    }
    if (status != PSKV_OK) {
        CU_ASSERT(status == PSKV_ERR_DATA);
        ASSERT_CONTAINS(error.message, folder);
    }
    return status == PSKV_OK ? count : -1;
}

static void no_flipped_bit_loses_a_record_of_recordio_silently(void)
{
    char *bytes;
    size_t size;
    FILE *to = open_memstream(&bytes, &size);
    for (uint32_t i = 0; i < 6; i++)
        put_part(to, i < 3 ? 0 : i - 2, "abcdefgh", 8);
    fclose(to);
    make_folder();
    for (size_t bit = 0; bit < 8 * size; bit++) {
        bytes[bit / 8] = (char)(bytes[bit / 8] ^ 1 << bit % 8);
        write_file("a.rec", bytes, size, false);
        bytes[bit / 8] = (char)(bytes[bit / 8] ^ 1 << bit % 8);
        long count = count_all_parts(1 + bit % 7, false);
        CU_ASSERT(count == 4 || count == -1);
    }
    free(bytes);
    remove_folder();
}

/* Most useful under a sanitizer. */
static void mangled_text_fails_cleanly_or_is_shared_out_whole(void)
{
    static const char *const files[][2] = {
        {"a.csv", "Title\n\nlabel;\"a\";b\n1;2,5;3\n# c\n0;\"4\";\n1;5,25;6e1\n"},
        {"a.csv", ",a,b\r\nx,1,2\r\ny,3,4\r\n"},
        {"a.svm", "1:2 qid:3 4:5 6:7e-1 # c\n-1 2 3\n0 1:1\n"}};
    static const char alphabet[] = "\"\",;\t |#:\n\r.-e019x\xef\xff";
    uint64_t random = 3;
    for (int i = 0; i < 3000; i++) {
        char text[100];
        size_t size = (size_t)snprintf(text, sizeof text, "%s", files[i % 3][1]);
        for (uint64_t n = 1 + pskv_random_below(&random, 6); n; n--)
            text[pskv_random_below(&random, size)] =
                alphabet[pskv_random_below(&random, sizeof alphabet)];
        make_folder();
        write_file(files[i % 3][0], text,
                   chance(&random, 4) ? pskv_random_below(&random, size) : size, false);
        CU_ASSERT(count_all_parts(1, i % 2) == count_all_parts(2 + (uint32_t)i % 5, i % 2));
        remove_folder();
    }
}

static void hashed_rows_have_one_id_for_each_category_of_each_column(void)
{
    make_folder();
    write_text("a.csv", "a,label,b,c\n7,1,7,0.5\n\"7.0\",-1,07,\nx\"y,0,NA,2\n\"x\"\"y\",1,,3\n");
    pskv_reader_options options = PSKV_READER_OPTIONS_INIT;
    options.labels = PSKV_LABELS_BINARY;
    options.hash_columns = 1;
    pskv_reader *reader = open_folder(NULL, &options);
    pskv_reader_info info = PSKV_READER_INFO_INIT;
    CU_ASSERT_FATAL(pskv_reader_describe(reader, &info, NULL) == PSKV_OK && info.width == 3);
    CU_ASSERT(SAME(info.numeric, uint8_t, 0, 0, 1) && SAME(info.column_numbers, uint32_t, 0, 2, 3));
    pskv_batch batch = next_batch(reader, 9);
    CU_ASSERT_FATAL(batch.count == 4 && SAME(batch.offsets, uint64_t, 0, 3, 6, 9, 12));
    CU_ASSERT(batch.minus_ones == 1 && batch.origins[1].offset == 22);
    CU_ASSERT(SAME(batch.values, float, 1, 1, 0.5f, 1, 1) && isnan(batch.values[5]));
    static const char kinds[] = "ABC"
                                "ADC"
                                "EFC"
                                "EFC";
    for (size_t i = 0; i < 12; i++)
        for (size_t j = 0; j < i; j++)
            CU_ASSERT((batch.indices[i] == batch.indices[j]) == (kinds[i] == kinds[j]));
    finish(reader);
}

UNIT_CASES(UNIT_CASE(hashed_rows_have_one_id_for_each_category_of_each_column),
           UNIT_CASE(numbers_are_those_of_strtod), UNIT_CASE(libsvm_batches_are_sparse_rows),
           UNIT_CASE(csv_columns_are_matched_by_name_across_files), UNIT_CASE(an_index_gives_keys),
           UNIT_CASE(a_failure_repeats_until_a_restart),
           UNIT_CASE(a_position_fits_only_the_same_shard_of_the_same_files),
           UNIT_CASE(parent_and_child_both_read_on_after_a_fork),
           UNIT_CASE(no_flipped_bit_loses_a_record_of_recordio_silently),
           UNIT_CASE(mangled_text_fails_cleanly_or_is_shared_out_whole))
