#include "worker/lib/core/rules.h"

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"

void pskv_rules_assign(pskv_known_key *key, const pskv_optimizer *optimizer,
                       const pskv_known_key *neighbour)
{
    pskv_buffer *buffer = NULL;
    if (neighbour && neighbour->optimizer &&
        pskv_optimizer_equal(pskv_optimizer_in(neighbour->optimizer), optimizer)) {
        buffer = pskv_buffer_ref(neighbour->optimizer);
    } else {
        buffer = pskv_optimizer_share(optimizer);
    }
    pskv_buffer_unref(key->optimizer);
    key->optimizer = buffer;
    key->rule_is_unsent = key->rule_is_untold = true;
}

void pskv_rules_adopt(pskv_known_key *key, const pskv_optimizer *optimizer)
{
    if (optimizer->rule != PSKV_RULE_NONE)
        pskv_rules_assign(key, optimizer, NULL);
    pskv_known_key_note_room(key, optimizer);
    key->rule_is_unsent = key->rule_is_untold = optimizer->rule == PSKV_RULE_NONE && key->optimizer;
}

/* A program that changes its optimizer in training declares the first one, and needs the saved one.
 * A program that declares neither has been edited, and must say which it means. So must one whose
 * gradients would be assigned or added. */
void pskv_rules_compare(pskv_known_key *key, const pskv_optimizer *own, const pskv_control *found)
{
    const pskv_optimizer *first = &found->spec.optimizer, *saved = &found->optimizer;
    if (!own || own->rule == PSKV_RULE_NONE || saved->rule == PSKV_RULE_NONE ||
        pskv_optimizer_alike(own, saved))
        return;
    if (pskv_optimizer_alike(own, first) &&
        (pskv_rule_is_optimizer(saved->rule) || !pskv_rule_is_optimizer(own->rule)))
        return;
    pskv_buffer_unref(key->overruled);
    key->overruled = pskv_optimizer_share(own);
}

pskv_status pskv_rules_refuse(const pskv_known_key *key, pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "key %s was given %s, but its checkpoint has %s: call set_optimizer after "
                     "restore, with the one that is to apply",
                     pskv_quote(key->spec.name).text,
                     pskv_optimizer_describe(pskv_optimizer_in(key->overruled)).text,
                     pskv_optimizer_describe(pskv_optimizer_in(key->optimizer)).text);
}

void pskv_rules_tell(const pskv_known_keys *keys, pskv_context *context)
{
    for (size_t id = 0; id < keys->capacity; id++) {
        pskv_known_key *key = keys->by_id[id];
        if (!key || !key->rule_is_untold)
            continue;
        key->rule_is_untold = false;
        pskv_context_send(context,
                          &(pskv_control){.type = PSKV_KEY_RULE,
                                          .spec = key->spec,
                                          .optimizer = *pskv_optimizer_in(key->optimizer)});
    }
}

pskv_slice pskv_rules_unsent(const pskv_known_keys *keys)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    const pskv_buffer *last = NULL;
    for (size_t id = 0; id < keys->capacity; id++) {
        pskv_known_key *key = keys->by_id[id];
        if (!key || !key->rule_is_unsent)
            continue;
        pskv_optimizer optimizer = *pskv_optimizer_in(key->optimizer);
        bool differs = key->optimizer != last;
        pskv_codec_name(&codec, &key->spec.name);
        pskv_codec_bool(&codec, &differs);
        if (differs)
            pskv_codec_optimizer(&codec, &optimizer);
        last = key->optimizer;
    }
    return pskv_codec_output(&codec);
}

static pskv_status check_optimizer(const pskv_known_keys *keys, const char *const *names,
                                   size_t count, const pskv_optimizer *optimizer,
                                   pskv_optimizer *checked, pskv_error *error)
{
    pskv_status status = pskv_optimizer_import(optimizer, checked, error);
    for (size_t i = 0; i < count && status == PSKV_OK; i++) {
        const pskv_known_key *key = pskv_known_keys_usable(keys, names[i]);
        status = pskv_key_check_rule(&key->spec, checked, error);
        if (status != PSKV_OK)
            pskv_error_prefix(error, "key %s", pskv_quote(names[i]).text);
    }
    return status;
}

pskv_status pskv_rules_list_needs(const pskv_known_keys *keys, const char *const *names,
                                  size_t count, const pskv_optimizer *optimizer, pskv_slice *needs,
                                  pskv_error *error)
{
    pskv_optimizer checked;
    pskv_status status = check_optimizer(keys, names, count, optimizer, &checked, error);
    if (status != PSKV_OK)
        return status;
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    for (size_t i = 0; i < count; i++) {
        const pskv_known_key *key = pskv_known_keys_usable(keys, names[i]);
        pskv_state_need need = {key->spec.id,
                                pskv_optimizer_state_bytes(&checked, key->spec.dtype)};
        if (!key->spec.table && need.bytes > key->state_bytes)
            pskv_codec_state_need(&codec, &need);
    }
    *needs = pskv_codec_output(&codec);
    return PSKV_OK;
}

pskv_status pskv_rules_set_optimizer(pskv_known_keys *keys, const char *const *names, size_t count,
                                     const pskv_optimizer *optimizer, pskv_error *error)
{
    pskv_optimizer checked;
    pskv_status status = check_optimizer(keys, names, count, optimizer, &checked, error);
    pskv_known_key *previous = NULL;
    for (size_t i = 0; i < count && status == PSKV_OK; i++) {
        pskv_known_key *key = pskv_known_keys_usable(keys, names[i]);
        pskv_rules_assign(key, &checked, previous);
        pskv_known_key_note_room(key, &checked);
        pskv_buffer_unref(key->overruled);
        key->overruled = NULL;
        key->rule_was_chosen = true;
        if (key->spec.optimizer.rule == PSKV_RULE_NONE) /* a save records this as the first */
            key->spec.optimizer = checked;
        previous = key;
    }
    return status;
}

static bool has_rate(const pskv_known_key *key)
{
    return key && key->optimizer && pskv_rule_is_optimizer(pskv_optimizer_in(key->optimizer)->rule);
}

static pskv_known_key *chosen_key(const pskv_known_keys *keys, const char *const *names,
                                  size_t index)
{
    return names ? pskv_known_keys_usable(keys, names[index]) : keys->by_id[index];
}

static pskv_status check_rates(const pskv_known_keys *keys, const char *const *names, size_t count,
                               double lr, pskv_error *error)
{
    const pskv_known_key *first = NULL;
    for (size_t i = 0; i < count; i++) {
        const pskv_known_key *key = chosen_key(keys, names, i);
        if (names && !has_rate(key))
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "key %s has no optimizer, and so no learning rate",
                             pskv_quote(names[i]).text);
        if (!has_rate(key))
            continue;
        first = first ? first : key;
        pskv_optimizer changed = *pskv_optimizer_in(key->optimizer), checked;
        double usual = pskv_optimizer_in(first->optimizer)->lr;
        if (!names && changed.lr != usual)
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "keys %s and %s have different learning rates (%g and %g): say which "
                             "keys to change",
                             pskv_quote(first->spec.name).text, pskv_quote(key->spec.name).text,
                             usual, changed.lr);
        changed.lr = lr;
        if (pskv_optimizer_import(&changed, &checked, error) != PSKV_OK)
            return PSKV_ERR_ARGUMENT;
    }
    if (!first && !names)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "no key has an optimizer, and so none has a learning rate");
    return PSKV_OK;
}

pskv_status pskv_rules_set_lr(pskv_known_keys *keys, const char *const *names, size_t count,
                              double lr, pskv_error *error)
{
    count = names ? count : keys->capacity;
    pskv_status status = check_rates(keys, names, count, lr, error);
    pskv_known_key *previous = NULL;
    for (size_t i = 0; i < count && status == PSKV_OK; i++) {
        pskv_known_key *key = chosen_key(keys, names, i);
        if (!has_rate(key))
            continue;
        pskv_optimizer changed = *pskv_optimizer_in(key->optimizer);
        changed.lr = lr;
        pskv_rules_assign(key, &changed, previous);
        previous = key;
    }
    return status;
}
