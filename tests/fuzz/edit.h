/* Inputs that are changes to sound bytes, for formats in which random ones would get nowhere. */
#pragma once

#include "tests/fuzz/fuzz.h"

enum {
    FUZZ_SET_BYTE,
    FUZZ_WIDEN_NUMBER, /* turns a byte into a msgpack integer of 32 or 64 bits */
    FUZZ_BYTE_EDITS,
    FUZZ_SET_PAYLOAD_BYTE = FUZZ_BYTE_EDITS,
    FUZZ_MESSAGE_EDITS
};

/* Five bytes of the input. */
typedef struct fuzz_edit {
    uint8_t target; /* which message or record */
    unsigned kind, flag;
    size_t place;
    uint8_t value;
} fuzz_edit;

static inline bool fuzz_next_edit(fuzz_input *input, unsigned num_kinds, fuzz_edit *edit)
{
    if (input->size < 5)
        return false;
    const uint8_t *at = fuzz_take(input, 5).data;
    *edit = (fuzz_edit){at[0], at[1] % num_kinds, at[1] >> 7, at[2] | (size_t)at[3] << 8, at[4]};
    return true;
}

/* Replaces `bytes` with a changed copy. Other kinds of edit do nothing. */
static inline void fuzz_edit_bytes(const fuzz_edit *edit, pskv_slice *bytes)
{
    if (edit->kind >= FUZZ_BYTE_EDITS || bytes->size == 0)
        return;
    uint8_t value = edit->value;
    size_t place = edit->place % bytes->size;
    size_t width = edit->kind == FUZZ_SET_BYTE ? 0 : value & 0x80 ? 8 : 4;
    uint64_t number = width ? (UINT64_C(1) << value % (8 * width)) - (value >> 6 & 1) : 0;
    pskv_buffer *changed = pskv_buffer_small(bytes->size + width);
    uint8_t *to = mempcpy(changed->data, bytes->data, place);
    *to++ = width == 0 ? value : width == 8 ? 0xCF : 0xCE;
    while (width-- > 0)
        *to++ = (uint8_t)(number >> 8 * width);
    memcpy(to, bytes->data + place + 1, bytes->size - place - 1);
    pskv_slice_drop(bytes);
    *bytes = pskv_slice_of(changed);
}

/* The message must share its payload with no other. */
static inline void fuzz_edit_message(const fuzz_edit *edit, pskv_message *message)
{
    pskv_slice payload = pskv_message_payload(message);
    if (edit->kind == FUZZ_SET_PAYLOAD_BYTE && payload.size > 0)
        ((uint8_t *)payload.data)[edit->place % payload.size] = edit->value;
    fuzz_edit_bytes(edit, &message->header);
}
