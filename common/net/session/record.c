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
    /* For these, a pskv_loan follows the header. */
    REPLY, /* in a reply buffer of the receiver's: at that address, or that offset into a run */
    LENT   /* in the sender's region */
} payload_mode;

enum {
    HAS_ROOM = 1,
    SHARES_HEADER = 2
};

static void write_prefix(const pskv_net_record *record, uint8_t *to)
{
    to[0] = record->type;
    to[1] = record->payload_mode;
    to[2] = record->renews;
    to[3] = (record->has_room ? HAS_ROOM : 0) | (record->shares_header ? SHARES_HEADER : 0);
    pskv_put_u32(to + 4, record->header_bytes);
    pskv_put_u32(to + 8, record->payload_bytes);
    pskv_put_u32(to + 12, record->block);
}

static pskv_net_record read_prefix(const uint8_t *from)
{
    return (pskv_net_record){.type = from[0],
                             .payload_mode = from[1],
                             .renews = from[2],
                             .has_room = from[3] & HAS_ROOM,
                             .shares_header = from[3] & SHARES_HEADER,
                             .header_bytes = pskv_get_u32(from + 4),
                             .payload_bytes = pskv_get_u32(from + 8),
                             .block = pskv_get_u32(from + 12)};
}

/* What follows the header in the first frame. */
static size_t joined_bytes(const pskv_net_record *record)
{
    if (record->payload_mode >= REPLY)
        return sizeof(pskv_loan);
    return record->payload_mode == JOINED ? record->payload_bytes : 0;
}

/* Where the tag starts in the first frame. */
static size_t tag_offset(const pskv_net_record *record)
{
    return PREFIX_BYTES + (size_t)record->header_bytes + joined_bytes(record);
}

static bool seals_payload(const pskv_session *session, const pskv_net_record *record)
{
    return session->info.encrypted && record->type == PSKV_FRAME_DATA &&
           record->payload_mode < SHARED;
}

bool pskv_record_route(pskv_session *session)
{
    return pskv_session_is_dialled(session) ||
           pskv_socket_send_copy(session->polled, session->route, session->route_size, true);
}

/* `seal` is NULL for a payload that is not sealed. */
static void gather(const pskv_transport *transport, pskv_seal *seal, const pskv_message *message,
                   uint8_t *to)
{
    for (size_t i = 0; i < message->num_parts; i++) {
        const pskv_slice *part = &message->parts[i];
        if (i + 2 < message->num_parts)
            pskv_memory_prefetch(part[2].data, PSKV_MIN(part[2].size, PREFETCH_BYTES));
        if (seal)
            pskv_seal_pass(seal, to, part->data, part->size);
        else
            pskv_kernels_copy(transport->kernels, to, part->data, part->size);
        to += part->size;
    }
}

static bool lend(const pskv_session *session, const pskv_message *message, pskv_loan *terms)
{
    pskv_region *region = session->transport->config.region;
    size_t size = message->payload_bytes;
    if (!session->lends || !message->lendable ||
        !pskv_region_lend(region, message->parts[0].data, size, &terms->offset))
        return false;
    if (message->reply && pskv_region_lend(region, message->reply, size, &terms->reply_offset))
        terms->reply_address = (uintptr_t)message->reply;
    return true;
}

/* Whether the payload lies in a reply buffer that the peer can see. */
static bool is_reply(const pskv_session *session, const pskv_message *message,
                     pskv_net_record *record)
{
    if (message->num_parts != 1)
        return false;
    record->place.reply_address = session->loans ? pskv_loans_reply_address(message->parts[0]) : 0;
    return record->place.reply_address || pskv_arena_reply(session->arena, message->parts[0],
                                                           &record->block, &record->place.offset);
}

/* Moves the payload to shared memory, if it can go there. */
static void share(pskv_session *session, const pskv_message *message, pskv_net_record *record)
{
    if (lend(session, message, &record->place)) {
        record->payload_mode = LENT;
    } else if (is_reply(session, message, record)) {
        record->payload_mode = REPLY;
    } else {
        uint8_t *room = pskv_arena_claim(session->arena, message->payload_bytes, &record->block);
        if (!room)
            return;
        record->payload_mode = SHARED;
        gather(session->transport, NULL, message, room);
    }
    session->transport->counters.shared_bytes += message->payload_bytes;
}

/* The ids that a worker pulls make a header large. */
static void share_header(pskv_session *session, pskv_slice header, pskv_net_record *record)
{
    uint8_t *run = pskv_arena_claim(session->arena, header.size, &record->shared_header.block);
    if (!run)
        return;
    memcpy(run, header.data, header.size);
    session->transport->counters.shared_bytes += header.size;
    record->shares_header = true;
    record->shared_header.size = (uint32_t)header.size;
    record->header_bytes = sizeof record->shared_header;
}

pskv_net_record pskv_record_plan(pskv_session *session, pskv_frame_type type,
                                 const pskv_message *message)
{
    PSKV_ASSERT(message->header.size <= PSKV_MAX_HEADER_BYTES);
    PSKV_ASSERT(message->payload_bytes <= PSKV_MAX_PAYLOAD_BYTES);
    size_t size = message->payload_bytes;
    pskv_net_record record = {.type = type,
                              .payload_mode = size <= MAX_JOINED_BYTES ? JOINED : SEPARATE,
                              .renews = session->sending.worn_bytes >=
                                        session->transport->config.key_life_bytes,
                              .header_bytes = (uint32_t)message->header.size,
                              .payload_bytes = (uint32_t)size};
    if (session->arena && type == PSKV_FRAME_DATA && size >= MIN_SHARED_BYTES)
        share(session, message, &record);
    if (session->arena && type == PSKV_FRAME_DATA && message->header.size >= MIN_SHARED_BYTES)
        share_header(session, message->header, &record);
    if (message->room && session->lends) {
        record.room.size = message->room->size;
        record.has_room = pskv_region_lend(session->transport->config.region, message->room->data,
                                           record.room.size, &record.room.offset);
        record.header_bytes += record.has_room * sizeof record.room;
    }
    record.seals_payload = seals_payload(session, &record);
    return record;
}

static void release_sent(void *data, void *buffer)
{
    (void)data;
    pskv_buffer_unref(buffer);
}

/* A payload that needs no sealing or joining is lent to ZeroMQ as it is. */
static bool make_second_frame(pskv_transport *transport, pskv_seal *seal,
                              const pskv_message *message, zmq_msg_t *frame)
{
    pskv_slice payload;
    if (message->num_parts == 1 && message->parts[0].owner && !seal) {
        payload = pskv_slice_ref(message->parts[0]);
    } else {
        pskv_buffer *buffer = pskv_heap_borrow(&transport->heap, message->payload_bytes);
        if (!buffer)
            return false;
        gather(transport, seal, message, buffer->data);
        payload = pskv_slice_of(buffer);
    }
    bool made = zmq_msg_init_data(frame, (void *)payload.data, payload.size, release_sent,
                                  payload.owner) == 0;
    /* ZeroMQ gets a reference of its own. Dropping this one orders our writes before the buffer's
     * next use in a way that ThreadSanitizer sees, unlike ZeroMQ's queues. */
    if (made)
        pskv_buffer_ref(payload.owner);
    else
        zmq_msg_init(frame);
    pskv_slice_drop(&payload);
    return made;
}

bool pskv_record_seal(const pskv_net_record *record, pskv_transport *transport, pskv_seal *seal,
                      const pskv_message *message, zmq_msg_t frames[2])
{
    zmq_msg_init(&frames[1]);
    if (zmq_msg_init_size(&frames[0], tag_offset(record) + pskv_seal_tag_bytes(seal))) {
        zmq_msg_init(&frames[0]);
        return false;
    }
    uint8_t *first = zmq_msg_data(&frames[0]),
            *joined = first + PREFIX_BYTES + record->header_bytes;
    pskv_seal *payload_seal = record->seals_payload ? seal : NULL;
    write_prefix(record, first);
    pskv_seal_begin(seal, first, PREFIX_BYTES);
    if (record->shares_header)
        pskv_seal_pass(seal, first + PREFIX_BYTES, (const uint8_t *)&record->shared_header,
                       sizeof record->shared_header);
    else
        pskv_seal_pass(seal, first + PREFIX_BYTES, message->header.data, message->header.size);
    if (record->has_room)
        pskv_seal_pass(seal, joined - sizeof record->room, (const uint8_t *)&record->room,
                       sizeof record->room);
    if (record->payload_mode == JOINED)
        gather(transport, payload_seal, message, joined);
    if (record->payload_mode >= REPLY)
        pskv_seal_pass(seal, joined, (const uint8_t *)&record->place, sizeof(pskv_loan));
    if (record->payload_mode == SEPARATE &&
        !make_second_frame(transport, payload_seal, message, &frames[1]))
        return false;
    bool sealed = pskv_seal_finish(seal, first + tag_offset(record));
    if (record->renews)
        pskv_seal_renew(seal);
    return sealed;
}

bool pskv_record_write(const pskv_net_record *record, pskv_session *session, zmq_msg_t frames[2])
{
    bool separate = record->payload_mode == SEPARATE;
    return pskv_record_route(session) && pskv_socket_send(session->polled, &frames[0], separate) &&
           (!separate || pskv_socket_send(session->polled, &frames[1], false));
}

bool pskv_record_send(const pskv_net_record *record, pskv_session *session,
                      const pskv_message *message)
{
    zmq_msg_t frames[2];
    bool sent = pskv_record_seal(record, session->transport, &session->sending, message, frames) &&
                pskv_record_write(record, session, frames);
    zmq_msg_close(&frames[0]);
    zmq_msg_close(&frames[1]);
    return sent;
}

/* The prefix is not yet known to be true, but nothing is read or allocated beyond the frames. */
static bool fits(const pskv_session *session, const pskv_net_record *record, zmq_msg_t *frames,
                 size_t count)
{
    if (record->payload_mode > LENT || record->renews > 1 ||
        record->header_bytes > PSKV_MAX_HEADER_BYTES ||
        record->payload_bytes > PSKV_MAX_PAYLOAD_BYTES ||
        zmq_msg_size(&frames[0]) != tag_offset(record) + pskv_seal_tag_bytes(&session->receiving))
        return false;
    size_t room_bytes = record->has_room * sizeof record->room;
    if (((const uint8_t *)zmq_msg_data(&frames[0]))[3] > (HAS_ROOM | SHARES_HEADER) ||
        (record->has_room && (!session->loans || record->header_bytes < room_bytes)) ||
        (record->shares_header &&
         (!session->arena || record->header_bytes != sizeof record->shared_header + room_bytes)))
        return false;
    if (record->payload_mode == SEPARATE)
        return count == 2 && zmq_msg_size(&frames[1]) == record->payload_bytes;
    if (record->payload_mode == LENT)
        return count == 1 && session->loans;
    return count == 1 && (record->payload_mode == JOINED || session->arena);
}

pskv_status pskv_record_parse(const pskv_session *session, zmq_msg_t *frames, size_t count,
                              pskv_net_record *record, pskv_error *error)
{
    if (zmq_msg_size(&frames[0]) < PREFIX_BYTES)
        return pskv_fail(error, PSKV_ERR_DATA, "a frame is too short");
    *record = read_prefix(zmq_msg_data(&frames[0]));
    if (!fits(session, record, frames, count))
        return pskv_fail(error, PSKV_ERR_DATA, "a frame disagrees with its own prefix");
    record->seals_payload = seals_payload(session, record);
    record->copy = pskv_buffer_new(tag_offset(record) - PREFIX_BYTES);
    return record->copy ? PSKV_OK
                        : pskv_fail(error, PSKV_ERR_MEMORY, "there is no memory for a message");
}

/* The first frame is opened into the copy, payload first so that it is aligned, and the second
 * frame in place. Copying also lets go of the batch that ZeroMQ read a small frame into. */
void pskv_record_unseal(pskv_net_record *record, pskv_seal *seal, zmq_msg_t *frames)
{
    uint8_t *first = zmq_msg_data(&frames[0]), *copy = record->copy->data;
    const uint8_t *joined = first + PREFIX_BYTES + record->header_bytes;
    size_t size = joined_bytes(record);
    pskv_seal_begin(seal, first, PREFIX_BYTES);
    pskv_seal_pass(seal, copy + size, first + PREFIX_BYTES, record->header_bytes);
    if (!record->seals_payload && record->payload_mode < REPLY)
        memcpy(copy, joined, size);
    else if (record->payload_mode != SEPARATE)
        pskv_seal_pass(seal, copy, joined, size);
    else
        pskv_seal_pass(seal, zmq_msg_data(&frames[1]), zmq_msg_data(&frames[1]),
                       record->payload_bytes);
    record->genuine = pskv_seal_finish(seal, first + tag_offset(record));
    if (record->genuine && record->renews)
        pskv_seal_renew(seal);
}

/* The buffer that holds the payload, with a reference for the caller; NULL if there is none. */
static pskv_buffer *find_payload(pskv_session *session, const pskv_net_record *record,
                                 zmq_msg_t *frames)
{
    if (record->payload_mode == JOINED) {
        record->copy->reply = record->copy->data;
        return pskv_buffer_ref(record->copy);
    }
    if (record->payload_mode == SEPARATE)
        return pskv_heap_adopt(&session->transport->heap, &frames[1]);
    pskv_loan place =
        record->payload_mode == SHARED ? (pskv_loan){0} : *(const pskv_loan *)record->copy->data;
    size_t size = record->payload_bytes;
    pskv_buffer *run = NULL;
    if (record->payload_mode == LENT)
        run = pskv_loans_take(session->loans, &place, size);
    else if (!place.reply_address)
        run = pskv_arena_receive(session->arena, record->block, place.offset, size,
                                 record->payload_mode == REPLY);
    else if (session->lends)
        run = pskv_region_view(session->transport->config.region, place.reply_address, size);
    if (run)
        session->transport->counters.shared_bytes += run->size;
    return run;
}

/* The message's header, with a reference for the caller, or with no owner if there is none. One in
 * shared memory is copied, so that it cannot change once it has been checked. */
static pskv_slice find_header(const pskv_session *session, pskv_net_record *record)
{
    pskv_buffer *copy = record->copy;
    pskv_slice header = {copy, copy->data + copy->size - record->header_bytes,
                         record->header_bytes - record->has_room * sizeof record->room};
    if (record->has_room)
        memcpy(&record->room, header.data + header.size, sizeof record->room);
    if (!record->shares_header)
        return pskv_slice_ref(header);
    memcpy(&record->shared_header, header.data, sizeof record->shared_header);
    uint32_t block = record->shared_header.block, size = record->shared_header.size;
    pskv_buffer *run = size <= PSKV_MAX_HEADER_BYTES
                           ? pskv_arena_receive(session->arena, block, 0, size, false)
                           : NULL;
    copy = run ? pskv_buffer_copy(run->data, size) : NULL;
    pskv_buffer_unref(run);
    session->transport->counters.shared_bytes += copy ? size : 0;
    return copy ? pskv_slice_of(copy) : (pskv_slice){0};
}

pskv_status pskv_record_finish(pskv_net_record *record, pskv_session *session, zmq_msg_t *frames,
                               pskv_message **message, pskv_error *error)
{
    pskv_slice header = record->genuine ? find_header(session, record) : (pskv_slice){0};
    pskv_buffer *payload = header.owner ? find_payload(session, record, frames) : NULL;
    pskv_buffer_unref(record->copy);
    record->copy = NULL;
    if (!payload) {
        pskv_slice_drop(&header);
        return pskv_fail(error, PSKV_ERR_DATA, "%s",
                         record->genuine ? "a frame points at shared memory that it does not hold"
                                         : "a frame was changed or replayed on its way");
    }
    *message = pskv_message_new(session->peer, header, 1);
    if (record->has_room) /* if that cannot be mapped, the answers go as they otherwise would */
        (*message)->room = pskv_loans_take(
            session->loans, &(pskv_loan){.offset = record->room.offset}, record->room.size);
    pskv_message_add(*message, (pskv_slice){payload, payload->data, record->payload_bytes});
    return PSKV_OK;
}

pskv_status pskv_record_open(pskv_session *session, zmq_msg_t *frames, size_t count,
                             pskv_message **message, pskv_error *error)
{
    pskv_net_record record = {0};
    pskv_status status = pskv_record_parse(session, frames, count, &record, error);
    if (status != PSKV_OK)
        return status;
    pskv_record_unseal(&record, &session->receiving, frames);
    return pskv_record_finish(&record, session, frames, message, error);
}
