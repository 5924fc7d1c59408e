/* Copying candidates to a backup. A step has all that is new in some shards, so that each of the
 * backup's shards is always as the primary's once was. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/table/arrays.h"
#include "server/table/candidate_shard.h"

typedef struct group_record {
    uint32_t number;
    candidate_group group;
} group_record;

void pskv_candidates_forget_copy(pskv_candidates *self)
{
    for (size_t i = 0; self->shards && i < PSKV_CANDIDATE_SHARDS; i++)
        pskv_bits_clear(&self->shards[i].copied);
}

static void code_hands(pskv_codec *codec, pskv_candidates *self)
{
    pskv_codec_u64(codec, &self->random);
    pskv_codec_enum(codec, &self->next_swept, PSKV_CANDIDATE_SHARDS - 1);
}

static bool has_changed(const pskv_candidate_shard *shard)
{
    return pskv_bits_count(shard->copied) < shard->num_groups;
}

static candidate_group without_removed_ids(candidate_group group)
{
    for (size_t i = 0; i < GROUP_SLOTS; i++) {
        group.lows[i] &= group.marks[i] ? UINT32_MAX : SHARD_MASK;
        group.highs[i] &= group.marks[i] ? UINT32_MAX : 0;
    }
    return group;
}

/* Returns how many groups it wrote. */
static uint32_t write_shard(pskv_codec *codec, pskv_candidate_shard *shard)
{
    uint32_t num_groups = shard->num_groups;
    uint32_t count = num_groups - (uint32_t)pskv_bits_count(shard->copied);
    pskv_codec_u32(codec, &num_groups);
    pskv_codec_u32(codec, &count);
    pskv_codec_u32(codec, &shard->passes);
    for (group_record record = {0}; record.number < num_groups; record.number++) {
        if (pskv_bits_get(shard->copied, record.number))
            continue;
        pskv_bits_set(&shard->copied, record.number);
        record.group = without_removed_ids(shard->groups[record.number]);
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
static bool resize_shard(pskv_codec *codec, const pskv_candidates *self,
                         pskv_candidate_shard *shard, uint32_t num_groups)
{
    if (num_groups == 0 || num_groups > (codec->input.size - codec->offset) / sizeof(group_record))
        return false;
    pskv_candidate_shard resized = pskv_candidate_shard_new(self, num_groups);
    if (!resized.groups)
        return false;
    pskv_array_free(shard->groups, false);
    *shard = resized;
    return true;
}

/* False unless its ids have counts. */
static bool take_group(const pskv_candidates *self, pskv_candidate_shard *shard,
                       const group_record *record)
{
    candidate_group *group = &shard->groups[record->number];
    bool is_sound = true;
    for (size_t i = 0; i < GROUP_SLOTS; i++) {
        uint32_t mark = record->group.marks[i];
        is_sound &= !mark || mark % (UINT32_C(1) << self->count_bits) > 0;
        shard->count += (mark != 0) - (group->marks[i] != 0);
    }
    *group = record->group;
    return is_sound;
}

static bool read_shard(pskv_codec *codec, const pskv_candidates *self, pskv_candidate_shard *shard)
{
    uint32_t num_groups = 0, count = 0;
    pskv_codec_u32(codec, &num_groups);
    pskv_codec_u32(codec, &count);
    if (num_groups != shard->num_groups && !resize_shard(codec, self, shard, num_groups))
        return false;
    pskv_codec_u32(codec, &shard->passes);
    for (group_record record = {0}; count > 0; count--) {
        pskv_codec_array(codec, &record, sizeof record);
        if (codec->failed || record.number >= num_groups || !take_group(self, shard, &record))
            return false;
    }
    return true;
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
        codec->failed = !read_shard(codec, self, &self->shards[number]);
        self->count += self->shards[number].count;
    }
}
