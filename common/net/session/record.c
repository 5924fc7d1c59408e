#include "common/net/session/record.h"

#include "common/base/error.h"
#include "common/base/memory.h"

#define PREFIX_BYTES 16
/* A larger frame has memory of its own in ZeroMQ, rather than part of a batch. */
#define MAX_JOINED_BYTES ((size_t)8 << 10)
#define PREFETCH_BYTES 1024
#define MIN_SHARED_BYTES PSKV_BLOCK_BYTES

typedef enum payload_mode {
    JOINED,   /* after the header, in its frame */
    SEPARATE, /* in a second frame */
    SHARED,   /* in the sender's half of the arena */
    RETURNED, /* in the run that the receiver had sent */
    LENT      /* in the sender's region, where a `loan` after the header says */
} payload_mode;

typedef struct loan {
    uint64_t offset, room;
} loan;

typedef struct prefix {
    uint8_t type, payload_mode;
    uint8_t renews; /* this is the last record under its key */
    uint32_t header_bytes, payload_bytes, block;
    loan loan; /* known to the sender only */
} prefix;

static void write_prefix(const prefix *record, uint8_t *to)
{
    to[0] = record->type;
    to[1] = record->payload_mode;
    to[2] = record->renews;
    to[3] = 0;
    pskv_put_u32(to + 4, record->header_bytes);
    pskv_put_u32(to + 8, record->payload_bytes);
    pskv_put_u32(to + 12, record->block);
}

static prefix read_prefix(const uint8_t *from)
{
    return (prefix){from[0],
                    from[1],
                    from[2],
                    pskv_get_u32(from + 4),
                    pskv_get_u32(from + 8),
                    pskv_get_u32(from + 12),
                    {0}};
}

/* What follows the header in the first frame. */
static size_t joined_bytes(const prefix *record)
{
    if (record->payload_mode == LENT)
        return sizeof(loan);
    return record->payload_mode == JOINED ? record->payload_bytes : 0;
}

/* Where the tag starts in the first frame. */
static size_t tag_offset(const prefix *record)
{
    return PREFIX_BYTES + (size_t)record->header_bytes + joined_bytes(record);
}

static bool seals_payload(const pskv_session *session, const prefix *record)
{
    return session->info.encrypted && record->type == PSKV_FRAME_DATA &&
           record->payload_mode < SHARED;
}

bool pskv_record_route(pskv_session *session)
{
    return pskv_session_is_dialled(session) ||
           pskv_socket_send_copy(session->polled, session->route, session->route_size, true);
}

static void gather(pskv_session *session, const prefix *record, const pskv_message *message,
                   uint8_t *to)
{
    bool sealed = seals_payload(session, record);
    for (size_t i = 0; i < message->num_parts; i++) {
        const pskv_slice *part = &message->parts[i];
        if (i + 2 < message->num_parts)
            pskv_memory_prefetch(part[2].data, PSKV_MIN(part[2].size, PREFETCH_BYTES));
        if (sealed)
            pskv_seal_pass(&session->sending, to, part->data, part->size);
        else
            pskv_kernels_copy(session->transport->kernels, to, part->data, part->size);
        to += part->size;
    }
}

static void release_sent(void *data, void *buffer)
{
    (void)data;
    pskv_buffer_unref(buffer);
}

/* A payload that is already what the wire needs is lent to ZeroMQ as it is. */
static bool make_second_frame(pskv_session *session, const prefix *record,
                              const pskv_message *message, zmq_msg_t *frame)
{
    pskv_slice payload;
    if (message->num_parts == 1 && message->parts[0].owner && !seals_payload(session, record)) {
        payload = pskv_slice_ref(message->parts[0]);
    } else {
        pskv_buffer *buffer = pskv_heap_borrow(&session->transport->heap, message->payload_bytes);
        if (!buffer)
            return false;
        gather(session, record, message, buffer->data);
        payload = pskv_slice_of(buffer);
    }
    if (zmq_msg_init_data(frame, (void *)payload.data, payload.size, release_sent, payload.owner)) {
        pskv_slice_drop(&payload);
        zmq_msg_init(frame);
        return false;
    }
    return true;
}

static bool lend(const pskv_session *session, const pskv_message *message, loan *terms)
{
    pskv_region *region = session->transport->config.region;
    size_t size = message->payload_bytes;
    if (!session->lends || !message->lendable ||
        !pskv_region_lend(region, message->parts[0].data, size, &terms->offset))
        return false;
    if (!message->room || !pskv_region_lend(region, message->room, size, &terms->room))
        terms->room = PSKV_NO_ROOM;
    return true;
}

static prefix plan(pskv_session *session, pskv_frame_type type, const pskv_message *message)
{
    PSKV_ASSERT(message->header.size <= PSKV_MAX_HEADER_BYTES);
    PSKV_ASSERT(message->payload_bytes <= PSKV_MAX_PAYLOAD_BYTES);
    size_t size = message->payload_bytes;
    prefix record = {.type = type,
                     .payload_mode = size <= MAX_JOINED_BYTES ? JOINED : SEPARATE,
                     .renews =
                         session->sending.worn_bytes >= session->transport->config.key_life_bytes,
                     .header_bytes = (uint32_t)message->header.size,
                     .payload_bytes = (uint32_t)size};
    if (!session->arena || type != PSKV_FRAME_DATA || size < MIN_SHARED_BYTES)
        return record;
    if (lend(session, message, &record.loan)) {
        record.payload_mode = LENT;
    } else if (message->num_parts == 1 &&
               pskv_arena_return(session->arena, message->parts[0], &record.block)) {
        record.payload_mode = RETURNED;
    } else {
        uint8_t *room = pskv_arena_claim(session->arena, size, &record.block);
        if (!room)
            return record;
        record.payload_mode = SHARED;
        gather(session, &record, message, room);
    }
    session->transport->counters.shared_bytes += size;
    return record;
}

static bool fill(pskv_session *session, const prefix *record, const pskv_message *message,
                 uint8_t *first, zmq_msg_t *second)
{
    pskv_seal *seal = &session->sending;
    write_prefix(record, first);
    pskv_seal_begin(seal, first, PREFIX_BYTES);
    pskv_seal_pass(seal, first + PREFIX_BYTES, message->header.data, message->header.size);
    uint8_t *joined = first + PREFIX_BYTES + message->header.size;
    if (record->payload_mode == JOINED)
        gather(session, record, message, joined);
    if (record->payload_mode == LENT)
        pskv_seal_pass(seal, joined, (const uint8_t *)&record->loan, sizeof(loan));
    if (record->payload_mode == SEPARATE && !make_second_frame(session, record, message, second))
        return false;
    bool sealed = pskv_seal_finish(seal, first + tag_offset(record));
    if (record->renews)
        pskv_seal_renew(seal);
    return sealed;
}

bool pskv_record_send(pskv_session *session, pskv_frame_type type, const pskv_message *message)
{
    prefix record = plan(session, type, message);
    zmq_msg_t first, second;
    if (zmq_msg_init_size(&first, tag_offset(&record) + pskv_seal_tag_bytes(&session->sending)))
        return false;
    zmq_msg_init(&second);
    if (!fill(session, &record, message, zmq_msg_data(&first), &second) ||
        !pskv_record_route(session)) {
        zmq_msg_close(&first);
        zmq_msg_close(&second);
        return false;
    }
    if (record.payload_mode != SEPARATE)
        return pskv_socket_send(session->polled, &first, false);
    if (!pskv_socket_send(session->polled, &first, true)) {
        zmq_msg_close(&second);
        return false;
    }
    return pskv_socket_send(session->polled, &second, false);
}

/* The prefix is not yet known to be true, but nothing is read or allocated beyond the frames. */
static bool fits(const pskv_session *session, const prefix *record, zmq_msg_t *frames, size_t count)
{
    if (record->payload_mode > LENT || record->renews > 1 ||
        record->header_bytes > PSKV_MAX_HEADER_BYTES ||
        record->payload_bytes > PSKV_MAX_PAYLOAD_BYTES ||
        zmq_msg_size(&frames[0]) != tag_offset(record) + pskv_seal_tag_bytes(&session->receiving))
        return false;
    if (record->payload_mode == SEPARATE)
        return count == 2 && zmq_msg_size(&frames[1]) == record->payload_bytes;
    if (record->payload_mode == LENT)
        return count == 1 && session->loans;
    return count == 1 && (record->payload_mode == JOINED || session->arena);
}

/* Opens the first frame into `copy`, payload first so that it is aligned, and the second frame in
 * place. Copying also lets go of the batch that ZeroMQ read a small frame into. */
static bool unseal(pskv_session *session, const prefix *record, zmq_msg_t *frames, uint8_t *copy)
{
    pskv_seal *seal = &session->receiving;
    uint8_t *first = zmq_msg_data(&frames[0]);
    const uint8_t *joined = first + PREFIX_BYTES + record->header_bytes;
    size_t size = joined_bytes(record);
    pskv_seal_begin(seal, first, PREFIX_BYTES);
    pskv_seal_pass(seal, copy + size, first + PREFIX_BYTES, record->header_bytes);
    if (!seals_payload(session, record) && record->payload_mode != LENT)
        memcpy(copy, joined, size);
    else if (record->payload_mode != SEPARATE)
        pskv_seal_pass(seal, copy, joined, size);
    else
        pskv_seal_pass(seal, zmq_msg_data(&frames[1]), zmq_msg_data(&frames[1]),
                       record->payload_bytes);
    bool genuine = pskv_seal_finish(seal, first + tag_offset(record));
    if (genuine && record->renews)
        pskv_seal_renew(seal);
    return genuine;
}

/* The buffer that holds the payload, with a reference for the caller; NULL if there is none. */
static pskv_buffer *find_payload(pskv_session *session, const prefix *record, zmq_msg_t *frames,
                                 pskv_buffer *copy)
{
    if (record->payload_mode == JOINED)
        return pskv_buffer_ref(copy);
    if (record->payload_mode == SEPARATE)
        return pskv_heap_adopt(&session->transport->heap, &frames[1]);
    const loan *terms = (const loan *)copy->data;
    pskv_buffer *run =
        record->payload_mode == LENT
            ? pskv_loans_take(session->loans, terms->offset, terms->room, record->payload_bytes)
            : pskv_arena_receive(session->arena, record->block, record->payload_bytes,
                                 record->payload_mode == RETURNED);
    if (run)
        session->transport->counters.shared_bytes += run->size;
    return run;
}

pskv_status pskv_record_open(pskv_session *session, zmq_msg_t *frames, size_t count,
                             pskv_message **message, pskv_error *error)
{
    if (zmq_msg_size(&frames[0]) < PREFIX_BYTES)
        return pskv_fail(error, PSKV_ERR_DATA, "a frame is too short");
    prefix record = read_prefix(zmq_msg_data(&frames[0]));
    if (!fits(session, &record, frames, count))
        return pskv_fail(error, PSKV_ERR_DATA, "a frame disagrees with its own prefix");
    pskv_buffer *copy = pskv_buffer_new(tag_offset(&record) - PREFIX_BYTES);
    if (!copy)
        return pskv_fail(error, PSKV_ERR_MEMORY, "there is no memory for a message");
    bool genuine = unseal(session, &record, frames, copy->data);
    pskv_buffer *payload = genuine ? find_payload(session, &record, frames, copy) : NULL;
    if (!payload) {
        pskv_buffer_unref(copy);
        return pskv_fail(error, PSKV_ERR_DATA, "%s",
                         genuine ? "a frame points at shared memory that it does not hold"
                                 : "a frame was changed or replayed on its way");
    }
    pskv_slice header = {copy, copy->data + copy->size - record.header_bytes, record.header_bytes};
    *message = pskv_message_new(session->peer, header, 1);
    pskv_message_add(*message, (pskv_slice){payload, payload->data, record.payload_bytes});
    return PSKV_OK;
}
