/* Saves and restores a reader's position, and checks that the shard, the files and the options are
 * still the same. A position is sixteen little-endian words.
 *
 * Files whose times have not changed are taken to be the same. If they were copied or edited, the
 * reader reads its shard again until it has given the same records. It is then where a reader of
 * the present files would be, so the shards still hold each record once. */
#include <endian.h>
#include <inttypes.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "worker/data/reader.h"

/* "pskvpos" and a version, which must change whenever the order of a shard's records does. */
#define SIGNATURE UINT64_C(0x01736f70766b7370)

enum {
    WORD_SIGNATURE,
    WORD_NUM_PARTS,
    WORD_PART_INDEX,
    WORD_NUM_LOADERS,
    WORD_LOADER_INDEX,
    WORD_SHUFFLE,
    WORD_SEED,
    WORD_SHUFFLE_BYTES,
    WORD_NUM_FILES,
    WORD_FILE_BYTES,
    WORD_FILES_HASH,
    WORD_LAYOUT_HASH,
    WORD_EPOCH,
    WORD_MAJOR,
    WORD_MINOR,
    WORD_CHECKSUM,
    NUM_WORDS
};
_Static_assert(sizeof(pskv_reader_position) == NUM_WORDS * sizeof(uint64_t), "a position is full");

/* The first four counts need only 32 bits, so the upper halves of each pair of words hold a hash.
 * They are 0 in a position that has no such hashes. */
enum {
    HALVES_RECORDS_HASH = WORD_NUM_PARTS,
    HALVES_TIMES_HASH = WORD_NUM_LOADERS
};

static const char *const word_names[] = {
    [WORD_NUM_PARTS] = "num_parts",
    [WORD_PART_INDEX] = "part_index",
    [WORD_NUM_LOADERS] = "num_loaders",
    [WORD_LOADER_INDEX] = "loader_index",
    [WORD_SHUFFLE] = "shuffle",
    [WORD_SEED] = "seed",
    [WORD_SHUFFLE_BYTES] = "shuffle_bytes",
    [WORD_NUM_FILES] = "a file count of",
    [WORD_FILE_BYTES] = "files whose bytes number",
};

static uint64_t add_times(uint64_t hash, const pskv_stored *stored)
{
    return pskv_mix(pskv_mix(hash ^ (uint64_t)stored->modified_ns) ^ (uint64_t)stored->changed_ns);
}

/* Hashes content and times separately, since times change when a dataset is copied. */
pskv_status pskv_reader_hash_files(pskv_reader *reader, pskv_error *error)
{
    const pskv_dataset *dataset = &reader->dataset;
    if (reader->has_files_hash)
        return PSKV_OK;
    uint64_t hash = 0, times = 1;
    for (size_t i = 0; i < dataset->num_files; i++) {
        const pskv_data_file *file = &dataset->files[i];
        pskv_status status = pskv_stored_hash(&file->stored, &hash, error);
        if (status == PSKV_OK && dataset->counted && file->companion.path)
            status = pskv_stored_hash(&file->companion, &hash, error);
        if (status != PSKV_OK)
            return status;
        times = add_times(times, &file->stored);
    }
    reader->files_hash = hash;
    reader->times_hash = times;
    reader->has_files_hash = true;
    return PSKV_OK;
}

static uint64_t hash_layout(const pskv_dataset *dataset)
{
    uint64_t hash = pskv_mix(dataset->format->id << 2 | !dataset->options.no_quotes << 1 |
                             !dataset->options.no_comments);
    for (const pskv_data_file *f = dataset->files; f < dataset->files + dataset->num_files; f++)
        hash = pskv_mix(pskv_mix(hash ^ f->extent) ^ (f->data_start << 1 | f->sequential));
    return hash;
}

static void describe(const pskv_reader *reader, uint64_t words[NUM_WORDS])
{
    const pskv_shard_options *shard = &reader->shard;
    const pskv_dataset *dataset = &reader->dataset;
    words[WORD_SIGNATURE] = SIGNATURE;
    words[WORD_NUM_PARTS] = shard->num_parts;
    words[WORD_PART_INDEX] = shard->part_index;
    words[WORD_NUM_LOADERS] = shard->num_loaders;
    words[WORD_LOADER_INDEX] = shard->loader_index;
    words[WORD_SHUFFLE] = (uint64_t)shard->shuffle;
    words[WORD_SEED] = shard->shuffle ? shard->seed : 0;
    words[WORD_SHUFFLE_BYTES] = shard->shuffle ? dataset->options.shuffle_bytes : 0;
    words[WORD_NUM_FILES] = dataset->num_files;
    words[WORD_FILE_BYTES] = dataset->file_bytes;
    words[WORD_FILES_HASH] = reader->files_hash;
    words[WORD_LAYOUT_HASH] = hash_layout(dataset);
    words[WORD_EPOCH] = shard->epoch;
    words[WORD_MAJOR] = pskv_reader_tell(reader).major;
    words[WORD_MINOR] = pskv_reader_tell(reader).minor;
}

static uint64_t checksum(const pskv_reader_position *position)
{
    return pskv_hash(position->bytes, WORD_CHECKSUM * sizeof(uint64_t));
}

static uint64_t word_of(const pskv_reader_position *position, size_t index)
{
    uint64_t word;
    memcpy(&word, position->bytes + index * sizeof word, sizeof word);
    return le64toh(word);
}

static void put_halves(uint64_t *words, uint64_t hash)
{
    words[0] |= hash << 32;
    words[1] |= hash >> 32 << 32;
}

static uint64_t halves_of(const pskv_reader_position *position, size_t index)
{
    return word_of(position, index) >> 32 | word_of(position, index + 1) >> 32 << 32;
}

pskv_status pskv_reader_save(pskv_reader *reader, pskv_reader_position *position, pskv_error *error)
{
    if (!reader || !position)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "reader or position is NULL");
    pskv_status status = pskv_reader_result(reader, error);
    if (status != PSKV_OK || (status = pskv_reader_hash_files(reader, error)) != PSKV_OK)
        return status;
    uint64_t words[NUM_WORDS];
    describe(reader, words);
    if (!reader->lacks_history) {
        put_halves(&words[HALVES_RECORDS_HASH], reader->records_hash);
        put_halves(&words[HALVES_TIMES_HASH], reader->times_hash);
    }
    for (size_t i = 0; i < NUM_WORDS; i++) {
        uint64_t word = htole64(i == WORD_CHECKSUM ? checksum(position) : words[i]);
        memcpy(position->bytes + i * sizeof word, &word, sizeof word);
    }
    return PSKV_OK;
}

static pskv_status changed_files(pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "the files have changed, in content or order, since the position was saved: "
                     "start the epoch again instead");
}

static pskv_status compare(const pskv_reader *reader, const pskv_reader_position *position,
                           pskv_error *error)
{
    uint64_t words[NUM_WORDS];
    describe(reader, words);
    for (size_t i = WORD_NUM_PARTS; i < PSKV_COUNT(word_names); i++) {
        uint64_t saved = word_of(position, i) & (i <= WORD_LOADER_INDEX ? UINT32_MAX : UINT64_MAX);
        if (saved != words[i])
            return pskv_fail(error, PSKV_ERR_MISMATCH,
                             "%sthe position was saved with %s %" PRIu64 ", not %" PRIu64
                             ": start the epoch again instead",
                             i >= WORD_NUM_FILES ? "the files have changed: " : "", word_names[i],
                             saved, words[i]);
    }
    if (word_of(position, WORD_FILES_HASH) != words[WORD_FILES_HASH])
        return changed_files(error);
    if (word_of(position, WORD_LAYOUT_HASH) != words[WORD_LAYOUT_HASH])
        return pskv_fail(
            error, PSKV_ERR_MISMATCH,
            "the position was saved with other options for reading the files, such "
            "as format, header or skip_lines: give the same, or start the epoch again");
    return PSKV_OK;
}

/* How far a reader has come. */
typedef struct progress {
    uint64_t epoch;
    pskv_reader_place place;
    uint64_t records_hash;
    bool lacks_history;
} progress;

static void jump(pskv_reader *reader, progress to)
{
    reader->shard.epoch = to.epoch;
    pskv_reader_seek(reader, to.place);
    reader->records_hash = to.records_hash;
    reader->lacks_history = to.lacks_history;
}

static bool is_past(pskv_reader_place a, pskv_reader_place b)
{
    return a.major != b.major ? a.major > b.major : a.minor > b.minor;
}

/* A failure leaves the reader as it was. */
static pskv_status read_again(pskv_reader *reader, progress to, pskv_error *error)
{
    progress before = {reader->shard.epoch, pskv_reader_tell(reader), reader->records_hash,
                       reader->lacks_history};
    pskv_error failure = reader->failure;
    jump(reader, (progress){.epoch = to.epoch});
    pskv_record_entry entry;
    const char *data = "";
    while (reader->records_hash != to.records_hash && data &&
           !is_past(pskv_reader_tell(reader), to.place))
        pskv_reader_read(reader, &entry, &data);
    if (reader->records_hash == to.records_hash)
        return PSKV_OK;
    pskv_status status = pskv_reader_result(reader, error);
    jump(reader, before);
    reader->failure = failure;
    return status != PSKV_OK ? status : changed_files(error);
}

pskv_status pskv_reader_restore(pskv_reader *reader, const pskv_reader_position *position,
                                uint64_t *epoch, pskv_error *error)
{
    if (!reader || !position)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "reader or position is NULL");
    if (word_of(position, WORD_SIGNATURE) != SIGNATURE ||
        word_of(position, WORD_CHECKSUM) != checksum(position))
        return pskv_fail(error, PSKV_ERR_DATA,
                         "the position is damaged, or was not saved by this version of pskv: start "
                         "the epoch again instead");
    pskv_status status = pskv_reader_hash_files(reader, error);
    if (status != PSKV_OK || (status = compare(reader, position, error)) != PSKV_OK)
        return status;
    uint64_t times_hash = halves_of(position, HALVES_TIMES_HASH);
    progress saved = {word_of(position, WORD_EPOCH),
                      {word_of(position, WORD_MAJOR), word_of(position, WORD_MINOR)},
                      halves_of(position, HALVES_RECORDS_HASH),
                      .lacks_history = !times_hash};
    if (saved.lacks_history || times_hash == reader->times_hash)
        jump(reader, saved);
    else
        status = read_again(reader, saved, error);
    if (status == PSKV_OK && epoch)
        *epoch = reader->shard.epoch;
    return status;
}
