#include "scheduler/http/json.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/text.h"

json_t *pskv_json_text(const char *text)
{
    json_t *string = text ? json_string(text) : json_null();
    return string ? string : pskv_memory_must_have(json_string(pskv_quote(text).text));
}

json_t *pskv_json_number(double value)
{
    if (isfinite(value))
        return pskv_memory_must_have(json_real(value));
    return pskv_json_text(isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
}
