#include "worker/lib/checkpoint/matching.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/codec.h"

#define MAX_LISTED 5

typedef struct name_list {
    char text[400];
    size_t count;
} name_list;

static void list_name(name_list *list, const char *name)
{
    if (list->count++ < MAX_LISTED)
        pskv_text_append(list->text, sizeof list->text, "%s%s", list->count > 1 ? ", " : "",
                         pskv_quote(name).text);
}

static const char *end_list(name_list *list)
{
    if (list->count > MAX_LISTED)
        pskv_text_append(list->text, sizeof list->text, " and %zu more", list->count - MAX_LISTED);
    return list->count ? list->text : "none";
}

/* What is known of one of the checkpoint's keys. */
typedef struct standing {
    const pskv_key_choice *choice; /* or NULL */
    bool in_job, is_named;         /* the second, among the options' `keys` */
} standing;

typedef struct matching {
    pskv_checkpoint *checkpoint;
    const pskv_restore_options *options;
    standing *standings;
    name_list missing;
} matching;

static pskv_saved_key *find(const pskv_checkpoint *checkpoint, const char *name)
{
    return pskv_map_get(&checkpoint->keys_by_name, name, strlen(name));
}

static bool may_be_unmatched(const matching *self, const char *name)
{
    for (size_t i = 0; i < self->options->num_choices; i++) {
        const pskv_key_choice *choice = &self->options->choices[i];
        if (!choice->saved && strncmp(name, choice->key, strlen(choice->key)) == 0)
            return true;
    }
    return false;
}

static pskv_status take_choices(matching *self, pskv_error *error)
{
    const pskv_restore_options *options = self->options;
    pskv_checkpoint *checkpoint = self->checkpoint;
    for (size_t i = 0; i < options->num_choices; i++) {
        if (!options->choices[i].saved)
            continue;
        const pskv_saved_key *key = find(checkpoint, options->choices[i].saved);
        if (!key)
            return pskv_fail(error, PSKV_ERR_MISMATCH, "%s has no key %s", checkpoint->path.text,
                             pskv_quote(options->choices[i].saved).text);
        self->standings[key - checkpoint->keys].choice = &options->choices[i];
    }
    pskv_map_clear(&checkpoint->keys_by_name);
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        const pskv_key_choice *choice = self->standings[i].choice;
        pskv_key_spec *spec = &checkpoint->keys[i].spec;
        if (choice && choice->key) {
            pskv_key_clear(spec);
            spec->name = pskv_memory_string(choice->key);
        }
        if (find(checkpoint, spec->name))
            return pskv_fail(error, PSKV_ERR_MISMATCH, "two keys of %s would be restored as %s",
                             checkpoint->path.text, pskv_quote(spec->name).text);
        pskv_map_put(&checkpoint->keys_by_name, spec->name, strlen(spec->name),
                     &checkpoint->keys[i]);
    }
    return PSKV_OK;
}

static pskv_status take_names(matching *self, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    for (size_t i = 0; i < self->options->num_keys; i++) {
        const pskv_saved_key *key = find(checkpoint, self->options->keys[i]);
        if (!key)
            return pskv_checkpoint_lacks_key(checkpoint, self->options->keys[i], PSKV_ERR_MISMATCH,
                                             error);
        self->standings[key - checkpoint->keys].is_named = true;
    }
    return PSKV_OK;
}

/* The job's key, less any rows that it has gained. */
static pskv_key_spec without_growth(pskv_key_spec own, const pskv_key_spec *saved,
                                    const pskv_key_choice *choice)
{
    if (own.table && saved->rows > 0 && (own.rows == 0 || own.rows > saved->rows))
        own.rows = saved->rows;
    if (!own.table && choice && choice->may_grow && own.shape[0] > saved->shape[0])
        own.shape[0] = saved->shape[0];
    return own;
}

static pskv_status compare(const matching *self, pskv_key_spec own, const pskv_saved_key *key,
                           pskv_error *error)
{
    const pskv_key_spec *saved = &key->spec;
    own = pskv_key_as_saved(own, saved);
    pskv_key_spec before =
        without_growth(own, saved, self->standings[key - self->checkpoint->keys].choice);
    bool fits = !pskv_key_difference(&before, saved, false).text[0];
    pskv_phrase difference = pskv_key_difference(&own, saved, false);
    if (!difference.text[0] || (fits && self->options->partial))
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_MISMATCH, "key %s has %s in the job, but %s in %s%s",
                     pskv_quote(own.name).text, difference.text,
                     pskv_key_difference(saved, &own, false).text, self->checkpoint->path.text,
                     fits ? ". A partial restore accepts that" : "");
}

/* Clear the spec afterwards, also on failure. */
static pskv_status decode(pskv_bytes encoded, pskv_key_spec *spec, pskv_error *error)
{
    pskv_codec codec;
    *spec = (pskv_key_spec){0};
    pskv_codec_read(&codec, (pskv_slice){.data = encoded.data, .size = encoded.size});
    pskv_codec_key(&codec, spec);
    return pskv_key_check(spec, error);
}

static pskv_status match_key(matching *self, pskv_bytes encoded, pskv_error *error)
{
    pskv_key_spec spec;
    pskv_status status = decode(encoded, &spec, error);
    const pskv_saved_key *saved = find(self->checkpoint, spec.name);
    if (status == PSKV_OK && saved) {
        standing *own = &self->standings[saved - self->checkpoint->keys];
        own->in_job = true;
        if (own->is_named || !self->options->keys)
            status = compare(self, spec, saved, error);
    } else if (status == PSKV_OK && !spec.unsaved && !may_be_unmatched(self, spec.name)) {
        list_name(&self->missing, spec.name);
    }
    pskv_key_clear(&spec);
    return status;
}

static pskv_status check_same_keys(matching *self, const bool *loaded, pskv_error *error)
{
    const pskv_checkpoint *checkpoint = self->checkpoint;
    name_list extra = {"", 0};
    bool any_in_job = false;
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        any_in_job |= self->standings[i].in_job;
        if (loaded[i] && !self->standings[i].in_job && !self->standings[i].choice &&
            !may_be_unmatched(self, checkpoint->keys[i].spec.name))
            list_name(&extra, checkpoint->keys[i].spec.name);
    }
    /* A job that has no key to save yet takes all of them. */
    if (self->missing.count == 0 && (extra.count == 0 || !any_in_job))
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "%s has other keys than the job. Missing from it: %s. Extra in it: %s. "
                     "A partial restore accepts that",
                     checkpoint->path.text, end_list(&self->missing), end_list(&extra));
}

pskv_status pskv_match_keys(const pskv_store *store, pskv_checkpoint *checkpoint,
                            const pskv_restore_options *options, const pskv_bytes *job_keys,
                            size_t num_job_keys, bool *loaded, pskv_error *error)
{
    matching self = {checkpoint, options,
                     .standings = pskv_memory_new(checkpoint->num_keys, sizeof(standing))};
    pskv_status status = take_choices(&self, error);
    if (status == PSKV_OK)
        status = take_names(&self, error);
    for (size_t i = 0; i < num_job_keys && status == PSKV_OK; i++)
        status = match_key(&self, job_keys[i], error);
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        const pskv_key_choice *choice = self.standings[i].choice;
        pskv_saved_key *key = &checkpoint->keys[i];
        loaded[i] = self.standings[i].in_job || (choice ? choice->key != NULL : !key->is_private);
        if (options->keys)
            loaded[i] = self.standings[i].is_named;
        if (!choice || key->spec.table)
            continue;
        key->spec.mode = store->options.mode;
        key->spec.staleness = store->options.staleness;
        key->spec.coding = (pskv_coding){0};
    }
    if (status == PSKV_OK && !options->partial && !options->keys)
        status = check_same_keys(&self, loaded, error);
    free(self.standings);
    return status;
}

static void keep_values(pskv_saved_key *key)
{
    key->spec.optimizer = key->last = key->first = PSKV_OPTIMIZER_INIT;
    key->spec.coding = (pskv_coding){0};
    key->spec.max_bytes = key->steps = 0;
    key->spec.mode = PSKV_MODE_SYNC;
    key->spec.staleness = 0;
    key->arrays = 1u << PSKV_ARRAY_VALUE | pskv_saved_key_table_arrays(&key->spec);
}

static pskv_status match_value(const pskv_checkpoint *checkpoint, const bool *loaded,
                               pskv_bytes encoded, pskv_error *error)
{
    pskv_key_spec own;
    pskv_status status = decode(encoded, &own, error);
    const pskv_saved_key *key = find(checkpoint, own.name);
    if (status == PSKV_OK && (!key || !loaded[key - checkpoint->keys]))
        status = pskv_fail(error, PSKV_ERR_MISMATCH,
                           "%s lacks key %s, which is being served: start a new serving job for it",
                           checkpoint->path.text, pskv_quote(own.name).text);
    else if (status == PSKV_OK && pskv_key_difference(&own, &key->spec, false).text[0])
        status =
            pskv_fail(error, PSKV_ERR_MISMATCH,
                      "key %s is served with %s, but has %s in %s: start a new serving job for it",
                      pskv_quote(own.name).text, pskv_key_difference(&own, &key->spec, false).text,
                      pskv_key_difference(&key->spec, &own, false).text, checkpoint->path.text);
    pskv_key_clear(&own);
    return status;
}

pskv_status pskv_match_values(pskv_checkpoint *checkpoint, const pskv_bytes *job_keys,
                              size_t num_job_keys, bool *loaded, pskv_error *error)
{
    for (size_t i = 0; i < checkpoint->num_keys; i++) {
        loaded[i] = !checkpoint->keys[i].is_private;
        keep_values(&checkpoint->keys[i]);
    }
    for (pskv_saved_key *each = checkpoint->keys; each < checkpoint->keys + checkpoint->num_keys;
         each++) {
        size_t length = pskv_saved_key_export_length(each);
        const pskv_saved_key *key =
            pskv_map_get(&checkpoint->keys_by_name, each->spec.name, length);
        if (!key || key == each || !loaded[key - checkpoint->keys])
            continue;
        loaded[key - checkpoint->keys] = false;
        loaded[each - checkpoint->keys] = true;
        pskv_map_remove(&checkpoint->keys_by_name, each->spec.name, strlen(each->spec.name));
        pskv_map_remove(&checkpoint->keys_by_name, each->spec.name, length);
        each->spec.name[length] = '\0';
        pskv_map_put(&checkpoint->keys_by_name, each->spec.name, length, each);
    }
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < num_job_keys && status == PSKV_OK; i++)
        status = match_value(checkpoint, loaded, job_keys[i], error);
    return status;
}
