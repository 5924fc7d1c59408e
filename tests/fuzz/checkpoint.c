/* Checkpoints with any manifest and headers, and the right checksums. One that opens is exported,
 * and restored into a one-process store, whose keys are then updated.
 *
 * The input is the manifest, and then the headers of two parts, of the workers' file and of the two
 * parts of a layer of changes. */
#include <ctype.h>
#include <openssl/sha.h>

#include "common/base/random.h"
#include "common/checkpoint/checkpoint.h"
#include "tests/fuzz/fuzz.h"
#include "worker/cli/checkpoint/export.h"

#define DATA_BYTES 2048

/* The data of every file ends with these, for a header to point at. */
static const pskv_chunk_counts counts[] = {
    {1, 1, PSKV_RULE_ROWWISE_ADAGRAD, true, 5, .candidates = 4},
    {2, 2, PSKV_RULE_ROWWISE_ADAGRAD, false, 5, .candidates = 4},
};

static pskv_digest put(const char *name, const void *data, size_t size)
{
    unsigned char sum[SHA256_DIGEST_LENGTH];
    pskv_digest digest = {.bytes = size};
    SHA256(data, size, sum);
    for (size_t i = 0; i < sizeof sum; i++)
        snprintf(digest.sha256 + 2 * i, 3, "%02x", sum[i]);
    fuzz_write(name, data, size);
    return digest;
}

static void put_tensors(const char *name, fuzz_input header, json_t *manifest)
{
    uint64_t length = header.size;
    size_t size = sizeof length + length + DATA_BYTES;
    uint8_t *content = pskv_memory_new(size, 1);
    uint8_t *data = mempcpy(mempcpy(content, &length, sizeof length), header.data, length);
    for (size_t i = 0; i < DATA_BYTES; i++)
        data[i] = (uint8_t)(i / 8 % 61);
    memcpy(data + DATA_BYTES - sizeof counts, counts, sizeof counts);
    pskv_digest digest = put(name, content, size);
    free(content);
    json_object_set_new(
        json_object_get(manifest, "files"), name,
        json_pack("{s:I, s:s}", "bytes", (json_int_t)size, "sha256", digest.sha256));
}

static void put_files(fuzz_input input)
{
    fuzz_input text = fuzz_section(&input);
    json_t *manifest = json_loadb((const char *)text.data, text.size, 0, NULL);
    put_tensors(pskv_part_name(0, 0).text, fuzz_section(&input), manifest);
    put_tensors(pskv_part_name(1, 0).text, fuzz_section(&input), manifest);
    put_tensors(PSKV_WORKERS_FILE, fuzz_section(&input), manifest);
    put_tensors(pskv_part_name(0, 1).text, fuzz_section(&input), manifest);
    put_tensors(pskv_part_name(1, 1).text, input, manifest);
    char *mended = json_dumps(manifest, JSON_COMPACT), line[128];
    pskv_digest digest = mended ? put(PSKV_MANIFEST, mended, strlen(mended))
                                : put(PSKV_MANIFEST, text.data, text.size);
    snprintf(line, sizeof line, "%s  " PSKV_MANIFEST "\n", digest.sha256);
    put(PSKV_MANIFEST_SUM, line, strlen(line));
    free(mended);
    json_decref(manifest);
}

static void update(pskv_store *store, const pskv_key_spec *spec)
{
    void *zeros = pskv_memory_new(spec->count, sizeof(double));
    pskv_item item = {spec->name, spec->dtype, spec->count, zeros, zeros};
    pskv_row_item row = {spec->name, spec->dtype, (uint32_t)spec->count, 1, &(uint64_t){0},
                         zeros,      zeros};
    if (!spec->table)
        pskv_pushpull(store, &item, 1, NULL, NULL);
    else if (pskv_push_rows(store, &row, 1, NULL, NULL) == PSKV_OK)
        pskv_pull_rows(store, &row, 1, NULL, NULL);
    if (spec->table)
        pskv_table_stats(store, spec->name, &PSKV_TABLE_COUNTS_INIT, NULL);
    free(zeros);
}

static void restore(const pskv_checkpoint *checkpoint)
{
    static const char *const settings[] = {"PSKV_CHUNK_BYTES=128", "PSKV_SERVER_MEMORY=16M",
                                           "PSKV_LOG=silent", NULL};
    pskv_options options = {sizeof options, .local = 1, .settings = settings};
    pskv_store *store;
    PSKV_ASSERT(pskv_open(&options, &store, NULL) == PSKV_OK);
    pskv_status status = pskv_restore(store, checkpoint->path.text, NULL, NULL, NULL, NULL);
    for (size_t i = 0; i < checkpoint->num_keys && status == PSKV_OK; i++)
        update(store, &checkpoint->keys[i].spec);
    pskv_free(store);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    put_files((fuzz_input){data, size});
    pskv_path path = fuzz_path(".");
    pskv_checkpoint checkpoint;
    pskv_error error;
    if (pskv_checkpoint_open(&path, false, &checkpoint, &error) == PSKV_OK) {
        FILE *file = fopen(fuzz_path("export").text, "wbe");
        PSKV_ASSERT(file);
        pskv_export_write(&checkpoint, NULL, 0, file, "export", &error);
        fclose(file);
        restore(&checkpoint);
    } else {
        PSKV_ASSERT(error.status == PSKV_ERR_DATA && strstr(error.message, path.text));
    }
    pskv_checkpoint_close(&checkpoint);
    return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

/* The first number or word from a random place on. */
static fuzz_input any_word(const uint8_t *data, size_t size, uint64_t *random)
{
    size_t start = pskv_random_below(random, size), end;
    while (start < size && !isalnum(data[start]))
        start++;
    while (start > 0 && isalnum(data[start - 1]))
        start--;
    for (end = start; end < size && isalnum(data[end]);)
        end++;
    return (fuzz_input){data + start, end - start};
}

/* Most changes of single bytes only break the JSON, so this replaces whole words. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    static const char *const words[] = {
        "state2",  "master",  "float64", "bfloat16", "int32", "F64",   "BF16",  "I32",   "AdamW",
        "Adagrad", "RMSprop", "FTRL",    "Assign",   "none",  "async", "stale", "zeros", "null"};
    uint64_t random = seed, choice = pskv_random_below(&random, 8);
    if (choice == 0 || size == 0)
        return LLVMFuzzerMutate(data, size, max_size);
    fuzz_input old = any_word(data, size, &random), other = any_word(data, size, &random);
    uint64_t power = UINT64_C(1) << pskv_random_below(&random, choice < 4 ? 64 : 8);
    char word[32];
    if (old.size > 0 && isdigit(old.data[0]))
        snprintf(word, sizeof word, "%lld", (long long)(power - pskv_random_below(&random, 3)));
    else if (choice < 4)
        snprintf(word, sizeof word, "%s", words[pskv_random_below(&random, PSKV_COUNT(words))]);
    else
        snprintf(word, sizeof word, "%.*s", (int)other.size, (const char *)other.data);
    size_t start = (size_t)(old.data - data), length = strlen(word);
    if (size - old.size + length > max_size)
        return size;
    memmove(data + start + length, old.data + old.size, size - start - old.size);
    memcpy(data + start, word, length);
    return size - old.size + length;
}
