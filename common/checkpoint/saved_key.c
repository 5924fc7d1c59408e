#include "common/checkpoint/saved_key.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/checkpoint/safetensors.h"
#include "common/model/optimizer.h"
#include "common/model/role.h"

#define STAND_IN "#export"

static const char *const array_names[] = {"value",      "master",  "state0", "state1",
                                          "state2",     "ids",     "uses",   "ages",
                                          "candidates", "removed", "counts", NULL};
static const char *const reduce_names[] = {"sum", "mean", NULL};
static const char *const mode_names[] = {"default", "sync", "stale", "async", NULL};
static const char *const fill_names[] = {"zeros", "normal", NULL};
static const char *const missing_names[] = {"init", "zeros", NULL};

/* The arrays that do not depend on a key's dtype. A width of 0 means one dimension. */
static const struct {
    const char *dtype;
    size_t unit_bytes, width;
} table_arrays[PSKV_NUM_ARRAYS] = {
    [PSKV_ARRAY_IDS] = {"U64", sizeof(uint64_t), 0},
    [PSKV_ARRAY_USES] = {"U8", sizeof(uint8_t), 0},
    [PSKV_ARRAY_AGES] = {"U32", sizeof(uint32_t), 0},
    [PSKV_ARRAY_CANDIDATES] = {"U32", sizeof(pskv_saved_candidate), 4},
    [PSKV_ARRAY_REMOVED] = {"U64", sizeof(uint64_t), 0},
    [PSKV_ARRAY_COUNTS] = {"U64", sizeof(uint64_t), 0},
};

/* The index of a name, or that of the list's end. */
static unsigned index_in(const char *const *names, const char *name)
{
    unsigned index = 0;
    while (names[index] && (!name || strcmp(names[index], name) != 0))
        index++;
    return index;
}

uint32_t pskv_saved_key_table_arrays(const pskv_key_spec *spec)
{
    if (!spec->table)
        return 0;
    return 1u << PSKV_ARRAY_IDS | 1u << PSKV_ARRAY_USES | (spec->ttl > 0) << PSKV_ARRAY_AGES |
           (spec->min_count > 1) << PSKV_ARRAY_CANDIDATES;
}

static pskv_dtype dtype_of(const pskv_saved_key *key, pskv_array array)
{
    return array == PSKV_ARRAY_VALUE ? key->spec.dtype : pskv_dtype_wide(key->spec.dtype);
}

/* The elements of a unit; 0 where the array has one dimension. */
static size_t width_of(const pskv_saved_key *key, pskv_array array)
{
    if (array >= PSKV_ARRAY_IDS || !key->spec.table)
        return table_arrays[array].width;
    bool one_for_the_row = array != PSKV_ARRAY_VALUE && key->last.rule == PSKV_RULE_ROWWISE_ADAGRAD;
    return one_for_the_row ? 1 : key->spec.count;
}

size_t pskv_saved_key_unit_bytes(const pskv_saved_key *key, pskv_array array)
{
    if (array >= PSKV_ARRAY_IDS)
        return table_arrays[array].unit_bytes;
    return PSKV_MAX(1, width_of(key, array)) * pskv_dtype_size(dtype_of(key, array));
}

uint32_t pskv_saved_key_shape(const pskv_saved_key *key, pskv_array array, uint64_t units,
                              uint64_t shape[2])
{
    shape[0] = units;
    shape[1] = width_of(key, array);
    return shape[1] ? 2 : 1;
}

const char *pskv_saved_key_dtype(const pskv_saved_key *key, pskv_array array)
{
    return array >= PSKV_ARRAY_IDS ? table_arrays[array].dtype
                                   : pskv_safetensors_dtype(dtype_of(key, array));
}

static json_t *optimizer_to_json(const pskv_optimizer *optimizer)
{
    json_t *json = json_pack("{s:s}", "rule", pskv_rule_name(optimizer->rule));
    const char *name;
    double value;
    for (size_t cursor = 0; pskv_optimizer_next_field(optimizer, &cursor, &name, &value);)
        json_object_set_new(json, name, json_real(value));
    return json;
}

static bool optimizer_from_json(const json_t *json, pskv_optimizer *optimizer)
{
    const char *rule = json_string_value(json_object_get(json, "rule")), *name;
    *optimizer = PSKV_OPTIMIZER_INIT;
    pskv_rule each = PSKV_RULE_NONE;
    do {
        if (!rule || pskv_optimizer_defaults(each, optimizer, NULL) != PSKV_OK)
            return false;
    } while (strcmp(rule, pskv_rule_name(each++)) != 0);
    double value;
    for (size_t cursor = 0; pskv_optimizer_next_field(optimizer, &cursor, &name, &value);) {
        const json_t *given = json_object_get(json, name);
        if (given && !json_is_number(given))
            return false;
        /* A hyperparameter that pskv has gained since the save keeps its default. */
        if (given)
            pskv_optimizer_set_field(optimizer, cursor, json_number_value(given));
    }
    return pskv_optimizer_import(optimizer, optimizer, NULL) == PSKV_OK;
}

/* Many readers of JSON round a large integer, so these are strings. */
static json_t *wide_to_json(uint64_t number)
{
    return json_sprintf("%" PRIu64, number);
}

static bool wide_from_text(const char *text, uint64_t *number)
{
    errno = 0;
    *number = strtoull(text, NULL, 10);
    return *text && !text[strspn(text, "0123456789")] && errno == 0;
}

json_t *pskv_saved_key_to_json(const pskv_saved_key *key)
{
    const pskv_key_spec *spec = &key->spec;
    json_t *shape = json_array(), *arrays = json_array();
    for (uint32_t i = 0; i < spec->ndim; i++)
        json_array_append_new(shape, json_integer((json_int_t)spec->shape[i]));
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
        if (pskv_saved_key_has(key, array))
            json_array_append_new(arrays, json_string(array_names[array]));
    json_t *json = json_pack(
        "{s:s, s:s, s:o, s:s, s:s, s:I, s:o, s:I, s:o, s:I, s:o}", "name", spec->name, "dtype",
        pskv_dtype_name(spec->dtype), "shape", shape, "reduce", reduce_names[spec->reduce], "mode",
        mode_names[spec->mode], "staleness", (json_int_t)spec->staleness, "optimizer",
        optimizer_to_json(&spec->optimizer), "version", (json_int_t)key->version, "last_optimizer",
        optimizer_to_json(&key->last), "steps", (json_int_t)key->steps, "arrays", arrays);
    if (key->first.rule != PSKV_RULE_NONE)
        json_object_set_new(json, "first_optimizer", optimizer_to_json(&key->first));
    if (key->from_worker)
        json_object_set_new(json, "from_worker", json_true());
    if (key->is_private)
        json_object_set_new(json, "private", json_true());
    if (spec->coding.kind)
        json_object_set_new(json, "compression",
                            json_pack("{s:s, s:f}", "type",
                                      pskv_compression_name(spec->coding.kind), "threshold",
                                      spec->coding.threshold));
    if (spec->table)
        json_object_set_new(
            json, "table",
            json_pack("{s:s, s:f, s:o, s:o, s:o, s:i, s:I, s:s, s:i}", "init",
                      fill_names[spec->fill], "std", spec->std, "seed", wide_to_json(spec->seed),
                      "rows", wide_to_json(spec->rows), "max_bytes", wide_to_json(spec->max_bytes),
                      "min_count", (int)spec->min_count, "ttl", (json_int_t)spec->ttl, "missing",
                      missing_names[spec->missing], "chunks", (int)key->num_chunks));
    return pskv_memory_must_have(json);
}

static bool table_from_json(json_t *json, pskv_saved_key *key)
{
    pskv_key_spec *spec = &key->spec;
    const char *fill, *seed, *rows, *max_bytes, *missing;
    json_int_t min_count, ttl, chunks = 0;
    if (json_unpack(json, "{s:s, s:F, s:s, s:s, s:s, s:I, s:I, s:s, s?I}", "init", &fill, "std",
                    &spec->std, "seed", &seed, "rows", &rows, "max_bytes", &max_bytes, "min_count",
                    &min_count, "ttl", &ttl, "missing", &missing, "chunks", &chunks) != 0 ||
        min_count < 1 || min_count > UINT32_MAX || chunks < 0 || chunks > PSKV_MAX_PARTITIONS)
        return false;
    key->num_chunks = (uint32_t)chunks;
    spec->table = true;
    spec->min_count = (uint32_t)min_count;
    spec->ttl = (uint64_t)ttl;
    spec->missing = index_in(missing_names, missing);
    spec->fill = index_in(fill_names, fill);
    return wide_from_text(seed, &spec->seed) && wide_from_text(rows, &spec->rows) &&
           wide_from_text(max_bytes, &spec->max_bytes);
}

static bool coding_from_json(json_t *json, pskv_coding *coding)
{
    const char *type;
    if (json_unpack(json, "{s:s, s:F}", "type", &type, "threshold", &coding->threshold) != 0)
        return false;
    while (pskv_compression_name(coding->kind) &&
           strcmp(type, pskv_compression_name(coding->kind)) != 0)
        coding->kind++;
    return true;
}

bool pskv_saved_key_has_right_arrays(const pskv_saved_key *key)
{
    bool may_have_master = pskv_key_has_16_bits(&key->spec) && !key->spec.table;
    return pskv_saved_key_has(key, PSKV_ARRAY_VALUE) &&
           (key->arrays & -(1u << PSKV_ARRAY_IDS)) == pskv_saved_key_table_arrays(&key->spec) &&
           (may_have_master || !pskv_saved_key_has(key, PSKV_ARRAY_MASTER));
}

bool pskv_saved_key_from_json(const json_t *json, pskv_saved_key *key)
{
    const char *name, *dtype, *reduce, *mode;
    json_t *shape, *optimizer, *last, *arrays, *table = NULL;
    json_t *first = json_object_get(json, "first_optimizer");
    json_int_t staleness, version, steps;
    *key = (pskv_saved_key){0};
    if (json_unpack((json_t *)json, "{s:s, s:s, s:o, s:s, s:s, s:I, s:o, s:I, s:o, s:I, s:o, s?o}",
                    "name", &name, "dtype", &dtype, "shape", &shape, "reduce", &reduce, "mode",
                    &mode, "staleness", &staleness, "optimizer", &optimizer, "version", &version,
                    "last_optimizer", &last, "steps", &steps, "arrays", &arrays, "table",
                    &table) != 0 ||
        staleness < 0 || staleness > UINT32_MAX || version < 0 || steps < 0 ||
        !json_is_array(shape))
        return false;
    pskv_key_spec *spec = &key->spec;
    spec->name = pskv_memory_string(name);
    for (pskv_dtype each = PSKV_FLOAT32; pskv_dtype_size(each); each++)
        if (strcmp(dtype, pskv_dtype_name(each)) == 0)
            spec->dtype = each;
    spec->ndim = (uint32_t)json_array_size(shape);
    for (uint32_t i = 0; i < PSKV_MIN(spec->ndim, PSKV_MAX_DIMS); i++)
        spec->shape[i] = (uint64_t)json_integer_value(json_array_get(shape, i));
    spec->reduce = index_in(reduce_names, reduce);
    spec->mode = index_in(mode_names, mode);
    spec->staleness = (uint32_t)staleness;
    key->version = (uint64_t)version;
    key->steps = (uint64_t)steps;
    key->from_worker = json_is_true(json_object_get(json, "from_worker"));
    key->is_private = json_is_true(json_object_get(json, "private"));
    for (size_t i = 0; i < json_array_size(arrays); i++)
        key->arrays |= 1u << index_in(array_names, json_string_value(json_array_get(arrays, i)));
    json_t *coding = json_object_get(json, "compression");
    return (!table || table_from_json(table, key)) &&
           (!coding || coding_from_json(coding, &spec->coding)) &&
           optimizer_from_json(optimizer, &spec->optimizer) &&
           (!first || optimizer_from_json(first, &key->first)) &&
           optimizer_from_json(last, &key->last) && pskv_key_check(spec, NULL) == PSKV_OK &&
           (!first || pskv_key_check_rule(spec, &key->first, NULL) == PSKV_OK) &&
           pskv_key_check_rule(spec, &key->last, NULL) == PSKV_OK &&
           pskv_saved_key_has_right_arrays(key);
}

pskv_tensor_name pskv_tensor_name_make(const char *key, uint64_t piece, pskv_array array)
{
    pskv_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s#%" PRIu64 "#%s", key, piece, array_names[array]);
    return name;
}

pskv_tensor_name pskv_residual_name(const char *key, uint32_t rank)
{
    pskv_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s#%u#residual", key, rank);
    return name;
}

bool pskv_tensor_name_parse(const char *name, size_t *key_length, uint64_t *piece,
                            pskv_array *array)
{
    const char *second = strrchr(name, '#');
    const char *first = second ? memrchr(name, '#', (size_t)(second - name)) : NULL;
    if (!first)
        return false;
    char *end;
    *key_length = (size_t)(first - name);
    *piece = strtoull(first + 1, &end, 10);
    *array = index_in(array_names, second + 1);
    return end == second && *array < PSKV_NUM_ARRAYS;
}

size_t pskv_saved_key_export_length(const pskv_saved_key *key)
{
    size_t length = strlen(key->spec.name), suffix = strlen(STAND_IN);
    bool stands_in = key->from_worker && length > suffix &&
                     strcmp(key->spec.name + length - suffix, STAND_IN) == 0;
    return stands_in ? length - suffix : length;
}
