#include "server/table/initializer.h"

#include <string.h>

#include "common/base/random.h"
#include "common/base/stable_hash.h"

uint64_t pskv_fill_salt(const pskv_key_spec *spec)
{
    return pskv_mix(pskv_hash(spec->name, strlen(spec->name)) + pskv_mix(spec->seed));
}

void pskv_fill_rows(const pskv_key_spec *spec, const pskv_kernels *kernels, uint64_t salt,
                    const uint64_t *ids, void *const *rows, size_t count)
{
    for (size_t i = 0; spec->fill == PSKV_INIT_ZEROS && i < count; i++)
        memset(rows[i], 0, pskv_key_row_bytes(spec));
    if (spec->fill != PSKV_INIT_ZEROS)
        pskv_kernels_draw_normal(kernels, spec->dtype, rows, salt, ids, count, spec->count,
                                 spec->std);
}
