#include "common/key.h"

#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/optimizer.h"
#include "common/text.h"
#include "common/wire/message.h"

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
    pskv_optimizer given = spec->optimizer;
    pskv_status status = pskv_optimizer_import(&given, &spec->optimizer, error);
    return status != PSKV_OK ? status
                             : pskv_optimizer_check_dtype(&spec->optimizer, spec->dtype, error);
}

pskv_status pskv_key_check(pskv_key_spec *spec, pskv_error *error)
{
    pskv_status status = pskv_key_check_name(spec->name, error);
    if (status != PSKV_OK)
        return status;
    status = count_elements(spec, error);
    if (status == PSKV_OK)
        status = check_options(spec, error);
    if (status != PSKV_OK)
        pskv_error_prefix(error, "key %s", pskv_quote(spec->name).text);
    return status;
}

bool pskv_key_check_placement(pskv_key_spec *spec, uint32_t num_partitions)
{
    if (pskv_key_check(spec, NULL) != PSKV_OK || spec->id >= PSKV_MAX_KEYS ||
        spec->first_partition >= num_partitions || spec->chunk_elements == 0 ||
        spec->chunk_elements > PSKV_MAX_PAYLOAD_BYTES / pskv_dtype_size(spec->dtype))
        return false;
    uint64_t chunks = (spec->count + spec->chunk_elements - 1) / spec->chunk_elements;
    spec->num_chunks = (uint32_t)PSKV_MAX(chunks, 1);
    return chunks <= INT32_MAX;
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
