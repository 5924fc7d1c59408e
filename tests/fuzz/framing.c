/* The transport's records, as one session opens them. The input is a byte of choices, the size of a
 * tag, and records that "\n==\n" divides, each of one or two frames. Where the session has a key,
 * they are sealed as they are, so that a lying prefix gets past the tag. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/net/session/record.h"
#include "tests/fuzz/fuzz.h"

#define PREFIX_BYTES 16
#define BLOCKS 4
enum {
    HAS_KEY = 1,
    ENCRYPTS = 2,
    SHARES = 4
};
/* Carriages, as in docs/transport.md. */
enum {
    SEPARATE = 1,
    LENT = 4
};

static void make_frame(zmq_msg_t *frame, fuzz_input bytes, size_t spare)
{
    PSKV_ASSERT(zmq_msg_init_size(frame, bytes.size + spare) == 0);
    memset(mempcpy(zmq_msg_data(frame), bytes.data, bytes.size), 0, spare);
}

/* In place. The first frame has `size` bytes before the room for its tag. */
static void seal_record(pskv_seal *seal, bool encrypts, zmq_msg_t *frames, size_t count,
                        size_t size)
{
    uint8_t *first = zmq_msg_data(&frames[0]), *body = first + PREFIX_BYTES;
    size_t sealed = size - PREFIX_BYTES;
    encrypts &= first[0] == PSKV_FRAME_DATA;
    if (!encrypts && first[1] != LENT)
        sealed = PSKV_MIN(sealed, pskv_get_u32(first + 4));
    pskv_seal_begin(seal, first, PREFIX_BYTES);
    pskv_seal_pass(seal, body, body, sealed);
    if (encrypts && count == 2)
        pskv_seal_pass(seal, zmq_msg_data(&frames[1]), zmq_msg_data(&frames[1]),
                       zmq_msg_size(&frames[1]));
    PSKV_ASSERT(pskv_seal_finish(seal, first + size));
    if (first[2])
        pskv_seal_renew(seal);
}

static bool equals(pskv_slice found, const uint8_t *expected)
{
    return found.size == 0 || memcmp(found.data, expected, found.size) == 0;
}

static void check(const pskv_message *message, fuzz_input first, fuzz_input second)
{
    pskv_slice payload = pskv_message_payload(message);
    const uint8_t *header = first.data + PREFIX_BYTES;
    PSKV_ASSERT(message->header.size == pskv_get_u32(first.data + 4) &&
                payload.size == pskv_get_u32(first.data + 8) && equals(message->header, header));
    if (first.data[1] <= SEPARATE) {
        PSKV_ASSERT(equals(payload, first.data[1] ? second.data : header + message->header.size));
    } else if (payload.size >
               0) { /* ASan does not watch mappings, so see that they are one's own */
        for (size_t i = 0; i < payload.size; i++)
            PSKV_ASSERT(payload.data[i] == 0);
        if (payload.owner->reply)
            memset(payload.owner->reply, 0, payload.size);
    }
}

/* Returns whether the session goes on. */
static bool open_record(pskv_session *session, pskv_seal *sender, fuzz_input record,
                        size_t tag_bytes)
{
    fuzz_input first = fuzz_section(&record);
    zmq_msg_t frames[2];
    size_t count = record.size > 0 ? 2 : 1;
    make_frame(&frames[0], first, sender->cipher ? tag_bytes : 0);
    make_frame(&frames[1], record, 0);
    bool sealed = sender->cipher && tag_bytes >= PSKV_TAG_BYTES && first.size >= PREFIX_BYTES;
    if (sealed)
        seal_record(sender, session->info.encrypted, frames, count, first.size);
    pskv_message *message = NULL;
    bool opened = pskv_record_open(session, frames, count, &message, NULL) == PSKV_OK;
    zmq_msg_close(&frames[0]);
    zmq_msg_close(&frames[1]);
    PSKV_ASSERT(!opened || sealed || !sender->cipher);
    if (opened)
        check(message, first, record);
    pskv_message_free(message);
    return opened;
}

/* Each side has claimed two runs, and the dialler lends a block. */
static void share_memory(pskv_session *session)
{
    int file = pskv_arena_create_file(BLOCKS);
    pskv_arena *sides[] = {pskv_arena_map(file, BLOCKS, false), pskv_arena_map(file, BLOCKS, true)};
    for (size_t i = 0; i < 4; i++)
        PSKV_ASSERT(sides[i % 2] &&
                    pskv_arena_claim(sides[i % 2], PSKV_BLOCK_BYTES + 1, &(uint32_t){0}));
    close(file);
    pskv_arena_close(sides[1]);
    session->arena = sides[0];
    file = memfd_create("lent", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    PSKV_ASSERT(ftruncate(file, PSKV_BLOCK_BYTES) == 0 &&
                fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    session->loans = pskv_loans_open(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint8_t key[PSKV_KEY_BYTES] = {1};
    fuzz_input input = {data, size};
    uint8_t choices = fuzz_byte(&input), tag_bytes = fuzz_byte(&input);
    pskv_transport transport = {0};
    pskv_heap_init(&transport.heap);
    pskv_session session = {.transport = &transport};
    pskv_seal sender = {0};
    if (choices & HAS_KEY) {
        PSKV_ASSERT(pskv_seal_init(&sender, key, true) &&
                    pskv_seal_init(&session.receiving, key, false));
        session.info.encrypted = choices & ENCRYPTS;
    }
    if (choices & SHARES)
        share_memory(&session);
    while (open_record(&session, &sender, fuzz_until(&input, "\n==\n"), tag_bytes))
        continue;
    pskv_seal_clear(&sender);
    pskv_seal_clear(&session.receiving);
    pskv_arena_close(session.arena);
    pskv_loans_close(session.loans);
    pskv_heap_clear(&transport.heap);
    return 0;
}
