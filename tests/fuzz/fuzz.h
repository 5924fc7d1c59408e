/* What the libFuzzer targets share. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/file.h"
#include "common/base/memory.h"
#include "common/base/message.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* What is left of the input. */
typedef struct fuzz_input {
    const uint8_t *data;
    size_t size;
} fuzz_input;

/* Fewer where the input ends. */
static inline fuzz_input fuzz_take(fuzz_input *input, size_t size)
{
    fuzz_input taken = {input->data, PSKV_MIN(size, input->size)};
    input->data += taken.size;
    input->size -= taken.size;
    return taken;
}

/* 0 where the input has ended. */
static inline uint8_t fuzz_byte(fuzz_input *input)
{
    fuzz_input taken = fuzz_take(input, 1);
    return taken.size ? taken.data[0] : 0;
}

/* Up to the next `mark`, which it skips. */
static inline fuzz_input fuzz_until(fuzz_input *input, const char *mark)
{
    const uint8_t *end = memmem(input->data, input->size, mark, strlen(mark));
    fuzz_input taken = fuzz_take(input, end ? (size_t)(end - input->data) : input->size);
    fuzz_take(input, strlen(mark));
    return taken;
}

static inline fuzz_input fuzz_section(fuzz_input *input)
{
    return fuzz_until(input, "\n--\n");
}

/* In memory of exactly their size, so that a read past the end is seen. */
static inline pskv_message *fuzz_message(uint64_t peer, fuzz_input header, fuzz_input payload)
{
    pskv_buffer *parts[] = {pskv_buffer_copy(header.data, header.size),
                            pskv_buffer_copy(payload.data, payload.size)};
    pskv_message *message = pskv_message_new(peer, pskv_slice_of(parts[0]), 1);
    pskv_message_add(message, pskv_slice_of(parts[1]));
    return message;
}

/* It shares no memory with `message`, which has at most one part. */
static inline pskv_message *fuzz_copy(const pskv_message *message)
{
    pskv_slice payload = pskv_message_payload(message);
    return fuzz_message(message->peer, (fuzz_input){message->header.data, message->header.size},
                        (fuzz_input){payload.data, payload.size});
}

/* A path in the folder that tests/fuzz/run makes for this process. */
static inline pskv_path fuzz_path(const char *name)
{
    const char *folder = getenv("FUZZ_FOLDER");
    PSKV_ASSERT(folder);
    return pskv_path_join(folder, name);
}

static inline void fuzz_write(const char *name, const void *data, size_t size)
{
    FILE *file = fopen(fuzz_path(name).text, "wbe");
    PSKV_ASSERT(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}
