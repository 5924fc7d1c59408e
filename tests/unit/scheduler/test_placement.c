/* The size of chunks, and the limit on keys, which a real job would need gigabytes to reach. */
#include <string.h>

#include "scheduler/keys/registry.h"
#include "tests/unit/support/unit.h"

static void the_key_after_the_last_is_refused(void)
{
    pskv_node server = {.join.memory_bytes = UINT64_MAX};
    pskv_holding holding = {0};
    pskv_job job = {.servers = &server, .num_servers = 1};
    pskv_partition_map map = {&job, .num_partitions = 1, .holdings = &holding};
    pskv_registry registry = {&job, &map, .chunk_bytes = 1024};
    pskv_key_spec spec = {.name = "w",
                          .dtype = PSKV_FLOAT32,
                          .mode = PSKV_MODE_SYNC,
                          .optimizer = PSKV_OPTIMIZER_INIT};
    pskv_error error;
    CU_ASSERT_FATAL(pskv_key_check(&spec, &error) == PSKV_OK);
    registry.num_keys = (1 << 22) - 1;
    CU_ASSERT(pskv_placement_plan(&registry, &spec, &error) == PSKV_OK);
    registry.num_keys++;
    CU_ASSERT_FATAL(pskv_placement_plan(&registry, &spec, &error) == PSKV_ERR_MEMORY);
    CU_ASSERT(strstr(error.message, "at most 2^22 keys") != NULL);
}

/* Every other server is beside a worker, and has the share `beside`. */
static size_t chunk_kib(uint32_t num_servers, uint64_t slow_rate, uint64_t set_bytes, double beside)
{
    pskv_node servers[16];
    pskv_holding holdings[16];
    for (uint32_t i = 0; i < num_servers; i++) {
        servers[i] = (pskv_node){.join.memory_bytes = UINT64_MAX, .beside_worker = i % 2};
        holdings[i] = (pskv_holding){.primary = i};
    }
    pskv_job job = {.servers = servers, .num_servers = num_servers, .slow_rate = slow_rate};
    pskv_partition_map map = {&job, num_servers, holdings, {.beside = beside, .apart = 1}};
    pskv_registry registry = {&job, &map, .chunk_bytes = set_bytes};
    pskv_key_spec spec = {.name = "w",
                          .dtype = PSKV_FLOAT32,
                          .ndim = 1,
                          .shape = {1 << 24},
                          .mode = PSKV_MODE_SYNC,
                          .optimizer = PSKV_OPTIMIZER_INIT};
    CU_ASSERT(pskv_key_check(&spec, NULL) == PSKV_OK &&
              pskv_placement_plan(&registry, &spec, NULL) == PSKV_OK);
    return spec.chunk_elements * sizeof(float) >> 10;
}

static void chunks_suit_the_links_unless_they_are_set(void)
{
    CU_ASSERT_EQUAL(chunk_kib(8, 0, 0, 1), 1024);
    CU_ASSERT_EQUAL(chunk_kib(16, 0, 0, 1), 512);
    CU_ASSERT_EQUAL(chunk_kib(4, 100000000, 0, 1), 128);
    CU_ASSERT_EQUAL(chunk_kib(4, 1, 0, 1), 32);
    CU_ASSERT_EQUAL(chunk_kib(16, 1, 2 << 20, 1), 2048);
    CU_ASSERT_EQUAL(chunk_kib(4, 100000000, 0, 0), 256);
    CU_ASSERT_EQUAL(chunk_kib(4, 0, 0, 0), 1024);
    CU_ASSERT_EQUAL(chunk_kib(4, 100000000, 64 << 10, 0), 64);
}

UNIT_CASES(UNIT_CASE(the_key_after_the_last_is_refused),
           UNIT_CASE(chunks_suit_the_links_unless_they_are_set))
