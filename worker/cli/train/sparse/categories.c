#include "worker/cli/train/sparse/categories.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "worker/cli/common/reader_flags.h"

enum {
    ALL_SLOTS = 1 << 21, /* of all columns and workers together, since each worker gets them all */
    MOST_SLOTS = 8192,
    LEAST_SLOTS = 64,
    RECENT_SLOTS = 32
};

typedef struct pskv_category {
    uint64_t id, count; /* a count of 0 marks a free slot */
} category;

typedef struct pskv_column_sample {
    uint64_t highest_id; /* the sample is every category up to this */
    uint64_t size;
    /* The categories of the latest training examples. They include the commonest ones, which the
     * sample may miss. */
    uint64_t recent_ids[RECENT_SLOTS];
} column_sample;

/* Counts of test examples, as doubles so that workers can add up theirs. */
typedef struct pskv_column_tally {
    double common; /* examples whose category is among the recent ones */
    double sampled, known;
} column_tally;

void pskv_categories_start(pskv_categories *c, size_t width, uint32_t num_workers)
{
    size_t num_slots = MOST_SLOTS;
    while (num_slots > LEAST_SLOTS && num_slots * width * num_workers > ALL_SLOTS)
        num_slots /= 2;
    *c = (pskv_categories){width, num_slots, pskv_memory_new(width + 1, sizeof(column_sample)),
                           pskv_memory_new(width * num_slots + 1, sizeof(category)),
                           pskv_memory_new(width + 1, sizeof(column_tally))};
    for (size_t i = 0; i < width; i++)
        c->columns[i].highest_id = UINT64_MAX;
}

void pskv_categories_free(pskv_categories *c)
{
    free(c->columns);
    free(c->slots);
    free(c->tallies);
}

static category *slots_of(const pskv_categories *c, size_t column)
{
    return c->slots + column * c->num_slots;
}

/* The slot that has the id, or the free one where it would go. */
static category *find(const pskv_categories *c, size_t column, uint64_t id)
{
    for (uint64_t i = id;; i++) {
        category *slot = &slots_of(c, column)[i & (c->num_slots - 1)];
        if (!slot->count || slot->id == id)
            return slot;
    }
}

static void narrow(pskv_categories *c, size_t column, uint64_t highest_id)
{
    column_sample *sample = &c->columns[column];
    size_t bytes = c->num_slots * sizeof(category);
    category *old = memcpy(pskv_memory_new(1, bytes), slots_of(c, column), bytes);
    memset(slots_of(c, column), 0, bytes);
    sample->highest_id = highest_id;
    sample->size = 0;
    for (const category *slot = old; slot < old + c->num_slots; slot++)
        if (slot->count && slot->id <= highest_id) {
            *find(c, column, slot->id) = *slot;
            sample->size++;
        }
    free(old);
}

static inline void add(pskv_categories *c, size_t column, category more)
{
    column_sample *sample = &c->columns[column];
    if (more.id > sample->highest_id)
        return;
    category *slot = find(c, column, more.id);
    sample->size += !slot->count;
    *slot = (category){more.id, slot->count + more.count};
    while (2 * sample->size > c->num_slots)
        narrow(c, column, sample->highest_id / 2);
}

void pskv_categories_learn(pskv_categories *c, const pskv_batch *batch)
{
    for (size_t column = 0; column < c->width; column++)
        for (uint64_t row = 0; row < batch->count; row++) {
            uint64_t id = batch->indices[row * c->width + column];
            c->columns[column].recent_ids[id % RECENT_SLOTS] = id;
            add(c, column, (category){id, 1});
        }
}

/* Packs, for each column, its highest id and its size in the form of a category, and then its
 * sample. */
static pskv_status pack(const pskv_categories *c, pskv_byte_vector *packed, pskv_error *error)
{
    for (size_t column = 0; column < c->width; column++) {
        const column_sample *sample = &c->columns[column];
        category *to = pskv_byte_vector_extend(packed, (1 + sample->size) * sizeof *to, error);
        if (!to)
            return PSKV_ERR_MEMORY;
        *to++ = (category){sample->highest_id, sample->size};
        for (size_t i = 0; i < c->num_slots; i++)
            if (slots_of(c, column)[i].count)
                *to++ = slots_of(c, column)[i];
    }
    return PSKV_OK;
}

static void merge(pskv_categories *c, pskv_bytes packed)
{
    size_t column = 0, left = 0, next_column = 0;
    for (size_t at = 0; at < packed.size; at += sizeof(category)) {
        category each;
        memcpy(&each, (const char *)packed.data + at, sizeof each);
        if (left) {
            add(c, column, each);
            left--;
            continue;
        }
        column = next_column++;
        left = each.count;
        if (each.id < c->columns[column].highest_id)
            narrow(c, column, each.id);
    }
}

pskv_status pskv_categories_share(pskv_categories *c, pskv_worker_group *group, pskv_error *error)
{
    if (pskv_worker_group_is_catching_up(group)) /* the warnings were printed earlier */
        return PSKV_OK;
    pskv_store *store = group->store;
    pskv_byte_vector packed = {0};
    pskv_bytes *all = NULL;
    pskv_status status = pack(c, &packed, error);
    if (status == PSKV_OK)
        status = pskv_allgather(store, packed.data, packed.size, &all, error);
    for (uint32_t rank = 0; status == PSKV_OK && rank < pskv_num_workers(store); rank++)
        if (rank != pskv_rank(store))
            merge(c, all[rank]);
    pskv_bytes_free(all);
    pskv_byte_vector_free(&packed);
    return status;
}

void pskv_categories_check(pskv_categories *c, const pskv_batch *batch)
{
    for (size_t column = 0; column < c->width; column++)
        for (uint64_t row = 0; row < batch->count; row++) {
            uint64_t id = batch->indices[row * c->width + column];
            column_tally *tally = &c->tallies[column];
            tally->common += c->columns[column].recent_ids[id % RECENT_SLOTS] == id;
            if (id > c->columns[column].highest_id)
                continue;
            tally->sampled++;
            tally->known += find(c, column, id)->count > 0;
        }
}

/* Whether the categories recur in the training data, and yet most test examples have a new one. */
static bool is_remarkable(const pskv_categories *c, size_t column, uint64_t rows)
{
    const column_tally *tally = &c->tallies[column];
    double examples = 0, singles = 0;
    for (size_t i = 0; i < c->num_slots; i++) {
        examples += (double)slots_of(c, column)[i].count;
        singles += slots_of(c, column)[i].count == 1;
    }
    if (!examples || !tally->sampled || 2 * tally->common >= (double)rows)
        return false;
    double expected = 1 - singles / examples, found = tally->known / tally->sampled;
    /* By Hoeffding's bound, chance makes such a gap about once in millions of columns. */
    double least_gap = sqrt(8 * (1 / tally->sampled + 2 / examples));
    /* Ordinary drift, as between two click logs, can halve the share of known categories. */
    return expected >= 0.25 && found < expected / 3 && expected - found > least_gap;
}

pskv_status pskv_categories_report(pskv_categories *c, pskv_worker_group *group, const char *path,
                                   const pskv_reader_info *info, uint64_t rows, pskv_error *error)
{
    pskv_status status = pskv_worker_group_sum(
        group, (double *)c->tallies, c->width * sizeof *c->tallies / sizeof(double), error);
    for (size_t i = 0; status == PSKV_OK && pskv_worker_group_prints(group) && i < c->width; i++)
        if (is_remarkable(c, i, rows))
            fprintf(stderr,
                    "pskv-worker: note: %s: column %s: %.0f of %.0f sampled examples have a "
                    "category that is not in the training data: is it spelt the same there?\n",
                    path, pskv_reader_phrase_column(info, i).text,
                    c->tallies[i].sampled - c->tallies[i].known, c->tallies[i].sampled);
    return status;
}
