#include "tests/sim/sighting.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/tensor/half.h"
#include "tests/sim/actor.h"

#define WRONG(life, window, format, ...)                                                           \
    sim_fail((life)->script->seed, "wrong result: %s, at times %u to %u, " format,                 \
             (window).reader, (window).first, (window).last, __VA_ARGS__)

uint32_t sim_sighting_add(sim_sighting *sighting, const sim_life *life, uint64_t id,
                          const uint8_t *value)
{
    uint32_t row = sim_life_row(life, id);
    if (sighting->shown[row] == SIM_PRESENT)
        sim_fail(life->script->seed, "wrong result: row %u is listed twice", row);
    sighting->shown[row] = SIM_PRESENT;
    if (life->options.dtype == PSKV_FLOAT32) {
        memcpy(sighting->values[row], value, sizeof sighting->values[row]);
        return row;
    }
    uint16_t bits[SIM_DIM];
    memcpy(bits, value, sizeof bits);
    for (size_t i = 0; i < SIM_DIM; i++)
        sighting->values[row][i] = life->options.dtype == PSKV_FLOAT16
                                       ? pskv_float16_widen(bits[i])
                                       : pskv_bfloat16_widen(bits[i]);
    return row;
}

void sim_sighting_end(sim_sighting *sighting)
{
    for (size_t row = 0; row < SIM_IDS; row++)
        sighting->shown[row] = sighting->shown[row] == SIM_PRESENT ? SIM_PRESENT : SIM_ABSENT;
}

bool sim_row_is_known(const sim_life *life, uint32_t row)
{
    return life->is_modelled && sim_life_owner(life, row) != life->script->mortal;
}

/* The times from `first` to before `end`. */
typedef struct span {
    uint32_t first, end;
} span;

static span times_of_row(const sim_life *life, sim_window window, uint32_t row, uint32_t restores)
{
    bool is_own = sim_life_owner(life, row) == window.rank;
    span times = {window.first, window.last - window.last % SIM_PHASES + SIM_PHASES};
    /* Others may be anywhere in the reader's step, but the rows that it has pulled are there. */
    if (times.first % SIM_PHASES == SIM_WRITTEN &&
        !(is_own && life->states[times.first].rows[row].is_written))
        times.first -= SIM_WRITTEN;
    if (!is_own && !life->is_in_step)
        times = (span){sim_time(sim_time_generation(window.first), 0, SIM_PUSHED),
                       sim_time(sim_time_generation(window.last) + 1, 0, SIM_PUSHED)};
    if (window.is_at_rest)
        times = (span){window.first, window.first + 1};
    while (times.first < times.end && life->states[times.first].restores != restores)
        times.first++;
    while (times.first < times.end && life->states[times.end - 1].restores != restores)
        times.end--;
    return times;
}

static bool shows(const sim_sighting *sighting, const sim_life *life, uint32_t row, uint32_t time)
{
    const sim_row *state = &life->states[time].rows[row];
    if (sighting->shown[row] == SIM_ABSENT)
        return !state->exists;
    bool is_right = state->exists || sighting->shown[row] == SIM_VALUE;
    for (size_t i = 0; i < SIM_DIM; i++) {
        float value = sighting->values[row][i];
        float missing =
            life->options.missing == PSKV_MISSING_ZEROS ? 0 : life->first_values[row][i];
        is_right &=
            state->exists ? value >= state->low[i] && value <= state->high[i] : value == missing;
    }
    return is_right;
}

/* The first row that never was as it is shown after so many restores, or SIM_IDS. */
static uint32_t find_wrong(const sim_sighting *sighting, const sim_life *life, sim_window window,
                           uint32_t restores)
{
    for (uint32_t row = 0; row < SIM_IDS; row++) {
        bool is_right = sighting->shown[row] == SIM_UNASKED || !sim_row_is_known(life, row);
        for (span times = times_of_row(life, window, row, restores);
             times.first < times.end && !is_right; times.first++)
            is_right = shows(sighting, life, row, times.first);
        if (!is_right)
            return row;
    }
    return SIM_IDS;
}

void sim_sighting_check(const sim_sighting *sighting, const sim_life *life, sim_window window)
{
    uint32_t restores = life->states[window.first].restores, row;
    do
        row = find_wrong(sighting, life, window, restores++);
    while (row < SIM_IDS && restores <= life->states[window.last].restores);
    if (row == SIM_IDS)
        return;
    if (sighting->shown[row] == SIM_ABSENT)
        WRONG(life, window, "misses row %u", row);
    const sim_row *state = &life->states[window.last].rows[row];
    WRONG(life, window, "finds that row %u begins with %.9g; in the model that is %.9g", row,
          sighting->values[row][0], state->exists ? state->low[0] : NAN);
}

static bool could_count(const pskv_count_cursor *sum, const sim_life *life, sim_window window,
                        uint32_t restores)
{
    pskv_count_cursor least = {0}, most = {0};
    span all = {SIM_TIMES, 0};
    for (uint32_t row = 0; row < SIM_IDS; row++) {
        span times = times_of_row(life, window, row, restores);
        uint32_t as_row = 0, as_candidate = 0, count = times.end - times.first;
        for (uint32_t time = times.first; time < times.end; time++) {
            as_row += life->states[time].rows[row].exists;
            as_candidate += life->states[time].rows[row].count > 0;
        }
        bool is_known = sim_row_is_known(life, row);
        least.rows += is_known && as_row == count;
        most.rows += !is_known || as_row > 0;
        least.candidates += is_known && as_candidate == count;
        most.candidates += !is_known || as_candidate > 0;
        all = (span){PSKV_MIN(all.first, times.first), PSKV_MAX(all.end, times.end)};
    }
    if (sum->rows < least.rows || sum->rows > most.rows || sum->candidates < least.candidates ||
        sum->candidates > most.candidates)
        return false;
    if (!life->is_modelled || sim_script_has_mortal(life->script))
        return true;
    const sim_table_state *first = &life->states[all.first], *last = &life->states[all.end - 1];
    return sum->dropped.expired >= first->expired && sum->dropped.expired <= last->expired &&
           sum->dropped.deleted >= first->deleted && sum->dropped.deleted <= last->deleted;
}

static bool has_right_bytes(const pskv_count_cursor *sum, const sim_life *life)
{
    const pskv_table_options *options = &life->options;
    uint64_t row_bytes = SIM_DIM * (options->dtype == PSKV_FLOAT32 ? 4 : 2);
    row_bytes += 32 + (options->ttl ? 4 : 0) + (life->has_momentum ? SIM_DIM * sizeof(float) : 0);
    return sum->bytes == sum->rows * row_bytes + 16 * sum->candidates &&
           (options->max_bytes ? sum->bytes <= options->max_bytes : sum->dropped.evicted == 0);
}

void sim_counts_check(const pskv_count_cursor *sum, const sim_life *life, sim_window window)
{
    for (uint32_t restores = life->states[window.first].restores;
         restores <= life->states[window.last].restores; restores++)
        if (could_count(sum, life, window, restores) && has_right_bytes(sum, life))
            return;
    WRONG(life, window,
          "counts %" PRIu64 " rows and %" PRIu64 " candidates in %" PRIu64 " bytes; %" PRIu64
          " expired, %" PRIu64 " evicted and %" PRIu64 " deleted",
          sum->rows, sum->candidates, sum->bytes, sum->dropped.expired, sum->dropped.evicted,
          sum->dropped.deleted);
}
