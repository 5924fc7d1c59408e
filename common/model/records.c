#include "common/model/records.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/tensor/half.h"

/* The least power of two that brings `largest` within float16's range. A row of float16 is then
 * never scaled down, and so travels exactly. */
static float scale_for(float largest)
{
    uint32_t exponent = (pskv_float_to_bits(largest) + 0x1fff) >> 23;
    return isfinite(largest) ? pskv_float_from_bits((PSKV_MAX(exponent, 16) - 15) << 23) : 1;
}

void pskv_records_narrow(const pskv_key_spec *spec, const pskv_kernels *kernels, uint8_t *to,
                         const uint8_t *wide, size_t count, bool are_gradients)
{
    pskv_id_layout from = pskv_key_wide_records(spec), layout = pskv_key_records(spec);
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    for (size_t some; count > 0; count -= some) {
        some = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
        for (size_t i = 0; i < some; i++, to += layout.stride, wide += from.stride) {
            pskv_id_put(to, layout, 0, pskv_id_at(wide, from, 0));
            terms[i] = (pskv_row_term){to + layout.id_bytes, wide + from.id_bytes, .weight = 1};
            if (spec->dtype != PSKV_FLOAT16)
                continue;
            float scale = 1;
            if (are_gradients)
                scale = scale_for(
                    (float)pskv_kernels_max_abs(kernels, PSKV_FLOAT32, terms[i].row, spec->count));
            uint16_t bits = pskv_bfloat16_narrow(scale);
            memcpy(to + layout.stride - sizeof bits, &bits, sizeof bits);
            terms[i].weight = 1 / scale;
        }
        pskv_kernels_narrow_rows(kernels, spec->dtype, terms, some, spec->count);
    }
}

void pskv_records_widen(const pskv_key_spec *spec, const pskv_kernels *kernels, uint8_t *to,
                        const uint8_t *records, size_t count)
{
    pskv_id_layout from = pskv_key_records(spec), layout = pskv_key_wide_records(spec);
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    for (size_t some; count > 0; count -= some) {
        some = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
        for (size_t i = 0; i < some; i++, to += layout.stride, records += from.stride) {
            uint16_t scale;
            memcpy(&scale, records + from.stride - sizeof scale, sizeof scale);
            pskv_id_put(to, layout, 0, pskv_id_at(records, from, 0));
            terms[i] = (pskv_row_term){
                to + layout.id_bytes, records + from.id_bytes,
                .weight = spec->dtype == PSKV_FLOAT16 ? pskv_bfloat16_widen(scale) : 1};
        }
        pskv_kernels_widen_rows(kernels, spec->dtype, terms, some, spec->count);
    }
}
