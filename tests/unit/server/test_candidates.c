/* Candidates, against an array of counts. */
#include <string.h>

#include "common/base/memory.h"
#include "server/table/candidate_copy.h"
#include "server/table/candidate_shard.h"
#include "server/table/pinned_candidates.h"
#include "tests/unit/support/heap.h"
#include "tests/unit/support/unit.h"

enum {
    IDS = 20000
};

static uint64_t id_of(size_t number)
{
    return number % 2 ? number - 1 : ~((uint64_t)number << 40);
}

static void put(pskv_candidates *all, uint64_t id, uint32_t count, uint64_t now)
{
    CU_ASSERT_FATAL(pskv_candidates_put(all, pskv_candidates_find(all, id, now),
                                        (pskv_saved_candidate){id, .count = count}, now));
}

static void sweep_all(pskv_candidates *all, uint64_t now)
{
    for (int i = 0; i < PSKV_CANDIDATE_SHARDS; i++)
        CU_ASSERT_FATAL(pskv_candidates_sweep(all, now));
}

typedef struct model {
    uint32_t counts[IDS];
    uint64_t named_at[IDS];
} model;

static uint32_t count_in(const model *expected, size_t number, uint64_t ttl, uint64_t now)
{
    return ttl && now - expected->named_at[number] > ttl ? 0 : expected->counts[number];
}

/* Runs of an odd length begin and end inside groups and shards. */
static void compare_export(pskv_candidates *all, const model *expected, uint64_t now)
{
    static pskv_saved_candidate saved[IDS];
    uint64_t ttl = all->spec->ttl, live = 0;
    sweep_all(all, now);
    pskv_budget budget = {0};
    pskv_pinned_candidates pinned;
    pskv_pinned_candidates_init(&pinned, all, &budget, now);
    for (uint64_t at = 0, position = 0, count; at < all->count; at += count) {
        count = PSKV_MIN(63, all->count - at);
        pskv_pinned_candidates_scan(&pinned, UINT64_MAX, &position, count, (uint8_t *)&saved[at]);
    }
    pskv_pinned_candidates_clear(&pinned);
    for (size_t number = 0; number < IDS; number++)
        live += count_in(expected, number, ttl, now) > 0;
    CU_ASSERT_FATAL(live == all->count && live > 1000);
    for (const pskv_saved_candidate *each = saved; each < saved + live; each++) {
        size_t number = each->id < IDS ? each->id + 1 : ~each->id >> 40;
        CU_ASSERT_FATAL(each->count == count_in(expected, number, ttl, now) && each->count > 0);
        CU_ASSERT_FATAL(each->age == (ttl ? now - expected->named_at[number] : 0));
    }
}

/* Returns how many it counted. Those that it leaves must stay as they were. */
static size_t count_some(pskv_candidates *all, model *expected, size_t first, uint64_t now)
{
    uint64_t ids[100], before = all->count, most_new = first % 2 ? 5 : UINT64_MAX;
    uint16_t left[PSKV_COUNT(ids)];
    for (size_t i = 0; i < PSKV_COUNT(ids); i++)
        ids[i] = id_of(first + i);
    size_t num_left = pskv_candidates_count_most(all, ids, PSKV_COUNT(ids), now, most_new, left);
    CU_ASSERT_FATAL(all->count - before <= most_new);
    for (size_t i = 0, passed = 0; i < PSKV_COUNT(ids); i++) {
        if (passed < num_left && left[passed] == i) {
            passed++;
            continue;
        }
        expected->counts[first + i] = count_in(expected, first + i, all->spec->ttl, now) + 1;
        expected->named_at[first + i] = now;
        CU_ASSERT_FATAL(expected->counts[first + i] < all->spec->min_count);
    }
    return PSKV_COUNT(ids) - num_left;
}

/* Time passes so that ids live for about 20 turns, and the low bits of the version wrap. */
static void compare_with_model(uint32_t min_count, uint64_t ttl)
{
    pskv_key_spec spec = {.min_count = min_count, .ttl = ttl, .num_chunks = 1};
    pskv_candidates all;
    pskv_candidates_init(&all, &spec);
    static model expected;
    expected = (model){0};
    uint64_t random = min_count, now = UINT32_MAX - 50, counted = 0;
    for (int turn = 0; turn < 200; turn++, now += ttl / 20 + 1) {
        for (int i = 0; i < 400; i++) {
            size_t number = pskv_random_below(&random, IDS);
            pskv_candidate_place place = pskv_candidates_find(&all, id_of(number), now);
            CU_ASSERT_FATAL(place.count == count_in(&expected, number, ttl, now));
            expected.counts[number] =
                i % 4 ? 1 + (uint32_t)pskv_random_below(&random, min_count - 1) : 0;
            expected.named_at[number] = now;
            if (expected.counts[number])
                put(&all, id_of(number), expected.counts[number], now);
            else
                pskv_candidates_remove(&all, place);
        }
        counted += count_some(&all, &expected, pskv_random_below(&random, IDS - 100), now);
        for (int i = 0; i < PSKV_CANDIDATE_SHARDS / 2; i++)
            CU_ASSERT_FATAL(pskv_candidates_sweep(&all, now));
    }
    CU_ASSERT(counted > 3000);
    compare_export(&all, &expected, now);
    pskv_candidates_clear(&all);
}

static void counts_and_ages_are_exact_up_to_the_limits(void)
{
    static const uint32_t counts[] = {2, 3, 5, 257, 513, PSKV_MAX_MIN_COUNT};
    for (size_t i = 0; i < PSKV_COUNT(counts); i++) {
        compare_with_model(counts[i], 0);
        compare_with_model(counts[i], 20);
        compare_with_model(counts[i], PSKV_MAX_TTL / counts[i]);
    }
}

static void expect_within_charge(const pskv_candidates *all, size_t before)
{
    /* malloc counts the freed pieces that it caches: 7 of each size up to 1 KiB. */
    size_t cached = 7 * 10 * 600;
    CU_ASSERT_FATAL(PSKV_MAX(heap_bytes(), before) - before <=
                    PSKV_CANDIDATES_FIXED_BYTES + cached + all->count * PSKV_CANDIDATE_BYTES);
}

static void each_takes_at_most_16_bytes_as_they_come_and_go(void)
{
    enum {
        MANY = 300000
    };
    pskv_key_spec spec = {.min_count = 3, .ttl = MANY, .num_chunks = 1};
    size_t before = heap_bytes();
    pskv_candidates all;
    pskv_candidates_init(&all, &spec);
    for (uint64_t id = 0; id < MANY; id++) {
        put(&all, id, 1, id);
        if (id % 1009 == 0)
            expect_within_charge(&all, before);
    }
    for (uint64_t id = 0; id < MANY; id += 2) {
        pskv_candidates_remove(&all, pskv_candidates_find(&all, id, MANY));
        if (id % 1009 == 0)
            expect_within_charge(&all, before);
    }
    for (uint64_t now = MANY; all.count > 0; now += MANY / 10) {
        sweep_all(&all, now);
        expect_within_charge(&all, before);
    }
    pskv_candidates_clear(&all);
}

static void eviction_mostly_spares_those_that_are_nearly_admitted(void)
{
    pskv_key_spec spec = {.min_count = 3, .num_chunks = 1};
    pskv_candidates all;
    pskv_candidates_init(&all, &spec);
    for (uint64_t id = 0; id < IDS; id++)
        put(&all, id, id % 10 ? 1 : 2, 0);
    for (size_t i = 0; i < IDS / 2; i++)
        pskv_candidates_evict(&all, 0);
    size_t kept = 0;
    for (uint64_t id = 0; id < IDS; id += 10)
        kept += pskv_candidates_find(&all, id, 0).count == 2;
    CU_ASSERT(all.count == IDS / 2 && kept > IDS / 10 * 98 / 100);
    pskv_candidates_clear(&all);
}

/* Brings the copy up to date, and returns whether what it sent has these bytes. */
static bool copy_sends(pskv_candidates *from, pskv_candidates *to, uint32_t word)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    pskv_budget budget = {0};
    pskv_pinned_candidates pinned;
    pskv_pinned_candidates_init(&pinned, from, &budget, 0);
    pskv_candidates_begin_copy(&pinned);
    CU_ASSERT_FATAL(!pskv_candidates_write_copy(&codec, &pinned, SIZE_MAX));
    pskv_pinned_candidates_clear(&pinned);
    pskv_slice step = pskv_codec_output(&codec);
    bool has_word = memmem(step.data, step.size, &word, sizeof word);
    pskv_codec_read(&codec, step);
    pskv_candidates_read_copy(&codec, to);
    CU_ASSERT_FATAL(pskv_codec_done(&codec));
    pskv_slice_drop(&step);
    return has_word;
}

/* Each shard changes little between two steps of the copy, and its groups overflow. */
static void a_copy_has_every_id_and_none_that_was_removed(void)
{
    pskv_key_spec spec = {.min_count = 3, .ttl = 200, .num_chunks = 1};
    pskv_candidates all, copy;
    pskv_candidates_init(&all, &spec);
    pskv_candidates_init(&copy, &spec);
    const uint64_t each_turn = 50, removed = UINT64_C(0xabcdef12) << 32;
    for (uint64_t now = 0; now < 400; now++) {
        put(&all, removed, 1, now);
        for (uint64_t id = now * each_turn; id < (now + 1) * each_turn; id++)
            put(&all, id, 1, now);
        pskv_candidates_remove(&all, pskv_candidates_find(&all, removed, now));
        CU_ASSERT_FATAL(pskv_candidates_sweep(&all, now));
        CU_ASSERT_FATAL(!copy_sends(&all, &copy, removed >> 32) && copy.count == all.count);
        for (uint64_t id = now * each_turn; id < (now + 1) * each_turn; id++)
            CU_ASSERT_FATAL(pskv_candidates_find(&copy, id, now).count == 1);
        for (size_t i = 0; i < PSKV_CANDIDATE_SHARDS; i++)
            CU_ASSERT_FATAL(copy.shards[i].passes == all.shards[i].passes);
    }
    put(&all, removed, 1, 400);
    CU_ASSERT(copy_sends(&all, &copy, removed >> 32));
    pskv_candidates_clear(&all);
    pskv_candidates_clear(&copy);
}

UNIT_CASES(UNIT_CASE(counts_and_ages_are_exact_up_to_the_limits),
           UNIT_CASE(each_takes_at_most_16_bytes_as_they_come_and_go),
           UNIT_CASE(eviction_mostly_spares_those_that_are_nearly_admitted),
           UNIT_CASE(a_copy_has_every_id_and_none_that_was_removed))
