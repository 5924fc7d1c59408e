#include "worker/lib/api/given_rows.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "common/tensor/kernels.h"

static pskv_status check_distinct(const pskv_row_item *rows, const char *what, pskv_error *error)
{
    pskv_id_set seen;
    pskv_status status = PSKV_OK;
    if (!pskv_id_set_init(&seen, rows->count))
        status = pskv_fail(error, PSKV_ERR_MEMORY, "table %s: no memory to check the ids of its %s",
                           pskv_quote(rows->key).text, what);
    for (size_t i = 0; i < rows->count && status == PSKV_OK; i++)
        if (pskv_id_set_add(&seen, rows->ids[i]) != i)
            status = pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s: id %" PRIu64 " is given two %s",
                               pskv_quote(rows->key).text, rows->ids[i], what);
    pskv_id_set_clear(&seen);
    return status;
}

static pskv_status check_elements(const pskv_row_item *rows, pskv_dtype dtype, bool must_be_finite,
                                  pskv_error *error)
{
    const pskv_kernels *kernels = pskv_kernels_select("auto");
    const uint8_t *values = rows->values;
    size_t count = rows->count * rows->dim, bytes = pskv_dtype_size(rows->dtype);
    double most = pskv_dtype_largest(dtype);
    if (pskv_kernels_max_abs(kernels, rows->dtype, values, count) <= most)
        return PSKV_OK;
    for (size_t i = 0; i < count; i++) {
        double size = pskv_kernels_max_abs(kernels, rows->dtype, values + i * bytes, 1);
        uint64_t id = rows->ids ? rows->ids[i / rows->dim] : i / rows->dim;
        if (isinf(size) && must_be_finite)
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "table %s has an optimizer, but the values for id %" PRIu64
                             " hold NaN or infinity",
                             pskv_quote(rows->key).text, id);
        if (size > most && !isinf(size))
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "table %s: the values for id %" PRIu64
                             " reach %g, which %s cannot hold",
                             pskv_quote(rows->key).text, id, size, pskv_dtype_name(dtype));
    }
    return PSKV_OK;
}

pskv_status pskv_given_rows_check(const pskv_row_item *rows, pskv_dtype dtype, bool must_be_finite,
                                  const char *what, pskv_error *error)
{
    pskv_status status = rows->ids ? check_distinct(rows, what, error) : PSKV_OK;
    if (status != PSKV_OK || (rows->dtype == dtype && !must_be_finite))
        return status;
    return check_elements(rows, dtype, must_be_finite, error);
}
