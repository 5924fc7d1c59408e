/* The size of chunks, and the limit on keys, which a real job would need gigabytes to reach. */
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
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
        snprintf(node->join.host, sizeof node->join.host, "%u", node->rank < beside ? node->rank : i);
    }
    if (!settings.partitions_per_server)
        settings.partitions_per_server = PSKV_PARTITIONS_PER_SERVER;
    pskv_partitions_init(&c->map, &c->job, &settings);
    pskv_balance_partitions(&c->map);
    for (uint32_t rank = 0; rank < num_servers; rank++)
        c->map.allotments[rank].primary_bytes = UINT64_MAX;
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

UNIT_CASES(UNIT_CASE(the_key_after_the_last_is_refused),
           UNIT_CASE(chunks_suit_the_links_unless_they_are_set))
