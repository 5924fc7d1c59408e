/* Saying how two declarations of a key differ. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/model/key.h"
#include "common/model/optimizer.h"

static pskv_phrase describe_mode(const pskv_key_spec *spec)
{
    pskv_phrase phrase;
    if (spec->mode == PSKV_MODE_STALE)
        snprintf(phrase.text, sizeof phrase.text, "staleness %u", spec->staleness);
    else
        snprintf(phrase.text, sizeof phrase.text, "mode %s",
                 spec->mode == PSKV_MODE_SYNC ? "sync" : "async");
    return phrase;
}

static pskv_phrase describe_table(const pskv_key_spec *spec, const pskv_key_spec *other)
{
    pskv_phrase phrase = {""};
    bool same_fill =
        spec->fill == other->fill && spec->std == other->std && spec->seed == other->seed;
    if (spec->count != other->count)
        pskv_text_append(phrase.text, sizeof phrase.text, "dim %" PRIu64, spec->count);
    else if (spec->dtype != other->dtype)
        pskv_text_append(phrase.text, sizeof phrase.text, "dtype %s", pskv_dtype_name(spec->dtype));
    else if (!same_fill && spec->fill == PSKV_INIT_ZEROS && other->fill == PSKV_INIT_ZEROS)
        pskv_text_append(phrase.text, sizeof phrase.text, "seed %" PRIu64, spec->seed);
    else if (!same_fill && spec->fill == PSKV_INIT_ZEROS)
        pskv_text_append(phrase.text, sizeof phrase.text, "new rows of zeros");
    else if (!same_fill)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         "normal new rows of std %.15g and seed %" PRIu64, spec->std, spec->seed);
    else if (spec->rows != other->rows)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         spec->rows ? "%" PRIu64 " rows" : "any number of rows", spec->rows);
    else if (spec->max_bytes != other->max_bytes)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         spec->max_bytes ? "max_bytes %" PRIu64 : "no max_bytes", spec->max_bytes);
    else if (spec->min_count != other->min_count)
        pskv_text_append(phrase.text, sizeof phrase.text, "min_count %u", spec->min_count);
    else if (spec->ttl != other->ttl)
        pskv_text_append(phrase.text, sizeof phrase.text, spec->ttl ? "ttl %" PRIu64 : "no ttl",
                         spec->ttl);
    else if (spec->missing != other->missing)
        pskv_text_append(phrase.text, sizeof phrase.text, "missing \"%s\"",
                         spec->missing == PSKV_MISSING_ZEROS ? "zeros" : "init");
    return phrase;
}

pskv_key_spec pskv_key_as_saved(pskv_key_spec spec, const pskv_key_spec *saved)
{
    spec.mode = saved->mode;
    spec.staleness = saved->staleness;
    spec.coding = saved->coding;
    spec.max_bytes = saved->max_bytes;
    spec.min_count = saved->min_count;
    spec.ttl = saved->ttl;
    spec.missing = saved->missing;
    return spec;
}

pskv_phrase pskv_key_difference(const pskv_key_spec *spec, const pskv_key_spec *other,
                                bool with_optimizer)
{
    pskv_phrase phrase = {""};
    if (spec->table != other->table)
        pskv_text_append(phrase.text, sizeof phrase.text,
                         spec->table ? "rows, as a table" : "a dense value");
    else if (spec->table)
        phrase = describe_table(spec, other);
    if (phrase.text[0])
        return phrase;
    if (spec->ndim != other->ndim ||
        memcmp(spec->shape, other->shape, spec->ndim * sizeof *spec->shape) != 0)
        pskv_text_append(phrase.text, sizeof phrase.text, "shape %s",
                         pskv_phrase_shape(spec->shape, spec->ndim).text);
    else if (spec->dtype != other->dtype)
        pskv_text_append(phrase.text, sizeof phrase.text, "dtype %s", pskv_dtype_name(spec->dtype));
    else if (spec->reduce != other->reduce)
        pskv_text_append(phrase.text, sizeof phrase.text, "reduce %s",
                         spec->reduce == PSKV_MEAN ? "mean" : "sum");
    else if (spec->mode != other->mode || spec->staleness != other->staleness)
        phrase = describe_mode(spec);
    else if (spec->coding.kind != other->coding.kind)
        pskv_text_append(phrase.text, sizeof phrase.text, "compression %s",
                         pskv_compression_name(spec->coding.kind));
    else if (spec->coding.threshold != other->coding.threshold &&
             spec->coding.threshold == PSKV_THRESHOLD_AUTO)
        pskv_text_append(phrase.text, sizeof phrase.text, "threshold auto");
    else if (spec->coding.threshold != other->coding.threshold)
        pskv_text_append(phrase.text, sizeof phrase.text, "threshold %.15g",
                         spec->coding.threshold);
    else if (spec->unsaved != other->unsaved)
        pskv_text_append(phrase.text, sizeof phrase.text, "%s place in checkpoints",
                         spec->unsaved ? "no" : "a");
    else if (with_optimizer && !pskv_optimizer_equal(&spec->optimizer, &other->optimizer))
        pskv_text_append(phrase.text, sizeof phrase.text, "optimizer %s",
                         pskv_optimizer_describe(&spec->optimizer).text);
    return phrase;
}
