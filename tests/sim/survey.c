#include "tests/sim/survey.h"

#include <string.h>

#include "common/base/error.h"
#include "tests/sim/actor.h"

pskv_call *sim_scan_ask(sim_scan *scan, pskv_client *client, uint32_t most_rows)
{
    scan->cursor.count = most_rows;
    return pskv_client_read_chunks(client, SIM_TABLE, PSKV_COMMAND_SCAN, scan->chunk, 1,
                                   &scan->cursor, sizeof scan->cursor);
}

bool sim_scan_take(sim_scan *scan, const sim_life *life, const pskv_client *client,
                   const pskv_call *call, sim_window window)
{
    const pskv_key_spec *spec = pskv_client_spec(client, SIM_TABLE);
    uint32_t restored_in;
    pskv_slice answer = pskv_call_chunk_answer(call, scan->chunk, &restored_in);
    if (scan->restored_in && scan->restored_in != restored_in + 1) {
        *scan = (sim_scan){0};
        return false;
    }
    scan->began = scan->restored_in ? scan->began : window.first;
    scan->restored_in = restored_in + 1;
    pskv_scan_cursor next;
    PSKV_ASSERT(answer.size >= sizeof next);
    memcpy(&next, answer.data, sizeof next);
    size_t row_bytes = pskv_key_row_bytes(spec);
    PSKV_ASSERT(next.count <= scan->cursor.count &&
                answer.size == sizeof next + next.count * (sizeof next.id + row_bytes));
    const uint8_t *ids = answer.data + sizeof next, *rows = ids + next.count * sizeof next.id;
    for (size_t i = 0; i < next.count; i++)
        sim_sighting_add(&scan->sighting, life, pskv_id_at(ids, PSKV_ARRAY_OF_IDS, i),
                         rows + i * row_bytes);
    scan->cursor = next.order < PSKV_SCAN_END ? next : (pskv_scan_cursor){0};
    scan->chunk += next.order >= PSKV_SCAN_END;
    if (scan->chunk < spec->num_chunks)
        return false;
    life->script->facts->scans++;
    life->script->facts->long_scans += scan->began + SIM_PHASES <= window.first;
    window.first = scan->began;
    sim_sighting_end(&scan->sighting);
    sim_sighting_check(&scan->sighting, life, window);
    *scan = (sim_scan){0};
    return true;
}

pskv_call *sim_count_ask(pskv_client *client)
{
    static const pskv_count_cursor zeroes[SIM_PARTITIONS];
    return pskv_client_read_chunks(client, SIM_TABLE, PSKV_COMMAND_COUNT, 0,
                                   pskv_client_spec(client, SIM_TABLE)->num_chunks, zeroes,
                                   sizeof *zeroes);
}

void sim_count_take(const sim_life *life, const pskv_client *client, const pskv_call *call,
                    sim_window window)
{
    pskv_count_cursor sum = {0}, each;
    for (uint32_t chunk = 0; chunk < pskv_client_spec(client, SIM_TABLE)->num_chunks; chunk++) {
        pskv_slice answer = pskv_call_chunk_answer(call, chunk, &(uint32_t){0});
        PSKV_ASSERT(answer.size == sizeof each);
        memcpy(&each, answer.data, sizeof each);
        PSKV_ASSERT(each.is_done);
        sum.rows += each.rows;
        sum.candidates += each.candidates;
        sum.bytes += each.bytes;
        pskv_dropped_rows_add(&sum.dropped, each.dropped);
    }
    sim_counts_check(&sum, life, window);
}
