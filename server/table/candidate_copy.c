/* Copying candidates to a backup. A step has all that is new in some shards, so that each of the
 * backup's shards is always as the primary's once was. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"
#include "server/table/candidate_slots.h"

typedef struct group_record {
    uint32_t number;
    candidate_slot slots[GROUP_SLOTS];
} group_record;

void pskv_candidates_forget_copy(pskv_candidates *self)
{
    for (size_t i = 0; self->shards && i < PSKV_CANDIDATE_SHARDS; i++) {
        free(self->shards[i].copied);
        self->shards[i].copied = NULL;
    }
}

static void code_hands(pskv_codec *codec, pskv_candidates *self)
{
    pskv_codec_u64(codec, &self->random);
    pskv_codec_enum(codec, &self->next_swept, PSKV_CANDIDATE_SHARDS - 1);
}

static bool has_changed(const pskv_candidate_shard *shard)
{
    return shard->slots &&
           (!shard->copied || memchr(shard->copied, false, shard->capacity / GROUP_SLOTS));
}

/* Returns how many groups it wrote. */
static uint32_t write_shard(pskv_codec *codec, pskv_candidate_shard *shard)
{
    uint32_t num_groups = shard->capacity / GROUP_SLOTS, count = 0;
    if (!shard->copied)
        shard->copied = pskv_memory_new(num_groups, 1);
    for (uint32_t group = 0; group < num_groups; group++)
        count += !shard->copied[group];
    pskv_codec_u32(codec, &num_groups);
    pskv_codec_u32(codec, &count);
    for (group_record record = {0}; record.number < num_groups; record.number++) {
        if (shard->copied[record.number])
            continue;
        shard->copied[record.number] = true;
        memcpy(record.slots, shard->slots + (size_t)record.number * GROUP_SLOTS,
               sizeof record.slots);
        pskv_codec_array(codec, &record, sizeof record);
    }
    return count;
}

bool pskv_candidates_write_copy(pskv_codec *codec, pskv_candidates *self, size_t enough_bytes,
                                uint64_t *sent)
{
    code_hands(codec, self);
    size_t start = codec->offset;
    uint32_t left = self->shards ? PSKV_CANDIDATE_SHARDS : 0, *next = &self->next_copied;
    for (; left > 0; left--, *next = (*next + 1) % PSKV_CANDIDATE_SHARDS) {
        if (!has_changed(&self->shards[*next]))
            continue;
        if (codec->offset - start >= enough_bytes)
            break;
        pskv_codec_u32(codec, next);
        *sent += (uint64_t)write_shard(codec, &self->shards[*next]) * GROUP_SLOTS;
    }
    pskv_codec_u32(codec, &(uint32_t){PSKV_CANDIDATE_SHARDS});
    return left > 0;
}

/* A shard whose size has changed comes whole. */
static bool resize_shard(pskv_codec *codec, pskv_candidate_shard *shard, uint32_t num_groups)
{
    if (num_groups == 0 || num_groups > INT32_MAX / GROUP_SLOTS ||
        num_groups > (codec->input.size - codec->offset) / sizeof(group_record))
        return false;
    size_t bytes = (size_t)num_groups * GROUP_SLOTS * sizeof(candidate_slot);
    candidate_slot *slots = pskv_array_new(bytes, sizeof(void *));
    if (!slots)
        return false;
    pskv_array_free(shard->slots, false);
    *shard = (pskv_candidate_shard){memset(slots, 0, bytes), .capacity = num_groups * GROUP_SLOTS};
    return true;
}

static bool read_shard(pskv_codec *codec, pskv_candidate_shard *shard)
{
    uint32_t num_groups = 0, count = 0;
    pskv_codec_u32(codec, &num_groups);
    pskv_codec_u32(codec, &count);
    if (num_groups != shard->capacity / GROUP_SLOTS && !resize_shard(codec, shard, num_groups))
        return false;
    for (group_record record = {0}; count > 0; count--) {
        pskv_codec_array(codec, &record, sizeof record);
        if (codec->failed || record.number >= num_groups)
            return false;
        candidate_slot *slots = shard->slots + (size_t)record.number * GROUP_SLOTS;
        for (size_t i = 0; i < GROUP_SLOTS; i++) {
            shard->count += (record.slots[i].mark != 0) - (slots[i].mark != 0);
            slots[i] = record.slots[i];
        }
    }
    return shard->count < shard->capacity; /* or a search would not end */
}

void pskv_candidates_read_copy(pskv_codec *codec, pskv_candidates *self)
{
    code_hands(codec, self);
    for (uint32_t number = 0; !codec->failed;) {
        pskv_codec_enum(codec, &number, PSKV_CANDIDATE_SHARDS);
        if (number == PSKV_CANDIDATE_SHARDS)
            return;
        if ((codec->failed |= !self->shards))
            return;
        self->count -= self->shards[number].count;
        codec->failed = !read_shard(codec, &self->shards[number]);
        self->count += self->shards[number].count;
    }
}
