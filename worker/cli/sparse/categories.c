#include "worker/cli/sparse/categories.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/memory.h"
#include "common/text.h"

#define FILTER_BITS ((size_t)2048)
#define MOST_COLUMNS 256
/* Of the test examples, beyond those whose new categories the training data leads one to expect. */
#define REMARKABLE_SHARE 0.5

void pskv_categories_start(pskv_categories *categories, const pskv_reader_info *info)
{
    size_t width = PSKV_MIN(info->width, MOST_COLUMNS);
    *categories = (pskv_categories){width, pskv_memory_new(width + 1, FILTER_BITS / 8),
                                    pskv_memory_new(width + 1, sizeof(double))};
}

void pskv_categories_free(pskv_categories *categories)
{
    free(categories->seen);
    free(categories->strange);
}

/* The index is a hash already. */
static size_t bit_of(const pskv_batch *batch, uint64_t row, size_t column)
{
    return column * FILTER_BITS + batch->indices[row * batch->width + column] % FILTER_BITS;
}

void pskv_categories_learn(pskv_categories *categories, const pskv_batch *batch)
{
    for (uint64_t row = 0; row < batch->count; row++)
        for (size_t column = 0; column < categories->width; column++) {
            size_t bit = bit_of(batch, row, column);
            categories->seen[bit / 8] |= (uint8_t)(1U << bit % 8);
        }
}

pskv_status pskv_categories_share(pskv_categories *categories, pskv_team *team, pskv_error *error)
{
    if (pskv_team_is_catching_up(team)) /* the remarks have been made */
        return PSKV_OK;
    pskv_store *store = team->store;
    size_t size = categories->width * FILTER_BITS / 8;
    pskv_bytes *all = NULL;
    pskv_status status = pskv_allgather(store, categories->seen, size, &all, error);
    for (uint32_t rank = 0; status == PSKV_OK && rank < pskv_num_workers(store); rank++)
        for (size_t i = 0; i < PSKV_MIN(size, all[rank].size); i++)
            categories->seen[i] |= ((const uint8_t *)all[rank].data)[i];
    if (all)
        pskv_bytes_free(all);
    return status;
}

void pskv_categories_check(pskv_categories *categories, const pskv_batch *batch)
{
    for (uint64_t row = 0; row < batch->count; row++)
        for (size_t column = 0; column < categories->width; column++) {
            size_t bit = bit_of(batch, row, column);
            categories->strange[column] += !(categories->seen[bit / 8] >> bit % 8 & 1);
        }
}

/* The share of the training examples that set a new bit. The last of them did so more rarely, so a
 * further sample of the same data has a smaller share of strange categories. */
static double share_of_new(const pskv_categories *categories, size_t column, uint64_t training_rows)
{
    size_t bits = 0;
    for (size_t i = 0; i < FILTER_BITS / 8; i++)
        bits += (size_t)__builtin_popcount(categories->seen[column * FILTER_BITS / 8 + i]);
    return (double)bits / (double)training_rows;
}

pskv_status pskv_categories_report(pskv_categories *categories, pskv_team *team, const char *path,
                                   const pskv_reader_info *info, uint64_t training_rows,
                                   uint64_t rows, pskv_error *error)
{
    pskv_status status = pskv_team_sum(team, categories->strange, categories->width, error);
    if (status != PSKV_OK || !pskv_team_speaks(team))
        return status;
    for (size_t i = 0; i < categories->width; i++) {
        double remarkable = REMARKABLE_SHARE + share_of_new(categories, i, training_rows);
        if (categories->strange[i] < remarkable * (double)rows)
            continue;
        char number[16];
        snprintf(number, sizeof number, "%" PRIu32, info->column_numbers[i]);
        pskv_phrase name = pskv_quote(info->columns ? info->columns[i] : "");
        fprintf(stderr,
                "pskv-worker: note: %s: column %s: at least %.0f of %" PRIu64 " examples have a "
                "category that is not in the training data: is it spelt the same there?\n",
                path, info->columns ? name.text : number, categories->strange[i], rows);
    }
    return PSKV_OK;
}
