/* Dealing partitions to servers, and keys to partitions, in more layouts and at greater sizes than
 * real jobs could try. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "scheduler/keys/registry.h"
#include "tests/unit/support/unit.h"

#define MOST_SERVERS 16

/* A job whose partitions have been dealt. Its servers come after its workers among the nodes. */
typedef struct cluster {
    pskv_node nodes[4 * MOST_SERVERS];
    pskv_job job;
    pskv_partition_map map;
    pskv_registry registry;
} cluster;

/* Each worker has a host of its own, and the first `beside` servers share those. */
static cluster *deal(uint32_t num_workers, uint32_t num_servers, uint32_t beside,
                     pskv_settings settings)
{
    cluster *c = pskv_memory_new(1, sizeof *c);
    c->job = (pskv_job){.workers = c->nodes,
                        .servers = c->nodes + num_workers,
                        .num_workers = num_workers,
                        .num_servers = num_servers,
                        .num_nodes = num_workers + num_servers,
                        .replicas = 1};
    for (uint32_t i = 0; i < c->job.num_nodes; i++) {
        pskv_node *node = &c->nodes[i];
        node->role = i < num_workers ? PSKV_WORKER : PSKV_SERVER;
        node->rank = i < num_workers ? i : i - num_workers;
        snprintf(node->join.host, sizeof node->join.host, "%u",
                 node->rank < beside ? node->rank : i);
    }
    if (!settings.partitions_per_server)
        settings.partitions_per_server = PSKV_PARTITIONS_PER_SERVER;
    pskv_partitions_init(&c->map, &c->job, &settings);
    pskv_balance_partitions(&c->map);
    for (uint32_t rank = 0; rank < num_servers; rank++)
        c->map.rooms[rank].told.primary_bytes = UINT64_MAX;
    c->registry = (pskv_registry){&c->job, &c->map, .chunk_bytes = (uint64_t)settings.chunk_bytes};
    return c;
}

static void dismiss(cluster *c)
{
    pskv_partitions_clear(&c->map);
    free(c);
}

static pskv_key_spec key_of(uint64_t count)
{
    pskv_key_spec spec = {.name = "w",
                          .dtype = PSKV_FLOAT32,
                          .ndim = 1,
                          .shape = {count},
                          .mode = PSKV_MODE_SYNC,
                          .optimizer = PSKV_OPTIMIZER_INIT};
    CU_ASSERT_FATAL(pskv_key_check(&spec, NULL) == PSKV_OK);
    return spec;
}

static void the_key_after_the_last_is_refused(void)
{
    cluster *c = deal(1, 1, 0, (pskv_settings){0});
    pskv_key_spec spec = key_of(1);
    pskv_error error;
    c->registry.num_keys = (1 << 22) - 1;
    CU_ASSERT(pskv_placement_plan(&c->registry, &spec, &error) == PSKV_OK);
    c->registry.num_keys++;
    CU_ASSERT_FATAL(pskv_placement_plan(&c->registry, &spec, &error) == PSKV_ERR_MEMORY);
    ASSERT_CONTAINS(error.message, "at most 2^22 keys");
    dismiss(c);
}

static size_t chunk_kib(uint32_t num_servers, uint64_t slow_rate, int64_t set_bytes)
{
    cluster *c = deal(2, num_servers, 0, (pskv_settings){.chunk_bytes = set_bytes});
    c->job.slow_rate = slow_rate;
    pskv_key_spec spec = key_of(1 << 24);
    CU_ASSERT(pskv_placement_plan(&c->registry, &spec, NULL) == PSKV_OK);
    dismiss(c);
    return spec.chunk_elements * sizeof(float) >> 10;
}

static void chunks_suit_the_links_unless_they_are_set(void)
{
    CU_ASSERT_EQUAL(chunk_kib(8, 0, 0), 1024);
    CU_ASSERT_EQUAL(chunk_kib(16, 0, 0), 512);
    CU_ASSERT_EQUAL(chunk_kib(4, 100000000, 0), 128);
    CU_ASSERT_EQUAL(chunk_kib(4, 1, 0), 32);
    CU_ASSERT_EQUAL(chunk_kib(16, 1, 2 << 20), 2048);
}

/* Adds up the servers of `count` partitions. */
static void count_primaries(const cluster *c, uint32_t first, uint32_t count, uint32_t *counts)
{
    memset(counts, 0, MOST_SERVERS * sizeof *counts);
    for (uint32_t i = first; i < first + count; i++)
        counts[c->map.holdings[i].primary]++;
}

/* In models a step, sent by the busiest host, if the servers hold these amounts. */
static double busiest_link(const cluster *c, uint32_t beside, const double *amounts)
{
    double total = 0, most = beside < c->job.num_workers;
    for (uint32_t rank = 0; rank < c->job.num_servers; rank++)
        total += amounts[rank];
    for (uint32_t rank = 0; rank < c->job.num_servers; rank++) {
        double share = amounts[rank] / total, local = rank < beside;
        most = fmax(most, local * (1 - share) + (c->job.num_workers - local) * share);
    }
    return most;
}

/* By trying a thousand divisions between the two kinds of server. */
static double least_busiest_link(const cluster *c, uint32_t beside)
{
    double least = INFINITY, amounts[MOST_SERVERS];
    for (int part = 0; part <= 1000; part++) {
        for (uint32_t rank = 0; rank < c->job.num_servers; rank++)
            amounts[rank] = 1e-9 + (rank < beside ? part : 1000 - part);
        least = fmin(least, busiest_link(c, beside, amounts));
    }
    return least;
}

static void check_dealing(const cluster *c, uint32_t beside)
{
    const pskv_partition_map *map = &c->map;
    uint32_t counts[MOST_SERVERS], in_period[MOST_SERVERS];
    count_primaries(c, 0, map->num_partitions, counts);
    for (uint32_t rank = 0; rank < c->job.num_servers; rank++)
        CU_ASSERT_EQUAL(counts[rank], PSKV_PARTITIONS_PER_SERVER);
    CU_ASSERT_FATAL(map->num_balanced >= map->period && map->num_balanced % map->period == 0);
    count_primaries(c, 0, map->period, in_period);
    for (uint32_t first = 1; first + map->period <= map->num_balanced; first++) {
        count_primaries(c, first, map->period, counts);
        CU_ASSERT(memcmp(counts, in_period, sizeof counts) == 0);
    }
    double amounts[MOST_SERVERS];
    for (uint32_t rank = 0; rank < c->job.num_servers; rank++)
        amounts[rank] = in_period[rank];
    if (map->is_even)
        CU_ASSERT(map->period == c->job.num_servers && map->num_balanced == map->num_partitions)
    else
        CU_ASSERT(busiest_link(c, beside, amounts) < 1.1 * least_busiest_link(c, beside) + 1e-6)
}

static void servers_have_equal_counts_and_each_period_suits_the_links(void)
{
    for (uint32_t workers = 1; workers <= 16; workers++)
        for (uint32_t servers = 1; servers <= MOST_SERVERS; servers++)
            for (uint32_t beside = 0; beside <= PSKV_MIN(workers, servers); beside++) {
                pskv_settings settings = {.even_placement = (workers + servers + beside) % 7 == 0};
                cluster *c = deal(workers, servers, beside, settings);
                check_dealing(c, beside);
                dismiss(c);
            }
}

/* Adds each chunk's bytes to its server's. False if there is no room. */
static bool place(cluster *c, pskv_key_spec *spec, double *amounts)
{
    uint32_t count = c->map.num_partitions;
    if (pskv_placement_plan(&c->registry, spec, NULL) != PSKV_OK)
        return false;
    pskv_placement_reserve(&c->registry, &(pskv_registered_key){.spec = *spec});
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        uint32_t partition = pskv_key_partition(spec, chunk, count);
        CU_ASSERT_EQUAL(pskv_key_first_chunk(spec, partition, count), chunk % spec->spread);
        amounts[c->map.holdings[partition].primary] +=
            spec->table ? 1 : (double)pskv_key_chunk_bytes(spec, chunk);
    }
    return true;
}

static void keys_of_all_sizes_load_the_servers_by_their_shares(void)
{
    for (uint64_t job = 0; job < 60; job++) {
        uint64_t seed = job;
        uint32_t workers = 1 + job % 6, servers = 1 + (uint32_t)pskv_random_below(&seed, 10);
        uint32_t beside = PSKV_MIN(workers, servers) * (job % 5 != 0), shares[MOST_SERVERS];
        cluster *c = deal(workers, servers, beside, (pskv_settings){0});
        double amounts[MOST_SERVERS] = {0}, table_chunks[MOST_SERVERS] = {0}, total = 0;
        for (int key = 0; key < 400; key++) {
            pskv_key_spec spec =
                key_of(1 + pskv_random_below(&seed, 1 << pskv_random_below(&seed, 24)));
            CU_ASSERT(place(c, &spec, amounts));
            total += (double)spec.count * sizeof(float);
        }
        pskv_key_spec table = key_of(4);
        table.table = true;
        CU_ASSERT(place(c, &table, table_chunks));
        count_primaries(c, 0, c->map.period, shares);
        for (uint32_t rank = 0; rank < servers; rank++) {
            double due = total * shares[rank] / c->map.period;
            CU_ASSERT(fabs(amounts[rank] - due) <= 0.05 * due);
            CU_ASSERT_EQUAL(table_chunks[rank], PSKV_PARTITIONS_PER_SERVER);
        }
        dismiss(c);
    }
}

static void room_comes_before_balance(void)
{
    enum {
        ROOM_BYTES = 64 << 20
    };
    for (uint32_t workers = 2; workers <= 6; workers++)
        for (uint32_t servers = workers + 1; servers <= 2 * workers; servers++)
            for (uint64_t count = 1 << 16; count <= 1 << 22; count *= 8) {
                cluster *c = deal(workers, servers, workers, (pskv_settings){0});
                double amounts[MOST_SERVERS] = {0}, total = 0;
                for (uint32_t rank = 0; rank < servers; rank++)
                    c->map.rooms[rank].told.primary_bytes = ROOM_BYTES;
                for (pskv_key_spec spec = key_of(count); place(c, &spec, amounts);)
                    total += (double)count * sizeof(float);
                for (uint32_t rank = 0; rank < servers; rank++)
                    CU_ASSERT(amounts[rank] <= ROOM_BYTES);
                CU_ASSERT(total > 0.85 * ROOM_BYTES * servers);
                dismiss(c);
            }
}

/* Or a full table of a checkpoint in format 1 would lose rows on the servers that saved it. */
static void tables_that_evict_keep_their_chunks(void)
{
    const uint32_t rows[] = {1, 2047, 2048, 12287, 12288, 1 << 24}, chunks[] = {1, 1, 2, 3, 12, 12};
    cluster *c = deal(2, 3, 0, (pskv_settings){0});
    for (size_t i = 0; i < PSKV_COUNT(rows); i++) {
        pskv_key_spec table = key_of(4);
        table.table = true;
        table.max_bytes = (uint64_t)rows[i] * pskv_key_row_cost(&table);
        CU_ASSERT_EQUAL(pskv_placement_plan(&c->registry, &table, NULL), PSKV_OK);
        CU_ASSERT_EQUAL(table.num_chunks, chunks[i]);
    }
    dismiss(c);
}

static pskv_key_spec table_of(uint64_t rows)
{
    pskv_key_spec table = key_of(16);
    table.table = true;
    table.rows = rows;
    return table;
}

static void a_small_table_has_few_chunks_but_one_on_each_server(void)
{
    cluster *c = deal(2, 3, 0, (pskv_settings){0});
    static const uint64_t rows[] = {1, 200000, 1000000, 100000000, UINT64_MAX, 0};
    static const uint32_t chunks[] = {3, 3, 12, 24, 24, 24};
    for (size_t i = 0; i < PSKV_COUNT(rows); i++) {
        pskv_key_spec table = table_of(rows[i]);
        CU_ASSERT_EQUAL(pskv_placement_plan(&c->registry, &table, NULL), PSKV_OK);
        CU_ASSERT_EQUAL(table.num_chunks, chunks[i]);
        uint32_t on_server[3] = {0};
        for (uint32_t chunk = 0; chunk < table.num_chunks; chunk++)
            on_server[c->map.holdings[pskv_key_partition(&table, chunk, 24)].primary]++;
        CU_ASSERT(on_server[0] == on_server[1] && on_server[1] == on_server[2]);
    }
    dismiss(c);
}

static void small_tables_use_all_partitions(void)
{
    for (uint32_t num_servers = 1; num_servers <= 4; num_servers++) {
        cluster *c = deal(2, num_servers, 0, (pskv_settings){0});
        for (size_t i = 0; i < 80; i++) {
            pskv_registered_key key = {.spec = table_of(100)};
            CU_ASSERT_EQUAL(pskv_placement_plan(&c->registry, &key.spec, NULL), PSKV_OK);
            pskv_placement_reserve(&c->registry, &key);
        }
        for (uint32_t i = 0; i < c->map.num_partitions; i++)
            CU_ASSERT(c->map.holdings[i].table_chunks >= 9 &&
                      c->map.holdings[i].table_chunks <= 11);
        dismiss(c);
    }
}

UNIT_CASES(UNIT_CASE(a_small_table_has_few_chunks_but_one_on_each_server),
           UNIT_CASE(small_tables_use_all_partitions),
           UNIT_CASE(tables_that_evict_keep_their_chunks),
           UNIT_CASE(servers_have_equal_counts_and_each_period_suits_the_links),
           UNIT_CASE(keys_of_all_sizes_load_the_servers_by_their_shares),
           UNIT_CASE(room_comes_before_balance), UNIT_CASE(the_key_after_the_last_is_refused),
           UNIT_CASE(chunks_suit_the_links_unless_they_are_set))
