#include "worker/lib/checkpoint/parts.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

#define READ_BYTES ((uint64_t)512 << 10)
#define FETCHED_AT_ONCE 16

typedef struct part {
    pskv_digest digest; /* with no bytes until it is written */
    pskv_call *call;
    pskv_file *file; /* while it is fetched */
    uint64_t offset;
} part;

typedef struct layer_writing {
    pskv_store *store;
    const pskv_path *draft;
    uint32_t layer;
    pskv_checkpoint_op op;
    part *parts;
    pskv_status status; /* after a failure, the calls are finished and no more are made */
    pskv_error *error;
} layer_writing;

static pskv_path path_of(const layer_writing *self, uint32_t partition)
{
    return pskv_path_join(self->draft->text, pskv_part_name(partition, self->layer).text);
}

static void have_servers_write(layer_writing *self)
{
    self->op.verb = PSKV_OP_WRITE;
    for (uint32_t i = 0; i < self->store->num_partitions; i++) {
        pskv_path path = path_of(self, i);
        pskv_buffer *text = pskv_memory_must_have(pskv_buffer_copy(path.text, strlen(path.text)));
        self->parts[i].call =
            pskv_coordinator_start_op(self->store, i, self->op, pskv_slice_of(text));
        pskv_buffer_unref(text);
    }
    for (part *each = self->parts; each < self->parts + self->store->num_partitions; each++) {
        pskv_checkpoint_op result;
        pskv_slice sha256;
        self->status = pskv_coordinator_finish_op(self->store, each->call, self->status, &result,
                                                  &sha256, self->error);
        each->call = NULL;
        if (self->status == PSKV_OK && sha256.size == sizeof each->digest.sha256) {
            each->digest.bytes = result.size;
            memcpy(each->digest.sha256, sha256.data, sha256.size - 1);
        }
        pskv_slice_drop(&sha256);
    }
}

static void ask_for_block(layer_writing *self, uint32_t partition)
{
    pskv_checkpoint_op read = self->op;
    read.verb = PSKV_OP_READ;
    read.offset = self->parts[partition].offset;
    read.size = READ_BYTES;
    if (self->status == PSKV_OK)
        self->parts[partition].call =
            pskv_coordinator_start_op(self->store, partition, read, (pskv_slice){0});
}

/* Drops what a former primary has written or sent of the part. */
static void begin_file(layer_writing *self, uint32_t partition)
{
    part *own = &self->parts[partition];
    pskv_path path = path_of(self, partition);
    pskv_file_finish(own->file, PSKV_ERR_SKIPPED, NULL, NULL);
    *own = (part){0};
    unlink(path.text);
    self->status = pskv_file_create(path.text, &own->file, self->error);
}

/* The next block is on its way while one is written. */
static void take_block(layer_writing *self, uint32_t partition)
{
    part *own = &self->parts[partition];
    pskv_checkpoint_op result;
    pskv_slice block;
    self->status = pskv_coordinator_finish_op(self->store, own->call, self->status, &result, &block,
                                              self->error);
    own->call = NULL;
    if (self->status == PSKV_OK && result.offset == 0)
        begin_file(self, partition);
    own->offset += block.size;
    if (self->status == PSKV_OK && block.size == 0)
        self->status = pskv_fail(self->error, PSKV_ERR_DATA, "a server sent too little of %s",
                                 pskv_part_name(partition, self->layer).text);
    if (own->offset < result.size)
        ask_for_block(self, partition);
    if (self->status == PSKV_OK)
        self->status = pskv_file_write(own->file, block.data, block.size, self->error);
    pskv_slice_drop(&block);
}

static void fetch(layer_writing *self, uint32_t first, uint32_t end)
{
    for (uint32_t i = first; i < end; i++)
        if (self->parts[i].digest.bytes == 0)
            ask_for_block(self, i);
    for (bool any = true; any;) {
        any = false;
        for (uint32_t i = first; i < end; i++) {
            any |= self->parts[i].call != NULL;
            if (self->parts[i].call)
                take_block(self, i);
        }
    }
    for (part *each = self->parts + first; each < self->parts + end; each++)
        self->status = pskv_file_finish(each->file, self->status, &each->digest, self->error);
}

pskv_status pskv_parts_write(pskv_store *store, pskv_manifest_writer *manifest, uint32_t layer,
                             bool is_last, pskv_error *error)
{
    uint32_t count = store->num_partitions;
    uint32_t flags = (layer > 0 ? PSKV_OP_CHANGES : 0) | (is_last ? PSKV_OP_LAST_PART : 0);
    layer_writing self = {store,
                          manifest->draft,
                          layer,
                          {.flags = flags, .id = manifest->chain.id},
                          pskv_memory_new(count, sizeof(part)),
                          .error = error};
    have_servers_write(&self);
    for (uint32_t first = 0; first < count; first += FETCHED_AT_ONCE)
        fetch(&self, first, PSKV_MIN(first + FETCHED_AT_ONCE, count));
    for (uint32_t i = 0; i < count && self.status == PSKV_OK; i++)
        pskv_manifest_add_file(manifest, pskv_part_name(i, layer).text, &self.parts[i].digest);
    free(self.parts);
    return self.status;
}
