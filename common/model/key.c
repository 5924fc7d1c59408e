#include "common/model/key.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "common/model/optimizer.h"
#include "common/tensor/step.h"

pskv_status pskv_key_check_name(const char *name, pskv_error *error)
{
    if (!name || !*name)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a key needs a name");
    if (strlen(name) > PSKV_MAX_KEY_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the name of key %s is longer than %d bytes",
                         pskv_quote(name).text, PSKV_MAX_KEY_BYTES);
    if (!pskv_text_is_utf8(name))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the name of key %s is not UTF-8",
                         pskv_quote(name).text);
    return PSKV_OK;
}

static pskv_status count_elements(pskv_key_spec *spec, pskv_error *error)
{
    if (spec->ndim > PSKV_MAX_DIMS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "it has %u dimensions, and the most is %d",
                         spec->ndim, PSKV_MAX_DIMS);
    uint64_t count = 1;
    for (uint32_t i = 0; i < spec->ndim; i++)
        if (__builtin_mul_overflow(count, spec->shape[i], &count))
            count = UINT64_MAX;
    if (count > PSKV_MAX_KEY_ELEMENTS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "shape %s has more than 2^40 elements",
                         pskv_phrase_shape(spec->shape, spec->ndim).text);
    spec->count = count;
    return PSKV_OK;
}

pskv_status pskv_key_check_rule(const pskv_key_spec *spec, const pskv_optimizer *optimizer,
                                pskv_error *error)
{
    if (optimizer->rule == PSKV_RULE_ROWWISE_ADAGRAD && !spec->table)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "RowwiseAdagrad is for tables: use Adagrad");
    return pskv_optimizer_check_dtype(optimizer, spec->dtype, error);
}

size_t pskv_key_row_slot_bytes(const pskv_key_spec *spec, const pskv_optimizer *optimizer,
                               size_t slot)
{
    if (!pskv_step_uses_slot(optimizer, slot))
        return 0;
    return optimizer->rule == PSKV_RULE_ROWWISE_ADAGRAD
               ? pskv_dtype_size(pskv_dtype_wide(spec->dtype))
               : pskv_key_wide_row_bytes(spec);
}

size_t pskv_key_row_cost(const pskv_key_spec *spec)
{
    size_t bytes = pskv_key_stateless_row_cost(spec);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        bytes += pskv_key_row_slot_bytes(spec, &spec->optimizer, slot);
    return bytes;
}

static pskv_status check_life(pskv_key_spec *spec, pskv_error *error)
{
    spec->min_count = PSKV_MAX(1, spec->min_count);
    if (spec->min_count > PSKV_MAX_MIN_COUNT)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "min_count must be from 1 to %d, not %u",
                         PSKV_MAX_MIN_COUNT, spec->min_count);
    if (spec->ttl > PSKV_MAX_TTL / spec->min_count)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "with a min_count of %u, ttl must be at most %u updates, not %" PRIu64,
                         spec->min_count, PSKV_MAX_TTL / spec->min_count, spec->ttl);
    if (spec->missing != PSKV_MISSING_INIT && spec->missing != PSKV_MISSING_ZEROS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "missing must be init or zeros");
    if (spec->min_count > 1)
        spec->missing = PSKV_MISSING_ZEROS;
    return PSKV_OK;
}

static pskv_status check_table(pskv_key_spec *spec, pskv_error *error)
{
    if (!pskv_dtype_is_float(spec->dtype))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a table holds float32, float64, float16 or bfloat16, not %s",
                         pskv_dtype_name(spec->dtype));
    if (spec->ndim != 1 || spec->count == 0 || pskv_key_wide_row_bytes(spec) > PSKV_MAX_ROW_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "dim must be from 1 to %zu",
                         PSKV_MAX_ROW_BYTES / pskv_dtype_size(pskv_dtype_wide(spec->dtype)));
    if (spec->fill != PSKV_INIT_ZEROS && spec->fill != PSKV_INIT_NORMAL)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "new rows must be zeros or normal");
    double most_std = spec->dtype == PSKV_FLOAT16 ? 1e3 : 1e30;
    if (spec->fill == PSKV_INIT_ZEROS) {
        spec->std = 0;
        spec->seed = pskv_key_has_16_bits(spec) ? spec->seed : 0; /* rounding uses it too */
    } else if (!(spec->std >= 0 && spec->std <= most_std)) {
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "std must be from 0 to 1e%.0f, not %g",
                         log10(most_std), spec->std);
    }
    return check_life(spec, error);
}

static pskv_status check_options(pskv_key_spec *spec, pskv_error *error)
{
    if (!pskv_dtype_size(spec->dtype))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%u is not a dtype", (unsigned)spec->dtype);
    if (spec->reduce != PSKV_SUM && spec->reduce != PSKV_MEAN)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "reduce must be sum or mean");
    if (spec->reduce == PSKV_MEAN && !pskv_dtype_is_float(spec->dtype))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a mean of %s would be rounded: reduce by sum, or use a float dtype",
                         pskv_dtype_name(spec->dtype));
    if (spec->mode < PSKV_MODE_SYNC || spec->mode > PSKV_MODE_ASYNC)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%u is not a mode", (unsigned)spec->mode);
    if (spec->staleness && spec->mode != PSKV_MODE_STALE)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a staleness needs PSKV_MODE_STALE");
    if (pskv_coding_check(&spec->coding, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if (spec->coding.kind && (spec->table || spec->dtype != PSKV_FLOAT32))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "compression is for dense float32 keys, not %s",
                         spec->table ? "tables" : pskv_dtype_name(spec->dtype));
    pskv_optimizer given = spec->optimizer;
    pskv_status status = pskv_optimizer_import(&given, &spec->optimizer, error);
    return status != PSKV_OK ? status : pskv_key_check_rule(spec, &spec->optimizer, error);
}

pskv_status pskv_key_check(pskv_key_spec *spec, pskv_error *error)
{
    pskv_status status = pskv_key_check_name(spec->name, error);
    if (status != PSKV_OK)
        return status;
    status = count_elements(spec, error);
    if (status == PSKV_OK)
        status = check_options(spec, error);
    if (status == PSKV_OK && spec->table)
        status = check_table(spec, error);
    if (status != PSKV_OK)
        pskv_error_prefix(error, "%s %s", spec->table ? "table" : "key",
                          pskv_quote(spec->name).text);
    return status;
}

bool pskv_key_check_placement(pskv_key_spec *spec, uint32_t num_partitions)
{
    if (pskv_key_check(spec, NULL) != PSKV_OK || spec->id >= PSKV_MAX_KEYS ||
        spec->first_partition >= num_partitions || spec->chunk_elements == 0)
        return false;
    size_t unit_bytes = spec->table ? pskv_key_record_bytes(spec) : pskv_dtype_size(spec->dtype);
    if (spec->chunk_elements > PSKV_MAX_PAYLOAD_BYTES / unit_bytes)
        return false;
    uint64_t chunks = spec->table   ? spec->num_chunks
                      : spec->count ? (spec->count - 1) / spec->chunk_elements + 1
                                    : 1;
    spec->num_chunks = (uint32_t)chunks;
    return chunks <= (spec->table ? num_partitions : INT32_MAX) && spec->spread >= 1 &&
           spec->spread <= PSKV_MIN(chunks, num_partitions);
}

pskv_key_spec pskv_key_copy(const pskv_key_spec *spec)
{
    pskv_key_spec copy = *spec;
    copy.name = pskv_memory_string(spec->name);
    return copy;
}

void pskv_key_clear(pskv_key_spec *spec)
{
    free(spec->name);
    spec->name = NULL;
}
