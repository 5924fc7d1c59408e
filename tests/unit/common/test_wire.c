#include <stdlib.h>

#include "common/wire/channel.h"
#include "tests/unit/support/unit.h"

static bool decodes(const void *bytes, size_t size)
{
    pskv_message *message = pskv_message_new(0, pskv_slice_of(pskv_buffer_copy(bytes, size)), 0);
    pskv_control control;
    bool decoded = pskv_control_decode(message, &control);
    if (decoded)
        pskv_control_clear(&control);
    pskv_message_free(message);
    return decoded;
}

static void a_header_is_the_documented_bytes(void)
{
    static const uint8_t expected[] = {PSKV_KEY_FIND, 0xCC, 200, 3, 5, 4, 0xA2, 'w', '1'};
    pskv_control find = {PSKV_KEY_FIND, 200, 3, .query = 5, .first_query = 4, .spec.name = "w1"};
    pskv_message *message = pskv_control_encode(&find, 0);
    CU_ASSERT_FATAL(message->header.size == sizeof expected);
    CU_ASSERT(memcmp(message->header.data, expected, sizeof expected) == 0);
    pskv_message_free(message);
}

static void refuses_short_long_and_greedy_headers(void)
{
    uint8_t bytes[] = {PSKV_KEY_FIND, 1, 0, 5, 5, 0xA2, 'w', '1', 0};
    for (size_t size = 0; size <= sizeof bytes; size++)
        CU_ASSERT_EQUAL(decodes(bytes, size), size == sizeof bytes - 1);
    bytes[7] = '\0';
    CU_ASSERT_FALSE(decodes(bytes, sizeof bytes - 1));
    CU_ASSERT_FALSE(decodes("\xDD\xFF\xFF\xFF\xFF", 5)); /* an array of 2^32 items */
    uint8_t name_as_long[] = {PSKV_KEY_FIND, 1, 0, 5, 5, 0xDB, 0xFF, 0xFF, 0xFF, 0xFF};
    CU_ASSERT_FALSE(decodes(name_as_long, sizeof name_as_long));
    CU_ASSERT_FALSE(decodes("\x7F\x01\x00", 3));                /* no such type */
    CU_ASSERT_FALSE(decodes((uint8_t[]){PSKV_READY, 0, 0}, 3)); /* without a number */
}

/* Hands over the next message, unless it is to be lost. Returns the probe that took effect, or 0.
 */
static uint64_t carry(pskv_messages *outbox, pskv_channel *to, bool lost)
{
    pskv_message *message = pskv_messages_pop(outbox);
    pskv_control control;
    bool taken =
        !lost && pskv_control_decode(message, &control) && pskv_channel_accept(to, &control);
    pskv_message_free(message);
    return taken ? control.probe : 0;
}

static void a_channel_delivers_once_in_order_and_forgets(void)
{
    pskv_messages outbox = STAILQ_HEAD_INITIALIZER(outbox);
    pskv_channel sender, receiver;
    pskv_channel_init(&sender, &outbox);
    pskv_channel_init(&receiver, &outbox);
    sender.peer = receiver.peer = 1;
    for (uint64_t probe = 1; probe <= 3; probe++)
        pskv_channel_send(&sender, &(pskv_control){PSKV_PROBE, .probe = probe});
    CU_ASSERT_EQUAL(carry(&outbox, &receiver, false), 1);
    carry(&outbox, &receiver, true);
    CU_ASSERT_EQUAL(carry(&outbox, &receiver, false), 0);
    pskv_channel_resend(&sender);
    CU_ASSERT_EQUAL(carry(&outbox, &receiver, false), 0);
    CU_ASSERT_EQUAL(carry(&outbox, &receiver, false), 2);
    CU_ASSERT_EQUAL(carry(&outbox, &receiver, false), 3);
    pskv_channel_send(&receiver, &(pskv_control){.type = PSKV_BEAT});
    carry(&outbox, &sender, false);
    CU_ASSERT(STAILQ_EMPTY(&sender.unacknowledged));
}

UNIT_CASES(UNIT_CASE(a_header_is_the_documented_bytes),
           UNIT_CASE(refuses_short_long_and_greedy_headers),
           UNIT_CASE(a_channel_delivers_once_in_order_and_forgets))
