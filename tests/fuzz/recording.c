#include "tests/fuzz/recording.h"

#include "common/wire/data.h"
#include "tests/fuzz/fuzz.h"

static fuzz_recording recording;
static bool is_over;

/* The linker puts these in the way of the store's calls. */
#define INTERPOSE(name)                                                                            \
    __typeof__(name) real_##name __asm__("__real_" #name), noting_##name __asm__("__wrap_" #name)
INTERPOSE(pskv_scheduler_new);
INTERPOSE(pskv_scheduler_receive);
INTERPOSE(pskv_server_new);
INTERPOSE(pskv_server_receive);

static void note(uint64_t peer, const pskv_message *message)
{
    if (is_over)
        return;
    PSKV_ASSERT(recording.count < PSKV_COUNT(recording.messages));
    recording.messages[recording.count] = fuzz_copy(message);
    recording.messages[recording.count++]->peer = peer;
}

pskv_scheduler *noting_pskv_scheduler_new(const pskv_settings *settings, uint64_t job_id,
                                          pskv_witness witness, uint64_t now_us)
{
    if (!is_over)
        recording.settings = *settings;
    return real_pskv_scheduler_new(settings, job_id, witness, now_us);
}

void noting_pskv_scheduler_receive(pskv_scheduler *scheduler, uint64_t peer,
                                   const pskv_message *message, const char *reached_at,
                                   uint64_t now_us)
{
    note(peer, message);
    real_pskv_scheduler_receive(scheduler, peer, message, reached_at, now_us);
}

pskv_server *noting_pskv_server_new(const pskv_server_config *config)
{
    if (!is_over)
        recording.config = *config;
    return real_pskv_server_new(config);
}

bool noting_pskv_server_receive(pskv_server *server, uint64_t peer, const pskv_message *message,
                                uint64_t now_us)
{
    note(FUZZ_FOR_SERVER, message);
    return real_pskv_server_receive(server, peer, message, now_us);
}

static void use_keys(pskv_store *store)
{
    float values[40] = {1, 2, 3}, out[40];
    pskv_item items[] = {{"w", PSKV_FLOAT32, 40, values, out}, {"h", PSKV_FLOAT16, 3, values, out}};
    pskv_row_item rows = {"t", PSKV_FLOAT32, 2, 3, (uint64_t[]){1, 2, UINT64_MAX}, values, out};
    uint64_t version;
    PSKV_ASSERT(pskv_pushpull(store, items, 2, NULL, NULL) == PSKV_OK &&
                pskv_push_rows(store, &rows, 1, NULL, NULL) == PSKV_OK &&
                pskv_pull_rows(store, &rows, 1, NULL, NULL) == PSKV_OK &&
                pskv_pull(store, items, 1, NULL, NULL) == PSKV_OK &&
                pskv_version(store, "w", &version, NULL) == PSKV_OK &&
                pskv_barrier(store, NULL) == PSKV_OK);
}

/* Leaves the table with both rows and candidates. */
static void use_rows(pskv_store *store, const char *table)
{
    float values[2 * 12] = {1, 2, 3}, out[2 * 12];
    uint64_t ids[16] = {1, 2, UINT64_MAX, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
             scanned[12];
    pskv_row_item rows = {table, PSKV_FLOAT32, 2, 10, ids, values, out};
    for (; rows.ids <= ids + 6; rows.ids += 2)
        PSKV_ASSERT(pskv_push_rows(store, &rows, 1, NULL, NULL) == PSKV_OK);
    rows.count = 3;
    pskv_row_scan scan = {sizeof scan, table, PSKV_FLOAT32, 2, 12, scanned, .out = out};
    pskv_table_counts counts = PSKV_TABLE_COUNTS_INIT;
    PSKV_ASSERT(pskv_set_rows(store, &rows, NULL) == PSKV_OK &&
                pskv_delete_rows(store, table, ids + 6, 3, NULL) == PSKV_OK &&
                pskv_pull_rows(store, &rows, 1, NULL, NULL) == PSKV_OK &&
                pskv_scan_rows(store, &scan, NULL) == PSKV_OK &&
                pskv_table_stats(store, table, &counts, NULL) == PSKV_OK);
    PSKV_ASSERT(counts.rows > 0 && counts.candidates > 0 && counts.deleted > 0);
}

const fuzz_recording *fuzz_record_job(void)
{
    if (is_over)
        return &recording;
    static const char *const settings[] = {"PSKV_CHUNK_BYTES=128", "PSKV_SERVER_MEMORY=16M",
                                           "PSKV_LOG=silent", NULL};
    pskv_options options = {sizeof options, .local = 1, .settings = settings};
    pskv_optimizer adam = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_ADAM, &adam, NULL);
    pskv_key_options mean = {sizeof mean, PSKV_MEAN, .optimizer = &adam};
    pskv_key_options stale = {sizeof stale, PSKV_SUM, PSKV_MODE_STALE, 1, .optimizer = &adam};
    pskv_table_options table = {sizeof table, 2, .max_bytes = 1000, .optimizer = &adam};
    pskv_table_options half = {sizeof half,    2,       PSKV_FLOAT16, .optimizer = &adam,
                               .min_count = 2, .ttl = 2};
    pskv_table_options brain = {
        sizeof brain, 2, PSKV_BFLOAT16, .max_bytes = 600, .optimizer = &adam, .min_count = 3};
    float zeros[40] = {0};
    pskv_tensor tensors[] = {{"w", PSKV_FLOAT32, 1, (uint64_t[]){40}, zeros},
                             {"h", PSKV_FLOAT16, 1, (uint64_t[]){3}, zeros}};
    pskv_store *store;
    PSKV_ASSERT(pskv_open(&options, &store, NULL) == PSKV_OK &&
                pskv_init(store, &tensors[0], 1, &mean, NULL) == PSKV_OK &&
                pskv_init(store, &tensors[1], 1, &stale, NULL) == PSKV_OK &&
                pskv_init_table(store, "t", &table, NULL) == PSKV_OK &&
                pskv_init_table(store, "f", &half, NULL) == PSKV_OK &&
                pskv_init_table(store, "b", &brain, NULL) == PSKV_OK);
    use_keys(store);
    use_rows(store, "f");
    use_rows(store, "b");
    PSKV_ASSERT(pskv_save(store, fuzz_path("ckpt").text, NULL, NULL) == PSKV_OK &&
                pskv_restore(store, fuzz_path("ckpt").text, NULL, NULL, NULL, NULL) == PSKV_OK);
    use_keys(store);
    use_rows(store, "f");
    PSKV_ASSERT(pskv_close(store, NULL) == PSKV_OK);
    pskv_free(store);
    is_over = true;
    return &recording;
}

pskv_message *fuzz_recorded(size_t number, uint32_t rank)
{
    pskv_data data;
    pskv_message *copy = fuzz_copy(recording.messages[number]);
    if (rank == 0)
        return copy;
    PSKV_ASSERT(pskv_data_decode(copy, &data));
    data.sender.rank = rank;
    pskv_message *other = pskv_data_encode(&data, FUZZ_FOR_SERVER, 0);
    pskv_data_clear(&data);
    pskv_message_free(copy);
    return other;
}

pskv_message *fuzz_announced(const pskv_message *message)
{
    pskv_data data;
    pskv_piece pieces[PSKV_MAX_PIECES];
    if (!pskv_data_decode(message, &data))
        return NULL;
    size_t count = 0;
    for (size_t i = 0; i < data.num_pieces && data.type == PSKV_REQUESTS; i++) {
        pskv_piece piece = pskv_data_piece(&data, i);
        piece.flags |= PSKV_PIECE_DEFERRED;
        piece.deferred_bytes = piece.bytes;
        piece.bytes = 0;
        if (piece.flags & PSKV_PIECE_PUSH)
            pieces[count++] = piece;
    }
    pskv_data announced = data;
    announced.pieces = (const uint8_t *)pieces;
    announced.num_pieces = count;
    announced.batches = NULL;
    announced.payload = (pskv_slice){0};
    pskv_message *encoded = count ? pskv_data_encode(&announced, FUZZ_FOR_SERVER, 0) : NULL;
    pskv_data_clear(&data);
    return encoded;
}
